"""Candidate parameters where every wave copies, reads and multiplies."""

from collections.abc import Iterator

from roller.lowering.defaults.model import stage_bytes
from roller.lowering.defaults.splits import with_splits
from roller.lowering.job import Job
from roller.lowering.parameters import Parameters
from roller.lowering.target import MatrixInstruction, Target

_TILES = ((256, 256, 2, 2), (128, 128, 2, 2), (64, 64, 2, 2), (32, 128, 1, 4), (16, 64, 1, 4))  # with waves along m, n
_FMA_TILES = ((64, 64, 4, 2), (32, 32, 2, 2))


def lockstep_candidates(
    job: Job, target: Target, instruction: MatrixInstruction, given: Parameters
) -> Iterator[Parameters]:
    asked, is_fma = job.parameters, instruction.name == "fma"
    # A lane holds neighbours along the instruction's rows, so those should run along the output's memory.
    along_n = not job.writes[0].place.memory.layout.transposed
    square = instruction.shape[0] == instruction.shape[1]
    if asked.swap_operands is None and (square or not asked.wave_m) and given.swap_operands != (along_n and not is_fma):
        return
    if (
        is_fma
        and asked.wave_k != 1
        and len(target.matrix) > 1
        and any(other.types == instruction.types and other.significant_bits == 24 for other in target.matrix[:-1])
    ):
        return
    if instruction.shape[0] > 16 and not (asked.wave_m or asked.wave_n or asked.wave_k):
        return
    for mac_m, mac_n, waves_m, waves_n in _FMA_TILES if is_fma else _TILES:
        tile = given.completed(
            mac_m=mac_m, mac_n=mac_n, workgroup_size_x=waves_m * target.wave_size, workgroup_size_y=waves_n
        )
        depth = 8 if is_fma else max(instruction.shape[2], 16)
        if not is_fma and stage_bytes(job, tile.completed(mac_k=2 * depth)) * 3 <= target.shared_bytes:
            depth *= 2
        tile = tile.completed(mac_k=depth, workgroup_mapping_dim=0, workgroup_mapping_value=4)
        yield from with_splits(tile.completed(workgroup_remap_xcc=target.chiplets > 1), persistent=False)
