"""The picture of a layout: the logical matrix beside memory order."""

from collections.abc import Sequence

import numpy as np

from roller.drawing.picture import FAINT, Picture, cell, grid, new_graph, tables, tint
from roller.ops.errors import RollerError
from roller.ops.layout import Layout, integers

_MOST_ROWS, _MOST_COLS, _MOST_LINES = 64, 32, 64
_MOST_ELEMENTS = 2**22


def _example_shape(layout: Layout) -> tuple[int, int]:
    """Two tiles each way where they fit in the picture, so that the order among tiles shows."""
    tile = layout.padded().stored_shape(1, 1)[:: -1 if layout.transposed else 1]
    rows, cols = (max(size * (2 if 2 * size <= 32 else 1), 8 // size * size) for size in tile)
    return rows, cols


def draw_layout(layout: Layout, shape: Sequence[int] | None = None, dtype: object = None) -> Picture:
    """A layout that counts bytes is drawn for `dtype`, or else for 8-bit values."""
    layout = layout.resolve(dtype or layout.dtype or layout.made_for or "uint8")
    rows, cols = _example_shape(layout) if shape is None else integers("the shape to draw", shape, 2)
    layout.check((rows, cols), "the shape to draw")
    size = layout.size(rows, cols)
    if size > _MOST_ELEMENTS:
        raise RollerError(f"a picture of a layout takes {_MOST_ELEMENTS} elements, not {size}; draw a smaller shape")
    offsets = np.broadcast_to(layout.offset(*np.indices((rows, cols), sparse=True), rows, cols), (rows, cols))
    width = layout.stored_shape(rows, cols)[1] if layout.is_plain and size <= 256 else 16 if size <= 512 else 32
    holders = np.full(-(-size // width) * width, -1)
    holders[offsets.ravel()] = np.arange(rows * cols)

    def stored(offset: int) -> str:
        if holders[offset] < 0:
            return cell("pad" * (offset < size), "#f0f2f5", FAINT)
        return cell(f"{holders[offset] // cols},{holders[offset] % cols}", tint(offset // width, len(holders) // width))

    corner = offsets[:_MOST_ROWS, :_MOST_COLS]
    lines = range(0, min(size, _MOST_LINES * width), width)
    matrix = grid(
        "The matrix" + f" (its first {corner.shape[0]} × {corner.shape[1]})" * (corner.size < offsets.size),
        "each element shows its offset in memory",
        range(corner.shape[1]),
        (
            (number, (cell(offset, tint(offset // width, len(holders) // width)) for offset in row))
            for number, row in enumerate(corner.tolist())
        ),
    )
    memory = grid(
        "Memory" + f" (its first {len(lines) * width} of {size})" * (len(lines) * width < size),
        "each place shows the row,column that it holds",
        (f"+{column}" for column in range(width)),
        ((start, map(stored, range(start, start + width))) for start in lines),
    )
    note = f"{rows} × {cols} values of {layout.dtype}. Elements of one colour lie next to each other in memory."
    graph = new_graph(str(layout), note)
    tables(graph, [matrix, memory], 2)
    return Picture(graph)
