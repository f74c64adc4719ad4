"""Executes AMD assembly listings in NumPy, more strictly than hardware does."""

from roller.emulator.dispatch import launch
from roller.emulator.errors import EmulatorError
from roller.emulator.estimate import estimate_seconds, refuse_if_too_long
from roller.emulator.listing import Instruction, Kernel, parse
from roller.emulator.memory import Memory
from roller.emulator.stats import RunStats

__all__ = [
    "EmulatorError",
    "Instruction",
    "Kernel",
    "Memory",
    "RunStats",
    "estimate_seconds",
    "launch",
    "parse",
    "refuse_if_too_long",
]
