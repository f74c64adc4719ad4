"""MFMA and WMMA. Products and sums are float64, rounded once for each instruction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from roller.emulator.errors import Fault
from roller.emulator.isa import formats, numerics
from roller.emulator.isa.operands import TYPES, Decoder, Reader, register_bits, set_bytes
from roller.emulator.isa.registry import instruction
from roller.emulator.isa.syntax import Operand
from roller.emulator.memory import Array
from roller.emulator.steps import Run
from roller.emulator.waves import Waves

F8F6F4 = ("fp8", "bf8", "fp6", "bf6", "fp4")
SCALE_FORMATS = {"E8": "e8m0", "E5M3": "e5m3", "E4M3": "fp8"}
SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126}


class Scale(NamedTuple):
    operand: Operand
    format: str
    selection: int  # MFMA: which byte; WMMA: which 16 lanes


class Fragment(NamedTuple):
    """A or B. Lane l holds part of line l mod `side`; along K, the lane groups take turns of `turn` registers."""

    operand: Operand
    format: str
    side: int
    lines: int  # `side`, or twice that when a second set of registers holds further lines
    turn: int
    scale: Scale | None


def _turn(decoder: Decoder, name: str, registers: int) -> int:
    if formats.bits(name) == 6:
        return 6
    if decoder.architecture.lanes == 64:
        return min(registers, 4)
    return min(registers, 4 if decoder.architecture.name == "gfx1250" else 2)


def _scales(decoder: Decoder, fragment: Fragment, scale: Scale) -> Reader:
    """Reads (waves, lines, blocks along K)."""
    operand, lines = scale.operand, fragment.lines
    if decoder.architecture.lanes == 64:
        word = decoder.reader(operand, "b32")
        shift = 8 * scale.selection if operand.file == "v" else 23
        return lambda waves: (
            formats.values("e8m0")[waves.spread(word(waves)) >> shift & 0xFF]
            .reshape(waves.count, -1, lines)
            .swapaxes(1, 2)
        )
    data, first = decoder.bytes(operand), 16 * scale.selection if lines == 16 else 0

    def read(waves: Waves) -> Array:
        codes = data(waves)[:, first : first + lines]
        if operand.file != "v" and (operand.file != "s" or (codes != codes[..., :1]).any()):
            raise Fault("the emulator takes WMMA scales from vector registers, or from scalar ones with equal bytes")
        return formats.values(scale.format)[codes]

    return read


def _fragment_reader(decoder: Decoder, fragment: Fragment) -> Reader:
    """Reads (waves, lines, K), scaled. A fragment serves several instructions, so it is kept until overwritten."""
    operand, name, side, lines, turn, scale = fragment
    words, scales = decoder.words(operand), scale and _scales(decoder, fragment, scale)
    registers = register_bits(operand) | (register_bits(scale.operand) if scale else 0)
    tiny = SMALLEST_NORMAL.get(name) if decoder.architecture.name == "gfx90a" else None

    def read(waves: Waves) -> Array:
        batch, key = waves.batch, (fragment, waves.bits)
        if key in batch.fragments:
            return batch.fragments[key][1]
        held = words(waves).reshape(lines // side, -1, turn, waves.count, batch.lanes // side, side)
        data = np.ascontiguousarray(held.transpose(3, 0, 5, 1, 4, 2)).reshape(waves.count, lines, -1)
        numbers = formats.decode(data.view(np.uint8), name)
        if tiny:
            numbers = numerics.flush(numbers, tiny)
        if scales:
            factors = scales(waves)
            numbers.reshape(*factors.shape, -1)[:] *= factors[..., None]
        batch.fragments[key] = registers, numbers
        batch.fragment_registers |= registers
        return numbers

    return read


def _input_formats(decoder: Decoder, types: str) -> list[str]:
    modifiers = decoder.modifiers
    if types == "f8f6f4" and decoder.architecture.lanes == 64:
        return [F8F6F4[decoder.number(field)] for field in ("cbsz", "blgp")]
    if types == "f8f6f4":
        return [modifiers.get(f"matrix_{side}_fmt", "FP8")[-3:].lower() for side in "ab"]
    if types == "iu8":
        return ["i8" if signed else "u8" for signed in decoder.flags("neg_lo")[:2]]
    if unknown := modifiers.keys() & {"cbsz", "abid", "blgp", "neg_lo", "neg_hi", "neg", "clamp"}:
        raise Fault(f"the emulator does not model {unknown.pop()} on this instruction")
    names = ["fp4" if name == "f4" else name for name in types.removesuffix("_1k").split("_")]
    if not set(names) <= formats.FORMATS.keys() - {"f64"}:
        raise Fault("the emulator does not know this instruction")
    return [formats.on(decoder.architecture, name) for name in (names[0], names[-1])]


def _scale_operands(decoder: Decoder) -> list[Scale | None]:
    operands, modifiers = decoder.operands[4:], decoder.modifiers
    if decoder.architecture.lanes == 64:
        selections = zip(operands, decoder.flags("op_sel"), decoder.flags("op_sel_hi"), strict=False)
        return [Scale(operand, "e8m0", low + 2 * high) for operand, low, high in selections] or [None, None]
    return [
        Scale(
            operand,
            SCALE_FORMATS[modifiers.get(f"matrix_{side}_scale_fmt", "E8").rpartition("_")[2]],
            modifiers.get(f"matrix_{side}_scale", "").endswith("ROW1"),
        )
        for side, operand in zip("ab", operands, strict=False)
    ] or [None, None]


def _accumulator(decoder: Decoder, operand: Operand, kind: str) -> Callable[[Waves], Any]:
    """Reads (values of a lane, waves, lanes)."""
    if operand.file == "constant":
        return decoder.reader(operand, kind)
    if kind.endswith("16"):
        data = decoder.bytes(operand)
        return lambda waves: formats.decode(data(waves), kind).transpose(2, 0, 1)
    words = decoder.words(operand)
    return lambda waves: words(waves).view(TYPES[kind])


@instruction(r"v_(?:mfma|wmma)(?:_scale(?:16)?)?_(f32|i32|f16|bf16|bf16f32)_(16|32)x(16|32)x(\d+)_?(\w+)")
def multiply(decoder: Decoder, result: str, *shape_and_types: str) -> Run:
    (m, n, k), (target, a, b, c) = map(int, shape_and_types[:3]), decoder.operands[:4]
    lanes, readers = decoder.architecture.lanes, []
    names = _input_formats(decoder, shape_and_types[3])
    for operand, name, lines, scale in zip((a, b), names, (m, n), _scale_operands(decoder), strict=True):
        needed = lines * k * formats.bits(name) // (32 * lanes)
        if operand.file != "v" or operand.length < needed or (operand.length > needed and formats.bits(name) > 6):
            raise Fault(f"the emulator models one block of {lines}x{k} {name} values, in {needed} vector registers")
        turn = _turn(decoder, name, needed * n // lines)
        readers.append(
            _fragment_reader(decoder, Fragment(operand._replace(length=needed), name, n, lines, turn, scale))
        )
    first, second = readers
    kind = result.removesuffix("f32") or "f32"
    addend, dtype = _accumulator(decoder, c, "f32" if result.endswith("f32") else kind), TYPES[kind]
    decoder.note_write(target)
    rows_per_turn = 4 if lanes == 64 else 8  # the lane groups take turns along the rows, too
    flushes = decoder.architecture.name == "gfx90a" and names[0] in SMALLEST_NORMAL

    def run(waves: Waves) -> None:
        waves.require_all_lanes()
        product = first(waves) @ second(waves).swapaxes(1, 2)
        by_lane = product.reshape(waves.count, -1, lanes // n, rows_per_turn, n).transpose(1, 3, 0, 2, 4)
        total, summand = np.empty(by_lane.shape, np.int64 if kind == "i32" else dtype), addend(waves)
        np.add(by_lane, summand.reshape(by_lane.shape) if summand.size > 1 else summand, out=total, casting="unsafe")
        total = total.astype(dtype, copy=False).reshape(-1, *waves.shape)
        if dtype.itemsize == 2:
            set_bytes(waves, target, total.transpose(1, 2, 0))
        else:
            words = (numerics.flush(total) if flushes else total).view(np.uint32)
            waves.set_vector(slice(target.first, target.first + target.length), words)

    return run
