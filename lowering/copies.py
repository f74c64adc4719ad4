"""Copy instructions, as patterns over a Copy's source and destination. Per-lane accesses fit where none does."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from math import gcd
from typing import Any

from roller.lowering.control import Copy, Register, View
from roller.lowering.fragments import Digits, Fragment, count, split_number, without
from roller.lowering.job import Memory
from roller.ops.expr import Index, atoms, evaluate, highest, known_factor, partition, terms_of, var, variables
from roller.ops.types import DataType

WIDEST_ACCESS = 16  # bytes
THREAD_VARIABLES = ("lane", "wave")


def vector_values(dtype: DataType, size_bytes: int = WIDEST_ACCESS) -> int:
    """The values that one access moves. Six-bit ones come in the same numbers as four-bit ones."""
    return size_bytes * 8 // (4 if dtype.bits == 6 else dtype.bits)


def byte_offset(offset: Index, dtype: DataType) -> Index:
    """Of the group of packed values that holds the one at `offset`."""
    return offset // dtype.group * (dtype.group * dtype.bits // 8)


def alignment(view: View) -> int:
    """The bytes that a vectorised view's address is a multiple of."""
    assert view.memory
    base = min(view.memory.alignment, WIDEST_ACCESS)
    return gcd(base, known_factor(byte_offset(view.offset, view.memory.dtype)))


def at_zero(view: View, some: Digits) -> View:
    return view.given({digit.name: 0 for digit in some})


def contiguous(view: View, candidates: Digits, most: int) -> Digits:
    """The register digits along which a view's elements are adjacent, and all in bounds or all out of them."""
    if view.memory is None:
        return ()
    tangled = {name for atom, _ in terms_of(view.offset) if atom.kind != "var" for name in atom.variables}
    tangled.update(name for bound in view.bounds for side in bound for name in variables(side))
    strides = {atom.text: coefficient for atom, coefficient in terms_of(view.offset)}
    by_stride = {strides.get(d.name): d for d in candidates if d.extent == 2 and d.name not in tangled}
    run: Digits = ()
    while count(run) < most and count(run) in by_stride:
        run += (by_stride[count(run)],)
    group = view.memory.dtype.group
    return run if count(run) % group == 0 and known_factor(at_zero(view, run).offset) % group == 0 else ()


def fits_buffer(view: View) -> bool:
    """Whether the part of an address that differs between lanes fits a buffer instruction's 32-bit offset."""
    assert view.memory
    return highest(partition(view.offset, ["lane"])[0]) * view.memory.dtype.bits < 8 << 30


@dataclass(frozen=True)
class CopyInstruction:
    @property
    def label(self) -> str:
        return type(self).__name__

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        """The Copy as this instruction makes it, and the register digits that one issue covers; None if it cannot."""
        return None


@dataclass(frozen=True)
class FlatAccess(CopyInstruction):
    """Per-lane accesses with whole 64-bit addresses, where a target would otherwise use buffers."""


@dataclass(frozen=True)
class LoadToShared(CopyInstruction):
    """Each lane fetches `size_bytes` from its own address, and a wave's pieces land side by side."""

    size_bytes: int

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        source, destination = copy.source, copy.destination
        if not (isinstance(source, View) and isinstance(destination, View) and isinstance(source.memory, Memory)):
            return None
        values = vector_values(source.memory.dtype, self.size_bytes)
        run = contiguous(source, fragment.registers, values)
        fits = count(run) == values and run == contiguous(destination, fragment.registers, values)
        in_a_row = [(atom.text, c) for atom, c in terms_of(partition(destination.offset, ["lane"])[0])]
        aligned = alignment(at_zero(source, run)) >= 4
        return (copy, run) if fits and aligned and in_a_row == [("lane", values)] and fits_buffer(source) else None


@dataclass(frozen=True)
class LaneExchange(CopyInstruction):
    """An access to shared memory in which each lane names a run of `run` values that other lanes hold.

    `owner(lane, position)` gives the lane and the element that a position of a lane's run belongs to.
    """

    name: str
    bits: int
    run: int
    owner: Callable[[Any, Any], tuple[Any, Any]]
    stores: bool = False

    @property
    def label(self) -> str:
        return self.name

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        view, register = (copy.destination, copy.source) if self.stores else (copy.source, copy.destination)
        if not (isinstance(view, View) and view.is_shared and isinstance(register, Register)) or view.bounds:
            return None
        if register.dtype.bits != self.bits or copy.when:
            return None
        lanes = next((atom.high + 1 for atom in atoms(view.offset) if atom.text == "lane"), 0)
        position = var("position", self.run)
        lane, element = self.owner(var("lane", lanes or 1), position)
        wanted = (self.run - 1).bit_length()
        binary = tuple(digit for digit in register.digits if digit.extent == 2)
        for chosen in permutations(binary[: wanted + 1], wanted) if lanes else ():
            values = {digit.name: value for digit, value in split_number(element, chosen).items()}
            along, start = partition(evaluate(view.offset, {"lane": lane, **values}), ["position"])
            if along == position and known_factor(start) % self.run == 0:
                moved = View(view.memory, view.dimension, offset=start, step=view.step)
                ends = (register, moved) if self.stores else (moved, register)
                return Copy(*ends, copy.frame, instruction=self), chosen
        return None


def per_lane(copy: Copy, candidates: Digits) -> Digits:
    """The register digits that one access of one lane covers."""
    (view,) = copy.views
    if view.memory is None:
        return ()
    masked = copy.when.digits if copy.when else ()
    return contiguous(view, without(candidates, masked), vector_values(view.memory.dtype))
