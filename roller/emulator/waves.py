"""The state of the workgroups that run side by side, and views of those waves that are at the same instruction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from roller.emulator.barriers import Barrier
from roller.emulator.counters import SCALAR_REGISTERS, Counters, Operation
from roller.emulator.errors import Fault
from roller.emulator.lds import SharedMemory
from roller.emulator.listing import Instruction, Kernel
from roller.emulator.memory import Array, Memory
from roller.emulator.stats import RunStats
from roller.emulator.visibility import Visibility

VCC, TTMP, M0, NULL, EXEC = 106, 108, 124, 125, 126
FIRST_AGPR = 256
# Compilers move and select undefined registers, so reading one is legal. This is a NaN in f32, f16 and bf16.
JUNK = 0x7FF1_7FF3


def to_lanes(words: Array) -> Array:
    """Lane masks (registers, waves) as booleans (waves, lanes)."""
    return np.unpackbits(np.ascontiguousarray(words.T).view(np.uint8), axis=1, bitorder="little").view(bool)


def from_lanes(lanes: Array) -> Array:
    return np.ascontiguousarray(np.packbits(lanes, axis=1, bitorder="little")).view(np.uint32).T


class Launch(NamedTuple):
    """What the batches of one launch share."""

    kernel: Kernel
    memory: Memory
    stats: RunStats
    visibility: Visibility | None  # only for kernels whose workgroups may talk to each other


class BatchShape(NamedTuple):
    waves_per_group: int
    groups_per_cluster: int
    lds_bytes: int
    lds_granule: int


class Batch:
    """Whole workgroups, with consecutive waves each."""

    def __init__(self, launch: Launch, groups: Array, shape: BatchShape) -> None:
        self.kernel, self.memory, self.stats, self.visibility = launch
        kernel, self.groups, self.shape = launch.kernel, groups, shape
        if self.visibility:
            self.visibility.start_batch(len(groups))
        self.lanes = kernel.architecture.lanes
        self.size = len(groups) * shape.waves_per_group
        self.scalars = np.full((SCALAR_REGISTERS, self.size), JUNK, np.uint32)
        self.scc = np.zeros((self.size, 1), bool)
        used = max(kernel.descriptor.get("next_free_vgpr", FIRST_AGPR), 3)
        ordinary = min(kernel.descriptor.get("accum_offset", used), used)
        count = FIRST_AGPR + used - ordinary if used > ordinary else used
        self.vectors = np.empty((count, self.size, self.lanes), np.uint32)
        self.vectors[:ordinary] = self.vectors[FIRST_AGPR:] = JUNK
        accumulators = (1 << 2 * (used - ordinary)) - 1 << 2 * FIRST_AGPR
        self.missing_registers = ~((1 << 2 * ordinary) - 1 | accumulators) << SCALAR_REGISTERS
        self.scratch_bytes = kernel.descriptor.get("private_segment_fixed_size", 0)
        self.scratch = np.full(self.size * self.lanes * self.scratch_bytes, 0xFF, np.uint8)
        self.counters = Counters()
        self.barrier = Barrier(self.size, shape.waves_per_group)
        self.cluster_barrier = Barrier(self.size, shape.groups_per_cluster, shape.waves_per_group)
        self.lds = SharedMemory(len(groups), shape.lds_bytes, shape.lds_granule, self.barrier)
        self.saturates = np.full(self.size, kernel.descriptor.get("fp16_overflow", 0), bool)  # MODE.FP16_OVFL
        self.events = 0  # rises with whatever may let a blocked wave go on
        self.instruction = Instruction("", "", 0)
        self.fragments: dict[Any, tuple[int, Array]] = {}  # decoded matrix operands, with the registers they came from
        self.fragment_registers = 0
        self._views: dict[int, Waves] = {}

    def view(self, bits: int) -> "Waves":
        if bits not in self._views:
            self._views[bits] = Waves(self, bits)
        return self._views[bits]

    def release(self) -> None:
        """Break the cycle with the views, so that the arrays are freed at once."""
        self._views.clear()

    def forget_fragments(self, registers: int) -> None:
        self.fragments = {key: entry for key, entry in self.fragments.items() if not entry[0] & registers}
        self.fragment_registers = 0
        for sources, _ in self.fragments.values():
            self.fragment_registers |= sources


class Waves:
    """Some waves of a batch. Vector values are (waves, lanes) arrays, scalar values (waves, 1)."""

    def __init__(self, batch: Batch, bits: int) -> None:
        self.batch, self.bits = batch, bits
        self.scalars, self.vectors = batch.scalars, batch.vectors
        flags = np.frombuffer(bits.to_bytes(-(-batch.size // 8), "little"), np.uint8)
        self.ids = np.flatnonzero(np.unpackbits(flags, bitorder="little"))
        self.count = len(self.ids)
        self.shape = (self.count, batch.lanes)
        first, last = int(self.ids[0]), int(self.ids[-1])
        self.index: Any = slice(first, last + 1) if last - first + 1 == self.count else self.ids
        self.active: Array | None = None  # EXEC, or None when every lane is on

    def refresh_exec(self) -> None:
        words = self.mask_words(EXEC)
        self.active = None if words.min() == 0xFFFF_FFFF else to_lanes(words)

    def require_all_lanes(self) -> None:
        """For instructions that work on whole waves. A wave with no lane on merely skips them."""
        if self.active is not None and (partly := self.active.any(axis=1) != self.active.all(axis=1)).any():
            raise Fault("this instruction needs all lanes of its wave, but some are off", int(partly.argmax()))

    def mask_words(self, register: int) -> Array:
        words: Array = self.scalars[register : register + self.batch.lanes // 32, self.index]
        return words

    def subset(self, chosen: Array) -> int:
        """The bits of the waves for which `chosen` is true."""
        count = np.count_nonzero(chosen)
        if count in (0, self.count):
            return self.bits if count else 0
        flags = np.zeros(self.batch.size, bool)
        flags[self.index] = chosen.reshape(-1)
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")

    def set_vector(self, register: int | slice, value: Any) -> None:
        """Write uint32 values to the active lanes."""
        if self.active is not None:
            value = np.where(self.active, value, self.vectors[register, self.index])
        self.vectors[register, self.index] = value

    def spread(self, value: Any) -> Array:
        """A constant, scalar or vector value with one entry for each lane."""
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def lanes_on(self, active: Array | None) -> Array:
        return np.ones(self.shape, bool) if active is None else active

    def issue_towards(self, queue: str, step: int) -> None:
        """Issue a store or a write-back, whose completion brings stores a step closer to other workgroups."""
        complete = self.batch.visibility and self.batch.visibility.completion(step)
        self.issue(queue, 0, (lambda done: complete(self.batch.view(done).ids)) if complete else None)

    def issue(self, queue: str, registers: int = 0, on_completion: Callable[[int], None] | None = None) -> None:
        self.batch.counters.issue(queue, Operation(self.batch.instruction, self.bits, registers, on_completion))
