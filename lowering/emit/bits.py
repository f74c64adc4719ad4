"""Where elements lie in registers. Packed data stays packed until an instruction wants it otherwise."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from roller.lowering.emit.builder import FLOAT, I32, Builder, Value, integer, vector_of


class Piece(NamedTuple):
    """An element's bits start at `bit` of `holder`: a float, an i32, or a vector of either."""

    holder: Value
    bit: int = 0


def word_count(holder: Value) -> int:
    return int(holder.type[1:].split()[0]) if holder.type.startswith("<") else 1


def pieces_of(words: Sequence[Value], bits: int, length: int) -> list[Piece]:
    """The elements of 32-bit words, or vectors of them, that lie end to end. None may span two holders."""
    per_holder = word_count(words[0]) * 32
    return [Piece(words[i * bits // per_holder], i * bits % per_holder) for i in range(length)]


def word_at(code: Builder, piece: Piece) -> tuple[Value, int]:
    """The i32 in which an element starts, and its first bit there."""
    return code.bitcast(code.lane(piece.holder, piece.bit // 32), I32), piece.bit % 32


def _moved(code: Builder, piece: Piece, length: int, to: int, clean: bool) -> Value:
    """`length` bits from `piece` on, starting at bit `to` of a word. Unless `clean`, the other bits may be anything."""
    word, bit = word_at(code, piece)
    if bit + length > 32:
        following, _ = word_at(code, Piece(piece.holder, piece.bit + 32))
        word, bit = code.call(I32, "llvm.fshr.i32", following, word, integer(bit)), 0
    if bit != to:
        word = code.op("lshr", word, bit - to) if bit > to else code.op("shl", word, to - bit)
    return code.op("and", word, (1 << length) - 1 << to) if clean and length < 32 else word


def code_of(code: Builder, piece: Piece, bits: int) -> Value:
    """An element's bits, zero-extended."""
    return _moved(code, piece, bits, 0, clean=True)


def float_of(code: Builder, piece: Piece) -> Value:
    return code.bitcast(code.lane(piece.holder, piece.bit // 32), FLOAT)


def any_set(code: Builder, pieces: Sequence[Piece], bits: int) -> Value:
    """Whether any element has one of `bits` set, looking at whole words."""
    masks: dict[Value, int] = {}
    for holder, first in pieces:
        for own in (first + bit for bit in range(bits.bit_length()) if bits >> bit & 1):
            word, place = word_at(code, Piece(holder, own))
            masks[word] = masks.get(word, 0) | 1 << place
    found = reduce(partial(code.op, "or"), (code.op("and", word, mask) for word, mask in masks.items()))
    return code.compare("ne", found, 0)


def _permuted(code: Builder, first: Value, second: Value, picks: Sequence[int]) -> Value:
    """Four of the eight bytes of two words."""
    a, b = (code.bitcast(word, "<4 x i8>") for word in (first, second))
    mask = ", ".join(f"i32 {pick}" for pick in picks)
    return code.bitcast(code.pure(a.type, f"shufflevector {a}, {b}, <4 x i32> <{mask}>"), I32)


def _gathered_bytes(code: Builder, pieces: Sequence[Piece]) -> Value:
    """Each first step also takes the neighbouring bytes along, so that a 4 x 4 transposition shares it."""
    halves = []
    for pair in (pieces[:2], pieces[2:]):
        (a, a_bit), (b, b_bit) = (word_at(code, piece) for piece in pair)
        flip, i, j = a_bit // 8 % 2, a_bit // 8, 4 + b_bit // 8
        halves.append((_permuted(code, a, b, (i ^ flip, j ^ flip, i ^ flip ^ 1, j ^ flip ^ 1)), 2 * flip))
    (low, at), (high, high_at) = halves
    return _permuted(code, low, high, (at, at + 1, 4 + high_at, 5 + high_at))


def pack(code: Builder, pieces: Sequence[Piece], bits: int) -> list[Value]:
    """The elements end to end, in i32 words. The bits past the last may be anything."""
    runs: list[list[tuple[Piece, int, int]]] = [[] for _ in range(-(-len(pieces) * bits // 32))]
    for number, piece in enumerate(pieces):
        done = 0
        while done < bits:
            word, to = divmod(number * bits + done, 32)
            length, start = min(bits - done, 32 - to), piece.bit + done
            last = runs[word][-1] if runs[word] else None
            if last and last[0] == (piece.holder, start - last[1]):
                runs[word][-1] = (last[0], last[1] + length, last[2])
            else:
                runs[word].append((Piece(piece.holder, start), length, to))
            done += length
    words = []
    for parts in runs:
        if [(piece.bit % 8, length) for piece, length, _ in parts] == [(0, 8)] * 4:
            words.append(_gathered_bytes(code, [piece for piece, _, _ in parts]))
            continue
        moved = (_moved(code, piece, length, to, clean=len(parts) > 1) for piece, length, to in parts)
        words.append(reduce(partial(code.op, "or"), moved))
    return words


def pack_vector(code: Builder, pieces: Sequence[Piece], bits: int, lane: str = I32) -> Value:
    """As `pack`, in one vector of i32 or float."""
    holder = pieces[0].holder
    if len(pieces) * bits == word_count(holder) * 32 and all(p == (holder, i * bits) for i, p in enumerate(pieces)):
        return code.bitcast(holder, vector_of(word_count(holder), lane))
    if lane == FLOAT:
        return code.vector([float_of(code, piece) for piece in pieces])
    return code.vector(pack(code, pieces, bits))


def in_pairs(operands: Sequence[Sequence[Piece]]) -> list[list[Sequence[Piece]]]:
    """For each two neighbouring elements, every operand's pieces."""
    return [[run[first : first + 2] for run in operands] for first in range(0, len(operands[0]), 2)]
