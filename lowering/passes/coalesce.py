"""Sends an element-wise result through shared memory where its lanes would otherwise store scattered pieces."""

from dataclasses import replace

from roller.lowering.control import Barrier, Copy, Let, Node, Register, View, rewrite
from roller.lowering.fragments import count
from roller.lowering.job import Memory
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.memory_order import SECTOR_BYTES, copy_fragment, memory_order, run_bytes
from roller.lowering.passes.staging import reading_cost, shared_view
from roller.lowering.shared import Shared, Swizzle

_LINES = (128, 256, 512, 1024, 2048)


def coalesce_stores(kernel: KernelGraph) -> KernelGraph:
    if kernel.k_loop or kernel.parameters.store_path:
        return kernel
    kernel = kernel.edited()
    whole, lanes = kernel.tile_digits("mn"), kernel.target.wave_size
    room = kernel.target.shared_bytes // 4

    def coalesced(store: Node) -> list[Node] | None:
        nonlocal room
        if not (isinstance(store, Copy) and isinstance(store.source, Register) and isinstance(store.destination, View)):
            return None
        dtype, order = store.source.dtype, memory_order(kernel, store.destination)
        plain = Shared(f"{store.source}.for_{store.destination.dimension}", dtype, order)
        if store.when or len(order) < len(whole) or dtype.bits == 6 or not _LINES[-1] * 2 <= plain.tile_bytes <= room:
            return None
        memory = store.destination.memory
        assert isinstance(memory, Memory)
        fragment = copy_fragment([(order, dtype)], whole, kernel.threads, lanes, widest=memory.line_alignment)
        now, then = (run_bytes(f, order, dtype, lanes) for f in (kernel.fragments[OUTPUT], fragment))
        if now >= min(SECTOR_BYTES, then) or count(order) & (count(order) - 1):
            return None
        room -= plain.tile_bytes
        frame = f"{plain.label}.frame"
        kernel.add_frame(frame, fragment)
        layouts = [plain, *(replace(plain, swizzle=Swizzle(8, line)) for line in _LINES)]
        shared = min(layouts, key=lambda layout: sum(reading_cost(kernel, layout, f)[0] for f in (OUTPUT, frame)))
        view, passing = shared_view(kernel, shared), Register(f"{plain.label}.passing", dtype, frame)
        moves = Copy(view, passing, frame), Copy(passing, store.destination, frame)
        reuse = [Barrier()] * bool(kernel.parameters.persistent)
        return [*reuse, Copy(store.source, view, OUTPUT), Barrier(), *moves]

    body = rewrite(kernel.body, coalesced)
    return replace(kernel, body=(Let(kernel.variables["slot"], 0), *body)) if "slot" in kernel.variables else kernel
