"""A layer's launch, both eager and as the custom op roller::linear."""

import functools
import json
import math
from typing import Any
from urllib.parse import quote, unquote

import torch

from roller.matmul import ARGUMENT_NAMES, program_for
from roller.ops.errors import RollerError
from roller.ops.quantization import block_length
from roller.ops.types import data_type
from roller.runtime.plan import Plans, sign
from roller.torch.operators import Stored, described, register

_plans = Plans()  # shared by layers of one format


@functools.lru_cache(4096)
def layer_form(weight: str, scales: str, activations: str | None) -> str:
    """It is percent-encoded, because Inductor pastes an op's arguments into the code that it writes."""
    return quote(json.dumps([weight, scales, activations]))


@functools.lru_cache(4096)
def layer_format(form: str) -> tuple[Stored, Stored, str | None]:
    weight, scales, activations = json.loads(unquote(form))
    return described(weight), described(scales), activations


def block_of(weight: Stored, scales: Stored) -> int | None:
    """Along the inputs, unless each scale is for whole outputs. A layer's blocks were checked when it was made."""
    (k, n), (*_, along, across) = weight.shape, (1, 1, *scales.shape)
    return None if along == 1 and across in (1, n) else block_length(k, along, 32)


def _output_shape(x: torch.Tensor, form: str) -> tuple[int, ...]:
    in_features, out_features = layer_format(form)[0].shape
    if not isinstance(x, torch.Tensor):
        raise RollerError(f"MXLinear takes a torch tensor, not {type(x).__name__}: roller.matmul takes other arrays")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise RollerError(f"the layer takes {in_features} features, but its input has shape {tuple(x.shape)}")
    return (*x.shape[:-1], out_features)


def eager_linear(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, form: str
) -> torch.Tensor:
    """Later calls reshape neither input nor output, which would cost as much as the launch."""
    given = (x, weight, scales) if bias is None else (x, weight, scales, bias, 1.0)
    words = sign(given, key := [form])
    if words is None or (plan := _plans.get(tuple(key))) is None:
        shape, (weight_form, scales_form, activations) = _output_shape(x, form), layer_format(form)
        if not all(each.is_contiguous() for each in given[:3]):
            return eager_linear(x.contiguous(), weight.contiguous(), scales.contiguous(), bias, form)
        rows = x.view(math.prod(shape[:-1]), x.shape[-1])
        values = (rows, weight_form.around(weight), scales_form.around(scales), *given[3:])
        arguments = dict(zip(("A", "B", "scaleB", "C", "beta"), values, strict=False))
        settings: dict[str, Any] = {"block": block_of(weight_form, scales_form), "quantize_a": activations}
        program = program_for([arguments.get(name) for name in ARGUMENT_NAMES], x.dtype, **settings)
        if words is None or (plan := program.plan(arguments, list(arguments))) is None:
            program(**arguments, D=(result := x.new_empty(len(rows), shape[-1])))
            return result.view(shape)
        _plans.remember(key, plan := plan.returning(x, shape, data_type(x.dtype)))
    return plan((), words)  # type: ignore[no-any-return]


def _fake_linear(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty(_output_shape(x, rest[-1]))


# An op of its own, because the dispatcher's time goes by the number of arguments.
linear_operator = register("linear", eager_linear, _fake_linear)
