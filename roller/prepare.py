"""Weights in the form that a target multiplies fastest."""

import functools
from typing import Any

from roller.data import Packed, as_packed, preSwizzle
from roller.data.quantizing import beside_matrix
from roller.data.tracing import untraced
from roller.lowering import prepared, targets
from roller.ops.errors import RollerError
from roller.ops.layout import Layout
from roller.ops.types import E8M0, UINT8, DataType
from roller.runtime import devices


@functools.cache
def layouts_for(target: str, dtype: DataType) -> tuple[Layout, Layout]:
    """Those of K x N weights, and of their scales."""
    table = targets.target(target)
    return prepared.data_layout(table, dtype).T, prepared.scale_layout(table).T


@untraced
def prepare(b: Any, scale_b: Any = None, target: str | None = None) -> tuple[Packed, Packed | None]:
    """Lays out K x N weights and their block scales for a target, by default this machine's.

    `roller.matmul` takes the two results as they are; a Command declares each by `SubTileTranspose(t, packed.layout)`.
    """
    weights = as_packed(b, None, "N", "b")
    if not weights.dtype.is_float or len(weights.shape) < 2:
        raise RollerError(f"b must be a K x N matrix of floats, not {weights.dtype} of shape {weights.shape}")
    data_layout, scale_layout = layouts_for(targets.target(target or devices.default_target()).name, weights.dtype)
    data = preSwizzle(weights, data_layout)
    if scale_b is None:
        return data, None
    scales = beside_matrix(as_packed(scale_b, None, "N", "scale_b"))
    if len(scales.shape) < 2 or not 0 <= scales.shape[-2] <= weights.shape[-2] or scales.shape[-1] > weights.shape[-1]:
        raise RollerError(f"b is {weights.shape}, so scale_b must be K/block x N, not {scales.shape}")
    return data, preSwizzle(scales.view(E8M0) if scales.dtype is UINT8 else scales, scale_layout)
