"""Values to block-scaled elements and scales, and back."""

import itertools
import math
from collections.abc import Hashable
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from roller.data import native, recall, storing
from roller.data.arrays import host_array, on_device
from roller.data.bits import Bytes, byte_count, pack
from roller.data.packed import Packed
from roller.data.quantizer import SOURCE_TYPES, Format, quantize_rows
from roller.data.swizzle import as_packed
from roller.data.tracing import untraced
from roller.ops.errors import RollerError
from roller.ops.expr import ceil_div, round_up
from roller.ops.layouts import plain
from roller.ops.quantization import (
    BLOCKS,
    block_length,
    block_shape,
    check_block,
    check_format,
    quantize_codes,
    refuse_odd_blocks,
    scale_shape,
    spread,
)
from roller.ops.types import UINT8, DataType, as_scale_type, data_type, storage_type

Quantized = tuple[Packed, Packed]
_TILE_VALUES = 1 << 20  # one pass reads a tile once from memory, and a second time from cache
_DEFINED_AT_ONCE = 1 << 15


@overload
def quantize(
    x: Any, dtype: object, axis: int = -1, block: int = 32, scale_type: object = "e8m0", mode: str | None = None
) -> Quantized: ...


@overload
def quantize(
    x: Any, dtype: object, axis: Literal["both"], block: int = 32, scale_type: object = "e8m0", mode: str | None = None
) -> tuple[Quantized, Quantized]: ...


@untraced
def quantize(
    x: Any, dtype: object, axis: int | str = -1, block: int = 32, scale_type: object = "e8m0", mode: str | None = None
) -> Any:
    """`x` as (elements, scales), with one scale for each `block` values along `axis`, one of the last two.

    Both are plain Packed with `axis` contiguous. `mode` picks the e8m0 scale: "floor" (the default), "rceil", "even" or
    "ceil". `axis="both"` reads `x` once and returns two such pairs: blocks along each row, then down each column.
    """
    key = recall.signature(x, dtype, axis, block, scale_type, mode)
    results = recall.repeat(key, x) or _quantize(
        x, Format(data_type(dtype), block, data_type(scale_type), mode), axis, key
    )
    return tuple(results) if len(results) == 2 else (tuple(results[:2]), tuple(results[2:]))


def _quantize(x: Any, form: Format, axis: object, key: Hashable | None) -> list[Packed]:
    check_format(form.dtype, form.block, form.scale_type, form.mode)
    if isinstance(x, Packed) and not x.on_device:
        x = np.asarray(x)
    is_on_device = isinstance(x, Packed) or on_device(x)
    values, source = (x, storage_type(x.dtype)) if is_on_device else host_array(x, "x")
    if source.bits <= 8:
        raise RollerError(f"x must hold numbers of 16 bits or more, not {source}: dequantise or convert it first")
    shape = tuple(values.shape)
    axes = (-1, -2) if isinstance(axis, str) and axis == "both" and len(shape) > 1 else (_block_axis(axis, shape),)
    if is_on_device:
        from roller.data import device

        packed = as_packed(values, what="x")
        return recall.run_and_remember(key, device.quantizing(packed, form, axes), x, packed)
    stored = itertools.chain(*_on_host(np.atleast_2d(values), source, form, axes))
    forms = (result for along in axes for result in form.results(shape, along))
    return [Packed(data, *result) for data, result in zip(stored, forms, strict=True)]


def _block_axis(axis: object, shape: tuple[int, ...]) -> int:
    """`axis` as -1 or -2."""
    choices = {a + shift: a for a in (-1, -2)[: len(shape)] for shift in (0, len(shape))}
    if not isinstance(axis, int | np.integer) or axis not in choices:
        raise RollerError(f"blocks run along one of the last two axes of shape {shape}, not along axis {axis!r}")
    return choices[int(axis)]


def _on_host(values: NDArray[Any], source: DataType, form: Format, axes: tuple[int, ...]) -> list[tuple[Bytes, Bytes]]:
    """For each axis, elements and scales as stored: one row for each line of blocks."""
    if axes == (-1,) and values.size and values.flags.c_contiguous:
        values = values.reshape(-1, values.shape[-1])  # a batch of small matrices is one tall one
    batch, (rows, cols) = values.shape[:-2], values.shape[-2:]
    outputs = []
    for axis in axes:
        lines, length = (rows, cols) if axis == -1 else (cols, rows)
        widths = byte_count(round_up(length, form.dtype.group), form.dtype), ceil_div(length, form.block)
        elements, scales = (np.empty((*batch, lines, width), np.uint8) for width in widths)
        outputs.append((elements, scales))
    compiled = source in SOURCE_TYPES and values.size >= native.COMPILED_FROM // 2
    width = max(1, min(cols, _TILE_VALUES if axes == (-1,) and values.strides[-1] == values.itemsize else 2048))
    height = round_up(_TILE_VALUES // width, form.block)

    def quantize_tile(corner: tuple[Any, ...]) -> None:
        matrix, row, col = corner
        tile = values[matrix][row : row + height, col : col + width]
        for axis, (elements, scales) in zip(axes, outputs, strict=True):
            lines, first, start = (tile, row, col) if axis == -1 else (tile.T, col, row)
            stored = elements[matrix][first:, byte_count(start, form.dtype) :]
            _quantize_lines(lines, source, form, stored, scales[matrix][first:, start // form.block :], compiled)

    corners = itertools.product(np.ndindex(batch), range(0, rows, height), range(0, cols, width))
    native.in_parallel(quantize_tile, list(corners), values.nbytes)
    return outputs


def _quantize_lines(
    lines: NDArray[Any], source: DataType, form: Format, elements: Bytes, scales: Bytes, compiled: bool
) -> None:
    """Writes the top left corners of `elements` and `scales`."""
    done = lines.shape[1] // form.block * form.block * compiled
    if done:
        whole = lines[:, :done]
        if whole.strides[1] != whole.itemsize:
            whole = storing.store(whole.view(source.code_dtype), source, plain().resolve(source)).reshape(
                len(lines), -1
            )
            whole = whole.view(source.code_dtype)
        quantize_rows(whole, source, form, elements, scales)
    rest, elements, scales = (
        lines[:, done:],
        elements[:, byte_count(done, form.dtype) :],
        scales[:, done // form.block :],
    )
    height = ceil_div(_DEFINED_AT_ONCE, max(rest.shape[1], 1))
    for top in range(0, len(rest) if rest.size else 0, height):
        codes, found = quantize_codes(rest[top : top + height], form.dtype, 1, form.block, form.scale_type, form.mode)
        stored = pack(np.pad(codes, ((0, 0), (0, -codes.shape[1] % form.dtype.group))), form.dtype)
        for output, part in ((elements, stored.reshape(len(codes), -1)), (scales, found)):
            output[top : top + len(part), : part.shape[1]] = part


def beside_matrix(scales: Packed) -> Packed:
    """A tensor's single scale, which checkpoints store with one axis or none, as 1 x 1."""
    return Packed(scales.data, (1, 1), scales.dtype, scales.layout) if scales.shape in ((), (1,)) else scales


@untraced
def dequantize(
    elements: Any, scales: Any, axis: int | None = None, block: int | None = None, dtype: object = "fp32"
) -> Any:
    """Each element times its block's scale, as an array of `dtype` where they are. The shapes tell the blocks.

    Both may be in any layout. uint8 scales are e8m0 codes.
    """
    data, factors = as_packed(elements, what="elements"), as_packed(scales, what="scales")
    if data.dtype is UINT8:
        raise RollerError("elements of uint8 do not tell their type: pass roller.Packed(bytes, shape, type)")
    scale_type = as_scale_type(factors.dtype)
    if not (data.dtype.is_float and scale_type.is_float):
        raise RollerError(f"elements and scales must be floats, not {data.dtype} and {scale_type}")
    factors = beside_matrix(factors) if data.ndim == 2 else factors
    blocks = _blocks(data.shape, factors.shape, axis, block)
    wanted = storage_type(dtype)
    if data.on_device or factors.on_device:
        from roller.data import device

        return device.dequantize(data, factors.view(scale_type), blocks, data_type(wanted))
    along = -1 if blocks[1] > 1 else -2
    across, size = blocks if along == -1 else blocks[::-1]
    codes, per_block = (np.atleast_2d(packed.codes()).swapaxes(along, -1) for packed in (data, factors))
    per_block = spread(per_block, -2, across, codes.shape[-2])
    lines, length = math.prod(codes.shape[:-1]), codes.shape[-1]
    result = np.empty(codes.shape, wanted.code_dtype)
    out, codes, per_block = (array.reshape(lines, array.shape[-1]) for array in (result, codes, per_block))
    height = ceil_div(_DEFINED_AT_ONCE, max(length, 1))
    with np.errstate(invalid="ignore", over="ignore"):
        for band in (slice(top, top + height) for top in range(0, lines, height)):
            values = data.dtype.decode(codes[band]) * spread(scale_type.decode(per_block[band]), 1, size, length)
            out[band] = wanted.encode(values.astype(np.float32) if wanted.bits < 32 else values)  # as kernels round
    return result.swapaxes(along, -1).reshape(data.shape).view(wanted.numpy)


def _blocks(shape: tuple[int, ...], scales: tuple[int, ...], axis: int | None, block: int | None) -> tuple[int, int]:
    """The rows and columns that share a scale: those of `quantize` if they fit, or else any that `matmul` takes."""
    check_block(block)
    axes = (-1, -2)[: len(shape)] if axis is None else (_block_axis(axis, shape),)
    usual = list(itertools.product(axes, BLOCKS[::-1] if block is None else (block,)))
    for along, length in usual:
        if scale_shape(shape, along, length) == scales:
            return block_shape(along, length)
    are_matrices = len(shape) == len(scales) > 1 and shape[:-2] == scales[:-2]
    if are_matrices and not block:
        refuse_odd_blocks("scales", shape, scales)
    for along in axes if are_matrices else ():
        rows, cols = lengths = [block_length(shape[x], scales[x], (x == along and block) or 1) for x in (-2, -1)]
        if rows and cols and (lengths[along] == block if block else lengths[along] != 1):
            return rows, cols
    shapes = " or ".join(dict.fromkeys(str(scale_shape(shape, *each)) for each in usual))
    raise RollerError(f"elements of shape {shape} need scales of shape {shapes}, not {scales}")
