"""What the passes that stage operands and results in shared memory have in common."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from roller.lowering.boxes import Box, BoxCopy, Strides, find_strides
from roller.lowering.control import Copy, View
from roller.lowering.copies import at_zero, contiguous, vector_values
from roller.lowering.fragments import Digits, Fragment, count, without
from roller.lowering.job import AXES, Memory
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.shared import CHUNK_BYTES, Shared, conflicts
from roller.ops.expr import Index, evaluate, known_factor, variables
from roller.ops.transforms import Formula, walk

_LOCAL = {name: name for name in ("m.local", "n.local", "k.local", "slot")}


def shared_view(kernel: KernelGraph, shared: Shared) -> View:
    kernel.declare("slot", 32)
    kernel.coordinates.splice(shared.edges(), shared.label, _LOCAL)
    return View(shared, f"{shared.label}.address")


def frame_view(kernel: KernelGraph, shared: Shared, frame: str) -> View:
    """Where a frame's elements lie in a buffer's first slot."""
    coordinates = kernel.walk(frame)
    local = {f"{axis}.local": coordinates[f"{axis}.local"] for axis in kernel.fragments[frame].axes}
    return View(shared, "", offset=walk(shared.edges(), {**local, "slot": 0})["address"])


def lane_positions(kernel: KernelGraph, view: View, frame: str) -> NDArray[np.int64]:
    """The offset of each lane's first element, in the first wave."""
    offset, lanes = at_zero(view, kernel.fragments[frame].registers).offset, np.arange(kernel.target.wave_size)
    return np.asarray(evaluate(offset, dict.fromkeys(variables(offset), 0) | {"lane": lanes}) + 0 * lanes)


def reading_cost(kernel: KernelGraph, shared: Shared, frame: str) -> tuple[float, int]:
    """The passes through the banks for each value that a frame reads from a buffer, and how many are conflicts."""
    view = frame_view(kernel, shared, frame)
    run = contiguous(view, kernel.fragments[frame].registers, vector_values(shared.dtype))
    addresses = lane_positions(kernel, view, frame) * shared.dtype.bits
    read_bytes = min(1 << (-(-count(run) * shared.dtype.bits // 8) - 1).bit_length(), 16)
    extra = conflicts(kernel.target, addresses // 8, read_bytes)
    return (len(kernel.target.conflict_groups(read_bytes)) + extra) / count(run), extra


def _strides(kernel: KernelGraph, view: View) -> Strides | None:
    def address(coordinates: Mapping[str, Index]) -> Index:
        return kernel.coordinates.walk(coordinates)[view.dimension]

    return find_strides(address, kernel.coordinates.sources(view.dimension, AXES))


def match_box(
    kernel: KernelGraph, view: View, shared: Shared, excluded: Digits = (), stores: bool = False
) -> Box | None:
    """A box copy between a tensor and a buffer that touches nothing it must not, if the target has one."""
    engine = next((entry for entry in kernel.target.copies if isinstance(entry, BoxCopy)), None)
    strides = engine and _strides(kernel, view)
    if not (engine and strides and isinstance(view.memory, Memory)) or any(name not in AXES for name, _ in view.limits):
        return None
    job = kernel.job
    sizes = {axis: job.size(axis) for axis in AXES} | {
        axis: end for axis, end in view.limits if axis == "k" or (end == view.memory.rows and not stores)
    }
    sizes |= {"b": job.groups[1]} if job.groups else {}
    origins = kernel.walk_tile({f"{axis}.local": 0 for axis in "mnk"})
    for axis, period in strides.periods.items():
        if any(digit.axis == axis for digit in strides.low):
            # The engine clips whole periods only. Padding may be read across k, but never along it, nor written.
            clipped = known_factor(sizes[axis]) % period == 0 or not (stores or axis == "k")
            if not clipped or known_factor(origins[axis]) % min(period, kernel.tile(axis)):
                return None
    if job.groups and "m" in strides.periods and (stores or shared.order[0].axis == "m"):
        return None
    box = engine.match(view.memory, strides, shared, sizes, excluded)
    if box and stores and known_factor(box.tensor_map.extents[0] * box.tensor_map.element_bytes) % CHUNK_BYTES:
        return None  # a store is clipped only to whole chunks
    return box


def box_copy(kernel: KernelGraph, view: View, shared: Shared, box: Box, issuers: Digits = ()) -> Copy:
    """The Copy that loads a buffer by boxes or, given the thread digits of its `issuers`, stores it."""
    frame, axes = f"{shared.label}.box", kernel.coordinates.sources(view.dimension, AXES)
    names = [f"{frame}{side}" for side in range(len(box.coordinates))]
    kernel.coordinates.connect(Formula("box coordinates", axes, box.coordinates), axes, names)
    tile = shared.order + without(kernel.tile_digits(sorted({*axes, *(d.axis for d in shared.order)})), shared.order)
    kernel.add_frame(frame, Fragment(issuers, without(tile, issuers)))
    boxed = replace(view, limits=tuple(zip(names, box.tensor_map.extents, strict=True)))
    ends = (shared_view(kernel, shared), boxed) if issuers else (boxed, shared_view(kernel, shared))
    return Copy(*ends, frame, instruction=box)
