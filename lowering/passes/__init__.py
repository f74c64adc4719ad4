"""The passes, in order. Each takes a kernel graph to a new one."""

from collections.abc import Callable

from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.passes.coalesce import coalesce_stores
from roller.lowering.passes.count_steps import count_steps
from roller.lowering.passes.hold_sums import hold_sums
from roller.lowering.passes.instructions import choose_instructions
from roller.lowering.passes.order import order
from roller.lowering.passes.overlap import overlap_epilogue
from roller.lowering.passes.pipeline import pipeline
from roller.lowering.passes.resolve import resolve_indices
from roller.lowering.passes.results_lockstep import order_pieces
from roller.lowering.passes.stage import stage_operands
from roller.lowering.passes.stage_results import stage_results
from roller.lowering.passes.tile import tile
from roller.lowering.passes.unroll import unroll
from roller.lowering.passes.vectorise import vectorise
from roller.lowering.passes.waits import count_waits
from roller.lowering.passes.workgroups import map_workgroups

Pass = Callable[[KernelGraph], KernelGraph]

PASSES: tuple[Pass, ...] = (
    tile,
    map_workgroups,
    choose_instructions,
    stage_operands,
    stage_results,
    coalesce_stores,
    resolve_indices,
    pipeline,
    vectorise,
    order,
    order_pieces,
    overlap_epilogue,
    hold_sums,
    count_waits,
    count_steps,
    unroll,
)
