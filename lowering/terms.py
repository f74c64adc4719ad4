"""Builds a job's element-wise values with Python's operators."""

import struct
from typing import Any

from roller.lowering.job import Apply, Constant, Value, converted
from roller.ops.types import BOOL, FP32, INT32, UINT32, DataType


class Term:
    """A Value with operators. A number beside it becomes a constant of the type that it computes in."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def working_type(self) -> DataType:
        dtype = self.value.dtype
        return FP32 if dtype.is_float else dtype if dtype in (UINT32, BOOL) else INT32

    def apply(self, op: str, *others: "Term | float", result: DataType | None = None) -> "Term":
        operands = (x.value if isinstance(x, Term) else Constant(self.working_type, x) for x in others)
        return Term(Apply(result or self.working_type, op, (self.value, *operands)))

    def to(self, dtype: DataType) -> "Term":
        return Term(converted(self.value, dtype))

    def bits(self, dtype: DataType = INT32) -> "Term":
        """The same bits as another type."""
        return Term(Apply(dtype, "bits", (self.value,)))

    def choose(self, if_true: "Term", otherwise: "Term | float") -> "Term":
        other = otherwise.value if isinstance(otherwise, Term) else Constant(if_true.working_type, otherwise)
        return Term(Apply(if_true.working_type, "conditional", (self.value, if_true.value, other)))

    def at_least(self, other: "Term | float") -> "Term":
        return self.apply("max", other)

    def at_most(self, other: "Term | float") -> "Term":
        return self.apply("min", other)

    def differs(self, other: "Term | float") -> "Term":
        return self.apply("not_equal", other, result=BOOL)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.apply("greater_than", other, result=BOOL)

    def __lt__(self, other: "Term | float") -> "Term":
        return self.apply("less_than", other, result=BOOL)

    def __add__(self, other: Any) -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Term":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Term":
        return Term(Constant(self.working_type, other)) - self

    def __mul__(self, other: Any) -> "Term":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Term":
        return self.apply("div", other)

    def __and__(self, other: Any) -> "Term":
        return self.apply("and", other)

    def __or__(self, other: Any) -> "Term":
        return self.apply("or", other)

    def __xor__(self, other: Any) -> "Term":
        return self.apply("xor", other)

    def __lshift__(self, other: Any) -> "Term":
        return self.apply("shift_left", other)

    def __rshift__(self, other: Any) -> "Term":
        return self.apply("shift_right", other)

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def __invert__(self) -> "Term":
        return self.apply("not")


def power_of_two(biased_exponent: Term) -> Term:
    return (biased_exponent << 23).bits(FP32)


def float_bits(number: float) -> int:
    return int(struct.unpack("<I", struct.pack("<f", number))[0])
