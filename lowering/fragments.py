"""Fragments: which thread holds which element of a tile, and in which register.

A tile's coordinates are cut into digits. A fragment gives each digit to the thread number or to the register
number. Digits are binary, except that the top one of an axis takes the odd factor of its extent.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from roller.ops.expr import Expr, var
from roller.ops.transforms import Split, Transform

REPLICA = "_"  # the axis of a thread digit whose threads all hold the same elements

# An element of a thread's registers is named by one int, which holds its offset along each axis in a bit field.
_FIELD_BITS = 20
_FIELDS = {axis: i * _FIELD_BITS for i, axis in enumerate("mnkp")}


@dataclass(frozen=True, order=True)
class Digit:
    """Adds `weight` times its value, from 0 to `extent` - 1, to the coordinate along `axis`."""

    axis: str
    weight: int
    extent: int = 2

    def __repr__(self) -> str:
        return f"{self.axis}{self.weight}" + f"x{self.extent}" * (self.extent != 2)

    @cached_property
    def variable(self) -> Expr:
        return var(self.name, self.extent)

    @cached_property
    def name(self) -> str:
        return f"{self.axis}#{self.weight}"

    @cached_property
    def step(self) -> int:
        """What one step of this digit adds to an element's name."""
        return self.weight << _FIELDS[self.axis]

    @cached_property
    def mask(self) -> int:
        return self.step * ((1 << (self.extent - 1).bit_length()) - 1)

    def of(self, element: int) -> int:
        return (element & self.mask) // self.step


Digits = tuple[Digit, ...]


def digits(axis: str, extent: int, weight: int = 1) -> Digits:
    """The digits, lowest first, that count `extent` steps of `weight`."""
    if extent % 2:
        return (Digit(axis, weight, extent),) if extent > 1 else ()
    return (Digit(axis, weight), *digits(axis, extent // 2, weight * 2))


def parse_digits(text: str) -> Digits:
    """Binary digits from their short form, such as "i1 i2 k8 _"."""
    return tuple(Digit(word[0], int(word[1:] or 1)) for word in text.split())


def count(some: Iterable[Digit]) -> int:
    return prod(digit.extent for digit in some)


def along(element: int, axis: str) -> int:
    """An element's offset along one axis."""
    return element >> _FIELDS[axis] & (1 << _FIELD_BITS) - 1


def mask_of(some: Iterable[Digit]) -> int:
    return sum(digit.mask for digit in some)


def elements(some: Iterable[Digit], first: int = 0) -> tuple[int, ...]:
    """Every element that the digits reach from `first`, with the first digit fastest."""
    found = [first]
    for digit in some:
        found = [element + value * digit.step for value in range(digit.extent) for element in found]
    return tuple(found)


def without(some: Iterable[Digit], *others: Iterable[Digit]) -> Digits:
    dropped = {digit for other in others for digit in other}
    return tuple(digit for digit in some if digit not in dropped)


def leading(some: Sequence[Digit], most: int) -> Digits:
    """The longest run of first digits that counts no further than `most`."""
    length = 0
    while length < len(some) and count(some[: length + 1]) <= most:
        length += 1
    return tuple(some[:length])


def split_number(number: Any, some: Sequence[Digit]) -> dict[Digit, Any]:
    """The value of each digit in a number whose fastest digit is the first."""
    values = Split(tuple(digit.extent for digit in reversed(some))).apply(number)
    return dict(zip(reversed(some), values, strict=False))


@dataclass(frozen=True)
class Fragment(Transform):
    """(thread, register) to a coordinate along each of `axes`. Digits are listed fastest first."""

    threads: Digits
    registers: Digits

    @cached_property
    def axes(self) -> tuple[str, ...]:
        return tuple(sorted({digit.axis for digit in self.threads + self.registers} - {REPLICA}))

    def thread_values(self, thread: Any) -> list[tuple[Digit, Any]]:
        """Each thread digit with its value. Replica digits may repeat, so this is no dict."""
        values = Split(tuple(digit.extent for digit in reversed(self.threads))).apply(thread)
        return list(zip(self.threads, reversed(values), strict=False))

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        thread, register = coordinates
        values = self.thread_values(thread) + list(split_number(register, self.registers).items())
        return tuple(sum(value * d.weight for d, value in values if d.axis == axis) for axis in self.axes)

    def renamed(self, names: Mapping[Digit, Digit]) -> "Fragment":
        return Fragment(*(tuple(names.get(d, d) for d in part) for part in (self.threads, self.registers)))

    def on_axes(self, axes: Mapping[str, str]) -> "Fragment":
        return self.renamed({d: replace(d, axis=axes.get(d.axis, d.axis)) for d in self.threads + self.registers})

    def __str__(self) -> str:
        return f"threads {' '.join(map(repr, self.threads))} | registers {' '.join(map(repr, self.registers))}"


def spread(order: Sequence[Digit], held: Iterable[Digit], threads: int) -> Fragment:
    """Deals a tile to threads. Each keeps the digits `held`; neighbours differ in the first others of `order`."""
    kept = tuple(dict.fromkeys(held))
    free = list(without(order, kept))
    dealt = []
    for wanted in digits(REPLICA, threads):
        digit = next((d for d in free if d.extent == wanted.extent), None)
        dealt.append(digit or wanted)
        if digit:
            free.remove(digit)
    return Fragment(tuple(dealt), kept + tuple(free))
