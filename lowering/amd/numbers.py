"""AMD's conversions, where they are exact, and its swaps of registers between lanes."""

from collections.abc import Sequence

from roller.lowering.amd.tables import AmdTarget
from roller.lowering.copies import TRADE
from roller.lowering.emit.bits import Piece, code_of, in_pairs, pack, pieces_of, word_at
from roller.lowering.emit.builder import FLOAT, I1, I32, Builder, Value, integer, real
from roller.lowering.emit.numbers import Numbers
from roller.ops.types import BF8, BF16, E4M3, E8M0, FP4, FP8, FP16, DataType

_BYTES = 0x01010101
_FP4_MAGNITUDES = FP4.decode(range(8))


class AmdNumbers(Numbers):
    def __init__(self, code: Builder, target: AmdTarget) -> None:
        super().__init__(code)
        self.target = target
        self._names = dict(zip(target.eight_bit, ("fp8", "bf8"), strict=False))
        self._names |= {E4M3: "fp8"} if FP8 in self._names else {}

    def compute(
        self, op: str, result: DataType, dtypes: Sequence[DataType], operands: Sequence[Sequence[Piece]]
    ) -> list[Piece]:
        source, scales = dtypes[0], list(dtypes[1:])
        if op.startswith(TRADE):
            return self._traded(operands[0], source.bits, [int(word) for word in op.split()[1:]])
        if source is FP4 and result.bits == 8 and (op == "fold" or (op == "convert" and result in self._names)):
            shifts = operands[1] if op == "fold" else [None] * len(operands[0])
            return [self._looked_up(x, result, shift) for x, shift in zip(operands[0], shifts, strict=True)]
        is_exact = (op, scales) in (("mul", [E8M0]), ("convert", [])) and source.is_float and source.bits <= 8
        is_wide = (is_exact and result is BF16) or (op == "fold" and operands[1][::2] == operands[1][1::2])
        if not is_wide or len(operands[0]) % 2:
            return super().compute(op, result, dtypes, operands)
        words = [self._widened(source, result, *pair) for pair in in_pairs(operands)]
        return pieces_of(words, 16, len(operands[0]))

    def _widened(self, dtype: DataType, wide: DataType, pair: Sequence[Piece], scales: Sequence[Piece] = ()) -> Value:
        """Two narrow values times their E8M0 scales, if any, as a 16-bit type that holds them without rounding."""
        code = self.code
        if self.target.scaled_conversions and dtype in (FP4, FP8, BF8) and len(set(scales)) <= 1:
            word, bit = word_at(code, pair[0])
            if pair[1] != Piece(pair[0].holder, pair[0].bit + dtype.bits) or bit % (2 * dtype.bits):
                (word,), bit = pack(code, pair, dtype.bits), 0
            scale = code.bitcast(code.op("shl", code_of(code, scales[0], 8), 23), FLOAT) if scales else real(1)
            which = integer(bit // (2 * dtype.bits), I32 if dtype is FP4 else I1)
            name, kind = ("bf16", "bfloat") if wide is BF16 else ("f16", "half")
            function = f"llvm.amdgcn.cvt.scalef32.pk.{name}.{dtype}"
            return code.bitcast(code.call(f"<2 x {kind}>", function, word, scale, which), I32)
        if dtype is FP4 and wide is FP16:  # bf8 is the upper byte of an fp16
            first, second = (self._looked_up(x, BF8, scales[0]) for x in pair)
            selector = 0x000C000C | first.bit // 8 << 8 | 4 + second.bit // 8 << 24  # 0x0C gives zero
            return self._permute(first.holder, second.holder, integer(selector))
        values = self.decode(pair, dtype)
        if scales:
            values = [code.op("fmul", x, scale) for x, scale in zip(values, self.decode(scales, E8M0), strict=True)]
        if self.target.rounds_to_bf16 or wide is FP16:
            return self.encode(values, wide)[0].holder
        low, high = (code.bitcast(value, I32) for value in values)
        return self._permute(low, high, integer(0x07060302))

    def _permute(self, low: Value, high: Value, selector: Value) -> Value:
        return self.code.call(I32, "llvm.amdgcn.perm", high, low, selector)

    def _looked_up(self, piece: Piece, dtype: DataType, shift: Piece | None = None) -> Piece:
        """An FP4 value as fp8 or bf8, times a power of two that keeps it normal. Four magnitudes pick bytes at once."""
        code = self.code
        word, bit = word_at(code, piece)
        key = ("looked up", word, bit % 8, dtype, shift)
        if key not in code.known:
            low, high = (integer(int(x)) for x in dtype.encode(_FP4_MAGNITUDES).view("<u4"))
            if shift:
                step = code.op("shl", code.op("sub", code_of(code, shift, 32), E8M0.bias), dtype.mantissa_bits)
                low = code.op("add", code.op("mul", step, _BYTES - 1), low)  # zero stays zero
                high = code.op("add", code.op("mul", step, _BYTES), high)
            magnitudes = code.op("and", code.op("lshr", word, bit % 8), 7 * _BYTES)
            signs = code.op("and", code.op("shl", word, 4 - bit % 8), 0x80 * _BYTES)
            if dtype.nan == "negative_zero":  # the sum carries into the sign's place unless the magnitude is zero
                signs = code.op("and", signs, code.op("add", magnitudes, 0x7F * _BYTES))
            code.known[key] = code.op("or", self._permute(low, high, magnitudes), signs)
        return Piece(code.known[key], bit // 8 * 8)

    def decode_one(self, piece: Piece, dtype: DataType) -> Value:
        code = self.code
        if dtype is FP4:
            piece, dtype = self._looked_up(piece, BF8), BF8
        if dtype is not BF8 and dtype not in self._names:
            return super().decode_one(piece, dtype)
        word, bit = word_at(code, piece)
        if dtype in self._names:
            both = code.call(
                "<2 x float>", f"llvm.amdgcn.cvt.pk.f32.{self._names[dtype]}", word, integer(bit // 16, I1)
            )
            return code.lane(both, bit // 8 % 2)
        halves = code.op("and", code.op("shl", word, 8 - bit % 16), 0xFF00FF00)  # bf8 is the upper byte of an fp16
        return super().decode_one(Piece(halves, bit // 16 * 16), FP16)

    def encode(self, values: Sequence[Value], dtype: DataType) -> list[Piece]:
        if dtype not in self._names:
            return super().encode(values, dtype)
        code, function = self.code, f"llvm.amdgcn.cvt.pk.{self._names[dtype]}.f32"
        # The instruction overflows to NaN or infinity, and the clamp would lose a NaN.
        clamped = (
            code.call(FLOAT, "llvm.amdgcn.fmed3.f32", x, real(-dtype.largest), real(dtype.largest)) for x in values
        )
        kept = [
            code.select(code.compare("uno", x, x), real(float("nan")), y) for x, y in zip(values, clamped, strict=True)
        ]
        words: list[Value] = []
        for first in range(0, len(kept), 2):
            is_upper = first % 4 == 2
            pair, before = (kept[first], kept[min(first + 1, len(kept) - 1)]), words.pop() if is_upper else integer(0)
            words.append(code.call(I32, function, *pair, before, integer(is_upper, I1)))
        return pieces_of(words, 8, len(values))

    def _traded(self, pieces: Sequence[Piece], bits: int, partners: Sequence[int]) -> list[Piece]:
        """Each bit of an element's number changes places with that bit of the lane's number which `partners` names."""
        code, traded = self.code, list(pieces)
        for place, partner in enumerate(partners):
            if partner:
                halves = [[i for i in range(len(traded)) if i >> place & 1 == half] for half in (0, 1)]
                pairs = zip(*(pack(code, [traded[i] for i in half], bits) for half in halves), strict=True)
                function, off = f"llvm.amdgcn.permlane{partner}.swap", integer(0, I1)
                swapped = [code.call("{i32, i32}", function, *pair, off, off) for pair in pairs]
                for which, half in enumerate(halves):
                    words = [code.pure(I32, f"extractvalue {both}, {which}") for both in swapped]
                    for i, piece in zip(half, pieces_of(words, bits, len(half)), strict=True):
                        traded[i] = piece
        return traded
