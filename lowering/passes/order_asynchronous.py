"""Orders the K loop of waves whose multiplies run in the background, while they make the next operands ready."""

from dataclasses import replace

from roller.lowering.control import (
    Await,
    Body,
    Compute,
    If,
    Issue,
    Let,
    Loop,
    Multiply,
    Node,
    Register,
    Release,
    Settle,
    Use,
    find,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.fragments import Digits, count, leading, mask_of, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.passes.lookahead import one_step_on

_OPERAND_REGISTERS = 16  # that one group of multiplies reads at most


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
    together = steps
    if isinstance(multiplies[0].a, Register):  # two groups at least, so that one's registers fill while the other runs
        rows = count(digit for digit in tiles if digit in kernel.fragments[multiplies[0].a.frame].registers)
        together = leading(steps[:-1], max(_OPERAND_REGISTERS // (4 * rows * len(kernel.job.products)), 1))
    batches = _batches(multiplies, together + tiles, apart=False)
    sums = tuple(dict.fromkeys(use for multiply in multiplies for use in multiply.writes))
    if wait.ring.stages == 1 or (isinstance(multiplies[0].a, Register) and len(batches) == 1):
        work = [
            node for batch in batches for node in (*demand.take_inputs(batch), Issue(tuple(batch)), Settle(0, sums))
        ]
        return (replace(loop, body=(wait, *work, release, advance)),)
    body: list[Node] = [wait]
    previous = replace(release, step=release.step - 1)
    for number, batch in enumerate(batches):
        body += [*demand.take_inputs(batch), Issue(tuple(batch)), Settle(1)]
        if number == 0:  # the previous step's last group has finished now
            body.append(If((loop.start, loop.variable), (previous,)))
    return replace(loop, body=(*body, advance)), Settle(0, sums), If((loop.start, loop.stop), (previous,))


def _batches(multiplies: list[Multiply], together: Digits, apart: bool) -> list[list[Multiply]]:
    """Groups multiplies that differ only in the digits `together`; with `apart`, each product has its own groups."""
    batches: dict[tuple[int, str], list[Multiply]] = {}
    for multiply in multiplies:
        batches.setdefault((multiply.first & ~mask_of(together), multiply.result.name * apart), []).append(multiply)
    return [batches[key] for key in sorted(batches)]


def _promoting(
    loop: Loop, demand: Demand, batches: list[list[Multiply]], wait: Await, release: Release, advance: Node
) -> Body:
    """Each group sums into registers of its own, which are then added to the total in fp32."""
    reads = [demand.take_inputs(batch) for batch in batches]
    looks_ahead = bool(reads[0]) and wait.ring.stages > 1
    early, moves = one_step_on(loop, reads[0], [node for nodes in (*reads[1:], *batches) for node in nodes])
    following = If((loop.variable + 1, loop.stop), (replace(wait, step=wait.step + 1), *early))
    body: list[Node] = [] if looks_ahead else [wait, *reads[0]]
    for number, batch in enumerate(batches):
        total, some = batch[0].writes[0]
        part = replace(total, name=f"{total}.promoted")
        results: Use = (part, some)
        body.append(Issue(tuple(replace(one, result=part, overwrites=i == 0) for i, one in enumerate(batch))))
        is_last = number == len(batches) - 1
        body += [following] * looks_ahead if is_last else reads[number + 1]
        body += [Settle(0, (results,)), *[release] * is_last, Compute(total, "add", (total, part), some)]
    if not looks_ahead:
        return (replace(loop, body=(*body, advance)),)
    first = If((loop.start, loop.stop), substitute((wait, *reads[0]), {"k.tile": loop.start}))
    return first, replace(loop, body=(*body, *moves, advance))
