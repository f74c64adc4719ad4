"""Seeded inputs for any Command."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.ops import Command
from roller.ops import operations as ops
from roller.ops.dimensions import Sizes, named_sizes
from roller.ops.errors import unknown
from roller.ops.reference import Array, logical_values
from roller.ops.shapes import Shape
from roller.ops.types import BOOL, DataType

_SCALE_SPREAD = 2  # scales lie within this many powers of two of their centre


def make_inputs(
    cmd: Command, sizes: Sizes | None = None, seed: int = 0, given: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Logical values for every input, as NumPy arrays of the declared types. Those in `given` are kept; None drops one.

    Scales vary from block to block, products come out near 1 so that no activation or conversion saturates, indices
    are in range, and one of three or more groups is empty.
    """
    given = dict(given or {})
    for name in given:
        if name not in cmd.tensors | cmd.scalars:
            raise unknown("input", name, cmd.tensors | cmd.scalars)
    shapes = cmd.example_shapes(named_sizes(sizes or {}) | shapes_of(cmd, given))
    maker = _Maker(cmd, cmd.infer(shapes), np.random.default_rng(seed))
    made: dict[str, Any] = {
        name: maker.tensor(tag, shapes[name]) for name, tag in cmd.inputs.items() if name not in given
    }
    made = made | {name: maker.scalar(tag) for name, tag in cmd.scalars.items()} | given
    return {name: value for name, value in made.items() if value is not None}


def shapes_of(cmd: Command, given: Mapping[str, Any]) -> dict[str, Shape]:
    """The Tensors' shapes in values, even where their data is packed bytes."""
    tensors = (cmd.argument(name, ops.Tensor) for name in cmd.tensors if given.get(name) is not None)
    return {t.name: logical_values(given[t.name], t.dtype, t.order, t.name).shape for t in tensors}


def typed(values: Any, dtype: DataType) -> NDArray[Any]:
    return dtype.encode(values).view(dtype.numpy)


def _all_values(dtype: DataType) -> Array:
    return dtype.decode(np.arange(1 << dtype.bits))


class _Maker:
    def __init__(self, cmd: Command, shapes: Mapping[int, Shape], rng: np.random.Generator) -> None:
        self.cmd, self.rng = cmd, rng
        self.magnitudes: dict[int, float] = {}
        self.k_axes: dict[int, int] = {}  # of products' operands
        self.scales: set[int] = set()
        self.row_limits: dict[int, int] = {}
        self.scattered: set[int] = set()
        self.offsets: dict[int, int] = {}
        for op in cmd.operations:
            if isinstance(op, ops.T_Mul):
                for operand, k_axis in ((op.a, -1), (op.b, -2)):
                    self._aim(operand, max(shapes[op.a][-1], 1) ** -0.25)
                    self.k_axes[self._origin(operand)] = k_axis
                if op.groups is not None:
                    self.offsets[cmd.source(op.groups)] = shapes[op.a][0]
            elif isinstance(op, ops.BlockScale):
                self.scales.add(self._origin(op.scale))
            elif isinstance(op, ops.Gather):
                self._limit(op.index, shapes[op.source][0])
            elif isinstance(op, ops.Store) and op.rows is not None:
                self._limit(op.rows, shapes[op.tensor][0])
                self.scattered.add(cmd.source(op.rows))

    def _limit(self, index: int, rows: int) -> None:
        index = self.cmd.source(index)
        self.row_limits[index] = min(rows, self.row_limits.get(index, rows))

    def _origin(self, tag: int) -> int:
        """The tag whose elements `tag` picks."""
        while isinstance(op := self.cmd.operations[tag], ops.Slice | ops.Gather | ops.Load | ops.SubTileTranspose):
            tag = op.source
        return tag

    def _aim(self, tag: int, magnitude: float) -> None:
        """Has an operand of a product come out with about this root mean square."""
        op = self.cmd.operations[tag := self._origin(tag)]
        if isinstance(op, ops.BlockScale):
            dtype = self.cmd.dtype(op.data)
            own = float(np.sqrt(np.mean(_all_values(dtype) ** 2))) if dtype.bits < 8 else 1.0
            tag, magnitude = self._origin(op.scale), magnitude / own / _SCALE_SPREAD
        self.magnitudes[tag] = magnitude

    def tensor(self, tag: int, shape: Shape) -> NDArray[Any]:
        dtype, rng, magnitude = self.cmd.dtype(tag), self.rng, self.magnitudes.get(tag, 1.0)
        count = int(np.prod(shape))
        values: Any
        if tag in self.offsets:
            cuts = rng.integers(0, self.offsets[tag] + 1, max(count - 2, 0))
            cuts[1:2] = cuts[:1]
            values = np.sort([0, *cuts, self.offsets[tag]])[:count]
        elif tag in self.row_limits:
            limit = self.row_limits[tag]
            values = rng.choice(limit, count, replace=tag not in self.scattered or count > limit)
        elif dtype is BOOL:
            values = rng.integers(0, 2, count)
        elif not dtype.is_float:
            values = rng.integers(-100, 101, count) if dtype.signed else rng.integers(0, 1 << dtype.bits, count)
        elif tag in self.scales or not dtype.signed:
            values = magnitude * np.exp2(rng.uniform(-_SCALE_SPREAD, _SCALE_SPREAD, count))
        elif dtype.bits < 8:
            return self._narrow(tag, shape)
        else:
            values = magnitude * rng.standard_normal(count, dtype=np.float32)
        return typed(values, dtype).reshape(shape)

    def _narrow(self, tag: int, shape: Shape) -> NDArray[Any]:
        """Any codes. With no scales to bring them down, half of an operand's lines hold only small ones."""
        dtype, rng = self.cmd.dtype(tag), self.rng
        codes = rng.integers(0, 1 << dtype.bits, shape, dtype=np.uint8)
        if tag in self.k_axes and len(shape) > 1:
            magnitude = max(self.magnitudes[tag], float(_all_values(dtype)[1]) / 2)
            is_small = rng.random(np.delete(shape, self.k_axes[tag]).tolist()) < 0.5
            small = dtype.encode(magnitude * rng.standard_normal(shape, dtype=np.float32))
            codes = np.where(np.expand_dims(is_small, self.k_axes[tag]), small, codes)
        return codes.view(dtype.numpy)

    def scalar(self, tag: int) -> float:
        dtype = self.cmd.dtype(tag)
        if not dtype.is_float:
            return int(self.rng.integers(1, int(dtype.largest) + 1))
        return float(dtype.round(self.magnitudes.get(tag, 1.0) * self.rng.uniform(0.5, 2)))
