"""The one-line form: builds the Command from its arguments' types, strides and layouts."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from roller.data import Packed
from roller.data.arrays import holds_pairs, host_array
from roller.data.tracing import is_being_traced, untraced
from roller.lowering import targets
from roller.lowering.parameters import Parameters
from roller.ops import BlockQuantize, BlockScale, Command, Scalar, SubTileTranspose, T_Mul, T_Store_Tiled, Tensor
from roller.ops.errors import RollerError
from roller.ops.layout import Layout
from roller.ops.quantization import block_length, check_block, refuse_odd_blocks
from roller.ops.tags import Tag
from roller.ops.types import E8M0, FP32, DataType, as_scale_type, data_type
from roller.program import Program
from roller.runtime import devices
from roller.runtime.binding import array_in
from roller.runtime.libraries import library_of, place_of
from roller.runtime.plan import Plans, sign

ARGUMENT_NAMES = ("A", "B", "scaleA", "scaleB", "C", "D", "alpha", "beta")
_plans = Plans()


class _Form(NamedTuple):
    """All that the Command says of one argument."""

    dtype: DataType
    order: str = "T"
    batch: bool = False
    layout: Layout | None = None  # if it is tiled
    block: tuple[int, int] | None = None  # of scales
    is_number: bool = False


def _inspect(name: str, value: Any, packed_order: str) -> tuple[_Form, tuple[int, ...]]:
    """An array's form, and its shape in values. `packed_order` has K contiguous."""
    if isinstance(value, Packed):
        tiled = None if value.resolved.is_plain else value.layout
        return _Form(value.dtype, value.resolved.tensor_order, len(value.shape) == 3, tiled), tuple(value.shape)
    if place_of(value):
        shape, strides, type_name, _ = library_of(value).locate(value)[0]
    else:
        array = host_array(value, name)[0]
        shape, strides, type_name = array.shape, array.strides, str((value if holds_pairs(value) else array).dtype)
    try:
        dtype = data_type(type_name)
    except RollerError as error:
        raise RollerError(f"{name}: {error}") from None
    order = packed_order
    if len(shape) > 1 and min(shape[-2:]) > 1:
        order = "N" if 0 < abs(strides[-2]) < abs(strides[-1]) else "T"
    elif len(shape) > 1 and max(shape[-2:]) > 1 and place_of(value):  # the long axis may have gaps
        long_axis = -2 if shape[-2] > 1 else -1
        order = packed_order if strides[long_axis] == 1 else "T" if long_axis == -2 else "N"
    if type_name.endswith("_x2") and len(shape) > 1:
        *batch, rows, cols = shape
        shape = (*batch, rows * 2, cols) if order == "N" else (*batch, rows, cols * 2)
    return _Form(dtype, order, len(shape) == 3), tuple(shape)


def _block_along(name: str, size: int, scales: int, first_choice: int) -> int:
    if block := block_length(size, scales, first_choice):
        return block
    raise RollerError(
        f"{name} has {scales} scales for {size} values, which fits no block size; blocks of 32 need {-(-size // 32)}. "
        "scale_a is M x K/32 and scale_b is K/32 x N: is it transposed or padded?"
    )


def _operand_forms(side: str, data: Any, scales: Any, block: int | None) -> tuple[_Form, _Form | None]:
    order = "T" if side == "a" else "N"
    form, shape = _inspect(side, data, order)
    if not 2 <= len(shape) <= 3:
        raise RollerError(f"{side} has shape {shape}, but matmul takes a matrix or a batch of them: reshape it")
    if not form.dtype.is_float:
        raise RollerError(
            f"{side} holds {form.dtype}, which does not say what numbers it stands for: view it as its type, "
            "or wrap raw bits as roller.Packed(data, shape, 'fp4', layout)"
        )
    if scales is None:
        return form, None
    if isinstance(scales, numbers.Real) or (not place_of(array_in(scales)) and np.ndim(scales) == 0):
        return form, _Form(E8M0 if str(getattr(scales, "dtype", "")).endswith("uint8") else FP32, is_number=True)
    name = f"scale_{side}"
    scale_form, scale_shape = _inspect(name, scales, order)
    dtype = as_scale_type(scale_form.dtype)
    if not dtype.is_float:
        raise RollerError(f"{name} holds {dtype}, but scales are floats or uint8: view packed e8m0 codes as uint8")
    if len(shape) == 3 and len(scale_shape) == 2 and scale_shape[0] == shape[0] > 1 and not block:
        raise RollerError(
            f"{name} has shape {scale_shape} for a batch of {shape[0]}, which could mean two things: give it three "
            f"axes, as {name}[None] if the batch shares it"
        )
    if math.prod(scale_shape) == 1 and len(scale_shape) < 2:
        scale_shape = (1, 1)
    if len(scale_shape) < 2:
        raise RollerError(
            f"{name} has shape {scale_shape}, but scales are a matrix: M x 1 or 1 x N for one a row or column"
        )
    (outer, k), (outer_scales, k_scales) = ((x[-2:] if side == "a" else x[:-3:-1]) for x in (shape, scale_shape))
    if k_scales == 1 and outer_scales in (1, outer) and dtype.bits > 8 and not block:
        return form, scale_form  # a factor of the whole sum
    if not block:
        refuse_odd_blocks(name, shape, scale_shape)
    along_k = block or _block_along(name, k, k_scales, 32)
    across = _block_along(name, outer, outer_scales, 1)
    return form, scale_form._replace(dtype=dtype, block=(across, along_k) if side == "a" else (along_k, across))


def _refuse_exchanged(*values: Any) -> None:
    a, b, scale_a, scale_b = (_inspect("", value, "T")[1] for value in values)
    if (scale_a[-2:], scale_b[-2:]) == ((1, b[-1]), (a[-2], 1)) and min(a[-2], b[-1]) > 1:
        raise RollerError(
            "scale_a is 1 x N and scale_b is M x 1: exchange them or, if those blocks are meant, pass block="
        )


def _declare(cmd: Command, name: str, form: _Form) -> Tag:
    if form.is_number:
        return cmd.add(Scalar(name, form.dtype))
    tag = cmd.add(Tensor(name, form.dtype, form.order, form.batch))
    return cmd.add(SubTileTranspose(tag, form.layout)) if form.layout else tag


@functools.lru_cache(512)
def _program(
    forms: tuple[_Form | None, ...], quantized_a: _Form | None, target: str, parameters: Parameters
) -> Program:
    cmd = Command()
    tags = {
        name: _declare(cmd, name, form)
        for name, form in zip(ARGUMENT_NAMES, forms, strict=True)
        if form and name != "D"
    }
    scales_result = any(x and not (x.block or x.is_number) for x in forms[2:4])  # a number then joins those scales
    for side, scales in zip("AB", forms[2:4], strict=True):
        if scales and (scales.block or (scales.is_number and not scales_result)):
            tags[side] = cmd.add(BlockScale(tags[side], tags.pop(f"scale{side}"), scales.block))
    if quantized_a and quantized_a.block:
        elements = cmd.add(BlockQuantize(tags["A"], quantized_a.dtype, quantized_a.block))
        tags["A"] = cmd.add(BlockScale(elements, elements.scales, quantized_a.block))
    result = cmd.add(T_Mul(tags["A"], tags["B"]))
    if factors := [tags[name] for name in ("scaleA", "scaleB") if name in tags]:
        result = math.prod(factors[1:], start=factors[0]) * result  # together first: one may be tiny, one huge
    if "alpha" in tags:
        result = tags["alpha"] * result
    if "C" in tags:
        result = result + tags["beta"] * tags["C"]
    assert forms[5]
    cmd.add(T_Store_Tiled(result, _declare(cmd, "D", forms[5]._replace(batch=cmd.values[result].batched))))
    return Program(cmd, target, parameters)


def program_for(
    values: Sequence[Any],
    out_dtype: Any = None,
    target: str | None = None,
    block: int | None = None,
    quantize_a: Any = None,
    **parameters: Any,
) -> Program:
    """The program behind a call of `matmul`. `values` follow ARGUMENT_NAMES, with None for those not in use."""
    a, b, scale_a, scale_b, c, out, alpha, beta = values
    check_block(block, "values along K")
    (form_a, scales_a), (form_b, scales_b) = (
        _operand_forms("a", a, scale_a, block),
        _operand_forms("b", b, scale_b, block),
    )
    if not block and scales_a and scales_b and scales_a.block and scales_b.block:
        _refuse_exchanged(a, b, scale_a, scale_b)
    result = _Form(data_type(out_dtype or FP32)) if out is None else _inspect("out", out, "T")[0]
    if out_dtype is not None and result.dtype is not data_type(out_dtype):
        raise RollerError(f"out holds {result.dtype}, but out_dtype is {data_type(out_dtype)}: leave out one of them")
    number = _Form(FP32, is_number=True)
    addend = None if c is None else _inspect("c", c, "T")[0]
    forms = (
        form_a,
        form_b,
        scales_a,
        scales_b,
        addend,
        result,
        *(None if x is None else number for x in (alpha, beta)),
    )
    if quantize_a and scales_a:
        raise RollerError("quantize_a makes a's scales: leave out scale_a")
    spare_block = None if any(x and x.block for x in (scales_a, scales_b)) else block
    if spare_block and not quantize_a:
        raise RollerError(f"block is {block}, but there are no block scales: pass scale_a or scale_b, or leave it out")
    quantized_a = _Form(data_type(quantize_a), block=(1, spare_block or 32)) if quantize_a else None
    place = next(filter(None, (place_of(array_in(value)) for value in values)), None)
    name = (
        targets.target(target).name
        if target
        else (devices.gpu_at(*place).target if place else devices.default_target())
    )
    return _program(forms, quantized_a, name, Parameters.of(**parameters))


def matmul(
    a: Any,
    b: Any,
    scale_a: Any = None,
    scale_b: Any = None,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float = 0,
    out_dtype: Any = None,
    out: Any = None,
    block: int | None = None,
    quantize_a: Any = None,
    target: str | None = None,
    stream: Any = None,
    **parameters: Any,
) -> Any:
    """`alpha * (a * scale_a) @ (b * scale_b) + beta * c`, where a is M x K and b is K x N, or batches of them.

    Scales are one number, or one for each block: M x K/32 and K/32 x N. The block size follows from their shapes
    unless `block` gives it; uint8 scales are e8m0. `c` may be a row or column vector. The result is fp32, unless
    `out_dtype` or `out` says otherwise. `quantize_a` is an MX type that a is first quantised to.
    """
    if alpha is None or beta is None:
        raise RollerError("alpha and beta are numbers, not None: leave them out for 1 and 0")
    try:
        is_scaled, adds_c = bool(alpha != 1), bool(beta != 0)
    except (ValueError, RuntimeError):
        raise RollerError("alpha and beta are single numbers: a factor for each row or column is a scale") from None
    if c is None and adds_c:
        raise RollerError(f"beta is {beta!r:.100}, but there is no c to scale: pass c=, or leave beta out")
    if is_being_traced() and out is None and stream is None:
        from roller.torch import can_trace, traced_matmul

        if can_trace((a, b, scale_a, scale_b, c), alpha, beta, out_dtype):
            options = {"block": block, "quantize_a": quantize_a, "target": target, **parameters}
            return traced_matmul(a, b, scale_a, scale_b, c, alpha, beta, out_dtype, options)
    values = (a, b, scale_a, scale_b, c, out, alpha if is_scaled else None, None if c is None else beta)
    return _launch(values, (out_dtype, target, block, quantize_a), parameters, stream)


@untraced
def _launch(values: tuple[Any, ...], settings: tuple[Any, ...], parameters: dict[str, Any], stream: Any) -> Any:
    key = [*settings, type(values[2]), type(values[3])]
    if parameters:
        key += (*parameters.items(), *map(type, parameters.values()))  # True equals 1, but is checked apart
    words = sign(values, key)
    try:
        plan = None if words is None else _plans.get(tuple(key))
    except TypeError:  # a parameter is a list; the program makes do with its own plans
        plan = words = None
    if plan is None:
        program = program_for(values, *settings, **parameters)
        arguments = {name: value for name, value in zip(ARGUMENT_NAMES, values, strict=True) if value is not None}
        if words is None or (plan := program.plan(arguments, ARGUMENT_NAMES)) is None:
            return program(**arguments, stream=stream)
        _plans.remember(key, plan)
    return plan(values, words, stream)  # type: ignore[arg-type]
