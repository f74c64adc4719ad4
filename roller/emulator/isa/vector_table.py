"""What each lane computes, for the ordinary vector opcodes."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from roller.emulator.isa import numerics as n
from roller.emulator.isa.registry import Row, table
from roller.emulator.memory import Array

INTEGERS = "i16 u16 i32 u32 i64 u64"
FLOATS = "f16 bf16 f32 f64"
NUMBERS = f"{INTEGERS} {FLOATS}"


def _negated(test: Callable[..., Any], a: Array, b: Array) -> Any:
    return ~test(a, b)


_ORDERINGS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ge", "gt")}
INTEGER_COMPARISONS = _ORDERINGS | {"ne": operator.ne, "lg": operator.ne}
_ORDERED = _ORDERINGS | {"lg": lambda a, b: (a < b) | (a > b)}
FLOAT_COMPARISONS = (
    _ORDERED
    | {f"n{name}": partial(_negated, test) for name, test in _ORDERED.items()}
    | {"o": lambda a, b: (a == a) & (b == b), "u": lambda a, b: (a != a) | (b != b)}
)
TRANSCENDENTALS: dict[str, Callable[[Array], Array]] = {
    "exp": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sin": lambda x: np.sin(2 * np.pi * np.fmod(x, 1)),
    "cos": lambda x: np.cos(2 * np.pi * np.fmod(x, 1)),
}


def _same(a: Array) -> Array:
    return a


def _byte(index: int, a: Array) -> Array:
    return a >> 8 * index & 0xFF


def _saturating_add(a: Array, b: Array) -> Array:
    return np.clip(n.wide(a) + b, np.iinfo(a.dtype).min, np.iinfo(a.dtype).max)


def _wide_multiply_add(a: Array, b: Array, c: Array) -> tuple[Any, Any]:
    return n.add_with_carry(n.unsigned(n.wide(a) * b), c)


def _pack_converted(dtype: Any, a: Array, b: Array) -> Any:
    if np.issubdtype(dtype, np.integer):
        a, b = (np.clip(n.wide(value), np.iinfo(dtype).min, np.iinfo(dtype).max) for value in (a, b))
    return n.pack_halves(a.astype(dtype), b.astype(dtype))


def _shift_and_pack(low: int, high: int, a: Array, b: Array, count: Array) -> Any:
    first, second = (np.clip(n.shift_right(value, count), low, high) & 0xFF for value in (a, b))
    return first | second << 8


def _dot(element: Any, a: Array, b: Array, c: Array) -> Any:
    x, y = (np.ascontiguousarray(word[..., None]).view(element).astype(np.float64) for word in (a, b))
    total = (x * y).sum(axis=-1) + c
    return total if c.dtype.kind == "f" else total.astype(np.int64)


def _lanes_below(mask: Array, base: Array, first_lane: int, lanes: int) -> Any:
    below = (1 << np.clip(np.arange(lanes) - first_lane, 0, 32)) - 1
    return base + np.bitwise_count(mask & below)


ROWS: list[Row] = [
    # Moves and selection
    ("mov_T accvgpr_read_T accvgpr_write_T accvgpr_mov_T", "b16 b32 b64", "T = T", _same),
    ("cndmask_T", "b16 b32", "T = T T mask", lambda a, b, chosen: np.where(chosen, b, a)),
    # Integer and floating-point arithmetic
    ("add_T add_nc_T", NUMBERS, "T = T T", operator.add),
    ("sub_T sub_nc_T", NUMBERS, "T = T T", operator.sub),
    ("subrev_T subrev_nc_T", NUMBERS, "T = T T", lambda a, b: b - a),
    ("mul_T mul_lo_T", NUMBERS, "T = T T", operator.mul),
    ("min_T min_num_T", NUMBERS, "T = T T", n.least),
    ("max_T max_num_T", NUMBERS, "T = T T", n.greatest),
    ("min3_T min3_num_T", NUMBERS, "T = T T T", n.least),
    ("max3_T max3_num_T", NUMBERS, "T = T T T", n.greatest),
    ("med3_T med3_num_T", NUMBERS, "T = T T T", n.median),
    ("minmax_T minmax_num_T", NUMBERS, "T = T T T", lambda a, b, c: n.greatest(n.least(a, b), c)),
    ("maxmin_T maxmin_num_T", NUMBERS, "T = T T T", lambda a, b, c: n.least(n.greatest(a, b), c)),
    # Integers
    ("add_co_T", "u32", "T mask = T T", n.add_with_carry),
    ("addc_co_T add_co_ci_T", "u32", "T mask = T T mask", n.add_with_carry),
    ("sub_co_T", "u32", "T mask = T T", n.subtract_with_borrow),
    ("subb_co_T sub_co_ci_T", "u32", "T mask = T T mask", n.subtract_with_borrow),
    ("subrev_co_T", "u32", "T mask = T T", lambda a, b: n.subtract_with_borrow(b, a)),
    ("subbrev_co_T subrev_co_ci_T", "u32", "T mask = T T mask", lambda a, b, c: n.subtract_with_borrow(b, a, c)),
    ("add3_T", "u32", "T = T T T", lambda a, b, c: a + b + c),
    ("add_min_T", "i16 u16 i32 u32", "T = T T T", lambda a, b, c: np.minimum(_saturating_add(a, b), c)),
    ("add_max_T", "i16 u16 i32 u32", "T = T T T", lambda a, b, c: np.maximum(_saturating_add(a, b), c)),
    ("mad_T mad_legacy_T", "i16 u16 u32", "T = T T T", lambda a, b, c: a * b + c),
    ("mad_u32_u16", "", "u32 = u16 u16 u32", lambda a, b, c: n.wide(a) * b + c),
    ("mad_i32_i16", "", "i32 = i16 i16 i32", lambda a, b, c: n.wide(a) * b + c),
    ("mul_hi_T", "i32 u32", "T = T T", n.multiply_high),
    *(
        row
        for s in "iu"
        for row in (
            (f"mul_T_{s}24", f"{s}32", "T = T T", lambda a, b: n.low_24(a) * n.low_24(b)),
            (f"mul_hi_T_{s}24", f"{s}32", "T = T T", lambda a, b: n.multiply_high(n.low_24(a), n.low_24(b))),
            (f"mad_T_{s}24", f"{s}32", "T = T T T", lambda a, b, c: n.low_24(a) * n.low_24(b) + c),
            (f"mad_{s}64_T mad_co_{s}64_T", f"{s}32", "u64 mask = T T u64", _wide_multiply_add),
            (f"mad_nc_{s}64_T", f"{s}32", f"{s}64 = T T {s}64", lambda a, b, c: n.wide(a) * b + c),
        )
    ),
    ("sad_T", "u32", "T = T T T", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c),
    # Bits
    ("not_T", "b16 b32", "T = T", operator.invert),
    ("and_T", "b16 b32", "T = T T", operator.and_),
    ("or_T", "b16 b32", "T = T T", operator.or_),
    ("xor_T", "b16 b32", "T = T T", operator.xor),
    ("xnor_T", "b32", "T = T T", lambda a, b: ~(a ^ b)),
    ("or3_T", "b32", "T = T T T", lambda a, b, c: a | b | c),
    ("xor3_T", "b32", "T = T T T", lambda a, b, c: a ^ b ^ c),
    ("and_or_T", "b32", "T = T T T", lambda a, b, c: a & b | c),
    ("xad_T", "u32", "T = T T T", lambda a, b, c: (a ^ b) + c),
    ("bitop3_T", "b16 b32", "T = bitop3 T T T", n.truth_table),
    ("bitop2_T", "b32", "T = bitop3 T T", lambda rows, a, b: n.truth_table(rows, a, b, np.zeros_like(a))),
    ("lshlrev_T", "b16 b32", "T = T T", lambda count, a: n.shift_left(a, count)),
    ("lshrrev_T ashrrev_T", "b16 b32 i16 i32", "T = T T", lambda count, a: n.shift_right(a, count)),
    ("lshlrev_T", "b64", "T = u32 T", lambda count, a: n.shift_left(a, count)),
    ("lshrrev_T ashrrev_T", "b64 i64", "T = u32 T", lambda count, a: n.shift_right(a, count)),
    ("lshl_add_T", "u32 u64", "T = T u32 T", lambda a, count, c: n.shift_left(a, count) + c),
    ("add_lshl_T", "u32", "T = T T T", lambda a, b, count: n.shift_left(a + b, count)),
    ("lshl_or_T", "b32", "T = T T T", lambda a, count, c: n.shift_left(a, count) | c),
    ("bfe_T", "u32 i32", "T = T u32 u32", lambda a, offset, size: n.bit_field(a, offset, size & 31)),
    ("bfi_T", "b32", "T = T T T", lambda mask, a, b: mask & a | ~mask & b),
    ("bfm_T", "b32", "T = T T", lambda size, at: n.shift_left((np.uint32(1) << (size & 31)) - 1, at)),
    ("alignbit_T", "b32", "T = T T T", lambda high, low, count: (n.wide(high) << 32 | low) >> (count & 31)),
    ("alignbyte_T", "b32", "T = T T T", lambda high, low, count: (n.wide(high) << 32 | low) >> 8 * (count & 3)),
    ("perm_T", "b32", "T = T T T", n.permute_bytes),
    ("bfrev_T", "b32", "T = T", n.reverse_bits),
    ("bcnt_u32_T", "b32", "T = T T", lambda a, b: np.bitwise_count(a) + b),
    ("ffbh_T clz_i32_T cls_T", "u32 i32", "i32 = T", n.leading_zeros),
    ("ffbl_T ctz_i32_T", "b32", "i32 = T", n.trailing_zeros),
    ("mbcnt_lo_u32_T", "b32", "T = T T lanes", lambda mask, base, lanes: _lanes_below(mask, base, 0, lanes)),
    ("mbcnt_hi_u32_T", "b32", "T = T T lanes", lambda mask, base, lanes: _lanes_below(mask, base, 32, lanes)),
    ("ashr_pk_i8_T", "i32", "b16 = T T T", partial(_shift_and_pack, -128, 127)),
    ("ashr_pk_u8_T", "i32", "b16 = T T T", partial(_shift_and_pack, 0, 255)),
    # Floating point
    ("fma_T fma_legacy_T fmaak_T fmamk_T", FLOATS, "T = T T T", n.fused_multiply_add),
    ("fmac_T", FLOATS, "T = T T *T", n.fused_multiply_add),
    ("mad_T madak_T madmk_T", "f16 f32", "T = T T T", lambda a, b, c: n.flush(n.flush(a * b) + c)),
    ("mac_T", "f16 f32", "T = T T *T", lambda a, b, c: n.flush(n.flush(a * b) + c)),
    ("minimum_T", FLOATS, "T = T T", n.least_or_nan),
    ("maximum_T", FLOATS, "T = T T", n.greatest_or_nan),
    ("minimum3_T", FLOATS, "T = T T T", n.least_or_nan),
    ("maximum3_T", FLOATS, "T = T T T", n.greatest_or_nan),
    ("minimummaximum_T", FLOATS, "T = T T T", lambda a, b, c: n.greatest_or_nan(n.least_or_nan(a, b), c)),
    ("maximumminimum_T", FLOATS, "T = T T T", lambda a, b, c: n.least_or_nan(n.greatest_or_nan(a, b), c)),
    ("floor_T", FLOATS, "T = T", np.floor),
    ("ceil_T", FLOATS, "T = T", np.ceil),
    ("trunc_T", FLOATS, "T = T", np.trunc),
    ("rndne_T", FLOATS, "T = T", np.rint),
    ("fract_T", FLOATS, "T = T", lambda a: np.minimum(a - np.floor(a), 1 - np.finfo(a.dtype).epsneg)),
    ("ldexp_T", "f32 f64", "T = T i32", np.ldexp),
    ("ldexp_T", "f16", "T = T i16", np.ldexp),
    ("frexp_mant_T", FLOATS, "T = T", lambda a: np.frexp(a)[0]),
    ("frexp_exp_i32_T", "f32 f64", "i32 = T", lambda a: np.where(np.isfinite(a), np.frexp(a)[1], 0)),
    ("frexp_exp_i16_T", "f16", "i16 = T", lambda a: np.where(np.isfinite(a), np.frexp(a)[1], 0)),
    ("div_scale_T", "f32 f64", "T mask = T T T", n.division_scale),
    ("div_fmas_T", "f32 f64", "T = T T T mask", n.division_finish),
    ("div_fixup_T div_fixup_legacy_T", FLOATS, "T = T T T", n.division_fixup),
    ("tanh_T", FLOATS, "T = T", lambda a: np.tanh(a.astype(np.float64))),
    *((f"{name}_T", FLOATS, "T = T", n.transcendental(function)) for name, function in TRANSCENDENTALS.items()),
    ("dot2_f32_f16", "", "f32 = b32 b32 f32", partial(_dot, np.float16)),
    ("dot2c_f32_f16 dot2acc_f32_f16", "", "f32 = b32 b32 *f32", partial(_dot, np.float16)),
    ("dot2_f32_bf16", "", "f32 = b32 b32 f32", partial(_dot, ml_dtypes.bfloat16)),
    ("dot2c_f32_bf16", "", "f32 = b32 b32 *f32", partial(_dot, ml_dtypes.bfloat16)),
    ("dot4_i32_i8", "", "i32 = b32 b32 i32", partial(_dot, np.int8)),
    ("dot4c_i32_i8", "", "i32 = b32 b32 *i32", partial(_dot, np.int8)),
    ("dot4_u32_u8", "", "u32 = b32 b32 u32", partial(_dot, np.uint8)),
    # Conversions: the result's type does the rounding
    *((f"cvt_{to}_T", "i16 u16 i32 u32 " + FLOATS, f"{to} = T", _same) for to in ("f16", "f32", "f64")),
    ("cvt_i32_T", FLOATS, "i32 = T", n.to_integer(np.int32)),
    ("cvt_u32_T", FLOATS, "u32 = T", n.to_integer(np.uint32)),
    ("cvt_i16_T", "f16", "i16 = T", n.to_integer(np.int16)),
    ("cvt_u16_T", "f16", "u16 = T", n.to_integer(np.uint16)),
    ("cvt_flr_i32_T cvt_floor_i32_T", "f32", "i32 = T", lambda a: n.to_integer(np.int32)(np.floor(a))),
    ("cvt_rpi_i32_T cvt_nearest_i32_T", "f32", "i32 = T", lambda a: n.to_integer(np.int32)(np.floor(a + 0.5))),
    ("cvt_i32_i16", "", "i32 = i16", _same),
    ("cvt_u32_u16", "", "u32 = u16", _same),
    *((f"cvt_f32_ubyte{index}", "", "f32 = u32", partial(_byte, index)) for index in range(4)),
    ("cvt_pk_f16_T", "f32", "b32 = T T", partial(_pack_converted, np.float16)),
    ("cvt_pk_bf16_T", "f32", "b32 = T T", partial(_pack_converted, ml_dtypes.bfloat16)),
    ("cvt_pk_u16_T", "u32", "b32 = T T", partial(_pack_converted, np.uint16)),
    ("cvt_pk_i16_T", "i32", "b32 = T T", partial(_pack_converted, np.int16)),
    ("cvt_pkrtz_f16_T cvt_pk_rtz_f16_T", "f32", "b32 = T T", lambda *ab: n.pack_halves(*map(n.half_towards_zero, ab))),
    ("pack_b32_T", "f16", "b32 = T T", n.pack_halves),
    # Comparisons
    *((f"cmp_{name}_T", INTEGERS, "mask = T T", test) for name, test in INTEGER_COMPARISONS.items()),
    *((f"cmp_{name}_T", FLOATS, "mask = T T", test) for name, test in FLOAT_COMPARISONS.items()),
    ("cmp_class_T", "f16 f32 f64", "mask = T u32", n.float_class),
]
VECTOR = table("v_", *ROWS)
