"""Shape inference: every tag's sizes, from those of the Tensors at a launch."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from . import elementwise as xops
from . import operations as ops
from .errors import RollerError, unknown

if TYPE_CHECKING:
    from .command import Command

Shape = tuple[int, ...]
MAX_ELEMENTS = 2**40  # in one tensor


def show(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "a single number"


def normalise(tensor: ops.Tensor, given: Shape) -> Shape:
    """A Tensor's shape with two axes, or three for a batch. A vector is a row, unless declared as a column."""
    shape = tuple(map(int, given))
    batch, matrix = shape[: tensor.batch], shape[tensor.batch :]
    if len(batch) != tensor.batch or len(matrix) > 2 or (tensor.batch and not matrix):
        rule = "has batch=True, so it takes 3 axes" if tensor.batch else "takes 2 axes unless declared with batch=True"
        raise RollerError(f"Tensor {tensor.name!r} {rule}, but its shape is {shape}")
    matrix = (*matrix, 1) if len(matrix) == 1 and tensor.sizes[1] == 1 else (1, 1, *matrix)[-2:]
    if any(fixed not in (None, size) for fixed, size in zip(tensor.sizes, matrix, strict=True)):
        raise RollerError(f"Tensor {tensor.name!r} is declared with sizes {tensor.sizes}, but its shape is {shape}")
    if not all(0 <= size <= ops.MAX_SIZE for size in shape) or math.prod(shape) > MAX_ELEMENTS:
        raise RollerError(f"Tensor {tensor.name!r} is {show(shape)}; the limits are 2^31 - 1 an axis and 2^40 in all")
    return batch + matrix


def blocks(shape: Shape, block: tuple[int, int]) -> Shape:
    """The shape of the scales of data of this shape."""
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def needed(cmd: Command, zeros: Collection[int]) -> set[int]:
    """The tags that must be known when the given Scalars and Literals are zero."""
    found = set(cmd.stores.values())
    for tag in reversed(range(len(cmd.operations))):
        op = cmd.operations[tag]
        if tag in found or not isinstance(op, ops.Argument | ops.Load | ops.SubTileTranspose | ops.T_Execute):
            found.update(op.operands if zero_factor(cmd, op, zeros) is None else ())
    return found


def zero_factor(cmd: Command, op: ops.Operation, zeros: Collection[int]) -> int | None:
    """The operand that makes `op` a product with zero, if any."""
    if isinstance(op, ops.T_Execute) and isinstance(op.op, xops.E_Mul):
        return next((tag for tag in op.operands if cmd.source(tag) in zeros), None)
    return None


def zero_tags(cmd: Command, scalars: Mapping[str, float]) -> set[int]:
    """The Scalars and Literals that are zero."""
    literals = {tag for tag, op in enumerate(cmd.operations) if isinstance(op, ops.Literal) and op.value == 0}
    return literals | {tag for name, tag in cmd.scalars.items() if scalars[name] == 0}


def check_given(cmd: Command, names: Collection[str], scalars: Mapping[str, float]) -> None:
    for name in cmd.scalars:
        if name not in scalars:
            raise RollerError(f"Scalar {name!r} is missing; pass {name}=<number>")
    missing = [tag for name, tag in cmd.inputs.items() if name not in names]
    if missing:
        _refuse_missing(cmd, missing, zero_tags(cmd, scalars))


def _refuse_missing(cmd: Command, missing: list[int], zeros: set[int]) -> None:
    must = needed(cmd, zeros)
    absent = [repr(cmd.name(tag)) for tag in missing if tag in must]
    if absent:
        raise RollerError(f"missing input {', '.join(absent)}; the Command reads {', '.join(map(repr, cmd.inputs))}")


def infer(cmd: Command, given: Mapping[str, Shape]) -> dict[int, Shape]:
    for name in given:
        if name not in cmd.tensors:
            raise unknown("Tensor", name, cmd.tensors)
    missing = [tag for name, tag in cmd.inputs.items() if name not in given]
    if missing:
        _refuse_missing(cmd, missing, zero_tags(cmd, dict.fromkeys(cmd.scalars, 0)))
    return _Inference(cmd, given).run()


def _ranks(cmd: Command, given: Mapping[str, Shape], shapes: Mapping[int, Shape]) -> list[int]:
    """Each tag's number of axes, as NumPy would have it."""
    ranks: list[int] = []
    for tag, op in enumerate(cmd.operations):
        picks_rows = isinstance(op, ops.Gather) or (isinstance(op, ops.Slice) and op.rows != ops.WHOLE)
        if picks_rows and ranks[source := op.operands[0]] == 1:
            fix = "slice it as x[:, 2:]" if isinstance(op, ops.Slice) else "pass it as a column, of shape (n, 1)"
            raise RollerError(f"{op.kind} %{tag} picks rows, but {cmd.describe(source)} is a vector, so one row: {fix}")
        if isinstance(op, ops.Tensor):
            column = op.sizes[1] == 1
            ranks.append(len(shapes[tag] if column or op.batch else given.get(op.name, ())))
        elif isinstance(op, ops.T_Mul | ops.Gather):
            ranks.append(len(shapes[tag]))
        else:
            ranks.append(min(max((ranks[operand] for operand in op.operands), default=0), len(shapes[tag])))
    return ranks


def output_shapes(cmd: Command, given: Mapping[str, Shape], shapes: Mapping[int, Shape]) -> dict[str, Shape]:
    """`shapes` is what `infer` made of `given`."""
    ranks = _ranks(cmd, given, shapes)
    result = {}
    for name, tag in cmd.outputs.items():
        store = cmd.operations[cmd.stores[name]]
        vector = len(store.operands) == 2 and ranks[store.operands[0]] == 1
        result[name] = tuple(given[name]) if name in given else shapes[tag][vector:]
    return result


class _Inference:
    def __init__(self, cmd: Command, given: Mapping[str, Shape]) -> None:
        self.cmd, self.given = cmd, given
        self.shapes: dict[int, Shape] = {}

    def run(self) -> dict[int, Shape]:
        cmd, shapes = self.cmd, self.shapes
        for tag, op in enumerate(cmd.operations):
            try:
                shapes[tag] = self.shape_of(tag, op)
            except RollerError as error:
                raise RollerError(error if isinstance(op, ops.Tensor) else f"{op.kind} %{tag}: {error}") from None
        for tag, op in enumerate(cmd.operations):  # an output's shape is known only at its store
            if isinstance(op, ops.SubTileTranspose):
                shapes[tag] = shapes[cmd.source(tag)]
        if cmd.shapeless:
            self.shape_random_values()
        return shapes

    def shape_random_values(self) -> None:
        cmd, shapes = self.cmd, self.shapes
        for tag in reversed(range(len(cmd.operations))):
            for operand in cmd.shapeless.intersection(cmd.operations[tag].operands):
                if isinstance(cmd.operations[operand], ops.RandomNumberGenerator) or not shapes[tag]:
                    continue
                if shapes[operand] not in ((), shapes[tag]):
                    raise RollerError(
                        f"the random value %{operand} meets shapes {show(shapes[operand])} and {show(shapes[tag])}; "
                        "draw an E_RandomNumber for each"
                    )
                shapes[operand] = shapes[tag]

    def sized(self, tag: int) -> str:
        """A tag with its shape, and the Tensor under any scaling."""
        named = tag
        while isinstance(op := self.cmd.operations[named], ops.BlockScale):
            named = op.data
        return f"{self.cmd.describe(named)} is {show(self.shapes[tag])}"

    def shape_of(self, tag: int, op: ops.Operation) -> Shape:
        shapes = self.shapes
        match op:
            case ops.Tensor():
                return normalise(op, self.given[op.name]) if op.name in self.given else (1,) * (2 + op.batch)
            case ops.T_Execute():
                return self.broadcast(tag, op)
            case ops.BlockScale():
                return self.scaled(op)
            case ops.T_Mul():
                return self.product(op)
            case ops.Store():
                return self.stored(op)
            case ops.Slice():
                *batch, rows, cols = shapes[op.source]
                return (*batch, len(op.rows.of(rows)), len(op.cols.of(cols)))
            case ops.Gather():
                rows = self.length(op.index)
                if rows and not shapes[op.source][0]:
                    raise RollerError(f"{self.sized(op.source)}, so it has no rows to gather")
                return rows, shapes[op.source][1]
            case ops.ScalesOf():
                return blocks(shapes[op.source], vars(self.cmd.operations[op.source])["block"])
            case ops.Derived():
                return shapes[op.source]
        return ()

    def length(self, vector: int) -> int:
        rows, cols = self.shapes[vector]
        if rows != 1:
            raise RollerError(f"{self.sized(vector)}, but indices and offsets are a vector with one axis")
        return cols

    def broadcast(self, tag: int, op: ops.T_Execute) -> Shape:
        groups = self.cmd.values[tag].groups
        result: Shape = ()
        for operand in op.operands:
            shape = self.shapes[operand]
            if groups is not None and len(shape) == 3:
                count = self.length(groups) - 1
                if shape[0] not in (1, count) or shape[1] != 1:
                    raise RollerError(f"{self.sized(operand)}, but a value per group is {count} x 1 x columns")
                shape = shape[1:]
            rank = max(len(shape), len(result))
            pairs = list(zip((1, 1, 1, *shape)[-rank:], (1, 1, 1, *result)[-rank:], strict=True)) if rank else []
            if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
                listed = " and ".join(self.sized(other) for other in op.operands if self.shapes[other])
                raise RollerError(f"{listed}; sizes must be equal or 1 (a value per row is rows x 1)")
            result = tuple(b if a == 1 else a for a, b in pairs)
        if groups is not None:
            for operand in op.operands:
                if self.cmd.values[operand].groups is not None and self.shapes[operand][0] != result[0]:
                    raise RollerError(f"{self.sized(operand)}; grouped rows cannot be broadcast to {result[0]}")
        return result

    def scaled(self, op: ops.BlockScale) -> Shape:
        data, scale = self.shapes[op.data], self.shapes[op.scale]
        if op.block is not None:
            want = blocks(data, op.block)
            if scale not in (want, want[-2:], (1, *want[-2:])):
                hint = "; pass its transpose" if scale[-2:] == want[:-3:-1] else ""
                raise RollerError(
                    f"{self.sized(op.scale)}, but {self.sized(op.data)}, so blocks of {show(op.block)} "
                    f"need {show(want)} scales{hint}"
                )
        return data

    def both(self, op: ops.T_Mul) -> str:
        return f"{self.sized(op.a)} and {self.sized(op.b)}"

    def product(self, op: ops.T_Mul) -> Shape:
        (*batch_a, m, k), (*batch_b, k_b, n) = self.shapes[op.a], self.shapes[op.b]
        if k != k_b:
            hint = "; b is K x N, so pass its transpose" if n == k else ""
            raise RollerError(f"{self.both(op)}, but a's {k} columns must equal b's {k_b} rows{hint}")
        if op.groups is not None:
            if self.length(op.groups) != batch_b[0] + 1:
                raise RollerError(
                    f"{self.sized(op.b)}, so {self.cmd.describe(op.groups)} needs {batch_b[0] + 1} offsets, "
                    f"from 0 to {m}, not {self.length(op.groups)}"
                )
            if m and not batch_b[0]:
                raise RollerError(f"{self.both(op)}: rows need at least one group")
            return m, n
        counts = set(batch_a + batch_b)
        if len(counts - {1}) > 1:
            raise RollerError(f"{self.both(op)}; their batches must be equal or 1")
        return (*(counts - {1} or counts), m, n)

    def stored(self, op: ops.Store) -> Shape:
        name, value = self.cmd.name(op.tensor), self.shapes[op.value]
        target = self.cmd.tensors[name]
        if op.rows is not None and self.length(op.rows) != value[0]:
            raise RollerError(
                f"{self.sized(op.value)}, but {self.cmd.describe(op.rows)} has {self.length(op.rows)} rows"
            )
        if name not in self.given:
            if not value:
                raise RollerError(f"nothing gives {name!r} a shape; pass {name}=<array>")
            self.shapes[target] = normalise(self.cmd.argument(name, ops.Tensor), value)
        skip = op.rows is not None  # a scatter's output may have any number of rows
        if value and self.shapes[target][skip:] != value[skip:]:
            raise RollerError(f"{self.sized(target)}, but the value stored in it is {show(value)}")
        return self.shapes[target]
