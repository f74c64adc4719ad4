"""Where the lanes of a buffer, global or scratch instruction point."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roller.emulator.abi import ADD_THREAD_ID
from roller.emulator.errors import Fault
from roller.emulator.isa.operands import Decoder
from roller.emulator.isa.syntax import Operand
from roller.emulator.memory import SCRATCH, Array
from roller.emulator.waves import Waves


class Place(NamedTuple):
    addresses: Array  # int64 (waves, lanes)
    room: Array | None = None  # bytes left in the buffer, where some lane is short of them
    private: bool = False  # the addresses index the batch's scratch


Locator = Callable[[Waves], Place]


def buffer_extent(decoder: Decoder, words: Array) -> tuple[Array, Array]:
    """The base and the byte count of a buffer descriptor."""
    first, second, third, fourth = words.astype(np.int64)
    if decoder.architecture.name == "gfx1250":
        records = second >> 25 | third << 7 | (fourth & 0x3F) << 39
        return first | (second & 0x1FF_FFFF) << 32, records
    return first | (second & 0xFFFF) << 32, third


def _check_flags(decoder: Decoder, flags: Array) -> None:
    """With other flags, hardware takes every access for out of range."""
    architecture = decoder.architecture
    if architecture.generation == 9:
        wrong, rule = flags >> 15 & 0xF == 0, "a data format, as in 0x27000"
    else:
        wrong, rule = (flags >> 28 & 3 != 3) | (flags >> 12 & 0x7F == 0), "a format and OOB_SELECT 3, as in 0x31027000"
    if architecture.name != "gfx1250" and wrong.any():
        raise Fault(f"a buffer descriptor's last word needs {rule}, but is {flags[wrong][0]:#x}", int(wrong.argmax()))


def _private(waves: Waves, offsets: Array, size: int) -> Place:
    batch = waves.batch
    offsets = waves.spread(offsets) if waves.active is None else np.where(waves.active, offsets, 0)
    if (stray := (offsets < 0) | (offsets + size > batch.scratch_bytes)).any():
        problem = f"{size} bytes at {offsets[stray][0]}, but a lane has {batch.scratch_bytes}"
        raise Fault(f"stray scratch access: {problem}", int(stray.any(axis=1).argmax()))
    lanes = waves.ids[:, None] * batch.lanes + np.arange(batch.lanes)
    return Place(lanes * batch.scratch_bytes + offsets, private=True)


def _buffer(decoder: Decoder, operands: list[Operand], size: int) -> Locator:
    if "idxen" in decoder.modifiers:
        raise Fault("the emulator models raw buffers, not indexed ones")
    vector, descriptor = decoder.reader(operands[0], "u32"), decoder.words(operands[1])
    scalar, immediate = decoder.reader(operands[2], "u32"), decoder.number("offset")
    wraps, maybe_scratch = decoder.architecture.name != "gfx1250", decoder.architecture.name == "gfx90a"

    def locate(waves: Waves) -> Place:
        words, lane_offsets = descriptor(waves), vector(waves)
        base, records = buffer_extent(decoder, words)
        offsets = (lane_offsets + immediate).astype(np.int64) if wraps else lane_offsets.astype(np.int64) + immediate
        if maybe_scratch and words[3, 0, 0] & ADD_THREAD_ID:
            return _private(waves, offsets + (base - SCRATCH + scalar(waves)) // waves.batch.lanes, size)
        _check_flags(decoder, words[3])
        offsets = offsets + scalar(waves)
        room = waves.spread(records - offsets)
        return Place(waves.spread(base + offsets), room if room.min() < size else None)

    return locate


def locator(decoder: Decoder, space: str, operands: list[Operand], size: int) -> Locator:
    """From the instruction's address operands, in their order."""
    if space == "buffer":
        return _buffer(decoder, operands, size)
    immediate, factor = decoder.number("offset"), size if "scale_offset" in decoder.modifiers else 1
    vector, scalar = (*operands, Operand("constant"))[:2]
    if space != "scratch" and scalar.file == "constant":
        pointer = decoder.reader(vector, "i64")
        return lambda waves: Place(pointer(waves) + immediate)
    signed = space == "scratch" or decoder.architecture.name == "gfx1250"
    offsets = decoder.reader(vector, "i32" if signed else "u32")
    base = decoder.reader(scalar, "i32" if space == "scratch" else "i64")

    def locate(waves: Waves) -> Place:
        addresses = offsets(waves).astype(np.int64) * factor + base(waves) + immediate
        return _private(waves, addresses, size) if space == "scratch" else Place(addresses)

    return locate
