"""Orders the K loop of waves whose multiplies run in the background, while they make the next operands ready."""

from dataclasses import replace
from itertools import chain

from roller.lowering.control import (
    Await,
    Body,
    Compute,
    Copy,
    If,
    Issue,
    Let,
    Loop,
    Multiply,
    Node,
    Pin,
    Register,
    Release,
    Settle,
    Use,
    find,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.fragments import Digits, along, leading, mask_of, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.passes.lookahead import one_step_on
from roller.lowering.passes.shortcuts import with_shortcut


def order_asynchronous(kernel: KernelGraph, loop: Loop) -> Body:
    multiplies = find(loop.body, Multiply)
    if not multiplies:
        return (loop,)
    instruction = multiplies[0].instruction
    assert instruction
    (wait,), (release,), (advance,) = (find(loop.body, kind) for kind in (Await, Release, Let))
    assert isinstance(wait, Await) and isinstance(release, Release)
    demand = Demand([node for node in loop.body if node.reads or node.writes])
    along_k = kernel.fragments[multiplies[0].b.frame].registers
    steps = tuple(digit for digit in without(along_k, instruction.fragments["b"].registers) if digit.axis == "k")
    tiles = without(kernel.fragments[OUTPUT].registers, instruction.fragments["result"].registers)
    if instruction.promote_every:
        together = leading(steps, instruction.promote_every // instruction.shape[2])
        batches = _batches(multiplies, together, apart=True)
        return _promoting(loop, demand, batches, wait, release, advance)
    # Operands in registers come in two groups, so that one's fill while the other runs. ptxas serialises any more.
    together = steps[:-1] if isinstance(multiplies[0].a, Register) else steps
    batches = _batches(multiplies, together + tiles, apart=False)
    sums = tuple(dict.fromkeys(use for multiply in multiplies for use in multiply.writes))
    if wait.ring.stages == 1 or (isinstance(multiplies[0].a, Register) and len(batches) != 2):
        work = [
            node for batch in batches for node in (*demand.take_inputs(batch), *_issued(batch), Settle(0), Pin(sums))
        ]
        return (replace(loop, body=(wait, *work, release, advance)),)
    previous = replace(release, step=release.step - 1)
    reads = [demand.take_inputs(batch) for batch in batches]
    loads = tuple(node for nodes in reads for node in nodes if isinstance(node, Copy))
    conversions = [with_shortcut(kernel, [node for node in nodes if not isinstance(node, Copy)]) for nodes in reads]
    looks_ahead = bool(loads) and all(conversions)
    body: list[Node] = [] if looks_ahead else [wait]
    for number, batch in enumerate(batches):
        body += conversions[number] if looks_ahead else reads[number]
        if (
            looks_ahead and number == 1
        ):  # the loads' registers are free, and their latency passes while the group starts
            following = substitute((wait, *loads), {"k.tile": loop.variable + 1, str(wait.step): wait.step + 1})
            body.append(If((loop.variable + 1, loop.stop), following))
        body += [*_issued(batch), Settle(1)]
        if number == 0:  # the previous step's last group has finished now
            body.append(If((loop.start, loop.variable), (previous,)))
    runs = (loop.start, loop.stop)
    first = [If(runs, substitute((wait, *loads), {"k.tile": loop.start}))] * looks_ahead
    return *first, replace(loop, body=(*body, advance)), Settle(0), Pin(sums), If(runs, (previous,))


def _issued(batch: list[Multiply]) -> Body:
    """What a group reads must be in its registers before the group starts."""
    written: set[Use] = set()
    inputs: list[Use] = []
    for multiply in batch:
        inputs += [use for use in multiply.reads if use not in written]
        written.update(multiply.reads, multiply.writes)
    return Pin(tuple(inputs)), Issue(tuple(batch))


def _batches(multiplies: list[Multiply], together: Digits, apart: bool) -> list[list[Multiply]]:
    """Groups multiplies that differ only in the digits `together`; with `apart`, each product has its own groups."""
    batches: dict[tuple[int, str], list[Multiply]] = {}
    for multiply in multiplies:
        batches.setdefault((multiply.first & ~mask_of(together), multiply.result.name * apart), []).append(multiply)
    return [batches[key] for key in sorted(batches)]


def _in_halves(nodes: Body) -> tuple[list[Node], list[Node]]:
    """The work for half of an operand's rows with the loads for the others, and then the work for those."""
    demand = Demand(nodes)
    sinks = sorted(demand.sinks(), key=lambda node: along(node.writes[0][1][0], "m") + along(node.writes[0][1][0], "n"))
    first, second = demand.take(sinks[: len(sinks) // 2]), demand.take(sinks)
    loads = [node for node in second if isinstance(node, Copy)]
    return first + loads, [node for node in second if not isinstance(node, Copy)]


def _promoting(
    loop: Loop, demand: Demand, batches: list[list[Multiply]], wait: Await, release: Release, advance: Node
) -> Body:
    """Each group sums into registers of its own, which are then added to the total in fp32.

    The unit idles whenever both warpgroups are between groups, so all else is done while a group runs.
    """
    reads = [demand.take_inputs(batch) for batch in batches]
    looks_ahead = bool(reads[0]) and wait.ring.stages > 1
    early, moves = one_step_on(loop, reads[0], list(chain(*reads[1:], *batches)))
    fetch, rest = _in_halves(early) if len(batches) > 1 else (list(early), [])
    fetch.insert(0, replace(wait, step=wait.step + 1))
    shares = {len(batches) - 2: fetch, len(batches) - 1: rest} if len(batches) > 1 else {0: fetch}
    body: list[Node] = [] if looks_ahead else [wait, *reads[0]]
    for number, batch in enumerate(batches):
        total, some = batch[0].writes[0]
        part = replace(total, name=f"{total}.promoted")
        inputs, group = _issued([replace(one, result=part, overwrites=i == 0) for i, one in enumerate(batch)])
        is_last = number == len(batches) - 1
        body += [inputs, group, *([] if is_last else reads[number + 1])]
        if looks_ahead and shares.get(number):
            body.append(If((loop.variable + 1, loop.stop), tuple(shares[number])))
        body += [Settle(0), inputs, Pin(((part, some),)), *[release] * is_last]
        body += [Compute(total, "add", (total, part), some), Pin(((total, some),))]
    if not looks_ahead:
        return (replace(loop, body=(*body, advance)),)
    first = If((loop.start, loop.stop), substitute((wait, *reads[0]), {"k.tile": loop.start}))
    return first, replace(loop, body=(*body, *moves, advance))
