"""Candidate parameters where every wave copies, reads and multiplies."""

from collections.abc import Iterator
from itertools import islice, product

from roller.lowering.copies import WIDEST_ACCESS, LoadToShared
from roller.lowering.defaults.model import operand_bytes, stage_bytes
from roller.lowering.defaults.splits import with_splits
from roller.lowering.job import FACTOR_BLOCK, Job, Read, reads_of
from roller.lowering.matching import sets_of_sums, sides, sums_held, takes_scales
from roller.lowering.parameters import AUTOMATIC, Parameters, is_direct
from roller.lowering.target import MatrixInstruction, Target
from roller.ops.expr import known_factor, variables

# Each with its waves along m and n.
_TILES = ((256, 256, 2, 2), (256, 128, 2, 2), (128, 128, 2, 2), (64, 64, 2, 2), (32, 128, 1, 4), (16, 64, 1, 4))
_FMA_TILES = ((128, 128, 4, 2), (64, 64, 4, 2), (32, 32, 2, 2))
_OTHER_WAVES = ((4, 2), (4, 1), (2, 1), (1, 2), (1, 1))  # for tiles that the usual ones do not divide
_LINE_BYTES = 128  # of the caches
_MOST_LOADS_IN_A_LINE = 32
_OTHER_REGISTERS = 40
_MANY_SUMS = 256
_SMALL_TILE = 128 * 128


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
        is_slow_to_compile = 0 < target.longest_epilogue < mac_m * mac_n // tile.threads * len(job.values)
        if is_slow_to_compile and mac_m * mac_n > _SMALL_TILE and not asked.given:
            continue
        depth = asked.mac_k or (8 if is_fma else _depth(job, target, instruction, tile))
        if depth:
            yield from _scheduled(job, target, instruction, tile.completed(mac_k=depth))


def _scheduled(job: Job, target: Target, instruction: MatrixInstruction, tile: Parameters) -> Iterator[Parameters]:
    number, asked = tile.number, job.parameters
    sums = sums_held(job, tile)
    if sums == target.operand_registers and _is_asynchronous(target, instruction, asked) and _takes_two_stages(asked):
        # Unrolled, stages have fixed addresses. That pays where a step is short, or transposed reads need many.
        transposed = any(_runs_across_k(read) for side in sides(job.products[0]) for read in reads_of(side.data))
        if number("mac_k") == instruction.shape[2] or transposed:
            tile = tile.completed(unroll_k=2, stages=2)
    options = with_splits(tile, persistent=False)
    # Adding partial sums up needs some spare registers of their kind.
    yield from islice(options, 1) if 0 < target.operand_registers <= sums else options


def _is_asynchronous(target: Target, instruction: MatrixInstruction, asked: Parameters) -> bool:
    """Whether the operands are likely to go straight to shared memory."""
    paths = (asked.load_path_a, asked.load_path_b)
    can = any(isinstance(entry, LoadToShared) and entry.size_bytes == WIDEST_ACCESS for entry in target.copies)
    return can and all(dtype.bits != 6 for dtype in instruction.types) and "ViaVGPR" not in str(paths)


def _takes_two_stages(asked: Parameters) -> bool:
    staged = not any(is_direct(path) for path in (asked.load_path_a, asked.load_path_b))
    return staged and asked.prefetch is not False and not asked.prefetch_in_flight and asked.stages in (None, 2)


def _runs_across_k(read: Read) -> bool:
    place = read.place
    return "k" not in variables(place.row if place.memory.layout.transposed else place.col)


def _is_wanted(job: Job, target: Target, instruction: MatrixInstruction) -> bool:
    """The first instruction that takes the operands is the default. Others serve where parameters call for them."""
    asked, own = job.parameters, [side for product in job.products for side in sides(product)]
    if target.producer_waves and job.guard != 1:  # it shares a launch with waves that take roles
        return False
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
    if asked.swizzle_scale:  # a wave must have the lines of a swizzle tile
        lines = min(asked.swizzle_m or 64, 64), min(asked.swizzle_n or 64, 64)
        enough = [tile for tile in tiles if tile[0] // tile[2] >= lines[0] and tile[1] // tile[3] >= lines[1]]
        tiles = tiles if asked.mac_m or asked.mac_n else enough or tiles
    misfits = [size and size % (32 * 2) for size in (asked.mac_m, asked.mac_n)]
    if (waves := asked.number("workgroup_size_x") // target.wave_size) & (waves - 1):
        tiles = [(mac_m // waves_m * waves, mac_n, waves, waves_n) for mac_m, mac_n, waves_m, waves_n in tiles]
    if (waves := asked.number("workgroup_size_y")) & (waves - 1):
        tiles = [(mac_m, mac_n // waves_n * waves, waves_m, waves) for mac_m, mac_n, waves_m, waves_n in tiles]
    if any(misfits):
        tiles += [(size, size, *waves) for size, waves in product((64, 128), _OTHER_WAVES)]
    return tiles


def _depth(job: Job, target: Target, instruction: MatrixInstruction, tile: Parameters) -> int:
    """Whole cache lines of every row, as far as shared memory and the registers allow; 0 if the tile is too large."""
    asked, number = job.parameters, tile.number
    is_asynchronous = _is_asynchronous(target, instruction, asked)
    stages = asked.stages or (number("prefetch_in_flight") + 1 if is_asynchronous or asked.ping_pong else 1)
    waves = (max(number("workgroup_size_x") // target.wave_size, 1), number("workgroup_size_y"))
    threads, lines, sharers = tile.threads, (number("mac_m"), number("mac_n")), number("workgroup_size_z")
    sums = sums_held(job, tile) * sets_of_sums(job, instruction)
    room = target.registers_beside(sums, threads * number("workgroups_per_cu"))
    operands = zip(operand_bytes(job), lines, waves, strict=True)
    held = (
        sum(max(stored, taken) * extent / sharing for (stored, taken), extent, sharing in operands) / target.wave_size
    )

    pads = filter(all, filter(None, (asked.pad_a, asked.pad_b)))
    padding = max((1 if AUTOMATIC in (run, pad) else pad / run for run, pad in pads), default=0)  # at most

    def fits(depth: int) -> bool:
        stage = stage_bytes(job, tile.completed(mac_k=depth))
        passing = 0 if is_asynchronous else number("prefetch_in_flight") * stage / threads
        registers = (held * depth / sharers + passing) / 4 + _OTHER_REGISTERS
        return stage * (1 + padding) * stages * number("workgroups_per_cu") <= target.shared_bytes and registers <= room

    narrowest = min(x.dtype.bits for side in sides(job.products[0]) for x in (side.data.inputs or (side.data,))[:1])
    least = instruction.shape[2] * sharers
    depth = 1 << (_LINE_BYTES * 8 // narrowest).bit_length() - 1
    depth = min(depth, FACTOR_BLOCK) if job.products[0].factor else depth
    if len(job.products) > 2 and sums > _MANY_SUMS:  # a longer step of so many multiplies takes LLVM half a minute
        depth = min(depth, _LINE_BYTES // 2)
    # Where K may end within a vector, loads are narrower, and a step of the usual depth would have very many.
    depth = max(min(depth, _MOST_LOADS_IN_A_LINE * (known_factor(job.size("k")) or depth)), least)
    while depth > least and not fits(depth):
        depth //= 2
    return depth if fits(depth) or asked.mac_m or asked.mac_n or max(lines) <= 64 else 0
