"""Hopper's conversions: its FP8 instructions, and widening that works on whole words of packed values."""

from collections.abc import Sequence

from roller.lowering.emit.bits import Piece, code_of, in_pairs, pack, pieces_of, word_at
from roller.lowering.emit.builder import FLOAT, I32, Value, integer
from roller.lowering.emit.numbers import Numbers
from roller.lowering.nvidia.tables import PTX_TYPES
from roller.ops.types import BF6, BF8, BF16, E4M3, E8M0, FP4, FP6, FP8, FP16, INT8, DataType

_HALVES, _BYTES = 0x00010001, 0x01010101


class NvidiaNumbers(Numbers):
    def compute(
        self, op: str, result: DataType, dtypes: Sequence[DataType], operands: Sequence[Sequence[Piece]]
    ) -> list[Piece]:
        source, scales = dtypes[0], list(dtypes[1:])
        if source is FP4 and result is BF8 and op in ("fold", "convert"):
            shifts = operands[1] if op == "fold" else [Piece(integer(E8M0.bias))] * len(operands[0])
            return list(map(self._looked_up, operands[0], shifts))
        if result is INT8:
            return list(map(self._as_integer, *operands))
        if op == "fold" and operands[1][::2] == operands[1][1::2]:  # into fp16, with one shift for each pair
            words = [self._folded(source, pair, shift) for pair, (shift, _) in in_pairs(operands)]
            return pieces_of(words, 16, len(operands[0]))
        widens = (op, scales) in (("mul", [E8M0]), ("mul_by_modest", [E8M0]), ("convert", []))
        if widens and result is BF16 and source in (FP4, FP6, BF6, FP8, BF8) and len(operands[0]) % 2 == 0:
            words = [self._widened(op, source, *pair) for pair in in_pairs(operands)]
            return pieces_of(words, 16, len(operands[0]))
        return super().compute(op.removesuffix("_by_modest"), result, dtypes, operands)

    def _widened(self, op: str, dtype: DataType, pair: Sequence[Piece], scales: Sequence[Piece] = ()) -> Value:
        """Two values as bf16. Their bits are placed first, and then a product makes up for the narrow type's bias."""
        if dtype is BF8:  # its infinities need the long way
            halves = self._as_halves(pair, dtype)
            word = self.encode([self.decode_one(Piece(halves, bit), FP16) for bit in (0, 16)], BF16)[0].holder
        else:
            word, bias = (self._fp8_pair(pair), FP16.bias) if dtype is FP8 else (self._placed(pair, dtype), dtype.bias)
            if op == "mul_by_modest":
                return self._packed("mul.rn.bf16x2", word, self._scale_pair(scales, 127 - bias))
            word = self._packed("mul.rn.bf16x2", word, integer((254 - bias << 7) * _HALVES))
        return self._packed("mul.rn.bf16x2", word, self._scale_pair(scales)) if scales else word

    def _folded(self, dtype: DataType, pair: Sequence[Piece], shift: Piece) -> Value:
        """Two values as fp16, times a power of two that keeps them normal."""
        is_fp8 = dtype is FP8
        word = self._as_halves(pair, dtype) if is_fp8 else self._placed(pair, dtype, FP16)
        offset = FP16.bias - E8M0.bias + (0 if is_fp8 else FP16.bias - dtype.bias)
        exponent = self.code.op("add", code_of(self.code, shift, 32), offset)
        return self._packed("mul.rn.f16x2", word, self.code.op("mul", exponent, _HALVES << FP16.mantissa_bits))

    def _packed(self, name: str, *words: Value) -> Value:
        operands = ", ".join(f"${i}" for i in range(len(words) + 1))
        return self.code.asm([I32], f"{name} {operands};", "=r" + ",r" * len(words), *words, pure=True)[0]

    def _permute(self, low: Value, high: Value, selector: Value) -> Value:
        return self._packed("prmt.b32", low, high, selector)

    def _looked_up(self, piece: Piece, shift: Piece) -> Piece:
        """An FP4 value times a power of two that keeps it normal in E5M2: its magnitude picks a byte from a table."""
        code = self.code
        word, bit = word_at(code, piece)
        key = ("looked up", word, bit // 16, shift)
        if key not in code.known:
            step = code.op("sub", code_of(code, shift, 32), E8M0.bias)
            low = code.op("add", code.op("mul", step, 0x04040400), 0x3E3C3800)  # 0, 0.5, 1, 1.5
            high = code.op("add", code.op("mul", step, 0x04040404), 0x46444240)  # 2, 3, 4, 6
            selector = code.op("lshr", code.op("and", word, 0x77777777), bit // 16 * 16)
            signs = self._permute(code.op("shl", word, 4), word, integer(0x7362 if bit >= 16 else 0x5140))
            code.known[key] = code.op("or", self._permute(low, high, selector), code.op("and", signs, 0x80 * _BYTES))
        return Piece(code.known[key], bit % 16 * 2)

    def _as_integer(self, piece: Piece, shift: Piece) -> Piece:
        """An FP4 value times a power of two that makes it an int8.

        A selector whose top bit is set gives its byte's top bit, eight times. Two tables are looked up, the second with
        the signs flipped. They give 127 + m and 0 for a magnitude m, or 255 and 128 - m for its negative; -0 gives
        0 and 127. So their sum is 127 more than the byte that is wanted.
        """
        code = self.code
        word, bit = word_at(code, piece)
        key = ("as integer", word, bit // 16, shift)
        if key not in code.known:
            factor = code.op("shl", integer(1), code.op("sub", code_of(code, shift, 32), E8M0.bias + 1))

            def table(*halves: tuple[int, int]) -> list[Value]:
                return [self._packed("mad.lo.s32", factor, integer(step), integer(start)) for step, start in halves]

            rising = table((0x03020100, 0x7F7F7F7F), (0x0C080604, 0x7F7F7F7F))
            falling = table((-0x03020100, 0x8080807F), (-0x0C080604, 0x80808080))
            found = (
                self._permute(low, high, code.op("lshr", selector, bit // 16 * 16))
                for (low, high), selector in ((rising, word), (falling, code.op("xor", word, 0x88 * _BYTES)))
            )
            code.known[key] = code.op("sub", code.op("add", *found), 127 * _BYTES)
        return Piece(code.known[key], bit % 16 * 2)

    def _placed(self, pair: Sequence[Piece], dtype: DataType, wide: DataType = BF16) -> Value:
        """One product copies each value to where a 16-bit float has its sign, and to where its exponent ends."""
        code, bits = self.code, dtype.bits
        (word, bit), (other, other_bit) = (word_at(code, piece) for piece in pair)
        if other == word and other_bit == bit + 4 and dtype is FP4:
            word, bit = code.op("mul", code_of(code, pair[0], 8), 1 | 1 << 12), 0
        elif other != word or other_bit != bit + 16 or dtype is not FP4:
            low, high = (code_of(code, piece, bits) for piece in pair)
            word, bit = code.op("or", low, code.op("shl", high, 16)), 0
        codes = code.op("and", code.op("lshr", word, bit // 8 * 8), ((1 << bits) - 1) * _HALVES << bit % 8)
        to_sign, to_exponent = 16 - bits, wide.mantissa_bits - dtype.mantissa_bits
        if to_exponent + bits <= to_sign:
            copies = code.op("mul", codes, (1 << to_sign | 1 << to_exponent) >> bit % 8)
        else:  # they would overlap, so the sign is carried up instead
            carry = 0x8000 - (1 << to_exponent + bits - 1)
            copies = self._packed("mad.lo.u32", codes, integer(1 << to_exponent >> bit % 8), integer(carry * _HALVES))
        return code.op("and", copies, (0x8000 | (1 << bits - 1) - 1 << to_exponent) * _HALVES)

    def _as_halves(self, pair: Sequence[Piece], dtype: DataType) -> Value:
        (word,) = pack(self.code, pair, 8)
        text = f"cvt.rn.f16x2.{PTX_TYPES[FP8 if dtype is E4M3 else dtype]}x2 $0, $1;"
        return self.code.asm([I32], text, "=r,h", self.code.resize(word, "i16"), pure=True)[0]

    def _fp8_pair(self, pair: Sequence[Piece]) -> Value:
        code, halves = self.code, self._as_halves(pair, FP8)
        sign_or_nan = self._packed("mul.rn.f16x2", halves, integer(0))  # both read the same in bf16
        return code.op("or", code.op("and", code.op("lshr", halves, 3), 0x0FF0 * _HALVES), sign_or_nan)

    def _scale_pair(self, pair: Sequence[Piece], times_power: int = 0) -> Value:
        """Two E8M0 codes as bf16. Neighbours in a word are converted together, and then each is spread."""
        code, halves = self.code, []
        for piece in pair:
            word, bit = word_at(code, piece)
            spaced = self._permute(word, integer(0), integer(0x4342 if bit >= 16 else 0x4140))
            if times_power:
                value = self._packed("mad.lo.u32", spaced, integer(128), integer((times_power << 7) * _HALVES))
            else:
                bits = code.op("shl", spaced, 7)
                bits = self._packed("max.u16x2", bits, integer(0x40 * _HALVES))  # code 0 is a subnormal
                value = self._packed("fma.rn.bf16x2", bits, integer(0), bits)  # turns code 255 from infinity to NaN
            halves.append((value, "high" if piece.bit % 16 else "low"))
        (first, a), (second, b) = halves
        unpack = "{ .reg .b16 low1, high1, low2, high2; mov.b32 {low1, high1}, $1; mov.b32 {low2, high2}, $2;"
        return code.asm([I32], f"{unpack} mov.b32 $0, {{{a}1, {b}2}}; }}", "=r,r,r", first, second, pure=True)[0]

    def decode_one(self, piece: Piece, dtype: DataType) -> Value:
        if dtype not in (FP8, BF8, E4M3):
            return super().decode_one(piece, dtype)
        even = Piece(piece.holder, piece.bit - piece.bit % 16)
        halves = self._as_halves([even, Piece(even.holder, even.bit + 8)], dtype)
        return super().decode_one(Piece(halves, piece.bit % 16 * 2), FP16)

    def encode(self, values: Sequence[Value], dtype: DataType) -> list[Piece]:
        if dtype not in (FP8, BF8, E4M3):
            return super().encode(values, dtype)
        text = f"cvt.rn.satfinite.{PTX_TYPES[FP8 if dtype is E4M3 else dtype]}x2.f32 $0, $2, $1;"
        pieces = []
        for first in range(0, len(values), 2):
            pair = values[first], values[min(first + 1, len(values) - 1)]
            word = self.code.resize(self.code.asm(["i16"], text, "=h,f,f", *pair, pure=True)[0], I32)
            pieces += [Piece(word, 0), Piece(word, 8)]
        return pieces[: len(values)]

    def exp2(self, x: Value) -> Value:
        return self.code.asm([FLOAT], "ex2.approx.f32 $0, $1;", "=f,f", x, pure=True)[0]

    def exp2_beside_one(self, x: Value) -> Value:
        return self.code.asm([FLOAT], "ex2.approx.ftz.f32 $0, $1;", "=f,f", x, pure=True)[0]

    def reciprocal(self, x: Value) -> Value:
        return self.code.asm([FLOAT], "rcp.approx.ftz.f32 $0, $1;", "=f,f", x, pure=True)[0]
