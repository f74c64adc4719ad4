"""Conversions to and from the 8-, 6- and 4-bit formats."""

import numpy as np

from roller.emulator.errors import Fault
from roller.emulator.isa import formats
from roller.emulator.isa.operands import BITS, Decoder, Field, Reader, Writer, set_bytes
from roller.emulator.isa.registry import instruction
from roller.emulator.isa.syntax import Operand
from roller.emulator.isa.vector import SDWA_FIELDS, result_field
from roller.emulator.steps import Run
from roller.emulator.waves import Waves

NARROW, WIDE = "(fp8|bf8|fp6|bf6|fp4)", "(f32|f16|bf16)"


def _scale(decoder: Decoder, operand: Operand | None) -> Reader:
    """Only the exponent of a scale counts, as an E8M0 code."""
    if operand is None:
        return lambda waves: 1.0
    word = decoder.reader(operand, "b32")
    return lambda waves: formats.values("e8m0")[word(waves) >> 23 & 0xFF][..., None]


def _bytes_writer(decoder: Decoder, target: Operand, field: Field | None) -> Writer:
    if field is None:
        decoder.note_write(target)
        return lambda waves, data: set_bytes(waves, target, data)
    write = decoder.writer(target, "b32", field)
    return lambda waves, data: write(waves, data.view(BITS[data.shape[-1]])[..., 0])


def _source_offset(decoder: Decoder, source: Operand, size: int, scaled: bool) -> int:
    """Which byte a source of less than a register starts at."""
    if size > 2:
        return 0
    if "src0_sel" in decoder.modifiers:
        return SDWA_FIELDS[decoder.modifiers["src0_sel"]].shift // 8
    selection = decoder.flags("op_sel")
    if size == 2:
        return 2 * (selection[0] if source.half is None else source.half)
    return selection[0] + 2 * selection[1] if scaled else decoder.number("byte_sel")


@instruction(rf"v_cvt_(scalef32_)?(?:pk(\d*)_)?{WIDE}_{NARROW}")
def widen(decoder: Decoder, scaled: str | None, packing: str | None, wide: str, narrow: str) -> Run:
    target, source, *rest = decoder.operands
    count = 1 if packing is None else int(packing or 2)
    narrow = "e5m3" if "clamp" in decoder.modifiers else formats.on(decoder.architecture, narrow)
    size = count * formats.bits(narrow) // 8
    start = _source_offset(decoder, source, size, bool(scaled))
    data, scale = decoder.bytes(source), _scale(decoder, rest[0] if scaled else None)
    half = result_field(decoder, wide, 3) if count == 1 else None
    write = _bytes_writer(decoder, target, half)

    def run(waves: Waves) -> None:
        numbers = formats.decode(data(waves)[..., start : start + size], narrow) * scale(waves)
        write(waves, formats.encode(numbers, wide))

    return run


@instruction(rf"v_cvt_scale_pk(?:8|16)_{WIDE}_{NARROW}")
def widen_with_shared_scales(decoder: Decoder, wide: str, narrow: str) -> Run:
    """gfx1250. Both halves of the wave take E8M0 scales from lanes 0-15; below 8 bits, each takes its own byte."""
    if decoder.number("scale_sel"):
        raise Fault("the emulator models scale_sel:0 only")
    target, source, scales = decoder.operands
    data, codes, write = decoder.bytes(source), decoder.bytes(scales), _bytes_writer(decoder, target, None)
    half, lane = np.divmod(np.arange(decoder.architecture.lanes), 16)
    byte = half * (formats.bits(narrow) < 8)

    def run(waves: Waves) -> None:
        factors = formats.values("e8m0")[codes(waves)[:, lane, byte, None]]
        write(waves, formats.encode(formats.decode(data(waves), narrow) * factors, wide))

    return run


@instruction(rf"v_cvt_(scalef32_)?(?:2x)?pk(\d*)_{NARROW}_{WIDE}")
def narrow_down(decoder: Decoder, scaled: str | None, packing: str, narrow: str, wide: str) -> Run:
    target, *sources = decoder.operands
    if "clamp" in decoder.modifiers:
        raise Fault("the emulator does not model conversion to e5m3")
    scale, narrow = _scale(decoder, sources.pop() if scaled else None), formats.on(decoder.architecture, narrow)
    selection, field = decoder.flags("op_sel"), None
    if not packing and narrow == "fp4":
        field = Field(8 * (selection[2] + 2 * selection[3]), 8)
    elif not packing:
        field = Field(16 * decoder.modifiers.get("op_sel", "").endswith("1]"), 16)
    write = _bytes_writer(decoder, target, field)
    singles = not packing and wide == "f32"
    readers = [decoder.reader(source, "f32") if singles else decoder.bytes(source) for source in sources]

    def run(waves: Waves) -> None:
        parts = [waves.spread(read(waves)) if singles else formats.decode(read(waves), wide) for read in readers]
        numbers = np.stack(parts, axis=-1, dtype=np.float64).reshape(*waves.shape, -1)  # two sources interleave
        write(waves, formats.encode(numbers / scale(waves), narrow, waves.batch.saturates[waves.index, None, None]))

    return run
