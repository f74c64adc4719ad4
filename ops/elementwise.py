"""Element-wise operations. Kernels do float arithmetic in fp32; integers wrap at 32 bits."""

from dataclasses import dataclass
from typing import ClassVar

from .node import Node, Operand, TypeName

XOPS: dict[str, type["XOp"]] = {}


@dataclass(frozen=True)
class XOp(Node):
    """An operation on single elements, whose operands broadcast as in NumPy. A T_Execute holds one."""

    name: ClassVar[str]
    symbol: ClassVar[str] = ""  # the infix form, where there is one

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            XOPS[cls.name] = cls


@dataclass(frozen=True)
class Unary(XOp):
    a: Operand
    operand_fields = ("a",)


@dataclass(frozen=True)
class Binary(XOp):
    a: Operand
    b: Operand
    operand_fields = ("a", "b")


class Comparison(Binary):
    """Gives bool. Only E_NotEqual holds for NaN."""


class E_Neg(Unary):
    name = "neg"


class E_Abs(Unary):
    name = "abs"


class E_Not(Unary):
    """Logical on bool, bit by bit on integers; so are E_And, E_Or and E_Xor."""

    name = "not"


class E_Exp(Unary):
    name = "exp"


class E_Tanh(Unary):
    name = "tanh"


class E_Add(Binary):
    name, symbol = "add", "+"


class E_Sub(Binary):
    name, symbol = "sub", "-"


class E_Mul(Binary):
    """A product with a Scalar or Literal that is zero is zero, and the other side is not read."""

    name, symbol = "mul", "*"


class E_Div(Binary):
    """Always a float division."""

    name, symbol = "div", "/"


class E_Min(Binary):
    """NaN if either side is; so is E_Max."""

    name = "min"


class E_Max(Binary):
    name = "max"


class E_And(Binary):
    name, symbol = "and", "&"


class E_Or(Binary):
    name, symbol = "or", "|"


class E_Xor(Binary):
    name, symbol = "xor", "^"


class E_GreaterThan(Comparison):
    name, symbol = "greater_than", ">"


class E_GreaterEqual(Comparison):
    name, symbol = "greater_equal", ">="


class E_LessThan(Comparison):
    name, symbol = "less_than", "<"


class E_LessEqual(Comparison):
    name, symbol = "less_equal", "<="


class E_Equal(Comparison):
    name, symbol = "equal", "=="


class E_NotEqual(Comparison):
    name, symbol = "not_equal", "!="


@dataclass(frozen=True)
class E_Conditional(XOp):
    """`a` where `condition` holds, else `b`."""

    condition: Operand
    a: Operand
    b: Operand
    name = "conditional"
    operand_fields = ("condition", "a", "b")


@dataclass(frozen=True)
class E_Cvt(Unary):
    """Rounds as `DataType.encode` does. Between int32 and uint32 the bits are kept."""

    type: TypeName
    name = "cvt"
    type_fields = ("type",)


@dataclass(frozen=True)
class E_StochasticRoundingCvt(XOp):
    """Adds the top bits of `seed` below the last kept bit of `a`'s magnitude, then truncates and saturates."""

    a: Operand
    seed: Operand
    type: TypeName
    name = "stochastic_rounding_cvt"
    operand_fields = ("a", "seed")
    type_fields = ("type",)


@dataclass(frozen=True)
class E_RandomNumber(XOp):
    """A uint32 for each element of the value that it meets. `Command.add` numbers a generator's draws from 0."""

    generator: Operand
    draw: int | None = None
    name = "random_number"
    operand_fields = ("generator",)
