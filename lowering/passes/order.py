"""Fixes the order of the instructions: operands are read ahead of the multiplies, and results leave in pieces."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from roller.lowering.control import (
    Barrier,
    Body,
    Combine,
    Compute,
    Copy,
    If,
    Loop,
    Multiply,
    Node,
    Recount,
    Register,
    View,
    find,
    rewrite_bodies,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.economy import Economy
from roller.lowering.fragments import count, mask_of, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph, is_k_loop
from roller.lowering.passes.order_asynchronous import order_asynchronous
from roller.lowering.passes.order_lockstep import order_lockstep
from roller.lowering.passes.order_promoting import with_first_turn
from roller.lowering.passes.partial_sums import is_partial
from roller.lowering.passes.shortcuts import skipping_masked_loads
from roller.lowering.passes.stage_results import GROUP_THREADS

_PIECE = 32  # results that a thread finishes at a time; more loads in flight cost more registers
_EARLY_REGISTERS = 72


def order(kernel: KernelGraph) -> KernelGraph:
    if kernel.producer_waves:
        kernel = with_first_turn(kernel.with_k_loop(partial(order_asynchronous, kernel)))
    else:
        kernel = kernel.with_k_loop(partial(order_lockstep, kernel) if kernel.job.products else skipping_masked_loads)
    if _is_short_of_registers(kernel):
        kernel = replace(kernel, body=rewrite_bodies(kernel.body, partial(_recounting, kernel)))
    return replace(kernel, body=rewrite_bodies(kernel.body, lambda body: _in_pieces(kernel, body)))


def _is_short_of_registers(kernel: KernelGraph) -> bool:
    promotes = any(isinstance(x.a, Register) and x.overwrites for x in find(kernel.body, Multiply))
    is_tight = bool(kernel.producer_waves) and (promotes or kernel.parameters.streams)
    return is_tight or Economy.LATE_INDICES in kernel.economy


def _recounting(kernel: KernelGraph, body: Body) -> Body:
    """Keeps the addresses around a K loop out of it, unless it is a producer's."""
    for end, node in enumerate(body, 1):
        if not (isinstance(node, Loop) and is_k_loop(node)):
            continue
        if (multiplies := find(node.body, Multiply)) or not kernel.producer_waves:
            # Where sums are promoted, hiding the strides only moves spills into the K loop.
            strides = Economy.LATE_INDICES in kernel.economy and not any(x.overwrites for x in multiplies)
            return Recount(), *body[:end], Recount(strides), *body[end:]
    return body


def _in_pieces(kernel: KernelGraph, body: Body) -> Iterator[Node]:
    for is_epilogue, run in groupby(body, _is_elementwise):
        nodes = list(run)
        yield from _ordered(kernel, nodes) if is_epilogue else nodes


def _is_elementwise(node: Node) -> bool:
    if isinstance(node, Copy):
        return node.frame == OUTPUT or (node.is_asynchronous and node.views[0].is_shared)
    if isinstance(node, Compute):
        return node.result.frame == OUTPUT and not any(is_partial(r) for r, _ in node.reads + node.writes)
    return isinstance(node, Combine)


def _ordered(kernel: KernelGraph, nodes: Sequence[Node]) -> Iterable[Node]:
    """Finishes one piece of the results after another, each with its loads first."""
    demand = Demand(nodes)
    boxes = [node for node in nodes if isinstance(node, Copy) and node.is_asynchronous]
    registers = kernel.fragments[OUTPUT].registers
    if boxes:
        between = without(registers, boxes[0].views[0].memory.order)  # type: ignore[union-attr]
    elif kernel.job.products:
        between = tuple(digit for i, digit in enumerate(registers) if count(registers[: i + 1]) > _PIECE)
    else:
        between = ()
    pieces: dict[int, list[Node]] = {}
    for sink in demand.sinks():
        pieces.setdefault(getattr(sink, "elements", (0,))[0] & mask_of(between), []).append(sink)
    loads = [node for node in nodes if _is_load(node)]
    if sum(r.words(some) for node in loads for r, some in node.writes) <= _EARLY_REGISTERS:
        yield from demand.take(loads)  # so that their latency is met once
    for number, (_, sinks) in enumerate(sorted(pieces.items())):
        work = demand.take(sink for sink in sinks if sink not in boxes)
        loads = Demand(work).take(filter(_is_load, work))
        first = set(map(id, loads))
        work = [*loads, *(node for node in work if id(node) not in first)]
        issued = tuple(sink for sink in sinks if sink in boxes)
        if issued:
            # An odd number of pieces leaves the previous tile's last one in the buffer that the first one takes.
            pending = int(number > 0 or len(pieces) % 2 == 0)
            staging = [node for node in work if isinstance(node, Copy) and node.views[0].is_shared]
            leader = (kernel.thread(kernel.threads) % GROUP_THREADS, 1)
            yield from (node for node in work if not any(node is other for other in staging))
            yield Barrier(GROUP_THREADS, pending)
            yield from substitute(staging, {"slot": number % 2})
            yield Barrier(GROUP_THREADS, publishes=True)
            yield If(leader, substitute(issued, {"slot": number % 2}))
        else:
            yield from work


def _is_load(node: Node) -> bool:
    return isinstance(node, Copy) and isinstance(node.source, View) and not node.is_asynchronous
