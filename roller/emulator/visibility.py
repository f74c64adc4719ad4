"""Checks that a workgroup reads another's stores only after a release and an acquire.

Caches are not coherent, so a store reaches another workgroup in steps. Its wave waits for it; where the L2 cache needs
that, it is written back; and an atomic of that wave, or of another after a barrier, publishes it. The reader's
workgroup then runs an atomic of its own and invalidates its cache. Device-scope accesses skip the cache steps.
"""

from collections.abc import Callable

import numpy as np

from roller.emulator.barriers import NEVER
from roller.emulator.errors import Fault
from roller.emulator.listing import Instruction, Kernel
from roller.emulator.memory import SLOT_BITS, Array, Memory, gather, scatter

MAX_TRACKED_BYTES = 1 << 28  # for one array; the record of who wrote each byte is four times as large
WAITED, WRITTEN_BACK = 0, 1
STORE = np.dtype([("group", "i4"), ("wave", "i4"), ("needs", "i4"), ("published", "i4"), ("instruction", "i4")])


def communicates(kernel: Kernel) -> bool:
    return any("_atomic_" in instruction.opcode for instruction in kernel.instructions)


class Visibility:
    """Lasts a whole launch. Stores are numbered from 1, one for each instruction and wave; waves by batch."""

    def __init__(self, kernel: Kernel, memory: Memory, waves_per_group: int) -> None:
        self.members, self.writes_back = waves_per_group, kernel.architecture.writes_back
        self.regions = {region.base >> SLOT_BITS: region for region in memory.writable(MAX_TRACKED_BYTES)}
        self.last_store = {slot: np.zeros(region.data.size, np.int32) for slot, region in self.regions.items()}
        self.stores, self.count = np.zeros(1024, STORE), 1
        self.instructions: list[Instruction] = []
        self.clock = self.first_group = 0
        self.start_batch(0)

    def start_batch(self, groups: int) -> None:
        self.first_store, self.first_group = self.count, self.clock
        self.clock += groups  # so that the clock can number the workgroups too
        # Each wave's stores below these numbers have reached a step; `handed` is what its last barrier passed on.
        self.reached, self.handed = np.zeros((2, 2, groups * self.members), np.int32)
        self.synchronised, self.acquired = np.zeros((2, groups), np.int32)

    def store(
        self, instruction: Instruction, ids: Array, addresses: Array, size: int, active: Array, direct: bool
    ) -> None:
        if direct:  # it may be a flag
            self.synchronise(ids[active.any(axis=1)])
        numbers = np.arange(self.count, self.count + len(ids), dtype=np.int32)
        self.count += len(ids)
        if self.count > len(self.stores):
            self.stores = np.resize(self.stores, 2 * self.count)
        new = self.stores[numbers[0] : self.count]
        new["group"], new["wave"] = self.first_group + ids // self.members, ids
        new["needs"], new["published"] = self.writes_back and not direct, NEVER
        new["instruction"] = len(self.instructions)
        self.instructions.append(instruction)
        for record, rows, offsets in self._tracked(addresses, active):
            scatter(record, offsets, np.repeat(numbers[rows, None], size, axis=1))

    def completion(self, step: int) -> Callable[[Array], None]:
        """What to call with the waves that have waited for the store, or the write-back, that is being issued."""
        count, handed = self.count, self.handed[WAITED].copy()

        def complete(ids: Array) -> None:
            if step == WRITTEN_BACK:  # that includes what the other waves had handed over
                others = self._colleagues(ids)
                for marks in (self.reached, self.handed):
                    marks[step, others] = np.maximum(marks[step, others], handed[others])
            self.reached[step, ids] = np.maximum(self.reached[step, ids], count)

        return complete

    def barrier(self, ids: Array) -> None:
        self.handed[:, ids] = self.reached[:, ids]

    def synchronise(self, ids: Array) -> None:
        """These waves run an atomic."""
        self.clock += 1
        self.synchronised[ids // self.members] = self.clock
        marks, others = np.zeros_like(self.reached), self._colleagues(ids)
        marks[:, others] = self.handed[:, others]
        marks[:, ids] = self.reached[:, ids]
        stores = self.stores[self.first_store : self.count]
        ready = np.arange(self.first_store, self.count) < marks[stores["needs"], stores["wave"]]
        stores["published"][ready & (stores["published"] == NEVER)] = self.clock

    def invalidate(self, ids: Array) -> None:
        groups = ids // self.members
        self.acquired[groups] = self.synchronised[groups]

    def load(self, ids: Array, addresses: Array, size: int, active: Array, direct: bool) -> None:
        if direct:  # it may read a flag, and no cache holds up what it reads
            self.clock += 1
            self.synchronised[ids // self.members] = self.clock
        for record, rows, offsets in self._tracked(addresses, active):
            numbers, groups = gather(record, offsets, size), ids[rows, None] // self.members
            if not numbers.any():
                continue
            foreign = (numbers != 0) & (self.stores["group"][numbers] != self.first_group + groups)
            if direct:
                foreign &= self.stores["needs"][numbers] == WRITTEN_BACK
            late = foreign & (
                self.stores["published"][numbers] > (self.synchronised if direct else self.acquired)[groups]
            )
            if late.any():
                store = self.stores[numbers[late][0]]
                missing = "acquire" if store["published"] != NEVER else "release"
                problem = f"reads what another workgroup stored in {self.instructions[store['instruction']]}"
                raise Fault(f"global race, missing {missing}: {problem}", int(rows[late.any(axis=1).argmax()]))

    def _colleagues(self, ids: Array) -> Array:
        return (ids[:, None] // self.members * self.members + np.arange(self.members)).reshape(-1)

    def _tracked(self, addresses: Array, active: Array) -> list[tuple[Array, Array, Array]]:
        """For each tracked array: its record, and the rows and offsets of the lanes that touch it."""
        parts = ((slot, active & (addresses >> SLOT_BITS == slot)) for slot in self.regions)
        return [
            (self.last_store[slot], np.nonzero(lanes)[0], addresses[lanes] - self.regions[slot].base)
            for slot, lanes in parts
            if lanes.any()
        ]
