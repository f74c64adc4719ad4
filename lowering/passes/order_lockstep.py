"""Orders a K loop in which every wave copies, reads and multiplies: memory operations go between the multiplies.

A step reads the rest of its own tile, hands its stage back, fills one for a later step, waits for the next step's
tile, and reads the first of that into registers which it has finished with.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import chain
from math import ceil

from roller.lowering.control import (
    Acquire,
    Await,
    Barrier,
    Body,
    Commit,
    Compute,
    Copy,
    If,
    KeepOrder,
    Let,
    Loop,
    Multiply,
    Node,
    Release,
    Token,
    find,
    substitute,
)
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.matching import sets_of_sums
from roller.lowering.passes.pipeline_lockstep import is_asynchronous
from roller.lowering.passes.timetable import Load, Timetable
from roller.ops.expr import Index

_READ_CLOCKS = 128  # from a read of shared memory until its values can be used, with the unit under load
_OTHER_REGISTERS = 48  # for addresses and the like
_RELEASE_AT, _AWAIT_AT = 0.375, 0.75  # as shares of a step


class Rank(IntEnum):
    """The order of nodes that have the same time."""

    EARLY_FILL, READ, RELEASE, FILL, COMMIT, AWAIT, NEXT_READ, LATE_COMMIT, MULTIPLY = range(9)


def order_lockstep(kernel: KernelGraph, loop: Loop) -> Body:
    return _Step(kernel, loop).ordered()


class _Step:
    def __init__(self, kernel: KernelGraph, loop: Loop) -> None:
        self.kernel, self.loop, self.parameters = kernel, loop, kernel.parameters
        self.table = Timetable(kernel, loop.body)
        self.tokens = {type(token): token for token in find(loop.body, Token)}
        self.length = len(self.table.steps)
        self.placed: list[tuple[int, Rank, Node]] = []
        self.taken: set[int] = set()
        self.first_loads: dict[int, list[Node]] = {}  # by the step that they serve, as the loop would issue them
        self.before: list[Node] = []
        self.after: list[Node] = []
        self.prefetches = self.parameters.prefetch is not False
        self.mixes = (
            self.prefetches and self.parameters.prefetch_mix_mem_ops is not False and not self.parameters.ping_pong
        )
        instruction = find(loop.body, Multiply)[0].instruction
        assert instruction
        self.latency = ceil(_READ_CLOCKS / instruction.clocks)
        sums = kernel.sums * sets_of_sums(kernel.job, instruction)
        room = kernel.target.registers_beside(sums, kernel.threads * self.parameters.number("workgroups_per_cu"))
        room -= _OTHER_REGISTERS + sum(fetch.words for fetch in self.table.fetches)
        wanted = sum(load.words for load in self.table.loads)
        # How long before its use a load may be issued, for the registers to suffice.
        self.reach = (
            self.length if wanted <= room or self.parameters.ping_pong else max(self.length * room // wanted // 2, 1)
        )

    def ordered(self) -> Body:
        for time, nodes in enumerate(self.table.steps):
            self._place(time, Rank.MULTIPLY, nodes)
        for load in self.table.loads:
            if load.copy.views[0].is_global:
                self._place_direct(load)
        if self.tokens:
            self._place_ring([load for load in self.table.loads if load.copy.views[0].is_shared])
        self.placed.sort(key=lambda entry: entry[:2])
        body = (*_pinned(node for _, _, node in self.placed), *find(self.loop.body, Let))
        return *_pinned(chain(*self.first_loads.values(), self.before)), replace(self.loop, body=body), *self.after

    def _place(self, time: int, rank: Rank, nodes: Iterable[Node]) -> None:
        self.placed += ((time, rank, node) for node in nodes)

    def _times(self, number: int, start: int, stop: int) -> list[int]:
        """For so many nodes, spread from `start` until before `stop` if they are to mix with the multiplies."""
        return [start + max(stop - start, 0) * i // number * self.mixes for i in range(number)]

    def _free(self, time: int, latest: int) -> int:
        """The first time from `time` on that has no memory operation yet: a multiply hides only a few instructions."""
        time = next((t for t in range(time, latest + 1) if self.mixes and t not in self.taken), time)
        self.taken.add(time)
        return time

    def _place_direct(self, load: Load) -> None:
        """A load from global memory to the registers of a multiply."""
        asked = self.parameters.prefetch_scale if load.is_scale else None
        if not self.prefetches or asked is False or (self.reach < self.length and not load.is_scale):
            self._place(max(load.first - self.reach, 0), Rank.EARLY_FILL, [load.copy])
            return
        is_short_lived = load.last - load.first <= self.length // 2
        depth = self.parameters.prefetch_in_flight or (1 if is_short_lived else 2)
        self._place(load.last + 1, Rank.NEXT_READ, self._ahead(load, depth))

    def _ahead(self, load: Load, depth: int) -> list[Node]:
        """What follows the last use of a load that runs `depth` steps ahead, through as many sets of registers."""
        sets = [load.register, *(replace(load.register, name=f"{load.register}.ahead{i}") for i in range(1, depth))]
        for steps, register in enumerate(sets):
            first = replace(load.copy, destination=register)
            self.first_loads.setdefault(steps, []).extend(substitute([first], {"k.tile": self.loop.start + steps}))
        moves = [Compute(sets[i], "convert", (sets[i + 1],), load.copy.elements) for i in range(depth - 1)]
        return [*moves, *substitute([replace(load.copy, destination=sets[-1])], {"k.tile": self.loop.variable + depth})]

    def _place_ring(self, reads: list[Load]) -> None:
        acquire, commit, wait, release = (self.tokens[kind] for kind in (Acquire, Commit, Await, Release))
        length, lead = self.length, acquire.step - wait.step
        assert isinstance(lead, int)
        early = self._read_early(reads) if lead else []
        released = self._place_reads([read for read in reads if read not in early])
        if not lead:
            fetches = [fetch.copy for fetch in self.table.fetches]
            self._place(0, Rank.EARLY_FILL, [*fetches, acquire, *self.table.fills, commit, wait])
            self._place(length, Rank.RELEASE, [release])
            return
        awaited = min(max(int(length * _AWAIT_AT), released + length // 8), length) if early else length
        if self.parameters.ping_pong:
            released = awaited = 0
        self.taken |= {released, awaited}
        reuses_stage = lead == wait.ring.stages
        start, rank = (released, Rank.FILL) if reuses_stage else (0, Rank.EARLY_FILL)
        self._place(start if reuses_stage else awaited, Rank.RELEASE, [release])
        self._place(start, rank, [acquire])
        if lead == 1:  # the fills are the ones awaited, and asynchronous ones need all the time they can get
            self._place_fills(start, (start + awaited) // 2 if is_asynchronous(self.kernel) else awaited, rank)
            self._place(awaited, Rank.COMMIT, [commit])
        else:
            self._place_fills(start, length, rank)
            self._place(length, Rank.LATE_COMMIT, [commit])
        self._place(awaited, Rank.AWAIT, [replace(wait, step=wait.step + 1)])
        self.before += substitute([wait], {"k.step": 0})
        self._place_early_reads(early, awaited, {"k.step": wait.step + 1})
        if self.parameters.ping_pong:
            self._take_turns()

    def _read_early(self, reads: list[Load]) -> list[Load]:
        """The reads that the step before their own makes."""
        factor, scales_too = self.parameters.prefetch_lds_factor, self.parameters.prefetch_scale
        if self.parameters.ping_pong:
            return []
        soon = max(min(self.length // 4, self.reach), 1)
        # One whose registers come free only as the step ends gains nothing, unless it is needed at once.
        gaining = [
            x for x in reads if x.first < soon and (x.first < self.latency or x.last + self.latency < self.length)
        ]
        data = [read for read in reads if not read.is_scale] or reads
        scales = [read for read in reads if read.is_scale]
        if factor is not None:
            data = data[: ceil(len(data) / factor) if factor else 0]
        chosen = [x for x in data if factor is not None or x in gaining]
        if scales_too is not False:
            chosen += [x for x in scales if scales_too or (factor != 0 and x in gaining)]
        return [read for read in reads if read in chosen]

    def _place_reads(self, reads: Sequence[Load]) -> int:
        """Returns the time by which they have arrived."""
        margin = min(self.latency, self.length // 8)
        arrived = int(self.length * _RELEASE_AT) * self.mixes
        for read, time in zip(reads, self._times(len(reads), 0, arrived - margin), strict=True):
            time = max(min(time, read.first - self.latency), read.first - self.reach, 0)
            time = self._free(time, min(time + 2, read.first - self.latency))
            self._place(time, Rank.READ, [read.copy])
            arrived = max(arrived, time + margin)
        return min(arrived, self.length)

    def _place_fills(self, start: int, stop: int, rank: Rank) -> None:
        """Registers that a fill has emptied are loaded again at once."""
        depth = 1 if is_asynchronous(self.kernel) else self.parameters.number("prefetch_in_flight")
        times = self._times(len(self.table.fills), start, stop)
        for number, (fill, time, later) in enumerate(zip(self.table.fills, times, [*times[1:], stop], strict=True)):
            emptied = (fetch for fetch in self.table.fetches if fetch.last == number)
            self._place(
                self._free(time, min(time + 1, later)),
                rank,
                [fill, *(node for fetch in emptied for node in self._ahead(fetch, depth))],
            )

    def _place_early_reads(self, reads: Sequence[Load], start: int, next_step: dict[str, Index]) -> None:
        def earliest(read: Load) -> int:
            return min(max(start, read.last + 1, self.length + read.first - self.reach), self.length)

        together = 0 if self.mixes else max(map(earliest, reads), default=0)
        times = {read: self._free(max(earliest(read), together), self.length) for read in reads}
        for read in sorted(reads, key=times.__getitem__):  # in one order on both ways in, so that waits count alike
            self.before += substitute([read.copy], {"k.step": 0})
            self._place(times[read], Rank.NEXT_READ, substitute([read.copy], next_step))

    def _take_turns(self) -> None:
        """The upper waves run one barrier behind the lower ones, so that one half copies while the other multiplies."""
        lanes, threads = self.kernel.target.wave_size, self.kernel.threads
        wave, half = self.kernel.thread(threads) // lanes, threads // lanes // 2
        self._place(0, Rank.AWAIT, [Barrier(lanes, priority=1)])
        self._place(self.length, Rank.MULTIPLY, [Barrier(priority=0)])
        self.before.append(If((half - 1, wave), (Barrier(),)))
        self.after.append(If((wave, half), (Barrier(),)))


def _pinned(nodes: Iterable[Node]) -> Iterator[Node]:
    """Keeps LLVM from moving the memory operations and the multiplies."""
    for node in nodes:
        yield node
        if isinstance(node, Copy | Multiply):
            yield KeepOrder()
