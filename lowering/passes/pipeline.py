"""Runs the K loop's copies ahead of its multiplies, through a ring of stages guarded by tokens.

Where the matrix unit is asynchronous, some waves only fill the ring and the others only read it. Elsewhere every
wave does both, and fills the stage that it will read a few steps later.
"""

from dataclasses import replace

from roller.lowering.boxes import Box
from roller.lowering.control import (
    Acquire,
    Await,
    Body,
    Commit,
    Copy,
    Follow,
    If,
    Let,
    Loop,
    Node,
    Release,
    Ring,
    Role,
    Token,
    View,
    children,
    every,
    feeding,
    find,
    rewrite,
)
from roller.lowering.economy import Economy
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.matching import instruction_of
from roller.lowering.passes.head_start import head_start
from roller.lowering.passes.pipeline_lockstep import in_lockstep, stage_range
from roller.lowering.passes.ring import at_step, box_bytes, fills, streamed_bytes
from roller.lowering.shared import Shared, places
from roller.ops.errors import RollerError
from roller.ops.types import INT32

# With more under way for each compute unit, memory serves the units unevenly, and the last one ends later.
_STREAMED_BYTES = 88 * 1024


def pipeline(kernel: KernelGraph) -> KernelGraph:
    loop = kernel.k_loop
    filled = {copy.destination.memory for copy in find(loop.body if loop else (), Copy) if fills(copy)}  # type: ignore[union-attr]
    buffers = [buffer for buffer in kernel.shared if buffer in filled]
    if not buffers:
        _stages(kernel, [])
        return kernel
    stages = _stages(kernel, buffers)
    kernel = kernel.edited(job=replace(kernel.job, parameters=kernel.parameters.completed(stages=stages)))

    def in_ring(view: View) -> View:
        return replace(view, memory=_in_stages(kernel, view.memory, stages)) if view.memory in buffers else view

    kernel = kernel.with_k_loop(
        lambda loop: [replace(loop, body=tuple(n.with_operands(in_ring, View) for n in loop.body))]
    )
    return _with_roles(kernel, stages, buffers) if kernel.producer_waves else in_lockstep(kernel, Ring(stages))


def _in_stages(kernel: KernelGraph, buffer: Shared, stages: int) -> Shared:
    """Without producer waves, nothing fills the ring once the loop has ended."""
    return replace(buffer, slots=stages, overlays=not kernel.producer_waves)


def _signals(stages: int) -> Shared:
    return Shared.flat("signals", INT32, 4 * stages)  # two of eight bytes for each stage


def _stages(kernel: KernelGraph, buffers: list[Shared]) -> int:
    """The stages asked for, or as many as fit, up to a number past which more hide no more latency."""
    parameters, target = kernel.parameters, kernel.target
    sharing = parameters.number("workgroups_per_cu")
    room = (target.shared_bytes - target.reserved_bytes * (sharing - 1)) // sharing
    others = [buffer for buffer in kernel.shared if buffer not in buffers]

    def needs(stages: int) -> int:
        signals = [_signals(stages)] * bool(kernel.producer_waves)
        return places([*others, *signals, *(_in_stages(kernel, buffer, stages) for buffer in buffers)])[1]

    least, most = (1, 16) if kernel.producer_waves else stage_range(kernel)
    if sharing == 1 and (streamed := streamed_bytes(find(kernel.body, Copy))):
        most = min(most, max(_STREAMED_BYTES // streamed, 3))
    stages = parameters.stages or next((n for n in range(most, least, -1) if needs(n) <= room), least)
    if needs(stages) > room:
        tile = " x ".join(str(kernel.tile(axis)) for axis in "mnk")
        raise RollerError(
            f"a {tile} tile in {stages} stage{'s' * (stages > 1)} needs {needs(stages)} bytes of shared memory, but "
            f"{target.name} has {room} for each workgroup: choose a smaller tile or fewer stages"
        )
    return stages


def _with_roles(kernel: KernelGraph, stages: int, buffers: list[Shared]) -> KernelGraph:
    assert kernel.k_loop
    lanes = kernel.target.wave_size
    copies = [copy for copy in find(kernel.k_loop.body, Copy) if fills(copy)]
    boxes = [copy for copy in copies if isinstance(copy.instruction, Box)]
    only_boxes = len(boxes) == len(copies)
    if only_boxes and kernel.parameters.number("workgroups_per_cu") > 1:
        alone = replace(kernel, producer_waves=1)  # leaves more registers, but only a whole group can hand them on
        kernel = kernel if _lacks_registers(alone) else alone
    producers, waves = kernel.producer_waves * lanes, kernel.threads // lanes
    ring = Ring(stages, 1 if only_boxes else producers, waves * kernel.cluster(), box_bytes(boxes), kernel.cluster())
    ring = replace(ring, signals=_signals(stages))
    step = kernel.declare("k.step", 2**31 - 1)
    leader = (kernel.thread(producers), 1)

    def producing(loop: Loop) -> Body:
        fill = at_step(feeding(loop.body, fills)[0], step, ring)
        issued = tuple(node for node in fill if isinstance(node, Copy) and isinstance(node.instruction, Box))
        if issued and not only_boxes:
            fill = (If(leader, issued), *(node for node in fill if node not in issued))
        return (replace(loop, body=(Acquire(ring, step), *fill, Commit(ring, step), Let(step, step + 1))),)

    def consuming(loop: Loop) -> Body:
        read = at_step(feeding(loop.body, fills)[1], step, ring)
        return (replace(loop, body=(Await(ring, step), *read, Release(ring, step), Let(step, step + 1))),)

    producer: Body = (Follow(), *_pruned(kernel.with_k_loop(producing).body, keeps_stores=False))
    if only_boxes:
        producer = (*_pruned(head_start(kernel, boxes), keeps_stores=False), *producer)
    consumer = (Follow(), *_pruned(kernel.with_k_loop(consuming).body, keeps_stores=True))
    spare, working = _register_shares(kernel, only_boxes)
    roles = (
        Role("consumer", 0, waves, working, consumer),
        Role("producer", waves, kernel.producer_waves, spare, producer, is_lone=only_boxes),
    )
    return replace(kernel, body=(Let(step, 0), *roles))


def even_share(kernel: KernelGraph) -> int:
    """The registers of each thread, where all have as many. Waves are dealt to four files of them."""
    lanes = kernel.target.wave_size
    waves = (kernel.producer_waves + kernel.threads // lanes) * kernel.parameters.number("workgroups_per_cu")
    return kernel.target.registers // (waves + -waves % 4) // lanes // 8 * 8


def _lacks_registers(kernel: KernelGraph) -> bool:
    return 2 * kernel.sums + 48 > even_share(kernel) or Economy.MORE_REGISTERS in kernel.economy


def _register_shares(kernel: KernelGraph, only_boxes: bool) -> tuple[int, int]:
    """The registers for each producer and each consumer thread; zeros where an even share is enough."""
    producers, target = kernel.producer_waves * kernel.target.wave_size, kernel.target
    threads, even = producers + kernel.threads, even_share(kernel)
    converts = any(copy.views[0].is_shared and copy.writes for copy in find(kernel.body, Copy))
    promotes = instruction_of(kernel.job, target).promote_every
    is_tight = even < 168 or (converts and promotes and kernel.sums >= 128)  # beside partial sums and two operands
    spare = 88 if not only_boxes else 24 if is_tight else 40
    working = min((even * threads - spare * producers) // kernel.threads, target.max_registers) // 8 * 8
    return (spare, working) if _lacks_registers(kernel) and working > even else (0, 0)


def _pruned(body: Body, keeps_stores: bool) -> Body:
    """Drops what one role has no use for. Without `keeps_stores`, that is all but what the ring needs."""

    def has_effect(node: Node) -> bool:
        in_ring = isinstance(node, Token) or (
            isinstance(node, Copy) and fills(node) and (node.is_asynchronous or node.views[-1].step is not None)
        )
        return in_ring or isinstance(node, Let) or (keeps_stores and not node.writes)

    needed: set[str] = set()
    leaves = [node for node in every(body) if not node.bodies]
    for node in reversed(leaves):
        if has_effect(node) or any(register.name in needed for register, _ in node.writes):
            needed.update(register.name for register, _ in node.reads)

    def keep(node: Node) -> list[Node]:
        kept = children(node) if node.bodies else has_effect(node) or any(r.name in needed for r, _ in node.writes)
        return [node] if kept else []

    return rewrite(body, keep)
