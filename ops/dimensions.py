"""Sizes by name: which axes of a Command must be equal, and what to call them."""

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import operations as ops
from .command import Command
from .errors import RollerError, unknown
from .shapes import Shape, normalise

Sizes = Mapping[str, Any] | Sequence[int]  # by name, or (M, N, K)
DEFAULT_SIZES = {"M": 128, "N": 128, "K": 256, "batch": 2, "groups": 3}


@dataclass(eq=False)
class _Axis:
    """A set of axes that are equal: fixed, derived from another, or free and named."""

    size: int | None = None
    parent: "_Axis | None" = None
    rule: Callable[[int], int] = int
    suffix: str = ""  # the rule, as text
    name: str = ""
    merged: "_Axis | None" = None

    @property
    def root(self) -> "_Axis":
        axis = self
        while axis.merged:
            axis = axis.merged
        return axis

    def ancestors(self) -> list["_Axis"]:
        """This axis, and those that it derives from."""
        found = [self.root]
        while found[-1].parent:
            found.append(found[-1].parent.root)
        return found

    def join(self, other: "_Axis") -> None:
        loser, winner = sorted((other.root, self.root), key=lambda axis: (axis.size is not None, bool(axis.parent)))
        if loser not in winner.ancestors():
            loser.merged = winner

    def derive(self, rule: Callable[[int], int], suffix: str) -> "_Axis":
        return _Axis(parent=self, rule=rule, suffix=suffix)

    def value(self, sizes: Mapping[str, int]) -> int:
        *derived, base = self.ancestors()
        size = sizes[base.name] if base.size is None else base.size
        for axis in reversed(derived):
            size = axis.rule(size)
        return size

    def __str__(self) -> str:
        *derived, base = self.ancestors()
        return (base.name or str(base.size)) + "".join(axis.suffix for axis in reversed(derived))


def named_sizes(sizes: Sizes) -> dict[str, Any]:
    if isinstance(sizes, Mapping):
        return dict(sizes)
    if isinstance(sizes, tuple | list) and len(sizes) == 3:
        return dict(zip("MNK", sizes, strict=True))
    raise RollerError(f'sizes must be (M, N, K) or a dict such as {{"M": 128, "N": 128, "K": 256}}, not {sizes!r:.100}')


class Dimensions:
    """The first product is M x K times K x N. Other free sizes are M2, N2, K2, ..., and default to M, N and K.

    `sizes` maps those names to numbers, and Tensors' names to shapes, whose entries may be such names.
    """

    def __init__(self, cmd: Command, sizes: Sizes) -> None:
        self.cmd, sizes = cmd, named_sizes(sizes)
        self.overrides = {name: tuple(shape) for name, shape in sizes.items() if isinstance(shape, tuple | list)}
        self.axes: list[tuple[_Axis, ...]] = []
        self._vectors: set[int] = set()
        for tag, op in enumerate(cmd.operations):
            self.axes.append(self._axes_of(tag, op))
        self.sizes = dict(DEFAULT_SIZES)
        defaults = self._name_free_axes()
        for name, size in sizes.items():
            if name in self.overrides:
                cmd.argument(name, ops.Tensor)
                continue
            spelled = {known.lower(): known for known in (*DEFAULT_SIZES, *defaults)}.get(str(name).lower())
            if spelled is None:
                raise unknown("size", name, (*DEFAULT_SIZES, *defaults))
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 0 <= int(size) <= ops.MAX_SIZE:
                raise RollerError(f"the size {name} must be a whole number from 0 to 2^31 - 1, not {size!r:.100}")
            self.sizes[spelled] = int(size)
        self.sizes = {name: self.sizes[base] for name, base in defaults.items()} | self.sizes
        self.free_sizes = {name: self.sizes[name] for name in defaults}  # those that this Command has

    def given_shapes(self) -> dict[str, Shape]:
        """The inputs' shapes, and those of the outputs that inference cannot find or would find otherwise."""
        shapes = {name: self._shape(name) for name in self.cmd.inputs}
        for name, tag in self.cmd.stores.items():
            value = self.cmd.operations[tag].operands[0]
            if name in self.overrides or not self.axes[value]:
                shapes[name] = self._shape(name)
        self.cmd.infer(shapes)
        return shapes

    def label(self, tag: int) -> str:
        """A tag's shape in names, such as "M × K/32"."""
        return " × ".join(map(str, self.axes[tag][self.cmd.source(tag) in self._vectors :]))

    def _shape(self, name: str) -> Shape:
        tag = self.cmd.tensors[name]
        if name not in self.overrides:
            return tuple(axis.value(self.sizes) for axis in self.axes[tag][tag in self._vectors :])
        for size in self.overrides[name]:
            if isinstance(size, str) and size not in self.sizes:
                raise unknown("size", size, self.sizes)
        return tuple(self.sizes.get(size, size) for size in self.overrides[name])

    def _name_free_axes(self) -> dict[str, str]:
        """Names them, and says which size each name defaults to."""
        roles: list[tuple[str, _Axis]] = []
        for op in self.cmd.operations:
            if isinstance(op, ops.T_Mul):
                (*_, m, k), (*batch, _, n) = self.axes[op.a], self.axes[op.b]
                roles += [("M", m), ("N", n), ("K", k)] + [("groups", axis) for axis in batch if op.groups is not None]
        self.sizes |= {role: axis.root.size for role, axis in roles[:3] if axis.root.size is not None}
        for axes in reversed(self.axes):
            roles += zip(("N", "M", "batch"), reversed(axes), strict=False)
        defaults: dict[str, str] = {}
        for role, axis in roles:
            base = axis.ancestors()[-1]
            if base.size is None and not base.name:
                candidates = itertools.chain([role], (f"{role}{number}" for number in itertools.count(2)))
                base.name = next(name for name in candidates if name not in defaults)
                defaults[base.name] = role
        return defaults

    def _tensor_axes(self, op: ops.Tensor) -> tuple[_Axis, ...]:
        sizes: tuple[int | None, ...] = (None,) * op.batch + op.sizes
        if op.name in self.overrides:
            shape = self.overrides[op.name]
            if not all(isinstance(size, str | numbers.Integral) for size in shape):
                raise RollerError(f"the shape of {op.name!r} must hold whole numbers or names, not {shape!r:.100}")
            free = ops.Tensor(op.name, batch=op.batch, sizes=(None, 1 if op.sizes[1] == 1 else None))
            named = normalise(free, tuple(0 if isinstance(size, str) else size for size in shape))
            sizes = tuple(size or fixed for size, fixed in zip(named, sizes, strict=True))
        return tuple(_Axis(size) for size in sizes)

    def _vector(self, tag: int) -> _Axis:
        rows, length = self.axes[tag]
        rows.join(_Axis(1))
        self._vectors.add(self.cmd.source(tag))
        return length

    def _groups(self, offsets: int) -> _Axis:
        """The axis that counts the groups between these offsets."""
        length = self._vector(offsets).root
        if length.size is not None:
            return _Axis(length.size - 1)
        if not length.parent:
            length.join(_Axis().derive(lambda count: count + 1, "+1"))
        return length.root.parent or _Axis()

    def _axes_of(self, tag: int, op: ops.Operation) -> tuple[_Axis, ...]:
        axes = self.axes
        match op:
            case ops.Tensor():
                return self._tensor_axes(op)
            case ops.T_Execute():
                return self._elementwise(tag, op)
            case ops.BlockScale():
                if op.block:
                    _equate(axes[op.scale], _blocked(axes[op.data], op.block))
                return axes[op.data]
            case ops.T_Mul():
                (*batch_a, m, k), (*batch_b, k_b, n) = axes[op.a], axes[op.b]
                k.join(k_b)
                if op.groups is None:
                    return (*_broadcast([tuple(batch_a), tuple(batch_b)]), m, n)
                self._groups(op.groups).join(batch_b[0])
                return m, n
            case ops.Store():
                if op.rows is not None:
                    self._vector(op.rows).join(axes[op.value][0])
                any_rows = op.rows is not None and self.cmd.name(op.tensor) in self.overrides
                _equate(axes[op.value][any_rows:], axes[op.tensor][any_rows:])
                return axes[op.value] or axes[op.tensor]
            case ops.Slice():
                *batch, rows, cols = axes[op.source]
                return (*batch, _sliced(rows, op.rows), _sliced(cols, op.cols))
            case ops.Gather():
                return self._vector(op.index), axes[op.source][1]
            case ops.ScalesOf():
                return _blocked(axes[op.source], vars(self.cmd.operations[op.source])["block"])
            case ops.Derived():
                return axes[op.source]
        return ()

    def _elementwise(self, tag: int, op: ops.T_Execute) -> tuple[_Axis, ...]:
        groups = self.cmd.values[tag].groups
        operands = [self.axes[operand] for operand in op.operands]
        if groups is None:
            return _broadcast(operands)
        for axes in operands:
            if len(axes) == 3:
                _broadcast([axes[:1], (self._groups(groups),)])
                axes[1].join(_Axis(1))
        return _broadcast([axes[-2:] for axes in operands])


def _broadcast(operands: list[tuple[_Axis, ...]]) -> tuple[_Axis, ...]:
    result = []
    for column in itertools.zip_longest(*map(reversed, operands)):
        present = [axis for axis in column if axis]
        full = [axis for axis in present if axis.root.size != 1] or present
        for axis in full[1:]:
            full[0].join(axis)
        result.append(full[0])
    return tuple(reversed(result))


def _equate(first: tuple[_Axis, ...], second: tuple[_Axis, ...]) -> None:
    _broadcast([first[:-2], second[:-2]])
    for one, other in zip(first[-2:], second[-2:], strict=False):
        one.join(other)


def _blocked(axes: tuple[_Axis, ...], block: tuple[int, int]) -> tuple[_Axis, ...]:
    def divided(axis: _Axis, by: int) -> _Axis:
        return axis if by == 1 else axis.derive(lambda size: -(-size // by), f"/{by}")

    return (*axes[:-2], *map(divided, axes[-2:], block))


def _sliced(axis: _Axis, span: ops.Span) -> _Axis:
    if span == ops.WHOLE or (axis.root.size == 1 and span.of(1)):
        return axis
    if span.stop == span.start + 1 and span.start >= 0:
        return _Axis(1)
    every = span.stop is None and 0 <= span.start < span.step
    return axis.derive(lambda size: len(span.of(size)), f"/{span.step}" if every else f"[{span}]")
