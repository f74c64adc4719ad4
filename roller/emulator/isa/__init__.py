"""Instruction semantics."""

from roller.emulator.architectures import Architecture
from roller.emulator.errors import Fault
from roller.emulator.steps import Step


def decode(text: str, architecture: Architecture) -> Step:
    raise Fault(f"the emulator does not know this {architecture.name} instruction")


def lds_granule(opcodes: set[str]) -> int:
    return 1
