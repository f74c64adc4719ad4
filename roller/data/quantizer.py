"""Block quantisation compiled for this CPU. The rules for scales are tables made from their definition."""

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
from roller.ops.quantization import divisors, scale_codes, scale_shape
from roller.ops.types import BF16, E8M0, FP16, FP32, DataType

SOURCE_TYPES = (FP32, FP16, BF16)


@dataclass(frozen=True)
class Format:
    dtype: DataType
    block: int
    scale_type: DataType
    mode: str | None

    def results(self, shape: tuple[int, ...], axis: int) -> list[tuple[tuple[int, ...], DataType, Layout]]:
        """The shape, type and layout of the elements, and of the scales."""
        layout = block_major(axis)
        return [(shape, self.dtype, layout), (scale_shape(shape, axis, self.block), self.scale_type, layout)]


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
    """The scale by the top 16 bits of amax, where the next scale begins, and each scale's factor."""

    def scale_of(bits: NDArray[Any]) -> NDArray[np.uint8]:
        return scale_codes(FP32.decode(bits), form.dtype, form.scale_type, form.mode)

    tops = np.arange(1 << 15, dtype=np.uint32) << 16
    last_amax = np.zeros(256, np.uint32)  # the largest that gets each scale, by bisection
    for bit in reversed(range(31)):
        tried = last_amax | 1 << bit
        last_amax = np.where(scale_of(tried) <= np.arange(256), tried, last_amax)
    divide_by = divisors(np.arange(256), form.scale_type)
    factors = (1 / divide_by if form.scale_type is E8M0 else divide_by).astype(np.float32)
    return scale_of(tops), last_amax, factors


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


def _encode(dtype: DataType, n: int) -> list[str]:
    """`dtype.encode` of the floats %scaled, as the bytes %codes."""
    ints, floats, dropped = f"<{n} x i32>", f"<{n} x float>", FP32.mantissa_bits - dtype.mantissa_bits
    largest, smallest, infinity = FP32.encode([dtype.largest, 2.0**dtype.min_exponent, np.inf]).tolist()
    nan_code = dtype.encode(np.nan)
    signed_zero = "false" if dtype.nan == "negative_zero" else "true"
    return [
        f"%x = bitcast {floats} %scaled to {ints}",
        f"%size = and {ints} %x, splat (i32 2147483647)",
        f"%kept = call {ints} @llvm.smin.v{n}i32({ints} %size, {ints} splat (i32 {largest}))",
        f"%normal = call {ints} @llvm.smax.v{n}i32({ints} %kept, {ints} splat (i32 {smallest}))",
        f"%binade = and {ints} %normal, splat (i32 {infinity})",
        # Adding a power of two whose last bit is worth one step of the narrow type rounds to nearest even.
        f"%big = add {ints} %binade, splat (i32 {dropped << FP32.mantissa_bits})",
        *(f"%{name}.float = bitcast {ints} %{name} to {floats}" for name in ("kept", "big")),
        f"%sum.float = fadd {floats} %kept.float, %big.float",
        f"%sum = bitcast {floats} %sum.float to {ints}",
        f"%steps = sub {ints} %sum, %big",
        f"%above = sub {ints} %binade, splat (i32 {smallest})",
        f"%first = lshr {ints} %above, splat (i32 {dropped})",
        f"%unsigned = add {ints} %first, %steps",
        f"%shifted = lshr {ints} %x, splat (i32 {FP32.bits - dtype.bits})",
        f"%sign = and {ints} %shifted, splat (i32 {1 << dtype.bits - 1})",
        f"%signed = or {ints} %unsigned, %sign",
        f"%nonzero = icmp ne {ints} %unsigned, zeroinitializer",
        f"%has_sign = or <{n} x i1> %nonzero, splat (i1 {signed_zero})",
        f"%number = select <{n} x i1> %has_sign, {ints} %signed, {ints} %unsigned",
        f"%is_nan = icmp sgt {ints} %size, splat (i32 {infinity})",
        f"%wide_codes = select <{n} x i1> %is_nan, {ints} splat (i32 {nan_code}), {ints} %number",
        f"%codes = trunc {ints} %wide_codes to <{n} x i8>",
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
        *_encode(dtype, n),
    ]
    matrices = ("%values", "%elements", "%scales")
    row = [
        *(f"{m}.start = mul i64 %i, {m}.pitch\n{m}.row = getelementptr i8, ptr {m}, i64 {m}.start" for m in matrices),
        *loop("j", "%blocks", body + store_packed(dtype, n)),
    ]
    arguments = [
        *(argument for m in matrices for argument in (f"ptr {m}", f"i64 {m}.pitch")),
        *("i64 %rows", "i64 %blocks", "ptr %scale_of_top", "ptr %last_amax", "ptr %factors"),
    ]
    return compile_function(arguments, loop("i", "%rows", row))
