"""Facts about compiled kernels that pictures and tests both ask for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from roller.lowering.control import Copy, Register, find
from roller.lowering.copies import WIDEST_ACCESS, byte_offset
from roller.lowering.cut import cut
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.shared import Shared, places
from roller.lowering.symbols import Symbols
from roller.lowering.target import Target
from roller.ops.expr import evaluate, variables
from roller.program import Program


def fused_tags(program: Program) -> list[set[int]]:
    """The tags that each kernel computes, in order. Launches that only rewrite a product's operands are not listed."""
    cmd, call = program.command, program.described_call
    held = {f"\0value{tag}": tag for tag in range(len(cmd.operations))}  # by the name of the memory that holds it
    held |= {name: cmd.source(cmd.operations[store].operands[0]) for name, store in cmd.stores.items()}
    kernels = []
    for job in cut(cmd, call, Symbols(cmd, call, program.target.units), program.given_parameters):
        names = [place.memory.name for place in job.places]
        written, read = names[: len(job.writes)], {held.get(name) for name in names[len(job.writes) :]}
        tags = {cmd.stores.get(name, held[name]) for name in written}
        for tag in reversed(range(len(cmd.operations))):
            if tag in tags:
                tags |= set(map(int, cmd.operations[tag].operands)) - read
        kernels.append({tag for tag in tags if not cmd.name(tag)})
    return kernels


@dataclass(frozen=True)
class SharedAccess:
    """One wave's read or write of shared memory."""

    buffer: Shared
    writes: bool
    size_bytes: int  # for each lane
    addresses: NDArray[np.int64]  # of each lane's first byte
    target: Target

    @cached_property
    def lanes(self) -> list[list[list[int]]]:
        """For each group of lanes that is served together and each bank, one lane for each word that is asked for."""
        found, banks = [], self.target.banks_for(self.writes)
        for group in self.target.conflict_groups(self.size_bytes, self.writes):
            askers: list[dict[int, int]] = [{} for _ in range(banks)]
            for lane in group:
                first = int(self.addresses[lane]) // 4
                for word in range(first, first + -(-self.size_bytes // 4)):
                    askers[word % banks].setdefault(word, lane)
            found.append([list(bank.values()) for bank in askers])
        return found

    @property
    def conflicts(self) -> int:
        """The passes through the banks beyond those of a perfect access."""
        return sum(max(map(len, group)) - 1 for group in self.lanes)


def shared_accesses(kernel: KernelGraph) -> list[SharedAccess]:
    """The first wave's worst read, and worst write, of each buffer that lanes address themselves."""
    lanes, starts = np.arange(kernel.target.wave_size), places(kernel.shared)[0]
    worst: dict[tuple[str, bool], SharedAccess] = {}
    for copy in find(kernel.body, Copy):
        buffer, writes = copy.views[0].memory, isinstance(copy.source, Register)
        if copy.is_asynchronous or not isinstance(buffer, Shared):
            continue
        offset = byte_offset(copy.views[0].offset, buffer.dtype)
        addresses = starts[buffer.label] + evaluate(offset, dict.fromkeys(variables(offset), 0) | {"lane": lanes})
        size = min(max(len(copy.elements), buffer.dtype.group) * buffer.dtype.bits // 8, WIDEST_ACCESS)
        size = 1 << (size - 1).bit_length()  # 12 bytes of fp6 take the turn of 16
        access = SharedAccess(buffer, writes, size, addresses + 0 * lanes, kernel.target)
        if access.conflicts > worst.setdefault((buffer.label, writes), access).conflicts:
            worst[buffer.label, writes] = access
    return list(worst.values())
