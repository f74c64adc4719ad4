"""Codes to and from their stored form: a little-endian bit stream, so value 0 of fp4 is the low nibble."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.ops.types import DataType

Bytes = NDArray[np.uint8]
_GROUPS_AT_ONCE = 1 << 16  # keeps the temporaries in cache


def byte_count(values: int, dtype: DataType) -> int:
    return values * dtype.bits // 8


def pack(codes: NDArray[Any], dtype: DataType) -> Bytes:
    """The bytes of `codes`, taken in row-major order. Their number must be a multiple of the type's group."""
    flat = np.ascontiguousarray(codes).reshape(-1)
    if dtype.group == 1:
        return flat.view(np.uint8)
    words = flat.view(f"<u{dtype.group}")
    stored = np.empty((words.size, byte_count(dtype.group, dtype)), np.uint8)
    for start in range(0, words.size, _GROUPS_AT_ONCE):
        part, out = words[start : start + _GROUPS_AT_ONCE], stored[start : start + _GROUPS_AT_ONCE]
        mask = (1 << dtype.bits) - 1
        joined = part & mask
        for i in range(1, dtype.group):
            joined |= (part >> (8 - dtype.bits) * i) & (mask << dtype.bits * i)
        for i in range(out.shape[1]):
            out[:, i] = joined >> 8 * i if i else joined
    return stored.reshape(-1)


def unpack(stored: Bytes, dtype: DataType) -> NDArray[Any]:
    """The codes in flat `stored` bytes: a view of them, unless the type is narrower than a byte."""
    if dtype.group == 1:
        return stored.view(dtype.code_dtype)
    groups = stored.reshape(-1, byte_count(dtype.group, dtype))
    words = np.empty(len(groups), f"<u{dtype.group}")
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        part, out = groups[start : start + _GROUPS_AT_ONCE], words[start : start + _GROUPS_AT_ONCE]
        mask = (1 << dtype.bits) - 1
        joined = part[:, 0].astype(words.dtype)
        for i in range(1, part.shape[1]):
            joined |= part[:, i].astype(words.dtype) << 8 * i
        out[:] = joined & mask
        for i in range(1, dtype.group):
            out |= (joined << (8 - dtype.bits) * i) & (mask << 8 * i)
    return words.view(np.uint8)
