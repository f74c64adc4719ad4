"""The device memory behind temporaries. Each stream, and each graph capture, has its own."""

import ctypes
import functools
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from roller.lowering.variant import Schedule
from roller.ops.expr import round_up
from roller.runtime.gpu import Gpu

_ALIGNMENT = 256
_PER_THREAD_STREAM = 2  # one handle, but a different stream in each thread
_MOST_STREAMS = 128  # we are not told when a stream is destroyed, so past this many all start afresh


class Arrangement(NamedTuple):
    """A call's temporaries, laid out in two regions: index 0 of any contents, index 1 zeroed."""

    sizes: tuple[int, int]
    places: dict[str, tuple[int, int]]  # region and offset

    @classmethod
    def of(cls, schedule: Schedule) -> "Arrangement":
        sizes, places = [0, 0], {}
        for temporary in schedule.temporaries:
            places[temporary.name] = (int(temporary.zeroed), sizes[temporary.zeroed])
            sizes[temporary.zeroed] += round_up(temporary.size_bytes, _ALIGNMENT)
        return cls((sizes[0], sizes[1]), places)


@dataclass
class _Regions:
    addresses: tuple[int, ...] = (0, 0)
    sizes: list[int] = field(default_factory=lambda: [0, 0])


class _GraphBlock:
    """Memory that a captured graph holds until the graph, and all that was instantiated from it, is destroyed.

    The driver tells us so on a thread of its own, where Python code must not run: it only releases a C lock.
    """

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        self._lock = ctypes.c_void_p(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))())

    def take_if_free(self) -> bool:
        return bool(ctypes.pythonapi.PyThread_acquire_lock(self._lock, 0))

    def lend(self, gpu: Gpu, graph: int) -> None:
        token, release = ctypes.c_void_p(), ctypes.pythonapi.PyThread_release_lock
        gpu.call_c("UserObjectCreate", ctypes.byref(token), self._lock, release, 1, 1)
        gpu.call_c("GraphRetainUserObject", ctypes.c_void_p(graph), token, 1, 1)  # the graph takes our one reference


class Scratch:
    """Calls on one stream run in order and leave the zeroed region zero, so all programs can share its regions."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._of_streams: dict[Any, _Regions] = {}
        self._of_captures: dict[int, tuple[int, _Regions]] = {}  # each stream's latest capture
        self._graph_blocks: list[_GraphBlock] = []

    def regions(self, stream: int, sizes: tuple[int, int], is_capturing: bool) -> tuple[int, ...]:
        """The address of each region. The caller holds the GPU's lock."""
        graph = 0
        if is_capturing:
            capture, graph = self._gpu.capture_of(stream)
            if self._of_captures.get(stream, (None,))[0] != capture:
                self._of_captures[stream] = (capture, _Regions())
            regions = self._of_captures[stream][1]
        else:
            key = (threading.get_ident(),) if stream == _PER_THREAD_STREAM else stream
            regions = self._of_streams.get(key) or self._add_stream(key)
        if sizes[0] > regions.sizes[0] or sizes[1] > regions.sizes[1]:
            self._grow(regions, sizes, stream, graph)
        return regions.addresses

    @property
    def held_bytes(self) -> int:
        of_streams = sum(sum(regions.sizes) for regions in self._of_streams.values())
        return of_streams + sum(block.size for block in self._graph_blocks)

    def release(self) -> None:
        """Waits for the GPU, then frees all scratch that no graph holds."""
        with self._gpu.lock, self._gpu.current():
            self._gpu.call("CtxSynchronize")
            unused = [block for block in self._graph_blocks if block.take_if_free()]
            addresses = [address for regions in self._of_streams.values() for address in regions.addresses]
            self._of_streams.clear()
            self._graph_blocks = [block for block in self._graph_blocks if block not in unused]
            for address in filter(None, [*addresses, *(block.address for block in unused)]):
                self._gpu.call("MemFree", address)

    def _add_stream(self, key: Any) -> _Regions:
        if len(self._of_streams) >= _MOST_STREAMS:
            self.release()
        return self._of_streams.setdefault(key, _Regions())

    def _grow(self, regions: _Regions, sizes: tuple[int, int], stream: int, graph: int) -> None:
        with self._gpu.current():
            for zeroed, (needed, old) in enumerate(zip(sizes, regions.addresses, strict=True)):
                if needed <= regions.sizes[zeroed]:
                    continue
                size = max(needed, regions.sizes[zeroed] * 3 // 2)
                new = self._for_graph(size, graph) if graph else int(self._gpu.call("MemAllocAsync", size, stream))
                if zeroed:  # in a capture this is recorded, so that every replay starts from zero
                    self._gpu.call("MemsetD8Async", new, 0, size, stream)
                regions.addresses = (regions.addresses[0], new) if zeroed else (new, regions.addresses[1])
                regions.sizes[zeroed] = size
                if old and not graph:
                    self._gpu.call("MemFreeAsync", old, stream)

    def _for_graph(self, size: int, graph: int) -> int:
        size = 1 << (size - 1).bit_length() if size < 2**20 else round_up(size, 2**20)
        fitting = (block for block in self._graph_blocks if size <= block.size <= 4 * size)
        if (block := next(filter(_GraphBlock.take_if_free, fitting), None)) is None:
            block = _GraphBlock(int(self._gpu.call("MemAlloc", size)), size)
            block.take_if_free()
            self._graph_blocks.append(block)
        block.lend(self._gpu, graph)
        return block.address


scratch_of = functools.cache(Scratch)
