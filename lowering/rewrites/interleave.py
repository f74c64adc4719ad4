"""A copy into a layout that puts distant rows side by side, such as a gate's and an up's, visits them together."""

from dataclasses import replace
from math import prod

from roller.lowering.job import Job, M, Read, Write
from roller.ops.expr import known_factor
from roller.ops.layout import Layout
from roller.ops.layout_steps import REST, Tile


def interleave(job: Job) -> Job:
    """Renumbers the rows so that the digits above the layout's rest come last, where a tile can hold them."""
    (write, *others), rows = job.writes, job.size("m")
    tile, *later = write.place.memory.layout.chain or (None,)
    if others or later or not isinstance(tile, Tile) or not isinstance(write.value, Read) or write.place.row != M:
        return job
    above = tile.rows.index(REST)
    parts = prod(tile.rows[:above])
    if parts == 1 or tile.xors or known_factor(rows) % tile.multiples[0]:
        return job
    count = len(tile.rows)
    order = tuple((axis - above) % count if axis < count else axis for axis in tile.order)
    renumbered = Layout.of(replace(tile, rows=tile.rows[above:] + tile.rows[:above], order=order))
    memory = replace(write.place.memory, layout=renumbered.resolve(write.value.dtype))
    source = write.value.place.given({"m": M % parts * (rows // parts) + M // parts})
    return replace(job, writes=(Write(replace(write.place, memory=memory), replace(write.value, place=source)),))
