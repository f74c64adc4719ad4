"""`roller.matmul` under `torch.compile`: the custom op roller::matmul."""

import json
import operator
from collections.abc import Sequence
from typing import Any, cast
from urllib.parse import quote, unquote

import numpy as np
import torch

from roller.data import Packed
from roller.data.storing import transposed
from roller.matmul import ARGUMENT_NAMES, program_for
from roller.ops.errors import RollerError
from roller.ops.layout import Layout
from roller.ops.types import DataType
from roller.runtime.plan import Plans, sign
from roller.torch.operators import Stored, described, description_of, register, torch_type

_plans = Plans()


def _arguments(given: Sequence[Any], forms: str, options: str) -> tuple[list[Any], dict[str, Any]]:
    """Values in the order of ARGUMENT_NAMES, and the other arguments of `program_for`.

    `forms` has a field for each of the first five: empty, or the description of the Packed whose bytes it is.
    Both strings are percent-encoded, because Inductor pastes an op's arguments into the code that it writes.
    """
    values, settings = list(given), json.loads(unquote(options))
    for index, form in enumerate(map(unquote, forms.split(","))):
        values[index] = described(form).around(values[index]) if form else values[index]
    return values, settings


def _multiply(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    c: torch.Tensor | None,
    alpha: float,
    beta: float,
    shape: list[int],
    out_dtype: torch.dtype,
    forms: str,
    options: str,
    number_a: float | None = None,
    number_b: float | None = None,
) -> torch.Tensor:
    scales = (number_a if scale_a is None else scale_a, number_b if scale_b is None else scale_b)
    given = (a, b, *scales, c, None, None if alpha == 1 else alpha, None if c is None else beta)
    words = sign(given, key := [forms, options, out_dtype])
    if words is None or (plan := _plans.get(tuple(key))) is None:
        values, settings = _arguments(given, forms, options)
        program = program_for(values, out_dtype, **settings)
        arguments = dict(zip(ARGUMENT_NAMES, values, strict=True))
        if list(found := program.check(arguments).new_shapes["D"]) != list(shape):
            raise RollerError(f"the product is {found}, but was traced as {shape}: pack fp4 tensors along K")
        if words is None or (plan := program.plan(arguments, ARGUMENT_NAMES)) is None:
            program(**arguments | {"D": (result := a.new_empty(shape, dtype=out_dtype))})
            return result
        _plans.remember(key, plan)
    return cast(torch.Tensor, plan((), words))


def _fake_multiply(a: torch.Tensor, *rest: Any) -> torch.Tensor:
    return a.new_empty(rest[6], dtype=rest[7])


_operator = register("matmul", _multiply, _fake_multiply)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_text(options: tuple[tuple[str, Any], ...]) -> str:
    return quote(json.dumps(dict(options), default=lambda x: x.item() if isinstance(x, np.generic) else str(x)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_description(shape: tuple[int, ...], dtype: str, layout: Layout, identity: tuple[int, ...]) -> str:
    return quote(description_of(Stored(shape, dtype, layout)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _cache_transpose(layout: Layout, identity: int) -> bool:
    return layout.T is not None


def traced_transpose(packed: Packed) -> Packed:
    """What `Packed.T` does under `torch.compile`, which can guard only on a layout that it finds, not one it makes."""
    _cache_transpose(packed.layout, id(packed.layout))
    result = object.__new__(Packed)
    fields = {"data": packed.data, "shape": transposed(packed.shape), "dtype": packed.dtype, "layout": packed.layout.T}
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def can_trace(operands: Sequence[Any], alpha: Any, beta: Any, out_dtype: Any) -> bool:
    has_tensor = any(isinstance(x.data if isinstance(x, Packed) else x, torch.Tensor) for x in operands)
    has_numbers = isinstance(alpha, int | float) and isinstance(beta, int | float)
    return has_tensor and has_numbers and torch_type(_name(out_dtype)) is not None


def _name(value: Any) -> Any:
    """The compiler cannot take one of our types as a constant."""
    return value.name if isinstance(value, DataType) else value


def traced_matmul(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    c: Any,
    alpha: float,
    beta: float,
    out_dtype: Any,
    options: dict[str, Any],
) -> torch.Tensor:
    """What `roller.matmul` does under `torch.compile`: one call of the custom op."""
    tensors, forms = [], []
    for value in (a, b, scale_a, scale_b, c):
        form = ""
        if isinstance(value, Packed):  # taking the ids has the traced code guarded on this very layout and type
            identity = (id(value.layout), id(value.dtype))
            shape = tuple(map(operator.index, value.shape))  # of Packed that vary, it would be symbolic
            form, value = _constant_description(shape, value.dtype.name, value.layout, identity), value.data
        forms.append(form)
        tensors.append(None if value is None or isinstance(value, int | float) else torch.as_tensor(value).detach())
    batches = [x.shape[0] for x in (a, b, scale_a, scale_b, c) if len(getattr(x, "shape", ())) == 3]
    sizes = [*([x for x in batches if x != 1] + batches)[:1], a.shape[-2], b.shape[-1]]
    texts = ",".join(forms), _constant_text(tuple((key, _name(value)) for key, value in options.items()))
    numbers = [x if isinstance(x, int | float) else None for x in (scale_a, scale_b)]
    return cast(torch.Tensor, _operator(*tensors, alpha, beta, sizes, torch_type(_name(out_dtype)), *texts, *numbers))
