"""Counts a ring's steps as a slot and a lap, so that no step has to divide by the number of stages."""

from dataclasses import replace

from roller.lowering.control import Let, Node, Token, find, rewrite, substitute
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import evaluate


def count_steps(kernel: KernelGraph) -> KernelGraph:
    stages = kernel.parameters.number("stages")
    if not find(kernel.body, Token) or not stages & (stages - 1):
        return kernel
    kernel = kernel.edited()
    slot, lap = kernel.declare("k.step.slot", stages), kernel.declare("k.step.lap", 2**31 // stages - 1)
    step = {"k.step": lap * stages + slot}

    def counted(node: Node) -> list[Node]:
        if isinstance(node, Let) and str(node.variable) == "k.step" and node.value is not None:
            value = evaluate(node.value, step)
            return [Let(lap, value // stages), Let(slot, value % stages)]
        return list(substitute([node], step))

    return replace(kernel, body=rewrite(kernel.body, counted))
