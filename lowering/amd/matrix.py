"""Calls a matrix instruction's intrinsic with the arguments that its table entry lists."""

from roller.lowering.amd.instructions import F8F6F4, SCALE_FORMATS, Intrinsic
from roller.lowering.control import Multiply
from roller.lowering.emit.bits import Piece, pack_vector, pieces_of, word_at, word_count
from roller.lowering.emit.builder import FLOAT, I1, I32, Builder, Value, integer, vector_of
from roller.lowering.emit.machine import Operands
from roller.lowering.job import Job
from roller.lowering.matching import constant_in_blocks, sides

_LANE_BITS = {"i16": 16, "half": 16, "bfloat": 16, "i32": 32, "float": 32, "i64": 64}
_MANGLED = {"half": "f16", "bfloat": "bf16", "float": "f32"}


def mangled(kind: str) -> str:
    """A type as the name of an overloaded intrinsic spells it."""
    length, _, lane = kind.strip("<>").rpartition(" x ")
    return f"v{length}" * bool(length) + _MANGLED.get(lane, lane)


def _in_lanes(code: Builder, words: Value, lane: str) -> Value:
    return code.bitcast(words, vector_of(word_count(words) * 32 // _LANE_BITS[lane], lane))


def multiply(code: Builder, job: Job, node: Multiply, operands: Operands) -> list[Piece]:
    entry, sums = node.instruction, node.result.dtype
    assert isinstance(entry, Intrinsic)
    words = pack_vector(code, operands["result"], sums.bits, FLOAT if sums.bits == 32 else I32)
    given = {"result": [words if sums.bits == 32 else _in_lanes(code, words, entry.lane)]}
    given["narrow_half"] = [integer(0, I1)] * (sums.bits == 16)
    for role, dtype in zip("ab", entry.types, strict=True):
        packed = pack_vector(code, operands[role], dtype.bits, FLOAT if entry.lane == FLOAT else I32)
        given[role] = [_in_lanes(code, packed, entry.lane)]
        given[f"format_{role}"] = [integer(F8F6F4.index(dtype))] if dtype in F8F6F4 else []
        if entry.block:
            given |= {f"{name}_{role}": [x] for name, x in _scale(code, job, entry, role, operands).items()}
    arguments = [x for word in entry.arguments.split(", ") for x in given.get(word, _constant(word))]
    (total,), (a,), (b,) = given["result"], given["a"], given["b"]
    suffix = "".join(f".{mangled(x.type)}" for x in (total, a, b) if entry.overloaded)  # LLVM puts it right
    result = code.call(total.type, f"llvm.amdgcn.{entry.function or entry.name}{suffix}", *arguments)
    return pieces_of([code.bitcast(result, words.type)], sums.bits, len(operands["result"]))


def _constant(word: str) -> list[Value]:
    kind, _, number = word.partition(" ")
    return [Value(kind, number)]


def _lines_share_scales(job: Job) -> bool:
    pairs = (pair for product in job.products for pair in zip(sides(product), "mn", strict=True))
    return any(side.scale and constant_in_blocks(side.scale, 2, axis) for side, axis in pairs)


def _in_vector_register(code: Builder, scales: Value) -> Value:
    """Of a constant or a scalar register, which LLVM uses for scales that a wave shares, hardware reads one field."""
    return code.asm([scales.type], "", "=v,0", scales, pure=True)[0]


def _scale(code: Builder, job: Job, entry: Intrinsic, role: str, operands: Operands) -> dict[str, Value]:
    """A lane's scales: their register, their format and, where it takes just one, which byte holds it."""
    scale_type, pieces = entry.scale_types["ab".index(role)][1], operands.get(f"scale_{role}")
    length = 2 ** len(entry.fragments[f"scale_{role}"].registers)
    kind, byte = f"i{max(8 * length, 32)}", 0
    if pieces and length == 1:
        scale, bit = word_at(code, pieces[0])
        byte = bit // 8
    elif pieces:
        scale = code.bitcast(pack_vector(code, pieces, 8), kind)
        scale = _in_vector_register(code, scale) if _lines_share_scales(job) else scale
    else:
        ones = integer(int.from_bytes(scale_type.encode([1.0] * length).tobytes(), "little"), kind)
        scale = _in_vector_register(code, ones)
    return {"scale": scale, "byte": integer(byte), "scale_format": integer(SCALE_FORMATS.index(scale_type))}
