"""Number formats: what each code means, and how a number is rounded to a code."""

import functools
import sys
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from roller.ops.errors import RollerError, unknown

# "ieee": top exponent, mantissa not 0. "ones": all exponent and mantissa bits set. "negative_zero": only the sign bit.
NanEncoding = Literal["ieee", "ones", "negative_zero", "none"]


@dataclass(frozen=True, repr=False, eq=False)
class DataType:
    """A number format. A *code* is the unsigned integer that holds one value's bits."""

    name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    bias: int
    signed: bool
    largest: float
    has_infinity: bool
    nan: NanEncoding
    numpy: np.dtype[Any]  # one value an item; e5m3 has no dtype of its own, so its arrays are uint8 codes

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self.name == (other.name if isinstance(other, DataType) else other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return storage_type, (self.name,)  # keeps `dtype is FP4` true after a copy or a pickle

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def has_subnormals(self) -> bool:
        """False for e8m0, whose code 0 is 2^-127."""
        return self.is_float and self.mantissa_bits > 0

    @property
    def min_exponent(self) -> int:
        """The power of two of the smallest normal value."""
        return int(self.has_subnormals) - self.bias

    @property
    def max_exponent(self) -> int:
        """The power of two of the largest value's leading bit."""
        return int(self.largest).bit_length() - 1

    @property
    def group(self) -> int:
        """The fewest values that fill whole bytes: 2 for fp4, 4 for fp6 and bf6, else 1."""
        return {4: 2, 6: 4}.get(self.bits, 1)

    @property
    def code_dtype(self) -> np.dtype[Any]:
        """The unsigned NumPy type that holds one code."""
        return np.dtype(f"u{self.numpy.itemsize}")

    @property
    def nan_code(self) -> int | None:
        """The code that `encode` gives to NaN, or None where the type has no NaN."""
        ones = (1 << (self.exponent_bits + self.mantissa_bits)) - 1
        if self.nan == "ieee" and self.bits > 8:
            return ones >> (self.mantissa_bits - 1) << (self.mantissa_bits - 1)
        return {"ieee": ones, "ones": ones, "negative_zero": ones + 1, "none": None}[self.nan]

    def decode(self, codes: ArrayLike) -> NDArray[np.float64]:
        """The exact value of each code."""
        codes = np.asarray(codes).astype(self.code_dtype, copy=False)
        if self.is_float and self.bits <= 8:
            return np.asarray(_value_table(self)[codes])
        with np.errstate(invalid="ignore"):
            return codes.view(self.numpy).astype(np.float64)

    def encode(self, values: ArrayLike) -> NDArray[Any]:
        """The nearest code to each value, in one rounding, with ties to the even code.

        Types of 8 bits or fewer saturate, even from infinity; wider floats overflow to infinity. A type with no NaN
        gives it the largest value. An unsigned float takes the magnitude. Integers saturate, and give NaN 0.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            wide = np.asarray(values, dtype=np.float64)
            if not self.is_float:
                lowest = -self.largest - 1 if self.signed else 0
                whole = wide != 0 if self.numpy == np.bool_ else np.rint(np.nan_to_num(wide)).clip(lowest, self.largest)
                return np.asarray(whole).astype(self.numpy).view(self.code_dtype)
            if self.numpy.kind == "f" and self.bits > 8:
                return wide.astype(self.numpy).view(self.code_dtype)
        return self._round_to_code(wide)

    def round(self, values: ArrayLike) -> NDArray[np.float64]:
        """Each value after a conversion to this type."""
        return self.decode(self.encode(values))

    def _round_to_code(self, values: NDArray[np.float64]) -> NDArray[Any]:
        ceiling = self.largest if self.bits <= 8 else 2.0 ** (self.max_exponent + 1)  # the latter has infinity's code
        magnitude = np.fmin(np.abs(values), ceiling)
        exponent = np.frexp(np.maximum(magnitude, 2.0**self.min_exponent))[1] - 1
        steps = np.ldexp(magnitude, self.mantissa_bits - exponent)
        first_code = (exponent + self.bias - 1) << self.mantissa_bits
        odd = first_code & 1  # only with no mantissa; ties go to the even code, not the even step
        codes = np.maximum(first_code + odd + np.rint(steps - odd), 0).astype(np.uint32)
        is_nan = np.isnan(values)
        if self.signed:
            negative = np.signbit(values) & ~is_nan
            if self.nan == "negative_zero":
                negative &= codes != 0
            codes |= negative.astype(np.uint32) << (self.bits - 1)
        if self.nan_code is not None:
            codes = np.where(is_nan, self.nan_code, codes)
        return np.asarray(codes, dtype=self.code_dtype)


@functools.cache
def _value_table(dtype: DataType) -> NDArray[np.float64]:
    """The value of each of the 256 bytes; bits above the type's width are ignored."""
    codes = np.arange(256) % (1 << dtype.bits)
    ones = (1 << (dtype.exponent_bits + dtype.mantissa_bits)) - 1
    field, mantissa = np.divmod(codes & ones, 1 << dtype.mantissa_bits)
    normal = (field > 0) | (not dtype.has_subnormals)
    exponent = np.maximum(field - dtype.bias, dtype.min_exponent)
    values = np.ldexp(normal + mantissa / (1 << dtype.mantissa_bits), exponent)
    if dtype.has_infinity:
        values = np.where(values > dtype.largest, np.where(mantissa == 0, np.inf, np.nan), values)
    else:
        values[values > dtype.largest] = np.nan
    values[codes > ones] *= -1
    if dtype.nan == "negative_zero":
        values[ones + 1] = np.nan
    return np.asarray(values, dtype=np.float64)


FP32 = DataType("fp32", 32, 8, 23, 127, True, (2 - 2.0**-23) * 2.0**127, True, "ieee", np.dtype(np.float32))
FP16 = DataType("fp16", 16, 5, 10, 15, True, 65504.0, True, "ieee", np.dtype(np.float16))
BF16 = DataType("bf16", 16, 8, 7, 127, True, (2 - 2.0**-7) * 2.0**127, True, "ieee", np.dtype(ml_dtypes.bfloat16))
FP8 = DataType("fp8", 8, 4, 3, 7, True, 448.0, False, "ones", np.dtype(ml_dtypes.float8_e4m3fn))
BF8 = DataType("bf8", 8, 5, 2, 15, True, 57344.0, True, "ieee", np.dtype(ml_dtypes.float8_e5m2))
FP8_FNUZ = DataType("fp8_fnuz", 8, 4, 3, 8, True, 240.0, False, "negative_zero", np.dtype(ml_dtypes.float8_e4m3fnuz))
BF8_FNUZ = DataType("bf8_fnuz", 8, 5, 2, 16, True, 57344.0, False, "negative_zero", np.dtype(ml_dtypes.float8_e5m2fnuz))
FP6 = DataType("fp6", 6, 2, 3, 1, True, 7.5, False, "none", np.dtype(ml_dtypes.float6_e2m3fn))
BF6 = DataType("bf6", 6, 3, 2, 3, True, 28.0, False, "none", np.dtype(ml_dtypes.float6_e3m2fn))
FP4 = DataType("fp4", 4, 2, 1, 1, True, 6.0, False, "none", np.dtype(ml_dtypes.float4_e2m1fn))
E8M0 = DataType("e8m0", 8, 8, 0, 127, False, 2.0**127, False, "ones", np.dtype(ml_dtypes.float8_e8m0fnu))
E4M3 = DataType("e4m3", 8, 4, 3, 7, True, 448.0, False, "ones", np.dtype(ml_dtypes.float8_e4m3fn))
E5M3 = DataType("e5m3", 8, 5, 3, 15, False, 114688.0, False, "ones", np.dtype(np.uint8))
INT32 = DataType("int32", 32, 0, 0, 0, True, 2**31 - 1, False, "none", np.dtype(np.int32))
UINT32 = DataType("uint32", 32, 0, 0, 0, False, 2**32 - 1, False, "none", np.dtype(np.uint32))
UINT16 = DataType("uint16", 16, 0, 0, 0, False, 2**16 - 1, False, "none", np.dtype(np.uint16))
UINT8 = DataType("uint8", 8, 0, 0, 0, False, 255, False, "none", np.dtype(np.uint8))
BOOL = DataType("bool", 8, 0, 0, 0, False, 1, False, "none", np.dtype(np.bool_))

ELEMENT_TYPES = (FP32, FP16, BF16, FP8, BF8, FP8_FNUZ, BF8_FNUZ, FP6, BF6, FP4)
SCALE_TYPES = (E8M0, E4M3, E5M3)
TYPES = {dtype.name: dtype for dtype in (*ELEMENT_TYPES, *SCALE_TYPES, INT32, UINT32, UINT16, UINT8, BOOL)}

_SPELLINGS = {
    **{dtype.numpy.name: dtype for dtype in TYPES.values() if dtype not in (E4M3, E5M3)},
    **TYPES,
    **{"float": FP32, "half": FP16, "f32": FP32, "f16": FP16},
    **{"fp4x8": FP4, "fp6x16": FP6, "bf6x16": BF6, "float4_e2m1fn_x2": FP4},
    **{"e2m1": FP4, "e2m3": FP6, "e3m2": BF6, "e5m2": BF8},
}


# Arrays of these can be laid out and saved, but no Command computes with them.
_STORAGE_ONLY = {
    **{
        name: DataType(name, info.bits, 0, 0, 0, info.min < 0, info.max, False, "none", np.dtype(name))
        for name in ("int8", "int16", "int64", "uint64")
        for info in [np.iinfo(name)]
    },
    "float64": DataType("float64", 64, 11, 52, 1023, True, sys.float_info.max, True, "ieee", np.dtype(np.float64)),
}
INT8 = _STORAGE_ONLY["int8"]


def storage_type(x: object) -> DataType:
    """As `data_type`, but also takes the types that can only be stored, such as int64."""
    return x if isinstance(x, DataType) else _stored(_name_of(x))


def _name_of(x: object) -> str:
    if isinstance(x, np.dtype):
        return _numpy_name(x)
    return x.__name__ if isinstance(x, type) else str(x)


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # slow in NumPy, and every launch asks


@functools.cache
def _stored(name: str) -> DataType:
    return _STORAGE_ONLY.get(name.removeprefix("torch.")) or _named(name)


def data_type(x: object) -> DataType:
    """The type that `x` names: ours or rocRoller's name in any case, or a NumPy, ml_dtypes or torch dtype."""
    if isinstance(x, DataType) and x.name in TYPES:
        return x
    return _named(_name_of(x))


@functools.cache
def _named(name: str) -> DataType:
    key = name.lower().removeprefix("torch.")
    if key in _SPELLINGS:
        return _SPELLINGS[key]
    if key in ("float64", "double", "int64", "int"):
        narrow = "int32" if "int" in key else "float32"
        raise RollerError(f"type {name!r} is not supported: kernels work in 32 bits or fewer; convert to {narrow}")
    raise unknown("type", name, TYPES)


def as_scale_type(dtype: DataType) -> DataType:
    """What scales that are stored as `dtype` mean."""
    return {UINT8: E8M0, FP8: E4M3}.get(dtype, dtype)
