"""Instructions that move data between lanes."""

import re

import numpy as np

from roller.emulator.errors import Fault
from roller.emulator.isa.operands import Decoder, Reader
from roller.emulator.isa.registry import instruction
from roller.emulator.memory import Array
from roller.emulator.steps import Run
from roller.emulator.waves import Waves


def _dpp_sources(name: str, argument: str, lanes: int) -> Array | None:
    """The lane that each lane reads under a DPP control, or -1; None if `name` is no such control."""
    lane = np.arange(lanes)
    row, column = lane & ~15, lane & 15
    if name in ("quad_perm", "dpp8"):
        pattern = np.array(argument[1:-1].split(","), int)
        return lane - lane % len(pattern) + np.resize(pattern, lanes)
    if not name.startswith(("row_", "wave_")) or name == "row_mask":
        return None
    step = int(argument or "0", 0)
    sources: dict[str, Array] = {
        "row_shl": np.where(column + step < 16, lane + step, -1),
        "row_shr": np.where(column >= step, lane - step, -1),
        "row_ror": row + (column - step) % 16,
        "row_mirror": lane ^ 15,
        "row_half_mirror": lane ^ 7,
        "row_share": row + step,
        "row_newbcast": row + step,
        "row_xmask": lane ^ step,
        "row_bcast": row - 1 if step == 15 else np.where(lane >= 32, 31, -1),
        "wave_shl": np.where(lane + 1 < lanes, lane + 1, -1),
        "wave_shr": lane - 1,
        "wave_rol": (lane + 1) % lanes,
        "wave_ror": (lane - 1) % lanes,
    }
    return sources[name]


def with_dpp(decoder: Decoder, run: Run, readers: list[Reader]) -> Run:
    """Wrap `run` so that its first reader sees other lanes, if the instruction has a DPP control."""
    lanes = decoder.architecture.lanes
    controls = (_dpp_sources(name, argument, lanes) for name, argument in decoder.modifiers.items())
    source = next((control for control in controls if control is not None), None)
    if source is None:
        return run
    lane, read = np.arange(lanes), readers[0]
    enabled = decoder.number("row_mask", 15) >> lane // 16 & decoder.number("bank_mask", 15) >> lane // 4 % 4 & 1 == 1
    reads_zero = "bound_ctrl" in decoder.modifiers or "dpp8" in decoder.modifiers
    moved: list[Array] = []
    readers[0] = lambda waves: moved.pop()

    def run_permuted(waves: Waves) -> None:
        active = waves.active
        valid = source >= 0 if active is None or decoder.number("fi") else (source >= 0) & active[:, source]
        value = waves.spread(read(waves))[:, source]
        moved.append(np.where(valid, value, value.dtype.type(0)))
        waves.active = waves.spread(enabled & (valid | reads_zero) & (True if active is None else active))
        run(waves)
        waves.active = active

    return run_permuted


def _pick(waves: Waves, value: Array, lanes: Array) -> Array:
    return np.take_along_axis(waves.spread(value), lanes.astype(np.intp) % waves.batch.lanes, axis=1)


def _pick_active(waves: Waves, value: Array, lanes: Array) -> Array:
    """Inactive lanes supply zero."""
    return _pick(waves, value if waves.active is None else np.where(waves.active, value, 0), lanes)


@instruction(r"v_read(first)?lane_b32")
def read_lane(decoder: Decoder, first: str | None) -> Run:
    target, *sources = decoder.operands
    write, (value, *lane) = decoder.writer(target, "b32"), [decoder.reader(source, "b32") for source in sources]

    def run(waves: Waves) -> None:
        if first and waves.active is None:
            write(waves, value(waves)[:, :1])
        else:
            chosen = np.argmax(np.asarray(waves.active), axis=1)[:, None] if first else lane[0](waves)
            write(waves, _pick(waves, value(waves), chosen))

    return run


@instruction(r"v_writelane_b32")
def write_lane(decoder: Decoder) -> Run:
    target, *sources = decoder.operands
    value, lane = (decoder.reader(source, "b32") for source in sources)
    decoder.note_write(target)

    def run(waves: Waves) -> None:
        waves.vectors[target.first, waves.ids[:, None], lane(waves) % waves.batch.lanes] = value(waves)

    return run


@instruction(r"v_permlane(16|32)_swap_b32")
def swap_rows(decoder: Decoder, size: str) -> Run:
    first, second = (decoder.reader(operand, "b32") for operand in decoder.operands)
    write_first, write_second = (decoder.writer(operand, "b32") for operand in decoder.operands)
    lane = np.arange(decoder.architecture.lanes)
    partner, upper = lane ^ int(size), lane & int(size) != 0

    def run(waves: Waves) -> None:
        a, b = first(waves), second(waves)
        a, b = np.where(upper, b[:, partner], a), np.where(upper, b, a[:, partner])
        write_first(waves, a)
        write_second(waves, b)

    return run


@instruction(r"v_permlane(x?)16(_var)?_b32")
def permute_rows(decoder: Decoder, across: str, per_lane: str | None) -> Run:
    target, *sources = decoder.operands
    write, (value, *selectors) = decoder.writer(target, "b32"), [decoder.reader(source, "b32") for source in sources]
    old, lane = decoder.reader(target, "b32"), np.arange(decoder.architecture.lanes)
    fetch_inactive, reads_zero = decoder.flags("op_sel")[:2]

    def run(waves: Waves) -> None:
        words = [read(waves) for read in selectors]
        column = words[0] if per_lane else np.where(lane & 8, words[1], words[0]) >> 4 * (lane & 7)
        source = (lane & 16 ^ 16 * len(across)) + (column & 15)
        result = _pick(waves, value(waves), source)
        if waves.active is not None and not fetch_inactive:
            result = np.where(_pick(waves, waves.active, source), result, 0 if reads_zero else old(waves))
        write(waves, result)

    return run


@instruction(r"ds_(b?)permute(_fi)?_b32")
def permute(decoder: Decoder, backward: str, fetch_inactive: str | None) -> Run:
    target, *sources = decoder.operands
    address, value = (decoder.reader(source, "b32") for source in sources)
    loaded, offset = decoder.note_load(target), decoder.number("offset")

    def run(waves: Waves) -> None:
        lanes = (address(waves) + offset >> 2) % waves.batch.lanes
        if backward:
            result = (_pick if fetch_inactive else _pick_active)(waves, value(waves), lanes)
        else:
            rows, senders = np.nonzero(waves.lanes_on(waves.active))
            result = np.zeros(waves.shape, np.uint32)
            result[rows, lanes[rows, senders]] = value(waves)[rows, senders]
        waves.issue("lds", loaded)
        waves.set_vector(target.first, result)

    return run


def _swizzle_sources(text: str, lanes: int) -> Array:
    lane = np.arange(lanes)
    mode, *arguments = re.findall(r"\w+", text.removeprefix("swizzle"))
    if mode == "BITMASK_PERM":
        keep, set_, flip = (int("".join("01"[c in group] for c in arguments[0]), 2) for group in ("pi", "1", "i"))
        return (lane & (keep | 32) | set_) ^ flip
    numbers = [int(argument, 0) for argument in arguments]
    if mode == "QUAD_PERM":
        return (lane & ~3) + np.resize(numbers, lanes)
    if mode in ("SWAP", "REVERSE"):
        return lane ^ numbers[0] - (mode == "REVERSE")
    if mode == "BROADCAST":
        return lane - lane % numbers[0] + numbers[1]
    raise Fault(f"the emulator does not model the swizzle {text}")


@instruction(r"ds_swizzle_b32")
def swizzle(decoder: Decoder) -> Run:
    target, source = decoder.operands
    value, loaded = decoder.reader(source, "b32"), decoder.note_load(target)
    lanes = _swizzle_sources(decoder.modifiers.get("offset", "BROADCAST,32,0"), decoder.architecture.lanes)[None]

    def run(waves: Waves) -> None:
        waves.issue("lds", loaded)
        waves.set_vector(target.first, _pick_active(waves, value(waves), lanes))

    return run
