"""What both kinds of pipeline say of a ring's copies."""

from collections.abc import Iterable
from dataclasses import replace

from roller.lowering.boxes import Box
from roller.lowering.control import Body, Copy, Node, Ring, View, substitute
from roller.lowering.shared import Shared
from roller.ops.expr import Index


def fills(node: Node) -> bool:
    return isinstance(node, Copy) and isinstance(node.destination, View) and node.destination.is_shared


def box_bytes(copies: Iterable[Copy]) -> int:
    """That the boxes among these copies bring to a stage."""
    boxes = (copy for copy in copies if isinstance(copy.instruction, Box))
    return sum(view.memory.tile_bytes for copy in boxes for view in copy.views if isinstance(view.memory, Shared))


def streamed_bytes(copies: Iterable[Copy]) -> int:
    """Those of them that no other workgroup is likely to want."""
    return box_bytes(copy for copy in copies if isinstance(copy.instruction, Box) and copy.instruction.read_once)


def at_step(nodes: Body, step: Index, ring: Ring) -> Body:
    def mark(view: View) -> View:
        return replace(view, step=step) if view.is_shared else view

    return substitute((node.with_operands(mark, View) for node in nodes), {"slot": step % ring.stages})
