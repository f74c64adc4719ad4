"""Where no copy engine stores results, they can go through shared memory to lanes that store whole lines."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from roller.lowering.control import Barrier, Body, Copy, Node, Register, rewrite_bodies, substitute
from roller.lowering.copies import vector_values
from roller.lowering.fragments import REPLICA, Fragment, count, leading, mask_of, without
from roller.lowering.job import Memory
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.memory_order import copy_fragment, memory_order
from roller.lowering.passes import banks
from roller.lowering.passes.staging import shared_view
from roller.lowering.shared import Shared

_PIECE_ACCESSES = 2048  # each takes registers of its own


def by_lines(kernel: KernelGraph, store: Copy) -> list[Node] | None:
    """The copies that take the place of a store, if it is of a whole tile."""
    source, (view,), lanes = store.source, store.views, kernel.target.wave_size
    assert isinstance(source, Register) and isinstance(view.memory, Memory)
    fragment, order, dtype = kernel.fragments[OUTPUT], memory_order(kernel, view), source.dtype
    if store.when or any(d.axis != REPLICA for d in without(fragment.threads + fragment.registers, order)):
        return None
    if not set(leading(order, dtype.group)) <= set(fragment.registers):
        return None
    sharers = kernel.parameters.number("workgroups_per_cu") * (len(kernel.job.writes) + 1)
    widest = view.memory.line_alignment
    room = min(_PIECE_ACCESSES * widest, kernel.target.shared_bytes // sharers)
    piece = order
    for digit in reversed(order[len(leading(order, vector_values(dtype))) :]):
        if digit in fragment.registers and count(piece) * dtype.bits > room * 8:
            piece = without(piece, [digit])
    by_wave = kernel.parameters.split_store_tile_into_wave_blocks
    waves = fragment.threads[len(leading(fragment.threads, lanes)) :] if by_wave else ()
    dealt = without(piece, waves)
    lines = copy_fragment([(dealt, dtype)], dealt, kernel.threads // count(waves), lanes, widest=widest)
    frame = f"{view.dimension}.lines"
    kernel.add_frame(frame, Fragment(lines.threads + waves, lines.registers + without(order, piece)))
    shared = Shared(f"{view.dimension}.outgoing", dtype, dealt + tuple(d for d in waves if d in piece))
    accesses = [banks.access(kernel, shared, OUTPUT, writes=True), banks.access(kernel, shared, frame)]
    staged = shared_view(kernel, banks.swizzled(kernel.target, shared, accesses, vector_values(dtype)))
    passing = Register(frame, dtype, frame)
    return [Copy(source, staged, OUTPUT), Copy(staged, passing, frame), replace(store, source=passing, frame=frame)]


def order_pieces(kernel: KernelGraph) -> KernelGraph:
    """Sends each piece on as soon as it is complete, for the next takes its place."""
    for buffer in kernel.shared:
        if buffer.label.endswith(".outgoing"):
            kernel = replace(kernel, body=rewrite_bodies(kernel.body, partial(_in_turns, kernel, buffer)))
    return kernel


def _in_turns(kernel: KernelGraph, buffer: Shared, body: Body) -> Iterator[Node]:
    frame = buffer.label.removesuffix("outgoing") + "lines"
    between = mask_of(without(kernel.fragments[OUTPUT].registers, buffer.order))
    copies = [x for x in body if isinstance(x, Copy) and (x.frame == frame or x.views[0].memory == buffer)]
    reads = [copy for copy in copies if copy.writes]
    pieces: dict[int, tuple[list[Copy], list[Copy]]] = {}
    for copy in copies:
        if not copy.writes:
            pieces.setdefault(copy.elements[0] & between, ([], []))[copy.frame == frame].append(copy)
    by_wave = kernel.parameters.split_store_tile_into_wave_blocks
    barrier = Barrier(kernel.target.wave_size if by_wave else 0)
    completed = {id(writes[-1]): (writes, stores) for writes, stores in pieces.values()}
    moved = set(map(id, copies))
    for node in body:
        if id(node) not in moved:
            yield node
        elif piece := completed.get(id(node)):
            yield from substitute([barrier, *piece[0], barrier, *reads], {"slot": 0})
            yield from piece[1]
