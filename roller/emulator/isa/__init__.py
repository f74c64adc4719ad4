"""Instruction semantics: `decode` turns an instruction's text into a function of the waves that run it."""

import re
from functools import lru_cache

from roller.emulator.architectures import Architecture
from roller.emulator.errors import Fault
from roller.emulator.isa import (
    control,
    global_memory,
    lanes,
    matrix,
    narrow,
    scalar,
    shared_memory,
    tensor_copy,
    vector,
)
from roller.emulator.isa.operands import Decoder
from roller.emulator.isa.registry import find_builder
from roller.emulator.isa.vector_table import VECTOR
from roller.emulator.steps import Run, Step
from roller.emulator.waves import EXEC

# Importing these modules registers their opcodes.
__all__ = ["control", "decode", "global_memory", "lanes", "matrix", "narrow", "shared_memory", "tensor_copy"]


def _build(decoder: Decoder) -> Run:
    if decoder.opcode in scalar.SCALAR:
        return scalar.build(decoder, scalar.SCALAR[decoder.opcode])
    if decoder.opcode not in VECTOR and (builder := find_builder(decoder.opcode)):
        return builder(decoder)
    return vector.build(decoder, vector.lookup(decoder.opcode))


@lru_cache(maxsize=1 << 16)
def decode(text: str, architecture: Architecture) -> Step:
    halves = [Decoder(half, architecture) for half in text.split(" :: ")]
    try:
        run = _build(*halves) if len(halves) == 1 else vector.build_dual(*halves)
    except (LookupError, ValueError, StopIteration) as error:
        raise Fault("the emulator does not know this form of the instruction") from error
    writes = halves[0].writes | halves[-1].writes
    return Step(run, halves[0].uses | halves[-1].uses, writes, bool(writes >> EXEC & 3))


def lds_granule(opcodes: set[str]) -> int:
    """The size at which to start tracking LDS: the narrowest write that the kernel may make, up to a dword."""
    sizes = re.findall(r"(?:ds_write|ds_store|async_to_lds)_b(8|16)(?!\d)", " ".join(opcodes))
    return min((int(bits) // 8 for bits in sizes), default=1 if "tensor_load_to_lds" in opcodes else 4)
