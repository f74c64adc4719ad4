"""While the previous kernel ends, a product of few rows asks the cache for its first weights."""

from dataclasses import replace

from roller.lowering.boxes import Box
from roller.lowering.control import Body, Copy, Loop, Node, rewrite, substitute
from roller.lowering.kernel_graph import KernelGraph, is_k_loop
from roller.lowering.passes.ring import box_bytes
from roller.ops.expr import minimum

_HINTED_BYTES = 48 * 1024  # for each compute unit; more would hold up the loads of a small kernel that runs before


def head_start(kernel: KernelGraph, boxes: list[Copy]) -> Body:
    """The kernel's body cut down to its first tile's first steps, with hints in place of the K loop's work."""
    hints = [
        replace(copy, instruction=replace(box, only_hints=True))
        for copy in boxes
        if isinstance(box := copy.instruction, Box) and box.read_once
    ]
    if kernel.job.tables or not hints:  # a table may be read only once the previous kernel is done
        return ()
    steps = _HINTED_BYTES // kernel.parameters.number("workgroups_per_cu") // box_bytes(hints)

    def first_only(node: Node) -> list[Node] | None:
        if not isinstance(node, Loop):
            return None
        length, body = (steps, substitute(hints, {"slot": 0})) if is_k_loop(node) else (1, node.body)
        return [replace(node, stop=minimum(node.stop, node.start + length), body=body)]

    return rewrite(kernel.body, first_only) if steps else ()
