"""Finds the top scale of each line of a block-scaled operand, and raises flags where scales lie far apart."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from roller.lowering.job import (
    AXES,
    Apply,
    B,
    Constant,
    Job,
    M,
    Memory,
    Place,
    Read,
    Reduce,
    Workspace,
    Write,
    read,
    reads_of,
)
from roller.lowering.matching import Side
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.operands import lines_axis, over_lines
from roller.lowering.terms import Term
from roller.ops.layout import Layout
from roller.ops.types import BOOL, E8M0, FP32, INT32, UINT8, UINT32

BLOCK = 32
_USUAL_TOPS = (E8M0.bias - 45, E8M0.bias + 45)  # within these, no product of a sum and two tops leaves fp32
_LINES_TOGETHER = 4  # the fewest in a survey's tile
_TOPS_LAYOUT = Layout(cols=(8, 4, 2), order=(0, 1, 3, 2, 4))  # a thread's results lie in pairs, 8 apart

Flags = Mapping[int, Place]  # by the binary orders over which a line's scales may spread while the flag stays down


def _extremes(code: Term, data: Read, axis: str, line: int | None) -> tuple[Term, Term]:
    """Each line's top scale, and its least that counts, or 0 if none does."""
    # Quantisers give a block of zeros code 0. It has no part in the spread, but only its data can tell.
    counted = code.at_least(Term(Reduce(BOOL, "any", data, axis, BLOCK)).to(INT32))
    top = Term(Reduce(INT32, "max", code.value, axis, line)).at_least(_USUAL_TOPS[0])
    return top, 0 - Term(Reduce(UINT32, "max", (0 - counted).bits(UINT32).value, axis, line)).bits()


def _raising(flags: Flags, top: Term, least: Term, lines: int = 1) -> Iterable[Write]:
    """Stores to one address queue up, so several `lines` may share one."""
    for spread, flag in flags.items():
        is_too_wide = ((least.differs(0) & (top > least + spread)) | (top > _USUAL_TOPS[1])).value
        yield Write(
            flag, Constant(INT32, 1), Reduce(BOOL, "any", is_too_wide, "m", lines) if lines > 1 else is_too_wide
        )


def surveying(job: Job, side: Side, name: str, flags: Flags) -> tuple[Job, Read]:
    """The job that finds each line's top scale and raises the flags, and a Read of the tops."""
    assert side.scale
    survey, both = over_lines(job, Apply(FP32, "mul", (side.data, side.scale)), name, "k")
    data, scale = both.inputs
    assert isinstance(data, Read)
    code = Term(scale).bits()
    top, least = _extremes(code, replace(data, when=(code < 1).value), "k", None)
    tops = Memory.temporary(name, UINT8, _TOPS_LAYOUT, 1, survey.size("m"))
    batch = B if "b" in dict(survey.sizes) else 0
    writes = (Write(Place(tops, batch, 0, M), top.bits(UINT8).value), *_raising(flags, top, least, _LINES_TOGETHER))
    survey = replace(survey, writes=writes, workspaces=(Workspace(tops, survey.size("b")),))
    lines = lines_axis(side.data)
    return survey, read(Place(tops, batch, 0, AXES[lines], ((lines, tops.padded("col")),)))


def survey_read_by(maker: Job, surveys: Iterable[Job]) -> Job | None:
    read_from = {place.memory for place in maker.places}
    return next((survey for survey in surveys if survey.writes[0].place.memory in read_from), None)


def _data_of(maker: Job) -> Read:
    return reads_of(maker.writes[0].value)[0]


def keeps_lines_together(maker: Job) -> bool:
    """Whether a tile of few, whole lines reads the operand in long runs."""
    data = _data_of(maker)
    start, later = (data.place.given({"b": 0, "m": 0, "n": n}).address for n in (0, 4 * BLOCK))
    return later == start + 4 * BLOCK


def with_own_survey(maker: Job, survey: Job, flags: Flags, line: int) -> Job:
    """A job that folds an operand and surveys it too, which it can if a tile `line` long holds whole lines."""
    by_type = {x.dtype: x for x in reads_of(maker.writes[0].value)}
    top, least = _extremes(Term(by_type[E8M0]).bits(), _data_of(maker), "n", line)
    stored = top.bits(UINT8).value
    maker = maker.rewritten(lambda value: stored if value == by_type[UINT8] else value)
    writes = (*maker.writes, replace(survey.writes[0], value=stored), *_raising(flags, top, least))
    return replace(maker, parameters=Parameters(), writes=writes, workspaces=maker.workspaces + survey.workspaces)
