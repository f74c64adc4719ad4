"""Orders the K loop of a matrix unit whose sums must move to fp32 every few instructions.

Each group of multiplies sums into registers of its own, which are then added to the total. The unit idles whenever
all warpgroups are between groups, so all else is done while a group runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from roller.lowering.control import (
    Await,
    Body,
    Copy,
    If,
    Let,
    Loop,
    Multiply,
    Node,
    Pin,
    Release,
    Role,
    Settle,
    Turn,
    find,
    issued,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.economy import Economy
from roller.lowering.fragments import along
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.passes.lookahead import one_step_on
from roller.lowering.passes.partial_sums import adding_part, into_part
from roller.ops.expr import Index


def promoting(kernel: KernelGraph, loop: Loop, demand: Demand, batches: list[list[Multiply]]) -> Body:
    (wait,), (release,), (advance,) = find(loop.body, Await), find(loop.body, Release), find(loop.body, Let)
    reads = [demand.take_inputs(batch) for batch in batches]
    looks_ahead = bool(reads[0]) and wait.ring.stages > 1 and Economy.SHORT_LOOKAHEAD not in kernel.economy
    early, moves = one_step_on(loop, reads[0], list(chain(*reads[1:], *batches)))
    next_wait, loads = replace(wait, step=wait.step + 1), [node for node in early if isinstance(node, Copy)]

    def ahead(nodes: Sequence[Node], tile: Index, steps: int = 1) -> Node:
        """Work on the next stage, moved to the one so many steps after that of `tile`, if there is one."""
        values = {"k.tile": tile + steps - 1, str(wait.step): wait.step + steps - 1}
        return If((tile + steps, loop.stop), substitute(nodes, values))

    before: list[Node] = [If((loop.start, loop.stop), substitute((wait, *reads[0]), {"k.tile": loop.start}))]
    during: list[Sequence[Node]] = [()] * len(batches)
    loaded = {register.name for load in loads for register, _ in load.writes}
    # What is multiplied just as it was loaded would be overwritten by a load two steps ahead, before it is moved.
    moves_loads = any(register.name in loaded for move in moves for register, _ in move.reads)
    takes_turns = False
    if looks_ahead and len(batches) > 1:
        first, second = _in_halves(early)
        during[-2:] = [ahead((next_wait, *first), loop.variable)], [ahead(second, loop.variable)]
    elif looks_ahead and wait.ring.stages > 2 and len(loads) < len(early) and not moves_loads:
        # A lone group cannot hide both a load and the work on it, so loads run two steps ahead. With no branch
        # around the work, ptxas puts it between the multiplies. Left alone, two warpgroups would fall into step.
        work, made = (x for x in early if not isinstance(x, Copy)), (use for move in moves for use in move.reads)
        before.append(ahead((next_wait, *loads), loop.start))
        during = [(*work, Pin(tuple(made)), ahead((next_wait, *loads), loop.variable, 2))]
        takes_turns = kernel.threads == 2 * kernel.target.producer_waves * kernel.target.wave_size
    elif looks_ahead:
        during = [[ahead((next_wait, *early), loop.variable)]]
    body: list[Node] = [] if looks_ahead else [wait, *reads[0]]
    for batch, following, meanwhile in zip(batches, [*reads[1:], []], during, strict=True):
        part = into_part(batch[0]).writes[0]
        inputs, group = issued([replace(into_part(one), overwrites=i == 0) for i, one in enumerate(batch)])
        body += [inputs, Turn(takes=True), group, Turn(takes=False)] if takes_turns else [inputs, group]
        body += [*following, *meanwhile, Settle(0), inputs, Pin((part,)), *[release] * (batch is batches[-1])]
        body += [*adding_part(batch[0]), Pin((batch[0].writes[0],))]
    if not looks_ahead:
        return (replace(loop, body=(*body, advance)),)
    # Over two steps the operand's registers swap places without moves. With two groups, ptxas would spill instead.
    return *before, replace(loop, body=(*body, *moves, advance), copies=1 if len(batches) > 1 else 2)


def _in_halves(nodes: Body) -> tuple[list[Node], list[Node]]:
    """The work for half of an operand's rows with the loads for the others, and then the work for those."""
    demand = Demand(nodes)
    sinks = sorted(demand.sinks(), key=lambda node: along(node.writes[0][1][0], "m") + along(node.writes[0][1][0], "n"))
    first, second = demand.take(sinks[: len(sinks) // 2]), demand.take(sinks)
    loads = [node for node in second if isinstance(node, Copy)]
    return first + loads, [node for node in second if not isinstance(node, Copy)]


def with_first_turn(kernel: KernelGraph) -> KernelGraph:
    """Where waves take turns, the second half hands out the first turn, and the first half takes up the last."""
    thread, half = kernel.thread(kernel.threads), kernel.threads // 2
    opening, closing = If((half - 1, thread), (Turn(takes=False),)), If((thread, half), (Turn(takes=True),))
    body = (
        replace(node, body=(opening, *node.body, closing)) if isinstance(node, Role) and find(node.body, Turn) else node
        for node in kernel.body
    )
    return replace(kernel, body=tuple(body))
