"""Number formats as the hardware packs them: lowest bits first along the last axis."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from roller.emulator.architectures import Architecture
from roller.emulator.memory import Array

FORMATS: dict[str, tuple[int, Any]] = {  # bits, type
    "f64": (64, np.float64),
    "f32": (32, np.float32),
    "i32": (32, np.int32),
    "f16": (16, np.float16),
    "bf16": (16, ml_dtypes.bfloat16),
    "i8": (8, np.int8),
    "u8": (8, np.uint8),
    "fp8": (8, ml_dtypes.float8_e4m3fn),
    "bf8": (8, ml_dtypes.float8_e5m2),
    "fp8_fnuz": (8, ml_dtypes.float8_e4m3fnuz),
    "bf8_fnuz": (8, ml_dtypes.float8_e5m2fnuz),
    "fp6": (6, ml_dtypes.float6_e2m3fn),
    "bf6": (6, ml_dtypes.float6_e3m2fn),
    "fp4": (4, ml_dtypes.float4_e2m1fn),
    "e8m0": (8, ml_dtypes.float8_e8m0fnu),
    "e5m3": (8, None),
}


def on(architecture: Architecture, name: str) -> str:
    return f"{name}_fnuz" if architecture.fnuz and name in ("fp8", "bf8") else name


def bits(name: str) -> int:
    return FORMATS[name][0]


@cache
def values(name: str) -> Array:
    """The value of each code of a format of at most 16 bits."""
    width, dtype = FORMATS[name]
    codes: Array = np.arange(1 << width, dtype=np.uint16 if width > 8 else np.uint8)
    if name != "e5m3":
        return codes.view(dtype).astype(np.float64)
    exponent = (codes >> 3).astype(int)  # unsigned, bias 15, no infinity
    return np.where(codes == 0xFF, np.nan, np.ldexp((codes & 7) / 8 + (exponent > 0), np.maximum(exponent, 1) - 15))


@cache
def _fp4_pairs() -> Array:
    return values("fp4")[unpack(np.arange(256, dtype=np.uint8)[:, None], 4)]


def unpack(data: Array, width: int) -> Array:
    """Bytes to codes of 4, 6, 8 or 16 bits."""
    if width >= 8:
        return np.ascontiguousarray(data).view(f"u{width // 8}")
    if width == 4:
        codes = [data & 15, data >> 4]
    else:
        a, b, c = (data[..., start::3] for start in range(3))
        codes = [a & 63, a >> 6 | b << 2 & 63, b >> 4 | c << 4 & 63, c >> 2]
    return np.stack(codes, axis=-1).reshape(*data.shape[:-1], -1)


def pack(codes: Array, width: int) -> Array:
    if width >= 8:
        return np.ascontiguousarray(codes).view(np.uint8)
    each_bit = np.unpackbits(codes[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(each_bit.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def decode(data: Array, name: str) -> Array:
    """Bytes to a new float64 array."""
    width, dtype = FORMATS[name]
    if width > 16:
        return np.ascontiguousarray(data).view(dtype).astype(np.float64)
    if width == 4:
        return _fp4_pairs().take(data, axis=0).reshape(*data.shape[:-1], -1)
    result: Array = values(name).take(unpack(data, width))
    return result


def encode(numbers: Array, name: str, saturate: Any = False) -> Array:
    """Round to nearest even. Formats with no NaN always saturate; 8-bit ones do where `saturate` is true."""
    width, dtype = FORMATS[name]
    if width <= 8:
        top = values(name)[np.isfinite(values(name))].max()
        limited = np.copysign(np.fmin(abs(numbers), top), numbers)
        numbers = limited if width < 8 else np.where(saturate & np.isfinite(numbers), limited, numbers)
    return pack(numbers.astype(dtype).view(np.uint8), width)
