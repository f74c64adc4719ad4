"""The operations of a Command. Each checks its own settings here; `rules.py` checks how they combine."""

import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from .elementwise import XOp
from .errors import RollerError, unknown
from .layout import Layout
from .node import Node, Operand, TypeName
from .quantization import check_format
from .tags import Tag
from .types import E8M0, DataType, data_type

MAX_NAME_LENGTH = 256
MAX_SIZE = 2**31 - 1  # along one axis
MAX_BLOCK = 2**16


def whole_numbers(what: str, values: Any, counts: tuple[int, ...], largest: int) -> tuple[int, ...]:
    """`values` as a tuple of ints from 1 to `largest`, whose length is among `counts`."""
    listed = tuple(values) if isinstance(values, tuple | list) else ()
    if len(listed) not in counts or not all(isinstance(v, numbers.Integral) and 0 < int(v) <= largest for v in listed):
        many = " or ".join(map(str, counts))
        raise RollerError(f"{what} must be {many} whole numbers from 1 to {largest}, not {values!r:.100}")
    return tuple(map(int, listed))


def _choice(what: str, value: object, valid: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The valid name that `value` spells, ignoring case and underscores."""
    spellings = {name.lower().replace("_", ""): name for name in valid}
    found = {**spellings, **(aliases or {})}.get(str(value).lower().replace("_", ""))
    if found is None:
        raise unknown(what, value, valid)
    return found


def _flag(what: str, value: object) -> bool:
    if value not in (True, False):
        raise RollerError(f"{what} must be True or False, not {value!r:.100}")
    return bool(value)


def _parameter(key: str, value: Any) -> Any:
    """A kernel parameter in a form that JSON keeps. Lowering checks what it means."""
    items = value if isinstance(value, tuple | list) else [value]
    plain = [int(item) if isinstance(item, numbers.Integral) and not isinstance(item, bool) else item for item in items]
    if not all(item is None or isinstance(item, str | int | float) for item in plain):
        raise RollerError(f"T_Mul: {key} must be a number, text, or a tuple of them, not {value!r:.100}")
    return tuple(plain) if items is value else plain[0]


class Operation(Node):
    """One node of a Command."""


@dataclass(frozen=True)
class Argument(Operation):
    """Something that a launch passes by name."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not 0 < len(self.name) <= MAX_NAME_LENGTH:
            raise RollerError(
                f"a {self.kind}'s name must be text of 1 to {MAX_NAME_LENGTH} characters, not {self.name!r:.100}"
            )
        super().__post_init__()


@dataclass(frozen=True)
class TypedArgument(Argument):
    type: TypeName = "fp32"
    type_fields = ("type",)

    @property
    def dtype(self) -> DataType:
        return data_type(self.type)


@dataclass(frozen=True)
class Tensor(TypedArgument):
    """A matrix in memory, row-major ("T") or column-major ("N"), or with `batch` a stack of them.

    Its sizes come at launch, but `sizes` may fix either: `(1, None)` declares a row vector.
    """

    order: str = "T"
    batch: bool = False
    sizes: tuple[int | None, int | None] = (None, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        what = f"Tensor {self.name!r}"
        if self.order not in ("T", "N", "t", "n"):
            raise RollerError(f"{what}: order must be 'T' (row-major) or 'N' (column-major), not {self.order!r:.100}")
        self._set("order", self.order.upper())
        self._set("batch", _flag(f"{what}: batch", self.batch))
        listed = isinstance(self.sizes, tuple | list)
        filled = tuple(1 if size is None else size for size in self.sizes) if listed else self.sizes
        whole_numbers(f"{what}: sizes (None for a free one)", filled, (2,), MAX_SIZE)
        self._set("sizes", tuple(size and int(size) for size in self.sizes))


class Scalar(TypedArgument):
    """One number, passed by value and rounded to its type."""


@dataclass(frozen=True)
class Scratch(Argument):
    """Workspace that the caller may give in place of the runtime's own."""

    name: str = "scratch"
    policy: str = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("policy", _choice("scratch policy", self.policy, ("none", "zeroed_before_and_after")))


@dataclass(frozen=True)
class Literal(Operation):
    """A constant. `value` is already rounded to `type`."""

    value: float
    type: TypeName = "fp32"
    type_fields = ("type",)

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            written = float(self.value)
        except (TypeError, ValueError, OverflowError):
            raise RollerError(f"a Literal's value must be a number, not {self.value!r:.100}") from None
        rounded = float(self.type.round(written))
        if not self.type.is_float and rounded != written:
            raise RollerError(f"the Literal {self.value!r} does not fit {self.type}; write a float to work in fp32")
        self._set("value", rounded if self.type.is_float else int(rounded))


class Nop(Operation):
    """Does nothing."""


@dataclass(frozen=True)
class Derived(Operation):
    """An operation on one value."""

    source: Operand
    operand_fields = ("source",)


class Load(Derived):
    """Loads may be left out: a Tensor or Scalar used as an operand is loaded."""


class T_Load_Tiled(Load):
    """The values of a Tensor."""


class T_Load_Linear(Load):
    """The values of a Tensor, for element-wise work."""


class T_Load_Scalar(Load):
    """The value of a Scalar."""


@dataclass(frozen=True)
class Store(Operation):
    """Converts `value` to the type of `tensor` and writes it there; with `rows`, row i goes to row rows[i]."""

    value: Operand
    tensor: Operand
    rows: Operand = None
    operand_fields = ("value", "tensor", "rows")


class T_Store_Tiled(Store):
    """Writes a value to a Tensor."""


class T_Store_Linear(Store):
    """Writes the result of element-wise work to a Tensor."""


@dataclass(frozen=True)
class SubTileTranspose(Derived):
    """Declares how a Tensor is stored: pre-tiled (2 numbers), pre-swizzled (3 numbers) or in any Layout."""

    tile: Any
    transpose: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tile, Layout):
            self._set("tile", whole_numbers("a SubTileTranspose that is no Layout", self.tile, (2, 3), MAX_BLOCK))
        self._set("transpose", _flag("SubTileTranspose: transpose", self.transpose))
        if self.transpose and not (isinstance(self.tile, tuple) and len(self.tile) == 2):
            raise RollerError("SubTileTranspose: transpose=True goes with a tile of 2 numbers only; leave it out")


@dataclass(frozen=True)
class BlockScale(Operation):
    """`data[i, j] * scale[i // block[0], j // block[1]]`; with no block, `data * scale` for a Scalar or number."""

    data: Operand
    scale: Operand
    block: tuple[int, int] | None = None
    operand_fields = ("data", "scale")

    def __post_init__(self) -> None:
        if self.block is not None:
            self._set("block", whole_numbers("BlockScale: block", self.block, (2,), MAX_BLOCK))


@dataclass(frozen=True, init=False)
class T_Mul(Operation):
    """The matrix product. With `groups`, rows groups[g] to groups[g + 1] of `a` meet matrix g of `b`."""

    a: Operand
    b: Operand
    acc: TypeName = "fp32"
    groups: Operand = None
    settings: tuple[tuple[str, Any], ...] = ()
    operand_fields = ("a", "b", "groups")

    def __init__(
        self, a: Operand, b: Operand, acc: TypeName = "fp32", groups: Operand = None, **parameters: Any
    ) -> None:
        given = {**dict(parameters.pop("settings", ())), **parameters}  # `dataclasses.replace` passes `settings`
        settings = tuple((key, _parameter(key, given[key])) for key in sorted(given))
        for field, value in {"a": a, "b": b, "acc": data_type(acc), "groups": groups, "settings": settings}.items():
            self._set(field, value)

    @property
    def parameters(self) -> dict[str, Any]:
        """Kernel parameters that hold for this product alone."""
        return dict(self.settings)


@dataclass(frozen=True)
class T_Execute(Operation):
    """Holds one element-wise operation."""

    op: XOp

    def __post_init__(self) -> None:
        if not isinstance(self.op, XOp):
            raise RollerError(f"T_Execute holds one E_* operation, not {self.op!r:.100}: write cmd.add(E_Add(a, b))")

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def named_operands(self) -> dict[str, Operand]:
        return self.op.named_operands

    def with_operands(self, operands: Mapping[str, Operand]) -> Self:
        return type(self)(self.op.with_operands(operands))


class Span(NamedTuple):
    """A Python slice with a positive step."""

    start: int = 0
    stop: int | None = None
    step: int = 1

    @classmethod
    def read(cls, written: Any) -> "Span":
        try:
            start, stop, step = (written.start, written.stop, written.step) if isinstance(written, slice) else written
            if isinstance(stop, Tag):
                raise RollerError(f"a slice's ends are numbers, not tags such as {stop}")
            stop = None if stop is None else operator.index(stop)
            span = cls(operator.index(start or 0), stop, operator.index(1 if step is None else step))
        except (TypeError, ValueError):
            raise RollerError(f"each axis takes a slice such as 0::2 or 3:4, not {written!r:.100}") from None
        if span.step < 1 or max(abs(number or 0) for number in span) > MAX_SIZE:
            raise RollerError(f"the slice {span} must have a positive step, and numbers up to {MAX_SIZE}")
        return span

    def of(self, size: int) -> range:
        """The indices that it picks from an axis of this size."""
        return range(size)[self.start : self.stop : self.step]

    def __str__(self) -> str:
        return f"{self.start or ''}:{'' if self.stop is None else self.stop}" + f":{self.step}" * (self.step != 1)


WHOLE = Span()


@dataclass(frozen=True)
class Slice(Derived):
    """`source[rows, cols]`, in each matrix of a batch."""

    rows: Span = WHOLE
    cols: Span = WHOLE

    def __post_init__(self) -> None:
        self._set("rows", Span.read(self.rows))
        self._set("cols", Span.read(self.cols))


@dataclass(frozen=True)
class Gather(Operation):
    """Row i is row index[i] of `source`."""

    source: Operand
    index: Operand
    operand_fields = ("source", "index")


@dataclass(frozen=True)
class BlockQuantize(Derived):
    """The elements that `roller.quantize` would give; the scales are its tag's `.scales`."""

    type: TypeName
    block: tuple[int, int] = (1, 32)
    scale_type: TypeName = "e8m0"
    mode: str | None = None  # "floor" for e8m0 scales
    type_fields = ("type", "scale_type")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("block", whole_numbers("BlockQuantize: block", self.block, (2,), MAX_BLOCK))
        check_format(self.type, max(self.block), self.scale_type, self.mode)
        self._set("mode", self.mode or ("floor" if self.scale_type is E8M0 else None))
        if min(self.block) != 1:
            raise RollerError(f"BlockQuantize: a block runs along one axis, as (1, 32) or (32, 1), not {self.block}")


class ScalesOf(Derived):
    """The scales of a BlockQuantize. `Command.add` puts one right after each."""


@dataclass(frozen=True)
class RandomNumberGenerator(Operation):
    """The source of E_RandomNumber: "per_element" (rocRoller's PerThread) or "shared" (its Default)."""

    seed: Operand
    mode: str = "per_element"
    operand_fields = ("seed",)

    def __post_init__(self) -> None:
        aliases = {"perthread": "per_element", "default": "shared"}
        self._set("mode", _choice("generator mode", self.mode, ("per_element", "shared"), aliases))


OPERATIONS = (
    *(Tensor, Scalar, Literal, Scratch, Nop, T_Load_Tiled, T_Load_Linear, T_Load_Scalar, T_Store_Tiled, T_Store_Linear),
    *(SubTileTranspose, BlockScale, T_Mul, Slice, Gather, BlockQuantize, ScalesOf, RandomNumberGenerator),
)
