"""LDS, with the bookkeeping that finds races whatever order the waves happen to run in.

Each access by each wave draws a ticket. Once the wave has waited for the access, the ticket holds the number of
barriers that the wave had signalled by then. Another wave is ordered after the access once it has passed more
barriers than that. Each granule remembers its last write, and each wave's last read.
"""

from bisect import bisect_right

import numpy as np

from roller.emulator.barriers import NEVER, Barrier
from roller.emulator.errors import Fault
from roller.emulator.listing import Instruction
from roller.emulator.memory import Array, gather, scatter


class Access:
    """The active lanes of one instruction, flattened in wave order."""

    def __init__(self, ids: Array, addresses: Array, size: int, active: Array | None) -> None:
        self.ids, self.size = ids, size
        if active is None:
            self.rows = np.repeat(np.arange(len(ids)), addresses.shape[1])
            self.addresses = addresses.reshape(-1)
        else:
            self.rows, self.addresses = np.nonzero(active)[0], addresses[active]
        self.waves = ids[self.rows]


class SharedMemory:
    def __init__(self, groups: int, size: int, granule: int, barrier: Barrier) -> None:
        self.size, self.granule, self.barrier = size, granule, barrier
        self.pitch = -(-size // 16) * 16
        self.data = np.zeros(groups * self.pitch, np.uint8)
        self.last_write = np.zeros(self.data.size // granule, np.int32)  # ticket 0: never written
        self.last_reads = np.zeros((barrier.members, self.last_write.size), np.int32)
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
            self.completed, self.owner, self.in_order = (
                np.resize(table, 2 * self.tickets) for table in (self.completed, self.owner, self.in_order)
            )
        new = slice(first, self.tickets)
        self.completed[new], self.owner[new], self.in_order[new] = NEVER, ids, in_order
        self._first_tickets.append(first)
        self._instructions.append(instruction)
        return first

    def complete(self, tickets: Array | slice) -> None:
        self.completed[tickets] = self.barrier.signalled[self.owner[tickets]]

    def read(self, access: Access, first_ticket: int) -> Array:
        """The bytes of each active lane."""
        if not access.rows.size:
            return np.empty((0, access.size), np.uint8)
        starts = self._starts(access)
        granules, count = self._granules(starts, access.size, writing=False)
        writes = gather(self.last_write, granules, count)
        if (late := self._unordered(access, writes, first_ticket)) is not None:
            raise self._race(access, late, writes, "reads", "written")
        member = access.waves % self.barrier.members
        self._stamp(self.last_reads.reshape(-1), granules + member * self.last_write.size, count, access, first_ticket)
        return gather(self.data, starts, access.size)

    def write(self, access: Access, data: Array, first_ticket: int) -> None:
        if not access.rows.size:
            return
        starts = self._starts(access)
        granules, count = self._granules(starts, access.size, writing=True)
        for last_read in self.last_reads:
            reads = gather(last_read, granules, count)
            if reads.any() and (late := self._unordered(access, reads, first_ticket, skip_zero=True)) is not None:
                raise self._race(access, late, reads, "overwrites", "read")
        # Waves may write the same bytes at the same time, as replicated layouts do, if they agree on the value.
        writes = gather(self.last_write, granules, count)
        if (late := self._unordered(access, writes, first_ticket, skip_zero=True)) is not None:
            own_copy = (self.owner[writes] == access.waves[:, None]) & ~self.in_order[first_ticket]
            if (late := late & ~own_copy & self._differs(starts, data, count)).any():
                raise self._race(access, late, writes, "overwrites", "written")
        scatter(self.data, starts, data)
        tickets = self._stamp(self.last_write, granules, count, access, first_ticket)
        writes = gather(self.last_write, granules, count)
        if (late := writes != tickets).any() and (late := late & self._differs(starts, data, count)).any():
            raise self._race(access, late, writes, "overwrites", "written")

    def atomic_starts(self, access: Access, first_ticket: int) -> Array:
        """Where in `data` an atomic acts. It must follow plain writes, but does not race with other atomics."""
        starts = self._starts(access)
        granules, count = self._granules(starts, access.size, writing=True)
        writes = gather(self.last_write, granules, count)
        if (late := self._unordered(access, writes, first_ticket)) is not None:
            raise self._race(access, late, writes, "updates", "written")
        return starts

    def _starts(self, access: Access) -> Array:
        if access.addresses.min() < 0 or access.addresses.max() + access.size > self.size:
            lane = int(np.argmax((access.addresses < 0) | (access.addresses + access.size > self.size)))
            problem = f"{access.size} bytes at {access.addresses[lane]}, but the workgroup has {self.size}"
            raise Fault(f"stray LDS access: {problem}", int(access.rows[lane]))
        starts: Array = access.addresses + access.waves // self.barrier.members * self.pitch
        return starts

    def _granules(self, starts: Array, size: int, writing: bool) -> tuple[Array, int]:
        """Each lane's first granule, and how many it covers. Granules shrink until accesses fit them."""
        bits = int(np.bitwise_or.reduce(starts)) | size
        alignment = bits & -bits
        if alignment < self.granule and (writing or alignment < size):
            factor, self.granule = self.granule // alignment, alignment
            self.last_write = np.repeat(self.last_write, factor)
            self.last_reads = np.repeat(self.last_reads, factor, axis=1)
        return starts >> (self.granule.bit_length() - 1), max(size // self.granule, 1)

    def _stamp(self, table: Array, granules: Array, count: int, access: Access, first_ticket: int) -> Array:
        tickets = np.repeat((access.rows + first_ticket).astype(np.int32), count).reshape(-1, count)
        scatter(table, granules, tickets)
        return tickets

    def _unordered(self, access: Access, earlier: Array, first_ticket: int, skip_zero: bool = False) -> Array | None:
        """Which of the earlier accesses this one is not ordered after, or None if it follows them all."""
        self.completed[0] = -1 if skip_zero else NEVER
        completed = self.completed.take(earlier)
        passed = self.barrier.passed
        if completed.max() < passed[access.ids].min():
            return None
        waves = access.waves[:, None]
        same_queue = self.in_order.take(earlier) & self.in_order[first_ticket]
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
