"""Moves the items of matrices from one placement in host memory to another.

A placement is an index expression of "row" and "col": a layout's own offset, or an array's strides. Where both
placements repeat from block to block, one block's permutation is compiled; otherwise NumPy evaluates them.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from roller.data import native
from roller.data.bits import Bytes
from roller.data.shuffles import BlockMove, Offsets, block_move
from roller.ops.expr import Index, ceil_div, evaluate, terms_of, var, variables

_ITEMS_AT_ONCE = 1 << 16
_BLOCK_BYTES = 64  # a block's side: one cache line
_LARGEST_BLOCK_BYTES = 1 << 17
_PIECE_BYTES = 1 << 22  # what a thread takes at a time
_MOST_FOLDS = 4
_TALL = 4  # cache lines in the height of a block that is written down its columns


@dataclass(frozen=True)
class Side:
    """Item (row, col) of matrix i is at byte `starts`[i] + `offset` of `memory`."""

    memory: Bytes
    starts: Offsets
    offset: Index


def coordinates(rows: int, cols: int) -> tuple[Index, Index]:
    return var("row", rows), var("col", cols)


def strided(array: NDArray[Any], rows: int | None = None, first_row: int = 0) -> Side:
    """A non-empty array with any strides. It may hold only some of a matrix's `rows`, from `first_row` on."""
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    memory = as_strided(lowest.reshape(1).view(np.uint8), (sum(map(abs, reaches)) + array.itemsize,), (1,))
    starts = np.array([-sum(min(reach, 0) for reach in reaches) - first_row * array.strides[-2]])
    for extent, stride in zip(array.shape[:-2], array.strides[:-2], strict=True):
        starts = (starts[:, None] + np.arange(extent) * stride).ravel()
    row, col = coordinates(rows or array.shape[-2], array.shape[-1])
    return Side(memory, starts, row * array.strides[-2] + col * array.strides[-1])


def move(source: Side, destination: Side, shape: tuple[int, int], item: int, band: range | None = None) -> None:
    """Copies each `item`-byte element of every matrix of `shape`, or only the rows in `band`."""
    offsets, folds, block = (source.offset, destination.offset), 1, None
    if len(source.starts) * math.prod(shape) >= native.COMPILED_FROM:
        offsets, folds = (offsets, 1) if band else _folded(offsets, shape[0])
        block = _block_shape(offsets, (shape[0] // folds, shape[1]), item)
    if block is None:
        _move_by_index(source, destination, band or range(shape[0]), shape[1], item)
        return
    row_cuts, col_cuts = _cut(band or range(shape[0] // folds), block[0]), _cut(range(shape[1]), block[1])
    for (rows, height), (cols, width) in itertools.product(row_cuts, col_cuts):
        mover = _block_move(offsets, folds, rows.start % block[0], height, width, item)
        run = functools.partial(mover, source.memory.ctypes.data, destination.memory.ctypes.data)
        for origins in _origins(source, destination, rows, cols):
            size = len(origins) * folds * height * width * item
            native.in_parallel(run, np.array_split(origins, min(ceil_div(size, _PIECE_BYTES), len(origins))), size)


def _at(offset: Index, row: Any, col: Any, fold: Any = 0) -> Offsets:
    return np.broadcast_to(evaluate(offset, {"row": row, "col": col, "fold": fold}), np.broadcast(row, col, fold).shape)


@functools.lru_cache(256)
def _folded(offsets: tuple[Index, Index], rows: int) -> tuple[tuple[Index, Index], int]:
    """Where a placement interleaves a few equal parts of the rows, a block takes its rows from each of those folds."""
    spans = {span for offset in offsets for span in _moduli(offset, "row")}
    folds = max((n for n in range(2, _MOST_FOLDS + 1) if rows % n == 0 and rows // n in spans), default=1)
    if folds == 1:
        return offsets, 1
    row = var("fold", folds) * (rows // folds) + var("row", rows // folds)
    return (evaluate(offsets[0], {"row": row}), evaluate(offsets[1], {"row": row})), folds


def _batches(matrices: int, rows: range, cols: range) -> Iterator[tuple[slice, Offsets, Offsets]]:
    """Pieces of bounded size that cover the given rows and columns of every matrix."""
    width = min(len(cols), _ITEMS_AT_ONCE)
    height = min(len(rows), _ITEMS_AT_ONCE // width)
    depth = _ITEMS_AT_ONCE // (height * width)
    for i, r, c in itertools.product(
        range(0, matrices, depth), range(0, len(rows), height), range(0, len(cols), width)
    ):
        row, col = (np.arange(part.start, part.stop, part.step) for part in (rows[r : r + height], cols[c : c + width]))
        yield slice(i, i + depth), row[:, None], col


def _move_by_index(source: Side, destination: Side, rows: range, cols: int, item: int) -> None:
    kind = np.dtype(f"V{item}" if item & (item - 1) else f"u{item}")
    # Overlapping views, whose item i starts at byte i.
    read, written = (
        as_strided(side.memory[:item].view(kind), (side.memory.size - item + 1,), (1,))
        for side in (source, destination)
    )
    for matrices, row, col in _batches(len(source.starts), rows, range(cols)):
        here, there = (side.starts[matrices, None, None] + _at(side.offset, row, col) for side in (source, destination))
        written[there] = read[here]


def _repeats(offset: Index, name: str, extent: int, period: int) -> bool:
    """Whether it is proved that every `period` values of one variable are placed as the first are, but for a shift."""
    if period >= extent:
        return True
    inner = var("inner", period) if period > 1 else 0
    shifted = evaluate(offset, {name: var("outer", ceil_div(extent, period)) * period + inner})
    return variables(shifted - evaluate(offset, {name: inner})) <= {"outer"}


def _moduli(offset: Index, name: str) -> Iterator[int]:
    """Spans of the variable `name` that the digits of `offset` could repeat after."""
    for atom, _ in terms_of(offset):
        if name in atom.variables and atom.kind != "var":
            inner = [span for operand in atom.operands for span in _moduli(operand, name)]
            factor = atom.operands[1] if isinstance(atom.operands[1], int) else 1
            yield from inner
            yield factor * math.lcm(*inner)


@functools.lru_cache(256)
def _block_shape(offsets: tuple[Index, Index], shape: tuple[int, int], item: int) -> tuple[int, int] | None:
    """A block by which both placements repeat, with sides as near to a cache line as they allow."""
    sides = []
    line = max(_BLOCK_BYTES // item, 16)
    downward = min(shape) > line and _at(offsets[1], line, 0) < _at(offsets[1], 0, line)
    for name, extent, wanted in zip(("row", "col"), shape, (line * _TALL if downward else line, line), strict=True):
        spans = {span for offset in offsets for span in _moduli(offset, name)}
        tried = {math.lcm(span, least) for span in {1, *spans, math.lcm(*spans)} for least in (1, 16, wanted)}
        ideal = max(wanted, min(math.lcm(*spans), 2 * line))  # a whole tile, if it is small, has the longest runs
        ranked = sorted({min(side, extent) for side in (*tried, extent)}, key=lambda side: abs(math.log(side / ideal)))
        sides.append(next(s for s in ranked if all(_repeats(o, name, extent, s) for o in offsets)))
    return (sides[0], sides[1]) if math.prod(sides) * item <= _LARGEST_BLOCK_BYTES else None


def _cut(span: range, side: int) -> list[tuple[range, int]]:
    """`span` as (starts, length) pieces that stay within blocks: a head, the whole blocks, and a tail."""
    first = min(ceil_div(span.start, side) * side, span.stop)
    last = max(span.stop // side * side, first)
    pieces = [(span.start, first, first - span.start), (first, last, side), (last, span.stop, span.stop - last)]
    return [(range(start, stop, side), length) for start, stop, length in pieces if start < stop]


@functools.lru_cache(64)
def _block_move(
    offsets: tuple[Index, Index], folds: int, first_row: int, height: int, width: int, item: int
) -> BlockMove:
    row, col = np.arange(first_row, first_row + height)[:, None], np.arange(width)
    fold = np.arange(folds)[:, None, None]
    within = [_at(offset, row, col, fold) - _at(offset, first_row, 0) for offset in offsets]
    return block_move(*((places[..., None] + np.arange(item)).ravel() for places in within))


def _origins(source: Side, destination: Side, rows: range, cols: range) -> Iterator[Offsets]:
    for matrices, row, col in _batches(len(source.starts), rows, cols):
        sides = [side.starts[matrices, None, None] + _at(side.offset, row, col) for side in (source, destination)]
        yield np.stack(sides, axis=-1).reshape(-1, 2)
