"""Orders a K loop in which every wave copies, reads and multiplies: memory operations go between the multiplies."""

from collections.abc import Sequence
from dataclasses import replace

from roller.lowering.control import (
    Acquire,
    Await,
    Body,
    Commit,
    Copy,
    KeepOrder,
    Let,
    Loop,
    Multiply,
    Node,
    Release,
    find,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.fragments import elements, mask_of, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.passes.lookahead import one_step_on


def order_lockstep(kernel: KernelGraph, loop: Loop) -> Body:
    tokens = {type(node): number for number, node in enumerate(loop.body)}
    fill: Body = loop.body[tokens[Acquire] + 1 : tokens[Commit]] if Acquire in tokens else ()
    filling = {id(node) for node in fill}
    demand = Demand([node for node in loop.body if id(node) not in filling and (node.reads or node.writes)])
    batches = _batches(kernel, find(loop.body, Multiply))
    reads = [demand.take_inputs(batch) for batch in batches]
    if Acquire not in tokens or tokens[Acquire] < tokens[Await]:  # nothing is staged, or there is one stage
        before = loop.body[: tokens.get(Await, -1) + 1]
        body = (
            *before,
            *reads[0],
            *_interleaved(batches, [*reads[1:], []]),
            *loop.body[tokens.get(Release, len(loop.body)) :],
        )
        return (replace(loop, body=body),)
    acquire, commit, release, wait, advance = (
        loop.body[tokens[kind]] for kind in (Acquire, Commit, Release, Await, Let)
    )
    assert isinstance(wait, Await)
    early, moves = one_step_on(loop, reads[0], [node for nodes in (*reads[1:], *batches) for node in nodes])
    fetches = [node for node in fill if isinstance(node, Copy) and node.views[0].is_global]
    stores = [node for node in fill if not (isinstance(node, Copy) and node.views[0].is_global)]
    shares = _shares(fetches, len(batches) - 1)
    between = [_merged(own, share) for own, share in zip(reads[1:], shares, strict=False)]
    body = (
        acquire,
        *(_interleaved(batches[:-1], between) if between else fetches),
        *stores,
        commit,
        release,
        replace(wait, step=wait.step + 1),
        *_interleaved(batches[-1:], [early]),
        *moves,
        advance,
    )
    return *substitute((wait, *reads[0]), {"k.tile": loop.start, str(wait.step): 0}), replace(loop, body=body)


def _batches(kernel: KernelGraph, multiplies: list[Multiply]) -> list[list[Multiply]]:
    """Multiplies whose operands are read together: a step along k or, where that is many, a quarter of one."""
    instruction = multiplies[0].instruction
    assert instruction
    tiles = without(kernel.fragments[OUTPUT].registers, instruction.fragments["result"].registers)
    tops = [own[-1] for axis in "mn" if (own := [digit for digit in tiles if digit.axis == axis])]
    steps = len(multiplies) // len(elements(tiles)) // len(kernel.job.products)
    between = tops if len(elements(tiles)) >= 32 or steps == 1 else []
    ignored = mask_of(without(tiles, between))
    batches: dict[int, list[Multiply]] = {}
    for multiply in multiplies:
        batches.setdefault(multiply.first & ~ignored, []).append(multiply)
    return [batches[key] for key in sorted(batches)]


def _shares(nodes: Sequence[Node], parts: int) -> list[Sequence[Node]]:
    return [nodes[len(nodes) * i // parts : len(nodes) * (i + 1) // parts] for i in range(parts)]


def _merged(first: Sequence[Node], second: Sequence[Node]) -> list[Node]:
    """Both, each in its own order, spread evenly through one another."""
    spaced = [((i + 0.5) / len(nodes), node) for nodes in (first, second) for i, node in enumerate(nodes)]
    return [node for _, node in sorted(spaced, key=lambda entry: entry[0])]


def _interleaved(batches: Sequence[Sequence[Multiply]], others: Sequence[Sequence[Node]]) -> list[Node]:
    """Each batch with the nodes that go with it, placed early enough for their results to arrive by its end."""
    found: list[Node] = []
    for batch, nodes in zip(batches, others, strict=True):
        shares = _shares(nodes, max(len(batch) * 3 // 4, 1))
        for number, multiply in enumerate(batch):
            share = shares[number] if number < len(shares) else ()
            found += [*share, *[KeepOrder()] * bool(share), multiply, KeepOrder()]
    return found
