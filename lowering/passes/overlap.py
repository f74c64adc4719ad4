"""Moves parts of a tile's epilogue between the first steps of a K loop, where the waves only wait for the matrix unit.

The tile's own loads, such as a bias, come early. The last pieces of a slow epilogue come late, during the next tile.
"""

from collections.abc import Sequence
from dataclasses import replace

from roller.lowering.control import (
    Body,
    Combine,
    Compute,
    Copy,
    If,
    Let,
    Loop,
    Multiply,
    Node,
    Register,
    Role,
    Use,
    View,
    find,
    rewrite,
    substitute,
)
from roller.lowering.demand import Demand
from roller.lowering.kernel_graph import KernelGraph, is_k_loop
from roller.lowering.passes.pipeline import even_share
from roller.ops.expr import Index, highest, var

_SLOW_OPS = ("exp", "tanh", "div", "one_over_one_plus_exp")
_WORKING_REGISTERS = 40  # for addresses, and for a piece on its way out
_OPERAND_REGISTERS = 40  # for an operand that is converted on its way to the unit


def overlap_epilogue(kernel: KernelGraph) -> KernelGraph:
    consumer = next((role for role in find(kernel.body, Role) if role.name == "consumer"), None)
    multiplies = find(kernel.body, Multiply)
    in_registers = any(isinstance(x.a, Register) for x in multiplies)
    if not consumer or any(x.overwrites for x in multiplies):  # partial sums leave neither room nor idle time
        return kernel
    sums = _registers([use for multiply in multiplies for use in multiply.writes])
    room = (consumer.registers or min(even_share(kernel), kernel.target.max_registers)) - sums - _WORKING_REGISTERS
    room -= _OPERAND_REGISTERS * in_registers

    def over_tiles(node: Node) -> Body | None:
        own = [x for x in node.body if isinstance(x, Loop) and is_k_loop(x)] if isinstance(node, Loop) else []
        return (
            _overlapped(node, own[0], room, in_registers)
            if isinstance(node, Loop) and own and own[0].start == 0
            else None
        )

    overlapped = replace(consumer, body=rewrite(consumer.body, over_tiles))
    return replace(kernel, body=tuple(overlapped if node is consumer else node for node in kernel.body))


def _registers(uses: Sequence[Use]) -> int:
    return sum(register.words(some) for register, some in set(uses))


def _overlapped(tiles: Loop, steps: Loop, room: int, is_busy: bool) -> Body:
    position = tiles.body.index(steps)
    before, after = tiles.body[:position], tiles.body[position + 1 :]
    loads = [node for node in after if _is_fetch(node)]
    loaded = _registers([use for load in loads for use in load.writes])
    if find(after, Let) or any(load.reads for load in loads) or loaded > room:
        return (tiles,)
    after = tuple(node for node in after if not _is_fetch(node))
    if is_busy:  # its steps have no idle time, and its first waits for loads anyway
        start = max((number for number, node in enumerate(before, 1) if isinstance(node, Let)), default=0)
        return (replace(tiles, body=(*before[:start], *loads, *before[start:], steps, *after)),)
    splits = _splits(after, loads) if 2 * loaded <= room else []
    now, late, held = next((split for split in splits if _registers(split[2]) <= room), (after, [], []))
    if not (late or loads):
        return (tiles,)

    places = [node.variable for node in before if isinstance(node, Let)] if late else []
    previous = {str(x): var(f"{x}.previous", highest(x) + 1) for x in places}
    is_owed = var("pieces_owed", 2)
    owed = [If((0, is_owed), half) for piece in late for half in _for_previous_tile(piece, {**previous})]
    first_steps: list[Node] = []
    gaps: list[Sequence[Node]] = [*([work] for work in owed), *[loads] * bool(loads)]
    for number, work in enumerate(gaps):
        first_steps += [If((number, steps.stop), (Let(steps.variable, number), *steps.body)), *work]
    remember = [Let(previous[str(x)], x) for x in places] + [Let(is_owed, 1)] * bool(late)
    body = (*before, *first_steps, replace(steps, start=len(gaps)), *now, *remember)
    blanks = (*(replace(x, value=0) for x in remember), *(Compute(r, "zero", (), some) for r, some in held))
    return (*blanks, replace(tiles, body=body), *owed)


def _splits(nodes: Body, loads: Sequence[Node]) -> list[tuple[Body, list[Body], list[Use]]]:
    """Ways to leave the last pieces for later, most first: what runs now, those pieces, and the values they need."""
    stores = [copy for copy in find(nodes, Copy) if isinstance(copy.destination, View) and copy.destination.is_global]
    ends = [number + 1 for number, node in enumerate(nodes) if any(copy in stores for copy in find([node], Copy))]
    is_in_pieces = ends[-1:] == [len(nodes)] and all(copy.is_asynchronous for copy in stores)
    if find(nodes, Combine) or not is_in_pieces or not any(map(_is_slow, nodes)):
        return []
    start = next(number for number, node in enumerate(nodes) if isinstance(node, Compute))
    pieces = [nodes[low:high] for low, high in zip([start, *ends], ends, strict=False)]
    found = (_split(nodes[:start], pieces, count, loads) for count in range(len(pieces), 0, -1))
    return [split for split in found if split]


def _is_fetch(node: Node) -> bool:
    return isinstance(node, Copy) and isinstance(node.source, View) and node.source.is_global


def _is_slow(node: Node) -> bool:
    return isinstance(node, Compute) and node.op in _SLOW_OPS


def _split(
    settling: Body, pieces: list[Body], count: int, loads: Sequence[Node]
) -> tuple[Body, list[Body], list[Use]] | None:
    """What a piece takes from memory is applied at once, so that only one value for each result is held."""
    late = [node for piece in pieces[-count:] for node in piece]
    of_loads = {register.name for load in loads for register, _ in load.writes}
    for node in (node for piece in pieces for node in piece):
        if node.reads and all(register.name in of_loads for register, _ in node.reads):
            of_loads.update(register.name for register, _ in node.writes)
    applying = Demand(late).take(node for node in late if any(r.name in of_loads for r, _ in node.reads))
    if any(_is_slow(node) or not node.writes for node in applying):
        return None
    applied = set(map(id, applying))
    rest = [tuple(node for node in piece if id(node) not in applied) for piece in pieces[-count:]]
    known: set[tuple[str, int]] = set()
    held: list[Use] = []
    for node in (node for piece in rest for node in piece):
        for register, some in node.reads:
            if needed := tuple(e for e in dict.fromkeys(some) if (register.name, e) not in known):
                held.append((register, needed))
                known.update((register.name, element) for element in needed)
        known.update((register.name, element) for register, some in node.writes for element in some)
    moves = [Compute(_later(register), "convert", (register,), some) for register, some in held]
    now = (*settling, *(node for piece in pieces[:-count] for node in piece), *applying, *moves)
    renamed = [tuple(node.with_operands(_later, Register) for node in piece) for piece in rest]
    return now, renamed, [(_later(register), some) for register, some in held]


def _later(register: Register) -> Register:
    return replace(register, name=f"{register}.later")


def _for_previous_tile(piece: Body, previous: dict[str, Index]) -> list[Body]:
    """In two halves, each shorter than a step."""
    moved = rewrite(piece, lambda node: substitute([node], previous))
    slow = [number for number, node in enumerate(moved) if _is_slow(node)]
    middle = slow[(len(slow) - 1) // 2] + 1 if slow else 0
    return [half for half in (moved[:middle], moved[middle:]) if half]
