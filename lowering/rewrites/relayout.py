"""Where only a copy engine can keep the matrix unit fed, earlier jobs rewrite the operands that it cannot fetch."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from roller.lowering.control import Copy, find
from roller.lowering.copies import vector_values
from roller.lowering.defaults.model import FEW_ROWS
from roller.lowering.job import Job, Product, Read, Value, reads_of
from roller.lowering.matching import instruction_of
from roller.lowering.passes import PASSES
from roller.lowering.passes.stage import stage_operands
from roller.lowering.passes.translate import translate
from roller.lowering.prepared import scale_layout
from roller.lowering.rewrites.k_order import AS_IT_COMES, matching_layout
from roller.lowering.rewrites.operands import block_of, lines_axis, stored_first
from roller.lowering.target import Target
from roller.ops.layout import Layout


@lru_cache(1024)
def relayout(job: Job, target: Target) -> tuple[tuple[Job, ...], Job]:
    """The earlier jobs, and the job that reads what they leave."""
    if job.parameters.rewrite_operands is False or not instruction_of(job, target).reads_shared:
        return (), job
    columns = "a" if job.parameters.swap_operands else "b"
    asked = {side for side in "ab" if getattr(job.parameters, f"load_path_{side}")}
    everything = job.parameters.rewrite_operands == "all"
    converted = sorted(set("ab" if everything else columns) - asked)
    computed = [
        x for product in job.products for side in converted if not isinstance(x := getattr(product, side), Read)
    ]
    in_registers = getattr(job.products[0], "b" if columns == "a" else "a")
    reorders = job.parameters.number("mac_k") % 128 == 0 and not everything and not job.products[0].factor
    layout = matching_layout(in_registers, instruction_of(job, target)) if reorders else AS_IT_COMES
    makers, rewritten = _fetchable(job, target, dict.fromkeys(computed, layout))
    if not computed and converted == ["a"] and layout != AS_IT_COMES:
        # Unless k is reordered, the weights are read a byte at a time. That is slow enough to pay for a launch only
        # where values straddle bytes, but few rows can join a launch that is there anyway.
        straddles = any(x.dtype.bits == 6 for x in reads_of(in_registers))
        if straddles or (makers and job.parameters.number("mac_m") <= FEW_ROWS):
            return _fetchable(job, target, {product.a: layout for product in job.products})
    return makers, rewritten


def _fetchable(job: Job, target: Target, first: Mapping[Value, tuple[Layout, int]]) -> tuple[tuple[Job, ...], Job]:
    """Rewrites the operands in `first`, and then whatever the copy engine still cannot fetch."""
    makers, job = _rewritten(job, first, 0, in_tiles=True)
    # What these makers store is not there yet for others, which share their launch.
    unfetched = _unfetched(job, target) - {write.place.memory.label for maker in makers for write in maker.writes}
    operands = [
        x
        for product in job.products
        for side in "ab"
        if not getattr(job.parameters, f"load_path_{side}")
        for x in reads_of(getattr(product, side))
        if "k" in x.place.axes and x.place.memory.label in unfetched
        if x.dtype.bits != 6  # no layout lets the copy engine fetch those
        if not (block_of(x) > 1 and getattr(job.parameters, f"load_scale_path_{side}"))
    ]
    layouts = {  # lines of whole vectors are quicker to store
        x: (scale_layout(target), 1) if block_of(x) > 1 else (Layout(), vector_values(x.dtype))
        for x in sorted(operands, key=repr)
    }
    more, job = _rewritten(job, layouts, len(makers))
    return makers + more, job


def converted_first(job: Job, target: Target) -> tuple[tuple[Job, ...], Job]:
    """As `relayout`, on a target with no copy engine to feed: the tile is then chosen for the converted operands."""
    asked = job.parameters
    if target.producer_waves or asked.rewrite_operands != "all" or asked.prefetch_scale:
        return (), job
    free = [x for x in "ab" if not (getattr(asked, f"load_path_{x}") or getattr(asked, f"load_scale_path_{x}"))]
    operands = (getattr(product, side) for product in job.products for side in free)
    return _rewritten(job, {x: AS_IT_COMES for x in operands if not isinstance(x, Read)}, 0)


def _rewritten(
    job: Job, layouts: Mapping[Any, tuple[Layout, int]], first: int, in_tiles: bool = False
) -> tuple[tuple[Job, ...], Job]:
    """`layouts` gives each operand's new layout, and the multiple that k is padded to."""
    makers, reads = [], {}
    for number, (value, layout) in enumerate(layouts.items(), first):
        tile = _lines_of_cluster(job, lines_axis(value)) if in_tiles else 0
        maker, reads[value] = stored_first(job, value, f"{job.name}_operand{number}", *layout, tile)
        makers.append(maker)
    return tuple(makers), with_operands(job, reads)


def _lines_of_cluster(job: Job, axis: str) -> int:
    number = job.parameters.number
    return number(f"mac_{axis}") * number(f"workgroup_cluster_size_{'x' if axis == 'm' else 'y'}")


def with_operands(job: Job, new: Mapping[Value, Value]) -> Job:
    """Replaces values within the products' operands, and nowhere else."""

    def replaced(value: Value) -> Value:
        return new[value] if value in new else value.with_inputs(replaced)

    return job.rewritten(lambda value: value.with_inputs(replaced) if isinstance(value, Product) else value)


def _unfetched(job: Job, target: Target) -> set[str]:
    """The labels of the tensors that staging would leave to per-lane loads."""
    kernel = translate(job, target)
    for step in PASSES[: PASSES.index(stage_operands) + 1]:
        kernel = step(kernel)
    assert kernel.k_loop
    views = (copy.views[0] for copy in find(kernel.k_loop.body, Copy) if not copy.is_asynchronous)
    return {view.memory.label for view in views if view.memory and view.is_global}
