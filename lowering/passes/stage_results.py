"""Sends results through shared memory, a piece at a time, so that the copy engine writes them in whole lines."""

from dataclasses import replace

from roller.lowering.control import Copy, Node, Register, View, find, rewrite
from roller.lowering.copies import PerLane
from roller.lowering.fragments import REPLICA, count, digits, leading, without
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.memory_order import SECTOR_BYTES, memory_order, run_bytes
from roller.lowering.passes.paths import is_flat
from roller.lowering.passes.results_lockstep import by_lines
from roller.lowering.passes.staging import box_copy, match_box, shared_view
from roller.lowering.shared import Shared, Swizzle
from roller.ops.errors import RollerError

GROUP_THREADS = 128  # that fill a piece together
PIECE_BYTES = 8192


def stage_results(kernel: KernelGraph) -> KernelGraph:
    path = kernel.parameters.store_path
    kernel = kernel.edited()
    outputs = {write.place.memory for write in kernel.job.writes if write.place.axes}
    stores = [c for c in find(kernel.body, Copy) if isinstance(c.destination, View) and c.destination.memory in outputs]
    new: dict[int, list[Node]] = {}
    if kernel.parameters.split_store_tile_into_wave_blocks:
        path = path or "VGPRToGlobalMemoryViaLDSWithBuffer"
    for store in stores:
        plain = replace(store, instruction=PerLane(flat=True) if is_flat(path) else None)
        if kernel.producer_waves:
            has_piece = any(len(nodes) > 1 for nodes in new.values())
            staged = not has_piece and (path is None or "ViaLDS" in path) and _by_boxes(kernel, store)
            if not (staged or has_piece) and ("ViaLDS" in path if path else _is_scattered(kernel, store)):
                staged = by_lines(kernel, plain)
        else:
            staged = "ViaLDS" in str(path) and by_lines(kernel, plain)
        new[id(store)] = staged or [plain]
    if "ViaLDS" in str(path) and all(len(nodes) == 1 for nodes in new.values()):
        raise RollerError(f"store_path={path!r} does not fit this output on {kernel.target.name}; leave it out")
    if kernel.job.products and not kernel.producer_waves:
        parameters = kernel.parameters.completed(store_path=path or "VGPRToGlobalMemoryWithBuffer")
        kernel.job = replace(kernel.job, parameters=parameters)
    return replace(kernel, body=rewrite(kernel.body, lambda node: new.get(id(node))))


def _is_scattered(kernel: KernelGraph, store: Copy) -> bool:
    """Whether a large tile would leave in pieces smaller than memory moves."""
    (view,) = store.views
    assert view.memory
    run = run_bytes(kernel.fragments[OUTPUT], memory_order(kernel, view), view.memory.dtype, kernel.target.wave_size)
    return run < SECTOR_BYTES and kernel.tile("m") * kernel.tile("n") >= 128 * 96 and view.memory.dtype.bits == 16


def _by_boxes(kernel: KernelGraph, store: Copy) -> list[Node] | None:
    source, view = store.source, store.destination
    assert isinstance(source, Register) and isinstance(view, View)
    if store.when or source.dtype.bits < 8:
        return None
    fragment, order = kernel.fragments[OUTPUT], memory_order(kernel, view)
    within = leading(fragment.threads, GROUP_THREADS)
    groups = fragment.threads[len(within) :]
    row = leading([digit for digit in without(order, groups) if digit.extent == 2], 128 * 8 // source.dtype.bits)
    piece = [*row, *without(within, row)]
    for digit in sorted(without(fragment.registers, piece), key=lambda digit: digit.weight):
        if digit.extent == 2 and count(piece) * 2 * source.dtype.bits <= PIECE_BYTES * 8:
            piece.append(digit)
    too_small = count(piece) * source.dtype.bits < PIECE_BYTES * 4 and kernel.parameters.store_path is None
    if too_small or len(order) < len(fragment.threads + fragment.registers) or count(row) * source.dtype.bits < 256:
        return None
    rest = sorted(without(piece, row), key=lambda digit: (digit.axis == row[0].axis, digit.weight))
    swizzle = Swizzle(count(row) * source.dtype.bits // 128)
    shared = Shared(f"{source}.piece", source.dtype, (*row, *rest, *groups), swizzle, slots=2)
    box = match_box(kernel, view, shared, groups, stores=True)
    if not box:
        return None
    issuers = digits(REPLICA, GROUP_THREADS) + groups
    return [Copy(source, shared_view(kernel, shared), OUTPUT), box_copy(kernel, view, shared, box, issuers)]
