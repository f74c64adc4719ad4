"""A model of how long a product takes, in clocks: the slowest of the matrix units, the caches and memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, hypot, sqrt

from roller.lowering.job import Job, Read, Value, reads_of
from roller.lowering.matching import constant_in_blocks, sides, sums_held
from roller.lowering.parameters import Parameters, is_direct
from roller.lowering.passes.stream_k import STORE_BYTES_PER_CLOCK, most_sharers, sharers_at_once
from roller.lowering.rewrites.operands import block_of
from roller.lowering.target import MatrixInstruction, Target
from roller.ops.expr import Index, round_up

ROW_STEP = 8  # no tile is thinner, so all rows up to a multiple of it get one answer
FEW_ROWS = 64  # with no more rows or columns than this, reading the weights is all the work

_CACHE_BYTES_PER_CLOCK = 40  # from L2, for each compute unit while all are busy
_MEMORY_BYTES_PER_CLOCK = 24  # that one compute unit can draw
_SHARED_BYTES_PER_CLOCK = 128
_CACHE_BYTES = 24 << 20  # that stay in L2 beside the results
_TILE_CLOCKS = 600  # to start and finish a tile, besides its stores
_GATHER_CLOCKS = 2000  # to store partial sums and count in, besides their bytes
_LOAD_CLOCKS = 500  # for each round of loads of them
_CLUSTER_CLOCKS = 700  # for its workgroups to start and end together
_MISSING_BYTES_PER_CLOCK = 950  # that all copy engines together make up for lines outside their tensors
_FACTOR_CLOCKS = 1 / 32  # for each thread and column; counted from its loads, not measured
_EMPTY_TILE_COST = 1.1  # a box outside its tensor is slow to fill, and holds up its whole cluster
_FEW_WAVES, _SCRATCH_COST = 4, 1.15  # with more waves of tiles, a split K's scratch is not worth a small gain
_WIDENED_PER_CLOCK = 32  # values, for each compute unit
_WIDENED_BESIDE_UNIT = 45  # the same where the matrix unit runs in the background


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
    return a * (not is_direct(parameters.load_path_a)), b * (not is_direct(parameters.load_path_b))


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
        m = round_up(m, ROW_STEP)
        if job.parameters.batch_invariant:  # the same kernel for any number of rows
            batch, m = 1, 128
        return cls(job, target, units, batch, max(value(job.groups[1]), 1) if job.groups else 1, m, n, k)


def _step_clocks(job: Job, target: Target, instruction: MatrixInstruction, parameters: Parameters) -> float:
    """For one tile along k, of the compute unit that runs it."""
    number = parameters.number
    mac_m, mac_n, mac_k = (number(f"mac_{axis}") for axis in "mnk")
    columns = ("a" if parameters.swap_operands else "b") if instruction.reads_shared else ""
    converted_first = "ab" if parameters.rewrite_operands == "all" else columns
    a_bytes, b_bytes = (own[side in converted_first] for side, own in zip("ab", operand_bytes(job), strict=True))
    waves = parameters.threads // target.wave_size
    resident = waves * number("workgroups_per_cu")
    multiplying = mac_m * mac_n * len(job.products) / instruction.rate
    if instruction.name == "fma":  # each lane reads its own rows and columns
        values = sqrt(mac_m * mac_n * parameters.threads) * 2 * len(job.products)
        multiplying = max(multiplying, values * 4 / _SHARED_BYTES_PER_CLOCK)
    sizes = {side: size for side, size in (("a", mac_m), ("b", mac_n)) if side not in converted_first}
    operands = {(side, getattr(product, side)) for side in sizes for product in job.products}
    widened = sum(sizes[side] for side, operand in operands if not isinstance(operand, Read))
    fetched = mac_m * a_bytes / number("workgroup_cluster_size_y") + mac_n * b_bytes / number(
        "workgroup_cluster_size_x"
    )
    fetching = fetched / _CACHE_BYTES_PER_CLOCK
    if not instruction.reads_shared:
        widening = widened / _WIDENED_PER_CLOCK * (1.5 if resident <= 4 else 1)
        slowest = max(busy := multiplying * max(4 / resident, 1), widening, fetching)
        return mac_k * (slowest + 0.1 * (busy + widening + fetching - slowest)) + 20
    if widened:
        widened *= max(instruction.types[0].bits // 16, 1)  # 16-bit values are made in pairs
        working = _widening_clocks(instruction, multiplying, widened, resident // 4) + 0.045 * fetching
        return mac_k * working + 20 / number("workgroups_per_cu") + 12.5 * waves
    if instruction.promote_every:  # the unit idles while sums move to fp32, unless another group can run
        groups_per_step = mac_m * mac_n * len(job.products) / instruction.shape[0] / instruction.shape[1]
        multiplying *= 2 if resident <= 4 else 1 + 0.5 / groups_per_step
    busy = multiplying * max(1, (instruction.shape[1] + 64) / (2 * instruction.shape[1]))  # with its reads
    working = max(busy * (1.1 if resident <= 4 else 1), 0.8 * fetching) + 0.03 * fetching
    return mac_k * working + 20 / number("workgroups_per_cu")


def factor_changes_by_column(job: Job, instruction: MatrixInstruction, parameters: Parameters) -> bool:
    """Then each thread of an asynchronous unit loads one for every fourth column."""
    factor, axis = job.products[0].factor, "m" if parameters.swap_operands else "n"
    columns = parameters.number(f"mac_{axis}")
    return factor is not None and instruction.reads_shared and not constant_in_blocks(factor, columns, axis)


def _widening_clocks(instruction: MatrixInstruction, multiplying: float, lines: int, warpgroups: int) -> float:
    """For one value of k, where the waves that multiply also widen so many lines. The two overlap only in part."""
    widening = lines / _WIDENED_BESIDE_UNIT
    if warpgroups == 1:
        return 1.1 * multiplying + 1.45 * widening
    shared = 1.11 if warpgroups == 2 else 1
    if instruction.promote_every:
        return shared * hypot(1.02 * multiplying, 1.14 * widening)
    return shared * max(0.61 * multiplying + widening, 0.82 * multiplying)


class Candidate:
    """A job with its parameters. What holds for all sizes is worked out once, since each new size rates them all."""

    def __init__(self, job: Job, target: Target, instruction: MatrixInstruction, parameters: Parameters) -> None:
        number = parameters.number
        self.parameters, self.has_roles = parameters, instruction.reads_shared
        self.tile = mac_m, mac_n, mac_k = number("mac_m"), number("mac_n"), number("mac_k")
        self.cluster = number("workgroup_cluster_size_x"), number("workgroup_cluster_size_y")
        self.splits, self.is_crowded = number("split_k"), number("workgroups_per_cu") > 1
        self.step = _step_clocks(job, target, instruction, parameters)
        if factor_changes_by_column(job, instruction, parameters):
            self.step += _FACTOR_CLOCKS * parameters.threads * (mac_m if parameters.swap_operands else mac_n)
        (self.a_bytes, _), (self.b_bytes, _) = operand_bytes(job)
        # Rows that an earlier kernel converts go on to the end of their tile.
        a = job.products[0].a
        lacks_rows = self.has_roles and not job.groups and isinstance(a, Read) and "m" not in dict(a.place.ends)
        self.missing_row_clocks = lacks_rows * mac_k * self.a_bytes / _MISSING_BYTES_PER_CLOCK
        self.sums, self.sharers_at_once = sums_held(job, parameters), sharers_at_once(job, parameters)
        self.sum_clocks = mac_m * mac_n * 4 * len(job.products) * number("workgroup_size_z") / STORE_BYTES_PER_CLOCK
        stored_bytes = mac_m * mac_n * sum(write.value.dtype.bits for write in job.writes if write.place.axes) / 8
        self.finishing = _TILE_CLOCKS + stored_bytes / STORE_BYTES_PER_CLOCK
        self.finishing += (200 + self.sum_clocks) * (number("workgroup_size_z") > 1)
        if self.has_roles:  # its pipeline runs dry between tiles
            self.finishing += _TILE_CLOCKS * (3 if job.groups else 1)

    def _gathering(self, sharers: float) -> float:
        if sharers <= 1:
            return 0
        return _GATHER_CLOCKS + _LOAD_CLOCKS * ceil(sharers / self.sharers_at_once) + (sharers + 1) * self.sum_clocks

    def _streaming_cost(self, waves: float) -> float:
        """The factor for Stream-K's bookkeeping and its uneven ends, with so many tiles for each compute unit."""
        cuts_last_wave = self.parameters.stream_k == "last_wave" and waves > 1
        if self.has_roles and self.tile[0] > FEW_ROWS and waves < 2:
            return 1.02 + 0.2 * self.is_crowded
        is_cheap = not self.has_roles or (cuts_last_wave and self.sums >= 128)
        return ((1.03 if cuts_last_wave else 1.1) + 0.2 * self.is_crowded) * (1 if is_cheap else 1.045)

    def least_clocks(self, problem: Problem) -> float:
        """A quick bound on `clocks` from below: the steps of all tiles, shared out evenly."""
        mac_m, mac_n, mac_k = self.tile
        steps = ceil(problem.m / mac_m) * ceil(problem.n / mac_n) * ceil(problem.k / mac_k)
        return problem.batch * steps * self.step / problem.units

    def clocks(self, problem: Problem) -> float:
        (mac_m, mac_n, mac_k), (cluster_m, cluster_n) = self.tile, self.cluster
        mode, splits, finishing, units = self.parameters.stream_k, self.splits, self.finishing, problem.units
        groups, streams = min(problem.groups, problem.m), self.parameters.streams
        row_tiles = ceil(problem.m / mac_m) if problem.groups == 1 else max(problem.m / mac_m + groups / 2, groups)
        col_tiles, steps = ceil(problem.n / mac_n), ceil(problem.k / mac_k)
        tiles = problem.batch * ceil(row_tiles / cluster_m) * cluster_m * ceil(col_tiles / cluster_n) * cluster_n
        working = units if streams else min(tiles * splits, units)
        step = max(self.step, (mac_m - problem.m / row_tiles) * working * self.missing_row_clocks)
        traffic = problem.batch * problem.k * (problem.m * self.a_bytes + groups * problem.n * self.b_bytes)
        if not streams:
            tail, rounds = finishing + self._gathering(splits), ceil(tiles * splits / units)
            # Workgroups that share a compute unit cover one another's pauses, and pair up even when there are few.
            pairs = self.has_roles and self.is_crowded
            total = max(rounds, 2 * pairs) * ceil(steps / splits) * step
            total += tail * (1 + (rounds - 1) * (0.3 if pairs else 1))
            total *= _SCRATCH_COST if splits > 1 and tiles > _FEW_WAVES * units else 1
        else:
            modes = {"standard": tiles, "last_wave": tiles % units}
            streamed = modes.get(str(mode), min(tiles, tiles % units + units))
            least = ceil(steps / most_sharers(self.parameters)) if mode == "last_wave" else 1
            share = max(ceil(streamed * steps / units), least)
            straddles = bool(steps % share)  # then a workgroup has sums for two tiles
            working = min(ceil(tiles * steps / share), units)
            tail = finishing + self._gathering(ceil(steps / share) + straddles)
            total = (tiles - streamed) / units * (steps * step + finishing) + share * step + tail
            is_lean = self.has_roles and mac_m > FEW_ROWS
            total += straddles * self._gathering(2) * (0.65 if is_lean else 1)
            total *= self._streaming_cost(tiles / units)
            if traffic > _CACHE_BYTES:  # workgroups that read the same operands no longer do so at the same time
                again = streamed * problem.k * (mac_m * self.a_bytes * (problem.m > mac_m) + mac_n * self.b_bytes)
                traffic = max(traffic, again * (0.42 if is_lean else 0.5))
        if self.has_roles and cluster_m * cluster_n > 1:
            total *= _EMPTY_TILE_COST if ceil(row_tiles) % cluster_m or col_tiles % cluster_n else 1
            total += _CLUSTER_CLOCKS
        reading = traffic / min(problem.target.bytes_per_clock, working * _MEMORY_BYTES_PER_CLOCK)
        return max(total, reading + tail) + (0.07 if self.has_roles else 0.05) * min(total, reading)
