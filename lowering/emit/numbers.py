"""Element-wise primitives, and conversions between number formats, in instructions that every target has."""

from collections.abc import Sequence

from roller.lowering.emit.bits import Piece, any_set, code_of, float_of
from roller.lowering.emit.builder import FLOAT, I32, Builder, Value, integer, real
from roller.ops.types import BF16, BOOL, E8M0, FP16, FP32, INT32, DataType

_SIGN, _ONE = 1 << 31, 127 << 23
_LOG2_E = 1.4426950216293335  # the nearest float
_NAN = 0x7FC00000

# For floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv",),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
}
_INTRINSICS = {
    "min": ("minimum.f32", "smin.i32", "umin.i32"),
    "max": ("maximum.f32", "smax.i32", "umax.i32"),
    "floor": ("floor.f32",),
}
_PREDICATES = {
    "greater_than": ("ogt", "sgt", "ugt"),
    "greater_equal": ("oge", "sge", "uge"),
    "less_than": ("olt", "slt", "ult"),
    "less_equal": ("ole", "sle", "ule"),
    "equal": ("oeq", "eq", "eq"),
    "not_equal": ("une", "ne", "ne"),
}


class Numbers:
    """A vendor overrides what its hardware does in fewer instructions."""

    def __init__(self, code: Builder) -> None:
        self.code = code

    def compute(
        self, op: str, result: DataType, dtypes: Sequence[DataType], operands: Sequence[Sequence[Piece]]
    ) -> list[Piece]:
        """`op` on a run of elements. `operands` has each operand's run."""
        code = self.code
        if op == "convert" and result is dtypes[0]:
            return list(operands[0])
        if op == "bits":
            same_width = result.bits == dtypes[0].bits
            return [piece if same_width else Piece(code_of(code, piece, dtypes[0].bits)) for piece in operands[0]]
        decoded = [self.decode(run, dtype) for run, dtype in zip(operands, dtypes, strict=True)]
        if op == "fold":  # times the power of two with this biased exponent
            powers = [code.bitcast(code.op("shl", exponent, 23), FLOAT) for exponent in decoded[1]]
            return self.encode([code.op("fmul", x, power) for x, power in zip(decoded[0], powers, strict=True)], result)
        if op == "convert":
            return self.encode([self._across(value, dtypes[0], result) for value in decoded[0]], result)
        return self.encode([self.primitive(op, dtypes[-1], *values) for values in zip(*decoded, strict=True)], result)

    def primitive(self, op: str, dtype: DataType, *values: Value) -> Value:
        code, x = self.code, values[0]
        kind = 0 if dtype.is_float else 1 if dtype.signed else 2
        if op in _INSTRUCTIONS:
            return code.op(_INSTRUCTIONS[op][kind], *values)
        if op in _INTRINSICS:
            return code.call(x.type, f"llvm.{_INTRINSICS[op][kind]}", *values)
        if op in _PREDICATES:
            return code.resize(code.compare(_PREDICATES[op][kind], *values), I32)
        match op:
            case "conditional":
                return code.select(code.compare("ne", x, 0), *values[1:])
            case "neg":
                return code.pure(FLOAT, f"fneg {x}") if dtype.is_float else code.op("sub", integer(0), x)
            case "abs" if dtype.is_float:
                return code.call(FLOAT, "llvm.fabs.f32", x)
            case "abs":
                return code.call(I32, "llvm.smax.i32", x, code.op("sub", integer(0), x)) if dtype.signed else x
            case "not":
                return code.op("xor", x, 1 if dtype is BOOL else -1)
            case "copy_sign":
                return code.call(FLOAT, "llvm.copysign.f32", *values)
            case "exp":
                return self.exp2(code.op("fmul", x, _LOG2_E))
            case "one_over_one_plus_exp":
                return self._share(code.op("fmul", x, _LOG2_E))
            case "tanh":
                return self.tanh(x)
        raise NotImplementedError(op)

    def exp2(self, x: Value) -> Value:
        return self.code.call(FLOAT, "llvm.exp2.f32", x)

    def reciprocal(self, x: Value) -> Value:
        """Within an ulp, of a number that is at least 1."""
        return self.code.op("fdiv afn arcp", real(1), x)

    def _share(self, x: Value) -> Value:
        """1 / (1 + 2^x)."""
        return self.reciprocal(self.code.op("fadd", self.exp2_beside_one(x), 1))

    def exp2_beside_one(self, x: Value) -> Value:
        """2^x where subnormal results do not matter."""
        return self.exp2(x)

    def tanh(self, x: Value) -> Value:
        """1 - 2 / (e^2x + 1), except near 0, where that would cancel and three terms of the series are exact enough."""
        code = self.code
        share = self._share(code.op("fmul", x, 2 * _LOG2_E))
        square = code.op("fmul", x, x)
        series = self._fma(square, real(0.13333334028720856), real(-0.3333333432674408))
        near_zero = self._fma(code.op("fmul", square, x), series, x)
        return code.select(code.compare("olt", square, 0.015625), near_zero, self._fma(share, real(-2), real(1)))

    def _fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.code.call(FLOAT, "llvm.fma.f32", a, b, c)

    def _across(self, value: Value, source: DataType, result: DataType) -> Value:
        """From a float to an integer type or back."""
        code = self.code
        if result is BOOL:
            return code.resize(code.compare("une" if source.is_float else "ne", value, 0), I32)
        if result.is_float:
            return code.cast("sitofp" if source.signed else "uitofp", value, FLOAT)
        if source.is_float:
            name = "fptosi" if result.signed else "fptoui"
            value = code.call(I32, f"llvm.{name}.sat.i32.f32", code.call(FLOAT, "llvm.rint.f32", value))
        elif source is INT32 and result.bits < 32:
            value = code.call(I32, "llvm.smax.i32", value, integer(0))
        return code.call(I32, "llvm.umin.i32", value, integer(int(result.largest))) if result.bits < 32 else value

    def decode(self, pieces: Sequence[Piece], dtype: DataType) -> list[Value]:
        """Each element as a float, or as an i32 if its type is no float."""
        known: dict[Piece, Value] = {}
        return [known.get(piece) or known.setdefault(piece, self.decode_one(piece, dtype)) for piece in pieces]

    def decode_one(self, piece: Piece, dtype: DataType) -> Value:
        code = self.code
        if dtype is FP32:
            return float_of(code, piece)
        bits = code_of(code, piece, dtype.bits)
        if not dtype.is_float:
            return bits
        if dtype is FP16:
            return code.cast("fpext", code.bitcast(code.resize(bits, "i16"), "half"), FLOAT)
        if dtype is BF16:
            return code.bitcast(code.op("shl", bits, 16), FLOAT)
        ones = (1 << dtype.exponent_bits + dtype.mantissa_bits) - 1
        magnitude = code.op("and", bits, ones)
        moved = code.op("shl", magnitude, 23 - dtype.mantissa_bits)
        if dtype is E8M0:  # code 0 is 2^-127, which fp32 holds as a subnormal
            wide = code.call(I32, "llvm.umax.i32", moved, integer(1 << 22))
        else:  # subnormals land on fp32's, so one product puts the bias right for all
            wide = code.bitcast(code.op("fmul", code.bitcast(moved, FLOAT), 2.0 ** (127 - dtype.bias)), I32)
        if dtype.has_infinity:
            top = code.compare("uge", magnitude, ones >> dtype.mantissa_bits << dtype.mantissa_bits)
            wide = code.select(top, code.op("or", moved, 0xFF << 23), wide)
        elif dtype.nan_code is not None:
            is_nan = code.compare("eq", bits if dtype.nan == "negative_zero" else magnitude, dtype.nan_code)
            wide = code.select(is_nan, integer(_NAN), wide)
        if dtype.signed:
            wide = code.op("or", wide, code.op("and", code.op("shl", bits, 32 - dtype.bits), _SIGN))
        return code.bitcast(wide, FLOAT)

    def encode(self, values: Sequence[Value], dtype: DataType) -> list[Piece]:
        """Rounds floats as `DataType.encode` does. Integers are taken as they are."""
        code = self.code
        if dtype is FP32 or not dtype.is_float:
            return [Piece(value) for value in values]
        if dtype.bits < 16:
            return [Piece(self._narrowed(value, dtype)) for value in values]
        pieces = []
        for first in range(0, len(values), 2):
            pair = code.vector([values[first], values[min(first + 1, len(values) - 1)]])
            word = code.bitcast(code.cast("fptrunc", pair, f"<2 x {'half' if dtype is FP16 else 'bfloat'}>"), I32)
            pieces += [Piece(word, 0), Piece(word, 16)]
        return pieces[: len(values)]

    def _narrowed(self, value: Value, dtype: DataType) -> Value:
        code, dropped = self.code, 23 - dtype.mantissa_bits
        magnitude = code.call(FLOAT, "llvm.minnum.f32", code.call(FLOAT, "llvm.fabs.f32", value), real(dtype.largest))
        bits = code.bitcast(magnitude, I32)
        if dtype is E8M0:
            tie = code.op("add", code.op("and", code.op("lshr", bits, 23), 1), (1 << 22) - 1)
            rounded = code.op("lshr", code.op("add", bits, tie), 23)
            rounded = code.select(code.compare("ule", bits, 3 << 21), integer(0), rounded)
        else:
            # Adding a number whose ulp is the narrow type's rounds, and leaves the count of those ulps in the low bits.
            least = _ONE + (dtype.min_exponent << 23)
            exponent = code.call(I32, "llvm.umax.i32", code.op("and", bits, 0xFF << 23), integer(least))
            pivot = code.op("add", exponent, dropped << 23)
            steps = code.op("sub", code.bitcast(code.op("fadd", magnitude, code.bitcast(pivot, FLOAT)), I32), pivot)
            rounded = code.op("add", steps, code.op("lshr", code.op("sub", exponent, least), dropped))
        signed = rounded
        if dtype.signed:
            sign = code.op("and", code.op("lshr", code.bitcast(value, I32), 32 - dtype.bits), 1 << dtype.bits - 1)
            signed = code.op("or", rounded, sign)
        if dtype.nan == "negative_zero":
            signed = code.select(code.compare("eq", rounded, 0), rounded, signed)
        for_nan = rounded if dtype.nan_code is None else integer(dtype.nan_code)
        return (
            code.select(code.compare("uno", value, value), for_nan, signed)
            if dtype.signed or dtype.nan_code
            else signed
        )

    def any_not_zero(self, pieces: Sequence[Piece], dtype: DataType) -> Value:
        telling = dtype.bits - int(dtype.signed and dtype.nan != "negative_zero")
        return self.code.resize(any_set(self.code, pieces, (1 << telling) - 1), I32)
