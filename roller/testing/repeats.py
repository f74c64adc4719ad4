"""Large inputs made of few distinct rows and columns, so that a small reference bounds every element of the result."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from roller.data.native import in_parallel
from roller.ops import Command, Tensor
from roller.ops import elementwise as xops
from roller.ops import operations as ops
from roller.ops.reference import logical_values
from roller.ops.shapes import Shape, normalise
from roller.testing.bounds import Bounds
from roller.testing.compare import out_of_bounds
from roller.testing.report import Element, describe_places

DISTINCT = 512  # at least a tile's height or width, so that no tile holds a row or column twice
ROWS, COLUMNS = AXES = (-2, -1)
Picks = NDArray[np.int64]


def _carried(cmd: Command, tag: int, axis: int) -> Collection[str] | None:
    """The operands, by role, whose line i along `axis` gives line i of the result and nothing else.

    None if the result's lines depend on where they stand.
    """
    match op := cmd.operations[tag]:
        case ops.Tensor():
            return None if op.sizes[axis] else ()
        case ops.T_Mul():
            return ("b",) if axis == COLUMNS else ("a",) if op.groups is None else None
        case ops.Slice():
            return ("source",) if (op.rows, op.cols)[axis] == ops.WHOLE else None
        case ops.Gather():
            return ("source",) if axis == COLUMNS else None
        case ops.Store():
            return ("value", "tensor") if axis == COLUMNS or op.rows is None else None
        case ops.BlockScale() | ops.BlockQuantize():
            return None if op.block and op.block[axis] > 1 else op.named_operands
        case ops.T_Execute():
            return None if isinstance(op.op, xops.E_RandomNumber) else op.named_operands
        case ops.Load() | ops.SubTileTranspose() | ops.ScalesOf():
            return op.named_operands
    return None


def _free_groups(cmd: Command, shapes: Mapping[int, Shape], axis: int, given: Collection[str]) -> list[set[int]]:
    """Sets of tags whose lines along `axis` may be repeated and reordered together, and are enough to be worth it."""
    long = {tag for tag, shape in shapes.items() if shape and shape[axis] > DISTINCT}
    ties: nx.Graph[int] = nx.empty_graph(sorted(long))
    fixed = {tag for name, tag in cmd.tensors.items() if name in given}
    for tag, op in enumerate(cmd.operations):
        if (carried := _carried(cmd, tag, axis)) is None:
            fixed.add(tag)
        for role, operand in op.named_operands.items():
            if role not in (carried or ()):
                fixed.add(operand)
            elif operand in long:
                ties.add_edge(tag, int(operand))
    return [group for group in nx.connected_components(ties) if not group & fixed]


class Comparison(NamedTuple):
    squared_error: float
    squared_reference: float
    complaint: str  # empty if every element is within its bound


class Repeats:
    """Each run of DISTINCT rows holds all the distinct ones in a seeded order of its own; columns likewise.

    Axes that the Command sums over, cuts into blocks, slices or indexes stay whole, as do those of `given` Tensors.
    """

    def __init__(self, cmd: Command, shapes: Mapping[str, Shape], seed: int, given: Collection[str] = ()) -> None:
        self.cmd, self.shapes, self._inferred = cmd, shapes, cmd.infer(shapes)
        self.picks: dict[tuple[str, int], Picks] = {}  # by Tensor and axis: which distinct line each line is
        rng = np.random.default_rng([seed, 1])
        for axis in AXES:
            for group in _free_groups(cmd, self._inferred, axis, given):
                length = self._inferred[min(group)][axis]
                runs = np.tile(np.arange(DISTINCT), (-(-length // DISTINCT), 1))
                picks = rng.permuted(runs, axis=1).ravel()[:length]
                self.picks |= {(name, axis): picks for name, tag in cmd.tensors.items() if tag in group}

    def small_shapes(self) -> dict[str, Shape]:
        """Those of the inputs with each distinct row and column once."""
        small = {}
        for name, shape in self.shapes.items():
            sizes = list(normalise(self.cmd.argument(name, Tensor), shape))
            for axis in AXES:
                sizes[axis] = DISTINCT if (name, axis) in self.picks else sizes[axis]
            small[name] = tuple(sizes)
        return small

    def enlarged(self, name: str, small: Any) -> Any:
        """An input at its full size."""
        axes = [axis for axis in AXES if (name, axis) in self.picks]
        if not axes:
            return small
        tensor = self.cmd.argument(name, Tensor)
        matrices, by_columns = small.reshape(normalise(tensor, small.shape)), tensor.order == "N"
        stored = np.ascontiguousarray((matrices.mT if by_columns else matrices).view(tensor.dtype.code_dtype))
        for axis, along in zip((ROWS, COLUMNS) if by_columns else (COLUMNS, ROWS), (-1, -2), strict=True):
            stored = stored.take(self.picks[name, axis], along) if axis in axes else stored  # whole lines last
        return (stored.mT if by_columns else stored).view(small.dtype).reshape(self.shapes[name])

    def compare(self, bounds: Bounds, name: str, result: Any) -> Comparison:
        """Holds each element of a full-sized output to `bounds`, which are those of the small inputs."""
        tensor, tag = self.cmd.argument(name, Tensor), self.cmd.stores[name]
        got = np.asarray(result).reshape(self._inferred[tag])
        picks = [self.picks.get((name, axis), np.arange(got.shape[axis])) for axis in AXES]
        limits, wrong = [*bounds.intervals[tag], bounds.reference.values[tag]], np.zeros(got.shape, bool)
        arrays, (lines, along) = [got, wrong, *limits], picks
        if abs(got.strides[ROWS]) < abs(got.strides[COLUMNS]):
            arrays, (along, lines) = [array.mT for array in arrays], picks
        stored, marks, *small = arrays
        copies = np.split(np.argsort(lines, kind="stable"), np.cumsum(np.bincount(lines))[:-1])
        sums = np.zeros((len(copies), 3))

        def compare_copies(line: int) -> None:
            low, high, expected = (array[..., line : line + 1, :].take(along, -1) for array in small)
            values = logical_values(stored[..., copies[line], :], tensor.dtype)
            if (outside := out_of_bounds(values, low, high, expected, tensor.dtype)).any():
                marks[..., copies[line], :] = outside
            with np.errstate(invalid="ignore", over="ignore"):
                error = np.square(np.subtract(values, expected, out=values), out=values).sum()
                sums[line] = error, np.square(expected).sum() * len(copies[line]), outside.any()

        in_parallel(compare_copies, range(len(copies)), got.nbytes)
        squared_error, squared_reference, wrong_lines = sums.sum(axis=0)
        if not wrong_lines:
            return Comparison(squared_error, squared_reference, "")
        *batch, row, column = place = np.unravel_index(wrong.argmax(), wrong.shape)
        low, high, expected = (array[(*batch, picks[0][row], picks[1][column])] for array in limits)
        first = Element(place, float(logical_values(got[place], tensor.dtype)), expected, low, high)
        return Comparison(squared_error, squared_reference, "\n  ".join(describe_places(name, wrong, "first", first)))
