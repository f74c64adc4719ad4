"""Compares a result with the reference, element by element."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from roller.ops import Command, T_Store_Tiled, Tensor
from roller.ops.errors import RollerError
from roller.ops.reference import Array, Reference, logical_values
from roller.ops.types import DataType
from roller.testing.bounds import Bounds
from roller.testing.report import describe_errors


def mismatches(bounds: Bounds, actual: Any) -> list[str]:
    """A report on each output that is out of its bounds."""
    cmd, reference = bounds.cmd, bounds.reference
    if not isinstance(actual, Mapping):
        listed = actual if isinstance(actual, tuple) else (actual,)
        actual = dict(zip(cmd.outputs, listed, strict=True)) if len(listed) == len(cmd.outputs) else {}
    if not cmd.outputs or set(actual) != set(cmd.outputs):
        raise RollerError(f"give one result for each of the Command's outputs, by name: {list(cmd.outputs)}")
    reports = []
    for name, result in actual.items():
        tensor = cmd.argument(name, Tensor)
        got, expected = logical_values(result, tensor.dtype, tensor.order, name), reference.output(name)
        if got.shape != expected.shape:
            reports.append(f"{name} has shape {got.shape}, not {expected.shape}")
            continue
        wrong = outside(bounds, name, got)
        if wrong.any():
            reports.append(describe_errors(bounds, name, got, wrong))
    return reports


def outside(bounds: Bounds, name: str, got: Any) -> Any:
    """Which elements of an output are wrong."""
    return out_of_bounds(got, *bounds.output(name), bounds.reference.output(name), bounds.cmd.dtype(name))


def out_of_bounds(got: Array, low: Array, high: Array, expected: Array, dtype: DataType) -> Any:
    within = (low <= got) & (got <= high)
    if within.all() and not np.isnan(expected).any():
        return ~within
    as_nan = dtype.round(np.nan)  # a number, in a type that has no NaN
    nan_held = np.isnan(got) if np.isnan(as_nan) else got == as_nan
    return ~np.where(np.isnan(expected), nan_held, within | np.isnan(low) | np.isnan(high))


def warn_if_lax(bounds: Bounds) -> None:
    for name in bounds.cmd.outputs:
        expected = np.nan_to_num(bounds.cmd.dtype(name).round(bounds.reference.output(name)))
        if np.count_nonzero(expected) >= 16 and not outside(bounds, name, np.zeros_like(expected)).any():
            warnings.warn(f"{name} is so ill-conditioned that zeros would pass too; give other inputs", stacklevel=3)


def assert_close(actual: Any, cmd: Command, inputs: Mapping[str, Any], *, unit: str = "fp32") -> None:
    """Fails unless every element of `actual` is one that a right kernel could give for these inputs.

    `actual` is one output, or a dict of them. Each product may be off by c·Σ|a||b| (see `accumulation_error`), and
    each fp32 operation by its rounding; those intervals are carried through the graph and rounded to the output's type.
    """
    __tracebackhide__ = True
    bounds = Bounds(Reference(cmd, inputs), unit)
    if reports := mismatches(bounds, actual):
        raise AssertionError("\n".join(reports))
    warn_if_lax(bounds)


def assert_product_close(
    actual: Any, a: ArrayLike, b: ArrayLike, *, out_dtype: object = "fp32", unit: str = "fp32"
) -> None:
    """`assert_close` for `a @ b`, where `a` and `b` hold the exact (dequantised) values."""
    __tracebackhide__ = True
    cmd = Command()
    product = cmd.add(Tensor("A", batch=np.ndim(a) == 3)) @ cmd.add(Tensor("B", batch=np.ndim(b) == 3))
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D", out_dtype, batch=cmd.values[product].batched))))
    assert_close(actual, cmd, {"A": a, "B": b}, unit=unit)
