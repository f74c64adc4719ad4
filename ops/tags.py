"""Tags: the handles by which operations name their operands."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

from .errors import RollerError

if TYPE_CHECKING:
    from .command import Command
    from .types import DataType


class Ref(int):
    """A tag as a Command holds and lists it: an int that is told apart from a number by its class."""

    __slots__ = ()


def is_number(operand: object) -> bool:
    return isinstance(operand, numbers.Real) and not isinstance(operand, Ref)


class Tag:
    """The result of one operation. Arithmetic, comparisons and slicing add operations to its Command."""

    __slots__ = ("command", "index")
    __array_ufunc__ = None  # makes `np.float32(2) * tag` come here

    def __init__(self, command: Command, index: int) -> None:
        self.command = command
        self.index = int(index)

    def __index__(self) -> int:
        return self.index

    def __hash__(self) -> int:
        return hash(self.index)

    def __eq__(self, other: object) -> Any:
        return _Comparison("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return _Comparison("not_equal", self, other)

    def __repr__(self) -> str:
        return f"%{self.index}"

    def __bool__(self) -> bool:
        raise RollerError(f"{self} has no value until the kernel runs: use where(c, a, b), E_Min, E_Max, & and |")

    __float__ = __bool__  # or math.exp(tag) would take its index for a number

    def __iter__(self) -> Any:
        raise TypeError(f"{self} is one tag and cannot be unpacked; a BlockQuantize's scales are its `.scales`")

    def __array_function__(self, function: Any, *_: Any) -> Any:
        raise RollerError(
            f"NumPy's {function.__name__} takes arrays, not tags: use @, where and the rest of roller.ops"
        )

    @property
    def dtype(self) -> DataType:
        return self.command.dtype(self)

    @property
    def scales(self) -> Tag:
        """The scales that a BlockQuantize yields beside its elements."""
        return self.command.scales_of(self)

    def __getitem__(self, key: Any) -> Tag:
        return self.command.slice(self, key)

    def __matmul__(self, other: Tag) -> Tag:
        return self.command.multiply(self, other)

    def __neg__(self) -> Tag:
        return self.command.execute("neg", self)

    def __abs__(self) -> Tag:
        return self.command.execute("abs", self)

    def __invert__(self) -> Tag:
        return self.command.execute("not", self)

    def __add__(self, other: Tag | float) -> Tag:
        return self.command.execute("add", self, other)

    def __radd__(self, other: float) -> Tag:
        return self.command.execute("add", other, self)

    def __sub__(self, other: Tag | float) -> Tag:
        return self.command.execute("sub", self, other)

    def __rsub__(self, other: float) -> Tag:
        return self.command.execute("sub", other, self)

    def __mul__(self, other: Tag | float) -> Tag:
        return self.command.execute("mul", self, other)

    def __rmul__(self, other: float) -> Tag:
        return self.command.execute("mul", other, self)

    def __truediv__(self, other: Tag | float) -> Tag:
        return self.command.execute("div", self, other)

    def __rtruediv__(self, other: float) -> Tag:
        return self.command.execute("div", other, self)

    def __pow__(self, exponent: int) -> Tag:
        if not isinstance(exponent, int) or not 1 <= exponent <= 8:
            raise RollerError(f"{self} ** {exponent!r}: the power must be a whole number from 1 to 8")
        return self if exponent == 1 else self ** (exponent - 1) * self

    def __and__(self, other: Tag | int) -> Tag:
        return self.command.execute("and", self, other)

    def __or__(self, other: Tag | int) -> Tag:
        return self.command.execute("or", self, other)

    def __xor__(self, other: Tag | int) -> Tag:
        return self.command.execute("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __gt__(self, other: Tag | float) -> Tag:
        return self.command.execute("greater_than", self, other)

    def __ge__(self, other: Tag | float) -> Tag:
        return self.command.execute("greater_equal", self, other)

    def __lt__(self, other: Tag | float) -> Tag:
        return self.command.execute("less_than", self, other)

    def __le__(self, other: Tag | float) -> Tag:
        return self.command.execute("less_equal", self, other)

    def eq(self, other: Tag | float) -> Tag:
        return self.command.execute("equal", self, other)

    def ne(self, other: Tag | float) -> Tag:
        return self.command.execute("not_equal", self, other)


class _Comparison(Tag):
    """`a == b` or `a != b`. As an operand it compares their values; Python's `if`, `in` and dicts compare two tags."""

    def __init__(self, name: str, first: Tag, second: Any) -> None:
        self.command, self._name, self._first, self._second = first.command, name, first, second
        self._index = 0
        self._added: object = None

    @property
    def index(self) -> int:  # type: ignore[override]
        """Adds the operation when it is first needed, and again if a refused one has taken it back."""
        operations = self.command.operations
        if self._index >= len(operations) or operations[self._index] is not self._added:
            self._index = self.command.execute(self._name, self._first, self._second).index
            self._added = operations[self._index]
        return self._index

    def __bool__(self) -> bool:
        first, second = self._first, self._second
        if is_number(second):
            raise RollerError(
                f"{self} has no value until the kernel runs: use where(c, a, b), & and |, or .index for a tag's number"
            )
        if isinstance(second, Tag):
            is_same = second.command is first.command and second.index == first.index
        else:
            is_same = isinstance(second, Ref) and second == first.index
        return is_same == (self._name == "equal")

    def __repr__(self) -> str:
        return f"({self._first!r} {'==' if self._name == 'equal' else '!='} {self._second!r})"
