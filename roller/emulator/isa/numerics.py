"""Arithmetic that NumPy lacks, on arrays of any shape."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from roller.emulator.memory import Array

REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
TINY = np.finfo(np.float32).tiny


def width(x: Array) -> int:
    return 8 * int(x.itemsize)


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def wide(x: Array) -> Array:
    return x.astype(np.int64 if x.dtype.kind == "i" else np.uint64)


def shift_left(x: Array, count: Array) -> Any:
    return x << (count & width(x) - 1).astype(x.dtype, copy=False)


def shift_right(x: Array, count: Array) -> Any:
    return x >> (count & width(x) - 1).astype(x.dtype, copy=False)


def low_24(x: Array) -> Array:
    return x << 8 >> 8


def multiply_high(a: Array, b: Array) -> Any:
    return wide(a) * wide(b) >> 32


def add_with_carry(a: Array, b: Array, carry: Any = False) -> tuple[Any, Any]:
    total = a + b + carry
    return total, (total < a) | (total == a) & carry


def subtract_with_borrow(a: Array, b: Array, borrow: Any = False) -> tuple[Any, Any]:
    return a - b - borrow, (a < b) | (a == b) & borrow


def bit_field(x: Array, offset: Array, size: Array) -> Any:
    """`size` bits from `offset` on, extended as the type of x asks."""
    spare = (width(x) - np.minimum(size, width(x))).astype(x.dtype)
    return shift_right(x, offset) << spare >> spare


def reverse_bits(x: Array) -> Array:
    return REVERSED_BYTES[np.ascontiguousarray(x).view(np.uint8)].view(x.dtype).byteswap()


def leading_zeros(x: Array) -> Array:
    """-1 for zero. Of a signed value, the count of bits equal to the sign."""
    bits = unsigned(x ^ x >> width(x) - 1) if x.dtype.kind == "i" else x
    smeared = reduce(lambda value, step: value | value >> step, (1, 2, 4, 8, 16, 32), bits)
    return np.where(bits == 0, -1, width(x) - np.bitwise_count(smeared).astype(np.int32))


def trailing_zeros(x: Array) -> Array:
    return np.where(x == 0, -1, np.bitwise_count(~x & x - 1).astype(np.int32))


def _selected_byte(pair: Array, code: Array) -> Array:
    byte = pair >> 8 * code & 0xFF  # zero from code 8 on
    if code.max() < 8:
        return byte
    sign = pair >> 16 * (code & 3) + 15 & 1
    return np.where(code > 12, 0xFF, np.where(code >> 2 == 2, sign * 0xFF, byte))


def _is_uniform(x: Array) -> bool:
    return x.shape[1] == 1 and bool((x == x[0, 0]).all())


def permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """v_perm. Kernels that widen narrow types spend their time here, so its two usual uses have short cuts."""
    if _is_uniform(selectors) and max(codes := selectors[0].tobytes()) < 8:
        parts = (((low, high)[code // 4] >> code % 4 * 8 & 0xFF) << 8 * place for place, code in enumerate(codes))
        return reduce(np.bitwise_or, parts)
    if (high == high[0, 0]).all() and (low == low[0, 0]).all():  # a table of eight bytes
        table = _selected_byte(wide(high[0, :1]) << 32 | low[0, :1], np.arange(256, dtype=np.uint32)).astype(np.uint8)
        return table.take(np.ascontiguousarray(selectors).view(np.uint8)).view(np.uint32)
    pair = wide(high) << 32 | low
    return reduce(np.bitwise_or, (_selected_byte(pair, selectors >> place & 0xFF) << place for place in (0, 8, 16, 24)))


def truth_table(table: int, a: Array, b: Array, c: Array) -> Any:
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8) if table >> row & 1
    )
    return reduce(np.bitwise_or, terms, a & 0)


def _extremum(choose: Callable[..., Any], merge_signs: Callable[..., Any]) -> Callable[..., Any]:
    def pair(a: Array, b: Array) -> Any:
        if a.dtype.kind in "iu":
            return choose(a, b)
        return np.where(a == b, merge_signs(unsigned(a), unsigned(b)).view(a.dtype), choose(a, b))  # -0 is below +0

    return lambda *values: reduce(pair, values)


least, greatest = _extremum(np.fmin, np.bitwise_or), _extremum(np.fmax, np.bitwise_and)
least_or_nan, greatest_or_nan = _extremum(np.minimum, np.bitwise_or), _extremum(np.maximum, np.bitwise_and)


def median(a: Array, b: Array, c: Array) -> Array:
    middle = greatest(least(a, b), least(greatest(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), least(a, b, c), middle)


def _fused_double(a: float, b: float, c: float, scale: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = (Fraction(a) * Fraction(b) + Fraction(c)) * Fraction(scale)
    if abs(exact) >= 2**1024 - 2**970:
        return math.inf if exact > 0 else -math.inf
    return float(exact) if exact else a * b + c


def fused_multiply_add(a: Array, b: Array, c: Array, scale: Any = None) -> Any:
    """a * b + c, times a power of two, rounded once."""
    if a.itemsize == 8:
        return np.asarray(np.frompyfunc(_fused_double, 4, 1)(a, b, c, 1.0 if scale is None else scale), np.float64)
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    rounded = total.astype(a.dtype)
    if ((unsigned(total) & 0xFFF_FFFF == 0) & (rounded != total)).any():
        # The f64 sum may have been rounded onto a tie of the narrow type: move it back towards the true sum.
        part = total - product
        error = (product - (total - part)) + (c - part)
        moved = np.nextafter(total, np.copysign(np.inf, error))
        total = np.where(np.isfinite(error) & (error != 0) & (unsigned(total) & 1 == 0), moved, total)
        rounded = total.astype(a.dtype)
    return rounded if scale is None else (total * scale).astype(a.dtype)


def flush(x: Array, tiny: Any = TINY) -> Array:
    return np.where(abs(x) < tiny, x * 0, x)


def transcendental(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Correctly rounded, where hardware is within one ulp. The f32 forms flush subnormals, as hardware's do."""

    def evaluate(x: Array) -> Array:
        if x.itemsize != 4:
            return function(x.astype(np.float64))
        return flush(function(flush(x).astype(np.float64)).astype(np.float32))

    return evaluate


def to_integer(dtype: Any) -> Callable[[Array], Array]:
    limits = np.iinfo(dtype)
    return lambda x: np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)


def pack_halves(low: Array, high: Array) -> Any:
    return unsigned(low).astype(np.uint32) | unsigned(high).astype(np.uint32) << 16


def half_towards_zero(x: Array) -> Array:
    nearest = x.astype(np.float16)
    return np.where(abs(nearest) > abs(x), np.nextafter(nearest, np.float16(0)), nearest)


def float_class(x: Array, classes: Array) -> Any:
    info, size = np.finfo(x.dtype), abs(x)
    rank = (size > 0).astype(np.uint32) + (size >= info.tiny) + np.isinf(x)
    quiet = (unsigned(x) >> info.nmant - 1 & 1).astype(np.uint32)
    return classes >> np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank)) & 1 == 1


def _exponent(x: Array) -> Any:
    return (unsigned(abs(x)) >> np.finfo(x.dtype).nmant).astype(np.int32)


def _division_scale(x: Array) -> int:
    return 64 if x.itemsize == 4 else 128


def division_scale(x: Array, denominator: Array, numerator: Array) -> tuple[Any, Any]:
    """v_div_scale: x, which is one of the other two, moved away from underflow; and whether the quotient moved."""
    info, step = np.finfo(x.dtype), _division_scale(x)
    up, down = np.ldexp(x, step), np.ldexp(x, -step)
    tiny_reciprocal = abs(denominator) > 1 / info.tiny
    tiny_quotient = abs(np.ldexp(numerator, step) / denominator) < np.ldexp(info.tiny, step)
    cases = (
        ((numerator == 0) | (denominator == 0), x * np.nan, False),
        (
            _exponent(numerator) - _exponent(denominator) >= info.maxexp * 3 // 4,
            np.where(x == denominator, up, x),
            True,
        ),
        (abs(denominator) < info.tiny, up, False),
        (tiny_reciprocal & tiny_quotient, np.where(x == denominator, down, x), True),
        (tiny_reciprocal, down, False),
        (tiny_quotient, np.where(x == numerator, up, x), True),
        (_exponent(numerator) <= info.nmant, up, False),
    )
    conditions, values, moved = zip(*cases, strict=True)
    return np.select(conditions, values, x), np.select(conditions, moved, False)


def division_finish(a: Array, b: Array, c: Array, moved: Array) -> Any:
    """v_div_fmas."""
    step = _division_scale(a)
    return fused_multiply_add(a, b, c, np.where(moved, np.where(abs(c) >= 2, 2.0**step, 2.0**-step), 1.0))


def division_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """v_div_fixup: the quotient with its sign, unless the operands are a special case."""
    info, exact = np.finfo(quotient.dtype), numerator / denominator
    special = ~(np.isfinite(numerator) & np.isfinite(denominator)) | (numerator == 0) | (denominator == 0)
    special = special | (_exponent(numerator) - _exponent(denominator) < info.minexp - info.nmant - 1)
    return np.where(special, exact, np.copysign(np.where(np.isnan(quotient), np.inf, quotient), exact))
