"""Stores of packed values whose neighbours in a byte are held by other lanes."""

from dataclasses import dataclass, replace

from roller.lowering.control import Copy, View
from roller.lowering.copies import CopyInstruction, contiguous
from roller.lowering.fragments import Digits, count, elements
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.errors import RollerError
from roller.ops.expr import var


@dataclass(frozen=True)
class LanePacking(CopyInstruction):
    """The first lane of those that share a group of values collects them, and stores the group."""

    places: tuple[int, ...]  # of this lane's elements within the group
    partners: tuple[tuple[int, int], ...]  # (a bit of the lane's number, how many places on that lane's elements lie)


def packed_across_lanes(kernel: KernelGraph, store: Copy) -> tuple[Copy, Digits]:
    (view,) = store.views
    assert view.memory
    dtype, fragment, lanes = view.memory.dtype, kernel.fragments[store.frame], kernel.target.wave_size
    whole = View(view.memory, view.dimension, offset=kernel.walk_tile()[view.dimension])
    places = {digit: 2**i for i, digit in enumerate(contiguous(whole, kernel.tile_digits("mn"), dtype.group))}
    bits = {digit: count(fragment.threads[:i]) for i, digit in enumerate(fragment.threads) if digit in places}
    if count(places) < dtype.group or any(bit >= lanes for bit in bits.values()):
        raise RollerError(
            f"cannot store {dtype} to {getattr(view.memory, 'name', '')!r}: its layout must keep {dtype.group} near "
            "neighbours together in whole bytes"
        )
    own = tuple(digit for digit in places if digit not in bits)
    packing = LanePacking(
        tuple(sum(digit.of(element) * places[digit] for digit in own) for element in elements(own)),
        tuple((bit, places[digit]) for digit, bit in bits.items()),
    )
    is_first = (sum(var("lane", lanes) // bit % 2 for bit in bits.values()), 1)
    return replace(store, destination=replace(view, bounds=(*view.bounds, is_first)), instruction=packing), own
