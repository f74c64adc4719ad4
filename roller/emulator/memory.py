"""Global memory: host arrays mapped, in place, far apart in a 48-bit address space."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from roller.emulator.errors import EmulatorError, Fault

# NumPy's stubs lose the dtype in most arithmetic, so the name documents and does not constrain.
type Array = Any

SLOT_BITS = 38
SLOTS = 1 << (47 - SLOT_BITS)
CODE, KERNARG, PACKET, SCRATCH = (slot << SLOT_BITS for slot in range(1, 5))
CONSTANTS = CODE + (1 << 28)
FIRST_USER_SLOT = 5
# A region starts just under a multiple of 4 GiB, so a lost carry in address arithmetic shows on small arrays too.
START_IN_SLOT = (1 << 36) - 256


def _runs(array: Array, starts: Array, count: int) -> tuple[Array, Array]:
    """A view of `array` in which one item is a whole run of `count`, and the index of each start in it."""
    size = count * array.itemsize
    dtype = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    if count == 1:
        return array.view(dtype), starts
    if not (count & count - 1 or np.bitwise_or.reduce(starts, axis=None) & count - 1):  # aligned: four times as fast
        return np.ndarray((array.size // count,), dtype, array), starts >> count.bit_length() - 1
    return np.ndarray((max(array.size - count + 1, 0),), dtype, array, strides=(array.itemsize,)), starts


def gather(array: Array, starts: Array, count: int) -> Array:
    """The runs of `count` items at `starts`, along a new last axis."""
    runs, index = _runs(array, starts, count)
    # take() would copy the whole array if it were not laid out plainly.
    chosen = runs.take(index) if runs.flags.c_contiguous and runs.flags.aligned else np.ascontiguousarray(runs[index])
    return chosen.view(array.dtype).reshape(*starts.shape, count)


def scatter(array: Array, starts: Array, values: Array) -> None:
    """The inverse of `gather`."""
    runs, index = _runs(array, starts, values.shape[-1])
    runs[index] = np.ascontiguousarray(values).view(runs.dtype)[..., 0]


@dataclass(frozen=True)
class Region:
    base: int
    data: Array
    writable: bool
    name: str


class Memory:
    """The arrays that a kernel may touch. Any other address is an error."""

    def __init__(self) -> None:
        self._regions: dict[int, Region] = {}

    def map(self, array: Array, writable: bool, name: str, address_alignment_offset: int = 0) -> int:
        """Map a contiguous 1-D uint8 array; its address is a multiple of 256 plus `address_alignment_offset`."""
        if array.dtype != np.uint8 or array.ndim != 1 or not array.flags.c_contiguous:
            raise EmulatorError(f"{name}: map takes a contiguous 1-D uint8 array, not {array.dtype} {array.shape}")
        if writable and not array.flags.writeable:
            raise EmulatorError(f"{name}: the array is read-only, so it cannot be mapped as writable")
        slot = FIRST_USER_SLOT + len(self._regions)
        start = START_IN_SLOT + address_alignment_offset
        if slot >= SLOTS or start + array.size > 1 << SLOT_BITS:
            raise EmulatorError(f"{name}: a Memory holds at most {SLOTS - FIRST_USER_SLOT} arrays of up to 192 GiB")
        self._regions[slot] = Region((slot << SLOT_BITS) + start, array, writable, name)
        return self._regions[slot].base

    @property
    def size(self) -> int:
        return sum(region.data.size for region in self._regions.values())

    def writable(self, max_bytes: int) -> list[Region]:
        return [region for region in self._regions.values() if region.writable and region.data.size <= max_bytes]

    def extended(self, *regions: Region) -> "Memory":
        """This memory and one launch's own regions."""
        memory = Memory()
        memory._regions = self._regions | {region.base >> SLOT_BITS: region for region in regions}
        return memory

    def read(self, addresses: Array, size: int, active: Array | None = None) -> Array:
        """`size` bytes at each int64 address, along a new last axis; zeros where not active."""
        chosen = addresses if active is None else addresses[active]
        located = self._locate(addresses, chosen, size, "reads")
        parts = [gather(region.data, chosen[part] - region.base, size) for region, part in located]
        data = parts[0] if len(parts) == 1 else np.empty((*chosen.shape, size), np.uint8)
        for (_, part), values in zip(located, parts, strict=True) if len(parts) > 1 else ():
            data[part] = values
        if active is None:
            return data
        padded = np.zeros((*addresses.shape, size), np.uint8)
        scatter(padded.reshape(-1), np.flatnonzero(active) * size, data)
        return padded

    def write(self, addresses: Array, data: Array, active: Array | None = None) -> None:
        chosen, data = (addresses, data) if active is None else (addresses[active], data[active])
        for region, part in self._locate(addresses, chosen, data.shape[-1], "writes"):
            scatter(region.data, chosen[part] - region.base, data[part])

    def _locate(self, addresses: Array, chosen: Array, size: int, verb: str) -> list[tuple[Region, Any]]:
        """Each region that `chosen` touches, with the index of its addresses."""
        if not chosen.size:
            return []
        low, high = int(chosen.min()), int(chosen.max())
        spans: list[tuple[Any, int, int]] = [(..., low, high)]
        if low >> SLOT_BITS != high >> SLOT_BITS:
            slots = chosen >> SLOT_BITS
            parts = [slots == slot for slot in np.unique(slots)]
            spans = [(part, int(chosen[part].min()), int(chosen[part].max())) for part in parts]
        found = []
        for part, low, high in spans:
            region = self._regions.get(low >> SLOT_BITS)
            if region is None:
                stray, problem = low, f"at {low % 2**64:#x}, where nothing is mapped"
            elif low < region.base or high + size > region.base + region.data.size:
                stray = low if low < region.base else high
                problem = f"at offset {stray - region.base} of {region.name}, which has {region.data.size} bytes"
            elif verb == "writes" and not region.writable:
                stray, problem = low, f"at offset {low - region.base} of {region.name}, which is read-only"
            else:
                found.append((region, part))
                continue
            raise Fault(f"stray access: {verb} {size} bytes {problem}", int(np.argwhere(addresses == stray)[0, 0]))
        return found
