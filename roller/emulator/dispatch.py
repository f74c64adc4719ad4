"""Launches a kernel: cuts the grid into batches and runs each."""

import math
import numbers
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from roller.emulator.abi import Geometry, Triple, argument_segment, launch_regions, set_initial_registers
from roller.emulator.errors import EmulatorError
from roller.emulator.isa import lds_granule
from roller.emulator.listing import Kernel
from roller.emulator.memory import Array, Memory
from roller.emulator.scheduler import Program, Scheduler
from roller.emulator.stats import RunStats
from roller.emulator.visibility import Visibility, communicates
from roller.emulator.waves import Batch, BatchShape, Launch

ORDERS = ("together", "shuffled", "serial")
BATCH_REGISTER_BYTES = 6 << 20  # larger batches fall out of the CPU's cache
MAX_BATCH_WAVES = 512
SECONDS_PER_REPORT = 1.0
FLOAT_MODES = {
    f"float_{name}_mode_{bits}": mode for name, mode in (("round", 0), ("denorm", 3)) for bits in ("32", "16_64")
}


def launch(
    kernel: Kernel,
    memory: Memory,
    kernarg: bytes,
    grid: int | Triple,
    threads: int,
    dynamic_lds: int = 0,
    cluster: int | Triple = 1,
    order: str = "together",
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
    step_limit: int | None = None,
) -> RunStats:
    """Run `grid` workgroups of `threads` threads, in clusters of `cluster` along x.

    `order` is "together" (many workgroups side by side), "shuffled" (a few at a time, as `seed` decides) or "serial".
    `progress(done, total)` gets counts of workgroups about once a second, so short runs never call it.
    A wave that is still looping after `step_limit` instructions is an error; the default grows with the mapped memory.
    """
    if not isinstance(threads, numbers.Integral):
        raise EmulatorError(f"threads is their number in a workgroup, not {threads!r:.100}")
    geometry = Geometry(_triple(grid), _triple(cluster), threads, dynamic_lds)
    lds_bytes = kernel.descriptor.get("group_segment_fixed_size", 0) + dynamic_lds
    _check(kernel, geometry, lds_bytes, order)
    waves_per_group = -(-threads // kernel.architecture.lanes)
    granule = lds_granule({instruction.opcode for instruction in kernel.instructions})
    shape = BatchShape(waves_per_group, math.prod(geometry.cluster), lds_bytes, granule)
    arguments = argument_segment(kernel, bytes(kernarg), geometry)
    limit = min(10**6 + 4 * memory.size, 10**8) if step_limit is None else step_limit
    memory = memory.extended(*launch_regions(kernel, arguments, geometry))

    program, stats, reporter = Program(kernel), RunStats(), _Reporter(progress, math.prod(geometry.grid))
    visibility = Visibility(kernel, memory, waves_per_group) if communicates(kernel) else None
    done = 0
    with np.errstate(all="ignore"):
        for groups in _batches(geometry, _clusters_per_batch(kernel, shape), order, seed):
            batch = Batch(Launch(kernel, memory, stats, visibility), groups, shape)
            set_initial_registers(batch, arguments, geometry)
            Scheduler(program, batch, limit, partial(reporter.report, done)).run()
            batch.release()
            done += len(groups)
            reporter.report(done)
    stats.waves = done * waves_per_group
    for instruction, count in zip(kernel.instructions, program.executed, strict=True):
        if count:
            stats.opcodes[instruction.opcode] += count
            stats.executed_by_line[instruction.line] += count
    return stats


def _triple(sizes: Any) -> Any:
    return (sizes, 1, 1) if isinstance(sizes, numbers.Integral) else tuple(sizes)


def _check(kernel: Kernel, geometry: Geometry, lds_bytes: int, order: str) -> None:
    architecture, (grid, cluster, threads, _) = kernel.architecture, geometry
    wave32 = bool(kernel.descriptor.get("wavefront_size32", architecture.lanes == 32))
    modes = {name: kernel.descriptor.get(name, usual) for name, usual in FLOAT_MODES.items()}
    rules = (
        (order in ORDERS, f"order must be one of {', '.join(ORDERS)}, not {order!r}"),
        (len(grid) == 3 and min(grid) >= 0, f"the grid must be three sizes, none negative, not {grid}"),
        (0 < threads <= kernel.max_threads, f"it takes 1 to {kernel.max_threads} threads, not {threads}"),
        (0 <= lds_bytes <= architecture.lds_bytes, f"it needs {lds_bytes} bytes of LDS, of {architecture.lds_bytes}"),
        (wave32 == (architecture.lanes == 32), f"only waves of {architecture.lanes} lanes are emulated"),
        (modes == FLOAT_MODES, "the emulator always rounds to nearest even and keeps subnormals"),
        (kernel.cluster in (None, cluster), f"it was compiled for clusters of {kernel.cluster}, not {cluster}"),
        (cluster == (1, 1, 1) or architecture.name == "gfx1250", "only gfx1250 has clusters"),
        (
            min(cluster) > 0
            and math.prod(cluster) <= 16
            and not any(g % c for g, c in zip(grid, cluster, strict=False)),
            f"a cluster has 1 to 16 workgroups and divides the grid, but they are {cluster} and {grid}",
        ),
    )
    for holds, problem in rules:
        if not holds:
            raise EmulatorError(f"cannot launch {kernel.name} on {architecture.name}: {problem}")


def _clusters_per_batch(kernel: Kernel, shape: BatchShape) -> int:
    wave_bytes = 4 * kernel.architecture.lanes * max(kernel.descriptor.get("next_free_vgpr", 256), 1)
    waves = min(BATCH_REGISTER_BYTES // wave_bytes, MAX_BATCH_WAVES)
    return max(waves // (shape.waves_per_group * shape.groups_per_cluster), 1)


def _batches(geometry: Geometry, capacity: int, order: str, seed: int) -> Iterator[Array]:
    """The (x, y, z) of each batch's workgroups, cluster by cluster."""
    clusters = tuple(size // members for size, members in zip(geometry.grid, geometry.cluster, strict=True))
    within = np.stack(np.unravel_index(np.arange(math.prod(geometry.cluster)), geometry.cluster, "F"), axis=1)
    total, start = math.prod(clusters), 0
    random = np.random.default_rng(seed) if order == "shuffled" else None
    sequence = random.permutation(total) if random else range(total)
    while start < total:
        count = int(random.integers(1, min(capacity, -(-total // 2)) + 1)) if random else capacity
        chosen = np.asarray(sequence[start : start + (1 if order == "serial" else count)])
        corners = np.stack(np.unravel_index(chosen, clusters, "F"), axis=1) * geometry.cluster
        yield (corners[:, None] + within).reshape(-1, 3)
        start += len(chosen)


class _Reporter:
    def __init__(self, progress: Callable[[int, int], None] | None, total: int) -> None:
        self.progress, self.total = progress, total
        self.due, self.started = time.monotonic() + SECONDS_PER_REPORT, False

    def report(self, done: int) -> None:
        if self.progress and (time.monotonic() >= self.due or (self.started and done == self.total)):
            self.progress(done, self.total)
            self.due, self.started = time.monotonic() + SECONDS_PER_REPORT, True
