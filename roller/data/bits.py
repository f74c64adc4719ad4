"""Codes to and from their stored form: a little-endian bit stream, so value 0 of fp4 is the low nibble."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.data import native
from roller.ops.types import DataType

Bytes = NDArray[np.uint8]
_VECTOR = 32
_GROUPS_AT_ONCE = 1 << 16  # keeps the temporaries in cache


def byte_count(values: int, dtype: DataType) -> int:
    return values * dtype.bits // 8


def pack(codes: NDArray[Any], dtype: DataType) -> Bytes:
    """The bytes of `codes`, taken in row-major order. Their number must be a multiple of the type's group."""
    flat = np.ascontiguousarray(codes).reshape(-1)
    if dtype.group == 1:
        return flat.view(np.uint8)
    stored = np.empty(byte_count(flat.size, dtype), np.uint8)
    done = flat.size // _VECTOR * _VECTOR if flat.size >= native.COMPILED_FROM else 0
    if done:
        _compile_pack(dtype)(flat.ctypes.data, stored.ctypes.data, done // _VECTOR)
    words, mask = flat[done:].view(f"<u{dtype.group}"), (1 << dtype.bits) - 1
    joined = words & mask
    for i in range(1, dtype.group):
        joined |= (words >> (8 - dtype.bits) * i) & (mask << dtype.bits * i)
    out = stored[byte_count(done, dtype) :].reshape(-1, byte_count(dtype.group, dtype))
    for i in range(out.shape[1]):
        out[:, i] = joined >> 8 * i
    return stored


def store_packed(dtype: DataType, n: int) -> list[str]:
    """LLVM IR that stores the `n` bytes of %codes at %out as a bit stream."""
    if dtype.group == 1:
        return [f"store <{n} x i8> %codes, ptr %out, align 1"]
    word = f"i{8 * dtype.group}"
    words, kept = f"<{n // dtype.group} x {word}>", byte_count(dtype.group, dtype)
    lines = [f"%words = bitcast <{n} x i8> %codes to {words}"]
    for i in range(dtype.group):
        lines += [
            f"%moved{i} = lshr {words} %words, splat ({word} {(8 - dtype.bits) * i})",
            f"%field{i} = and {words} %moved{i}, splat ({word} {((1 << dtype.bits) - 1) << dtype.bits * i})",
            f"%joined{i} = or {words} %field{i}, {f'%joined{i - 1}' if i else 'zeroinitializer'}",
        ]
    return [
        *lines,
        f"%bytes = bitcast {words} %joined{dtype.group - 1} to <{n} x i8>",
        native.shuffle("%stream", f"<{n} x i8>", "%bytes", "%bytes", (i for i in range(n) if i % dtype.group < kept)),
        f"store <{byte_count(n, dtype)} x i8> %stream, ptr %out, align 1",
    ]


@functools.cache
def _compile_pack(dtype: DataType) -> Callable[..., None]:
    body = [
        f"%in = getelementptr [{_VECTOR} x i8], ptr %source, i64 %i",
        f"%out = getelementptr [{byte_count(_VECTOR, dtype)} x i8], ptr %destination, i64 %i",
        f"%codes = load <{_VECTOR} x i8>, ptr %in, align 1",
        *store_packed(dtype, _VECTOR),
    ]
    return native.compile_function(["ptr %source", "ptr %destination", "i64 %count"], native.loop("i", "%count", body))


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
