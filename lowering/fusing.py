"""Builds one job: each output's value at (b, m, n), by following the Command's operations back to memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from roller.lowering import rounding
from roller.lowering.job import (
    AXES,
    Apply,
    Argument,
    B,
    Constant,
    Job,
    K,
    M,
    Memory,
    N,
    Place,
    Position,
    Product,
    Read,
    Value,
    Write,
    converted,
    read,
)
from roller.lowering.parameters import Parameters
from roller.lowering.terms import Term
from roller.ops import elementwise as xops
from roller.ops import operations as ops
from roller.ops import random_numbers
from roller.ops.expr import Index, known_factor, maximum, minimum, variables
from roller.ops.rules import FLOAT_ONLY, arithmetic_type
from roller.ops.types import BOOL, FP32, INT32, UINT32

if TYPE_CHECKING:
    from roller.lowering.cut import Cutter

_MOST_PRODUCTS = 2  # in one kernel: a gate and what it gates
_GRANULES = {"n": 32, "k": 512}  # the most that a variant learns of what divides a size


@dataclass(frozen=True)
class Output:
    value: int
    memory: Memory
    space: int  # the tag whose shape the job runs over
    rows: int | None = None  # the index Tensor that scatters it


class At(NamedTuple):
    batch: Index
    row: Index
    col: Index


class Factor(NamedTuple):
    """An operand of a product, as it lies in memory."""

    data: Read
    scale: Read | None = None
    uniform: tuple[Value, ...] = ()  # single scales, which can wait until the sum is done


class Fusion:
    def __init__(self, cutter: "Cutter", outputs: Sequence[Output], row_granule: int) -> None:
        self.cutter, self.command, self.symbols, self.outputs = cutter, cutter.command, cutter.symbols, outputs
        space = outputs[0].space
        self.sizes = {
            "m": self.symbols.make("rows", space, row_granule),
            "n": self.symbols.make("cols", space, _GRANULES["n"]),
        }
        if len(cutter.call.shapes[space]) == 3:
            self.sizes["b"] = self.symbols.make("batch", space)
        self.groups: int | None = None
        # Where neighbouring rows share a scale or a byte, a tile cannot start at just any row, as a group does.
        self.ties_rows = any(map(self._ties_rows, outputs))
        self.tables: dict[int, Memory] = {}
        self.products: dict[Product, tuple[object, ...]] = {}  # each with what must agree for another to join it
        self.parameters = cutter.parameters
        self.known: dict[tuple[int, At], Value] = {}

    def job(self) -> Job:
        writes = tuple(map(self._write, self.outputs))
        groups = None
        if self.groups is not None:
            groups = (self._table(self.groups), maximum(self.symbols.make("cols", self.groups) - 1, 0))
        name = "gemm" if self.products else "map"
        return Job(
            name, tuple(sorted(self.sizes.items())), writes, self.parameters, groups, tables=tuple(self.tables.values())
        )

    def shape(self, tag: int) -> At:
        return At(*(1, 1, 1, *self.cutter.call.shapes[tag])[-3:])

    def _write(self, output: Output) -> Write:
        at = place = At(B if "b" in self.sizes else 0, M, N)
        op = self.command.operations[output.space]
        if isinstance(op, ops.BlockQuantize) and output.value != output.space:  # its scales
            value, place = self._quantized(output.space, op)[1], At(at.batch, M // op.block[0], N // op.block[1])
        else:
            value = self.value(output.value, at)
        if output.rows is not None:
            place = place._replace(row=self._looked_up(output.rows, place.row))
        return Write(self._place(output.memory, place), converted(value, output.memory.dtype))

    def _place(self, memory: Memory, at: At) -> Place:
        """Where an axis spans a tensor, the tensor takes the axis's symbol, and with it what is known of the size."""
        for name, x in (("rows", at.row), ("cols", at.col)):
            size = self.sizes.get(str(x))
            if size is not None and self.symbols.value(size) == self.symbols.value(getattr(memory, name)):
                memory = replace(memory, **{name: size})  # type: ignore[arg-type]
        return Place(memory, *at)

    def _table(self, tag: int) -> Memory:
        return self.tables.setdefault(source := self.command.source(tag), self.cutter.tensor(source))

    def _looked_up(self, index: int, position: Index) -> Index:
        if not self.shape(index).col:  # the axis is empty, but a lookup would still be made
            return position
        table = self._table(index)
        return table.entry(minimum(position, maximum(table.cols - 1, 0)))

    def _broadcast(self, operand: int, user: int, at: At) -> At:
        """The operand's element that meets the user's. Rows that are grouped take the batch entry of their group."""
        own, wanted = self.shape(operand), self.shape(user)
        row, col = (0 if size == 1 != other else x for x, size, other in zip(at[1:], own[1:], wanted[1:], strict=True))
        grouped = self.command.values[user].groups is not None and self.command.values[operand].batched
        return At(0 if own.batch == 1 else B if grouped else at.batch, row, col)

    def _through(self, tag: int, at: At) -> tuple[int, At]:
        """Follows the operations that only pick elements."""
        while True:
            tag = self.command.source(tag)
            op = self.command.operations[tag]
            if tag in self.cutter.stored or not isinstance(op, ops.Slice | ops.Gather):
                return tag, at
            if isinstance(op, ops.Gather):
                at = at._replace(row=self._looked_up(op.index, at.row))
            else:
                row, col = (
                    self._start(op, kind) + x * span.step
                    for x, span, kind in ((at.row, op.rows, "rows"), (at.col, op.cols, "cols"))
                )
                at = At(at.batch, row, col)
            tag = op.source

    def _start(self, op: ops.Slice, kind: str) -> Index:
        start = int(getattr(op, kind).start)
        return start if start >= 0 else maximum(self.symbols.make(kind, op.source) + start, 0)

    def _memory(self, tag: int, by_columns: bool = False) -> Memory:
        is_tensor = isinstance(self.command.operations[tag], ops.Tensor)
        return self.cutter.tensor(tag) if is_tensor else self.cutter.materialise(tag, by_columns)

    def value(self, tag: int, at: At) -> Value:
        key = tag, at = self._through(tag, at)
        if key not in self.known:
            fused = None if tag in self.cutter.stored else self._computed(tag, at)
            if fused is None:
                at = At(*(0 if size == 1 else x for x, size in zip(at, self.shape(tag), strict=True)))
                when = self.cutter.needed_when[tag] if isinstance(self.command.operations[tag], ops.Tensor) else None
                memory = self._memory(tag)
                if memory.pitch is not None and self.symbols.value(memory.pitch) == 1 and 0 in at[1:]:
                    memory = replace(memory, pitch=1)  # a vector with no gaps needs no address for each element
                fused = read(self._place(memory, at), when)
            self.known[key] = fused
        return self.known[key]

    def _computed(self, tag: int, at: At) -> Value | None:
        """The value within this job, or None if it must come from memory."""
        op, dtype = self.command.operations[tag], self.command.dtype(tag)
        match op:
            case ops.Scalar():
                return Argument(dtype, op.name)
            case ops.Literal():
                return Constant(dtype, op.value)
            case ops.RandomNumberGenerator():
                return converted(self.value(op.seed, at), UINT32)
            case ops.BlockScale():
                return Apply(FP32, "mul", (self.value(op.data, at), self.value(op.scale, self._of_scale(op, at))))
            case ops.T_Execute():
                per_group = self.command.values[tag].groups is not None and any(
                    self.command.values[x].batched for x in op.operands
                )
                if per_group and not self._join_groups(tag, at):
                    return None
                return self._elementwise(tag, op, at)
            case ops.BlockQuantize() if at[1:] == (M, N) and self.shape(tag) == self.shape(self.outputs[0].space):
                if op.block[0] > 1 and self.groups is not None:
                    return None
                self.ties_rows |= op.block[0] > 1
                return self._quantized(tag, op)[0]
            case ops.T_Mul():
                return self._product(tag, op, at)
        return None

    def _of_scale(self, op: ops.BlockScale, at: At) -> At:
        rows, cols = op.block or (1, 1)
        return At(at.batch if self.shape(op.scale).batch != 1 else 0, at.row // rows, at.col // cols)

    def _join_groups(self, tag: int, at: At) -> bool:
        """Makes this job's tiles follow a tag's groups of rows, unless they cannot."""
        groups = self.command.values[tag].groups
        whole = at.row == M and self.shape(tag).row == self.shape(self.outputs[0].space).row
        if not whole or "b" in self.sizes or self.groups not in (None, groups) or self.ties_rows:
            return False
        self.groups = groups
        return True

    def _ties_rows(self, output: Output) -> bool:
        op = self.command.operations[output.space]
        return output.memory.packs_along("row") or (isinstance(op, ops.BlockQuantize) and op.block[0] > 1)

    def _elementwise(self, tag: int, execute: ops.T_Execute, at: At) -> Value:
        op, dtype = execute.op, self.command.dtype(tag)
        sources = [self.command.operations[self.command.source(operand)] for operand in op.operands]
        if isinstance(op, xops.E_Mul) and any(isinstance(x, ops.Literal) and x.value == 0 for x in sources):
            return Constant(dtype, 0)
        terms = [Term(self.value(operand, self._broadcast(operand, tag, at))) for operand in op.operands]
        match op:
            case xops.E_Cvt():
                return terms[0].to(dtype).value
            case xops.E_StochasticRoundingCvt():
                return rounding.rounded_stochastically(terms[0], terms[1], dtype).value
            case xops.E_RandomNumber() if self.command.values[tag].uniform:
                return random_numbers.shared(terms[0], op.draw or 0).value  # type: ignore[no-any-return]
            case xops.E_RandomNumber():
                position = (Term(Position(UINT32, x)) for x in at)
                return random_numbers.per_element(terms[0], op.draw or 0, *position).value  # type: ignore[no-any-return]
            case xops.E_Div() if exponent := _exponent_of_logistic(terms[1].value):
                return (terms[0].to(FP32) * Term(exponent).apply("one_over_one_plus_exp")).value
        condition = [terms.pop(0).value] if isinstance(op, xops.E_Conditional) else []
        compares = isinstance(op, xops.Comparison)
        working = (
            FP32
            if isinstance(op, FLOAT_ONLY)
            else arithmetic_type([t.value.dtype for t in terms])
            if compares
            else dtype
        )
        result = Term(
            Apply(BOOL if compares else dtype, op.name, (*condition, *(term.to(working).value for term in terms)))
        )
        for test in self.cutter.zero_test(execute).values():
            result = test.choose(result, 0)
        return result.value

    def _quantized(self, tag: int, op: ops.BlockQuantize) -> tuple[Value, Value]:
        axis = "m" if op.block[0] > 1 else "n"
        x = Term(self.value(op.source, At(B if "b" in self.sizes and self.shape(tag).batch != 1 else 0, M, N)))
        if known_factor(self.sizes[axis]) % max(
            op.block
        ):  # what lies past the end must not count towards the last scale
            x = Term(Position(INT32, AXES[axis] + 1)).differs(0).choose(x.to(FP32), 0)
        elements, scales = rounding.quantized(x, op, axis)
        return elements.value, scales.value

    def _product(self, tag: int, op: ops.T_Mul, at: At) -> Value | None:
        def along(x: Index, axis: str) -> bool:
            return variables(x) & AXES.keys() == {axis}

        if not (along(at.row, "m") and along(at.col, "n")) or (
            op.groups is not None and not self._join_groups(tag, at)
        ):
            return None
        depth = self.symbols.make("cols", op.a, _GRANULES["k"])
        if self.symbols.value(self.sizes.setdefault("k", depth)) != self.symbols.value(depth):
            return None
        first, second = (at.batch if self.shape(operand).batch != 1 else 0 for operand in (op.a, op.b))
        second = B if op.groups is not None else second
        a, b = self._factor(op.a, At(first, at.row, K), False), self._factor(op.b, At(second, K, at.col), True)
        product = Product(FP32, a.data, b.data, a.scale, b.scale, None if a.uniform + b.uniform else op.acc)
        kind = (op.settings, *(x and (x.dtype, x.place.memory.layout) for x in (a.data, b.data, a.scale, b.scale)))
        if product not in self.products and (
            len(self.products) == _MOST_PRODUCTS or any(other != kind for other in self.products.values())
        ):
            return None
        self.products[product] = kind
        self.parameters = Parameters.of(**self.cutter.parameters.given | op.parameters)
        result = Term(product)
        scales = [Term(scale).to(FP32) for scale in a.uniform + b.uniform]
        if scales:  # together first: one may be tiny and another huge
            result = result * reduce(Term.__mul__, scales)
        return result.to(op.acc).value

    def _factor(self, tag: int, at: At, by_columns: bool, scaled: bool = True) -> Factor:
        tag, at = self._through(tag, at)
        op = self.command.operations[tag]
        if isinstance(op, ops.BlockScale) and tag not in self.cutter.stored and (scaled or op.block is None):
            inner = self._factor(op.data, at, by_columns, scaled and op.block is None)
            if op.block is None:
                return inner._replace(uniform=(*inner.uniform, self.value(op.scale, at)))
            scale = self._factor(op.scale, self._of_scale(op, at), by_columns, scaled=False)
            if scale.data.dtype.bits >= 8:  # a tile's few scales might not fill whole bytes otherwise
                return Factor(inner.data, scale.data, inner.uniform + scale.uniform)
        return Factor(read(self._place(self._memory(tag, by_columns), at)))


def _exponent_of_logistic(divisor: Value) -> Value | None:
    """The y of a divisor 1 + exp(y), as in a sigmoid. Being at least 1, it needs none of a full division's care."""
    terms = set(divisor.operands) if isinstance(divisor, Apply) and divisor.op == "add" else set()
    others = terms - {Constant(FP32, 1.0)}
    power = others.pop() if len(terms) == 2 and len(others) == 1 else None
    return power.operands[0] if isinstance(power, Apply) and power.op == "exp" else None
