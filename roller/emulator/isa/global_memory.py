"""Scalar, buffer, global and scratch memory instructions, and their copies to and from LDS."""

from collections.abc import Iterator

import numpy as np

from roller.emulator.isa import syntax, transfers
from roller.emulator.isa.addressing import Place, locator
from roller.emulator.isa.control import device_scope, store_queue
from roller.emulator.isa.operands import Decoder
from roller.emulator.isa.registry import instruction
from roller.emulator.isa.shared_memory import begin, read_lds, write_lds, writing_lanes
from roller.emulator.memory import Array, gather, scatter
from roller.emulator.steps import Run
from roller.emulator.visibility import WAITED
from roller.emulator.waves import Waves

SPACES = "(buffer|global|flat|scratch|cluster)"


def _both(mask: Array | None, other: Array) -> Array:
    return other if mask is None else mask & other


def _pieces(place: Place, size: int, active: Array | None) -> Iterator[tuple[slice, Array | None]]:
    """The byte ranges of an access, with the lanes that take part. A buffer checks each dword alone."""
    if place.room is None:
        yield slice(0, size), active
        return
    whole = place.room >= size
    yield slice(0, size), _both(active, whole)
    if size > 4 and (cut := _both(active, ~whole & (place.room >= 4))).any():
        for start in range(0, size - 4, 4):
            yield slice(start, start + 4), cut & (place.room >= start + 4)


def fetch(waves: Waves, place: Place, size: int, active: Array | None, direct: bool = False) -> Array:
    batch = waves.batch
    if place.private:
        return gather(batch.scratch, place.addresses, size)
    (_, lanes), *others = _pieces(place, size, active)
    data = batch.memory.read(place.addresses, size, lanes)
    batch.stats.global_bytes_read += size * int(place.addresses.size if lanes is None else np.count_nonzero(lanes))
    if batch.visibility:
        batch.visibility.load(
            waves.ids, place.addresses, size, np.ones(data.shape[:2], bool) if lanes is None else lanes, direct
        )
    for part, lanes in others:
        data[..., part] |= batch.memory.read(place.addresses + part.start, 4, lanes)
        batch.stats.global_bytes_read += 4 * int(np.count_nonzero(np.asarray(lanes)))
    return data


def deposit(waves: Waves, place: Place, data: Array, active: Array | None) -> None:
    batch = waves.batch
    batch.events += 1
    if place.private:
        scatter(batch.scratch, transfers.active_lanes(waves, place.addresses), transfers.active_lanes(waves, data))
        return
    for part, lanes in _pieces(place, data.shape[-1], active):
        batch.memory.write(place.addresses + part.start, data[..., part], lanes)
        count = place.addresses.size if lanes is None else int(np.count_nonzero(lanes))
        batch.stats.global_bytes_written += count * (part.stop - part.start)


@instruction(r"s_load_(\w+)")
def scalar_load(decoder: Decoder, suffix: str) -> Run:
    form, (target, pointer, displacement) = transfers.width(suffix), decoder.operands
    base, loaded = decoder.reader(pointer, "i64"), decoder.note_load(target)
    offset = decoder.reader(displacement, "u32" if displacement.file == "s" else "i32")
    immediate, factor = decoder.number("offset"), form.size if "scale_offset" in decoder.modifiers else 1

    def run(waves: Waves) -> None:
        addresses = base(waves) + offset(waves).astype(np.int64) * factor + immediate
        transfers.require_alignment(addresses, min(form.size, 4), None)
        data = waves.batch.memory.read(addresses[:, 0], form.size)
        if waves.batch.visibility:
            waves.batch.visibility.load(waves.ids, addresses, form.size, np.ones(addresses.shape, bool), False)
        waves.issue("scalar", loaded)
        words = transfers.extend(data, form) if form.size < 4 else data.view(np.uint32).T
        waves.scalars[target.first : target.first + target.length, waves.index] = words

    return run


@instruction(r"(?:global|cluster)_(load_async_to|store_async_from)_lds_(\w+)")
def asynchronous_copy(decoder: Decoder, direction: str, suffix: str) -> Run:
    """gfx1250. In a multicast each workgroup asks for its own copy, so it acts as a plain load."""
    size, operands, loads = transfers.width(suffix).size, decoder.operands, direction.startswith("load")
    lds_address, immediate = decoder.reader(operands.pop(0 if loads else 1), "u32"), decoder.number("offset")
    locate = locator(decoder, "global", operands, size)

    def run(waves: Waves) -> None:
        addresses = (lds_address(waves) + immediate).astype(np.int64)
        active = writing_lanes(waves, addresses)
        if loads:
            write_lds(waves, addresses, fetch(waves, locate(waves), size, active), begin(waves, "async"), active)
            return
        data = read_lds(waves, addresses, size, begin(waves, "async"), active)
        deposit(waves, locate(waves), transfers.all_lanes(waves, data, active), active)

    return run


def _load_to_lds(decoder: Decoder, space: str, form: transfers.Width) -> Run:
    """gfx9: lane i writes at M0 + offset + i slots. A slot is a dword, or four."""
    locate, start = locator(decoder, space, decoder.operands, form.size), decoder.reader(syntax.operand("m0"), "u32")
    slots = decoder.number("offset") + np.arange(decoder.architecture.lanes) * (4 if form.size <= 4 else 16)

    def run(waves: Waves) -> None:
        data = fetch(waves, locate(waves), form.size, waves.active)
        if form.size < 4:
            data = transfers.extend(data, form)[..., None].view(np.uint8)
        addresses = start(waves) + slots
        transfers.require_alignment(addresses, 4, waves.active)
        write_lds(waves, addresses, data, begin(waves, "load"), waves.active)

    return run


@instruction(rf"{SPACES}_load_(lds_)?(\w+)")
def load(decoder: Decoder, space: str, to_lds: str | None, suffix: str) -> Run:
    form, (target, *address) = transfers.width(suffix), decoder.operands
    if to_lds or "lds" in decoder.modifiers:
        return _load_to_lds(decoder, space, form)
    locate, land = locator(decoder, space, address, form.size), transfers.destination(decoder, target, form)
    direct = device_scope(decoder)

    def run(waves: Waves) -> None:
        data = fetch(waves, locate(waves), form.size, waves.active, direct)
        waves.issue("load", land.registers)
        land.write(waves, data)

    return run


@instruction(rf"{SPACES}_store_(\w+)")
def store(decoder: Decoder, space: str, suffix: str) -> Run:
    form, operands, queue = transfers.width(suffix), decoder.operands, store_queue(decoder)
    data = transfers.source(decoder, operands.pop(0 if space == "buffer" else 1), form)
    locate = locator(decoder, space, operands, form.size)
    direct = device_scope(decoder)

    def run(waves: Waves) -> None:
        batch, place = waves.batch, locate(waves)
        deposit(waves, place, data(waves), waves.active)
        if batch.visibility and not place.private:
            lanes = waves.lanes_on(next(_pieces(place, form.size, waves.active))[1])
            batch.visibility.store(batch.instruction, waves.ids, place.addresses, form.size, lanes, direct)
        waves.issue_towards(queue, WAITED)

    return run


@instruction(rf"{SPACES}_atomic_(\w+)")
def atomic(decoder: Decoder, space: str, suffix: str) -> Run:
    operation, operands, modifiers = transfers.atomic(suffix), decoder.operands, decoder.modifiers
    returns = "glc" in modifiers or "sc0" in modifiers or "RETURN" in modifiers.get("th", "")
    land, queue = None, "load" if returns else store_queue(decoder)
    if returns:
        target = (operands[0] if space == "buffer" else operands.pop(0))._replace(length=operation.size // 4)
        land = transfers.destination(decoder, target, transfers.Width(operation.size, False, None))
    data = decoder.bytes(operands.pop(0 if space == "buffer" else 1))
    locate = locator(decoder, space, operands, operation.size)

    def run(waves: Waves) -> None:
        batch, place = waves.batch, locate(waves)
        lanes = waves.lanes_on(next(_pieces(place, operation.size, waves.active))[1])
        if batch.visibility:
            batch.visibility.synchronise(waves.ids[lanes.any(axis=1)])
        transfers.require_alignment(place.addresses, operation.size, lanes)
        before = batch.memory.read(place.addresses, operation.size, lanes)
        found = operation.apply(place.addresses[lanes], data(waves)[lanes], batch.memory.read, batch.memory.write)
        batch.events += not np.array_equal(before, batch.memory.read(place.addresses, operation.size, lanes))
        batch.stats.global_bytes_read += found.size
        batch.stats.global_bytes_written += found.size
        waves.issue(queue, land.registers if land else 0)
        if land:
            land.write(waves, transfers.all_lanes(waves, found, lanes))

    return run
