"""From a Command's jobs to launches: the rewrites that suit a product to a target, and each job's parameters."""

from collections.abc import Iterable
from dataclasses import replace

from roller.lowering.defaults import with_defaults
from roller.lowering.defaults.products import product_clocks
from roller.lowering.job import Job
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.fold import (
    can_fold,
    fold,
    keeps_lines_together,
    survey_read_by,
    when_too_wide,
    with_own_survey,
)
from roller.lowering.rewrites.interleave import interleave
from roller.lowering.rewrites.relayout import converted_first, relayout
from roller.lowering.rewrites.widen import widen
from roller.lowering.symbols import Symbols
from roller.lowering.target import Target

Choice = tuple[Job, ...]  # jobs whose guards let at most one of them run
Stage = tuple[Choice, ...]  # independent work that shares a launch


_OF_ONE_UNIT = ("wave_m", "wave_n", "wave_k", "mac_k", "stages", "accumulate", "rewrite_operands")
_LONGEST_LINE = 32768  # that one workgroup can hold in registers
_FOLDS_ONCE_FROM = 3072  # rows from which folding the weights once costs less than doing it for each tile
_THIN_TILE = 2048
_SURVEY_CLOCKS = 6000  # by which the kernels before a folded product outlast one that widens its rows
_ALWAYS_FOLDS = 2**36  # multiply-adds, from which those kernels are never the greater cost
_FOLDS_FROM = 64  # with no more rows or columns than this, reading the weights is all the work


def plan(jobs: list[Job], target: Target, symbols: Symbols) -> tuple[Stage, ...]:
    planner = _Planner(target, symbols)
    has_products = any(job.products for job in jobs)
    stages: list[Stage] = []
    for job in jobs:
        if not job.products:  # where there are products, the parameters are theirs
            job = replace(job, parameters=Parameters()) if has_products else job
            stages.append(planner.side_by_side([interleave(job)]))
        elif can_fold(job, target) and planner.is_worth_folding(job):
            stages += planner.folded(job)
        else:
            earlier, job = planner.product(job)
            stages += [planner.side_by_side(earlier), ((job,),)]
    return tuple(stage for stage in stages if stage)


class _Planner:
    def __init__(self, target: Target, symbols: Symbols) -> None:
        self.target, self.symbols = target, symbols

    def side_by_side(self, jobs: Iterable[Job]) -> Stage:
        return tuple((with_defaults(job, self.target, self.symbols),) for job in jobs)

    def product(self, job: Job) -> tuple[tuple[Job, ...], Job]:
        """The jobs that rewrite a product's operands, and the product's own."""
        converters, job = converted_first(widen(job, self.target), self.target)
        makers, job = relayout(with_defaults(job, self.target, self.symbols), self.target)
        makers += converters
        if job.parameters.number("mac_m") <= _FOLDS_FROM:  # few rows: thin tiles end sooner
            thin = Parameters(mac_m=1, mac_n=_THIN_TILE)
            makers = tuple(replace(x, parameters=thin) if x.size("m") == job.size("m") else x for x in makers)
        return makers, job

    def _rows_per_matrix(self, job: Job) -> float:
        return self.symbols.value(job.size("m")) / max(self.symbols.value(job.groups[1]) if job.groups else 1, 1)

    def is_worth_folding(self, job: Job) -> bool:
        batch, cols, depth = (self.symbols.value(job.size(axis)) for axis in "bnk")
        rows = self._rows_per_matrix(job)
        if min(rows, cols) <= _FOLDS_FROM or depth * batch == 0:
            return False
        # The model is fitted to such kernels on Hopper only. Parameters may suit just one of the two ways.
        if not self.target.producer_waves or job.parameters.given or rows * cols * depth > _ALWAYS_FOLDS:
            return True
        folded, widened = (
            product_clocks(widen(x, self.target), self.target, self.symbols) for x in (fold(job, self.target).fast, job)
        )
        return folded + _SURVEY_CLOCKS < widened

    def folded(self, job: Job) -> list[Stage]:
        parts = fold(job, self.target)
        rewrites = "all" if self._rows_per_matrix(job) >= _FOLDS_ONCE_FROM else None
        fast_makers, fast = self.product(
            replace(parts.fast, parameters=job.parameters.completed(rewrite_operands=rewrites))
        )
        # The two share a launch, so the fallback takes the fast job's workgroup, and the tile that goes with it.
        whole = fast.parameters.completed(workgroup_size_z=1, workgroup_cluster_size_x=1, workgroup_cluster_size_y=1)
        inherited = {name: value for name, value in whole.given.items() if name not in _OF_ONE_UNIT}
        exact_makers, exact = self.product(replace(parts.exact, parameters=Parameters(**inherited, accumulate="fp32")))
        first: list[Job] = list(parts.surveys)
        second: list[Job] = []
        for maker in fast_makers:
            survey = survey_read_by(maker, parts.surveys)
            line = 1 << (self.symbols.value(maker.size("n")) - 1).bit_length()
            if survey and line <= _LONGEST_LINE and keeps_lines_together(maker):
                first[first.index(survey)] = with_own_survey(maker, survey, line)
            else:
                (second if survey else first).append(maker)
        # These seldom run, and few workgroups find that out sooner than many.
        seldom = Parameters(persistent=True, workgroups_per_cu=4)
        second += [when_too_wide(replace(maker, parameters=seldom), parts) for maker in exact_makers]
        return [self.side_by_side(first), self.side_by_side([*second, parts.relay]), ((fast, exact),)]
