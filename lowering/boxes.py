"""Box copies, such as TMA's: one instruction moves a box of a strided array of up to five axes.

The array is found from the addresses alone. Each axis of the kernel is cut into low digits and a rest, until the
address is linear in all of them; digits that are adjacent in both memories then merge into the array's axes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from roller.lowering.control import Copy
from roller.lowering.copies import CopyInstruction
from roller.lowering.fragments import Digit, Digits, Fragment, count, digits, without
from roller.lowering.job import AXES, Memory
from roller.lowering.shared import CHUNK_BYTES, Shared
from roller.lowering.variant import TensorMap
from roller.ops.expr import Index, ceil_div, evaluate, is_looked_up, known_factor, var, variables

_MOST_AXES = 5
_LONGEST_SIDE = 256
_WIDEST_ELEMENT = 8
_LARGEST_PERIOD = 1024

Address = Callable[[Mapping[str, Index]], Index]


@dataclass(frozen=True)
class Strides:
    """An address that is `start` plus a stride for each digit below an axis's period, and for the rest above it."""

    periods: Mapping[str, int]
    low: Mapping[Digit, Index]
    rest: Mapping[str, Index]
    start: Index


def find_strides(address: Address, axes: tuple[str, ...]) -> Strides | None:
    periods = {}
    for axis in axes:
        tried = (1 << i for i in range(_LARGEST_PERIOD.bit_length()))
        periods[axis] = next((period for period in tried if _strides(address, {axis: period})), 0)
    return _strides(address, periods) if all(periods.values()) else None


def _strides(address: Address, periods: Mapping[str, int]) -> Strides | None:
    low = [digit for axis, period in periods.items() for digit in digits(axis, period)]
    rests = {axis: var(f"{axis}#rest", 2**31 // period) for axis, period in periods.items()}
    coordinates: dict[str, Index] = dict.fromkeys(AXES, 0)
    for axis, period in periods.items():
        coordinates[axis] = rests[axis] * period + sum(d.variable * d.weight for d in low if d.axis == axis)
    whole = address(coordinates)
    unknowns = [*(digit.variable for digit in low), *rests.values()]
    origin = {str(x): 0 for x in unknowns}
    start = evaluate(whole, origin)
    strides = {x: evaluate(whole, origin | {str(x): 1}) - start for x in unknowns}
    if whole != sum((x * stride for x, stride in strides.items()), start) or is_looked_up(start):
        return None
    used = {digit: strides[digit.variable] for digit in low if strides[digit.variable] != 0}
    return Strides(periods, used, {axis: strides[x] for axis, x in rests.items()}, start)


@dataclass
class _Side:
    """One axis of the array: the rest of a kernel's `axis`, or else a chain of low digits."""

    stride: Index
    axis: str = ""
    chain: list[Digit] = field(default_factory=list)
    box: int = 1


@dataclass(frozen=True)
class Box(CopyInstruction):
    """A matched box copy. The bounds of its global view are the box's coordinates in `tensor_map`."""

    tensor_map: TensorMap
    covers: Digits
    coordinates: tuple[Index, ...]  # as expressions of the kernel's axes
    shares: tuple[tuple[Digit, Index], ...] = ()  # digits that a cluster's workgroups fetch for one another
    cluster: int = 1
    only_hints: bool = False  # brings the box no further than the cache
    read_once: bool = False  # so the cache should drop it first

    @property
    def label(self) -> str:
        return f"box {'x'.join(map(str, self.tensor_map.box))}" + " multicast" * (self.cluster > 1)

    def vectorise(self, copy: Copy, fragment: Fragment) -> tuple[Copy, Digits] | None:
        own = {digit.name: share for digit, share in self.shares}
        fetched = copy.with_operands(lambda view: view.given(own), type(copy.source))
        return fetched, self.covers + tuple(digit for digit, _ in self.shares)


@dataclass(frozen=True)
class BoxCopy(CopyInstruction):
    name: str
    granule: int = CHUNK_BYTES  # the bytes that rows and their strides come in; if fewer, 6-bit values fit too

    def match(
        self,
        memory: Memory,
        strides: Strides,
        shared: Shared,
        sizes: Mapping[str, Index],
        excluded: Digits = (),
    ) -> Box | None:
        """The box for a tile that lies as `shared` does. No box covers the digits `excluded`."""
        dtype, span = memory.dtype, shared.swizzle.modulus * CHUNK_BYTES
        if dtype.bits == 6 and self.granule == CHUNK_BYTES:
            return None
        if memory.alignment % self.granule or shared.swizzle.line_bytes != 128:
            return None
        sides: list[_Side] = []
        covers: list[Digit] = []
        for digit in shared.order:
            first_most = (
                span if span > CHUNK_BYTES else _LONGEST_SIDE * (_WIDEST_ELEMENT if digit in strides.low else 1)
            )
            most = first_most * 8 // dtype.bits if len(sides) <= 1 else _LONGEST_SIDE
            if digit in excluded or not _grow(sides, digit, strides, most):
                break
            covers.append(digit)
        if not sides or sides[0].stride != 1:
            return None
        _add_outer_sides(sides, without(strides.low, covers), strides)
        inner_bytes, box_bytes = (n * dtype.bits // 8 for n in (sides[0].box, count(covers)))
        if len(sides) > _MOST_AXES or inner_bytes % self.granule or (span > CHUNK_BYTES and inner_bytes != span):
            return None
        if len(covers) < len(shared.order) and box_bytes % shared.alignment:
            return None
        steps = [side.stride * dtype.bits for side in sides[1:]]
        if any(known_factor(bits) % (self.granule * 8) for bits in (*steps, strides.start * dtype.bits)):
            return None
        element_bits = max(dtype.bits, 8, inner_bytes * 8 // _LONGEST_SIDE)
        extents: list[Index] = []
        coordinates: list[Index] = []
        for side in sides:
            period = strides.periods.get(side.axis, 1)
            extents.append(ceil_div(sizes[side.axis], period) if side.axis else count(side.chain))
            places = (AXES[d.axis] // d.weight % 2 for d in side.chain)
            coordinates.append(AXES[side.axis] // period if side.axis else sum(x * 2**i for i, x in enumerate(places)))
        if known_factor(extents[0] * dtype.bits) % element_bits:
            return None
        box = [side.box for side in sides]
        extents[0], coordinates[0] = (x * dtype.bits // element_bits for x in (extents[0], coordinates[0]))
        box[0] = box[0] * dtype.bits // element_bits
        tensor_map = TensorMap(
            memory.name,
            element_bits // 8,
            tuple(extents),
            tuple(bits // 8 for bits in steps),
            tuple(box),
            span if span > CHUNK_BYTES else 0,
            strides.start * dtype.bits // 8,
        )
        return Box(tensor_map, tuple(covers), tuple(coordinates))


def _grow(sides: list[_Side], digit: Digit, strides: Strides, most: int) -> bool:
    """Takes the next digit of the shared tile into the box, if a box can hold it."""
    last = sides[-1] if sides else _Side(0)
    room = last.box * digit.extent <= most
    if digit in strides.low:
        if not (last.chain and room and strides.low[digit] == last.stride * last.box):
            sides.append(_Side(strides.low[digit]))
        sides[-1].chain.append(digit)
    elif not (last.axis == digit.axis and room and digit.weight == strides.periods[digit.axis] * last.box):
        if digit.weight != strides.periods[digit.axis] or any(side.axis == digit.axis for side in sides):
            return False
        sides.append(_Side(strides.rest[digit.axis], digit.axis))
    sides[-1].box *= digit.extent
    return True


def _add_outer_sides(sides: list[_Side], low: Digits, strides: Strides) -> None:
    """Gives every digit and axis that lies outside the box a place in the array."""
    for digit in sorted(low, key=lambda d: (bool(variables(strides.low[d])), known_factor(strides.low[d]))):
        ends = (side for side in sides if side.chain and side.stride * count(side.chain) == strides.low[digit])
        side = next(ends, None)
        if side is None:
            sides.append(side := _Side(strides.low[digit]))
        side.chain.append(digit)
    taken = {side.axis for side in sides}
    sides += [_Side(stride, axis) for axis, stride in strides.rest.items() if axis not in taken]
