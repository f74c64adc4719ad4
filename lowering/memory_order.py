"""In what order a tile's elements lie in global memory, and how threads share a tile so as to follow it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from roller.lowering.control import Copy, View
from roller.lowering.copies import vector_values
from roller.lowering.fragments import Digit, Digits, Fragment, count, leading, spread, without
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import Index, atoms, evaluate, variables
from roller.ops.types import DataType

Order = tuple[Digits, DataType]

SECTOR_BYTES = 32  # the least that memory moves
_LARGE_SIZE = 3 << 14  # stands in for sizes and strides, which are known only at launch


@lru_cache(1024)
def order_of(address: Index, tile: Digits) -> Digits:
    """The digits that an address depends on, by how far one step of each moves it."""
    origin = dict.fromkeys(variables(address), _LARGE_SIZE)
    origin |= {name: 0 for name in origin if "#" in name or name.endswith((".tile", ".start")) or name == "b"}
    tables = {atom.operands[0] for atom in atoms(address) if atom.kind == "at"}
    used = [digit for digit in tile if digit.name in origin]
    for table in tables:
        del origin[str(table)]

    def distance(name: str) -> int:
        moved = evaluate(address, origin | {name: 1}) - evaluate(address, origin)
        return abs(moved) or 1 << 62 if isinstance(moved, int) else 1 << 62

    return tuple(sorted(used, key=lambda digit: distance(digit.name)))


def memory_order(kernel: KernelGraph, view: View) -> Digits:
    return order_of(kernel.walk_tile()[view.dimension], kernel.tile_digits("knm"))


def orders_of(kernel: KernelGraph, copies: Iterable[Copy]) -> list[Order]:
    views = [view for copy in copies for view in copy.views]
    return [(memory_order(kernel, view), view.memory.dtype) for view in views if view.memory]


def run_bytes(fragment: Fragment, order: Digits, dtype: DataType, lanes: int) -> int:
    """The adjacent bytes that one access of a wave covers."""
    vector = tuple(takewhile(fragment.registers.__contains__, leading(order, vector_values(dtype))))
    return count(takewhile((vector + leading(fragment.threads, lanes)).__contains__, order)) * dtype.bits // 8


def copy_fragment(
    orders: Sequence[Order],
    tile: Digits,
    threads: int,
    lanes: int,
    held: Iterable[Digit] = (),
    reduced: Iterable[Digit] = (),
    followed: Order | None = None,
    widest: int = 16,
) -> Fragment:
    """Lets each thread hold whole vectors of every tensor, and keeps a wave's accesses to the largest together.

    A thread holds at least the digits `held`. The digits `reduced` stay within a wave, if they fit. Given the order
    of a tensor that must be `followed`, lanes follow that, and no other's vector may come between them. Vectors have
    at most `widest` bytes: where they would be stored piecemeal, neighbouring lanes had better hold the pieces.
    """
    orders = sorted(orders, key=lambda order: -count(order[0]) * order[1].bits)
    main, main_type = followed or orders[0]
    for_lanes = without(leading(main, vector_values(main_type, 128)), leading(main, vector_values(main_type, widest)))
    kept = [*held, *(digit for order, dtype in orders for digit in leading(order, dtype.group))]
    room = max(count(tile) // threads, 1)
    for size_bytes in range(4, widest + 1, 4):
        for order, dtype in orders:
            vector = leading(order, vector_values(dtype, size_bytes))
            wider = list(dict.fromkeys([*kept, *takewhile(lambda d: not (followed and d in for_lanes), vector)]))
            if count(wider) <= room and count(order) * 8 >= count(main):  # scales are too few to matter
                kept = wider
    partners = without(dict.fromkeys(reduced), kept)
    near = leading(partners, lanes)
    in_wave = near + leading(without(main, kept, partners), lanes // count(near))
    dealt = dict.fromkeys(
        [*(digit for digit in main if digit in in_wave), *near, *without(main + tile, partners), *tile]
    )
    return spread(tuple(dealt), kept, threads)
