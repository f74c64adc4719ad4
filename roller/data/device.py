"""preSwizzle, quantize and dequantize as Commands, for arrays on a GPU. With a `target`, host data runs them too."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roller.data import storing
from roller.data.bits import pack
from roller.data.packed import Packed, stored_size
from roller.data.quantizer import Format, block_major
from roller.ops import BlockQuantize, BlockScale, Command, SubTileTranspose, T_Store_Tiled, Tensor
from roller.ops.layout import Layout
from roller.ops.quantization import scale_shape
from roller.ops.tags import Tag
from roller.ops.types import UINT8, DataType, data_type
from roller.program import Program, compile
from roller.runtime import devices
from roller.runtime.libraries import library_of, place_of

Window = tuple[range, range]


@dataclass(frozen=True)
class _Output:
    """How to make one result, with its padding filled."""

    shape: tuple[int, ...]
    dtype: DataType
    layout: Layout

    @functools.cached_property
    def nbytes(self) -> int:
        return stored_size(self.shape, self.dtype, self.layout)

    @functools.cached_property
    def fill_bytes(self) -> frozenset[int]:
        """The bytes that its padding is made of."""
        rows, cols = _as_batch(self.shape)[-2:]
        resolved = self.layout.resolve(self.dtype)
        fills = [fill for _, fill, _ in storing.fills(resolved, rows, cols)] or [0] * (
            resolved.size(rows, cols) > rows * cols
        )
        codes = (np.repeat(np.array(fills, np.uint64), self.dtype.group) % (1 << self.dtype.bits)).astype(
            self.dtype.code_dtype
        )
        return frozenset(pack(codes, self.dtype).tolist())

    def allocate(self, like: Any) -> Packed:
        if len(self.fill_bytes) > 1:
            data = _upload(like, storing.blank(_as_batch(self.shape), self.dtype, self.layout.resolve(self.dtype)))
        else:
            data = library_of(like).allocator(like, (self.nbytes,), UINT8, min(self.fill_bytes, default=None))()
        return Packed.unchecked(data, self.shape, self.dtype, self.layout)


_output = functools.lru_cache(1024)(_Output)


def lay_out(source: Packed, layout: Layout, window: Window | None = None, target: str | None = None) -> Packed:
    """`source`, or a window of its matrices, in `layout`."""
    shape = (*source.shape[:-2], *map(len, window)) if window else source.shape
    result = _output(shape, source.dtype, layout).allocate(source.data)
    if result.size:
        bits = _raw_type(source.dtype)
        program = _copying(bits, source.resolved, result.resolved, source.ndim > 2, window, target or _target(source))
        program(source=_argument(source, bits), result=_argument(result, bits))
    return result


def quantize(
    source: Packed, form: Format, axes: tuple[int, ...], target: str | None = None
) -> list[tuple[Packed, Packed]]:
    """Elements and scales for blocks along each of `axes`, from one Command."""
    pairs, arguments = [], {"source": _argument(source, source.dtype)}
    for axis in axes:
        layout = block_major(axis)
        elements = _output(source.shape, form.dtype, layout).allocate(source.data)
        scales = _output(scale_shape(source.shape, axis, form.block), form.scale_type, layout).allocate(source.data)
        arguments[f"elements{-axis}"] = _argument(elements, form.dtype)
        arguments[f"scales{-axis}"] = _argument(scales, form.scale_type)
        pairs.append((elements, scales))
    if source.size:
        _quantizing(source.dtype, source.resolved, source.ndim > 2, form, axes, target or _target(source))(**arguments)
    return pairs


def dequantize(
    elements: Packed, scales: Packed, axis: int, block: int, dtype: DataType, target: str | None = None
) -> Any:
    forms = tuple((packed.dtype, packed.resolved) for packed in (elements, scales))
    target = target or _target(elements if elements.on_device else scales)
    program = _dequantizing(forms, elements.ndim > 2, _block_shape(axis, block), dtype, target)
    result = program(elements=_argument(elements, elements.dtype), scales=_argument(scales, scales.dtype))
    return result.reshape(elements.shape)


def _block_shape(axis: int, block: int) -> tuple[int, int]:
    return (1, block) if axis == -1 else (block, 1)


@functools.lru_cache(256)
def _dequantizing(
    forms: tuple[tuple[DataType, Layout], ...], batch: bool, block: tuple[int, int], dtype: DataType, target: str
) -> Program:
    cmd = Command()
    elements, scales = (_declare(cmd, n, *form, batch) for n, form in zip(("elements", "scales"), forms, strict=True))
    cmd.add(T_Store_Tiled(cmd.add(BlockScale(elements, scales, block)), cmd.add(Tensor("result", dtype, batch=batch))))
    return compile(cmd, target)


@functools.lru_cache(256)
def _copying(dtype: DataType, old: Layout, new: Layout, batch: bool, window: Window | None, target: str) -> Program:
    cmd = Command()
    value = _declare(cmd, "source", dtype, old, batch)
    if window:
        value = value[tuple(map(storing.as_slice, window))]
    cmd.add(T_Store_Tiled(value, _declare(cmd, "result", dtype, new, batch)))
    return compile(cmd, target)


@functools.lru_cache(256)
def _quantizing(
    dtype: DataType, layout: Layout, batch: bool, form: Format, axes: Sequence[int], target: str
) -> Program:
    cmd = Command()
    values = _declare(cmd, "source", dtype, layout, batch)
    for axis in axes:
        block = _block_shape(axis, form.block)
        elements = cmd.add(BlockQuantize(values, form.dtype, block, form.scale_type, form.mode))
        for name, value, kind in (("elements", elements, form.dtype), ("scales", elements.scales, form.scale_type)):
            cmd.add(T_Store_Tiled(value, _declare(cmd, f"{name}{-axis}", kind, block_major(axis), batch)))
    return compile(cmd, target)


def _declare(cmd: Command, name: str, dtype: DataType, layout: Layout, batch: bool) -> Tag:
    order = "N" if (layout.transposed if layout.is_plain else layout.flipped) else "T"
    tensor = cmd.add(Tensor(name, dtype, order, batch))
    return tensor if layout.is_plain else cmd.add(SubTileTranspose(tensor, layout))


@functools.cache
def _raw_type(dtype: DataType) -> DataType:
    """Bits are copied as integers where there is one of the width, so that one kernel serves every type of it."""
    return data_type(dtype.code_dtype) if dtype.group == 1 else dtype


def _as_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As a Tensor takes it: a matrix, or one stack of them."""
    return (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 2 else (1,) * (2 - len(shape)) + shape


def _argument(packed: Packed, dtype: DataType) -> Packed:
    return Packed.unchecked(packed.data, _as_batch(packed.shape), dtype, packed.resolved)


def _target(packed: Packed) -> str:
    place = place_of(packed.data)
    return devices.gpu_at(*place).target if place else devices.default_target()


def _upload(like: Any, array: Any) -> Any:
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().asarray(array, device=like.device)
    if hasattr(like, "new_tensor"):
        return like.new_tensor(array)
    with like.device:
        return sys.modules["cupy"].asarray(array)
