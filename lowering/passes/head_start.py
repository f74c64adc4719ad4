"""While a small kernel rewrites a few rows, the product that waits for it asks the cache for its first weights."""

from dataclasses import replace

from roller.lowering.boxes import Box
from roller.lowering.control import Body, Copy, Loop, Node, rewrite, substitute
from roller.lowering.job import Memory
from roller.lowering.kernel_graph import KernelGraph, is_k_loop
from roller.ops.expr import minimum

_FEW_LINES = 64
_HINTED_BYTES = 48 * 1024  # for each workgroup; more would hold up the small kernel's own loads


def head_start(kernel: KernelGraph, boxes: list[Copy]) -> Body:
    """The kernel's body cut down to its first tile's first steps, with hints in place of the K loop's work."""
    given = [c for c in boxes if isinstance(memory := c.views[0].memory, Memory) and not memory.is_temporary]
    # A table may be read only once the previous kernel is done.
    if min(map(kernel.tile, "mn")) > _FEW_LINES or kernel.job.tables or len(given) in (0, len(boxes)):
        return ()
    hints = [
        replace(c, instruction=replace(box, only_hints=True)) for c in given if isinstance(box := c.instruction, Box)
    ]
    steps = _HINTED_BYTES // sum(getattr(copy.views[1].memory, "tile_bytes", 0) for copy in given)

    def first_only(node: Node) -> list[Node] | None:
        if not isinstance(node, Loop):
            return None
        length, body = (steps, substitute(hints, {"slot": 0})) if is_k_loop(node) else (1, node.body)
        return [replace(node, stop=minimum(node.stop, node.start + length), body=body)]

    return rewrite(kernel.body, first_only) if steps else ()
