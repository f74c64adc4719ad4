"""Barriers, split into a signal and a wait as on gfx12; s_barrier is one after the other."""

from typing import Any

import numpy as np

from roller.emulator.memory import Array

NEVER = 2**31 - 1


class Barrier:
    """One barrier for each run of `members` members. A member is a wave, or a workgroup of several waves."""

    def __init__(self, waves: int, members: int, waves_per_member: int = 1) -> None:
        self.members, self.waves_per_barrier = members, members * waves_per_member
        self.signalled = np.zeros(waves // waves_per_member, np.int32)
        self.passed = np.zeros(waves, np.int32)

    def leave(self, index: Any) -> None:
        """A member that has ended holds up no barrier."""
        self.signalled[index] = NEVER

    def try_to_pass(self, ids: Array) -> Array:
        """Let through those waves whose whole group has signalled, and say which they are."""
        reached = self.signalled.reshape(-1, self.members).min(axis=1)
        through: Array = reached[ids // self.waves_per_barrier] > self.passed[ids]
        self.passed[ids] += through
        return through
