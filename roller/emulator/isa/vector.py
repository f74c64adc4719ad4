"""Runs the vector table: operand selection (SDWA, op_sel, DPP), output modifiers, packed and dual forms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from roller.emulator.errors import Fault
from roller.emulator.isa import numerics
from roller.emulator.isa.lanes import with_dpp
from roller.emulator.isa.operands import TYPES, Decoder, Field, Reader, Writer
from roller.emulator.isa.registry import Definition, instruction
from roller.emulator.isa.syntax import Operand
from roller.emulator.isa.vector_table import VECTOR
from roller.emulator.memory import Array
from roller.emulator.steps import Run
from roller.emulator.waves import Waves

SDWA_FIELDS = {"DWORD": Field(0, 32), "WORD_0": Field(0, 16), "WORD_1": Field(16, 16)} | {
    f"BYTE_{i}": Field(8 * i, 8) for i in range(4)
}
SDWA_REST = {"UNUSED_PAD": "zero", "UNUSED_SEXT": "sign", "UNUSED_PRESERVE": "keep"}


def source_field(decoder: Decoder, position: int, kind: str) -> Field | None:
    if selection := decoder.modifiers.get(f"src{position}_sel"):
        return SDWA_FIELDS[selection]
    if "op_sel" in decoder.modifiers and kind.endswith("16"):
        return Field(16 * decoder.flags("op_sel")[position], 16)
    return None


def result_field(decoder: Decoder, kind: str, source_count: int) -> Field | None:
    if selection := decoder.modifiers.get("dst_sel"):
        return SDWA_FIELDS[selection]._replace(rest=SDWA_REST[decoder.modifiers["dst_unused"]])
    if not kind.endswith("16"):
        return None
    # On gfx9, only the 16-bit opcodes that can select a half leave the other alone.
    selects = source_count == 3 or decoder.opcode in ("v_add_i16", "v_sub_i16")
    keeps = decoder.architecture.generation > 9 or (selects and "legacy" not in decoder.opcode)
    return Field(16 * decoder.modifiers.get("op_sel", "").endswith("1]"), 16, "keep" if keeps else "zero")


def _with_output_modifiers(decoder: Decoder, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    factor, clamps = decoder.number("mul", 1) / decoder.number("div", 1), "clamp" in decoder.modifiers
    if factor == 1 and not clamps:
        return function
    dtype = TYPES[kind]

    def saturating(*sources: Array) -> Any:
        exact = function(*(source if source.dtype == bool else source.astype(np.int64) for source in sources))
        value, *carry = exact if isinstance(exact, tuple) else (exact,)
        value = np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return (value, function(*sources)[1]) if carry else value

    def scaled(*sources: Array) -> Array:
        value: Array = function(*sources).astype(dtype) * dtype.type(factor)
        return np.where(value > 0, np.minimum(value, dtype.type(1)), dtype.type(0)) if clamps else value

    if "f" not in kind and (dtype.itemsize == 8 or kind[0] == "b"):
        raise Fault("the emulator does not model clamp on this instruction")
    return scaled if "f" in kind else saturating


def _constant(value: int) -> Reader:
    return lambda waves: value


def _prepare(decoder: Decoder, definition: Definition) -> tuple[Callable[..., Any], list[Reader], list[Writer]]:
    operands = decoder.operands
    explicit = iter(operands)
    sources = [kind for kind in definition.sources if kind not in ("bitop3", "lanes")]
    writers = [
        decoder.writer(next(explicit), kind, result_field(decoder, kind, len(sources))) for kind in definition.results
    ]
    readers = []
    for position, kind in enumerate(sources):
        if kind[0] == "*":
            operand, kind = operands[0], kind[1:]
        else:
            operand = next(explicit, decoder.mask_register("vcc")) if kind == "mask" else next(explicit)
        readers.append(decoder.reader(operand, kind, source_field(decoder, position, kind)))
    if "bitop3" in definition.sources:
        readers.insert(0, _constant(decoder.number("bitop3")))
    if "lanes" in definition.sources:
        readers.append(_constant(decoder.architecture.lanes))
    return _with_output_modifiers(decoder, definition.function, definition.results[0]), readers, writers


def build(decoder: Decoder, definition: Definition) -> Run:
    function, readers, writers = _prepare(decoder, definition)
    write = writers[0]

    def run_single(waves: Waves) -> None:
        write(waves, function(*[read(waves) for read in readers]))

    def run_with_carry(waves: Waves) -> None:
        value, carry = function(*[read(waves) for read in readers])
        write(waves, value)
        writers[1](waves, carry)

    return with_dpp(decoder, run_single if len(writers) == 1 else run_with_carry, readers)


def lookup(opcode: str) -> Definition:
    if opcode not in VECTOR:
        raise Fault("the emulator does not know this instruction")
    return VECTOR[opcode]


def build_dual(first: Decoder, second: Decoder) -> Run:
    """VOPD: both halves read their sources before either writes."""
    halves = [_prepare(half, lookup(half.opcode.replace("dual_", ""))) for half in (first, second)]

    def run(waves: Waves) -> None:
        results = [function(*[read(waves) for read in readers]).copy() for function, readers, _ in halves]
        for (_, _, writers), result in zip(halves, results, strict=True):
            writers[0](waves, result)

    return run


@instruction(r"v_cmpx_(\w+)")
def compare_into_exec(decoder: Decoder, rest: str) -> Run:
    if decoder.architecture.generation > 9:
        decoder.tokens.insert(0, "exec_lo")
        return build(decoder, lookup(f"v_cmp_{rest}"))
    compare = build(decoder, lookup(f"v_cmp_{rest}"))
    result, write = decoder.reader(decoder.operands[0], "b64"), decoder.writer(decoder.mask_register("exec"), "b64")

    def run(waves: Waves) -> None:
        compare(waves)
        write(waves, result(waves))

    return run


def _part(decoder: Decoder, operand: Operand, kind: str, high: int) -> Reader:
    """One element of a packed operand."""
    if kind.endswith("32"):
        return decoder.reader(operand._replace(first=operand.first + high, length=min(operand.length, 1)), kind)
    inline_bf16 = kind == "bf16" and operand.real is not None  # these are f32 patterns, so in the high half
    return decoder.reader(operand, kind, Field(16 * (high ^ inline_bf16), 16))


@instruction(r"v_pk_(\w+)")
def packed(decoder: Decoder, name: str) -> Run:
    definition = lookup(f"v_{name}")
    (kind,), (target, *sources) = definition.results, decoder.operands
    sources += [target] * (definition.sources[-1][0] == "*")
    selections = (decoder.flags("op_sel"), decoder.flags("op_sel_hi", 1))
    readers = [
        [
            _part(decoder, operand._replace(negate=bool(negate)), kind, high)
            for operand, high, negate in zip(sources, selection, decoder.flags(negation), strict=False)
        ]
        for selection, negation in zip(selections, ("neg_lo", "neg_hi"), strict=True)
    ]
    if name == "mov_b32":  # each half of the result comes from a source of its own
        readers = [[read] for read in readers[0]]
    function, dtype = _with_output_modifiers(decoder, definition.function, kind), TYPES[kind]
    write = decoder.writer(target, "b32" if dtype.itemsize == 2 else "b64")

    def run(waves: Waves) -> None:
        low, high = (function(*[read(waves) for read in half]).astype(dtype, copy=False) for half in readers)
        if dtype.itemsize == 2:
            write(waves, numerics.pack_halves(low, high))
        else:
            write(waves, numerics.unsigned(high).astype(np.uint64) << 32 | numerics.unsigned(low))

    return run


@instruction(r"v_(?:fma|mad)_mix(lo|hi|)_(f32|f16|f32_bf16|bf16)")
def mixed_precision(decoder: Decoder, half: str, types: str) -> Run:
    narrow, (target, *sources) = "bf16" if "bf16" in types else "f16", decoder.operands
    readers = [
        _part(decoder, operand, narrow, high) if is_narrow else decoder.reader(operand, "f32")
        for operand, high, is_narrow in zip(sources, decoder.flags("op_sel"), decoder.flags("op_sel_hi"), strict=False)
    ]
    kind = narrow if half else "f32"
    write = decoder.writer(target, kind, Field(16 * (half == "hi"), 16) if half else None)
    function = _with_output_modifiers(decoder, numerics.fused_multiply_add, kind)
    return lambda waves: write(waves, function(*[read(waves).astype(np.float32) for read in readers]))


@instruction(r"v_swap_(b16|b32)")
def swap(decoder: Decoder, kind: str) -> Run:
    readers = [decoder.reader(operand, kind) for operand in decoder.operands]
    writers = [decoder.writer(operand, kind) for operand in decoder.operands]

    def run(waves: Waves) -> None:
        for write, value in zip(writers[::-1], [read(waves).copy() for read in readers], strict=True):
            write(waves, value)

    return run
