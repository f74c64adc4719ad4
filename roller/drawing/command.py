"""The picture of a Command."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from roller.drawing.picture import FAINT, Picture, bold, escape, label, new_graph, small, style
from roller.ops import Command
from roller.ops import elementwise as xops
from roller.ops import operations as ops
from roller.ops.dimensions import Dimensions
from roller.ops.errors import RollerError
from roller.ops.text import settings

MAX_DRAWN = 500  # operations
_KINDS: dict[type | Any, str] = {
    ops.Argument: "memory",
    ops.SubTileTranspose: "layout",
    ops.BlockScale | ops.BlockQuantize | ops.ScalesOf: "scale",
    ops.T_Mul: "multiply",
    ops.Store | ops.Load | ops.Slice | ops.Gather: "control",
    ops.Operation: "compute",
}


def draw_command(
    cmd: Command, sizes: Mapping[str, Any] | None = None, kernels: Sequence[Collection[int]] = ()
) -> Picture:
    """Edges carry types, shapes and layouts. `kernels` lists the tags that each kernel computes."""
    if len(cmd.operations) > MAX_DRAWN:
        raise RollerError(f"a picture holds {MAX_DRAWN} operations, not {len(cmd.operations)}; use print(cmd)")
    return Picture(_Drawing(cmd, sizes, kernels).graph)


class _Drawing:
    def __init__(self, cmd: Command, sizes: Mapping[str, Any] | None, kernels: Sequence[Collection[int]]) -> None:
        self.cmd, self.graph = cmd, new_graph(ranksep=0.22, newrank=True)
        self.dimensions = Dimensions(cmd, sizes or {})
        self.shapes = cmd.infer(self.dimensions.given_shapes()) if sizes else None
        self.homes: dict[int, int] = {}
        for number, tags in enumerate(kernels):
            self.homes = {tag: number for tag in tags if not cmd.name(tag)} | self.homes
        for tag, op in enumerate(cmd.operations):
            if not self._is_inlined(tag):
                self._add(tag, op)
        for number in sorted(set(self.homes.values())):
            members = [tag for tag, home in self.homes.items() if home == number and not self._is_inlined(tag)]
            title = label(small(f"kernel {number}" if len(kernels) > 1 else "one kernel", size=11))
            look = {"style": "rounded,filled", "fillcolor": "#f7f8fa", "color": "#cbd2d9", "labeljust": "l"}
            self.graph.add_subgraph(members, name=f"cluster{number}", label=title, labelloc="b", **look)

    def _is_inlined(self, tag: int) -> bool:
        return isinstance(self.cmd.operations[tag], ops.Literal)

    def _add(self, tag: int, op: ops.Operation) -> None:
        cmd = self.cmd
        stored = cmd.name(tag) in cmd.outputs
        kind = next(name for kinds, name in _KINDS.items() if isinstance(op, kinds))
        square = {"style": "filled"} if isinstance(op, ops.Argument) else {}
        look = style("output" if stored and square else kind) | square
        self.graph.add_node(tag, label=self._label(tag, op), id=f"tag{tag}", tooltip=f"%{tag}", **look)
        for field, operand in op.named_operands.items():
            if self._is_inlined(operand):
                continue
            if stored or field == "tensor":  # the data flow towards an output, against the order of declaration
                self.graph.add_edge(tag, operand, label=self._edge_label(operand, shown_layout=field == "tensor"))
                continue
            plain = isinstance(op, ops.T_Execute) and isinstance(cmd.operations[operand], ops.T_Execute)
            quiet = plain and cmd.dtype(operand) is cmd.dtype(tag) and self.homes.get(operand) == self.homes.get(tag)
            role = field if self._needs_role(op, field) else ""
            brief = role and label(small(f" {role}"))
            self.graph.add_edge(operand, tag, label=brief if quiet else self._edge_label(operand, role))

    def _needs_role(self, op: ops.Operation, field: str) -> bool:
        if not isinstance(op, ops.T_Execute):
            return isinstance(op, ops.T_Mul) or field in ("rows", "index")
        commutes = op.op.name in ("add", "mul", "min", "max", "and", "or", "xor", "equal", "not_equal")
        return not commutes and sum(not self._is_inlined(operand) for operand in op.operands) > 1

    def _label(self, tag: int, op: ops.Operation) -> str:
        if isinstance(op, ops.Argument):
            order = "" if not isinstance(op, ops.Tensor) else ", column-major" if op.order == "N" else ", row-major"
            return label(bold(op.name), small(op.kind + order))
        names = {
            field: f"{literal.value:.6g}" if isinstance(literal := self.cmd.operations[operand], ops.Literal) else field
            for field, operand in op.named_operands.items()
        }
        details = settings(op)
        if isinstance(op, ops.T_Execute) and isinstance(op.op, xops.Binary) and op.op.symbol:
            a, b = ("x" if name in "ab" and names["a"] + names["b"] != "ab" else name for name in names.values())
            return label(f"{escape(op.kind)}&#160; {small(f'{a} {op.op.symbol} {b}')}")
        if isinstance(op, ops.Slice):
            details = [f"[{op.rows}, {op.cols}]"]
        if isinstance(op, ops.BlockScale) and op.block:
            details = [f"blocks of {op.block[0]} × {op.block[1]}"]
        details += [f"{field} = {name}" for field, name in names.items() if name != field]
        heading = bold(op.kind) if isinstance(op, ops.T_Mul) else escape(op.kind)
        return label(heading, small(", ".join(details), most=48) if details else "")

    def _edge_label(self, tag: int, role: str = "", shown_layout: bool = True) -> str:
        cmd = self.cmd
        shape = self.dimensions.label(tag) if self.shapes is None else " × ".join(map(str, self.shapes[tag]))
        data, scaled = tag, ""
        while isinstance(op := cmd.operations[data], ops.BlockScale):
            data, scaled = op.data, "scaled "
        lines = [small(f" {role}{': ' * bool(role)}{scaled}{cmd.dtype(data)}  {shape} ", "#323f4b")]
        if shown_layout and isinstance(cmd.operations[tag], ops.SubTileTranspose):
            lines.append(small(f" {cmd.layout(cmd.name(tag))}", FAINT, most=40))
        return label(*lines, align="left")
