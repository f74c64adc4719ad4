"""Runs block-scaled FP4 on an 8-bit unit that has no block scales, exactly.

An FP4 value times a power of two is a normal E5M2 over 26 binary orders, and an int8 over 3. So each line's top scale
is taken out and applied to the sum, and the rest is folded into the elements. A survey of the scales finds the tops,
and raises a flag on the device for each type that some line does not fit. The first way whose flag is down runs; the
last way is the job as it was.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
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
from roller.ops.expr import Index, lookup, minimum
from roller.ops.layout import Layout
from roller.ops.types import BF8, BF8_FNUZ, E8M0, FP4, FP8, FP8_FNUZ, FP32, INT8, INT32, DataType


class Window(NamedTuple):
    """A type that holds every FP4 value times each power of two from `lowest` to `highest`."""

    dtype: DataType
    lowest: int
    highest: int
    sums: DataType = FP32


INTEGERS = Window(INT8, 1, 4, INT32)
_DEEPEST_INTEGER_SUM = INT32.largest // (FP4.largest * 2**INTEGERS.highest) ** 2


class Folded(NamedTuple):
    surveys: tuple[Job, ...]  # run first
    relay: Job  # runs next: it hands the surveys' flags on, so that the last job can lower them
    ways: tuple[Job, ...]  # one for each window, and then the job with its scales
    early_guards: tuple[Index, ...]  # each way's, for jobs that share the relay's launch
    flags: Flags

    def making_for(self, way: int, maker: Job) -> Job:
        raised = self.relay.workspaces[0].memory
        return replace(maker, guard=self.early_guards[way], tables=(*maker.tables, raised))


def _folds(side: Side) -> bool:
    scale = side.scale
    return side.data.dtype is FP4 and scale is not None and scale.dtype is E8M0 and constant_in_blocks(scale, BLOCK)


@lru_cache(1024)
def _has_unit(target: Target, dtype: DataType, parameters: Parameters) -> bool:
    own = [entry for entry in target.matrix if entry.types == (dtype, dtype) and allowed(entry, parameters)]
    return bool(own) and not any(entry.scale_types for entry in own)


@cache
def floats(target: Target) -> Window:
    """Of the target's E5M2. Its two kinds hold the same folded values."""
    return Window(BF8_FNUZ if any(BF8_FNUZ in entry.types for entry in target.matrix) else BF8, -13, 13)


def can_fold(job: Job, target: Target) -> bool:
    """Whether folding would reach a faster unit than the job gets otherwise."""
    own = [side for product in job.products for side in sides(product)]
    dtype = floats(target).dtype
    family = (FP8, BF8) if dtype is BF8 else (FP8_FNUZ, BF8_FNUZ)
    fit = all(_folds(side) or (not side.scale and side.data.dtype in family) for side in own)
    is_wanted = any(map(_folds, own)) and job.parameters.rewrite_operands is not False
    return fit and is_wanted and _has_unit(target, dtype, job.parameters)


def can_fold_to_integers(job: Job, target: Target, depth: int) -> bool:
    """Of a job that can fold, and whose k is `depth` long."""
    fit = all(_folds(side) for product in job.products for side in sides(product))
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
    is_up: list[Index] = [1, *(minimum(lookup(flags.table, number), 1) for number in range(count)), 0]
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
        result = Term(replace(value, dtype=window.sums, a=a, b=b, scale_a=None, scale_b=None)).to(value.dtype)
        own = [tops[side] for side in sides(value) if side.scale]
        for count, top in enumerate(own, 1):  # the last makes up for both shifts, since a thread has fewer of B's tops
            result = result * power_of_two(top - window.highest * count if count == len(own) else top)
        return result.value

    return job.rewritten(folded)
