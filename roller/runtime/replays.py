"""Calls of several kernels that recur with the same addresses, kept as graphs: one launch then queues them all."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import Any

from roller.runtime.gpu import NON_BLOCKING, DeviceError, Gpu

Submit = Callable[[], int]
CALLS_BEFORE_GRAPH = 32  # by then, the launches that a graph would have saved have cost about as much as making it
MOST_CALLS = 2048


class Replays:
    """A graph holds addresses and no memory, and serves only calls with those very addresses. Needs the GPU's lock."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.ready: dict[Hashable, Submit] = {}
        self._counts: dict[Hashable, int] = {}
        self._executables: list[Any] = []

    def count(self, call: Hashable, queue: Callable[[int], None], stream: int) -> None:
        """Notes a call that was just launched kernel by kernel. `queue` launches it again, on any stream."""
        if len(self._counts) >= MOST_CALLS and call not in self._counts:
            self._counts.clear()
        self._counts[call] = count = self._counts.get(call, 0) + 1
        if count == CALLS_BEFORE_GRAPH:
            with contextlib.suppress(DeviceError), self._gpu.current():  # with no room for a graph, go on without
                self.ready[call] = self._record(queue, stream)

    @functools.cached_property
    def _recording_stream(self) -> int:
        return int(self._gpu.call("StreamCreate", NON_BLOCKING))

    def _record(self, queue: Callable[[int], None], stream: int) -> Submit:
        gpu = self._gpu
        if len(self._executables) >= MOST_CALLS:
            self.ready.clear()
            self._counts.clear()
            while self._executables:
                gpu.call("GraphExecDestroy", self._executables.pop())  # the driver lets a running one finish
        with gpu.recorded(queue, self._recording_stream) as graph:
            self._executables.append(executable := gpu.call("GraphInstantiate", graph, 0))
        return functools.partial(gpu.c_function("GraphLaunch"), *map(ctypes.c_void_p, (int(executable), stream)))


replays_of = functools.cache(Replays)
