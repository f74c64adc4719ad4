"""Runs block-scaled FP4 on an 8-bit unit that has no block scales, exactly.

An FP4 value times a power of two is a normal E5M2 over 26 binary orders. So each line's top scale is taken out and
applied to the sum, and the rest is folded into the elements. A survey of the scales finds the tops, and raises a
flag on the device if any line spreads wider; the job's widened form then runs instead.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from roller.lowering.fragments import Digits, digits, without
from roller.lowering.job import (
    AXES,
    Apply,
    B,
    Constant,
    Job,
    M,
    Memory,
    Place,
    Product,
    Read,
    Reduce,
    Value,
    Workspace,
    Write,
    read,
    reads_of,
)
from roller.lowering.matching import Side, constant_in_blocks, sides
from roller.lowering.memory_order import order_of
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.operands import lines_axis, over_lines
from roller.lowering.rewrites.widen import allowed
from roller.lowering.target import MatrixInstruction, Target
from roller.lowering.terms import Term, power_of_two
from roller.ops.expr import Index, lookup, minimum
from roller.ops.layout import Layout
from roller.ops.types import BF8, BF8_FNUZ, BOOL, E8M0, FP4, FP8, FP8_FNUZ, FP32, INT32, UINT8, UINT32, DataType

BLOCK = 32
HEADROOM = 13  # the top scale folds to 2^13, and the lowest to 2^-13
_USUAL_TOPS = (E8M0.bias - 45, E8M0.bias + 45)  # within these, no product of a sum and two tops leaves fp32
_TOPS_LAYOUT = Layout(cols=(8, 4, 2), order=(0, 1, 3, 2, 4))  # a thread's results lie in pairs, 8 apart


class Folded(NamedTuple):
    surveys: tuple[Job, ...]  # run first
    relay: Job  # runs next: it hands the surveys' flag on, so that the last job can lower it
    fast: Job
    exact: Job


def _folds(side: Side) -> bool:
    scale = side.scale
    return side.data.dtype is FP4 and scale is not None and scale.dtype is E8M0 and constant_in_blocks(scale, BLOCK)


def _folded_type(target: Target) -> DataType:
    """The target's E5M2. Its two kinds hold the same folded values."""
    return BF8_FNUZ if any(BF8_FNUZ in entry.types for entry in target.matrix) else BF8


def can_fold(job: Job, target: Target) -> bool:
    """Whether folding would reach a faster unit than the job gets otherwise."""
    own = [side for product in job.products for side in sides(product)]
    dtype = _folded_type(target)
    family = (FP8, BF8) if dtype is BF8 else (FP8_FNUZ, BF8_FNUZ)
    fit = all(_folds(side) or (not side.scale and side.data.dtype in family) for side in own)
    narrow = [entry for entry in target.matrix if entry.types == (dtype, dtype) and allowed(entry, job.parameters)]
    has_use = bool(narrow) and not any(entry.scale_types for entry in narrow)
    return fit and has_use and any(map(_folds, own)) and job.parameters.rewrite_operands is not False


@lru_cache(1024)
def fold(job: Job, target: Target) -> Folded:
    raised, relayed = (Memory.temporary(f"{job.name}_{name}", INT32, Layout(), 1, 1) for name in ("flag", "too_wide"))
    surveys: dict[Side, tuple[Job, Read]] = {}

    def folded(value: Value) -> Value:
        if not isinstance(value, Product):
            return value
        operands: list[Value] = []
        tops = []
        for side in sides(value):
            if side.scale:
                if side not in surveys:
                    surveys[side] = _survey(job, side, f"{job.name}_tops{len(surveys)}", raised)
                top = Term(surveys[side][1]).bits()
                lowest = E8M0.bias - HEADROOM
                shift = (Term(side.scale).bits() + (E8M0.bias - top)).at_least(lowest)
                operands.append(Apply(_folded_type(target), "fold", (side.data, shift.value)))
                tops.append(power_of_two(top))
            else:
                operands.append(side.data)
        result = Term(replace(value, a=operands[0], b=operands[1], scale_a=None, scale_b=None))
        for top in tops:
            result = result * top
        return result.value

    flag, relay = Place(raised, 0, 0, 0), Place(relayed, 0, 0, 0)
    lower_flag = Write(flag, Constant(INT32, 0))
    too_wide: Index = minimum(lookup(relayed.table, 0), 1)
    fast, exact = (
        replace(own, writes=(*own.writes, lower_flag), guard=guard, tables=(*job.tables, relayed))
        for own, guard in ((job.rewritten(folded), 1 - too_wide), (replace(job, name=f"{job.name}_exact"), too_wide))
    )
    workspaces = (Workspace(raised, zeroed=True), Workspace(relayed))
    handing_on = Job(f"{job.name}_relay", (("m", 1), ("n", 1)), (Write(relay, read(flag)),), workspaces=workspaces)
    return Folded(tuple(survey for survey, _ in surveys.values()), handing_on, fast, exact)


def when_too_wide(maker: Job, folded: Folded) -> Job:
    """Guards a job that shares the relay's launch, and so must read the surveys' own flag."""
    raised = folded.relay.workspaces[0].memory
    return replace(maker, guard=minimum(lookup(raised.table, 0), 1), tables=(*maker.tables, raised))


def _top(code: Term, axis: str, line: int | None) -> Term:
    return Term(Reduce(INT32, "max", code.value, axis, line)).at_least(_USUAL_TOPS[0])


def _stored_top(top: Term) -> Value:
    return (top - HEADROOM).bits(UINT8).value


def _is_too_wide(top: Term, code: Term, counts: Term) -> Value:
    return ((counts & (top > code + 2 * HEADROOM)) | (top > _USUAL_TOPS[1])).value


def _survey(job: Job, side: Side, name: str, flag: Memory) -> tuple[Job, Read]:
    """The job that finds each line's top scale and raises the flag, and a Read of the tops."""
    assert side.scale
    survey, both = over_lines(job, Apply(FP32, "mul", (side.data, side.scale)), name, "k")
    data, scale = both.inputs
    assert isinstance(data, Read)
    code = Term(scale).bits()
    top = _top(code, "k", None)
    # Quantisers give a block of zeros code 0. It has no part in the spread, but only its data can tell.
    is_stray = Reduce(BOOL, "any", replace(data, when=(code < 1).value), "k", BLOCK)
    least = 0 - Term(Reduce(UINT32, "max", (0 - code).bits(UINT32).value, "k", None)).bits()  # of the codes above 0
    tops = Memory.temporary(name, UINT8, _TOPS_LAYOUT, 1, survey.size("m"))
    batch = B if "b" in dict(survey.sizes) else 0
    raising = Write(Place(flag, 0, 0, 0), Constant(INT32, 1), _is_too_wide(top, least, least.differs(0)))
    writes = (Write(Place(tops, batch, 0, M), _stored_top(top)), raising, replace(raising, when=is_stray))
    survey = replace(survey, writes=writes, workspaces=(Workspace(tops, survey.size("b")),))
    lines = lines_axis(side.data)
    return survey, read(Place(tops, batch, 0, AXES[lines], ((lines, tops.padded("col")),)))


def survey_read_by(maker: Job, surveys: Iterable[Job]) -> Job | None:
    read_from = {place.memory for place in maker.places}
    return next((survey for survey in surveys if survey.writes[0].place.memory in read_from), None)


def keeps_lines_together(maker: Job) -> bool:
    """Whether a tile of few, whole lines reads the operand in long runs."""
    data = next(x for x in reads_of(maker.writes[0].value) if x.dtype is FP4)
    return (
        data.place.given({"b": 0, "m": 0, "n": 4 * BLOCK}).address
        == data.place.given(dict.fromkeys("bmn", 0)).address + 4 * BLOCK
    )


def with_own_survey(maker: Job, survey: Job, line: int) -> Job:
    """A job that folds an operand and surveys it too, which it can if a tile `line` long holds whole lines."""
    by_type = {x.dtype: x for x in reads_of(maker.writes[0].value)}
    code = Term(by_type[E8M0]).bits()
    top, counts = _top(code, "n", line), code.differs(0) | Term(Reduce(BOOL, "any", by_type[FP4], "n", BLOCK))
    maker = maker.rewritten(lambda value: _stored_top(top) if value == by_type[UINT8] else value)
    tops, flag, _ = survey.writes
    writes = (*maker.writes, replace(tops, value=_stored_top(top)), replace(flag, when=_is_too_wide(top, code, counts)))
    return replace(maker, parameters=Parameters(), writes=writes, workspaces=maker.workspaces + survey.workspaces)


def matching_layout(in_registers: Value, instruction: MatrixInstruction) -> tuple[Layout, int]:
    """A layout for the other operand under which each thread folds whole blocks, and the multiple that it pads k to.

    The unit pairs positions, not coordinates, so storing one operand's k in another order reorders both.
    """
    data = in_registers.inputs[0] if in_registers.inputs else None
    if not isinstance(data, Read):
        return Layout(), 1
    by_thread = tuple(digit for digit in instruction.fragments["a"].threads if digit.axis == "k")
    natural = digits("k", BLOCK << len(by_thread))
    address = data.place.given({"b": 0, "m": 0, "n": 0, "k": sum(d.variable * d.weight for d in natural)}).address
    within = iter(order_of(address, digits("k", BLOCK)))
    blocks = iter(without(natural, digits("k", BLOCK)))
    order: Digits = tuple(next(blocks) if digit in by_thread else next(within) for digit in natural)
    axes = [1 + len(natural) - natural.index(digit) for digit in reversed(order)]
    return Layout(cols=(2,) * len(natural), order=(0, 1, *axes)), BLOCK << len(by_thread)
