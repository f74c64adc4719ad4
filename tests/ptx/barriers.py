"""The instructions that wait and signal."""

from tests.ptx.warp import instruction

_RANK = 2**24  # where an address in a cluster's shared memory holds its workgroup


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.missing, self.pending_bytes, self.phase = arrivals, arrivals, 0, 0

    def count(self, arrivals=0, pending_bytes=0):
        """Returns the phase that was counted for."""
        phase = self.phase
        self.missing -= arrivals
        self.pending_bytes += pending_bytes
        if not (self.missing or self.pending_bytes):
            self.missing, self.phase = self.arrivals, phase + 1
        return phase

    def ending(self, phase):
        while self.phase == phase:
            yield


@instruction("bar", whole_warp=True)
def _of_threads(warp, parts, number, threads=None):
    own = warp.workgroup
    threads = int(warp.bits[threads][0]) if threads else own.threads
    barrier = own.barriers.setdefault((warp.bits[number][0], threads), Barrier(threads))
    phase = barrier.count(32)
    return barrier.ending(phase) if parts[1] == "sync" else None


@instruction("barrier", whole_warp=True)
def _of_cluster(warp, parts):
    cluster = warp.workgroup.cluster
    barrier = cluster[0].barriers.setdefault("cluster", Barrier(len(cluster) * cluster[0].threads))
    if parts[2] == "wait":
        yield from barrier.ending(warp.cluster_phase)
    else:
        warp.cluster_phase = barrier.count(32)


@instruction("mapa")
def _in_cluster(warp, _, result, address, rank):
    warp.put(result, warp.bits[address] + warp.bits[rank] * _RANK)


@instruction("mbarrier")
def _in_memory(warp, parts, *operands):
    own = warp.workgroup
    if parts[1] == "init":
        own.barriers[warp.address(operands[0])[0]] = Barrier(int(operands[1]))
        return
    result, address, number = (*operands, "0")[:3]
    addresses, numbers = warp.address(address), warp.bits[number][warp.active].tolist()
    if parts[1] == "try_wait":  # it waits for as long as that takes, so a kernel's loop round it never repeats
        barrier = own.barriers[addresses[0]]
        if barrier.phase % 2 == numbers[0]:
            yield from barrier.ending(barrier.phase)
        warp.put(result, warp.bits["1"])
        return
    for address, pending_bytes in zip(addresses, numbers, strict=True):
        workgroup = own.cluster[address // _RANK] if "shared::cluster" in parts else own
        workgroup.barriers[address % _RANK].count(1, pending_bytes)


@instruction("fence", "griddepcontrol", "prefetch", "setmaxnreg")
def _without_effect(*_):
    pass
