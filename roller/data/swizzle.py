"""Putting data into a layout, and checking that it is in one."""

from typing import Any

import numpy as np

from roller.data import recall, storing
from roller.data.arrays import holds_pairs, host_array, is_column_major, on_device
from roller.data.packed import Packed, stored_size
from roller.data.tracing import untraced
from roller.ops.errors import RollerError
from roller.ops.layout import Layout
from roller.ops.layout_text import as_layout
from roller.ops.layouts import plain
from roller.ops.types import TYPES, UINT8, DataType, storage_type


@untraced
def preSwizzle(data: Any, layout: Layout | str, dtype: object = None) -> Packed:
    """`data` stored in `layout`, on the host or on the device where it is.

    A Packed is converted from the layout that it is in, so nothing is ever shuffled twice, and `layouts.plain()` undoes
    any layout. uint8 data is raw bits; `dtype`, or a layout from `cmd.layout`, says if they are fp4 or fp6.
    """
    key = recall.signature(data, layout, dtype)
    if results := recall.repeat(key, data):
        return results[0]
    layout = as_layout(layout)
    if len(np.shape(data)) < 2:
        raise RollerError(f"a layout acts on the last two axes, but the data has shape {tuple(np.shape(data))}")
    if not isinstance(data, Packed) and not on_device(data) and not holds_pairs(data):
        data = host_array(data, "the data")[0]
    given = storage_type(data.dtype)
    packs_bytes = given is UINT8 and layout.dtype is not None and layout.dtype.group > 1
    wanted = storage_type(dtype or (layout.dtype if packs_bytes else given))
    _check_type(given, wanted, "the data")
    resolved = layout.resolve(wanted)
    if isinstance(data, np.ndarray) and given.bits == wanted.bits:
        resolved.check(data.shape)
        return Packed(storing.store(data.view(wanted.code_dtype), wanted, resolved), data.shape, wanted, layout)
    source = as_packed(data, wanted, "N" if layout.transposed else "T", "the data")
    stored_size(source.shape, wanted, layout)
    if isinstance(data, Packed) and _is_stored_so(source, resolved):
        return Packed(source.data, source.shape, wanted, layout)
    if source.on_device:
        from roller.data import device

        return recall.run_and_remember(key, device.copying(source, layout), data, source)[0]
    stored = storing.convert(source.data, source.shape, wanted, source.resolved, resolved)
    return Packed(stored, source.shape, wanted, layout)


def _is_stored_so(packed: Packed, layout: Layout) -> bool:
    """Whether the bytes, padding included, are those of `layout`."""
    rows, cols = packed.shape[-2:]
    if packed.resolved.stored_chain == layout.stored_chain:
        return True
    unpadded = packed.batch_stride == layout.size(rows, cols) == rows * cols
    return unpadded and layout.matches(packed.layout, packed.shape, packed.dtype)


def _check_type(given: DataType, wanted: DataType, what: str) -> None:
    same_values = (given.numpy, given.is_float) == (wanted.numpy, wanted.is_float)
    if not same_values and (given.is_float or given.numpy != wanted.code_dtype):
        raw = f", or its raw bits as {wanted.code_dtype}" if wanted.is_float else ""
        fix = "quantise it with roller.quantize" if given.bits > 8 >= wanted.bits else "convert it"
        other_fix = f", or declare it as {given}" * (given.name in TYPES)
        raise RollerError(f"{what} must be {wanted}{raw}, but is {given}: {fix}{other_fix}")


def as_packed(x: Any, dtype: object = None, order: str = "T", what: str = "the data") -> Packed:
    """An array as plain data of `dtype` in `order`, copied only if need be. Device arrays and Packed keep their order.

    Unsigned integers are raw bits. fp4 and fp6 in them are packed along the order's fast axis.
    """
    if isinstance(x, Packed):
        wanted = storage_type(dtype or x.dtype)
        _check_type(x.dtype, wanted, what)
        return x.view(wanted)
    array, given = (x, storage_type(x.dtype)) if on_device(x) else host_array(x, what)
    wanted = storage_type(dtype or given)
    _check_type(given, wanted, what)
    held = UINT8 if holds_pairs(x) else given
    if (holds_pairs(x) or (on_device(x) and held.bits == wanted.bits)) and min(array.shape[-2:], default=0) > 1:
        order = "N" if is_column_major(array) else "T"
    layout = plain(order if array.ndim > 1 else "T")
    if on_device(x):
        return Packed(x.swapaxes(-1, -2) if layout.transposed else x, x.shape, held, layout).view(wanted)
    codes = np.atleast_2d(array).view(held.code_dtype)
    stored = codes.swapaxes(-1, -2) if layout.transposed else codes
    if held.group > 1 or not stored.flags.c_contiguous:
        stored = storing.store(codes, held, layout.resolve(held))
    return Packed(stored, array.shape, held, layout).view(wanted)


def in_layout(packed: Packed, layout: Layout, what: str) -> Packed:
    """`packed`, if it is in `layout`. Plain host data may be in the other plain order; anything else is refused."""
    if packed.layout.matches(layout, packed.matrices, packed.dtype):
        return packed
    if packed.layout.is_plain and layout.is_plain and not packed.on_device:
        stored = storing.convert(
            packed.data, packed.matrices, packed.dtype, packed.resolved, layout.resolve(packed.dtype)
        )
        return Packed(stored, packed.shape, packed.dtype, layout)
    fix = f"convert it with roller.preSwizzle({what}, cmd.layout({what!r}))"
    if not layout.is_plain and packed.layout.T.matches(layout, storing.transposed(packed.matrices), packed.dtype):
        fix = f"if it is the transpose of {what}, as N x K weights are, pass its .T; else {fix}"
    elif layout.is_plain and not packed.layout.is_plain:
        fix += ", or declare its layout with SubTileTranspose"
    raise RollerError(f"{what} is declared in layout {layout}, but was given in layout {packed.layout}: {fix}")
