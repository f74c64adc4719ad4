"""A decoded instruction, and what it may ask of the scheduler."""

from collections.abc import Callable
from typing import NamedTuple

from roller.emulator.waves import Waves


class Flow(NamedTuple):
    """Sets of waves that do not simply go on to the next instruction."""

    jumping: int = 0
    target: str | int = 0  # a label, or a line
    blocked: int = 0  # they try this instruction again later
    ended: int = 0


Run = Callable[[Waves], Flow | None]


class Step(NamedTuple):
    run: Run
    uses: int  # registers that no load may be in flight to
    writes: int
    writes_exec: bool
