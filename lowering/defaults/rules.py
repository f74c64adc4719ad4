"""Why a complete set of parameters cannot work, as far as can be told before the passes run."""

from roller.lowering.defaults.idle import idle_setting
from roller.lowering.defaults.model import stage_bytes
from roller.lowering.job import FACTOR_BLOCK, Job, Reduce
from roller.lowering.matching import sets_of_sums, sums_held, waves_along
from roller.lowering.parameters import Parameters
from roller.lowering.passes.stream_k import splits_k
from roller.lowering.target import MatrixInstruction, Target

_SPARE_REGISTERS = 24
_BESIDE_INSTRUCTION = 30  # registers that ptxas wants besides one instruction's sums
_FOR_PRODUCERS = 16  # what each thread gives up to the waves that copy


def objection(job: Job, target: Target, instruction: MatrixInstruction, parameters: Parameters) -> str | None:
    number = parameters.number
    threads = parameters.threads
    for axis, waves in (
        waves_along(parameters, target, instruction) | {"k": float(number("workgroup_size_z"))}
    ).items():
        tile, wave = number(f"mac_{axis}"), number(f"wave_{axis}")
        if not waves.is_integer():
            return (
                f"the workgroup must hold whole waves of {target.wave_size}, and whole groups of {instruction.threads}"
            )
        if tile % (wave * waves):
            return f"mac_{axis} = {tile} must be a multiple of wave_{axis} = {wave} times its {waves:g} waves"
        repeats = int(tile // (wave * waves))
        if sum(bool(x & (x - 1)) for x in (repeats, int(waves))) > 1 or (wave & (wave - 1) and tile != wave):
            return f"mac_{axis} = {tile} may have an odd factor in only one of its instruction, waves and repeats"
    if number("workgroup_size_z") > 1 and number("mac_k").bit_count() > 1:
        return f"waves that share k (workgroup_size_z) need mac_k to be a power of two, not {number('mac_k')}"
    if threads + instruction.reads_shared * target.producer_waves * target.wave_size > target.max_threads:
        return f"a workgroup has at most {target.max_threads} threads"
    if threads * number("workgroups_per_cu") > target.resident_threads:
        return f"workgroups_per_cu times {threads} threads must not exceed {target.resident_threads}"
    k_sharers = number("workgroup_size_z") if instruction.reads_shared else 1  # that take k in whole runs
    if job.products[0].factor and FACTOR_BLOCK * k_sharers % number("mac_k"):
        return f"mac_k = {number('mac_k')} must divide the scales' blocks of {FACTOR_BLOCK}"
    sums = sums_held(job, parameters) * sets_of_sums(job, instruction)
    registers = min(target.max_registers, target.registers // threads // number("workgroups_per_cu"))
    if sums + _SPARE_REGISTERS + _FOR_PRODUCERS * instruction.reads_shared > registers:
        return f"each thread would hold {sums} sums in its {registers} registers; choose a smaller tile or more waves"
    everyone = (threads + target.producer_waves * target.wave_size) * number("workgroups_per_cu")
    if instruction.reads_shared and instruction.shape[1] // 2 + _BESIDE_INSTRUCTION > target.registers // everyone:
        return f"{instruction.name} needs more registers than each of {everyone} threads starts with"
    if stage_bytes(job, parameters) * number("stages") * number("workgroups_per_cu") > target.shared_bytes:
        size = f"{number('stages')} stage(s) of {stage_bytes(job, parameters)} bytes"
        return f"{size} do not fit {target.shared_bytes} of shared memory"
    for value in job.values:
        if isinstance(value, Reduce) and value.block and number(f"mac_{value.axis}") % value.block:
            return f"mac_{value.axis} must be a multiple of the output's blocks of {value.block}"
    return _scheduling_objection(job, target, instruction, parameters) or idle_setting(job, target, parameters)


def _scheduling_objection(
    job: Job, target: Target, instruction: MatrixInstruction, parameters: Parameters
) -> str | None:
    number = parameters.number
    along_m, along_n = number("workgroup_cluster_size_x"), number("workgroup_cluster_size_y")
    if along_m * along_n > target.max_cluster:
        return f"a cluster has at most {target.max_cluster} workgroup(s)"
    is_line = min(along_m, along_n) == 1 and (along_m * along_n).bit_count() == 1
    if along_m * along_n > 1 and target.producer_waves and not (instruction.reads_shared and is_line):
        return "a cluster runs along one axis, is a power of two, and needs the tensor cores"
    if job.groups and along_m > 1:
        return "a cluster cannot run along grouped rows"
    if parameters.workgroup_remap_xcc and target.chiplets == 1:
        return "workgroup_remap_xcc needs a GPU with chiplets"
    streams = parameters.streams
    if streams and number("split_k") > 1:
        return "give stream_k or split_k, not both"
    if streams and parameters.batch_invariant:
        return "stream_k cuts K by the number of tiles, so it cannot be batch_invariant; use split_k"
    if number("loop_over_tiles") > 1 and (splits_k(parameters) or parameters.persistent or parameters.num_wgs):
        return "loop_over_tiles sets the number of workgroups, so it excludes stream_k, split_k, persistent and num_wgs"
    if parameters.num_wgs and not (streams or (parameters.persistent and not splits_k(parameters))):
        return "num_wgs needs stream_k or persistent=True"
    return None
