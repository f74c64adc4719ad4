"""Weights in the form that a target multiplies fastest."""

from typing import Any

from roller.data import Packed, as_packed, preSwizzle
from roller.lowering import prepared, targets
from roller.ops.errors import RollerError
from roller.ops.types import E8M0, UINT8
from roller.runtime import devices


def prepare(b: Any, scale_b: Any = None, target: str | None = None) -> tuple[Packed, Packed | None]:
    """Lays out K x N weights and their block scales for a target, by default this machine's.

    `roller.matmul` takes the two results as they are; a Command declares each by `SubTileTranspose(t, packed.layout)`.
    """
    table = targets.target(target or devices.default_target())
    weights = as_packed(b, None, "N", "b")
    if not weights.dtype.is_float or len(weights.shape) < 2:
        raise RollerError(f"b must be a K x N matrix of floats, not {weights.dtype} of shape {weights.shape}")
    data = preSwizzle(weights, prepared.data_layout(table, weights.dtype).T)
    if scale_b is None:
        return data, None
    scales = as_packed(scale_b, None, "N", "scale_b")
    if len(scales.shape) < 2 or not 0 <= scales.shape[-2] <= weights.shape[-2] or scales.shape[-1] > weights.shape[-1]:
        raise RollerError(f"b is {weights.shape}, so scale_b must be K/block x N, not {scales.shape}")
    return data, preSwizzle(scales.view(E8M0) if scales.dtype is UINT8 else scales, prepared.scale_layout(table).T)
