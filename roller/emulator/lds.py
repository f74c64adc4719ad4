"""LDS, with the bookkeeping that finds races whatever order the waves happen to run in.

Each access by each wave draws a ticket. Once the wave has waited for the access, the ticket holds the number of
barriers that the wave had signalled by then. Another wave is ordered after the access once it has passed more
barriers than that. Each granule remembers its last write. It learns each wave's last read only when a write comes
near a read that may still be under way, which in a pipelined loop is never.
"""

from bisect import bisect_right
from functools import cached_property

import numpy as np

from roller.emulator.barriers import NEVER, Barrier
from roller.emulator.errors import Fault
from roller.emulator.listing import Instruction
from roller.emulator.memory import Array, gather, scatter

MAX_UNRECORDED_READS = 256


class Access:
    """The active lanes of one instruction, flattened in wave order. Wave ids[i] holds ticket first_ticket + i."""

    def __init__(self, ids: Array, first_ticket: int, addresses: Array, size: int, active: Array | None) -> None:
        self.ids, self.first_ticket, self.size = ids, first_ticket, size
        self._grid, self._active = addresses, active
        self.addresses = self.flatten(addresses)
        self.is_empty = not self.addresses.size
        self.low = 0 if self.is_empty else int(self.addresses.min())
        self.high = 0 if self.is_empty else int(self.addresses.max()) + size

    def flatten(self, values: Array) -> Array:
        return values.reshape(-1) if self._active is None else values[self._active]

    def plus(self, by_wave: Array) -> Array:
        return self.flatten(self._grid + by_wave[:, None])

    @cached_property
    def rows(self) -> Array:
        if self._active is None:
            return np.repeat(np.arange(len(self.ids)), self._grid.shape[1])
        return np.nonzero(self._active)[0]

    @cached_property
    def waves(self) -> Array:
        return self.ids[self.rows]


class SharedMemory:
    def __init__(self, groups: int, size: int, granule: int, barrier: Barrier) -> None:
        self.size, self.granule, self.barrier = size, granule, barrier
        self.pitch = -(-size // 16) * 16
        self.data = np.zeros(groups * self.pitch, np.uint8)
        self.last_write = np.zeros(self.data.size // granule, np.int32)  # ticket 0: never written
        self.last_reads: Array | None = None  # (waves of a workgroup, granules)
        self.unrecorded_reads: list[Access] = []
        self.completed = np.full(1024, NEVER, np.int32)
        self.owner = np.full(1024, -1, np.int32)
        self.in_order = np.zeros(1024, bool)  # DS instructions of one wave execute in order; copies to LDS do not
        self.tickets = 1
        self._first_tickets = [0]
        self._instructions: list[Instruction | None] = [None]

    def draw_tickets(self, instruction: Instruction, ids: Array, in_order: bool) -> int:
        """Draw one ticket for each wave, and return the first."""
        first = self.tickets
        self.tickets += len(ids)
        if self.tickets > self.owner.size:
            self.completed = np.resize(self.completed, 2 * self.tickets)
            self.owner = np.resize(self.owner, 2 * self.tickets)
            self.in_order = np.resize(self.in_order, 2 * self.tickets)
        new = slice(first, self.tickets)
        self.completed[new], self.owner[new], self.in_order[new] = NEVER, ids, in_order
        self._first_tickets.append(first)
        self._instructions.append(instruction)
        return first

    def complete(self, tickets: Array | slice) -> None:
        self.completed[tickets] = self.barrier.signalled[self.owner[tickets]]

    def read(self, access: Access) -> Array:
        """The bytes of each active lane."""
        if access.is_empty:
            return np.empty((0, access.size), np.uint8)
        starts = self.written_starts(access, "reads")
        self.unrecorded_reads.append(access)
        if len(self.unrecorded_reads) > MAX_UNRECORDED_READS:
            self._record_reads(0, self.size)
        return gather(self.data, starts, access.size)

    def written_starts(self, access: Access, verb: str) -> Array:
        """Where in `data` the lanes point, once it is sure that they follow the last write there."""
        starts = self._starts(access)
        writes = gather(self.last_write, *self._granules(starts, access.size, writing=False))
        if (late := self._unordered(access, writes)) is not None:
            raise self._race(access, late, writes, verb, "written")
        return starts

    def write(self, access: Access, data: Array) -> None:
        if access.is_empty:
            return
        starts = self._starts(access)
        self._record_reads(access.low, access.high)
        granules, count = self._granules(starts, access.size, writing=True)
        for last_read in () if self.last_reads is None else self.last_reads:
            reads = gather(last_read, granules, count)
            if (late := self._unordered(access, reads, skip_zero=True)) is not None:
                raise self._race(access, late, reads, "overwrites", "read")
        # Waves may write the same bytes at the same time, as replicated layouts do, if they agree on the value.
        writes = gather(self.last_write, granules, count)
        if (late := self._unordered(access, writes, skip_zero=True)) is not None:
            both_copies = ~self.in_order[writes] & ~self.in_order[access.first_ticket]  # they land in order
            own_copy = (self.owner[writes] == access.waves[:, None]) & both_copies
            if (late := late & ~own_copy & self._differs(starts, data, count)).any():
                raise self._race(access, late, writes, "overwrites", "written")
        scatter(self.data, starts, data)
        tickets = self._stamp(self.last_write, granules, count, access)
        writes = gather(self.last_write, granules, count)
        if (late := writes != tickets).any() and (late := late & self._differs(starts, data, count)).any():
            raise self._race(access, late, writes, "overwrites", "written")

    def _settled(self, first: int, end: int) -> Array:
        """For each of these tickets, whether every wave of its workgroup that is still running is ordered after it."""
        barrier = self.barrier
        passed = np.where(barrier.signalled == NEVER, NEVER, barrier.passed).reshape(-1, barrier.members).min(axis=1)
        return self.completed[first:end] < passed[self.owner[first:end] // barrier.members]

    def _record_reads(self, low: int, high: int) -> None:
        """Forget the reads that no write can race with. Record the others, if one lies between these addresses."""
        reads = self.unrecorded_reads
        if not any(read.low < high and low < read.high for read in reads):
            return
        oldest = min(read.first_ticket for read in reads)
        settled = self._settled(oldest, self.tickets)
        reads[:] = [read for read in reads if not settled[read.first_ticket - oldest :][: len(read.ids)].all()]
        if not any(read.low < high and low < read.high for read in reads):
            return
        for read in reads:
            granules, count = self._granules(self._starts(read), read.size, writing=False)
            if self.last_reads is None:
                self.last_reads = np.zeros((self.barrier.members, self.last_write.size), np.int32)
            places = granules + read.waves % self.barrier.members * self.last_write.size
            self._stamp(self.last_reads.reshape(-1), places, count, read)
        reads.clear()

    def _starts(self, access: Access) -> Array:
        if access.low < 0 or access.high > self.size:
            lane = int(np.argmax((access.addresses < 0) | (access.addresses + access.size > self.size)))
            problem = f"{access.size} bytes at {access.addresses[lane]}, but the workgroup has {self.size}"
            raise Fault(f"stray LDS access: {problem}", int(access.rows[lane]))
        return access.plus(access.ids // self.barrier.members * self.pitch)

    def _granules(self, starts: Array, size: int, writing: bool) -> tuple[Array, int]:
        """Each lane's first granule, and how many it covers. Granules shrink until accesses fit them."""
        bits = int(np.bitwise_or.reduce(starts)) | size
        alignment = bits & -bits
        if alignment < self.granule and (writing or alignment < size):
            factor, self.granule = self.granule // alignment, alignment
            self.last_write = np.repeat(self.last_write, factor)
            if self.last_reads is not None:
                self.last_reads = np.repeat(self.last_reads, factor, axis=1)
        return starts >> (self.granule.bit_length() - 1), max(size // self.granule, 1)

    def _stamp(self, table: Array, granules: Array, count: int, access: Access) -> Array:
        tickets = np.repeat((access.rows + access.first_ticket).astype(np.int32), count).reshape(-1, count)
        scatter(table, granules, tickets)
        return tickets

    def _unordered(self, access: Access, earlier: Array, skip_zero: bool = False) -> Array | None:
        """Which of the earlier accesses this one is not ordered after, or None if it follows them all."""
        newest = int(earlier.max())
        oldest = int((earlier - 1).view(np.uint32).min()) + 1 if skip_zero else int(earlier.min())
        if (skip_zero and not newest) or (
            oldest and newest - oldest < earlier.size and self._settled(oldest, newest + 1).all()
        ):
            return None
        self.completed[0] = -1 if skip_zero else NEVER
        completed, passed = self.completed.take(earlier), self.barrier.passed
        if completed.max() < passed[access.ids].min():
            return None
        waves = access.waves[:, None]
        same_queue = self.in_order.take(earlier) & self.in_order[access.first_ticket]
        own = (self.owner.take(earlier) == waves) & ((completed != NEVER) | same_queue)
        late: Array = (completed >= passed[waves]) & ~own
        return late if late.any() else None

    def _differs(self, starts: Array, data: Array, count: int) -> Array:
        different: Array = (gather(self.data, starts, data.shape[1]) != data).reshape(len(data), count, -1).any(axis=2)
        return different

    def _race(self, access: Access, late: Array, earlier: Array, verb: str, participle: str) -> Fault:
        lane, part = np.argwhere(late)[0]
        ticket, row = int(earlier[lane, part]), int(access.rows[lane])
        what = f"{verb} LDS byte {access.addresses[lane] + part * self.granule}"
        if not ticket:
            return Fault(f"unwritten LDS: {what}, which nothing has written (a missing barrier, perhaps)", row)
        other = self._instructions[bisect_right(self._first_tickets, ticket) - 1]
        what += f", {participle} by wave {self.owner[ticket] % self.barrier.members} in {other}"
        if self.owner[ticket] == access.waves[lane]:
            return Fault(f"missing wait: {what}, which is still in flight", row)
        if self.completed[ticket] == NEVER:
            return Fault(f"LDS race, missing wait or barrier: {what}, which that wave has not waited for", row)
        return Fault(f"LDS race, missing barrier: {what}, with no barrier since that wave waited for it", row)
