"""A model of how long a product takes, in clocks: the slowest of the matrix units, the caches and memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

from roller.lowering.job import Job, Read, Value, reads_of
from roller.lowering.matching import sides
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.operands import block_of
from roller.lowering.target import MatrixInstruction, Target
from roller.ops.expr import Index

_CACHE_BYTES_PER_CLOCK = 40  # from L2, for each compute unit while all are busy
_MEMORY_BYTES_PER_CLOCK = 24  # that one compute unit can draw
_TILE_CLOCKS = 600  # to start and finish a tile, besides its stores
_STORE_BYTES_PER_CLOCK = 48
_GATHER_CLOCKS = 3000  # to count in and add up partial sums, besides their bytes
_WIDENED_PER_CLOCK = 32  # values, for each compute unit


def _bytes_per_value(*values: Value | None) -> float:
    return sum(x.dtype.bits / 8 / block_of(x) for x in reads_of(*values) if "k" in x.place.axes)


@lru_cache(1024)
def operand_bytes(job: Job) -> tuple[tuple[float, float], ...]:
    """For each value of a and of b: the bytes that it takes in memory, and as the matrix unit takes it."""
    found = []
    for own in zip(*map(sides, job.products), strict=True):
        distinct = dict.fromkeys(own)
        stored = _bytes_per_value(*(x for side in distinct for x in side))
        found.append((stored, sum(side.data.dtype.bits / 8 for side in distinct)))
    return tuple(found)


def staged_bytes(job: Job, parameters: Parameters, in_shared: str = "") -> tuple[float, float]:
    """For each value of a and of b, the bytes that pass through shared memory."""
    a, b = (
        taken if side == in_shared else stored for side, (stored, taken) in zip("ab", operand_bytes(job), strict=True)
    )
    return a * (not str(parameters.load_path_a).endswith("ToVGPR")), b * (
        not str(parameters.load_path_b).endswith("ToVGPR")
    )


def stage_bytes(job: Job, parameters: Parameters, in_shared: str = "") -> int:
    a, b = staged_bytes(job, parameters, in_shared)
    return int((a * parameters.number("mac_m") + b * parameters.number("mac_n")) * parameters.number("mac_k"))


@dataclass(frozen=True)
class Problem:
    job: Job
    target: Target
    units: int
    batch: int
    groups: int
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, job: Job, target: Target, value: Callable[[Index], int], units: int) -> "Problem":
        batch, m, n, k = (max(value(job.size(axis)), 1) for axis in "bmnk")
        if job.parameters.batch_invariant:  # the same kernel for any number of rows
            batch, m = 1, 128
        return cls(job, target, units, batch, max(value(job.groups[1]), 1) if job.groups else 1, m, n, k)


def clocks(problem: Problem, instruction: MatrixInstruction, parameters: Parameters) -> float:
    job, number = problem.job, parameters.number
    mac_m, mac_n, mac_k = (number(f"mac_{axis}") for axis in "mnk")
    cluster_m, cluster_n = number("workgroup_cluster_size_x"), number("workgroup_cluster_size_y")
    filled_groups = min(problem.groups, problem.m)
    row_tiles = (
        ceil(problem.m / mac_m) if problem.groups == 1 else max(problem.m / mac_m + filled_groups / 2, filled_groups)
    )
    tiles = problem.batch * ceil(row_tiles / cluster_m) * cluster_m * ceil(problem.n / mac_n / cluster_n) * cluster_n
    columns = ("a" if parameters.swap_operands else "b") if instruction.reads_shared else ""
    a_bytes, b_bytes = (
        stored if side != columns else taken for side, (stored, taken) in zip("ab", operand_bytes(job), strict=True)
    )
    waves = parameters.threads // problem.target.wave_size
    resident = waves * number("workgroups_per_cu")

    product = job.products[0]
    busy = mac_m * mac_n * len(job.products) / instruction.rate * max(4 / resident, 1)
    widened = sum(
        size
        for side, size in (("a", mac_m), ("b", mac_n))
        if side != columns and not isinstance(getattr(product, side), Read)
    )
    widening = widened * len(job.products) / _WIDENED_PER_CLOCK * (1.5 if resident <= 4 else 1)
    fetching = (mac_m * a_bytes / cluster_n + mac_n * b_bytes / cluster_m) / _CACHE_BYTES_PER_CLOCK
    slowest = max(busy, widening, fetching)
    step = mac_k * (slowest + 0.1 * (busy + widening + fetching - slowest)) + 20
    steps = ceil(problem.k / mac_k)

    stored_bytes = mac_m * mac_n * sum(write.value.dtype.bits for write in job.writes if write.place.axes) / 8
    finishing = _TILE_CLOCKS + stored_bytes / _STORE_BYTES_PER_CLOCK
    sum_bytes = mac_m * mac_n * 4 * len(job.products) / _STORE_BYTES_PER_CLOCK
    splits = number("split_k")
    if parameters.stream_k in (None, "none"):
        working = min(tiles * splits, problem.units)
        gathering = (_GATHER_CLOCKS + (splits + 1) * sum_bytes) * (splits > 1)
        total = ceil(tiles * splits / problem.units) * (ceil(steps / splits) * step + finishing + gathering)
    else:
        working = problem.units
        sharers = ceil(min(working / tiles, steps)) + 1
        total = (
            ceil(tiles * steps / working) * step
            + (tiles // working + 1) * finishing
            + 2 * _GATHER_CLOCKS
            + (sharers + 2) * sum_bytes
        )
        total *= 1.03  # neighbours no longer read the same operands at the same time
    (a_stored, _), (b_stored, _) = operand_bytes(job)
    traffic = problem.batch * problem.k * (problem.m * a_stored + filled_groups * problem.n * b_stored)
    reading = traffic / min(problem.target.bytes_per_clock, working * _MEMORY_BYTES_PER_CLOCK)
    tail = finishing + (_GATHER_CLOCKS if splits > 1 or parameters.stream_k not in (None, "none") else 0)
    return max(total, reading + tail) + 0.05 * min(total, reading)
