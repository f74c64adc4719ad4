"""Walks the coordinate graph for every address and bound, and finds the digits that each register varies with."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

from roller.lowering.boxes import Box
from roller.lowering.control import (
    Arrive,
    Bound,
    Combine,
    Compute,
    Copy,
    Let,
    Multiply,
    Node,
    Register,
    View,
    find,
    rewrite,
)
from roller.lowering.coordinates import Walk
from roller.lowering.fragments import REPLICA, Digit, Fragment, count
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import Index, evaluate, highest, known_factor, lowest, variables


def resolve_indices(kernel: KernelGraph) -> KernelGraph:
    walk = cache(kernel.walk)
    known: dict[str, Register] = {}
    alike: dict[str, set[Digit]] = {}  # the digits of threads that are known to hold the same of a register
    sums = {multiply.result.name for multiply in find(kernel.body, Multiply)}

    def define(register: Register, names: set[str]) -> Register:
        earlier = known.get(register.name, register).digits
        varying = tuple(d for d in kernel.fragments[register.frame].registers if d.name in names or d in earlier)
        known[register.name] = replace(register, digits=varying)
        return known[register.name]

    def resolve(node: Node) -> list[Node]:
        node = node.with_operands(lambda register: known.get(register.name, register), Register)
        read = {digit.name for register, _ in node.reads for digit in register.digits}
        match node:
            case Let(value=None):
                others = {name: x for name, x in kernel.variables.items() if x != node.variable}
                node = replace(node, value=kernel.coordinates.walk(others)[str(node.variable)])
            case Copy():
                node = resolve_copy(kernel, node, walk(node.frame), alike.get(node.when.name, ()) if node.when else ())
                if isinstance(node.destination, Register):
                    names = read | variables(node.views[0].offset)
                    node = replace(node, destination=define(node.destination, names))
            case Compute():
                whole = {digit.name for digit in kernel.fragments[node.result.frame].registers}
                node = replace(node, result=define(node.result, whole if node.result.name in sums else read))
                inputs = [alike.get(register.name, set()) for register, _ in node.reads]
                alike[node.result.name] = set.intersection(*inputs) if inputs else set()
            case Combine():
                kept = {d.name for d in node.source.digits if d.axis != node.axis or d.weight >= node.block}
                node = replace(node, result=define(node.result, kept))
                if node.op != "add" and not node.within_thread:
                    threads = kernel.fragments[node.result.frame].threads
                    joined = {d for d in threads if d.axis == node.axis and d.weight < node.block}
                    alike[node.result.name] = joined | alike.get(node.source.name, set())
            case Multiply():
                node = node.with_operands(lambda view: _resolved(view, walk(view.frame)), View)
            case Arrive():
                node = replace(node, counter=_resolved(node.counter, kernel.coordinates.walk(kernel.variables)))
        return [node]

    def final(node: Node) -> list[Node]:  # a running maximum learns its digits only after it has been zeroed
        return [node.with_operands(lambda register: known[register.name], Register)]

    return replace(kernel, body=rewrite(rewrite(kernel.body, resolve), final))


def resolve_copy(kernel: KernelGraph, copy: Copy, walk: Walk, agreeing: Collection[Digit] = ()) -> Copy:
    """Threads that differ only in the digits `agreeing` have the same condition for the copy."""
    exact = isinstance(copy.instruction, Box)
    copy = copy.with_operands(lambda view: _resolved(view, walk, exact), View)
    if isinstance(copy.source, Register) and isinstance(copy.destination, View):
        spare = _spare_threads(kernel, copy, kernel.fragments[copy.frame], agreeing)
        copy = replace(copy, destination=replace(copy.destination, bounds=copy.destination.bounds + spare))
    return copy


def _resolved(view: View, walk: Walk, exact: bool = False) -> View:
    offset = walk[view.dimension]
    bounds = [(walk[dimension], limit) for dimension, limit in view.limits]
    if not exact:
        # An element shared along some digits, as a scale is, counts as in bounds if the first that shares it is.
        idle = {name: 0 for x, _ in bounds for name in variables(x) - variables(offset) if "#" in name}
        bounds = [_coarsened(evaluate(x, idle), limit) for x, limit in bounds]
        bounds = [(x, limit) for x, limit in bounds if highest(x) >= lowest(limit)]
    return replace(view, offset=offset, bounds=tuple(bounds))


def _coarsened(x: Index, limit: Index) -> Bound:
    """The same bound without the low digits that cannot change its outcome."""
    factor = known_factor(limit) & -known_factor(limit)
    return (x // factor, limit // factor) if factor else (x, limit)


def _spare_threads(
    kernel: KernelGraph, store: Copy, fragment: Fragment, agreeing: Collection[Digit]
) -> tuple[Bound, ...]:
    """Keeps threads that hold the same element from all storing it."""
    assert isinstance(store.destination, View)
    values = fragment.thread_values(kernel.thread(count(fragment.threads)))
    try:
        used = variables(kernel.walk_tile()[store.destination.dimension])
    except LookupError:  # addressed by thread, not by coordinate
        used = frozenset(digit.name for digit in fragment.threads)
    repeating = [digit for digit, _ in values if digit.axis == REPLICA or digit.name not in used]
    if store.when:  # any other thread may be the one that wants to; of waves that share k, only the first has the sum
        repeating = [x for x in repeating if x in agreeing or (x.axis == "k" and kernel.job.products)]
    spare = sum(value for digit, value in values if digit in repeating)
    return ((spare, 1),) if spare != 0 else ()
