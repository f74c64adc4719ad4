"""The instructions that wait and signal."""

from tests.ptx.ordering import Agent, Clock
from tests.ptx.warp import instruction

_RANK = 2**24  # where an address in a cluster's shared memory holds its workgroup


class Barrier:
    def __init__(self, arrivals, copies=None):
        self.arrivals, self.missing, self.pending_bytes, self.phase = arrivals, arrivals, 0, 0
        self.copies, self._arrived, self._ended = copies, Clock(), Clock()

    def count(self, warp, arrivals=0, pending_bytes=0):
        """Returns the phase that was counted for."""
        phase = self.phase
        warp.signal(self._arrived)
        self.missing -= arrivals
        self.pending_bytes += pending_bytes
        if not (self.missing or self.pending_bytes):
            self.missing, self.phase = self.arrivals, phase + 1
            if self.copies:
                self.copies.time += 1
                self.copies.finish(self._arrived)
            self._ended.follow(self._arrived)
        return phase

    def ending(self, warp, phase):
        while self.phase == phase:
            yield
        warp.clock.follow(self._ended)


@instruction("bar", whole_warp=True)
def _of_threads(warp, parts, number, threads=None):
    own = warp.workgroup
    threads = int(warp.bits[threads][0]) if threads else own.threads
    barrier = own.barriers.setdefault((warp.bits[number][0], threads), Barrier(threads))
    phase = barrier.count(warp, 32)
    return barrier.ending(warp, phase) if parts[1] == "sync" else None


@instruction("barrier", whole_warp=True)
def _of_cluster(warp, parts):
    cluster = warp.workgroup.cluster
    barrier = cluster[0].barriers.setdefault("cluster", Barrier(len(cluster) * cluster[0].threads))
    if parts[2] == "wait":
        yield from barrier.ending(warp, warp.cluster_phase)
    else:
        warp.cluster_phase = barrier.count(warp, 32)


@instruction("mapa")
def _in_cluster(warp, _, result, address, rank):
    warp.put(result, warp.bits[address] + warp.bits[rank] * _RANK)


@instruction("mbarrier")
def _in_memory(warp, parts, *operands):
    own = warp.workgroup
    if parts[1] == "init":
        own.barriers[warp.address(operands[0])[0]] = Barrier(int(operands[1]), Agent(own.agents, "a box copy"))
        return
    result, address, number = (*operands, "0")[:3]
    addresses, numbers = warp.address(address), warp.bits[number][warp.active].tolist()
    if parts[1] == "try_wait":  # it waits for as long as that takes, so a kernel's loop round it never repeats
        barrier = own.barriers[addresses[0]]
        yield from barrier.ending(warp, barrier.phase - (barrier.phase % 2 != numbers[0]))
        warp.put(result, warp.bits["1"])
        return
    for address, pending_bytes in zip(addresses, numbers, strict=True):
        workgroup = own.cluster[address // _RANK] if "shared::cluster" in parts else own
        workgroup.barriers[address % _RANK].count(warp, 1, pending_bytes)


@instruction("fence")
def _fence(warp, parts):
    if parts[1] == "proxy":
        warp.clock.fence_proxies()
        warp.signal(warp.clock)


@instruction("griddepcontrol")
def _follow_predecessor(warp, parts):
    warp.clock.times[0, warp.workgroup.predecessor.number] |= parts[1] == "wait"


@instruction("prefetch", "setmaxnreg")
def _without_effect(*_):
    pass
