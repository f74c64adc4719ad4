"""A layout: where each element of a matrix is stored. Host shuffles, kernels and pictures all come from its edges."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, get_args

import numpy as np

from roller.ops.errors import RollerError
from roller.ops.expr import Index, round_up, terms_of, var
from roller.ops.layout_steps import IDENTITY, OFFSET, REST, Axis, Spread, Step, Tile, Transpose, Unit, as_matrix, merge
from roller.ops.transforms import Edge, walk
from roller.ops.types import DataType, storage_type

FORMAT_VERSION = 1
_MAX_MULTIPLE = 1 << 31
_MAX_STEPS = 64
_COMPARED_AT_ONCE = 1 << 18


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Pads, splits rows into (rest, *rows) and columns into (rest, *cols), and stores those axes in `order`.

    A -1 puts the rest elsewhere. Padding holds the code `fill`. `pad` gives further multiples to pad rows and columns
    to; sizes that are no multiple of `needs` are refused. `unit` is what column extents count: "values", "bytes", or
    "storage" (bytes for fp4 and fp6, else values). A layout acts on the last two logical axes of what it is given.
    """

    steps: tuple[Step, ...]
    flipped: bool  # by `.T`: the logical matrix is the transpose of the one that the steps act on
    name: str
    made_for: DataType | None  # the element type that a named layout was asked for
    dtype: DataType | None  # set by `resolve`

    def __init__(
        self,
        rows: Sequence[int] = (),
        cols: Sequence[int] = (),
        order: Sequence[int] | None = None,
        fill: int = 0,
        *,
        pad: Sequence[int] = (1, 1),
        needs: Sequence[int] = (1, 1),
        unit: Unit = "values",
    ) -> None:
        tile = _checked_tile(rows, cols, order, fill, pad, needs, unit)
        steps = () if replace(tile, fill=0, unit="values") == IDENTITY else (tile,)
        vars(self).update(steps=steps, flipped=False, name="", made_for=None, dtype=None)

    def _with(self, **changes: Any) -> "Layout":
        layout = object.__new__(Layout)
        vars(layout).update({field.name: getattr(self, field.name) for field in fields(self)}, **changes)
        return layout

    @staticmethod
    def of(*steps: Step) -> "Layout":
        kept: list[Step] = []
        for step in steps:
            if isinstance(step, Transpose) and kept[-1:] == [step]:
                kept.pop()
            else:
                kept.append(step)
        if len(kept) > _MAX_STEPS:
            raise RollerError(f"a layout may have {_MAX_STEPS} steps, not {len(kept)}")
        return Layout()._with(steps=tuple(kept))

    def named(self, name: str, made_for: DataType | None = None) -> "Layout":
        """The same layout, called `name` in messages and files."""
        return self._with(name=name, made_for=made_for)

    @functools.cached_property
    def T(self) -> "Layout":
        """The layout of the transposed matrix in the same bytes."""
        return self._with(flipped=not self.flipped)

    def then(self, other: "Layout") -> "Layout":
        """This layout, and then `other` on its output, read as a row-major matrix of the padded shape."""
        if not isinstance(other, Layout):
            raise RollerError(f"Layout.then takes a Layout, not {other!r}")
        if not self.steps:
            return other.T if self.flipped else other
        if not other.chain:
            return self
        return Layout.of(*self.steps, *other.chain)._with(
            flipped=self.flipped,
            name=f"{self._with(flipped=False)}.then({other})",
            made_for=self.made_for or other.made_for,
        )

    def xor(self, axis: int, key: int, period: int = 1) -> "Layout":
        """Swizzles: `axis` is XORed with (`key` // `period`) modulo its extent. Axes are numbered as in `order`."""
        tile = self.steps[-1] if self.steps else IDENTITY
        axis, key, period = integers("xor's arguments", (axis, key, period))
        if not isinstance(tile, Tile) or axis == key or not all(0 <= a < len(tile.order) for a in (axis, key)):
            raise RollerError(f"xor({axis}, {key}) must name two different axes of the last step of {self}")
        extent = tile.extents[axis]
        if extent < 1 or extent & (extent - 1) or period < 1:
            raise RollerError(
                f"xor needs an axis whose extent is a power of two, and a positive period, or it would leave the tile: "
                f"axis {axis} of {self} has extent {extent}, and the period is {period}"
            )
        steps = (*self.steps[:-1], replace(tile, xors=(*tile.xors, (axis, key, period))))
        return self._with(steps=steps, name=self.name and f"{self.name}.xor({axis}, {key}, {period})")

    def padded(self) -> "Layout":
        """The same layout, padding the sizes that this one refuses."""
        steps = tuple(
            replace(step, needs=(1, 1), pad=tuple(np.lcm(step.pad, step.needs).tolist()))
            if isinstance(step, Tile)
            else step
            for step in self.steps
        )
        return self if steps == self.steps else self._with(steps=steps, name=self.name and f"{self.name}.padded()")

    def in_order(self, order: str) -> "Layout":
        """The logical layout of a tensor of `order` that is stored so. One made by `.T` is of order "N" already."""
        return self.T if order == "N" and not self.flipped else self

    def resolve(self, dtype: object) -> "Layout":
        """This layout for one type: every extent counts values, and rows of fp4 and fp6 fill whole bytes."""
        return self if dtype is self.dtype else _resolve(self, storage_type(dtype))

    def over_bytes_of(self, dtype: DataType) -> "Layout":
        """Given a layout of uint8 data, the one that puts the values packed in those bytes in the same places."""
        leading = next((i for i, step in enumerate(self.steps) if not isinstance(step, Transpose)), len(self.steps))
        if not all(isinstance(step, Tile) for step in self.steps[leading:]):
            raise RollerError(f"bytes in layout {self} cannot be read as {dtype}: it does not keep rows of bytes whole")
        steps = tuple(replace(step, unit="bytes") if isinstance(step, Tile) else step for step in self.steps)
        counted_values = any(isinstance(step, Tile) and step.unit == "values" for step in self.steps)
        return self._with(steps=steps, dtype=None, name="" if counted_values else self.name)

    @functools.cached_property
    def chain(self) -> tuple[Step, ...]:
        """Every step, the transposition included."""
        return Layout.of(Transpose(), *self.steps).steps if self.flipped else self.steps

    @functools.cached_property
    def stored_chain(self) -> tuple[Step, ...]:
        """The steps that place or pad anything, with the padding that packed types need."""
        if self.dtype is None and any(isinstance(step, Tile) and step.unit != "values" for step in self.steps):
            raise RollerError(f"layout {self} counts bytes, so it needs an element type: call .resolve(dtype) first")
        pairs = itertools.zip_longest(self.chain, self.chain[1:])
        chain = tuple(step for step, after in pairs if not (isinstance(step, Tile) and step.is_absorbed_by(after)))
        if self.dtype is None or self.dtype.group == 1:
            return chain
        *earlier, last = chain if chain and isinstance(chain[-1], Tile) else (*chain, IDENTITY)
        assert isinstance(last, Tile)
        return (*earlier, last.with_whole_groups(self.dtype.group))

    @functools.cached_property
    def is_plain(self) -> bool:
        """Row-major or column-major, with no tiles."""
        return self.chain in ((), (Transpose(),))

    @functools.cached_property
    def transposed(self) -> bool:
        """Whether the rows as stored are logical columns. For a plain layout: column-major."""
        return self.chain[:1] == (Transpose(),)

    @property
    def tensor_order(self) -> str:
        """The `order` of a Tensor that is declared in this layout."""
        return "N" if (self.transposed if self.is_plain else self.flipped) else "T"

    @property
    def fill(self) -> int:
        """The code in the padding that the last step adds."""
        return next((step.fill for step in reversed(self.steps) if not isinstance(step, Transpose)), 0)

    def edges(self, rows: Index, cols: Index) -> list[Edge]:
        """The transforms from the dimensions "row" and "col" of a `rows` x `cols` matrix to "offset", in values."""
        edges: list[Edge] = []
        axes, shape = [Axis("row", rows), Axis("col", cols)], (rows, cols)
        for number, step in enumerate(self.stored_chain):
            prefix = f"step{number}_"
            regrouping, row, col = as_matrix(axes, shape, prefix)
            lowered, axes = step.lower(row, col, prefix)
            edges += regrouping + lowered
            shape = step.shape(*shape)
        return [*edges, merge(axes, OFFSET)]

    def offset(self, row: Any, col: Any, rows: Index, cols: Index) -> Any:
        """Where element (`row`, `col`) is stored. Coordinates may be ints, arrays or expressions."""
        return walk(self.edges(rows, cols), {"row": row, "col": col})[OFFSET]

    def stored_shape(self, rows: Any, cols: Any) -> tuple[Any, Any]:
        """The padded matrix as stored, slow axis first."""
        for step in self.stored_chain:
            rows, cols = step.shape(rows, cols)
        return rows, cols

    def size(self, rows: Any, cols: Any) -> Any:
        """The values that one matrix takes, padding included. They fill whole bytes."""
        return round_up(operator.mul(*self.stored_shape(rows, cols)), self.dtype.group if self.dtype else 1)

    def check(self, shape: Sequence[int], what: str = "the data") -> None:
        """Refuses a shape that this layout neither holds nor pads."""
        rows: Any
        cols: Any
        rows, cols = shape[-2:]
        for step in self.chain:
            if isinstance(step, Tile) and (rows % step.needs[0] or cols % step.needs[1]):
                raise RollerError(
                    f"layout {self} needs a multiple of {step.needs[0]} rows and {step.needs[1]} columns as stored, "
                    f"but {what} has {rows} x {cols}: pad it, or use layout.padded(), which does"
                )
            rows, cols = step.shape(rows, cols)

    def matches(self, other: "Layout", shape: Sequence[int], dtype: object) -> bool:
        """Whether every element of a matrix of `shape` has the same offset in both. Their padding may differ."""
        return self is other or _matches(self.resolve(dtype), other.resolve(dtype), shape[-2], shape[-1])

    def to_dict(self) -> dict[str, Any]:
        """The layout in plain values, for JSON."""
        return {
            "version": FORMAT_VERSION,
            "steps": [{"kind": type(step).__name__.lower(), **asdict(step)} for step in self.steps],
            "flipped": self.flipped,
            "name": self.name,
            **{key: dtype.name for key in ("made_for", "dtype") if (dtype := getattr(self, key))},
        }

    @staticmethod
    def from_dict(record: Mapping[str, Any]) -> "Layout":
        try:
            if record["version"] != FORMAT_VERSION:
                raise RollerError(f"layout format {record['version']!r} is not {FORMAT_VERSION}: upgrade Roller")
            layout = Layout.of(*(_read_step(**step) for step in record["steps"]))._with(
                flipped=bool(record["flipped"]),
                name=str(record["name"]),
                made_for=storage_type(record["made_for"]) if "made_for" in record else None,
            )
            return layout.resolve(record["dtype"]) if "dtype" in record else layout
        except (KeyError, TypeError, ValueError) as error:
            raise RollerError(f"not a description of a layout: {error!r}") from error

    def __repr__(self) -> str:
        if self.is_plain and not self.name:
            return "plain (column-major)" if self.transposed else "plain (row-major)"
        text = self.name or str(self.steps[0]) + "".join(f".then({step})" for step in self.steps[1:])
        return text + ".T" * self.flipped

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.flipped, self.dtype))

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._with())  # without the caches: hashes differ between processes


def integers(what: str, values: Iterable[Any], count: int | None = None) -> tuple[int, ...]:
    """`values` as a tuple of ints, or an error that names them as `what`."""
    try:
        result = tuple(operator.index(value) for value in values)
    except TypeError:
        raise RollerError(f"{what} must be a sequence of integers, not {values!r}") from None
    if count is not None and (len(result) != count or min(result) < 1):
        raise RollerError(f"{what} must be {count} positive integer{'s' * (count > 1)}, not {values!r}")
    return result


def _extents(what: str, values: Iterable[int]) -> tuple[int, ...]:
    extents = integers(f"Layout's {what}", values)
    if extents.count(REST) > 1 or any(extent < 1 and extent != REST for extent in extents):
        raise RollerError(f"Layout's {what} must be positive, with at most one -1 for the rest, not {extents}")
    return extents if REST in extents else (REST, *extents)


def _checked_tile(rows: Any, cols: Any, order: Any, fill: Any, pad: Any, needs: Any, unit: Any) -> Tile:
    rows, cols = _extents("rows", rows), _extents("cols", cols)
    axes = tuple(range(len(rows + cols)))
    order = axes if order is None else integers("Layout's order", order)
    if tuple(sorted(order)) != axes:
        raise RollerError(
            f"Layout's order must name each of the axes 0 to {axes[-1]} once (rows split as {rows} and columns as "
            f"{cols}, where -1 is the rest), not {order}"
        )
    if not isinstance(fill, int | np.integer) or not 0 <= fill < 1 << 32:
        raise RollerError(f"Layout's fill is a code, an integer such as 0, 127 or 0xFF, not {fill!r}")
    if unit not in get_args(Unit):
        raise RollerError(f"Layout's unit must be one of {get_args(Unit)}, not {unit!r}")
    pad, needs = integers("Layout's pad", pad, 2), integers("Layout's needs", needs, 2)
    tile = Tile(rows, cols, order, int(fill), pad, needs, unit)
    if max(*tile.multiples, *needs) > _MAX_MULTIPLE:
        raise RollerError(f"a layout's tile may span at most {_MAX_MULTIPLE} rows or columns, not {tile.multiples}")
    return tile


def _read_step(kind: str, xors: Iterable[Sequence[int]] = (), **members: Any) -> Step:
    if kind == "transpose":
        return Transpose()
    if kind == "spread":
        return Spread(integers("a spread's factor", [members["factor"]], 1)[0], operator.index(members["fill"]))
    if kind != "tile":
        raise ValueError(f"unknown step {kind!r}")
    layout = Layout.of(_checked_tile(**members))
    for xor in xors:
        layout = layout.xor(*xor)
    return layout.steps[0]


@functools.lru_cache(4096)
def _resolve(layout: Layout, dtype: DataType) -> Layout:
    wanted = layout.made_for
    if wanted and dtype.bits != (wanted.bits if dtype.is_float else wanted.code_dtype.itemsize * 8):
        raise RollerError(
            f"layout {layout} is for {wanted} data or its raw {wanted.code_dtype} bits, not {dtype}: "
            "ask for the layout of that type"
        )
    steps = tuple(step.in_values(dtype, str(layout)) if isinstance(step, Tile) else step for step in layout.steps)
    return layout._with(steps=steps, dtype=dtype)


@functools.lru_cache(4096)
def _matches(a: Layout, b: Layout, rows: int, cols: int) -> bool:
    if a.stored_chain == b.stored_chain or rows * cols == 0:
        return True

    def agree(row: Any, col: Any) -> bool:
        return bool(np.all(a.offset(row, col, rows, cols) == b.offset(row, col, rows, cols)))

    difference = operator.sub(*(layout.offset(var("row", rows), var("col", cols), rows, cols) for layout in (a, b)))
    if difference == 0:
        return True
    all_rows, all_cols = np.arange(rows), np.arange(cols)
    if not (agree(all_rows, 0) and agree(0, all_cols)):
        return False
    if all(len(atom.variables) == 1 for atom, _ in terms_of(difference)):
        return True  # a function of the row plus one of the column: the two edges decide it
    band = max(1, _COMPARED_AT_ONCE // cols)
    return all(agree(all_rows[start : start + band, None], all_cols) for start in range(0, rows, band))
