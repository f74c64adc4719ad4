"""The instructions that use memory: loads and stores, box copies, and the matrix unit."""

import re

import numpy as np

from roller.ops.expr import round_up
from tests.ptx.errors import PtxError
from tests.ptx.warp import LANES, TYPES, bits_of, instruction, members, values_of

_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}  # by a descriptor's code
_TF32 = np.uint32(0xFFFFE000)


class Memory:
    """Bytes that start as NaN in every float type. Those outside the spans are out of bounds."""

    def __init__(self, spans):
        end = round_up(max(span.stop for span in spans), 16)
        self.bytes, self._is_mapped = np.full(end, 255, np.uint8), np.zeros(end + 1, bool)
        for span in spans:
            self._is_mapped[span] = True

    def items(self, addresses, size, alignment=0):
        """An array of unsigned items of this size, and the index of each address in it."""
        if (addresses % (alignment or size)).any():
            raise PtxError("a misaligned access")
        ends = np.array([addresses, addresses + (alignment or size) - 1])
        if not self._is_mapped[ends.clip(-1, len(self.bytes))].all():
            raise PtxError("an access out of bounds")
        return self.bytes.view(f"u{size}"), addresses // size


def _bytes(addresses, size):
    return addresses[..., None] + np.arange(size)


def _in_shared(warp, parts, address, size, width):
    """Items for a warp's own load or store, of `width` bytes at each address."""
    addresses, history = warp.address(address), warp.workgroup.history
    found = warp.workgroup.shared.items(addresses, size, width)
    (history.write if parts[0].startswith("st") else history.read)(_bytes(addresses, width), warp.agent, warp.clock)
    return found


def _accessed(warp, parts, address, count):
    size = TYPES[parts[-1]].itemsize
    if "shared" in parts:
        return _in_shared(warp, parts, address, size, size * count)
    return warp.reach_global_memory().items(warp.address(address), size, size * count)


def _spread(warp, values):
    bits = np.zeros(32, np.uint64)
    bits[warp.active] = values
    return bits


@instruction("ld")
def _load(warp, parts, results, address):
    if parts[1] == "param":
        warp.put(results, _spread(warp, warp.workgroup.arguments[warp.address(address)[0]]))
        return
    items, indices = _accessed(warp, parts, address, len(members(results)))
    for i, result in enumerate(members(results)):
        warp.put(result, _spread(warp, items[indices + i]))


@instruction("st")
def _store(warp, parts, address, sources):
    items, indices = _accessed(warp, parts, address, len(members(sources)))
    for i, source in enumerate(members(sources)):
        items[indices + i] = warp.bits[source][warp.active]


@instruction("atom")
def _add_atomically(warp, parts, result, address, amount):
    items, (index,) = _accessed(warp, parts, address, 1)
    warp.put(result, _spread(warp, items[index]))
    items[index] += warp.read(amount, parts[-1])[warp.active][0]


def _matrices(warp, parts, address, registers):
    """Each register, with the items of shared memory and where its two halves are among them."""
    items, rows = _in_shared(warp, parts, address, 2, 16)
    row, column = np.broadcast_arrays(LANES // 4, LANES % 4 * 2 + np.arange(2)[:, None])
    row, column = (column, row) if "trans" in parts else (row, column)
    return [(register, items, rows[8 * i + row] + column) for i, register in enumerate(members(registers))]


@instruction("ldmatrix", whole_warp=True)
def _load_matrices(warp, parts, results, address):
    for result, items, indices in _matrices(warp, parts, address, results):
        low, high = items[indices].astype(np.uint64)
        warp.put(result, low | high << 16)


@instruction("stmatrix", whole_warp=True)
def _store_matrices(warp, parts, address, sources):
    for source, items, indices in _matrices(warp, parts, address, sources):
        items[indices] = np.array([warp.bits[source], warp.bits[source] >> 16])


def _swizzled(addresses, span):
    return addresses ^ (addresses >> 7 & max(span // 16 - 1, 0)) << 4


def _commit_or_wait(warp, queue, parts, operands):
    if "commit_group" in parts:
        queue.time += 1
    elif "wait_group" in parts:
        queue.finish(warp.clock, int(operands[0]))


@instruction("cp")
def _copy_box(warp, parts, *operands):
    if parts[3] != "tensor":
        _commit_or_wait(warp, warp.stores, parts, operands)
        return
    loads, own = parts[5] != "global", warp.workgroup
    tile, (map_name, coordinates) = operands[not loads], members(operands[loads])
    (start,), (number,) = warp.address(tile), warp.bits[map_name][warp.active]
    shape, base = own.arguments[number]
    origin = np.array([warp.read(x, "s32")[warp.active] for x in members(coordinates)])
    size = shape.element_bytes
    if start % 128 or base % 16 or origin[0, 0] * size % 16:
        raise PtxError("a misaligned box")
    places = origin + np.indices(shape.box[::-1]).reshape(len(origin), -1)[::-1]
    inside = ((places >= 0) & (places < np.array(shape.extents)[:, None])).all(0)
    addresses = base + np.array([size, *shape.strides]) @ places[:, inside]
    tensor, indices = warp.reach_global_memory().items(addresses, size)
    in_tile = _swizzled(start + size * np.arange(len(inside)), shape.swizzle_bytes)
    for workgroup in own.cluster if "multicast::cluster" in parts else [own]:
        shared, slots = workgroup.shared.items(in_tile, size)
        if loads:
            barrier = workgroup.barriers[warp.address(operands[2])[0]]
            workgroup.history.write(_bytes(in_tile, size), barrier.copies, warp.clock)
            shared[slots], shared[slots[inside]] = 0, tensor[indices]
            barrier.count(warp, pending_bytes=-size * len(inside))
        else:
            workgroup.history.read(_bytes(in_tile[inside], size), warp.stores, warp.clock, is_asynchronous=True)
            tensor[indices] = shared[slots[inside]]


def _described(warp, descriptor, rows, size, across_k):
    """Rows of 32 bytes along k, from where a descriptor says that they lie."""
    bits, rows, k = int(warp.bits[descriptor][0]), rows[:, None], np.arange(32 // size)
    start, leading, stride = ((bits >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    span = _SWIZZLE_BYTES[bits >> 62]
    if across_k:
        offsets = rows * size % span + rows * size // span * leading + k % 8 * span + k // 8 * stride
    else:
        offsets = rows % 8 * span + rows // 8 * stride + k * size
    items, indices = warp.workgroup.shared.items(_swizzled(start + offsets, span), size)
    warp.workgroup.history.read(_bytes(indices * size, size), warp.multiplies, warp.clock, is_asynchronous=True)
    return items[indices]


@instruction("wgmma", whole_warp=True)
def _multiply(warp, parts, *operands):
    """A warp's 16 rows. Sums are rounded once, which is finer than the hardware's."""
    if parts[1] != "mma_async":
        _commit_or_wait(warp, warp.multiplies, parts, operands)
        return
    (sums, a, b, accumulates, *flags), (shape, total, *kinds) = operands, parts[4:]
    width, size = int(re.findall(r"\d+", shape)[1]), TYPES[kinds[0]].itemsize
    a_across, b_across = (size == 2 and flag == "1" for flag in ["0", "0", *flags][-2:])
    if a[0] == "{":
        words = np.array([warp.read(x, "b32") for x in members(a)])
        left = words.reshape(2, 2, 8, 4).transpose(1, 2, 0, 3).reshape(16, 8).view(f"u{size}")
    else:
        left = _described(warp, a, warp.number % 4 * 16 + np.arange(16), size, a_across)
    both = zip((left, _described(warp, b, np.arange(width), size, b_across)), kinds, strict=True)
    left, right = (values_of(x & _TF32 if kind == "tf32" else x, kind).astype(float) for x, kind in both)
    products = (left @ right.T).reshape(2, 8, width // 8, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    if warp.bits[accumulates][0]:
        products = products + values_of(np.array([warp.bits[x] for x in members(sums)]), total)
    warp.bits.update(zip(members(sums), bits_of(products, total), strict=True))
