"""Widening by one product instead of two, which is exact unless a scale is huge. A wave checks its scales first."""

from collections.abc import Sequence
from dataclasses import replace

from roller.lowering.control import AnyAbove, Compute, If, Node, Register
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import var


def with_shortcut(kernel: KernelGraph, nodes: Sequence[Node]) -> list[Node]:
    """The same conversions, done the short way where the scales allow."""
    conversions = [node for node in nodes if isinstance(node, Compute)]
    forms = {(node.op, node.result.dtype, *(x.dtype for x in node.arguments)) for node in conversions}
    limit = kernel.target.shortcuts.get(forms.pop()) if len(forms) == 1 else None
    scales = [(x, x.at(node.elements)) for node in conversions if isinstance(x := node.arguments[-1], Register)]
    if limit is None or len(scales) < len(nodes):
        return list(nodes)
    exceeds = var("huge_scale", 2)
    short = tuple(replace(node, op="mul_by_modest") for node in conversions)
    return [AnyAbove(exceeds, tuple(dict.fromkeys(scales)), limit), If((exceeds, 1), short, tuple(nodes))]
