"""Counts LDS bank conflicts. Lanes conflict only within the group that is served together."""

from functools import cache, lru_cache

import numpy as np

from roller.emulator.architectures import Architecture
from roller.emulator.memory import Array
from roller.emulator.waves import Waves

# Measured groups of 128-bit reads, in runs of four lanes; the upper 32 lanes repeat them.
WIDE_READ_GROUPS = {"gfx942": ((0, 5), (1, 4), (2, 7), (3, 6)), "gfx950": ((0, 3, 5, 6), (1, 2, 4, 7))}


@cache
def _service(architecture: Architecture, size: int, writing: bool) -> tuple[int, Array]:
    """The number of banks, and the lanes of each group."""
    name, banks = architecture.name, architecture.lds_banks
    if name == "gfx950" and (writing or size == 12):
        name, banks = "gfx942", 32
    if size >= 12 and not writing and name in WIDE_READ_GROUPS:
        runs = np.array(WIDE_READ_GROUPS[name])
        lower = (4 * runs[..., None] + np.arange(4)).reshape(len(runs), -1)
        return banks, np.concatenate([lower, lower + 32])
    together = min(banks // (4 if size == 12 else max(size // 4, 1)), architecture.lanes)
    return banks, np.arange(architecture.lanes).reshape(-1, together)


@lru_cache(maxsize=128)
def _extra_cycles(architecture: Architecture, addresses: bytes, size: int, writing: bool) -> int:
    banks, groups = _service(architecture, size, writing)
    starts = np.frombuffer(addresses, np.int32).reshape(-1, architecture.lanes)[:, groups, None]
    words = np.where(starts < 0, -1, (starts >> 2) + np.arange(max(size // 4, 1), dtype=np.int32))
    words = np.sort(words.reshape(len(words) * len(groups), -1), axis=1)
    distinct = np.diff(words, axis=1, prepend=-1) != 0  # lanes that want the same word share it
    slots = np.arange(len(words))[:, None] * banks + words % banks
    depth = np.bincount(slots[distinct], minlength=len(words) * banks).reshape(-1, banks).max(axis=1)
    return int(np.maximum(depth - 1, 0).sum())


def count_conflicts(waves: Waves, bases: Array, offset: int, size: int, writing: bool) -> None:
    # Whole words added to every lane change no conflict, so leaving them out lets a loop's accesses share one count.
    addresses = (bases + offset % 4 & 0xFF_FFFF).view(np.int32)
    if waves.active is not None:
        addresses = np.where(waves.active, addresses, -1)
    batch = waves.batch
    if extra := _extra_cycles(batch.kernel.architecture, addresses.tobytes(), size, writing):
        batch.stats.bank_conflicts += extra
        batch.stats.bank_conflicts_by_line[batch.instruction.line] += extra
