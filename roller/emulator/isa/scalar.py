"""The scalar ALU."""

import operator
from functools import partial
from typing import Any

import numpy as np

from roller.emulator.isa import numerics as n
from roller.emulator.isa.operands import Decoder, Reader, Writer
from roller.emulator.isa.registry import Definition, Row, table
from roller.emulator.isa.vector_table import FLOAT_COMPARISONS, INTEGER_COMPARISONS, VECTOR
from roller.emulator.memory import CODE, Array
from roller.emulator.steps import Run
from roller.emulator.waves import Waves

LOGIC: dict[str, Any] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
    **dict.fromkeys(("andn1", "and_not0"), lambda a, b: ~a & b),
    **dict.fromkeys(("orn1", "or_not0"), lambda a, b: ~a | b),
}


def _with_overflow(exact: Array) -> tuple[Any, Any]:
    return exact, exact != exact.astype(np.int32)


def _shift_add(count: int, a: Array, b: Array) -> tuple[Any, Any]:
    exact = (n.wide(a) << count) + b
    return exact, exact >> 32 != 0


def _save_exec(logic: Any, source: Array, mask: Array) -> tuple[Any, ...]:
    new = logic(source, mask)
    return mask.copy(), new, new != 0


def _bit(x: Array, index: Array) -> Any:
    return n.shift_left(np.ones_like(x), index)


# In these signatures, "nonzero" sets SCC from the result; scc and exec have no operand.
ROWS: list[Row] = [
    ("mov_T", "b32 b64", "T = T", lambda a: a),
    ("movk_i32", "", "i32 = i16", lambda k: k),
    ("cmov_T", "b32 b64", "T = T *T scc", lambda a, old, scc: np.where(scc, a, old)),
    ("cmovk_i32", "", "i32 = i16 *i32 scc", lambda a, old, scc: np.where(scc, a, old)),
    ("cselect_T", "b32 b64", "T = T T scc", lambda a, b, scc: np.where(scc, a, b)),
    ("getpc_b64 get_pc_i64", "", "b64 =", lambda: np.full((1, 1), CODE)),
    ("add_T add_co_T", "u32", "T scc = T T", n.add_with_carry),
    ("addc_T add_co_ci_T", "u32", "T scc = T T scc", n.add_with_carry),
    ("sub_T sub_co_T", "u32", "T scc = T T", n.subtract_with_borrow),
    ("subb_T sub_co_ci_T", "u32", "T scc = T T scc", n.subtract_with_borrow),
    ("add_T add_co_T", "i32", "T scc = T T", lambda a, b: _with_overflow(n.wide(a) + b)),
    ("sub_T sub_co_T", "i32", "T scc = T T", lambda a, b: _with_overflow(n.wide(a) - b)),
    ("addk_T addk_co_T", "i32", "T scc = i16 *T", lambda k, a: _with_overflow(n.wide(a) + k)),
    ("add_nc_T", "u64", "T = T T", operator.add),
    ("sub_nc_T", "u64", "T = T T", operator.sub),
    ("mul_T", "i32 u64", "T = T T", operator.mul),
    ("mulk_T", "i32", "T = i16 *T", operator.mul),
    ("mul_hi_T", "i32 u32", "T = T T", n.multiply_high),
    ("min_T", "i32 u32", "T scc = T T", lambda a, b: (np.minimum(a, b), a < b)),
    ("max_T", "i32 u32", "T scc = T T", lambda a, b: (np.maximum(a, b), a >= b)),
    ("abs_T", "i32", "T nonzero = T", abs),
    ("absdiff_T", "i32", "T nonzero = T T", lambda a, b: abs(a - b)),
    ("not_T", "b32 b64", "T nonzero = T", operator.invert),
    ("lshl_T", "b32 b64", "T nonzero = T u32", n.shift_left),
    ("lshr_T", "b32 b64", "T nonzero = T u32", n.shift_right),
    ("ashr_T", "i32 i64", "T nonzero = T u32", n.shift_right),
    ("bfe_T", "u32 i32 u64 i64", "T nonzero = T u32", lambda a, b: n.bit_field(a, b, b >> 16 & 127)),
    ("bfm_T", "b32", "T = T T", VECTOR["v_bfm_b32"].function),
    ("bfm_T", "b64", "T = u32 u32", lambda size, at: n.shift_left(_bit(n.wide(size), size) - 1, at)),
    ("brev_T", "b32 b64", "T = T", n.reverse_bits),
    ("bcnt1_i32_T", "b32 b64", "i32 nonzero = T", np.bitwise_count),
    ("bcnt0_i32_T", "b32 b64", "i32 nonzero = T", lambda a: np.bitwise_count(~a)),
    ("ff1_i32_T ctz_i32_T", "b32 b64", "i32 = T", n.trailing_zeros),
    ("flbit_i32_T clz_i32_T", "b32 b64 u32 u64 i64", "i32 = T", n.leading_zeros),
    ("flbit_i32 cls_i32", "", "i32 = i32", n.leading_zeros),
    ("cls_i32_i64", "", "i32 = i64", n.leading_zeros),
    ("sext_i32_i8", "", "i32 = i32", lambda a: a.astype(np.int8)),
    ("sext_i32_i16", "", "i32 = i32", lambda a: a.astype(np.int16)),
    ("bitset0_T", "b32 b64", "T = u32 *T", lambda index, a: a & ~_bit(a, index)),
    ("bitset1_T", "b32 b64", "T = u32 *T", lambda index, a: a | _bit(a, index)),
    ("bitcmp0_T", "b32 b64", "scc = T u32", lambda a, index: a & _bit(a, index) == 0),
    ("bitcmp1_T", "b32 b64", "scc = T u32", lambda a, index: a & _bit(a, index) != 0),
    ("pack_ll_b32_b16", "", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b << 16),
    ("pack_lh_b32_b16", "", "b32 = b32 b32", lambda a, b: a & 0xFFFF | b >> 16 << 16),
    ("pack_hl_b32_b16", "", "b32 = b32 b32", lambda a, b: a >> 16 | b << 16),
    ("pack_hh_b32_b16", "", "b32 = b32 b32", lambda a, b: a >> 16 | b >> 16 << 16),
    ("cvt_hi_f32_f16", "", "f32 = b32", lambda a: (a >> 16).astype(np.uint16).view(np.float16)),
    *((f"lshl{count}_add_T", "u32", "T scc = T T", partial(_shift_add, count)) for count in (1, 2, 3, 4)),
    *((f"{name}_T", "b32 b64", "T nonzero = T T", logic) for name, logic in LOGIC.items()),
    *((f"{name}_saveexec_T", "b32 b64", "T exec scc = T exec", partial(_save_exec, f)) for name, f in LOGIC.items()),
    *((f"cmp_{name}_T", "i32 u32 u64", "scc = T T", test) for name, test in INTEGER_COMPARISONS.items()),
    *((f"cmp_{name}_T", "f16 f32", "scc = T T", test) for name, test in FLOAT_COMPARISONS.items()),
    *((f"cmpk_{name}_i32", "", "scc = i32 i16", test) for name, test in INTEGER_COMPARISONS.items()),
    *((f"cmpk_{name}_u32", "", "scc = u32 u16", test) for name, test in INTEGER_COMPARISONS.items()),
]
# gfx12's scalar floating point, and its transcendentals with a scalar result, compute what their vector twins do.
SCALAR = (
    {f"s{name[1:]}": row for name, row in VECTOR.items() if name.endswith(("f16", "f32", "f32_i32", "f32_u32"))}
    | {
        f"v_s_{name}_{kind}": VECTOR[f"v_{name}_{kind}"]
        for name in ("exp", "log", "rcp", "rsq", "sqrt")
        for kind in ("f16", "f32")
    }
    | table("s_", *ROWS)
)


def _write_scc(waves: Waves, value: Array) -> None:
    waves.batch.scc[waves.index] = value


def build(decoder: Decoder, definition: Definition) -> Run:
    operands, function = decoder.operands, definition.function
    explicit, mask_kind = iter(operands), "b64" if decoder.opcode.endswith("64") else "b32"
    writers: list[Writer] = []
    for kind in definition.results:
        if kind in ("scc", "nonzero"):
            writers.append(_write_scc)
        elif kind == "exec":
            writers.append(decoder.writer(decoder.mask_register("exec"), mask_kind))
        else:
            writers.append(decoder.writer(next(explicit), kind))
    readers: list[Reader] = []
    for kind in definition.sources:
        if kind == "scc":
            readers.append(lambda waves: waves.batch.scc[waves.index])
        elif kind == "exec":
            readers.append(decoder.reader(decoder.mask_register("exec"), mask_kind))
        else:
            readers.append(decoder.reader(operands[0] if kind[0] == "*" else next(explicit), kind.lstrip("*")))
    tests_result = "nonzero" in definition.results

    def run(waves: Waves) -> None:
        result = function(*[read(waves) for read in readers])
        if len(writers) == 1:
            writers[0](waves, result)
            return
        for write, value in zip(writers, (result, result != 0) if tests_result else result, strict=True):
            write(waves, value)

    return run
