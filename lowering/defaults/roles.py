"""Candidate parameters where the matrix unit reads shared memory, and producer waves feed it."""

from collections.abc import Iterator

from roller.lowering.defaults.model import operand_bytes, stage_bytes
from roller.lowering.defaults.splits import with_splits
from roller.lowering.job import FACTOR_BLOCK, Job, Read
from roller.lowering.parameters import Parameters
from roller.lowering.target import MatrixInstruction, Target

_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_SPLITS = (2, 3, 4, 5, 6, 8)
_THIN = 16
_NARROW = 64  # with no more columns than this, registers allow more warpgroups
# A larger stage leaves too few of them; a much smaller one spends its time on signals.
_STAGE_BYTES, _NARROW_STAGE_BYTES = 36 * 1024, 50 * 1024


def role_candidates(
    job: Job, target: Target, instruction: MatrixInstruction, given: Parameters
) -> Iterator[Parameters]:
    swapped, asked = bool(given.swap_operands), job.parameters
    rows, cols = "nm" if swapped else "mn"
    first, second = (not isinstance(getattr(job.products[0], side), Read) for side in ("ba" if swapped else "ab"))
    # What must be widened goes through registers, as the instruction's rows. If both must, that is B, the weights.
    if asked.swap_operands is None and second and not (first and swapped) and not asked.wave_m:
        return
    widest = (128 if instruction.promote_every else 256) // len(job.products)
    own_extent = getattr(asked, f"mac_{cols}")
    is_free = not any(name.startswith(("mac_", "workgroup_size_")) for name in asked.given)
    takes_odd = swapped != job.writes[0].place.memory.layout.transposed  # not along the output's lines
    for extent in (
        [own_extent] if own_extent else (x for x in _WIDTHS if not x & (x - 1) or (x <= widest and takes_odd))
    ):
        fitting = extent if extent <= widest or extent & (extent - 1) else widest
        if instruction.shape[1] != fitting and not getattr(asked, f"wave_{cols}"):
            continue
        for groups, repeats, copies in _arrangements(extent * len(job.products), first):
            if first and is_free and _would_spill(instruction, extent * len(job.products), groups * copies):
                continue
            x, y = (32, 4 * groups) if swapped else (128 * groups, 1)
            sizes = {"workgroup_size_x": x, "workgroup_size_y": y, "workgroup_size_z": copies if copies > 1 else None}
            tile = given.completed(**sizes, **{f"mac_{rows}": 64 * groups * repeats, f"mac_{cols}": extent})
            yield from _pipelined(job, instruction, tile, "a" if swapped else "b")
            is_smallest = tile.threads == instruction.threads and tile.number(f"mac_{rows}") == 64
            if first and is_smallest and (sharing := _sharers(job, extent, swapped)):
                crowded = tile.completed(workgroups_per_cu=sharing)
                yield from _pipelined(job, instruction, crowded, "a" if swapped else "b")


def _would_spill(instruction: MatrixInstruction, columns: int, warpgroups: int) -> bool:
    """Of a tile that widens an operand, and so holds it beside the sums and those that are being promoted."""
    return bool(instruction.promote_every) and (columns, warpgroups) in ((48, 4), (64, 4), (256, 1))


def _sharers(job: Job, columns: int, swapped: bool) -> int:
    """How many small workgroups fit a compute unit, if that is worth rating.

    The hardware then balances groups of rows. Equal tiles do better without, since it deals the first ones unevenly.
    """
    asked = job.parameters
    copies_by_lanes = asked.rewrite_operands is False or any("path" in name for name in asked.given)
    if not job.groups or columns > _THIN or len(job.products) > 1 or copies_by_lanes or asked.stages or asked.mac_k:
        return 0
    stored_bytes = operand_bytes(job)[swapped][0]
    return 5 if columns < _THIN and stored_bytes < 0.6 else 4


def _arrangements(columns: int, widens: bool) -> list[tuple[int, int, int]]:
    """Warpgroups along the rows, the instructions that each repeats along them, and warpgroups along k."""
    found = [(2, 1, 1), (1, 1, 1)] + [(2, 2, 1)] * (columns == 128 and not widens)
    found += [(3, 1, 1)] * (columns == 160 and widens)
    if columns <= _NARROW:
        found += [(1, 1, 2)] + [(1, 1, 4), (2, 1, 2), (3, 1, 1), (4, 1, 1)] * widens
    return found


def _pipelined(job: Job, instruction: MatrixInstruction, tile: Parameters, in_shared: str) -> Iterator[Parameters]:
    least = 4 * instruction.shape[2] * tile.number("workgroup_size_z")
    many = tile.threads * tile.number("workgroups_per_cu") > 256  # then each has registers for a shorter step only
    longest = FACTOR_BLOCK if job.products[0].factor else 128 if many else 256
    deepest = min(longest, (8 if many else 16) * instruction.shape[2]) * tile.number("workgroup_size_z")
    depths = (x for x in (512, 256, 128, 64) if least <= x <= deepest)
    most = _NARROW_STAGE_BYTES if tile.number("mac_m" if in_shared == "a" else "mac_n") <= _NARROW else _STAGE_BYTES
    depth = next((x for x in depths if stage_bytes(job, tile.completed(mac_k=x), in_shared) <= most), least)
    # Groups of rows share no weights, so bands of them would only scatter the tiles that are empty.
    # Where the model chooses a thin tile, rows are few, and the plainest order is the quickest to work out.
    any_rows = job.parameters.mac_m or job.parameters.batch_invariant
    is_thin = tile.number("mac_m") <= _NARROW and not job.groups and not any_rows
    band = 1 if job.groups or is_thin else 8
    tile = tile.completed(mac_k=depth, workgroup_mapping_dim=int(is_thin), workgroup_mapping_value=band)
    clusters = [tile]
    shared_lines = tile.number("mac_m" if in_shared == "a" else "mac_n")
    sums = tile.number("mac_m") * tile.number("mac_n") * len(job.products)
    is_large = sums >= 128 * 128 and not shared_lines & (shared_lines - 1)
    if is_large and not (tile.workgroup_cluster_size_x or tile.workgroup_cluster_size_y):
        clusters.append(tile.completed(**{f"workgroup_cluster_size_{'y' if in_shared == 'a' else 'x'}": 2}))
    for clustered in clusters:
        yield from with_splits(clustered, tile.number("workgroups_per_cu") == 1, _SPLITS)
