"""Moves the making of a product's operand into a job of its own, which leaves it in a temporary."""

from dataclasses import replace

from roller.lowering.job import AXES, B, Job, K, M, Memory, N, Place, Read, Value, Workspace, Write, read, reads_of
from roller.lowering.matching import constant_in_blocks
from roller.ops.expr import Index, ceil_div, known_factor, round_up
from roller.ops.layout import Layout


def lines_axis(value: Value) -> str:
    """ "m" or "n": the axis other than k that an operand runs along."""
    return "m" if any("m" in x.place.axes for x in reads_of(value)) else "n"


def block_of(value: Value) -> int:
    """The length along k over which a value does not change."""
    return next((block for block in (32, 16) if constant_in_blocks(value, block)), 1)


def over_lines(job: Job, value: Value, name: str, along: str, block: int = 1) -> tuple[Job, Value]:
    """A job with no writes yet whose m runs over an operand's lines, and the operand in that job's axes.

    One step `along` that job's "n" or "k" is a `block` of the product's k.
    """
    lines = lines_axis(value)
    batched = any("b" in x.place.axes for x in reads_of(value))
    length: Index = ceil_div(job.size("k"), block)
    sizes = {"m": job.size(lines), along: length} | (
        {"b": job.groups[1] if job.groups else job.size("b")} if batched else {}
    )

    def moved(part: Value) -> Value:
        if not isinstance(part, Read):
            return part
        place = part.place.given({lines: M, "k": AXES[along] * block})
        return replace(part, place=replace(place, ends=((along, length),) if along in place.axes else ()))

    holder = Job(name, tuple(sorted(sizes.items())), (Write(reads_of(value)[0].place, value),), tables=job.tables)
    return replace(holder, writes=()), holder.rewritten(moved).writes[0].value


def stored_first(job: Job, value: Value, name: str, layout: Layout, pads_to: int, tile: int = 0) -> tuple[Job, Read]:
    """The job that stores an operand as lines x k, with zeros up to a multiple of `pads_to`, and a Read of that.

    A copy engine is slow to make up lines that lie outside their tensor. So with a `tile`, the Read goes on to a
    multiple of that, through lines that nothing writes.
    """
    block = block_of(value)
    maker, made = over_lines(job, value, name, "n", block)
    length = maker.size("n")
    padded = length if known_factor(length) % pads_to == 0 else round_up(length, pads_to)
    axis, in_tiles = lines_axis(value), bool(tile) and not job.groups
    lines = round_up(maker.size("m"), tile) if in_tiles else maker.size("m")
    memory = Memory.temporary(name, value.dtype, layout, lines, padded)
    batch = B if "b" in dict(maker.sizes) else 0
    maker = replace(
        maker,
        sizes=tuple(sorted((dict(maker.sizes) | {"n": padded}).items())),
        writes=(Write(Place(memory, batch, M, N), made),),
        workspaces=(Workspace(memory, maker.size("b")),),
    )
    ends = (("k", padded * block),) * (pads_to > 1) + ((axis, lines),) * in_tiles
    return maker, read(Place(memory, batch, AXES[axis], K // block, ends))
