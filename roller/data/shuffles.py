"""Compiles a permutation of a block of bytes to vector loads, shuffles and stores.

The block falls into *bundles*: a few source vectors whose bytes fill as many destination vectors. One loop body serves
every bundle, and reads their offsets from a table, so the code is short and is the same for every matrix size.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roller.data.native import compile_function, loop, shuffle

Offsets = NDArray[np.int64]
_VECTOR_BYTES = 16
_WIDEST_COPY = 64
_PAGE_BYTES = 4096
_CROWDED = 1 << 13  # pages read x pages written, from which reading ahead pushes a block out of the cache
_BLOCKS_AHEAD = 2  # a block reads more rows at once than the hardware prefetcher follows


@dataclass(frozen=True)
class BlockMove:
    function: Callable[..., None]
    bundles: Offsets  # a row for each: the offsets of its source vectors, then of its destination vectors

    def __call__(self, source: int, destination: int, origins: Offsets) -> None:
        """Moves one block for each (source offset, destination offset) row of contiguous `origins`."""
        self.function(
            source, destination, origins.ctypes.data, len(origins), self.bundles.ctypes.data, len(self.bundles)
        )


def block_move(sources: Offsets, destinations: Offsets) -> BlockMove:
    """The code that takes the byte at each of `sources` to the matching one of `destinations`."""
    by_destination = np.argsort(destinations, kind="stable")
    sources, destinations = sources[by_destination], destinations[by_destination]
    breaks = np.flatnonzero((np.diff(sources) != 1) | (np.diff(destinations) != 1)) + 1
    run = int(np.gcd.reduce(breaks, initial=len(sources)))
    copied = max(width for width in range(1, _WIDEST_COPY + 1) if run % width == 0)
    for width in (_VECTOR_BYTES, _VECTOR_BYTES // 2, _VECTOR_BYTES // 4, _VECTOR_BYTES // 8):
        if width > copied and (move := _shuffled(sources, destinations, width)):
            return move
    return _ordered(copied, np.arange(copied), np.stack([sources[::copied], destinations[::copied]], axis=1))


def _ordered(width: int, places: Offsets, bundles: Offsets) -> BlockMove:
    """Bundles follow the side that is spread over more pages, whose cache lines would not last until a second visit."""
    read, written = (len(np.unique(side // _PAGE_BYTES)) for side in np.hsplit(bundles, 2))
    scattered = bundles[:, 0 if read >= written else bundles.shape[1] // 2]
    function = _compile(width, tuple(places.tolist()), _BLOCKS_AHEAD if read * written < _CROWDED else 0)
    return BlockMove(function, bundles[np.argsort(scattered, kind="stable")])


def _in_whole_vectors(ascending: Offsets, width: int) -> bool:
    return len(ascending) % width == 0 and bool((np.diff(ascending.reshape(-1, width)) == 1).all())


def _shuffled(sources: Offsets, destinations: Offsets, width: int) -> BlockMove | None:
    """The move in vectors of `width` bytes, if all bundles are alike and each spreads its bytes evenly."""
    by_source = np.argsort(sources, kind="stable")
    if not (_in_whole_vectors(sources[by_source], width) and _in_whole_vectors(destinations, width)):
        return None
    # Row v: the bytes of source vector v, by their ranks in the destination.
    ranks: Offsets = by_source.reshape(-1, width)
    count = len(np.unique(ranks[0] // width))
    if len(ranks) % count or width % count:
        return None
    arranged = np.argsort(ranks.min(axis=1), kind="stable")
    ranks = ranks[arranged].reshape(-1, count, width)
    written = np.sort(ranks // width, axis=2).reshape(len(ranks), count, count, -1)
    if not (written == written[:, :1, :, :1]).all() or not (np.diff(written[:, 0, :, 0]) > 0).all():
        return None
    vectors = written[:, 0, :, 0]
    places = (ranks[..., None] // width > vectors[:, None, None, :]).sum(axis=-1) * width + ranks % width
    if not (places == places[0]).all():
        return None
    read = sources[by_source[::width]][arranged].reshape(-1, count)
    bundles = np.concatenate([read, destinations[vectors * width]], axis=1)
    return _ordered(width, places[0].ravel(), bundles)


def _butterfly(width: int, places: tuple[int, ...]) -> tuple[list[str], list[str]]:
    """Shuffles that take byte i of the vectors %v0, %v1, ... to `places`[i], and the names of the results.

    Each round merges pairs of vectors and cuts the merge in two, which LLVM matches to single unpack instructions.
    """
    held = [places[start : start + width] for start in range(0, len(places), width)]
    names = [f"%v{i}" for i in range(len(held))]
    lines: list[str] = []

    def take(first: int, second: int, wanted: list[int]) -> tuple[str, tuple[int, ...]]:
        both, result = held[first] + held[second], f"%s{len(lines)}"
        lines.append(shuffle(result, f"<{width} x i8>", names[first], names[second], map(both.index, wanted)))
        return result, tuple(wanted)

    if len(held) == 1:
        return lines, [take(0, 0, sorted(places))[0]]
    for distance in (1 << bit for bit in range(len(held).bit_length() - 1)):
        for low in (i for i in range(len(held)) if not i & distance):
            high = low + distance
            merged = sorted(held[low] + held[high])
            halves = take(low, high, merged[:width]), take(low, high, merged[width:])
            (names[low], held[low]), (names[high], held[high]) = halves
    return lines, [name for _, name in sorted(zip(held, names, strict=True))]


@functools.cache
def _compile(width: int, places: tuple[int, ...], ahead: int) -> Callable[..., None]:
    count, vector = len(places) // width, f"<{width} x i8>"

    def address(name: str, base: str, table: str, columns: int, row: str, column: int) -> list[str]:
        return [
            f"{name}.entry = getelementptr [{columns} x i64], ptr {table}, i64 {row}, i64 {column}",
            f"{name}.offset = load i64, ptr {name}.entry",
            f"{name} = getelementptr i8, ptr {base}, i64 {name}.offset",
        ]

    body: list[str] = []
    for i in range(count):
        body += address(f"%read{i}", "%from", "%bundles", 2 * count, "%bundle", i)
        body.append(f"%v{i} = load {vector}, ptr %read{i}, align 1")
        body.append(f"%soon{i} = getelementptr i8, ptr %ahead, i64 %read{i}.offset")
        body.append(f"call void @llvm.prefetch.p0(ptr %soon{i}, i32 0, i32 2, i32 1)")
    shuffles, results = _butterfly(width, places)
    body += shuffles
    for i, result in enumerate(results):
        body += address(f"%write{i}", "%to", "%bundles", 2 * count, "%bundle", count + i)
        body.append(f"store {vector} {result}, ptr %write{i}, align 1")
    block = [
        *address("%from", "%source", "%origins", 2, "%block", 0),
        *address("%to", "%destination", "%origins", 2, "%block", 1),
        f"%later = add i64 %block, {ahead}",
        "%last = sub i64 %blocks, 1",
        "%fetched = call i64 @llvm.smin.i64(i64 %later, i64 %last)",
        *address("%ahead", "%source", "%origins", 2, "%fetched", 0),
        *loop("bundle", "%bundle_count", body),
    ]
    arguments = ["ptr %source", "ptr %destination", "ptr %origins", "i64 %blocks", "ptr %bundles", "i64 %bundle_count"]
    return compile_function(arguments, loop("block", "%blocks", block))
