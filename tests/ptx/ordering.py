"""Vector clocks, which show whether two uses of shared memory are ordered, however the warps happened to take turns.

An agent is a warp, one of its queues of asynchronous work, or the box copies that signal one barrier. A clock holds the
last time of each agent that its owner is sure to come after.
"""

from collections import defaultdict

import numpy as np

from tests.ptx.errors import PtxError

_MOST_AGENTS = 1024


class Clock:
    def __init__(self):
        self.times = np.zeros((2, _MOST_AGENTS), np.int32)  # for a warp's own accesses, and for asynchronous ones

    def follow(self, other):
        np.maximum(self.times, other.times, out=self.times)

    def fence_proxies(self):
        self.times[1] = self.times[0]


class Agent:
    """Its work is counted in rounds: a warp's between its signals, a queue's groups, a barrier's phases."""

    def __init__(self, agents, name):
        self.number, self.name, self.time = len(agents), name, 1
        agents.append(self)

    def finish(self, clock, pending=0):
        """Tells a clock that all closed rounds are over, but for the last `pending`."""
        np.maximum(clock.times[:, self.number], self.time - 1 - pending, out=clock.times[:, self.number])


class History:
    """Who last wrote and read each byte of a workgroup's shared memory, and when."""

    def __init__(self, size, agents):
        self._agents, self._writers, self._written = agents, np.zeros(size, np.int16), np.zeros(size, np.int32)
        self._read = defaultdict(lambda: np.zeros(size, np.int32))

    def read(self, where, agent, clock, is_asynchronous=False):
        self._check_writes(where, clock.times[0], "reads what {} may not have written yet")
        if is_asynchronous:
            self._check_writes(where, clock.times[1], "reads what {} wrote, with no proxy fence between")
        self._read[agent][where] = agent.time

    def write(self, where, agent, clock, verb="overwrites"):
        self._check_writes(where, clock.times[0], verb + " what {} may still be writing")
        for reader, times in self._read.items():
            if (times[where] > clock.times[0, reader.number]).any():
                raise PtxError(f"a race: it {verb} what {reader.name} may still be reading")
        self._writers[where], self._written[where] = agent.number, agent.time

    def _check_writes(self, where, seen, complaint):
        writers = self._writers[where]
        if (unseen := self._written[where] > seen[writers]).any():
            raise PtxError("a race: it " + complaint.format(self._agents[writers[unseen][0]].name))
