"""The steps that a layout is a chain of. Each takes a matrix to a matrix, as coordinate transforms."""

from dataclasses import dataclass, replace
from math import lcm, prod
from typing import Literal

from roller.ops.errors import RollerError
from roller.ops.expr import Index, round_up
from roller.ops.transforms import Edge, Merge, Pad, Split, Xor
from roller.ops.types import DataType

REST = -1
OFFSET = "offset"

# What column extents count. A storage element is a byte of fp4 or fp6, and a value of any other type.
Unit = Literal["values", "storage", "bytes"]


@dataclass(frozen=True)
class Axis:
    """A named dimension and its extent."""

    name: str
    extent: Index


def merge(axes: list[Axis], name: str) -> Edge:
    return Edge(Merge(tuple(axis.extent for axis in axes)), tuple(axis.name for axis in axes), (name,))


def split(name: str, axes: list[Axis]) -> Edge:
    return Edge(Split(tuple(axis.extent for axis in axes)), (name,), tuple(axis.name for axis in axes))


@dataclass(frozen=True)
class Transpose:
    """Exchanges rows and columns."""

    def shape(self, rows: Index, cols: Index) -> tuple[Index, Index]:
        return cols, rows

    def lower(self, row: Axis, col: Axis, prefix: str) -> tuple[list[Edge], list[Axis]]:
        """The step's edges, and the axes of its output, slowest first."""
        return [], [col, row]

    def __str__(self) -> str:
        return "transpose"


@dataclass(frozen=True)
class Spread:
    """Follows each element with `factor` - 1 elements of padding."""

    factor: int
    fill: int = 0

    def shape(self, rows: Index, cols: Index) -> tuple[Index, Index]:
        return rows, cols * self.factor

    def lower(self, row: Axis, col: Axis, prefix: str) -> tuple[list[Edge], list[Axis]]:
        element, slot, gap = Axis(f"{prefix}element", col.extent), Axis(f"{prefix}slot", 1), f"{prefix}gap"
        edges = [split(col.name, [element, slot]), Edge(Pad(1, self.factor), (slot.name,), (gap,))]
        return edges, [row, element, Axis(gap, self.factor)]

    def __str__(self) -> str:
        return f"spread({self.factor})"


@dataclass(frozen=True)
class Tile:
    """Pads, splits rows and columns into axes, XORs some of them, and stores them in `order`."""

    rows: tuple[int, ...]  # with exactly one REST
    cols: tuple[int, ...]
    order: tuple[int, ...]
    fill: int = 0
    pad: tuple[int, int] = (1, 1)  # further multiples to pad to
    needs: tuple[int, int] = (1, 1)  # multiples that the input must already be
    unit: Unit = "values"
    xors: tuple[tuple[int, int, int], ...] = ()  # (axis, key axis, period)

    @property
    def extents(self) -> tuple[int, ...]:
        return self.rows + self.cols

    @property
    def multiples(self) -> tuple[int, int]:
        """What the rows and the columns are padded to a multiple of."""
        return lcm(-prod(self.rows), self.pad[0]), lcm(-prod(self.cols), self.pad[1])

    def shape(self, rows: Index, cols: Index) -> tuple[Index, Index]:
        return round_up(rows, self.multiples[0]), round_up(cols, self.multiples[1])

    def lower(self, row: Axis, col: Axis, prefix: str) -> tuple[list[Edge], list[Axis]]:
        edges: list[Edge] = []
        axes: list[Axis] = []
        sides = zip(("row", "col"), (row, col), (self.rows, self.cols), self.shape(row.extent, col.extent), strict=True)
        for label, side, extents, padded in sides:
            name = side.name
            if padded != side.extent:
                name = f"{prefix}padded_{label}"
                edges.append(Edge(Pad(side.extent, padded), (side.name,), (name,)))
            if len(extents) == 1:
                axes.append(Axis(name, padded))
                continue
            rest = padded // -prod(extents)
            digits = [Axis(f"{prefix}{label}{i}", rest if e == REST else e) for i, e in enumerate(extents)]
            edges.append(split(name, digits))
            axes += digits
        for number, (target, key, period) in enumerate(self.xors):
            inputs = (axes[target].name, axes[key].name)
            outputs = (f"{prefix}xor{number}", f"{prefix}key{number}")
            edges.append(Edge(Xor(self.extents[target], period), inputs, outputs))
            axes[target], axes[key] = replace(axes[target], name=outputs[0]), replace(axes[key], name=outputs[1])
        return edges, [axes[i] for i in self.order]

    def in_values(self, dtype: DataType, what: str) -> "Tile":
        """This step with columns counted in values of `dtype`."""
        if self.unit == "values" or dtype.bits == 8 or (self.unit == "storage" and dtype.bits > 8):
            return replace(self, unit="values")
        values = dtype.group
        size = values * dtype.bits // 8  # so many values fill so many bytes
        last = len(self.extents) - 1
        cols, order = self.cols, self.order
        whole_runs = order[-1] == last and all(last not in xor[:2] for xor in self.xors)
        if whole_runs and cols[-1] == REST:
            pass
        elif whole_runs and cols[-1] % size == 0:
            cols = (*cols[:-1], cols[-1] // size * values)
        elif size == 1:
            cols, order = (*cols, values), (*order, last + 1)
        else:
            raise RollerError(
                f"layout {what} moves runs of bytes that cut through {dtype} data, which comes in groups of {size} "
                f"bytes: choose a layout whose runs are a multiple of {size} bytes"
            )
        pad, needs = (lcm(multiple, size) // size * values for multiple in (self.pad[1], self.needs[1]))
        needs = needs if self.needs[1] > 1 else 1
        return replace(
            self, cols=cols, order=order, pad=(self.pad[0], pad), needs=(self.needs[0], needs), unit="values"
        )

    def is_absorbed_by(self, after: object) -> bool:
        """Whether this step moves nothing, and the one `after` it would add the same padding."""
        if not isinstance(after, Tile) or self.extents != IDENTITY.extents or self.order != IDENTITY.order:
            return False
        return self.fill == after.fill and all(b % a == 0 for a, b in zip(self.multiples, after.multiples, strict=True))

    def with_whole_groups(self, group: int) -> "Tile":
        """Pads so that the fastest stored axis, where it has no fixed extent, holds whole groups of packed values."""
        fastest = next(axis for axis in reversed(self.order) if self.extents[axis] != 1)
        if self.extents[fastest] != REST:
            return self
        if fastest < len(self.rows):
            return replace(self, pad=(lcm(self.pad[0], -prod(self.rows) * group), self.pad[1]))
        return replace(self, pad=(self.pad[0], lcm(self.pad[1], -prod(self.cols) * group)))

    def __str__(self) -> str:
        rows, cols = (extents[extents[0] == REST :] for extents in (self.rows, self.cols))
        shown = [f"rows={rows}", f"cols={cols}", f"order={self.order}"]
        defaults = {"fill": 0, "pad": (1, 1), "needs": (1, 1), "unit": "values"}
        shown += [f"{key}={getattr(self, key)!r}" for key, default in defaults.items() if getattr(self, key) != default]
        xors = (f".xor({axis}, {key}" + f", {period}" * (period > 1) + ")" for axis, key, period in self.xors)
        return f"Layout({', '.join(shown)}){''.join(xors)}"


Step = Transpose | Spread | Tile
IDENTITY = Tile((REST,), (REST,), (0, 1))


def as_matrix(axes: list[Axis], shape: tuple[Index, Index], prefix: str) -> tuple[list[Edge], Axis, Axis]:
    """Reads a step's output as a row-major matrix of `shape`, with no division where the step permuted in place."""
    matrix = [Axis(f"{prefix}row", shape[0]), Axis(f"{prefix}col", shape[1])]
    for cut in range(1, len(axes)):
        parts = axes[:cut], axes[cut:]
        if tuple(prod(axis.extent for axis in part) for part in parts) == shape:
            edges = [merge(part, whole.name) for part, whole in zip(parts, matrix, strict=True) if len(part) > 1]
            row, col = (whole if len(part) > 1 else part[0] for part, whole in zip(parts, matrix, strict=True))
            return edges, row, col
    return [merge(axes, f"{prefix}flat"), split(f"{prefix}flat", matrix)], matrix[0], matrix[1]
