"""What loads, stores and atomics share, whichever memory they act on."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from roller.emulator.errors import Fault
from roller.emulator.isa import formats, numerics
from roller.emulator.isa.operands import Decoder, Field, Reader, Writer, set_bytes
from roller.emulator.isa.syntax import Operand
from roller.emulator.memory import Array
from roller.emulator.waves import Waves

GFX9_NAMES = {"byte": "b8", "ubyte": "u8", "sbyte": "i8", "short": "b16", "ushort": "u16", "sshort": "i16"} | {
    f"dword{f'x{count}' * (count > 1)}": f"b{32 * count}" for count in (1, 2, 3, 4, 8, 16)
}


class Width(NamedTuple):
    size: int
    signed: bool
    half: int | None  # for the d16 forms


def width(suffix: str) -> Width:
    parts = suffix.split("_")
    names = [GFX9_NAMES.get(part, part) for part in parts if part not in ("d16", "hi")]
    if len(names) != 1 or not re.fullmatch(r"[bui]\d+", names[0]):
        raise Fault("the emulator does not know this instruction")
    return Width(int(names[0][1:]) // 8, names[0][0] == "i", int("hi" in parts) if "d16" in parts else None)


def require_alignment(addresses: Array, size: int, active: Array | None) -> None:
    """For the instructions that do not take any address."""
    misaligned = addresses % size != 0
    if (misaligned := misaligned if active is None else misaligned & active).any():
        problem = f"misaligned access: {addresses[misaligned][0]:#x} is no multiple of {size}"
        raise Fault(problem, int(misaligned.any(axis=1).argmax()))


def extend(data: Array, form: Width) -> Array:
    """One or two loaded bytes for each lane, as a word."""
    return data.view(f"{'i' if form.signed else 'u'}{form.size}")[..., 0].astype(np.uint32)


class Destination(NamedTuple):
    registers: int  # untouchable until a wait
    write: Writer  # takes (waves, lanes, bytes)


def destination(decoder: Decoder, target: Operand, form: Width) -> Destination:
    keeps_half = form.half is not None and decoder.architecture.generation > 9  # with ECC, gfx9 writes it all
    target = target._replace(half=form.half if keeps_half else None)
    loaded, uses = decoder.note_load(target), decoder.uses
    write = decoder.writer(target, "b32", None if form.half is None else Field(16 * form.half, 16, "zero"))
    decoder.uses = uses

    def land(waves: Waves, data: Array) -> None:
        if form.size < 4:
            write(waves, extend(data, form))
        else:
            set_bytes(waves, target, data)

    return Destination(loaded, land)


def source(decoder: Decoder, operand: Operand, form: Width) -> Reader:
    data, start = decoder.bytes(operand), 2 * (form.half or operand.half or 0)
    return lambda waves: data(waves)[..., start : start + form.size]


ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "rsub": lambda old, x: x - old,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": numerics.least,
    "max": numerics.greatest,
    "swap": lambda old, x: x,
    "inc": lambda old, x: np.where(old >= x, 0, old + 1),
    "dec": lambda old, x: np.where((old == 0) | (old > x), x, old - 1),
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
    "cmpst": lambda old, expected, new: np.where(old == expected, new, old),
}
ATOMIC_ALIASES = {"wrxchg": "swap", "storexchg": "swap", "cmpstore": "cmpswap"} | {
    sign + name: name for sign in "su" for name in ("min", "max")
}


class Atomic(NamedTuple):
    function: Callable[..., Any]
    dtype: Any
    size: int

    def apply(self, addresses: Array, data: Array, read: Callable[..., Array], write: Callable[..., None]) -> Array:
        """Apply one lane after another, and return the bytes that each found. Distinct addresses go at once."""
        order = np.argsort(addresses, kind="stable")
        turn = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
        found = np.empty((len(order), self.size), np.uint8)
        for lanes in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
            found[lanes] = old = read(addresses[lanes], self.size)
            operands = np.split(data[lanes].view(self.dtype), data.shape[1] // self.size, axis=1)
            new = self.function(old.view(self.dtype), *operands).astype(self.dtype)
            write(addresses[lanes], formats.pack(new, 8))
        return found


def atomic(suffix: str) -> Atomic:
    """From an opcode's tail, such as add_f32, smax_x2, pk_add_bf16 or cmpstore_rtn_b64."""
    name, *kinds = (part for part in suffix.split("_") if part not in ("pk", "rtn", "num"))
    letter = "i" if name in ("smin", "smax") else "u"
    kind = (kinds or [f"{letter}32"])[0].replace("x2", f"{letter}64")
    name = ATOMIC_ALIASES.get(name, name)
    if name not in ATOMICS or len(kinds) > 1:
        raise Fault("the emulator does not know this instruction")
    dtype = np.dtype(ml_dtypes.bfloat16 if kind == "bf16" else f"{kind[0].replace('b', 'u')}{int(kind[1:]) // 8}")
    return Atomic(ATOMICS[name], dtype, max(dtype.itemsize, 4))


def active_lanes(waves: Waves, values: Array) -> Array:
    """(waves, lanes, ...) flattened to the active lanes."""
    return values.reshape(-1, *values.shape[2:]) if waves.active is None else values[waves.active]


def all_lanes(waves: Waves, data: Array, active: Array | None) -> Array:
    """The inverse of `active_lanes` for bytes, with zeros elsewhere."""
    if active is None:
        return data.reshape(*waves.shape, -1)
    result = np.zeros((*waves.shape, data.shape[-1]), np.uint8)
    result[active] = data
    return result
