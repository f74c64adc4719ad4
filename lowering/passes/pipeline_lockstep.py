"""The ring where every wave fills it and reads it. Each step fills the stage that is read `lead` steps later."""

from roller.lowering.control import (
    Acquire,
    Await,
    Barrier,
    Body,
    Commit,
    Copy,
    Let,
    Loop,
    Release,
    Ring,
    feeding,
    find,
    substitute,
)
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.passes.ring import at_step, fills
from roller.ops.errors import RollerError
from roller.ops.expr import Index


def is_asynchronous(kernel: KernelGraph) -> bool:
    """Whether tiles that are under way need a stage to land in, rather than registers."""
    return any(copy.is_asynchronous for copy in find(kernel.body, Copy))


def stage_range(kernel: KernelGraph) -> tuple[int, int]:
    """The fewest stages that serve the parameters, and the most that are of use."""
    parameters = kernel.parameters
    spare = int(bool(parameters.ping_pong))  # half of the waves are a half step behind
    if parameters.prefetch is False:
        return 1, 1
    if not is_asynchronous(kernel):
        return 1 + spare, 2
    if in_flight := parameters.prefetch_in_flight:
        if parameters.stages and not in_flight + spare <= parameters.stages <= in_flight + 1:
            raise RollerError(
                f"prefetch_in_flight={in_flight} loads straight to LDS, so stages must be "
                f"{f'{in_flight} or ' * (not spare)}{in_flight + 1}, not {parameters.stages}: leave one of them out"
            )
        return in_flight + spare, max(in_flight + spare, 2)
    return 1 + spare, 3


def _lead(kernel: KernelGraph, stages: int) -> int:
    """A lead of all the stages costs a second barrier in each step, but no wait has to drain the loads."""
    parameters = kernel.parameters
    if parameters.prefetch is False:
        return 0
    if is_asynchronous(kernel) and parameters.prefetch_in_flight:
        return parameters.prefetch_in_flight
    return stages if stages <= 1 + is_asynchronous(kernel) and not parameters.ping_pong else stages - 1


def in_lockstep(kernel: KernelGraph, ring: Ring) -> KernelGraph:
    def pipelined(loop: Loop) -> Body:
        fill, read = feeding(loop.body, fills)
        step, lead = kernel.declare("k.step", 2**30), _lead(kernel, ring.stages)

        def filling(ahead: Index, tile: Index) -> Body:
            copies = substitute(fill, {"k.tile": tile})
            return Acquire(ring, ahead), *at_step(copies, ahead, ring), Commit(ring, ahead)

        prologue = [node for ahead in range(lead) for node in filling(ahead, loop.start + ahead)]
        is_repeated, is_shared = loop not in kernel.body, not all(buffer.overlays for buffer in kernel.shared)
        if is_repeated and is_shared:
            prologue.insert(0, Barrier())  # the previous tile's results may still be in the ring's bytes
        ahead = filling(step + lead, loop.variable + lead)
        reading = (Await(ring, step), *at_step(read, step, ring), Release(ring, step))
        body = (*(reading + ahead if lead else ahead + reading), Let(step, step + 1))
        # Copies past the last step fetch nothing that is used, but must land before the ring's bytes are used again.
        landed = [Barrier(kernel.target.wave_size, pending=0)] * is_asynchronous(kernel)
        after = [Barrier(pending=0)] if is_repeated or is_shared else landed
        return Let(step, 0), *prologue, Loop(loop.variable, loop.start, loop.stop, body), *after

    return kernel.with_k_loop(pipelined)
