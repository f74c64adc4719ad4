"""The interval in which a right kernel's value lies, for every element of every tag."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from roller.ops import elementwise as xops
from roller.ops import operations as ops
from roller.ops.errors import unknown
from roller.ops.reference import FUNCTIONS, Array, Reference, convert, quantize, spread
from roller.ops.shapes import zero_factor
from roller.ops.types import BOOL, E8M0, FP16, FP32, UINT32, DataType

ULP = 2.0**-23
SMALLEST_NORMAL = 2.0**-126  # fp32 results below it may be flushed
# What each kind of matrix unit adds to c: for any products, and further for those of one sign. On an H100, fp8 was off
# by 2^-13.2 with signed operands and 2^-8.9 with positive ones (benchmarks/accuracy.py); these leave a factor of two.
UNITS = {"fp32": (0.0, 0.0), "hopper_fp8": (2.0**-11, 2.0**-8), "flushing": (0.0, 0.0)}


def accumulation_error(k: int, unit: str = "fp32", acc: DataType = FP32) -> float:
    """The c for which a sum of `k` products is within c·Σ|a||b| of the truth."""
    return sum(_error_parts(k, unit, acc))


def _error_parts(k: int, unit: str, acc: DataType) -> tuple[float, float]:
    """The factors of Σ|a||b| and of |Σab|.

    Rounding errors of either sign grow as √k. Matrix units that truncate lose an ulp or so at each instruction, which
    takes at least 16 along K, and those losses add up as far as the products have one sign.
    """
    if unit not in UNITS:
        raise unknown("matrix unit", unit, UNITS)
    narrow = 0.0 if acc is FP32 else 2.0**-acc.mantissa_bits * (1 + math.sqrt(k / 16) / 2)
    return ULP * (4 + math.sqrt(k) + k / 16) + UNITS[unit][0] + narrow, ULP * k / 8 + UNITS[unit][1]


class Interval(NamedTuple):
    """NaN at an end means that nothing is known."""

    low: Array
    high: Array

    @property
    def exact(self) -> bool:
        return self.low is self.high

    @property
    def magnitude(self) -> Array:
        return np.abs(self.low) if self.exact else np.maximum(np.abs(self.low), np.abs(self.high))

    def map(self, rising: Callable[[Array], Array]) -> "Interval":
        low = rising(self.low)
        return Interval(low, low if self.exact else rising(self.high))

    def centre_and_radius(self) -> tuple[Array, Array | None]:
        return (self.low, None) if self.exact else ((self.low + self.high) / 2, (self.high - self.low) / 2)

    def widened(self, ulps: float | Array, floor: float = SMALLEST_NORMAL) -> "Interval":
        """Room for fp32's rounding, underflow and overflow."""

        def outwards(end: Array, sign: int) -> Array:
            moved = np.where(np.isfinite(end), end + sign * (np.abs(end) * (ulps * ULP) + floor), end)
            return np.where(sign * moved > FP32.largest, sign * np.inf, moved)

        return Interval(
            np.minimum(outwards(self.low, -1), FP32.largest), np.maximum(outwards(self.high, 1), -FP32.largest)
        )


def hull(*candidates: Array) -> Interval:
    stacked = np.stack(np.broadcast_arrays(*candidates))
    return Interval(stacked.min(axis=0), stacked.max(axis=0))


def corners(function: Callable[[Array, Array], Array], a: Interval, b: Interval) -> Interval:
    """The range of a function that is monotonic in each operand."""
    if a.exact and b.exact:
        value = function(a.low, b.low)
        return Interval(value, value)
    return hull(*(function(x, y) for x in a[a.exact :] for y in b[b.exact :]))


class Bounds:
    """Carries intervals through a Command beside its reference."""

    def __init__(self, reference: Reference, unit: str = "fp32") -> None:
        self.reference, self.cmd, self.unit = reference, reference.cmd, unit
        self.intervals: dict[int, Interval] = {}
        self._dequantised: dict[int, Interval] = {}
        with np.errstate(all="ignore"):
            for tag in self.cmd.live():
                interval = self._interval(tag, self.cmd.operations[tag])
                self.intervals[tag] = interval.map(partial(np.broadcast_to, shape=reference.shapes[tag]))

    def output(self, name: str) -> Interval:
        """The least and the greatest right value of each element of an output, in its type."""
        return self.intervals[self.cmd.stores[name]].map(lambda end: end.reshape(self.reference.output_shapes[name]))

    def _interval(self, tag: int, op: ops.Operation) -> Interval:
        reference, intervals = self.reference, self.intervals
        match op:
            case ops.T_Execute() if zero_factor(self.cmd, op, reference.zeros) is None:
                operands = [intervals[operand].map(lambda end: reference.beside(tag, end)) for operand in op.operands]
                return self._elementwise(tag, op.op, operands)
            case ops.BlockScale():
                is_quantised = op.data in self._dequantised and op.scale == op.data + 1
                if is_quantised and op.block == vars(self.cmd.operations[op.data]).get("block"):
                    return self._dequantised[op.data]
                scales = intervals[op.scale].map(lambda end: spread(end, op.block, reference.shapes[tag]))
                scaled, dtypes = corners(np.multiply, intervals[op.data], scales), map(self.cmd.dtype, op.operands)
                return _rounded_or_not(scaled) if FP32 in dtypes and self.cmd.dtype(op.scale) is not E8M0 else scaled
            case ops.T_Mul():
                return self._product(tag, op)
            case ops.BlockQuantize():
                return self._quantized(tag, op)
            case ops.ScalesOf():
                return intervals[tag]
            case ops.Store():
                return self._stored(op)
            case ops.Derived() | ops.Gather():
                return intervals[op.source].map(lambda end: reference.moved(op, end))
        return Interval(reference.values[tag], reference.values[tag])

    def _product(self, tag: int, op: ops.T_Mul) -> Interval:
        a, b = self._flushed(op.a), self._flushed(op.b)
        (centre_a, radius_a), (centre_b, radius_b) = a.centre_and_radius(), b.centre_and_radius()
        depth, size_a, size_b = centre_a.shape[-1], a.magnitude, b.magnitude
        of_sizes, of_sum = _error_parts(depth, self.unit, op.acc)
        values = self.reference.values
        is_known = np.array_equal(centre_a, values[op.a]) and np.array_equal(centre_b, values[op.b])
        centre = values[tag] if is_known else self.reference.product(op, centre_a, centre_b)
        radius = of_sizes * self.reference.product(op, size_a, size_b) + of_sum * np.abs(centre)
        radius += (radius > 0) * depth * (2.0**-24 if op.acc is FP16 else SMALLEST_NORMAL)
        if radius_a is not None:
            radius += self.reference.product(op, radius_a, size_b)
        if radius_b is not None:
            radius += self.reference.product(op, size_a, radius_b)
        radius[np.isinf(centre)] = 0
        return Interval(centre - radius, centre + radius).widened(0, 0)

    def _flushed(self, tag: int) -> Interval:
        """An operand as the matrix unit may see it."""
        low, high = interval = self.intervals[tag]
        if self.unit != "flushing":
            return interval
        normal = 2.0 ** self.cmd.dtype(tag).min_exponent
        return hull(low, high, *(np.where(np.abs(end) < normal, 0, end) for end in interval))

    def _stored(self, op: ops.Store) -> Interval:
        low, high = _converted(self.intervals[op.value], self.cmd.dtype(op.value), self.cmd.dtype(op.tensor))
        before = self.reference.values[op.tensor]
        if self.cmd.name(op.tensor) not in self.reference.given:  # rows that a scatter skips may hold anything
            before = np.full(before.shape, np.nan)
        return Interval(self.reference.stored(op, low, before), self.reference.stored(op, high, before))

    def _quantized(self, tag: int, op: ops.BlockQuantize) -> Interval:
        """A block near a boundary may take either scale; elements and scales are bounded apart, and also together."""
        source = self.intervals[op.source]
        scales = self.intervals[tag + 1] = _absolute(source).map(lambda end: quantize(end, op)[1])
        factors = scales.map(lambda end: spread(end, op.block, source.low.shape))
        if source.exact:
            elements = self.reference.values[tag]
            self._dequantised[tag] = factors.map(lambda factor: elements * factor)
            return Interval(elements, elements)
        least = np.clip(op.scale_type.decode(int(op.scale_type is not E8M0)), *factors)  # above a lowest scale of 0
        options = [(op.type.round(end / np.where(f > 0, f, np.inf)), f) for end in source for f in (*factors, least)]
        near = hull(*(element * factor for element, factor in options))
        loss = factors.high * 2.0 ** (op.type.max_exponent - op.type.mantissa_bits + 1)  # at most, under any scale
        no_scale_between = factors.high <= factors.low * (2 if op.scale_type is E8M0 else 1)
        rough = source.low - loss, source.high + loss
        self._dequantised[tag] = Interval(
            *(np.where(no_scale_between, *ends) for ends in zip(near, rough, strict=True))
        )
        return hull(*(element + 0 * factor for element, factor in options))

    def _elementwise(self, tag: int, op: xops.XOp, operands: list[Interval]) -> Interval:
        dtype, dtypes = self.cmd.dtype(tag), [self.cmd.dtype(operand) for operand in op.operands]
        if dtype is FP32 or (isinstance(op, xops.Comparison) and any(each.is_float for each in dtypes)):
            operands = [x if each.is_float else x.map(FP32.round) for x, each in zip(operands, dtypes, strict=True)]
        first, last = operands[0], operands[-1]

        def apply(*arrays: Array) -> Array:
            return self.reference.execute(tag, op, list(arrays))

        match op:
            case xops.E_Cvt():
                return _converted(first, dtypes[0], dtype)
            case xops.E_StochasticRoundingCvt():
                return corners(apply, first, last if last.exact else Interval(np.array(0.0), np.array(UINT32.largest)))
            case xops.E_Conditional():
                if all(operand.exact for operand in operands):
                    return first.map(lambda condition: apply(condition, operands[1].low, last.low))
                return hull(*(np.where(c, *ends) for c in first for ends in zip(operands[1], last, strict=True)))
            case xops.Comparison():
                return _compared(op, first, last)
        if dtype is BOOL and len(operands) == 2:
            return corners(apply, first, last)
        if dtype is BOOL:
            return hull(apply(first.low), apply(first.high))
        if not dtype.is_float:  # wrapping and bit logic are not monotonic
            value = self.reference.values[tag]
            if all(operand.exact for operand in operands):
                return Interval(value, value)
            sure = np.logical_and.reduce(np.broadcast_arrays(*(x.low == x.high for x in operands)))
            return Interval(np.where(sure, value, -np.inf), np.where(sure, value, np.inf))
        return _arithmetic(op, first, last)


def _rounded_or_not(x: Interval) -> Interval:
    """A scaled element is rounded to fp32, unless its scale joins a sum or a fused multiply-add."""
    rounded = x.map(lambda end: np.where(np.abs(end) <= FP32.largest, FP32.round(end), end))
    return x if x.exact and np.array_equal(x.low, rounded.low, equal_nan=True) else hull(*x, *rounded)


def _absolute(x: Interval) -> Interval:
    return x.map(np.abs) if x.exact else Interval(np.maximum(np.maximum(x.low, -x.high), 0), x.magnitude)


def _converted(x: Interval, source: DataType, target: DataType) -> Interval:
    if x.exact:
        return x.map(lambda end: convert(end, source, target))
    if target is BOOL or (target.is_float and not target.signed):
        x = _absolute(x)
    unknown_end = np.where(np.isnan(x.magnitude), np.nan, 0)  # some types have no NaN to round to
    return hull(*(convert(end, source, target) + unknown_end for end in x))


def _compared(op: xops.XOp, a: Interval, b: Interval) -> Interval:
    low, high = result = corners(lambda x, y: FUNCTIONS[op.name](x, y).astype(np.float64), a, b)
    if result.exact:
        return result
    unsure = np.isnan(a.magnitude) | np.isnan(b.magnitude)
    if op.name in ("equal", "not_equal"):
        unsure = unsure | ((a.low <= b.high) & (b.low <= a.high) & ((a.low != a.high) | (b.low != b.high)))
    return Interval(np.where(unsure, 0, low), np.where(unsure, 1, high))


def _arithmetic(op: xops.XOp, a: Interval, b: Interval) -> Interval:
    function = FUNCTIONS[op.name]
    match op.name:
        case "neg":
            return a.map(function) if a.exact else Interval(-a.high, -a.low)
        case "abs":
            return _absolute(a)
        case "min" | "max":
            return corners(function, a, b)
        case "exp":  # as exp2(x · log2 e), whose argument is rounded
            return a.map(function).widened(4 + 2 * np.minimum(a.magnitude, 128))
        case "tanh":  # as 1 - 2 / (exp(2x) + 1), whose error near 0 is absolute
            return a.map(function).widened(0, 8 * ULP)
        case "div":  # as a product with a reciprocal, which is 0 past 2^126
            low, high = corners(function, a, b)
            low, high = hull(low, high, np.where(b.magnitude > 2.0**126, 0 * np.sign(low), low))
            pole = (b.low <= 0) & (b.high >= 0) & (b.low != b.high)
            return Interval(np.where(pole, -np.inf, low), np.where(pole, np.inf, high)).widened(4)
    return corners(function, a, b).widened(1)
