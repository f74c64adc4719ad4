"""Candidate parameters where the matrix unit reads shared memory, and producer waves feed it."""

from collections.abc import Iterator

from roller.lowering.defaults.model import stage_bytes
from roller.lowering.defaults.splits import with_splits
from roller.lowering.job import Job, Read
from roller.lowering.parameters import Parameters
from roller.lowering.target import MatrixInstruction, Target

_WIDTHS = (16, 32, 64, 128, 256)
_STAGE_BYTES = 20 * 1024  # below this, a stage's signals cost more than its data


def role_candidates(
    job: Job, target: Target, instruction: MatrixInstruction, given: Parameters
) -> Iterator[Parameters]:
    swapped = bool(given.swap_operands)
    rows, cols = "nm" if swapped else "mn"
    first, second = (not isinstance(getattr(job.products[0], side), Read) for side in ("ba" if swapped else "ab"))
    # What must be widened goes through registers, as the instruction's rows. If both must, that is B, the weights.
    if (
        job.parameters.swap_operands is None
        and (second and not (first and swapped))
        and not (given.wave_m and job.parameters.wave_m)
    ):
        return
    width = instruction.shape[1]
    widest = (128 if instruction.promote_every else 256) // len(job.products)
    asked = getattr(job.parameters, f"mac_{cols}")
    for extent in [asked] if asked else _WIDTHS:
        fitting = extent if extent <= widest or extent & (extent - 1) else widest
        if width != fitting and not getattr(job.parameters, f"wave_{cols}"):
            continue
        for groups, repeats in ((2, 1), (2, 2), (1, 1)):
            if (repeats * extent * len(job.products) > 256 and not asked) or (repeats > 1 and extent < 128):
                continue
            sizes = (
                {"workgroup_size_x": 32, "workgroup_size_y": 4 * groups}
                if swapped
                else {"workgroup_size_x": 128 * groups, "workgroup_size_y": 1}
            )
            tile = given.completed(**sizes, **{f"mac_{rows}": 64 * groups * repeats, f"mac_{cols}": extent})
            yield from _pipelined(job, target, instruction, tile, "a" if swapped else "b")


def _pipelined(
    job: Job, target: Target, instruction: MatrixInstruction, tile: Parameters, in_shared: str
) -> Iterator[Parameters]:
    depth = 4 * instruction.shape[2]
    while (
        stage_bytes(job, tile.completed(mac_k=2 * depth), in_shared) <= 2 * _STAGE_BYTES
        and depth < 256
        and stage_bytes(job, tile.completed(mac_k=depth), in_shared) < _STAGE_BYTES
    ):
        depth *= 2
    tile = tile.completed(mac_k=depth, workgroup_mapping_dim=0, workgroup_mapping_value=8)
    sharing = "workgroup_cluster_size_y" if in_shared == "a" else "workgroup_cluster_size_x"
    clusters = [tile]
    if (
        not (tile.workgroup_cluster_size_x or tile.workgroup_cluster_size_y)
        and tile.number("mac_m") * tile.number("mac_n") >= 128 * 128
    ):
        clusters.append(tile.completed(**{sharing: 2}))
    for clustered in clusters:
        yield from with_splits(clustered, persistent=True)
