"""What both kinds of pipeline say of a ring's copies."""

from dataclasses import replace

from roller.lowering.control import Body, Copy, Node, Ring, View, substitute
from roller.ops.expr import Index


def fills(node: Node) -> bool:
    return isinstance(node, Copy) and isinstance(node.destination, View) and node.destination.is_shared


def at_step(nodes: Body, step: Index, ring: Ring) -> Body:
    def mark(view: View) -> View:
        return replace(view, step=step) if view.is_shared else view

    return substitute((node.with_operands(mark, View) for node in nodes), {"slot": step % ring.stages})
