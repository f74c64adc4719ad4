"""gfx1250's tensor data mover (TDM): one instruction copies a tile of up to five dimensions, whatever EXEC says."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from roller.emulator.errors import Fault
from roller.emulator.isa.addressing import Place
from roller.emulator.isa.global_memory import deposit, fetch
from roller.emulator.isa.operands import Decoder
from roller.emulator.isa.registry import instruction
from roller.emulator.isa.shared_memory import begin, read_lds, write_lds
from roller.emulator.memory import Array
from roller.emulator.steps import Run
from roller.emulator.waves import Waves

# Bit positions in the four descriptor groups, laid end to end: they start at 0, 128, 384 and 512.
TENSOR_SIZES = (176, 208, 384, 416, 560)  # 32 bits each, fastest dimension first
TILE_SIZES = (240, 256, 272, 496, 592)  # 16 bits each
STRIDES = (288, 336, 448, 512)  # 48 bits each, in elements, from the second dimension on
UNMODELLED = {"gather": 31, "an LDS barrier": 146, "iteration": 147}


class Tile(NamedTuple):
    """A copy, cut into equal chunks."""

    global_addresses: Array
    lds_addresses: Array
    inside: Array  # elsewhere a load writes zeros and a store does nothing
    chunk: int


def _tile(descriptor: int, loads: bool) -> Tile | None:
    def field(start: int, size: int) -> int:
        return descriptor >> start & (1 << size) - 1

    shape = [field(start, 16) for start in TILE_SIZES]
    if not field(0, 2) or not shape[0]:
        return None
    for feature, bit in UNMODELLED.items():
        if field(bit, 1):
            raise Fault(f"the emulator does not model tensor copies with {feature}")
    shape = shape[: max(rank for rank, size in enumerate(shape, 1) if size)]
    element, limits = 1 << field(144, 2), [field(start, 32) for start in TENSOR_SIZES]
    chunk = int(np.gcd.reduce([16, shape[0] * element, min(limits[0], shape[0]) * element, 8 << field(150, 3)]))
    ranges = [np.arange(0, shape[0], chunk // element), *map(np.arange, shape[1:])]
    strides = [1, *(field(start, 48) for start in STRIDES)]
    offsets = reduce(np.add.outer, [each * stride for each, stride in zip(ranges, strides, strict=False)][::-1])
    inside = reduce(np.logical_and.outer, [each < limit for each, limit in zip(ranges, limits, strict=False)][::-1])
    lds = np.arange(offsets.size) * chunk
    if loads and field(148, 1):  # padding after every so many bytes
        lds += lds // (8 << field(150, 3)) * 4 * (field(153, 7) + 1)
    return Tile(
        field(64, 57) + element * offsets.reshape(1, -1), field(32, 32) + lds[None], inside.reshape(1, -1), chunk
    )


@instruction(r"tensor_(load_to|store_from)_lds(?:_d2)?")
def tensor_copy(decoder: Decoder, direction: str) -> Run:
    groups, loads = [decoder.words(operand) for operand in decoder.operands if operand.length], direction == "load_to"

    def copy(wave: Waves, descriptor: int, ticket: int) -> None:
        if (tile := _tile(descriptor, loads)) is None:
            return
        place = Place(tile.global_addresses)
        if loads:
            write_lds(wave, tile.lds_addresses, fetch(wave, place, tile.chunk, tile.inside), ticket, None)
        else:
            data = np.zeros((*tile.inside.shape, tile.chunk), np.uint8)
            data[tile.inside] = read_lds(wave, tile.lds_addresses, tile.chunk, ticket, tile.inside)
            deposit(wave, place, data, tile.inside)

    def run(waves: Waves) -> None:
        words, first_ticket = np.concatenate([read(waves)[..., 0] for read in groups]), begin(waves, "tensor")
        for row, wave in enumerate(waves.ids.tolist()):
            try:
                copy(waves.batch.view(1 << wave), int.from_bytes(words[:, row].tobytes(), "little"), first_ticket + row)
            except Fault as fault:
                fault.row = row
                raise

    return run
