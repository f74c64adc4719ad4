"""Cuts each whole-tile node into nodes of one instruction, or of one short run of elements."""

from dataclasses import replace

from roller.lowering.control import Combine, Compute, Copy, Multiply, Node, Register, View, every, rewrite
from roller.lowering.copies import LaneExchange, at_zero, per_lane
from roller.lowering.fragments import Digits, count, elements, leading, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.lane_packing import packed_across_lanes
from roller.ops.expr import Index, variables

_RUN = 8  # elements that one Compute takes: enough for any packed idiom


def vectorise(kernel: KernelGraph) -> KernelGraph:
    plans: dict[int, tuple[Copy, Digits]] = {}
    wanted: dict[str, Digits] = {}  # the order in which a register's reader packs its elements
    for node in reversed(list(every(kernel.body))):
        if isinstance(node, Copy):
            plans[id(node)] = plan = plan_copy(kernel, node)
            if isinstance(node.source, Register):
                wanted.setdefault(node.source.name, plan[1])
        elif isinstance(node, Compute) and node.result.name in wanted:
            for register, _ in node.reads:
                wanted.setdefault(register.name, wanted[node.result.name])

    def cut(node: Node) -> list[Node] | None:
        match node:
            case Copy():
                return _copies(kernel, *plans[id(node)])
            case Compute() | Combine():
                own = node.result.digits
                # Failing that, a pair as the matrix unit packs it, and then what one load has brought.
                liked = wanted.get(node.result.name) or own[:1] + tuple(d for d in own if d.axis == "k")
                order = tuple(digit for digit in dict.fromkeys(liked + own) if digit in own)
                run = leading(order, _RUN)
                return [replace(node, elements=elements(run, first)) for first in elements(without(order, run))]
            case Multiply():
                return _multiplies(kernel, node)
        return None

    return replace(kernel, body=rewrite(kernel.body, cut))


def _varying(kernel: KernelGraph, copy: Copy) -> Digits:
    """The register digits along which a Copy's destination changes."""
    if isinstance(copy.destination, Register):
        return copy.destination.digits
    names = variables(copy.destination.offset) | {digit.name for digit in (copy.when.digits if copy.when else ())}
    if copy.is_asynchronous:
        names |= variables(copy.views[0].offset)
    elif isinstance(copy.source, Register):  # pieces of a result take turns in one buffer
        names |= {digit.name for digit in copy.source.digits}
    names |= {name for x, _ in copy.destination.bounds for name in variables(x)}
    piecewise = copy.destination.is_shared and copy.frame == OUTPUT
    return tuple(digit for digit in kernel.fragments[copy.frame].registers if piecewise or digit.name in names)


def plan_copy(kernel: KernelGraph, copy: Copy) -> tuple[Copy, Digits]:
    fragment = kernel.fragments[copy.frame]
    if copy.instruction and (plan := copy.instruction.vectorise(copy, fragment)):
        return plan
    run = per_lane(copy, _varying(kernel, copy))
    for exchange in kernel.target.copies:
        is_wider = isinstance(exchange, LaneExchange) and count(run) < exchange.run
        if is_wider and (plan := exchange.vectorise(copy, fragment)):
            return plan
    if isinstance(copy.source, Register) and count(run) < copy.source.dtype.group:
        return packed_across_lanes(kernel, copy)
    return copy, run


def _copies(kernel: KernelGraph, copy: Copy, run: Digits) -> list[Node]:
    others = without(_varying(kernel, copy), run)
    copy = copy.with_operands(lambda view: at_zero(view, without(kernel.fragments[copy.frame].registers, others)), View)
    covered = () if copy.is_asynchronous else run
    found: list[Node] = []
    for first in elements(others):
        values: dict[str, Index] = {digit.name: digit.of(first) for digit in others}
        source, destination = (x.given(values) if isinstance(x, View) else x for x in (copy.source, copy.destination))
        found.append(Copy(source, destination, copy.frame, copy.when, copy.instruction, elements(covered, first)))
    return found


def _multiplies(kernel: KernelGraph, multiply: Multiply) -> list[Node]:
    assert multiply.instruction
    fragments = multiply.instruction.fragments
    tiles = without(kernel.fragments[OUTPUT].registers, fragments["result"].registers)
    steps = without(kernel.fragments[multiply.b.frame].registers, fragments["b"].registers)
    repeats = tiles + tuple(digit for digit in steps if digit.axis == "k")
    idle = without(kernel.tile_digits("mnk"), repeats)
    multiply = multiply.with_operands(lambda view: _group_origin(kernel, at_zero(view, idle), multiply), View)

    def one(first: int) -> Node:
        values: dict[str, Index] = {digit.name: digit.of(first) for digit in repeats}
        a, b = (x.given(values) if isinstance(x, View) else x for x in (multiply.a, multiply.b))
        return replace(multiply, a=a, b=b, first=first)

    return list(map(one, elements(repeats)))


def _group_origin(kernel: KernelGraph, view: View, multiply: Multiply) -> View:
    """The view of the first thread among those that issue an instruction together."""
    assert multiply.instruction
    waves = multiply.instruction.threads // kernel.target.wave_size
    wave = kernel.thread(kernel.threads) // kernel.target.wave_size
    return view.given({"lane": 0, "wave": wave // waves * waves})
