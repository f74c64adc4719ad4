"""The Command: a list of operations, each of which may use the ones before it."""

from __future__ import annotations

import hashlib
import numbers
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, SupportsIndex

from . import elementwise as xops
from . import operations as ops
from . import shapes as shape_rules
from .errors import RollerError, unknown
from .layout import Layout
from .layouts import declared
from .rules import FLOAT_ONLY, Value, arithmetic_type, value_of
from .shapes import Shape
from .tags import Ref, Tag, is_number
from .types import BOOL, FP32, UINT32, DataType

if TYPE_CHECKING:
    import networkx as nx
    from numpy.typing import NDArray

MAX_OPERATIONS = 4096
MAX_DEPTH = 200  # operations on one path from an input to an output
MAX_ARGUMENTS = 128


class Command:
    """A graph of tensor operations. Treat its attributes as read-only; `add` keeps them in step."""

    def __init__(self) -> None:
        self.operations: list[ops.Operation] = []  # by tag
        self.values: list[Value] = []  # by tag
        self.tensors: dict[str, int] = {}
        self.scalars: dict[str, int] = {}
        self.scratch: dict[str, int] = {}
        self.outputs: dict[str, int] = {}
        self.stores: dict[str, int] = {}  # each output's store
        self.read: set[int] = set()  # tags whose values are used
        self.shapeless: set[int] = set()  # random values, which take the shape of what they meet
        self._depths: list[int] = []
        self._declared: dict[int, int] = {}  # the outermost SubTileTranspose of a Tensor
        self._layouts: dict[str, Layout] = {}

    def add(self, op: ops.Operation | xops.XOp) -> Tag:
        """Checks an operation and appends it. A refused one leaves the Command as it was."""
        if isinstance(op, xops.XOp):
            op = ops.T_Execute(op)
        if not isinstance(op, ops.Operation):
            hint = "; arithmetic on tags is added already" if isinstance(op, Tag) else ""
            raise RollerError(
                f"Command.add takes an operation such as Tensor(...) or T_Mul(...), not {op!r:.100}{hint}"
            )
        if isinstance(op, ops.ScalesOf):
            return self.scales_of(self.tag(self._ref("source", op.source)))
        before = len(self.operations)
        try:
            tag = self._append(self._bind(op))
        except RollerError as error:
            del self.operations[before:], self.values[before:], self._depths[before:]  # its Literals
            raise RollerError(f"{op.kind}: {error}") from None
        if isinstance(op, ops.BlockQuantize):
            self._append(ops.ScalesOf(tag))
        return Tag(self, tag)

    def _bind(self, op: ops.Operation) -> ops.Operation:
        """`op` with a Ref for each operand; numbers become Literals."""
        written = op.named_operands
        held = op.op if isinstance(op, ops.T_Execute) else op
        for field in set(held.operand_fields) - set(written) - {"rows", "groups"}:
            raise RollerError(f"{field} must be a tag or a number, not None")
        refs = {field: self._ref(field, x) for field, x in written.items() if not is_number(x)}
        peers = [self.dtype(ref) for field, ref in refs.items() if field != "condition"]
        for field, number in written.items():
            if field not in refs:
                refs[field] = self._append(ops.Literal(number, _literal_type(held, field, number, peers)))
        op = op.with_operands(refs)
        if isinstance(op, ops.T_Execute) and isinstance(op.op, xops.E_RandomNumber):
            draw = sum(other.operands == op.operands for other in self.operations if other.kind == op.kind)
            if op.op.draw is None:
                return ops.T_Execute(replace(op.op, draw=draw))
            if not isinstance(op.op.draw, int) or not 0 <= op.op.draw < MAX_OPERATIONS:
                raise RollerError(f"draw must be a whole number below {MAX_OPERATIONS}, not {op.op.draw!r:.100}")
        return op

    def _ref(self, field: str, operand: object) -> Ref:
        if isinstance(operand, Tag) and operand.command is not self:
            raise RollerError(f"{field} is {operand}, a tag of another Command")
        if not isinstance(operand, Tag | Ref):
            hint = (
                "pass it to cmd.add first" if isinstance(operand, ops.Operation | xops.XOp) else "data go to a launch"
            )
            raise RollerError(f"{field} must be a tag or a number, not a {type(operand).__name__}; {hint}")
        return Ref(self.tag(operand).index)

    def _append(self, op: ops.Operation) -> Ref:
        tag = Ref(len(self.operations))
        extra = isinstance(op, ops.BlockQuantize)  # room for its scales
        depth = 1 + max((self._depths[operand] for operand in op.operands), default=0)
        if tag + extra >= MAX_OPERATIONS or depth + extra > MAX_DEPTH:
            raise RollerError(f"a Command holds at most {MAX_OPERATIONS} operations, {MAX_DEPTH} deep; split it in two")
        value = value_of(self, op)
        self._register(tag, op)
        self.operations.append(op)
        self.values.append(value)
        self._depths.append(depth)
        return tag

    def _register(self, tag: int, op: ops.Operation) -> None:
        if isinstance(op, ops.Argument):
            names = self.tensors | self.scalars | self.scratch
            if op.name in names:
                raise RollerError(f"the name {op.name!r} is taken by {self.describe(names[op.name])}; reuse that tag")
            if len(names) >= MAX_ARGUMENTS:
                raise RollerError(f"a Command takes at most {MAX_ARGUMENTS} named arguments; split it in two")
            {"Tensor": self.tensors, "Scalar": self.scalars, "Scratch": self.scratch}[op.kind][op.name] = tag
        elif isinstance(op, ops.SubTileTranspose):
            self._declare(tag, op)
        elif isinstance(op, ops.Store):
            name = self.name(op.tensor)
            self.outputs[name], self.stores[name] = self.tensors[name], tag
            self.read.update(self.source(operand) for operand in (op.value, op.rows) if operand is not None)
        else:
            self.read.update(map(self.source, op.operands))
            elementwise = isinstance(op, ops.T_Execute)
            varying = [operand for operand in op.operands if not self.values[operand].uniform]
            per_element = isinstance(op, ops.RandomNumberGenerator) and op.mode == "per_element"
            if per_element or (elementwise and varying and self.shapeless.issuperset(varying)):
                self.shapeless.add(tag)

    def _declare(self, tag: int, op: ops.SubTileTranspose) -> None:
        tensor, earlier = self.source(op.source), self._transposes(op.source)
        if earlier != self._transposes(self._declared.get(tensor, tensor)):
            raise RollerError(
                f"{self.describe(tensor)} has a layout already, at %{self._declared[tensor]}; stack on that tag"
            )
        self._layout(self.name(tensor), [op, *earlier])
        self._declared[tensor] = tag

    def _transposes(self, tag: int) -> list[ops.SubTileTranspose]:
        """The SubTileTransposes between a tag and its Tensor, outermost first."""
        found = []
        while isinstance(op := self.operations[tag], ops.Load | ops.SubTileTranspose):
            if isinstance(op, ops.SubTileTranspose):
                found.append(op)
            tag = op.source
        return found

    # What the operators of Tag call.

    def execute(self, name: str, *operands: Tag | float) -> Tag:
        """Adds the element-wise operation of this name."""
        if name not in xops.XOPS:
            raise unknown("element-wise operation", name, xops.XOPS)
        return self.add(xops.XOPS[name](*operands))

    def multiply(self, a: Tag, b: Tag) -> Tag:
        return self.add(ops.T_Mul(a, b))

    def slice(self, source: Tag, key: Any) -> Tag:
        axes = list(key) if isinstance(key, tuple) else [key]
        if axes and axes[0] is Ellipsis:
            axes = [ops.WHOLE, ops.WHOLE, *axes[1:]][-2:] if len(axes) <= 3 else axes
        elif self.values[source].batched and len(axes) == 3 and ops.Span.read(axes[0]) == ops.WHOLE:
            del axes[0]
        if len(axes) > 2:
            raise RollerError(f"{source}[...] takes a slice of rows and one of columns; a batch cannot be sliced")
        return self.add(ops.Slice(source, *axes))

    def scales_of(self, quantized: Tag) -> Tag:
        if not isinstance(self.operations[quantized], ops.BlockQuantize):
            raise RollerError(f"only a BlockQuantize has scales, not {self.describe(quantized)}")
        return Tag(self, quantized.index + 1)

    # Questions about the graph.

    @property
    def inputs(self) -> dict[str, int]:
        """The Tensors that are not stored to."""
        return {name: tag for name, tag in self.tensors.items() if name not in self.outputs}

    def tag(self, which: SupportsIndex | str) -> Tag:
        """The Tag of an index, or of a Tensor's or Scalar's name."""
        if isinstance(which, str):
            names = self.tensors | self.scalars | self.scratch
            if which not in names:
                raise unknown("name", which, names)
            return Tag(self, names[which])
        index = operator.index(which)
        if not 0 <= index < len(self.operations):
            raise RollerError(f"there is no tag %{index} yet; an operation may use only those before it")
        return Tag(self, index)

    def argument[Kind: ops.Argument](self, name: str, kind: type[Kind]) -> Kind:
        """The Tensor, Scalar or Scratch operation of this name."""
        op = self.operations[self.tag(name)]
        if not isinstance(op, kind):
            raise RollerError(f"{name!r} is a {op.kind}, not a {kind.__name__}")
        return op

    def source(self, tag: SupportsIndex) -> int:
        """The tag beneath any loads and SubTileTransposes."""
        while isinstance(op := self.operations[tag], ops.Load | ops.SubTileTranspose):
            tag = op.source
        return Ref(operator.index(tag))

    def name(self, tag: SupportsIndex) -> str:
        """The name of the Tensor or Scalar that a tag stands for, or "" if it is computed."""
        op = self.operations[self.source(tag)]
        return op.name if isinstance(op, ops.Argument) else ""

    def describe(self, tag: SupportsIndex) -> str:
        """A tag as messages name it."""
        source = self.source(tag)
        kind = self.operations[source].kind
        return f"{kind} {name!r}" if (name := self.name(tag)) else f"%{source} ({kind})"

    def dtype(self, tag: SupportsIndex | str) -> DataType:
        return self.values[self.tag(tag)].dtype

    def layout(self, name: str) -> Layout:
        """How a Tensor is stored, its transposition included."""
        if name not in self._layouts:
            self._layout(name, [])
        return self._layouts[name]

    def _layout(self, name: str, outermost_first: list[ops.SubTileTranspose]) -> None:
        tensor = self.argument(name, ops.Tensor)
        stack = [(op.tile, op.transpose) for op in reversed(outermost_first)]
        self._layouts[name] = declared(tensor.order, stack).resolve(tensor.dtype)

    def live(self) -> list[int]:
        """The tags that some store depends on, in order."""
        needed = set(self.stores.values())
        for tag in reversed(range(len(self.operations))):
            if tag in needed:
                needed.update(self.operations[tag].operands)
        return sorted(needed)

    @property
    def depth(self) -> int:
        """The operations on its longest path."""
        return max(self._depths, default=0)

    @property
    def graph(self) -> nx.DiGraph[int]:
        """A fresh networkx graph: nodes are tags with `op` and `dtype`; edges follow the data, with `roles`."""
        import networkx as nx

        graph: nx.DiGraph[int] = nx.DiGraph()
        for tag, op in enumerate(self.operations):
            graph.add_node(Ref(tag), op=op, dtype=self.values[tag].dtype)
            for operand in op.operands:
                roles = tuple(field for field, other in op.named_operands.items() if other == operand)
                graph.add_edge(operand, Ref(tag), roles=roles)
        return graph

    def fingerprint(self) -> str:
        """A digest that is equal for equal Commands, in any process."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    # Sizes and values.

    def infer(self, shapes: Mapping[str, Shape]) -> dict[int, Shape]:
        """Every tag's shape, as (), (rows, cols) or (batch, rows, cols), from the shapes of the Tensors given."""
        return {Ref(tag): shape for tag, shape in shape_rules.infer(self, shapes).items()}

    def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """The outputs' shapes as a caller sees them: work on vectors alone gives a vector."""
        return shape_rules.output_shapes(self, shapes, self.infer(shapes))

    def check_given(self, names: Collection[str], scalars: Mapping[str, float]) -> None:
        """Refuses a launch that leaves out a Scalar, or a Tensor that these scalars' values make it read."""
        shape_rules.check_given(self, names, scalars)

    def example_shapes(self, sizes: Mapping[str, Any] | Sequence[int] | None = None) -> dict[str, Shape]:
        """Input shapes that fit together, from sizes such as M, N and K, or a Tensor's shape by its name."""
        from .dimensions import Dimensions

        return Dimensions(self, sizes or {}).given_shapes()

    def evaluate(self, /, **inputs: Any) -> NDArray[Any] | dict[str, NDArray[Any]]:
        """The float64 reference: one output's values, or a dict of several. It rounds only at conversions."""
        from .reference import evaluate

        outputs = evaluate(self, inputs)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    # Text.

    def __str__(self) -> str:
        from .text import listing

        return listing(self)

    def __repr__(self) -> str:
        return f"<Command of {len(self.operations)} operations: {list(self.inputs)} -> {list(self.outputs)}>"

    def to_json(self) -> str:
        from .serialization import to_json

        return to_json(self)

    @staticmethod
    def from_json(text: str | bytes) -> Command:
        from .serialization import from_json

        return from_json(text)


def _literal_type(op: object, field: str, number: object, peers: list[DataType]) -> DataType:
    """A whole number is an integer as a seed or beside integers; any other is fp32."""
    if isinstance(number, bool):
        return BOOL
    if not isinstance(number, numbers.Integral) or isinstance(op, FLOAT_ONLY):
        return FP32
    return UINT32 if field == "seed" else arithmetic_type(peers)
