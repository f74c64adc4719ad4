"""Stages operands in shared memory: chooses each one's layout there, and the copy instruction that fills it."""

from collections.abc import Iterator
from dataclasses import replace

from roller.lowering.boxes import Box
from roller.lowering.control import Copy, Multiply, Node, Register, find, rewrite
from roller.lowering.copies import PerLane, vector_values
from roller.lowering.fragments import Digits, count, leading, without
from roller.lowering.kernel_graph import WORKGROUP, KernelGraph
from roller.lowering.memory_order import copy_fragment, memory_order, orders_of
from roller.lowering.parameters import is_direct
from roller.lowering.passes.paths import (
    add_passing_frame,
    copying_threads,
    fill_through,
    is_flat,
    k_first,
    loads_of,
    path_of,
    refusal,
)
from roller.lowering.passes.stage_lockstep import stage_in_lockstep
from roller.lowering.passes.staging import box_copy, match_box, reading_cost, shared_view
from roller.lowering.shared import CHUNK_BYTES, Shared, Swizzle
from roller.ops.types import DataType

_FEW_LINES = 64  # a tile this thin has few others beside it, if any, to share the other operand with
_SPANS = (128, 64, 32, 16)  # the rows, in bytes, that a copy engine and the matrix units can swizzle


def stage_operands(kernel: KernelGraph) -> KernelGraph:
    loop = kernel.k_loop
    if not (loop and kernel.job.products):
        return kernel
    kernel = kernel.edited()
    instruction = find(loop.body, Multiply)[0].instruction
    assert instruction
    if not instruction.reads_shared:
        return stage_in_lockstep(kernel)
    kernel.producer_waves = kernel.target.producer_waves
    for role in "ba":
        _stage_for_matrix_unit(kernel, role)
    for load in loads_of(kernel):
        if load.frame in ("a", "b", "scale_a", "scale_b"):
            _replace(kernel, load, _stage_for_registers(kernel, load))
    return kernel


def _replace(kernel: KernelGraph, old: Node, new: list[Node]) -> None:
    kernel.body = rewrite(kernel.body, lambda node: new if node is old else None)


def _stage_for_matrix_unit(kernel: KernelGraph, role: str) -> None:
    """Puts one operand of each Multiply where the matrix unit reads it, unless it does better in registers."""
    for operand in dict.fromkeys(getattr(multiply, role) for multiply in find(kernel.body, Multiply)):
        loads = [load for load in loads_of(kernel) if load.frame == operand.frame]
        load = next((load for load in loads if load.destination == operand), None)
        paths = {path_of(kernel, one)[1] for one in loads}
        if role == "b" and (direct := next((x for x in loads if is_direct(path_of(kernel, x)[1])), None)):
            raise refusal(kernel, direct, "the matrix unit reads this operand from shared memory")
        layouts = list(_unit_layouts(kernel, operand))
        boxed = None
        if load and paths <= {None, "TDMToLDS"}:
            boxed = next(((shared, box) for shared in layouts if (box := _box(kernel, load, shared))), None)
        if load and boxed:
            shared, box = boxed
            _replace(kernel, load, [box_copy(kernel, load.views[0], shared, box)])
        elif role == "a":
            continue
        elif paths & {"TDMToLDS", "BufferToLDS"}:
            raise refusal(kernel, loads[0], "no such copy brings it into the layout that the matrix unit reads")
        else:
            shared = layouts[0]
            _convert_while_staging(kernel, operand, shared)
        view = replace(shared_view(kernel, shared), frame=operand.frame)
        for multiply in find(kernel.body, Multiply):
            if getattr(multiply, role) == operand:
                _replace(kernel, multiply, [replace(multiply, **{role: view})])  # type: ignore[arg-type]


def _unit_layouts(kernel: KernelGraph, operand: Register) -> Iterator[Shared]:
    """The layouts that the matrix unit can read: rows of one swizzle span along k or, for 16 bits, across it."""
    columns = "a" if kernel.parameters.swap_operands else "b"
    fragment = kernel.fragments[columns]
    along_k = tuple(digit for digit in fragment.registers + fragment.threads if digit.axis == "k")
    across = kernel.tile_digits("m" if operand.frame == "a" else "n")
    label, bits = f"{operand}.tile", operand.dtype.bits
    span = next(span for span in _SPANS if count(leading(along_k, span * 8 // bits)) * bits == span * 8)
    row = leading(along_k, span * 8 // bits)
    yield Shared(label, operand.dtype, row + across + without(along_k, row), Swizzle(span // CHUNK_BYTES))
    row = leading(across, 64)
    if bits == 16 and count(row) == 64:
        yield Shared(label, operand.dtype, row + along_k + without(across, row), Swizzle(8))


def _convert_while_staging(kernel: KernelGraph, operand: Register, shared: Shared) -> None:
    """Moves the work that makes an operand to the copying threads, which store the result in shared memory."""
    old, frame = operand.frame, f"{operand.frame}.copy"
    loads = [load for load in loads_of(kernel) if load.frame == old]
    if frame not in kernel.fragments:
        orders = [*orders_of(kernel, loads), (shared.order, shared.dtype)]
        kernel.add_frame(frame, copy_fragment(orders, shared.order, copying_threads(kernel), kernel.target.wave_size))

    def move(node: Node) -> list[Node]:
        if isinstance(node, Multiply):
            return [node]
        node = node.with_operands(lambda r: replace(r, frame=frame) if r.frame == old else r, Register)
        node = replace(node, frame=frame) if isinstance(node, Copy) and node.frame == old else node
        made = [register for register, _ in node.writes if register.name == operand.name]
        return [node, *(Copy(register, shared_view(kernel, shared), frame) for register in made)]

    kernel.body = rewrite(kernel.body, move)


def _box(kernel: KernelGraph, load: Copy, shared: Shared) -> Box | None:
    """A box for a load. The workgroups of a cluster that need the same tile fetch a share each."""
    view = load.views[0]
    cluster = kernel.cluster()
    sharing = "m" if kernel.cluster("m") > 1 else "n"
    if cluster > 1 and not kernel.coordinates.sources(view.dimension, sharing):
        parts = shared.order[-(cluster - 1).bit_length() :]
        if count(parts) == cluster and (box := match_box(kernel, view, shared, parts)):
            shares = tuple((digit, WORKGROUP // 2**i % 2) for i, digit in enumerate(parts))
            return replace(box, shares=shares, cluster=cluster)
    box = match_box(kernel, view, shared)
    thin = min("mn", key=kernel.tile)
    is_streamed = kernel.tile(thin) <= _FEW_LINES and not kernel.coordinates.sources(view.dimension, thin)
    return replace(box, read_once=True) if box and is_streamed else box


def _stage_for_registers(kernel: KernelGraph, load: Copy) -> list[Node]:
    """The copies that bring a load's tile to shared memory as it is, and from there to the load's registers."""
    _, path = path_of(kernel, load)
    if is_direct(path):
        return [replace(load, instruction=PerLane(flat=True) if is_flat(path) else None)]
    assert isinstance(load.destination, Register)
    label, dtype = f"{load.destination}.tile", load.destination.dtype
    order = memory_order(kernel, load.views[0])
    staged = _by_box(kernel, load, label, dtype, order) if path in (None, "TDMToLDS") else None
    if not staged and path in ("TDMToLDS", "BufferToLDS"):
        raise refusal(kernel, load, "no such instruction fits its type, layout, alignment and sizes")
    if not staged:
        orders = dict.fromkeys([k_first(order), order])
        options = (_best_swizzled(kernel, load, Shared(label, dtype, each)) for each in orders)
        _, shared = min(options, key=lambda option: option[0])
        staged = shared, fill_through(kernel, load, add_passing_frame(kernel, load, order, shared.order), shared, path)
    shared, fill = staged
    return [*fill, Copy(shared_view(kernel, shared), load.destination, load.frame)]


def _best_swizzled(kernel: KernelGraph, load: Copy, shared: Shared) -> tuple[float, Shared]:
    """The swizzle under which the load's fragment reads with the fewest bank conflicts, after its cost."""
    line = kernel.target.banks * 4
    swizzles = [
        Swizzle(modulus, span) for span in (line, 2 * line) for modulus in (2, 4, 8, 16) if modulus * 16 <= span
    ]
    whole_lines = (
        s for s in swizzles if shared.dtype.bits != 6 and shared.tile_bytes % (s.modulus * s.line_bytes) == 0
    )
    best, (least, conflicts) = shared, reading_cost(kernel, shared, load.frame)
    for candidate in (replace(shared, swizzle=swizzle) for swizzle in whole_lines):
        if not conflicts:
            break
        cost, found = reading_cost(kernel, candidate, load.frame)
        if cost < least:
            best, least, conflicts = candidate, cost, found
    return least, best


def _by_box(
    kernel: KernelGraph, load: Copy, label: str, dtype: DataType, order: Digits
) -> tuple[Shared, list[Node]] | None:
    options = []
    for span in _SPANS:
        row = leading(order, vector_values(dtype, span)) if span > CHUNK_BYTES else order
        same_axis = tuple(
            d for d in without(order, row) if row and d.axis == row[-1].axis and d.weight > row[-1].weight
        )
        for arranged in dict.fromkeys([order, without(order, same_axis) + same_axis]):
            shared = Shared(label, dtype, arranged, Swizzle(span // CHUNK_BYTES))
            if box := _box(kernel, load, shared):
                issues = count(order) // count(box.covers)
                short_by = max(_SPANS[0] - box.tensor_map.box[0] * box.tensor_map.element_bytes, 0)
                cost = reading_cost(kernel, shared, load.frame)[0]
                options.append(((issues > 8, short_by, cost, issues), shared, box))
    if not options:
        return None
    _, shared, box = min(options, key=lambda option: option[0])  # the engine's speed goes by rows, not by bytes
    return shared, [box_copy(kernel, load.views[0], shared, box)]
