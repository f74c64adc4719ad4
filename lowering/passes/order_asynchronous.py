"""Orders the K loop of waves whose multiplies run in the background, while they make the next operands ready."""

from dataclasses import replace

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
    Register,
    Release,
    Settle,
    find,
    issued,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.economy import Economy
from roller.lowering.fragments import Digits, leading, mask_of, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.passes.order_promoting import promoting
from roller.lowering.passes.shortcuts import with_shortcuts


def order_asynchronous(kernel: KernelGraph, loop: Loop) -> Body:
    multiplies = find(loop.body, Multiply)
    if not multiplies:
        return (loop,)
    instruction = multiplies[0].instruction
    assert instruction
    demand = Demand([node for node in loop.body if node.reads or node.writes])
    along_k = kernel.fragments[multiplies[0].b.frame].registers
    steps = tuple(digit for digit in without(along_k, instruction.fragments["b"].registers) if digit.axis == "k")
    tiles = without(kernel.fragments[OUTPUT].registers, instruction.fragments["result"].registers)
    if instruction.promote_every:
        together = leading(steps, instruction.promote_every // instruction.shape[2])
        return promoting(kernel, loop, demand, _batches(multiplies, together, apart=True))
    (wait,), (release,), (advance,) = find(loop.body, Await), find(loop.body, Release), find(loop.body, Let)
    # Operands in registers come in two groups, so that one's fill while the other runs. ptxas serialises any more.
    together = steps[:-1] if isinstance(multiplies[0].a, Register) else steps
    batches = _batches(multiplies, together + tiles, apart=False)
    sums = tuple(dict.fromkeys(use for multiply in multiplies for use in multiply.writes))
    if wait.ring.stages == 1 or (isinstance(multiplies[0].a, Register) and len(batches) != 2):
        work = [
            node for batch in batches for node in (*demand.take_inputs(batch), *issued(batch), Settle(0), Pin(sums))
        ]
        return (replace(loop, body=(wait, *work, release, advance)),)
    previous = replace(release, step=release.step - 1)
    reads = [demand.take_inputs(batch) for batch in batches]
    loads = tuple(node for nodes in reads for node in nodes if isinstance(node, Copy))
    conversions = [[node for node in nodes if not isinstance(node, Copy)] for nodes in reads]
    looks_ahead = bool(loads) and all(conversions)
    late: Body = ()
    if looks_ahead and Economy.SHORT_LOOKAHEAD in kernel.economy:  # scales stay early: they decide the shortcut
        data = {node.reads[0][0].name for node in conversions[1]}
        late = tuple(node for node in reads[1] if isinstance(node, Copy) and node.writes[0][0].name in data)
        loads = tuple(node for node in loads if node not in late)
    conversions = with_shortcuts(kernel, conversions)
    conversions[0] += late
    body: list[Node] = [] if looks_ahead else [wait]
    for number, batch in enumerate(batches):
        body += conversions[number] if looks_ahead else reads[number]
        if looks_ahead and number == 1:  # the loads' registers are free, and their latency passes as the group starts
            following = substitute((wait, *loads), {"k.tile": loop.variable + 1, str(wait.step): wait.step + 1})
            body.append(If((loop.variable + 1, loop.stop), following))
        body += [*issued(batch), Settle(1)]
        if number == 0:  # the previous step's last group has finished now
            body.append(If((loop.start, loop.variable), (previous,)))
    runs = (loop.start, loop.stop)
    first = [If(runs, substitute((wait, *loads), {"k.tile": loop.start}))] * looks_ahead
    return *first, replace(loop, body=(*body, advance)), Settle(0), Pin(sums), If(runs, (previous,))


def _batches(multiplies: list[Multiply], together: Digits, apart: bool) -> list[list[Multiply]]:
    """Groups multiplies that differ only in the digits `together`.

    With `apart`, one product's groups come before the next one's, so that their operands take turns in registers.
    """
    batches: dict[tuple[str, int], list[Multiply]] = {}
    for multiply in multiplies:
        batches.setdefault((multiply.result.name * apart, multiply.first & ~mask_of(together)), []).append(multiply)
    return [batches[key] for key in sorted(batches)]
