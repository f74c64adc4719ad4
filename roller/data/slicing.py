"""Indexing a Packed."""

import math
from typing import Any

import numpy as np

from roller.data import storing
from roller.data.bits import byte_count
from roller.data.moves import coordinates
from roller.data.packed import Packed, stored_size
from roller.ops.errors import RollerError
from roller.ops.layout import Layout


def index(packed: Packed, key: Any) -> Any:
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [i for i, part in enumerate(parts) if part is Ellipsis]
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (packed.ndim - len(parts) + len(ellipses))
    if len(parts) == packed.ndim >= 2 and set(map(type, parts)) <= {int, slice} and int in map(type, parts[-2:]):
        return _few_values(packed, parts)
    whole_matrices = len(parts) == packed.ndim >= 2 and all(isinstance(part, slice) for part in parts[-2:])
    if not whole_matrices or any(part is None or np.ndim(part) > 1 for part in parts):
        return np.asarray(packed)[key]
    rows, cols = (range(extent)[part] for extent, part in zip(packed.shape[-2:], parts[-2:], strict=True))
    return _window(_matrices(packed, tuple(parts[:-2])), rows, cols)


def _few_values(packed: Packed, parts: list[Any]) -> Any:
    """Decodes only the row or column that an integer picks."""
    np.broadcast_to(0, packed.shape)[tuple(parts)]  # NumPy's own error, if one is out of range
    narrow = [slice(x, x + 1 or None) if isinstance(x, int) else x for x in parts[-2:]]
    picks = (0 if isinstance(x, int) else slice(None) for x in parts[-2:])
    return np.asarray(index(packed.to("cpu"), (*parts[:-2], *narrow)))[(..., *picks)][()]


def _matrices(packed: Packed, key: tuple[Any, ...]) -> Packed:
    chosen = np.asarray(np.arange(math.prod(packed.shape[:-2])).reshape(packed.shape[:-2])[key])
    numbers, size = chosen.ravel(), byte_count(packed.batch_stride, packed.dtype)
    if (np.diff(numbers) == 1).all():
        first = int(numbers[0]) if numbers.size else 0
        data = packed.data[first * size : (first + numbers.size) * size]
    else:
        data = packed.data.reshape(math.prod(packed.shape[:-2]), size)[numbers]
    return Packed(data, chosen.shape + packed.shape[-2:], packed.dtype, packed.layout)


def _window(packed: Packed, rows: range, cols: range) -> Packed:
    if (rows, cols) == tuple(map(range, packed.shape[-2:])):
        return packed
    shape, layout = (*packed.shape[:-2], len(rows), len(cols)), packed.layout
    try:
        packed.resolved.check(shape)
    except RollerError:
        layout = layout.padded()
    resolved = layout.resolve(packed.dtype)
    if (span := _own_bytes(packed, resolved, rows, cols)) is not None:
        data = packed.data[span]
    elif 0 in shape:
        data = packed.data[:0]
    elif getattr(packed.data, "is_meta", False):
        data = packed.data.new_empty(stored_size(shape, packed.dtype, layout))
    elif packed.on_device:
        from roller.data import device

        data = device.copying(packed, layout, (rows, cols))(packed.data)[0].data
    else:
        data = storing.convert(packed.data, packed.shape, packed.dtype, packed.resolved, resolved, (rows, cols))
    return Packed(data, shape, packed.dtype, layout)


def _own_bytes(packed: Packed, layout: Layout, rows: range, cols: range) -> slice | None:
    """The bytes that hold the window and nothing else, where it is one run that is already in `layout`."""
    shape = len(rows), len(cols)
    size = layout.size(*shape)
    if not size or math.prod(packed.shape[:-2]) != 1 or (rows.step, cols.step) != (1, 1) or size != math.prod(shape):
        return None
    row, col = coordinates(*shape)
    inside = packed.resolved.offset(row + rows.start, col + cols.start, *packed.shape[-2:])
    start = inside - layout.offset(row, col, *shape)
    if not isinstance(start, int) or start % packed.dtype.group:
        return None
    return slice(byte_count(start, packed.dtype), byte_count(start + size, packed.dtype))
