"""Branches, waits, barriers and hardware registers."""

import re

import numpy as np

from roller.emulator.barriers import NEVER
from roller.emulator.counters import QUEUES
from roller.emulator.errors import Fault
from roller.emulator.isa import syntax
from roller.emulator.isa.operands import Decoder
from roller.emulator.isa.registry import instruction
from roller.emulator.memory import CODE, Array
from roller.emulator.steps import Flow, Run
from roller.emulator.visibility import WRITTEN_BACK
from roller.emulator.waves import Waves

COUNTER_QUEUES = {
    "vmcnt": ("load",),  # on gfx9, stores share the queue of the loads
    "lgkmcnt": ("lds", "scalar"),
    "loadcnt": ("load",),
    "storecnt": ("store",),
    "dscnt": ("lds",),
    "kmcnt": ("scalar",),
    "asynccnt": ("async",),
    "tensorcnt": ("tensor",),
}
UNPRINTED_COUNTS = {"vmcnt": 63, "lgkmcnt": 15}  # s_waitcnt always holds both; LLVM does not print a field that is full
WORKGROUP_BARRIER, CLUSTER_BARRIER = -1, -3
SATURATE_F16_BIT = 23


def store_queue(decoder: Decoder) -> str:
    return "load" if decoder.architecture.generation == 9 else "store"


@instruction(
    r"s_(?:nop|sleep|setprio\w*|clause|delay_alu|wait_alu|waitcnt_depctr|wait_(?:x|exp|sample|bvh)cnt|wait_event|sendmsg"
    r"|set_vgpr_msb|(?:set_)?inst_prefetch\w*|prefetch_\w+|[di]cache_\w+|code_end|wakeup)"
)
@instruction(r"(?:v_nop|global_prefetch_b8|flat_prefetch_b8|ds_nop)")
def hint(decoder: Decoder) -> Run:
    """These change timing alone. Register hazards that need idle cycles are left to LLVM."""
    return lambda waves: None


def device_scope(decoder: Decoder) -> bool:
    """Whether a memory instruction's cache policy reaches every workgroup."""
    bit = "glc" if decoder.architecture.name == "gfx90a" else "sc1"
    return bit in decoder.modifiers or decoder.modifiers.get("scope") in ("SCOPE_DEV", "SCOPE_SYS")


@instruction(r"(?:buffer|global)_(inv\w*|wb\w*)")
def cache_control(decoder: Decoder, action: str) -> Run:
    decoder.modifiers |= {name: value for name, _, value in (token.partition(":") for token in decoder.tokens)}
    effective = device_scope(decoder) or decoder.architecture.name == "gfx90a"
    queue = "load" if action.startswith("inv") else store_queue(decoder)

    def run(waves: Waves) -> None:
        if effective and "inv" in action and waves.batch.visibility:
            waves.batch.visibility.invalidate(waves.ids)
        if effective and "wb" in action:
            waves.issue_towards(queue, WRITTEN_BACK)
        else:
            waves.issue(queue)

    return run


@instruction(r"s_(?:waitcnt|wait_(\w+cnt|idle))")
def wait(decoder: Decoder, counters: str | None) -> Run:
    if counters == "idle" or decoder.tokens == ["0"]:
        counts = dict.fromkeys(counters.split("_") if counters and counters != "idle" else COUNTER_QUEUES, 0)
    elif counters:  # two counters share one immediate, the first in its high byte
        fields = (int(decoder.tokens[0], 0) >> shift & 0xFF for shift in (0, 8))
        counts = dict(zip(reversed(counters.split("_")), fields, strict=False))
    else:
        found = re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", " ".join([*decoder.tokens, *decoder.modifiers]))
        counts = UNPRINTED_COUNTS | {name: int(count) for name, count in found}
    waits = [(queue, count) for name, count in counts.items() for queue in COUNTER_QUEUES[name]]

    def run(waves: Waves) -> None:
        for queue, count in waits:
            waves.batch.counters.wait(queue, count, waves.bits)

    return run


@instruction(r"s_endpgm")
def end(decoder: Decoder) -> Run:
    def run(waves: Waves) -> Flow:
        batch = waves.batch
        if waves.count < batch.size:
            for queue in QUEUES:
                batch.counters.wait(queue, 0, waves.bits)
        batch.barrier.leave(waves.index)
        ended = batch.barrier.signalled.reshape(len(batch.groups), -1).min(axis=1) == NEVER
        batch.cluster_barrier.leave(ended)
        batch.events += 1
        return Flow(ended=waves.bits)

    return run


@instruction(r"s_(?:trap|sethalt)")
def trap(decoder: Decoder) -> Run:
    raise Fault("the kernel trapped")


@instruction(r"s_branch")
def branch(decoder: Decoder) -> Run:
    return lambda waves: Flow(waves.bits, decoder.tokens[0])


@instruction(r"s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def conditional_branch(decoder: Decoder, source: str, sense: str) -> Run:
    mask = None if source == "scc" else decoder.reader(decoder.mask_register(source), f"b{decoder.architecture.lanes}")
    label, if_set = decoder.tokens[0], sense in ("1", "nz")

    def run(waves: Waves) -> Flow | None:
        nonzero = waves.subset(mask(waves) != 0 if mask else waves.batch.scc[waves.index])
        jumping = nonzero if if_set else waves.bits ^ nonzero
        return Flow(jumping, label) if jumping else None

    return run


@instruction(r"s_(setpc_b64|set_pc_i64|add_pc_i64)")
def long_branch(decoder: Decoder, name: str) -> Run:
    """The listing's reader has made the address of a label CODE plus its line."""
    address = decoder.reader(decoder.operands[0], "i64")

    def run(waves: Waves) -> Flow:
        lines = np.unique(address(waves)) - (0 if name.startswith("add") else CODE)
        if len(lines) > 1 or lines[0] not in waves.batch.kernel.labels.values():
            raise Fault("the emulator follows long branches to a label, but not calls")
        return Flow(waves.bits, int(lines[0]))

    return run


def _signal(waves: Waves) -> None:
    barrier = waves.batch.barrier
    if (early := barrier.signalled[waves.index] > barrier.passed[waves.index]).any():
        raise Fault("the wave signals the barrier again before it has waited for it", int(early.argmax()))
    barrier.signalled[waves.index] += 1
    if waves.batch.visibility:
        waves.batch.visibility.barrier(waves.ids)
    waves.batch.events += 1


def _block_unless(waves: Waves, through: Array) -> Flow | None:
    passing = waves.subset(through)
    waves.batch.events += bool(passing)
    return None if passing == waves.bits else Flow(blocked=waves.bits ^ passing)


@instruction(r"s_barrier")
def barrier(decoder: Decoder) -> Run:
    def run(waves: Waves) -> Flow | None:
        state = waves.batch.barrier
        if arriving := waves.subset(state.signalled[waves.index] == state.passed[waves.index]):
            _signal(waves.batch.view(arriving))
        return _block_unless(waves, state.try_to_pass(waves.ids))

    return run


@instruction(r"s_barrier_(signal|signal_isfirst|wait)")
def split_barrier(decoder: Decoder, action: str) -> Run:
    which = decoder.operands[0]
    number = int(np.array(which.value).astype(np.int16))
    if which.file != "constant" or number not in (WORKGROUP_BARRIER, CLUSTER_BARRIER):
        raise Fault("the emulator has the workgroup's and the cluster's barrier, but no named ones")

    def signal(waves: Waves) -> None:
        batch = waves.batch
        group = waves.ids // batch.shape.waves_per_group
        if number == CLUSTER_BARRIER:  # one wave signals for its workgroup
            if len(set(group.tolist())) < waves.count:
                raise Fault("several waves of one workgroup signal the cluster's barrier; only one may")
            batch.cluster_barrier.signalled[group] += 1
            batch.events += 1
            return
        if action == "signal_isfirst":
            counts = batch.barrier.signalled.reshape(len(batch.groups), -1)
            furthest = np.where(counts == NEVER, 0, counts).max(axis=1)[group]
            leads = np.diff(group, prepend=-1) != 0
            batch.scc[waves.index, 0] = leads & (batch.barrier.signalled[waves.index] == furthest)
        _signal(waves)

    def wait_for_workgroup(waves: Waves) -> Flow | None:
        return _block_unless(waves, waves.batch.barrier.try_to_pass(waves.ids))

    def wait_for_cluster(waves: Waves) -> Flow | None:
        return _block_unless(waves, waves.batch.cluster_barrier.try_to_pass(waves.ids))

    if action != "wait":
        return signal
    return wait_for_cluster if number == CLUSTER_BARRIER else wait_for_workgroup


def _hardware_field(token: str) -> tuple[str, int, int]:
    name, *place = (part.strip() for part in token.removeprefix("hwreg(").removesuffix(")").split(","))
    offset, size = map(int, place or (0, 32))
    return name, offset, size


@instruction(r"s_setreg_imm32_b32")
def set_hardware_register(decoder: Decoder) -> Run:
    name, offset, size = _hardware_field(decoder.tokens[0])
    value = (int(decoder.tokens[1], 0) & (1 << size) - 1) << offset
    is_mode = name in ("HW_REG_MODE", "HW_REG_WAVE_MODE")
    covered = (1 << size) - 1 << offset if is_mode else 0
    if (value ^ 0xF0) & covered & 0xFF:
        raise Fault("the emulator always rounds to nearest even and keeps subnormals")

    def run(waves: Waves) -> None:
        if covered >> SATURATE_F16_BIT & 1:
            waves.batch.saturates[waves.index] = value >> SATURATE_F16_BIT & 1

    return run


@instruction(r"s_getreg_b32")
def get_hardware_register(decoder: Decoder) -> Run:
    name, offset, size = _hardware_field(decoder.tokens[1])
    if not name.endswith("IB_STS2"):
        raise Fault(f"the emulator does not model {name}")
    write = decoder.writer(syntax.operand(decoder.tokens[0]), "b32")

    def run(waves: Waves) -> None:
        shape = waves.batch.shape
        rank = waves.ids[:, None] // shape.waves_per_group % shape.groups_per_cluster
        word = rank << 21 | (shape.groups_per_cluster > 1) << 6  # the place in the cluster, and whether there is one
        write(waves, word >> offset & (1 << size) - 1)

    return run
