"""Copy instructions, as patterns over a Copy's source and destination. Per-lane accesses fit where none does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice, permutations
from math import gcd
from typing import Any

from roller.lowering.control import Copy, Register, View
from roller.lowering.fragments import Digit, Digits, Fragment, count, leading, split_number, without
from roller.lowering.job import Memory
from roller.ops.expr import Index, atoms, evaluate, highest, known_factor, partition, rejoined, terms_of, var, variables
from roller.ops.types import DataType

WIDEST_ACCESS = 16  # bytes
TRADE = "trade"  # followed by its partners, the op of the Compute that completes a TradedLoad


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


def lanes_of(view: View) -> int:
    """The lanes of a wave, or 1 if all have the same address."""
    return next((atom.high + 1 for atom in atoms(view.offset) if atom.text == "lane"), 1)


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
class PerLane(CopyInstruction):
    """Accesses of at most `size_bytes` that each lane makes for itself."""

    flat: bool = False  # with whole 64-bit addresses, where a target would otherwise use buffers
    size_bytes: int = WIDEST_ACCESS

    @property
    def label(self) -> str:
        return "per lane"

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        if not isinstance(register := copy.destination, Register):
            return None
        run, most = per_lane(copy, register.digits), vector_values(register.dtype, self.size_bytes)
        return (copy, leading(run, most)) if count(run) > most else None


@dataclass(frozen=True)
class TradedLoad(PerLane):
    """Lanes load whole runs although they need only a part of each, and then trade the parts with one another.

    For the load, digits of the register number stand in for the bits `lane_bits` of the lane's number.
    """

    lane_bits: tuple[int, ...] = ()
    spare: Digits = ()  # the register digits that may do so, in order
    partners: tuple[int, ...] = ()  # once vectorised: for each digit of the run, its bit of the lane's number, or 0

    @property
    def label(self) -> str:
        return super().label + ", traded between lanes" * any(self.partners)

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        view, register = copy.source, copy.destination
        assert isinstance(view, View) and isinstance(register, Register)
        most, lane = vector_values(register.dtype, self.size_bytes), var("lane", lanes_of(view))
        traded: dict[Digit, int] = {}
        run = contiguous(view, register.digits, most)
        for bit in self.lane_bits * len(self.lane_bits):
            digit = next((d for d in self.spare if d in register.digits and d not in run), None)
            if digit and bit not in traded.values():
                moved = lane % bit + digit.variable * bit + lane // (2 * bit) * (2 * bit)
                other = view.given({"lane": moved, digit.name: lane // bit % 2})
                if digit in (longer := contiguous(other, register.digits, most)):
                    view, run, traded[digit] = other, longer, bit
        instruction = replace(self, partners=tuple(traded.get(digit, 0) for digit in run))
        return Copy(view, register, copy.frame, instruction=instruction), run


@dataclass(frozen=True)
class LoadToShared(CopyInstruction):
    """Each lane fetches `size_bytes` from its own address, and a wave's pieces land side by side."""

    size_bytes: int
    checks_bounds: bool = True  # it goes through a buffer

    @property
    def label(self) -> str:
        return f"{self.size_bytes} bytes per lane"

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        source, destination = copy.source, copy.destination
        if not (isinstance(source, View) and isinstance(destination, View) and isinstance(source.memory, Memory)):
            return None
        values = vector_values(source.memory.dtype, self.size_bytes)
        run = contiguous(source, fragment.registers, values)
        fits = count(run) == values and run == contiguous(destination, fragment.registers, values)
        in_a_row = rejoined(partition(destination.offset, ["lane"])[0]) == var("lane", lanes_of(destination)) * values
        aligned = alignment(at_zero(source, run)) >= 4 and alignment(at_zero(destination, run)) >= self.size_bytes
        return (copy, run) if fits and aligned and in_a_row and fits_buffer(source) else None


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
    whole_words: bool = False  # it only gathers words that a lane could also load one by one

    @property
    def label(self) -> str:
        return self.name

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        view, register = (copy.destination, copy.source) if self.stores else (copy.source, copy.destination)
        if not (isinstance(view, View) and view.is_shared and isinstance(register, Register)) or view.bounds:
            return None
        if register.dtype.bits != self.bits or copy.when:
            return None
        position = var("position", self.run)
        lane, element = self.owner(var("lane", lanes_of(view)), position)
        wanted = (self.run - 1).bit_length()
        placed = variables(view.offset)  # other digits number the pieces that take turns in one buffer
        binary = tuple(digit for digit in register.digits if digit.extent == 2 and digit.name in placed)
        choices: Iterable[Digits] = permutations(binary[: wanted + 1], wanted) if lanes_of(view) > 1 else ()
        if self.whole_words:
            word = contiguous(view, binary, 32 // self.bits)
            chosen = (word + without(binary, word))[:wanted]
            choices = [chosen] * (count(word) * self.bits == 32 and len(chosen) == wanted and lanes_of(view) > 1)
        # Where a whole run belongs to one element of its lanes, any digits serve as well as any others.
        for chosen in choices if "position" in variables(element) else islice(choices, 1):
            values = {digit.name: value for digit, value in split_number(element, chosen).items()}
            along, start = partition(evaluate(view.offset, {"lane": lane, **values}), ["position"])
            if rejoined(along) == position and known_factor(start) % self.run == 0:
                moved = View(view.memory, view.dimension, offset=start, step=view.step)
                ends: dict[str, Any] = {"destination" if self.stores else "source": moved}
                return replace(copy, instruction=self, **ends), chosen
        return None


def uses_buffer(copy: Copy) -> bool:
    """Whether a per-lane access goes through a buffer, on a target that has them."""
    view, is_flat = copy.views[0], isinstance(copy.instruction, PerLane) and copy.instruction.flat
    return view.is_global and not is_flat and fits_buffer(view)


def per_lane(copy: Copy, candidates: Digits) -> Digits:
    """The register digits that one access of one lane covers."""
    (view,) = copy.views
    if view.memory is None:
        return ()
    masked = copy.when.digits if copy.when else ()
    return contiguous(view, without(candidates, masked), vector_values(view.memory.dtype))
