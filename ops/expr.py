"""Index expressions: integers kept as sums of terms, with ranges, and simplified as they are built.

The operators + - * // % ^ work alike on ints, NumPy arrays and expressions, so one piece of index arithmetic
serves the host and the kernel. What is divided, or goes through XOR, must not be negative.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from math import gcd, prod
from typing import Any

_CACHED = 1 << 16


class Atom:
    """A term that no sum can express: a variable ("var"), or `kind` applied to `operands`."""

    __slots__ = ("_hash", "high", "kind", "low", "operands", "text", "variables")

    def __init__(self, kind: str, operands: tuple[Index, ...], low: int, high: int, name: str = "") -> None:
        self.kind, self.operands, self.low, self.high = kind, operands, low, high
        self.text = name or _atom_text(kind, operands)
        self.variables: frozenset[str] = frozenset([name]) if name else frozenset().union(*map(variables, operands))
        self._hash = hash((self.text, low, high))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Atom)
            and (self._hash, self.text, self.operands) == (other._hash, other.text, other.operands)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Atom, (self.kind, self.operands, self.low, self.high, self.text if self.kind == "var" else "")


class Expr:
    """`constant` plus a sum of coefficient * atom, with a value from `low` to `high`."""

    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant
        low = high = mixed = constant
        for atom, c in terms:
            low += c * (atom.low if c > 0 else atom.high)
            high += c * (atom.high if c > 0 else atom.low)
            mixed = hash((mixed, atom._hash, c))
        self.low, self.high, self._hash = low, high, hash(mixed)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.constant == other.constant and self.terms == other.terms

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms, self.constant)

    def __repr__(self) -> str:
        parts = [a.text if c == 1 else f"{c}*{a.text}" for a, c in self.terms]
        return " + ".join(parts + [str(self.constant)] * bool(self.constant)).replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, Expr):
            return Expr(self.terms, self.constant + other) if other else self
        return from_terms(self.terms + other.terms, self.constant + other.constant)

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, Expr):
            crossed = [(_product(a, b), c * d) for a, c in self.terms for b, d in other.terms]
            crossed += [(a, c * other.constant) for a, c in self.terms]
            crossed += [(b, d * self.constant) for b, d in other.terms]
            return from_terms(crossed, self.constant * other.constant)
        if other in (0, 1):
            return self if other else 0
        return Expr(tuple((a, c * other) for a, c in self.terms), self.constant * other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Index) -> Index:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: int) -> Index:
        return _divmod(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divmod(self, other)[1]

    def __rmod__(self, other: int) -> Index:
        return _divmod(other, self)[1]

    def __xor__(self, other: Index) -> Index:
        return _xor(self, other)

    __rxor__ = __xor__


type Index = int | Expr


def var(name: str, extent: int, low: int = 0) -> Expr:
    """A variable that takes the values `low` to `extent` - 1."""
    return Expr(((Atom("var", (), low, extent - 1, name), 1),))


def from_terms(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Index:
    merged: dict[Atom, int] = {}
    for atom, coefficient in terms:
        merged[atom] = merged.get(atom, 0) + coefficient
    kept = sorted((term for term in merged.items() if term[1]), key=lambda term: term[0].text)
    return Expr(tuple(kept), constant) if kept else constant


def terms_of(x: Index) -> tuple[tuple[Atom, int], ...]:
    return x.terms if isinstance(x, Expr) else ()


def constant_of(x: Index) -> int:
    return x.constant if isinstance(x, Expr) else x


def lowest(x: Index) -> int:
    return x.low if isinstance(x, Expr) else x


def highest(x: Index) -> int:
    return x.high if isinstance(x, Expr) else x


def variables(x: Index) -> frozenset[str]:
    if len(terms := terms_of(x)) == 1:
        return terms[0][0].variables
    return frozenset().union(*[atom.variables for atom, _ in terms])


def known_factor(x: Index) -> int:
    """The largest number that is sure to divide `x`; 0 for 0."""
    return gcd(constant_of(x), *(c for _, c in terms_of(x)))


def partition(x: Index, names: Iterable[str]) -> tuple[Index, Index]:
    """`x` as a sum of two: the terms that use one of the variables, and the rest."""
    chosen = frozenset(names)
    using = tuple(term for term in terms_of(x) if term[0].variables & chosen)
    others = tuple(term for term in terms_of(x) if not term[0].variables & chosen)
    return Expr(using) if using else 0, Expr(others, constant_of(x)) if others else constant_of(x)


def ceil_div(x: Any, divisor: Any) -> Any:
    return (x + (divisor - 1)) // divisor


def round_up(x: Any, multiple: Any) -> Any:
    return ceil_div(x, multiple) * multiple


def minimum(a: Index, b: Index) -> Index:
    if highest(a) <= lowest(b) or highest(a - b) <= 0:
        return a
    if highest(b) <= lowest(a) or highest(b - a) <= 0:
        return b
    return _single("min", (a, b), min(lowest(a), lowest(b)), min(highest(a), highest(b)))


def maximum(a: Index, b: Index) -> Index:
    if highest(a) <= lowest(b) or highest(a - b) <= 0:
        return b
    if highest(b) <= lowest(a) or highest(b - a) <= 0:
        return a
    return _single("max", (a, b), max(lowest(a), lowest(b)), max(highest(a), highest(b)))


def lookup(table: Expr, position: Index) -> Index:
    """The entry at `position` of an integer tensor. `table` is a variable with its name and its entries' range."""
    return _single("at", (table, position), table.low, table.high)


def is_looked_up(x: Index) -> bool:
    return any(atom.kind == "at" for atom in atoms(x))


def atoms(x: Index) -> Iterator[Atom]:
    """Every atom in `x`, at any depth."""
    for atom, _ in terms_of(x):
        yield atom
        for operand in atom.operands:
            yield from atoms(operand)


def _as_digit(atom: Atom) -> tuple[Index, int, int]:
    """(number, weight, extent) such that the atom is number // weight % extent; an extent of 0 never wraps."""
    number: Index = Expr(((atom, 1),))
    found = {"%": 0, "//": 1}
    for kind in found:
        inner = _lone_atom(number)
        if inner and inner.kind == kind and isinstance(by := inner.operands[1], int):
            number, found[kind] = inner.operands[0], by
    return number, found["//"], found["%"]


@lru_cache(_CACHED)
def rejoined(x: Index) -> Index:
    """`x` with neighbouring digits of one number put together again: the same value in fewer operations."""
    digits: dict[Index, list[tuple[int, int, int]]] = {}
    for atom, coefficient in terms_of(x):
        number, weight, extent = _as_digit(atom)
        digits.setdefault(number, []).append((weight, extent, coefficient))
    total: Index = constant_of(x)
    for number, own in digits.items():
        runs: list[tuple[int, int, int]] = []
        for weight, extent, coefficient in sorted(own):
            low, length, step = runs[-1] if runs else (0, 0, 0)
            if length and (low * length, step * length) == (weight, coefficient):
                runs[-1] = (low, length * extent, step)
            else:
                runs.append((weight, extent, coefficient))
        for weight, extent, coefficient in runs:
            total += (number // weight % extent if extent else number // weight) * coefficient
    return total


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "^": operator.xor,
    "min": minimum,
    "max": maximum,
    "at": lookup,
}


def evaluate(x: Index, values: Mapping[str, Any]) -> Any:
    """`x` with ints, arrays or expressions put in for variables. Those not named stay."""
    if not isinstance(x, Expr):
        return x
    kept: list[tuple[Atom, int]] = []
    total: Any = x.constant
    for atom, coefficient in x.terms:
        if atom.kind == "var" and atom.text in values:
            total = total + values[atom.text] * coefficient
        elif atom.variables.isdisjoint(values):
            kept.append((atom, coefficient))
        else:
            total = total + reduce(_OPERATORS[atom.kind], (evaluate(o, values) for o in atom.operands)) * coefficient
    return Expr(tuple(kept)) + total if kept else total


def _atom_text(kind: str, operands: tuple[Index, ...]) -> str:
    if kind == "at":
        return f"{operands[0]}[{operands[1]}]"
    if kind in ("min", "max"):
        return f"{kind}({operands[0]}, {operands[1]})"
    texts = [str(o) if not isinstance(o, Expr) or _lone_atom(o) else f"({o})" for o in operands]
    return "*".join(texts) if kind == "*" else "(" + f" {kind} ".join(texts) + ")"


def _lone_atom(x: Index) -> Atom | None:
    terms = terms_of(x)
    return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 and not constant_of(x) else None


def _single(kind: str, operands: tuple[Index, ...], low: int, high: int) -> Index:
    return low if low == high else Expr(((Atom(kind, operands, low, high), 1),))


@lru_cache(_CACHED)
def _product(a: Atom, b: Atom) -> Atom:
    factors = [f for atom in (a, b) for f in (atom.operands if atom.kind == "*" else [Expr(((atom, 1),))])]
    corners = [prod(pair) for pair in ((a.low, b.low), (a.low, b.high), (a.high, b.low), (a.high, b.high))]
    return Atom("*", tuple(sorted(factors, key=str)), min(corners), max(corners))


def _take_multiples(x: Index, factor: int) -> tuple[Index, Index]:
    """(q, r) with x = q * factor + r, where q holds the terms that `factor` divides."""
    terms, constant = terms_of(x), constant_of(x)
    whole = from_terms(((a, c // factor) for a, c in terms if c % factor == 0), constant // factor)
    return whole, from_terms(((a, c) for a, c in terms if c % factor), constant % factor)


def _opaque_divmod(x: Index, divisor: Index) -> tuple[Index, Index]:
    low, high = max(lowest(x), 0), highest(x)
    return (
        _single("//", (x, divisor), low // max(highest(divisor), 1), high // max(lowest(divisor), 1)),
        _single("%", (x, divisor), 0, min(high, highest(divisor) - 1)),
    )


@lru_cache(_CACHED)
def _divmod(x: Index, divisor: Index) -> tuple[Index, Index]:
    if isinstance(divisor, Expr):
        factor = known_factor(divisor)
        if factor > 1:  # peel the constant factor, so that the low digits stay linear
            upper, lower = _divmod(x, factor)
            quotient, remainder = _divmod(upper, divisor // factor)
            return quotient, remainder * factor + lower
        return (0, x) if lowest(x) >= 0 and highest(x) < max(divisor.low, 1) else _opaque_divmod(x, divisor)
    whole, rest = _take_multiples(x, divisor)
    if lowest(rest) < 0:
        return _opaque_divmod(x, divisor)
    if highest(rest) < divisor:
        return whole, rest
    for factor in sorted({gcd(c, divisor) for _, c in terms_of(rest)} - {1}, reverse=True):
        upper, lower = _take_multiples(rest, factor)
        if lowest(lower) >= 0 and highest(lower) < factor:  # the low digits cannot carry
            quotient, remainder = _divmod(upper, divisor // factor)
            return whole + quotient, remainder * factor + lower
    quotient, remainder = _opaque_divmod(rest, divisor)
    atom = _lone_atom(rest)
    if atom and atom.kind in ("//", "%") and isinstance(inner := atom.operands[1], int):
        if atom.kind == "//":
            quotient = atom.operands[0] // (inner * divisor)
        elif inner % divisor == 0:
            quotient, remainder = atom.operands[0] // divisor % (inner // divisor), atom.operands[0] % divisor
    return whole + quotient, remainder


@lru_cache(_CACHED)
def _xor(a: Index, b: Index) -> Index:
    """Only the bits that both may have go through XOR; the others stay linear."""
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a ^ b
    if a == 0 or b == 0:
        return a + b
    below = max(factor & -factor for factor in (known_factor(a), known_factor(b)))
    if below > 1:
        return _xor(a // below, b // below) * below + a % below + b % below
    a_span, b_span = (1 << highest(x).bit_length() for x in (a, b))
    span = min(a_span, b_span)
    if a_span != b_span:
        return (a // span + b // span) * span + _xor(a % span, b % span)
    return _single("^", tuple(sorted((a, b), key=str)), 0, span - 1)
