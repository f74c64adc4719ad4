"""Turns operands into functions that read and write them, and notes which registers an instruction touches."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from roller.emulator.architectures import Architecture
from roller.emulator.counters import SCALAR_REGISTERS
from roller.emulator.isa import syntax
from roller.emulator.isa.syntax import Operand
from roller.emulator.memory import Array
from roller.emulator.waves import Waves, from_lanes, to_lanes

Reader = Callable[[Waves], Any]
Writer = Callable[[Waves, Any], None]

TYPES: dict[str, np.dtype[Any]] = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("buif", "uuif", strict=True)
    for size in (2, 4, 8)
} | {"bf16": np.dtype(ml_dtypes.bfloat16)}
BITS: dict[int, np.dtype[Any]] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Field(NamedTuple):
    """Some bits of a 32-bit register. `rest` is what a write does to the others: keep, zero or sign."""

    shift: int
    width: int
    rest: str = "keep"


def register_bits(operand: Operand) -> int:
    if operand.file == "v":
        halves = (1 << 2 * operand.length) - 1 if operand.half is None else 1 << operand.half
        return halves << SCALAR_REGISTERS + 2 * operand.first
    return (1 << operand.length) - 1 << operand.first


class Decoder:
    """One instruction while it is being decoded."""

    def __init__(self, text: str, architecture: Architecture) -> None:
        self.architecture = architecture
        self.opcode, self.tokens, self.modifiers = syntax.split(text)
        self.uses = self.writes = 0

    @property
    def operands(self) -> list[Operand]:
        return [syntax.operand(token) for token in self.tokens]

    def mask_register(self, name: str) -> Operand:
        """vcc or exec, as wide as a wave."""
        return syntax.operand(name if self.architecture.lanes == 64 else f"{name}_lo")

    def number(self, modifier: str, default: int = 0) -> int:
        return int(self.modifiers[modifier], 0) if modifier in self.modifiers else default

    def flags(self, modifier: str, default: int = 0) -> list[int]:
        """A list such as op_sel:[0,1], filled up to four."""
        given = [int(flag) for flag in self.modifiers.get(modifier, "")[1:-1].split(",") if flag]
        return given + [default] * (4 - len(given))

    def reader(self, operand: Operand, kind: str, field: Field | None = None) -> Reader:
        self.uses |= register_bits(operand)
        return _reader(operand, kind, field)

    def writer(self, operand: Operand, kind: str, field: Field | None = None) -> Writer:
        self.note_write(operand)
        return _writer(operand, kind, field)

    def words(self, operand: Operand) -> Reader:
        """Reads a run of registers as (registers, waves, lanes or 1)."""
        self.uses |= register_bits(operand)
        run = slice(operand.first, operand.first + operand.length)
        if operand.file == "v":
            return lambda waves: waves.vectors[run, waves.index]
        if operand.file == "s":
            return lambda waves: waves.scalars[run, waves.index, None]
        word = _reader(operand, "b32", None)
        return lambda waves: word(waves)[None]

    def bytes(self, operand: Operand) -> Reader:
        """Reads a run of registers as (waves, lanes, bytes)."""
        words = self.words(operand)

        def read(waves: Waves) -> Array:
            run = words(waves)
            lanes = np.empty((*waves.shape, len(run)), np.uint32)
            lanes[:] = run.transpose(1, 2, 0)
            return lanes.view(np.uint8)

        return read

    def note_write(self, operand: Operand) -> None:
        self.uses |= register_bits(operand)
        self.writes |= register_bits(operand)

    def note_load(self, operand: Operand) -> int:
        """A load's destination: the counters check it, since loads of one queue may overwrite each other."""
        self.writes |= register_bits(operand)
        return register_bits(operand)


def set_bytes(waves: Waves, operand: Operand, data: Array) -> None:
    """Write (waves, lanes, anything) to a run of vector registers."""
    words = np.ascontiguousarray(data).view(np.uint32).transpose(2, 0, 1)
    waves.set_vector(slice(operand.first, operand.first + operand.length), words)


def _constant_bits(operand: Operand, kind: str) -> int:
    value, size = operand.value, TYPES[kind].itemsize
    if operand.real is not None:
        as_float = TYPES[kind] if "f" in kind else TYPES["f64" if size == 8 else "f32"]
        return int(np.array(operand.real, as_float).view(BITS[as_float.itemsize]))
    if kind == "f64" and 64 < value < 2**32:  # a 32-bit literal is a double's high half
        return value << 32
    return value % (2**64 if size == 8 else 2**32)


def _bits_reader(operand: Operand, kind: str) -> Reader:
    first = operand.first
    wide = TYPES[kind].itemsize == 8
    if operand.file == "constant":
        constant = np.full((1, 1), _constant_bits(operand, kind), np.uint64 if wide else np.uint32)
        return lambda waves: constant
    if wide:
        low, high = (_bits_reader(operand._replace(first=first + part), "b32") for part in (0, 1))
        return lambda waves: high(waves).astype(np.uint64) << 32 | low(waves)
    if operand.file == "v":
        return lambda waves: waves.vectors[first, waves.index]
    return lambda waves: waves.scalars[first, waves.index, None]


def _then(read: Reader, function: Callable[[Any], Any]) -> Reader:
    return lambda waves: function(read(waves))


@cache
def _reader(operand: Operand, kind: str, field: Field | None) -> Reader:
    if kind == "mask":
        if operand.file == "constant":
            lanes = to_lanes(np.array([[operand.value % 2**64]], np.uint64))
            return lambda waves: lanes[:, : waves.batch.lanes]
        return lambda waves: to_lanes(waves.mask_words(operand.first))
    dtype = TYPES[kind]
    read, bits = _bits_reader(operand, kind), BITS[dtype.itemsize]
    if operand.half is not None:
        field = Field(16 * operand.half, 16)
    if field and field.width < 32:
        carrier = np.int32 if operand.sign_extend else np.uint32
        up, down = 32 - field.shift - field.width, 32 - field.width
        read = _then(read, lambda word: ((word << up).view(carrier) >> down).astype(bits))
    elif dtype.itemsize == 2:
        read = _then(read, lambda word: word.astype(bits))
    sign = bits.type(1 << 8 * dtype.itemsize - 1)
    if operand.absolute:
        read = _then(read, lambda value: value & ~sign)
    if operand.negate:
        read = _then(read, lambda value: value ^ sign)
    return read if dtype == bits else _then(read, lambda value: value.view(dtype))


def _word_writer(operand: Operand) -> Writer:
    first = operand.first
    if operand.file == "v":
        return lambda waves, word: waves.set_vector(first, word)

    def write_scalar(waves: Waves, word: Array) -> None:
        waves.scalars[first, waves.index] = word[:, 0]

    return write_scalar


@cache
def _writer(operand: Operand, kind: str, field: Field | None) -> Writer:
    if operand.file == "constant":
        return lambda waves, value: None
    if kind == "mask":

        def write_mask(waves: Waves, lanes: Array) -> None:
            words = from_lanes(waves.spread(lanes) if waves.active is None else lanes & waves.active)
            waves.scalars[operand.first : operand.first + len(words), waves.index] = words

        return write_mask
    dtype, store = TYPES[kind], _word_writer(operand)
    bits = BITS[dtype.itemsize]
    if dtype.itemsize == 8:
        store_high = _word_writer(operand._replace(first=operand.first + 1))

        def write_pair(waves: Waves, value: Array) -> None:
            value = value.astype(dtype, copy=False).view(bits)
            store(waves, value.astype(np.uint32))
            store_high(waves, (value >> 32).astype(np.uint32))

        return write_pair
    if operand.half is not None:
        field = Field(16 * operand.half, 16)
    if field is None or field.width == 32:
        return lambda waves, value: store(waves, value.astype(dtype, copy=False).view(bits))
    shift, width, rest = field
    old, mask = _bits_reader(operand, "b32"), np.uint32((1 << width) - 1 << shift)

    def write_field(waves: Waves, value: Array) -> None:
        word = value.astype(dtype, copy=False).view(bits).astype(np.uint32)
        if rest == "sign":
            word = ((word << 32 - width).view(np.int32) >> 32 - width).view(np.uint32) << shift
        else:
            word = word << shift & mask
        store(waves, word | old(waves) & ~mask if rest == "keep" else word)

    return write_field
