"""Short ways round work that is seldom needed. A wave looks at its data first, and takes one way as a whole."""

from collections.abc import Sequence
from dataclasses import replace

from roller.lowering.control import AnySet, Body, Combine, Compute, Copy, If, Loop, Node, Register
from roller.lowering.demand import Demand
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.expr import var

_TWO_AND_UP = 0x80  # the bit of these scale codes


def with_shortcuts(kernel: KernelGraph, runs: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """Runs of conversions, which widen by one product instead of two if no scale of any run reaches 2."""
    nodes = [node for run in runs for node in run]
    conversions = [node for node in nodes if isinstance(node, Compute)]
    forms = {(node.op, node.result.dtype, *(x.dtype for x in node.arguments)) for node in conversions}
    scales = [(x, x.at(node.elements)) for node in conversions if isinstance(x := node.arguments[-1], Register)]
    if len(forms) != 1 or forms.pop() not in kernel.target.shortcuts or len(scales) < len(nodes):
        return list(map(list, runs))
    is_large = var("large_scale", 2)
    found: list[list[Node]] = []
    for run in runs:
        short = tuple(replace(node, op="mul_by_modest") for node in run if isinstance(node, Compute))
        found.append([If((is_large, 1), short, tuple(run))])
    found[0].insert(0, AnySet(is_large, tuple(dict.fromkeys(scales)), _TWO_AND_UP))
    return found


def skipping_masked_loads(loop: Loop) -> Body:
    """Where masked loads decide only the masks of stores, a wave that wants none of a few of them skips all that."""
    following: set[str] = set()
    always: list[Node] = []
    seldom: list[Node] = []
    for node in loop.body:
        is_seldom = _is_masked_load(node) or (_keeps_zero(node) and node.reads[-1][0].name in following)
        if not is_seldom and any(register.name in following for register, _ in node.reads):
            return (loop,)
        following.update(register.name for register, _ in node.writes if is_seldom)
        (seldom if is_seldom else always).append(node)
    is_wanted = var("wants_load", 2)
    for run in Demand(seldom).independent_runs():  # all at once would cost registers even where they never run
        masks = tuple(node.reads[0] for node in run if _is_masked_load(node))
        always += [AnySet(is_wanted, masks, 1), If((0, is_wanted), tuple(run))]
    return (replace(loop, body=tuple(always)),)


def _is_masked_load(node: Node) -> bool:
    return isinstance(node, Copy) and node.when is not None and bool(node.writes)


def _keeps_zero(node: Node) -> bool:
    """Whether it makes or stores nothing when the last that it reads is zero."""
    return isinstance(node, Combine) or (isinstance(node, Copy) and node.when is not None)
