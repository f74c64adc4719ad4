"""What a kernel finds when it starts: its arguments, the dispatch packet and its first registers."""

import struct
from typing import NamedTuple

import numpy as np

from roller.emulator.errors import EmulatorError
from roller.emulator.listing import Kernel
from roller.emulator.memory import CONSTANTS, KERNARG, PACKET, SCRATCH, Region
from roller.emulator.waves import EXEC, NULL, TTMP, Batch, from_lanes

Triple = tuple[int, int, int]
ADD_THREAD_ID = 1 << 23  # in a buffer descriptor's last word: marks gfx90a's scratch buffer
USER_SGPRS = {  # in the order of their registers: how many, and their value
    "private_segment_buffer": (4, SCRATCH | 0xFFFF_FFFF << 64 | ADD_THREAD_ID << 96),
    "dispatch_ptr": (2, PACKET),
    "queue_ptr": (2, 0),
    "kernarg_segment_ptr": (2, KERNARG),
    "dispatch_id": (2, 0),
    "flat_scratch_init": (2, 0),
}


class Geometry(NamedTuple):
    grid: Triple  # in workgroups
    cluster: Triple
    threads: int
    dynamic_lds: int


def argument_segment(kernel: Kernel, kernarg: bytes, geometry: Geometry) -> bytes:
    """The caller's arguments, followed by the hidden ones that a runtime adds."""
    needed = max((offset + size for offset, size, kind in kernel.arguments if not kind.startswith("hidden")), default=0)
    if len(kernarg) < needed:
        raise EmulatorError(f"kernel {kernel.name} takes {needed} bytes of arguments, but got {len(kernarg)}")
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": geometry.dynamic_lds}
    for axis, groups, threads in zip("xyz", geometry.grid, (geometry.threads, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
    # Scalar loads are widened to a power of two, so they may read past the last argument.
    segment = bytearray(kernarg.ljust(kernel.descriptor.get("kernarg_size", 0), b"\0") + bytes(64))
    for offset, size, kind in kernel.arguments:
        if kind in hidden:
            segment[offset : offset + size] = hidden[kind].to_bytes(size, "little")
    return bytes(segment)


def launch_regions(kernel: Kernel, arguments: bytes, geometry: Geometry) -> list[Region]:
    x, y, z = geometry.grid
    packet = struct.pack("<6H3I40x", 0, 3, geometry.threads, 1, 1, 0, x * geometry.threads % 2**32, y, z)
    contents = (
        (KERNARG, arguments, "the kernel arguments"),
        (PACKET, packet, "the dispatch packet"),
        (CONSTANTS, kernel.constants, "the constant tables"),
    )
    return [Region(base, np.frombuffer(data, np.uint8), False, name) for base, data, name in contents]


def set_initial_registers(batch: Batch, arguments: bytes, geometry: Geometry) -> None:
    descriptor, scalars = batch.kernel.descriptor, batch.scalars
    user = b"".join(
        value.to_bytes(4 * count, "little")
        for name, (count, value) in USER_SGPRS.items()
        if descriptor.get(f"user_sgpr_{name}")
    )
    preloaded = arguments[4 * descriptor.get("user_sgpr_kernarg_preload_offset", 0) :]
    user += preloaded[: 4 * descriptor.get("user_sgpr_kernarg_preload_length", 0)]
    scalars[: len(user) // 4] = np.frombuffer(user, np.uint32)[:, None]
    scalars[NULL] = 0

    member = np.arange(batch.size) % batch.shape.waves_per_group
    thread = member[:, None] * batch.lanes + np.arange(batch.lanes)
    batch.vectors[0] = thread  # y and z, packed above x, are zero
    scalars[EXEC : EXEC + 2] = 0
    scalars[EXEC : EXEC + batch.lanes // 32] = from_lanes(thread < geometry.threads)

    group = np.repeat(batch.groups, batch.shape.waves_per_group, axis=0)
    if batch.kernel.architecture.generation == 9:
        system = [group[:, i] for i, axis in enumerate("xyz") if descriptor.get(f"system_sgpr_workgroup_id_{axis}")]
        system += [0 * member] * descriptor.get("system_sgpr_private_segment_wavefront_offset", 0)
        for register, value in enumerate(system, descriptor.get("user_sgpr_count", len(user) // 4)):
            scalars[register] = value
        return
    cluster, within = np.divmod(group, geometry.cluster)
    nibbles = [*within.T, *(size - 1 for size in geometry.cluster), batch.shape.groups_per_cluster - 1]
    scalars[TTMP + 6] = sum(nibble << 4 * place for place, nibble in enumerate(nibbles))
    scalars[TTMP + 7] = cluster[:, 1] | cluster[:, 2] << 16
    scalars[TTMP + 8] = member << 25
    scalars[TTMP + 9] = cluster[:, 0]
