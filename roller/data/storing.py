"""Codes into a layout's bytes on the host, back out of them, and from one layout to another.

Layouts here are resolved, and shapes have at least two axes.
"""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.data import native
from roller.data.bits import Bytes, byte_count, pack, unpack
from roller.data.moves import Side, coordinates, move, strided
from roller.ops.expr import Index, evaluate, known_factor, var
from roller.ops.layout import Layout
from roller.ops.layout_steps import Transpose
from roller.ops.types import DataType

_BAND_BYTES = 1 << 21


def store(codes: NDArray[Any], dtype: DataType, layout: Layout) -> Bytes:
    """New flat bytes that hold `codes`, which may have any strides, in `layout`."""
    if layout.transposed:
        codes, layout = codes.swapaxes(-1, -2), layout.T
    shape = codes.shape
    if codes.size == 0:
        return blank(shape, dtype, layout)
    if (
        layout.is_plain
        and shape[-1] % dtype.group == 0
        and (codes.size < native.COMPILED_FROM or codes.flags.c_contiguous)
    ):
        return pack(codes if dtype.group > 1 else codes.copy(), dtype)
    large = shape[-2] * shape[-1] >= native.COMPILED_FROM
    if dtype.group > 1 and large and codes.strides[-1] == 1 and _group_offset(layout, *shape[-2:]) is not None:
        return _store_in_bands(codes, dtype, layout)
    stored = _blank_codes(shape, dtype, layout)
    move(strided(codes), _code_side(stored, shape, layout), (shape[-2], shape[-1]), codes.itemsize)
    return pack(stored, dtype)


def fetch(data: Bytes, shape: tuple[int, ...], dtype: DataType, layout: Layout) -> NDArray[Any]:
    """The codes that `data` holds, as a new array. It is column-major if they are stored so."""
    if layout.transposed:
        return fetch(data, transposed(shape), dtype, layout.T).swapaxes(-1, -2)
    rows, cols = shape[-2:]
    if dtype.group > 1 and 0 not in shape and _group_offset(layout, rows, cols) is not None:
        plain = Layout().resolve(dtype)
        return unpack(data if layout.is_plain else convert(data, shape, dtype, layout, plain), dtype).reshape(shape)
    return _fetch_codes(data, shape, dtype, layout)


def _fetch_codes(data: Bytes, shape: tuple[int, ...], dtype: DataType, layout: Layout) -> NDArray[Any]:
    codes = np.empty(shape, dtype.code_dtype)
    if codes.size:
        move(_code_side(unpack(data, dtype), shape, layout), strided(codes), (shape[-2], shape[-1]), codes.itemsize)
    return codes


def convert(
    data: Bytes,
    shape: tuple[int, ...],
    dtype: DataType,
    old: Layout,
    new: Layout,
    window: tuple[range, range] | None = None,
) -> Bytes:
    """New flat bytes that hold in the `new` layout what `data` holds in the `old` one, or a window of its matrices."""
    rows, cols = window or (range(shape[-2]), range(shape[-1]))
    if new.transposed:
        return convert(data, transposed(shape), dtype, old.T, new.T, (cols, rows))
    taken, group = (*shape[:-2], len(rows), len(cols)), dtype.group
    stays_packed = math.prod(taken) and cols.start % group == 0 and rows.step > 0 and cols.step == 1
    if not stays_packed or None in (_group_offset(old, *shape[-2:]), _group_offset(new, *taken[-2:])):
        return store(_fetch_codes(data, shape, dtype, old)[..., as_slice(rows), as_slice(cols)], dtype, new)
    stored, source = blank(taken, dtype, new), _group_side(data, shape, old)
    groups = len(rows), len(cols) // group
    row, col = coordinates(*groups)
    shifted = evaluate(source.offset, {"row": row * rows.step + rows.start, "col": col + cols.start // group})
    move(replace(source, offset=shifted), _group_side(stored, taken, new), groups, byte_count(group, dtype))
    return stored


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0)


def transposed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def fills(layout: Layout, rows: int, cols: int) -> list[tuple[int, int, tuple[Any, Any]]]:
    """For each step that adds padding: its number, its fill, and the shape of its output."""
    found: list[tuple[int, int, tuple[Any, Any]]] = []
    shape: tuple[Any, Any] = (rows, cols)
    for number, step in enumerate(layout.stored_chain):
        before, shape = shape, step.shape(*shape)
        if not isinstance(step, Transpose) and math.prod(shape) != math.prod(before):
            found.append((number, step.fill, shape))
    return found


def _blank_codes(shape: tuple[int, ...], dtype: DataType, layout: Layout) -> NDArray[Any]:
    count = math.prod(shape[:-2]) * layout.size(*shape[-2:])
    padding = fills(layout, *shape[-2:])
    if not padding:
        return (np.empty if count == math.prod(shape) else np.zeros)(count, dtype.code_dtype)
    number, fill, padded = padding[0]
    code = dtype.code_dtype.type(fill % (1 << dtype.bits))
    if all(later == fill for _, later, _ in padding):
        return np.full(count, code) if code else np.zeros(count, code.dtype)
    rest = Layout.of(*layout.stored_chain[number + 1 :]).resolve(dtype)
    return unpack(store(np.broadcast_to(code, (*shape[:-2], *padded)), dtype, rest), dtype)


def blank(shape: tuple[int, ...], dtype: DataType, layout: Layout) -> Bytes:
    """Flat bytes whose padding is filled, and whose elements are not yet written."""
    padding = {fill for _, fill, _ in fills(layout, *shape[-2:])}
    if dtype.group == 1 or padding - {0}:
        return pack(_blank_codes(shape, dtype, layout), dtype)
    count = math.prod(shape[:-2]) * layout.size(*shape[-2:])
    return (np.empty if count == math.prod(shape) else np.zeros)(byte_count(count, dtype), np.uint8)


@functools.lru_cache(256)
def _offset(layout: Layout, rows: int, cols: int) -> Index:
    return layout.offset(*coordinates(rows, cols), rows, cols)  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _group_offset(layout: Layout, rows: int, cols: int) -> "Index | None":
    """The byte offset of each group of columns that fills whole bytes, or None if the layout parts such groups."""
    dtype = layout.dtype
    assert dtype is not None
    if cols % dtype.group:
        return None
    member = var("member", dtype.group) if dtype.group > 1 else 0
    offset = evaluate(_offset(layout, rows, cols), {"col": var("col", cols // dtype.group) * dtype.group + member})
    first = evaluate(offset, {"member": 0})
    if offset - first != member or known_factor(first) % dtype.group:
        return None
    return first // dtype.group * byte_count(dtype.group, dtype)  # type: ignore[no-any-return]


def _equal_parts(memory: Bytes, shape: tuple[int, ...], offset: Index) -> Side:
    matrices = math.prod(shape[:-2])
    return Side(memory, np.arange(matrices) * (memory.size // matrices), offset)


def _code_side(codes: NDArray[Any], shape: tuple[int, ...], layout: Layout) -> Side:
    return _equal_parts(codes.view(np.uint8), shape, _offset(layout, *shape[-2:]) * codes.itemsize)


def _group_side(data: Bytes, shape: tuple[int, ...], layout: Layout) -> Side:
    offset = _group_offset(layout, *shape[-2:])
    assert offset is not None
    return _equal_parts(data, shape, offset)


def _store_in_bands(codes: Bytes, dtype: DataType, layout: Layout) -> Bytes:
    """Packs a few rows at a time, so that no second copy of the whole is made."""
    rows, cols = codes.shape[-2:]
    item = byte_count(dtype.group, dtype)
    stored = blank(codes.shape, dtype, layout)
    destination = _group_side(stored, codes.shape, layout)
    height = 1 << max(_BAND_BYTES // cols, 1).bit_length() - 1
    matrices = enumerate(np.ndindex(codes.shape[:-2]))
    for (number, matrix), start in itertools.product(matrices, range(0, rows, height)):
        band = range(start, min(start + height, rows))
        groups = pack(codes[matrix][start : band.stop], dtype).view(f"V{item}").reshape(len(band), -1)
        target = replace(destination, starts=destination.starts[number : number + 1])
        move(strided(groups, rows, start), target, (rows, cols // dtype.group), item, band)
    return stored
