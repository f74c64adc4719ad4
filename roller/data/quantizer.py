"""Block quantisation compiled for this CPU. It holds no rule of its own: its tables come from the definition."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.data.bits import Bytes, byte_count, store_packed
from roller.data.native import compile_function, loop, shuffle
from roller.ops.layout import Layout
from roller.ops.layouts import plain
from roller.ops.quantization import divisors, scale_codes
from roller.ops.types import BF16, E8M0, FP16, FP32, DataType

SOURCE_TYPES = (FP32, FP16, BF16)


@dataclass(frozen=True)
class Format:
    dtype: DataType
    block: int
    scale_type: DataType
    mode: str | None


def block_major(axis: int) -> Layout:
    """The plain layout in which `axis`, -1 or -2, is contiguous."""
    return plain("T" if axis == -1 else "N")


def quantize_rows(values: NDArray[Any], source: DataType, form: Format, elements: Bytes, scales: Bytes) -> None:
    """Quantises whole blocks along rows into stored `elements` and `scales`. All three have contiguous rows."""
    function = _compile(source, form.dtype, form.block, form.scale_type is E8M0)
    matrices = [number for array in (values, elements, scales) for number in (array.ctypes.data, array.strides[0])]
    tables = _tables(form)
    function(*matrices, len(values), values.shape[1] // form.block, *(table.ctypes.data for table in tables))


@functools.cache
def _tables(form: Format) -> tuple[NDArray[Any], ...]:
    """Tables over float32 bit patterns, whose top 16 bits decide nearly everything."""

    def scale_of(bits: NDArray[Any]) -> NDArray[np.uint8]:
        return scale_codes(FP32.decode(bits), form.dtype, form.scale_type, form.mode)

    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    last_amax = np.zeros(256, np.uint32)  # the largest that gets each scale, by bisection
    for bit in reversed(range(31)):
        tried = last_amax | 1 << bit
        last_amax = np.where(scale_of(tried) <= np.arange(256), tried, last_amax)
    divide_by = divisors(np.arange(256), form.scale_type)
    factors = (1 / divide_by if form.scale_type is E8M0 else divide_by).astype(np.float32)
    return scale_of(tops), last_amax, factors, form.dtype.encode(FP32.decode(tops))


def _widen(source: DataType, n: int) -> list[str]:
    """Loads a block from %block as %bits, those of its float32 values."""
    if source is FP32:
        return [f"%bits = load <{n} x i32>, ptr %block, align 1"]
    if source is BF16:
        return [
            f"%halves = load <{n} x i16>, ptr %block, align 1",
            f"%low = zext <{n} x i16> %halves to <{n} x i32>",
            f"%bits = shl <{n} x i32> %low, splat (i32 16)",
        ]
    return [
        f"%halves = load <{n} x half>, ptr %block, align 1",
        f"%wide = fpext <{n} x half> %halves to <{n} x float>",
        f"%bits = bitcast <{n} x float> %wide to <{n} x i32>",
    ]


def _look_up(result: str, kind: str, table: str, index: str) -> list[str]:
    return [
        f"{result}.at = getelementptr {kind}, ptr {table}, {index}",
        f"{result} = load {kind}, ptr {result}.at, align 1",
    ]


@functools.cache
def _compile(source: DataType, dtype: DataType, n: int, by_reciprocal: bool) -> Callable[..., None]:
    ints, floats = f"<{n} x i32>", f"<{n} x float>"
    body = [
        f"%block = getelementptr [{byte_count(n, source)} x i8], ptr %values.row, i64 %j",
        f"%out = getelementptr [{byte_count(n, dtype)} x i8], ptr %elements.row, i64 %j",
        "%scale.at = getelementptr i8, ptr %scales.row, i64 %j",
        *_widen(source, n),
        f"%magnitudes = and {ints} %bits, splat (i32 2147483647)",
        f"%amax = call i32 @llvm.vector.reduce.umax.v{n}i32({ints} %magnitudes)",
        "%top = lshr i32 %amax, 16",
        *_look_up("%nearly", "i8", "%scale_of_top", "i32 %top"),
        "%guess = zext i8 %nearly to i32",
        *_look_up("%last", "i32", "%last_amax", "i32 %guess"),
        "%beyond = icmp ugt i32 %amax, %last",
        "%more = zext i1 %beyond to i32",
        "%scale = add i32 %guess, %more",
        "%scale.byte = trunc i32 %scale to i8",
        "store i8 %scale.byte, ptr %scale.at",
        *_look_up("%factor", "<1 x float>", "%factors", "i32 %scale"),
        shuffle("%each", "<1 x float>", "%factor", "%factor", [0] * n),
        f"%floats = bitcast {ints} %bits to {floats}",
        # A float32 quotient is never rounded onto a tie of the narrow type, so rounding it again is exact.
        f"%scaled = {'fmul' if by_reciprocal else 'fdiv'} {floats} %floats, %each",
        # The top 16 bits, with the lowest set if any bit below them is: enough to round to 8 bits or fewer.
        f"%scaled.bits = bitcast {floats} %scaled to {ints}",
        f"%tail = and {ints} %scaled.bits, splat (i32 65535)",
        f"%carried = add {ints} %tail, splat (i32 65535)",
        f"%sticky = or {ints} %scaled.bits, %carried",
        f"%keys = lshr {ints} %sticky, splat (i32 16)",
        f"store {ints} %keys, ptr %key_buffer",
    ]
    for i in range(n):
        body += [
            f"%key{i}.at = getelementptr i32, ptr %key_buffer, i64 {i}",
            f"%key{i} = load volatile i32, ptr %key{i}.at",  # cheaper than taking lanes out of a register
            f"%index{i} = zext i32 %key{i} to i64",
            *_look_up(f"%code{i}", "i8", "%code_of_key", f"i64 %index{i}"),
            f"%codes{'' if i == n - 1 else i} = insertelement <{n} x i8> {f'%codes{i - 1}' if i else 'poison'}, "
            f"i8 %code{i}, i32 {i}",
        ]
    matrices = ("%values", "%elements", "%scales")
    row = [
        *(f"{m}.start = mul i64 %i, {m}.pitch\n{m}.row = getelementptr i8, ptr {m}, i64 {m}.start" for m in matrices),
        *loop("j", "%blocks", body + store_packed(dtype, n)),
    ]
    arguments = [
        *(argument for m in matrices for argument in (f"ptr {m}", f"i64 {m}.pitch")),
        *("i64 %rows", "i64 %blocks", "ptr %scale_of_top", "ptr %last_amax", "ptr %factors", "ptr %code_of_key"),
    ]
    return compile_function(arguments, [f"%key_buffer = alloca {ints}", *loop("i", "%rows", row)])
