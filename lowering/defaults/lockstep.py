"""Candidate parameters where every wave copies, reads and multiplies."""

from collections.abc import Iterator
from itertools import islice, product

from roller.lowering.copies import WIDEST_ACCESS, LoadToShared
from roller.lowering.defaults.model import operand_bytes, stage_bytes
from roller.lowering.defaults.splits import with_splits
from roller.lowering.job import Job
from roller.lowering.matching import sides, takes_scales
from roller.lowering.parameters import Parameters
from roller.lowering.target import MatrixInstruction, Target

# Each with its waves along m and n.
_TILES = ((256, 256, 2, 2), (256, 128, 2, 2), (128, 128, 2, 2), (64, 64, 2, 2), (32, 128, 1, 4), (16, 64, 1, 4))
_FMA_TILES = ((64, 64, 4, 2), (32, 32, 2, 2))
_OTHER_WAVES = ((4, 2), (4, 1), (2, 1), (1, 2), (1, 1))  # for tiles that the usual ones do not divide
_LINE_BYTES = 128  # of the caches
_OTHER_REGISTERS = 56


def lockstep_candidates(
    job: Job, target: Target, instruction: MatrixInstruction, given: Parameters
) -> Iterator[Parameters]:
    asked, is_fma = job.parameters, instruction.name == "fma"
    # A lane holds neighbours along the instruction's rows, so those should run along the output's memory.
    along_n = not job.writes[0].place.memory.layout.transposed
    square = instruction.shape[0] == instruction.shape[1]
    if asked.swap_operands is None and (square or not asked.wave_m) and given.swap_operands != (along_n and not is_fma):
        return
    if not _is_wanted(job, target, instruction):
        return
    for mac_m, mac_n, waves_m, waves_n in _tiles(asked, target, is_fma):
        tile = given.completed(
            mac_m=mac_m,
            mac_n=mac_n,
            workgroup_size_x=waves_m * target.wave_size,
            workgroup_size_y=waves_n,
            workgroup_mapping_dim=0,
            workgroup_mapping_value=4,
            workgroup_remap_xcc=target.chiplets > 1,
            unroll_k=asked.prefetch_in_flight,  # sets of registers take turns without moves only in a loop that long
        )
        depth = asked.mac_k or (8 if is_fma else _depth(job, target, instruction, tile))
        if depth:
            yield from _scheduled(job, target, instruction, tile.completed(mac_k=depth))


def _scheduled(job: Job, target: Target, instruction: MatrixInstruction, tile: Parameters) -> Iterator[Parameters]:
    number, asked = tile.number, job.parameters
    threads = number("workgroup_size_x") * number("workgroup_size_y")
    sums = number("mac_m") * number("mac_n") * len(job.products) // threads
    # With one wave on each matrix unit, a step of one instruction is too short to pay for moving LDS addresses on.
    is_short = target.holds_apart(sums, threads) and number("mac_k") == instruction.shape[2] and instruction.block
    if is_short and asked.prefetch is not False and asked.stages in (None, 2) and sums == target.operand_registers:
        tile = tile.completed(unroll_k=2)
    options = with_splits(tile, persistent=False)
    # Adding partial sums up needs some spare registers of their kind.
    yield from islice(options, 1) if 0 < target.operand_registers <= sums else options


def _is_wanted(job: Job, target: Target, instruction: MatrixInstruction) -> bool:
    """The first instruction that takes the operands is the default. Others serve where parameters call for them."""
    asked, own = job.parameters, sides(job.products[0])
    if instruction.name == "fma":
        exact = (entry for entry in target.matrix[:-1] if entry.significant_bits == 24)
        return asked.wave_k == 1 or not any(entry.types == instruction.types for entry in exact)
    fitting = (x for x in target.matrix if x.types == instruction.types and all(takes_scales(x, side) for side in own))
    first = next(fitting, instruction)
    misfit = asked.mac_k and asked.mac_k % first.shape[2]
    return instruction.shape == first.shape or bool(asked.wave_m or asked.wave_n or asked.wave_k or misfit)


def _tiles(asked: Parameters, target: Target, is_fma: bool) -> list[tuple[int, int, int, int]]:
    tiles = list(_FMA_TILES if is_fma else _TILES)
    if asked.ping_pong or (target.wave_size == 32 and not is_fma):
        eight_waves = [(mac_m, mac_n, 4, 2) for mac_m, mac_n, *_ in tiles[:4]]
        tiles = eight_waves if asked.ping_pong else eight_waves[:2] + tiles[2:]
    misfits = [size and size % (32 * 2) for size in (asked.mac_m, asked.mac_n)]
    if any(misfits):
        tiles += [(size, size, *waves) for size, waves in product((64, 128), _OTHER_WAVES)]
    return tiles


def _depth(job: Job, target: Target, instruction: MatrixInstruction, tile: Parameters) -> int:
    """Whole cache lines of every row, as far as shared memory and the registers allow; 0 if the tile is too large."""
    asked, number = job.parameters, tile.number
    is_asynchronous = LoadToShared(WIDEST_ACCESS).label in (entry.label for entry in target.copies) and not any(
        dtype.bits == 6 or "ViaVGPR" in str(path)
        for dtype, path in zip(instruction.types, (asked.load_path_a, asked.load_path_b), strict=True)
    )
    stages = asked.stages or (number("prefetch_in_flight") + 1 if is_asynchronous or asked.ping_pong else 1)
    waves = (max(number("workgroup_size_x") // target.wave_size, 1), number("workgroup_size_y"))
    threads, lines = number("workgroup_size_x") * waves[1], (number("mac_m"), number("mac_n"))
    room = target.registers_beside(
        lines[0] * lines[1] * len(job.products) // threads, threads * number("workgroups_per_cu")
    )
    operands = zip(operand_bytes(job), lines, waves, strict=True)
    held = (
        sum(max(stored, taken) * extent / sharing for (stored, taken), extent, sharing in operands) / target.wave_size
    )

    def fits(depth: int) -> bool:
        stage = stage_bytes(job, tile.completed(mac_k=depth))
        registers = (held * depth + (0 if is_asynchronous else stage / threads)) / 4 + _OTHER_REGISTERS
        return stage * stages * number("workgroups_per_cu") <= target.shared_bytes and registers <= room

    narrowest = min(x.dtype.bits for side in sides(job.products[0]) for x in (side.data.inputs or (side.data,))[:1])
    depth = max(1 << (_LINE_BYTES * 8 // narrowest).bit_length() - 1, instruction.shape[2])
    while depth > instruction.shape[2] and not fits(depth):
        depth //= 2
    return depth if fits(depth) or asked.mac_m or asked.mac_n or max(lines) <= 64 else 0
