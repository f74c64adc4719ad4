"""A job: what one kernel computes, as values over the axes b, m, n and k, with no word of tiles or threads."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import gcd
from typing import Any

from roller.lowering.parameters import Parameters
from roller.ops.expr import Expr, Index, evaluate, known_factor, lookup, round_up, var, variables
from roller.ops.layout import Layout
from roller.ops.transforms import Edge, Join, Pad, walk
from roller.ops.types import DataType

AXES: dict[str, Expr] = {axis: var(axis, 2**31) for axis in "bmnk"}
B, M, N, K = AXES.values()
FACTOR_BLOCK = 128  # the length along k over which a Product's factor does not change


@dataclass(frozen=True)
class Memory:
    """A tensor in global memory. `name` is the runtime's; `label` is safe to write in code."""

    name: str
    label: str
    dtype: DataType
    layout: Layout
    rows: Index
    cols: Index
    pitch: Index | None = None  # of a plain matrix whose rows need not be adjacent
    batch_stride: Index = 0
    alignment: int = 16

    def __repr__(self) -> str:
        """Digests and cache keys are made of it, so it has the layout's steps: two layouts may share a name."""
        return f"Memory{(*(getattr(self, f.name) for f in fields(self)), self.layout.chain)}"

    @classmethod
    def temporary(cls, label: str, dtype: DataType, layout: Layout, rows: Index, cols: Index) -> "Memory":
        """One that the runtime owns. Its rows start on whole lines, and its name cannot be a user's."""
        layout = layout.resolve(dtype)
        if not layout.is_plain:
            return cls(f"\0{label}", label, dtype, layout, rows, cols, None, round_up(layout.size(rows, cols), 128))
        lines, length = (cols, rows) if layout.transposed else (rows, cols)
        pitch = round_up(length, 1024 // (2 if dtype.bits == 6 else dtype.bits))
        return cls(f"\0{label}", label, dtype, layout, rows, cols, pitch, lines * pitch)

    def edges(self) -> list[Edge]:
        """From "batch", "row" and "col" to "address", in values."""
        if self.pitch is not None:
            strides = (1, self.pitch) if self.layout.transposed else (self.pitch, 1)
            return [Edge(Join((self.batch_stride, *strides)), ("batch", "row", "col"), ("address",))]
        batches = Edge(Join((self.batch_stride, 1)), ("batch", "offset"), ("address",))
        return [*self.layout.edges(self.rows, self.cols), batches]

    def address(self, batch: Index, row: Index, col: Index) -> Any:
        return walk(self.edges(), {"batch": batch, "row": row, "col": col})["address"]

    def packs_along(self, dimension: str) -> bool:
        """Whether neighbours along "row" or "col" share bytes."""
        step = self.address(0, *((1, 0) if dimension == "row" else (0, 1)))
        return self.dtype.group > 1 and isinstance(step, int) and step < self.dtype.group

    @property
    def line_alignment(self) -> int:
        """The bytes that every line is known to start and end on a multiple of."""
        if self.pitch is None or self.dtype.group > 1:
            return self.alignment
        length = self.rows if self.layout.transposed else self.cols
        values = gcd(*map(known_factor, (self.pitch, self.batch_stride, length)))
        return gcd(self.alignment, values * self.dtype.bits // 8)

    @property
    def is_temporary(self) -> bool:
        return self.name.startswith("\0")

    @property
    def table(self) -> Expr:
        """The variable that stands for this tensor in a `lookup`. Entries beyond any size read as the largest."""
        return var(f"{self.label}[]", 2**31)

    def entry(self, col: Index) -> Index:
        """The integer in this column of a tensor of one row."""
        return lookup(self.table, self.address(0, 0, col))

    def padded(self, dimension: str) -> Index:
        """How far "row" or "col" may run and stay within the tensor's memory."""
        size = self.rows if dimension == "row" else self.cols
        pads = (edge.transform for edge in self.edges() if edge.inputs == (dimension,))
        whole = round_up(size, self.dtype.group) if (dimension == "row") == self.layout.transposed else size
        return next((pad.padded for pad in pads if isinstance(pad, Pad)), whole if self.pitch is not None else size)


@dataclass(frozen=True)
class Workspace:
    """A temporary tensor, with how many matrices it holds."""

    memory: Memory
    batches: Index = 1
    zeroed: bool = False  # it starts out zero, and the kernels leave it so


@dataclass(frozen=True)
class Place:
    """An element of a tensor, by expressions of the axes."""

    memory: Memory
    batch: Index
    row: Index
    col: Index
    ends: tuple[tuple[str, Index], ...] = ()  # of the axes along which it is shorter or longer than its job

    def given(self, values: Mapping[str, Index]) -> "Place":
        batch, row, col = (evaluate(x, values) for x in (self.batch, self.row, self.col))
        return replace(self, batch=batch, row=row, col=col)

    @property
    def address(self) -> Index:
        found: Index = self.memory.address(self.batch, self.row, self.col)
        return found

    @property
    def axes(self) -> tuple[str, ...]:
        used = variables(self.batch) | variables(self.row) | variables(self.col)
        return tuple(axis for axis in AXES if axis in used)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of a job. Nodes compare by a digest, so that a deep graph with shared parts costs no more than a list."""

    dtype: DataType
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        parts = [type(self).__name__, *(getattr(self, f.name) for f in fields(self) if f.init)]
        object.__setattr__(self, "digest", hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"{type(self).__name__}:{self.digest}"

    @property
    def inputs(self) -> tuple["Value", ...]:
        members = (getattr(self, f.name) for f in fields(self))
        return tuple(x for m in members for x in (m if isinstance(m, tuple) else (m,)) if isinstance(x, Value))

    def with_inputs(self, new: Callable[["Value"], "Value"]) -> "Value":
        def swap(member: Any) -> Any:
            if isinstance(member, tuple):
                return tuple(map(swap, member))
            return new(member) if isinstance(member, Value) else member

        changes = {f.name: swap(getattr(self, f.name)) for f in fields(self) if f.init}
        return replace(self, **changes) if self.inputs else self


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Value):
    number: float


@dataclass(frozen=True, eq=False, repr=False)
class Argument(Value):
    """A Scalar of the launch."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Position(Value):
    """An expression of the axes as a number, or 0 beyond their ends."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Read(Value):
    """Zero bits beyond the ends of the axes, and where `when` is false."""

    place: Place
    when: Value | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Value):
    """An element-wise primitive. Floats are widened to fp32 for it, and its result is rounded to `dtype`."""

    op: str
    operands: tuple[Value, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Value):
    """The "max" of numbers that are not negative, or whether "any" is not zero, over blocks or a whole axis."""

    op: str
    source: Value
    axis: str
    block: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Product(Value):
    """The sum over k of a * scale_a * b * scale_b. By the time of the passes, the matrix unit takes all four."""

    a: Value
    b: Value
    scale_a: Value | None = None
    scale_b: Value | None = None
    least_sums: DataType | None = None  # a narrower type than its own that partial sums may be kept in
    factor: Value | None = None  # a further scale, in fp32, that is applied to the sums of each step along k


@dataclass(frozen=True)
class Write:
    place: Place
    value: Value
    when: Value | None = None


@dataclass(frozen=True)
class Job:
    name: str
    sizes: tuple[tuple[str, Index], ...]  # of each axis in use
    writes: tuple[Write, ...]
    parameters: Parameters = field(default_factory=Parameters)
    groups: tuple[Memory, Index] | None = None  # the row offsets, and how many groups there are
    guard: Index = 1  # the job runs where this is not 0
    tables: tuple[Memory, ...] = ()  # the integer tensors that its index expressions look up
    workspaces: tuple[Workspace, ...] = ()  # that it is the first to write

    def size(self, axis: str) -> Index:
        return dict(self.sizes).get(axis, 1)

    @property
    def places(self) -> list[Place]:
        return [*(write.place for write in self.writes), *(x.place for x in self.values if isinstance(x, Read))]

    @property
    def sources(self) -> list[Memory]:
        return [*(x.place.memory for x in self.values if isinstance(x, Read)), *self.tables]

    @cached_property
    def values(self) -> list[Value]:
        return list(inputs_first(x for write in self.writes for x in (write.value, write.when) if x))

    @cached_property
    def products(self) -> list[Product]:
        return [value for value in self.values if isinstance(value, Product)]

    def rewritten(self, rule: Callable[[Value], Value]) -> "Job":
        """Applies `rule` to each value, after its inputs."""
        new: dict[Value, Value] = {}
        for value in self.values:
            new[value] = rule(value.with_inputs(new.__getitem__))
        writes = tuple(Write(w.place, new[w.value], w.when and new[w.when]) for w in self.writes)
        return replace(self, writes=writes)


def inputs_first(roots: Iterable[Value]) -> Iterator[Value]:
    """Every value that the roots need, once, each after its inputs."""
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, ready = stack.pop()
        if ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack += [(value, True), *((x, False) for x in reversed(value.inputs))]


def reads_of(*roots: Value | None) -> list[Read]:
    return [value for value in inputs_first(root for root in roots if root) if isinstance(value, Read)]


def read(place: Place, when: Value | None = None) -> Read:
    return Read(place.memory.dtype, place, when)


def converted(value: Value, dtype: DataType) -> Value:
    return value if value.dtype is dtype else Apply(dtype, "convert", (value,))
