"""Runs block-scaled operands on a unit that has no block scales and too few exponents for them, exactly.

An FP4 value times a power of two is a normal E5M2 over 26 binary orders, and an int8 over 3; beside an fp16 operand,
wider types fit fp16 in the same way. So each line's top scale is taken out and applied to the sum, and the rest is
folded into the elements. A survey of the scales finds the tops, and raises a flag on the device for each type that
some line does not fit. The first way whose flag is down runs; the last way is the job as it was.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from roller.lowering.job import (
    Apply,
    Constant,
    Job,
    Memory,
    Place,
    Product,
    Value,
    Workspace,
    Write,
    read,
)
from roller.lowering.matching import Side, constant_in_blocks, sides
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.survey import BLOCK, Flags, surveying
from roller.lowering.rewrites.widen import allowed
from roller.lowering.target import Target
from roller.lowering.terms import Term, power_of_two
from roller.ops.expr import Index, minimum
from roller.ops.layout import Layout
from roller.ops.types import BF6, BF8, BF8_FNUZ, E8M0, FP4, FP6, FP8, FP8_FNUZ, FP16, FP32, INT8, INT32, DataType


class Window(NamedTuple):
    """A type that holds every value of the data times each power of two from `lowest` to `highest`."""

    dtype: DataType
    lowest: int
    highest: int
    sums: DataType = FP32


_FIT_FP16 = (FP4, FP6, BF6, FP8)  # with 12 binary orders or more to spare
INTEGERS = Window(INT8, 1, 4, INT32)
_DEEPEST_INTEGER_SUM = INT32.largest // (FP4.largest * 2**INTEGERS.highest) ** 2


class Folded(NamedTuple):
    surveys: tuple[Job, ...]  # run first
    relay: Job  # runs next: it hands the surveys' flags on, so that the last job can lower them
    ways: tuple[Job, ...]  # one for each window, and then the job with its scales
    early_guards: tuple[Index, ...]  # each way's, for jobs that share the relay's launch
    flags: Flags

    def making_for(self, way: int, maker: Job) -> Job:
        raised, relayed = (workspace.memory for workspace in self.relay.workspaces)
        tables = tuple(raised if table == relayed else table for table in maker.tables)
        return replace(maker, guard=self.early_guards[way], tables=tables)


def _folds(side: Side, dtype: DataType) -> bool:
    data, scale = side
    return data.dtype is dtype and scale is not None and scale.dtype is E8M0 and constant_in_blocks(scale, BLOCK)


@lru_cache(1024)
def _has_unit(target: Target, dtype: DataType, parameters: Parameters) -> bool:
    own = [entry for entry in target.matrix if entry.types == (dtype, dtype) and allowed(entry, parameters)]
    return bool(own) and not any(entry.scale_types for entry in own)


@lru_cache(1024)
def float_window(job: Job, target: Target) -> Window | None:
    """The floats to fold into, if that reaches a faster unit than the job gets otherwise."""
    own = [side for product in job.products for side in sides(product)]
    scaled, plain = [side for side in own if side.scale], {side.data.dtype for side in own if not side.scale}
    # The way that is taken depends on every row's scales.
    if not scaled or job.parameters.rewrite_operands is False or job.parameters.batch_invariant:
        return None
    dtype = scaled[0].data.dtype
    family = (FP8_FNUZ, BF8_FNUZ) if any(BF8_FNUZ in entry.types for entry in target.matrix) else (FP8, BF8)
    if plain == {FP16} and dtype in _FIT_FP16:
        # Up to the bias, one fp16 product both corrects the narrow type's bias and scales.
        window = Window(FP16, FP16.min_exponent - dtype.min_exponent + dtype.mantissa_bits, dtype.bias)
    elif dtype is FP4 and plain <= set(family):
        window = Window(family[1], -13, 13)  # the two kinds of E5M2 hold the same folded values
    else:
        return None
    fits = all(_folds(side, dtype) for side in scaled)
    return window if fits and _has_unit(target, window.dtype, job.parameters) else None


def can_fold_to_integers(job: Job, target: Target, depth: int) -> bool:
    """Of a job that can fold, and whose k is `depth` long."""
    fit = all(_folds(side, FP4) for product in job.products for side in sides(product))
    return fit and depth <= _DEEPEST_INTEGER_SUM and _has_unit(target, INT8, job.parameters)


@lru_cache(1024)
def fold(job: Job, windows: tuple[Window, ...]) -> Folded:
    """`windows` come narrowest first."""
    raised, relayed = (
        Memory.temporary(f"{job.name}_{name}", INT32, Layout(), 1, len(windows)) for name in ("flags", "too_wide")
    )
    flags = {window.highest - window.lowest: Place(raised, 0, 0, number) for number, window in enumerate(windows)}
    scaled = dict.fromkeys(side for product in job.products for side in sides(product) if side.scale)
    surveys = {side: surveying(job, side, f"{job.name}_tops{number}", flags) for number, side in enumerate(scaled)}
    tops = {side: Term(top).bits() for side, (_, top) in surveys.items()}
    names = [f"{job.name}_integers" if window is INTEGERS else job.name for window in windows] + [f"{job.name}_exact"]
    lowering = tuple(Write(flag, Constant(INT32, 0)) for flag in flags.values())
    ways = tuple(
        replace(way, name=name, writes=way.writes + lowering, guard=guard, tables=(*job.tables, relayed))
        for way, name, guard in zip(
            [*(_into(window, job, tops) for window in windows), job], names, _guards(relayed, len(windows)), strict=True
        )
    )
    handing_on = tuple(Write(replace(flag, memory=relayed), read(flag)) for flag in flags.values())
    workspaces = (Workspace(raised, zeroed=True), Workspace(relayed))
    relay = Job(f"{job.name}_relay", (("m", 1), ("n", 1)), handing_on, workspaces=workspaces)
    return Folded(tuple(survey for survey, _ in surveys.values()), relay, ways, _guards(raised, len(windows)), flags)


def _guards(flags: Memory, count: int) -> tuple[Index, ...]:
    """A way runs if the flag before its own is up, and its own is down."""
    is_up: list[Index] = [1, *(minimum(flags.entry(number), 1) for number in range(count)), 0]
    return tuple(before * (1 - own) for before, own in pairwise(is_up))


def _into(window: Window, job: Job, tops: Mapping[Side, Term]) -> Job:
    def operand(side: Side) -> Value:
        if not side.scale:
            return side.data
        shift = Term(side.scale).bits() + (E8M0.bias + window.highest - tops[side])
        return Apply(window.dtype, "fold", (side.data, shift.at_least(E8M0.bias + window.lowest).value))

    def folded(value: Value) -> Value:
        if not isinstance(value, Product):
            return value
        a, b = map(operand, sides(value))
        result = Term(Product(window.sums, a, b)).to(value.dtype)  # its sums would overflow a narrower type
        own = [tops[side] for side in sides(value) if side.scale]
        for count, top in enumerate(own, 1):  # the last makes up for both shifts, since a thread has fewer of B's tops
            result = result * power_of_two(top - window.highest * count if count == len(own) else top)
        return result.value

    return job.rewritten(folded)
