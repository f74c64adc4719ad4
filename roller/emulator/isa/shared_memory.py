"""DS instructions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from roller.emulator.isa import banks, formats, transfers
from roller.emulator.isa.operands import Decoder, Reader
from roller.emulator.isa.registry import instruction
from roller.emulator.isa.syntax import Operand
from roller.emulator.lds import Access
from roller.emulator.memory import Array, gather, scatter
from roller.emulator.steps import Run
from roller.emulator.waves import Waves

# Transposed reads: the bits of an element, and the lane that supplies element n of lane `to`.
# Of the elements which that lane has read, it is number `to` modulo their count.
TRANSPOSES: dict[str, tuple[int, Callable[[Array, Array], Array]]] = {
    "ds_read_b64_tr_b16": (16, lambda to, n: (to & ~15) + to % 16 // 4 + 4 * n),
    "ds_read_b64_tr_b8": (8, lambda to, n: (to & ~15) + to % 16 // 8 + 2 * n),
    "ds_read_b64_tr_b4": (4, lambda to, n: (to & ~15) + n),
    "ds_load_tr16_b128": (16, lambda to, n: (to & ~7) + n),
    "ds_load_tr8_b64": (8, lambda to, n: (to & ~15) + to % 16 // 8 * 4 + n % 4 + n // 4 * 8),
    "ds_load_tr4_b64": (4, lambda to, n: to // 16 * 8 + n % 8 + n // 8 * 16),
    "ds_load_tr6_b96": (6, lambda to, n: to // 16 * 4 + n % 4 + n // 4 * 8),
}


def begin(waves: Waves, queue: str, registers: int = 0) -> int:
    """Start an access of LDS, which completes when each wave waits on `queue`. Returns its first ticket."""
    batch, ids, bits = waves.batch, waves.ids, waves.bits
    first = batch.lds.draw_tickets(batch.instruction, ids, in_order=queue == "lds")

    def complete(done: int) -> None:
        rows = None if done == bits else np.searchsorted(ids, batch.view(done).ids)
        batch.lds.complete(slice(first, first + len(ids)) if rows is None else first + rows)

    waves.issue(queue, registers, complete)
    return first


def writing_lanes(waves: Waves, addresses: Array) -> Array | None:
    """The active lanes of a write. On gfx1250, compilers switch a lane off with an address near 2**31."""
    if waves.batch.kernel.target != "gfx1250" or addresses.max() < 1 << 30:
        return waves.active
    on: Array = abs(addresses - (1 << 31)) > 1 << 30
    return on if waves.active is None else on & waves.active


def read_lds(waves: Waves, addresses: Array, size: int, ticket: int, active: Array | None) -> Array:
    data = waves.batch.lds.read(Access(waves.ids, ticket, addresses, size, active))
    waves.batch.stats.lds_bytes_read += data.size
    return data


def write_lds(waves: Waves, addresses: Array, data: Array, ticket: int, active: Array | None) -> None:
    size = data.shape[-1]
    data = data.reshape(-1, size) if active is None else data[active]
    waves.batch.lds.write(Access(waves.ids, ticket, addresses, size, active), data)
    waves.batch.stats.lds_bytes_written += data.size
    waves.batch.events += 1


def _addresses(decoder: Decoder, operand: Operand, size: int, pair: str | None, writing: bool) -> Reader:
    """Reads the addresses of each of the instruction's one or two accesses, and counts their bank conflicts."""
    base = decoder.reader(operand, "u32")
    unit = size * (64 if pair and "64" in pair else 1)
    offsets = [unit * decoder.number(f"offset{part}") for part in (0, 1)] if pair else [decoder.number("offset")]

    def read(waves: Waves) -> list[Array]:
        bases = base(waves)
        for offset in offsets:
            banks.count_conflicts(waves, bases, offset, size, writing)
        return [(bases + offset).astype(np.int64) for offset in offsets]

    return read


@instruction(r"ds_(?:read_b(64)_tr_b\d+|load_tr\d+_b(\d+))")
def transposed_read(decoder: Decoder, *sizes: str | None) -> Run:
    (target, address), size = decoder.operands, int(sizes[0] or sizes[1] or 0) // 8
    addresses = _addresses(decoder, address, size, None, writing=False)
    land = transfers.destination(decoder, target, transfers.Width(size, False, None))
    width, source_lane = TRANSPOSES[decoder.opcode]
    count, lane = 8 * size // width, np.arange(decoder.architecture.lanes)[:, None]
    order = source_lane(lane, np.arange(count)) * count + lane % count

    def run(waves: Waves) -> None:
        waves.require_all_lanes()
        ticket, (each,) = begin(waves, "lds", land.registers), addresses(waves)
        transfers.require_alignment(each, 4 if size == 12 else 8, waves.active)
        data = transfers.all_lanes(waves, read_lds(waves, each, size, ticket, waves.active), waves.active)
        codes = formats.unpack(data, width).reshape(waves.count, -1)
        land.write(waves, formats.pack(codes.take(order, axis=1), width))

    return run


@instruction(r"ds_(?:read|load)(2|2st64|_2addr_stride64|_2addr)?_(\w+)")
def read(decoder: Decoder, pair: str | None, suffix: str) -> Run:
    form, (target, address) = transfers.width(suffix), decoder.operands
    addresses = _addresses(decoder, address, form.size, pair, writing=False)
    land = transfers.destination(decoder, target, form)

    def run(waves: Waves) -> None:
        ticket = begin(waves, "lds", land.registers)
        parts = [read_lds(waves, each, form.size, ticket, waves.active) for each in addresses(waves)]
        land.write(waves, transfers.all_lanes(waves, np.concatenate(parts, axis=1) if pair else parts[0], waves.active))

    return run


@instruction(r"ds_(?:write|store)(2|2st64|_2addr_stride64|_2addr)?_(\w+)")
def write(decoder: Decoder, pair: str | None, suffix: str) -> Run:
    form, (address, *values) = transfers.width(suffix), decoder.operands
    addresses = _addresses(decoder, address, form.size, pair, writing=True)
    sources = [transfers.source(decoder, value, form) for value in values]

    def run(waves: Waves) -> None:
        ticket = begin(waves, "lds")
        for each, data in zip(addresses(waves), sources, strict=True):
            write_lds(waves, each, data(waves), ticket, writing_lanes(waves, each))

    return run


@instruction(r"ds_((?:pk_)?(?:add|sub|rsub|and|or|xor|min|max|inc|dec|wrxchg|storexchg|cmpst|cmpstore)_\w+)")
def atomic(decoder: Decoder, suffix: str) -> Run:
    operation, operands = transfers.atomic(suffix), decoder.operands
    form = transfers.Width(operation.size, False, None)
    land = transfers.destination(decoder, operands.pop(0), form) if "_rtn_" in suffix else None
    addresses = _addresses(decoder, operands[0], form.size, None, writing=True)
    sources = [decoder.bytes(operand) for operand in operands[1:]]

    def run(waves: Waves) -> None:
        lds, ticket = waves.batch.lds, begin(waves, "lds", land.registers if land else 0)
        (each,) = addresses(waves)
        transfers.require_alignment(each, form.size, waves.active)
        access = Access(waves.ids, ticket, each, form.size, waves.active)
        if not access.is_empty:
            data = transfers.active_lanes(waves, np.concatenate([read(waves) for read in sources], axis=-1))
            starts = lds.written_starts(access, "updates")  # atomics do not race with each other
            found = operation.apply(starts, data, partial(gather, lds.data), partial(scatter, lds.data))
            waves.batch.events += not np.array_equal(found, gather(lds.data, starts, form.size))
            if land:
                land.write(waves, transfers.all_lanes(waves, found, waves.active))

    return run
