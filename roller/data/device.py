"""preSwizzle, quantize and dequantize as Commands, for arrays on a GPU. With a `target`, host data runs them too."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from roller.data import storing
from roller.data.arrays import flat_bytes
from roller.data.bits import pack
from roller.data.packed import Packed, stored_size
from roller.data.quantizer import Format, block_major
from roller.ops import BlockQuantize, BlockScale, Command, SubTileTranspose, T_Store_Tiled, Tensor
from roller.ops.layout import Layout
from roller.ops.quantization import block_shape
from roller.ops.tags import Tag
from roller.ops.types import UINT8, DataType, data_type
from roller.program import Program, compile
from roller.runtime import devices
from roller.runtime.libraries import library_of, place_of
from roller.runtime.plan import Plan

Window = tuple[range, range]
_ALIGNMENT = 16  # bytes; kernels differ with an address's remainder


class _Output:
    """How to make one result on the device of `like`, with its padding filled."""

    def __init__(self, like: Any, shape: tuple[int, ...], dtype: DataType, layout: Layout) -> None:
        self.form, resolved = (shape, dtype, layout), layout.resolve(dtype)
        rows, cols = _as_batch(shape)[-2:]
        fills = [fill for _, fill, _ in storing.fills(resolved, rows, cols)]
        fills = fills or [0] * (resolved.size(rows, cols) > rows * cols)
        codes = np.repeat(np.array(fills, np.uint64), dtype.group) % (1 << dtype.bits)
        fill_bytes = set(pack(codes.astype(dtype.code_dtype), dtype).tolist())
        size = stored_size(shape, dtype, layout)
        self._allocate = library_of(like).allocator(like, (size,), UINT8, min(fill_bytes, default=None))
        self._has_pattern = len(fill_bytes) > 1

    def allocate(self, like: Any) -> Any:
        if not self._has_pattern:
            return self._allocate()
        shape, dtype, layout = self.form
        return _upload(like, storing.blank(_as_batch(shape), dtype, layout.resolve(dtype)))


class Job:
    """A program with its outputs, for any bytes of one shape, type, layout and device. It keeps no array alive."""

    def __init__(self, program: Program, source: Packed, outputs: Sequence[_Output]) -> None:
        self._program, self._outputs, cmd = program, outputs, program.command
        shapes = [source.shape, *(output.form[0] for output in outputs)]
        layouts = [source.resolved, *(layout.resolve(dtype) for _, dtype, layout in (o.form for o in outputs))]
        self._arguments = [
            (name, (_as_batch(shape), cmd.dtype(name), layout))
            for name, shape, layout in zip(cmd.tensors, shapes, layouts, strict=True)
        ]
        self._is_empty = 0 in shapes[-1]
        self._aligned_plan: Plan | None = None

    def __call__(self, data: Any) -> list[Packed]:
        made = [output.allocate(data) for output in self._outputs]
        if not self._is_empty:
            self._launch([data, *made])
        return [Packed.unchecked(array, *output.form) for array, output in zip(made, self._outputs, strict=True)]

    def _launch(self, arrays: list[Any]) -> None:
        plan = self._aligned_plan
        if plan and (words := list(map(plan.library.address, arrays)))[0] and not words[0] % _ALIGNMENT:
            plan.launch(words, plan.current_stream())
            return
        forms = zip(self._arguments, arrays, strict=True)
        arguments = {name: Packed.unchecked(flat_bytes(array, name), *form) for (name, form), array in forms}
        self._program(**arguments)
        plan, words = self._program.find_plan(arguments)
        if plan and not words[0] % _ALIGNMENT:
            self._aligned_plan = plan


def copying(source: Packed, layout: Layout, window: Window | None = None, target: str | None = None) -> Job:
    """Gives `source`, or a window of its matrices, in `layout`."""
    shape = (*source.shape[:-2], *map(len, window)) if window else source.shape
    dtype, resolved = _raw_type(source.dtype), layout.resolve(source.dtype)
    program = _copying(dtype, source.resolved, resolved, source.ndim > 2, window, target or _target(source))
    return Job(program, source, [_Output(source.data, shape, source.dtype, layout)])


def quantizing(source: Packed, form: Format, axes: tuple[int, ...], target: str | None = None) -> Job:
    """Gives elements, then scales, for blocks along each of `axes`."""
    program = _quantizing(source.dtype, source.resolved, source.ndim > 2, form, axes, target or _target(source))
    forms = [result for axis in axes for result in form.results(source.shape, axis)]
    return Job(program, source, [_Output(source.data, *result) for result in forms])


def dequantize(
    elements: Packed, scales: Packed, block: tuple[int, int], dtype: DataType, target: str | None = None
) -> Any:
    forms = tuple((packed.dtype, packed.resolved) for packed in (elements, scales))
    target = target or _target(elements if elements.on_device else scales)
    program = _dequantizing(forms, elements.ndim > 2, block, dtype, target)
    result = program(elements=_argument(elements), scales=_argument(scales))
    if isinstance(result, Packed):  # of a type that the library lacks
        return Packed.unchecked(result.data, elements.shape, result.dtype, result.layout)
    return result.reshape(elements.shape)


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
        block = block_shape(axis, form.block)
        elements = cmd.add(BlockQuantize(values, form.dtype, block, form.scale_type, form.mode))
        for name, value, kind in (("elements", elements, form.dtype), ("scales", elements.scales, form.scale_type)):
            cmd.add(T_Store_Tiled(value, _declare(cmd, f"{name}{-axis}", kind, block_major(axis), batch)))
    return compile(cmd, target)


def _declare(cmd: Command, name: str, dtype: DataType, layout: Layout, batch: bool) -> Tag:
    tensor = cmd.add(Tensor(name, dtype, layout.tensor_order, batch))
    return tensor if layout.is_plain else cmd.add(SubTileTranspose(tensor, layout))


def _raw_type(dtype: DataType) -> DataType:
    """Bits are copied as integers where there is one of the width, so that one kernel serves every type of it."""
    return data_type(dtype.code_dtype) if dtype.group == 1 and dtype.bits <= 32 else dtype


def _as_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As a Tensor takes it: a matrix, or one stack of them."""
    return (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 2 else (1,) * (2 - len(shape)) + shape


def _argument(packed: Packed) -> Packed:
    return Packed.unchecked(packed.data, _as_batch(packed.shape), packed.dtype, packed.resolved)


def _target(packed: Packed) -> str:
    place = place_of(packed.data)
    return devices.gpu_at(*place).target if place else devices.default_target()


def _upload(like: Any, array: Any) -> Any:
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().asarray(array, device=like.device)
    if hasattr(like, "new_tensor"):
        return like.new_tensor(array, dtype=sys.modules["torch"].uint8)
    with like.device:
        return sys.modules["cupy"].asarray(array)
