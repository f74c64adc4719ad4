"""Buffers in shared memory (LDS): their layouts, their bank conflicts and their places."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roller.lowering.fragments import Digit, Digits, count, digits
from roller.lowering.target import Target
from roller.ops.expr import round_up
from roller.ops.transforms import Edge, Join, Merge, Split, Xor
from roller.ops.types import DataType

CHUNK_BYTES = 16  # what a swizzle moves as one


@dataclass(frozen=True)
class Swizzle:
    """XORs the number of each 16-byte chunk, modulo `modulus`, with the number of its line of `line_bytes`."""

    modulus: int = 1
    line_bytes: int = 128


@dataclass(frozen=True)
class Shared:
    """`slots` copies of a tile, whose digits lie in `order`, fastest first."""

    label: str
    dtype: DataType
    order: Digits
    swizzle: Swizzle = Swizzle()
    slots: int = 1
    crossed: tuple[tuple[Digit, Digit], ...] = ()  # the first digit of each pair is XORed with the second
    pad: tuple[int, int] | None = None  # after each run of so many bytes, so many more
    least_values: int = 0  # that a slot has room for, if copies write more than the tile
    overlays: bool = False  # barriers part its use from that of all buffers without this mark, whose bytes it shares

    @classmethod
    def flat(cls, label: str, dtype: DataType, values: int) -> "Shared":
        return cls(label, dtype, digits("p", values))

    @property
    def tile_bytes(self) -> int:
        return -(-count(self.order) * self.dtype.bits // 8)

    @property
    def alignment(self) -> int:
        """Hardware swizzles act on whole addresses, so a tile starts where its pattern does."""
        return self.swizzle.modulus * 128 if self.tile_bytes >= 16 else 8

    @property
    def slot_values(self) -> int:
        used = max(self.tile_bytes, self.least_values * self.dtype.bits // 8)
        used += (used - 1) // self.pad[0] * self.pad[1] if self.pad else 0
        whole: int = round_up(used, self.alignment * (3 if self.dtype.bits == 6 else 1))
        return whole * 8 // self.dtype.bits

    @property
    def size_bytes(self) -> int:
        return self.slots * self.slot_values * self.dtype.bits // 8

    def arrangement(self) -> list[Edge]:
        """From each digit, a dimension of its name, to "position" within a slot. It has an inverse."""
        slowest_first = self.order[::-1]
        merge = Merge(tuple(digit.extent for digit in slowest_first))
        current = {digit: digit.name for digit in slowest_first}
        crossings = []
        for digit, key in self.crossed:
            before = current[digit], current[key]
            current |= {digit: f"{before[0]}^{before[1]}", key: f"{before[1]}'"}
            crossings.append(Edge(Xor(2), before, (current[digit], current[key])))
        names = tuple(current.values())
        if self.swizzle.modulus == 1:
            return [*crossings, Edge(merge, names, ("position",))]
        chunk = CHUNK_BYTES * 8 // self.dtype.bits
        chunks = self.swizzle.line_bytes // CHUNK_BYTES
        extents = (count(self.order) // (chunk * chunks), chunks, chunk)
        return [
            Edge(merge, names, ("linear",)),
            Edge(Split(extents), ("linear",), ("line", "chunk", "value")),
            Edge(Xor(self.swizzle.modulus), ("chunk", "line"), ("swizzled", "key")),
            Edge(Merge(extents), ("key", "swizzled", "value"), ("position",)),
        ]

    def placement(self) -> list[Edge]:
        """From "slot" and "position" to "address"."""
        if not self.pad:
            return [Edge(Join((self.slot_values, 1)), ("slot", "position"), ("address",))]
        run, pad = (size_bytes * 8 // self.dtype.bits for size_bytes in self.pad)
        return [
            Edge(Split((1, run)), ("position",), ("run", "in_run")),
            Edge(Join((self.slot_values, run + pad, 1)), ("slot", "run", "in_run"), ("address",)),
        ]

    def edges(self) -> list[Edge]:
        """From the tile's coordinates, "m.local" and so on, and "slot", to "address"."""
        found = []
        for axis in sorted({digit.axis for digit in self.order}):
            own = {digit.weight: digit for digit in self.order if digit.axis == axis}
            top = own[max(own)]
            # Digits that the buffer leaves out, such as those within a block of scales, lead nowhere.
            below = [own.get(digit.weight, digit) for digit in digits(axis, top.weight)]
            parts = [top, *reversed(below)]
            names = (f"{axis}#rest", *(digit.name for digit in parts))
            found.append(Edge(Split((1, *(digit.extent for digit in parts))), (f"{axis}.local",), names))
        return [*found, *self.arrangement(), *self.placement()]


def places(buffers: Iterable[Shared]) -> tuple[dict[str, int], int]:
    """The first byte of each buffer, and the bytes that all take."""
    starts, ends = {}, [0, 0]
    for buffer in sorted(buffers, key=lambda b: (-b.alignment, -b.size_bytes)):
        starts[buffer.label] = round_up(ends[buffer.overlays], buffer.alignment)
        ends[buffer.overlays] = starts[buffer.label] + buffer.size_bytes
    return starts, max(ends)


def conflicts(target: Target, addresses: NDArray[np.int64], size_bytes: int, writes: bool = False) -> int:
    """The extra passes that one wave's access takes, given each lane's byte address."""
    banks, groups = target.banks_for(writes), np.array(target.conflict_groups(size_bytes, writes))
    words = np.sort((addresses[groups, None] // 4 + np.arange(-(-size_bytes // 4))).reshape(len(groups), -1))
    is_new = np.diff(words, prepend=-1) != 0  # lanes that want the same word share it
    slots = (np.arange(len(groups))[:, None] * banks + words % banks)[is_new]
    return int((np.bincount(slots, minlength=len(groups) * banks).reshape(-1, banks).max(axis=1) - 1).sum())
