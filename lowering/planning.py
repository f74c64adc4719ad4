"""From a Command's jobs to launches: the rewrites that suit a product to a target, and each job's parameters."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from math import inf

from roller.lowering.defaults import with_defaults
from roller.lowering.defaults.elementwise import refuse_idle
from roller.lowering.defaults.model import FEW_ROWS, ROW_STEP, Problem
from roller.lowering.defaults.products import product_clocks
from roller.lowering.job import Job, reads_of
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.factor import with_factors
from roller.lowering.rewrites.fold import INTEGERS, Folded, Window, can_fold_to_integers, float_window, fold
from roller.lowering.rewrites.interleave import interleave
from roller.lowering.rewrites.relayout import converted_first, relayout
from roller.lowering.rewrites.survey import keeps_lines_together, survey_read_by, with_own_survey
from roller.lowering.rewrites.thirds import BYTES_TO_CUT, in_thirds
from roller.lowering.rewrites.widen import widen
from roller.lowering.symbols import Symbols
from roller.lowering.target import Target
from roller.lowering.verify import verify_independent
from roller.ops.errors import RollerError
from roller.ops.expr import round_up

Choice = tuple[Job, ...]  # jobs whose guards let at most one of them run
Stage = tuple[Choice, ...]  # independent work that shares a launch


_OF_ONE_UNIT = ("wave_m", "wave_n", "wave_k", "mac_k", "stages", "accumulate", "rewrite_operands")
_OF_THE_LAUNCH = (*(f"workgroup_size_{x}" for x in "xyz"), "workgroup_cluster_size_x", "workgroup_cluster_size_y")
_FOLDS_ONCE_FROM = 3072  # rows from which folding the weights once costs less than doing it for each tile
_WIDENS_ONCE_FROM = 320  # the same for widening values that straddle bytes
_THIN_TILE = 2048  # values of one row; with few rows, such tiles end sooner
_MOST_THIN_ROWS = 2048
_LONGEST_LINE = 32768  # that one workgroup can hold in registers
_FOLDED_EVERY_WAY = 2**22  # values of an operand, up to which that is quicker than waiting for the flags
_LAUNCH_CLOCKS = 3500  # that a small kernel before a product adds
_SURVEY_CLOCKS = 6000  # by which the kernels before a folded product outlast one that widens its rows
_ALWAYS_FOLDS = 2**36  # multiply-adds, from which those kernels are never the greater cost


def plan(jobs: list[Job], target: Target, symbols: Symbols) -> tuple[Stage, ...]:
    planner = _Planner(target, symbols)
    has_products = any(job.products for job in jobs)
    stages: list[Stage] = []
    for job in jobs:
        if not job.products:
            job = replace(job, parameters=Parameters()) if has_products else job  # the parameters are theirs
            refuse_idle(job.parameters)
            stages.append(planner.side_by_side([interleave(job)]))
        else:
            stages += planner.with_products(job)
    for stage in stages:
        verify_independent([job for choice in stage for job in choice])
    return tuple(stage for stage in stages if stage)


class _Planner:
    def __init__(self, target: Target, symbols: Symbols) -> None:
        self.target, self.symbols = target, symbols

    def side_by_side(self, jobs: Iterable[Job]) -> Stage:
        return tuple((with_defaults(job, self.target, self.symbols),) for job in jobs)

    def with_products(self, job: Job) -> list[Stage]:
        if (thirds := in_thirds(job, self.target)) and self.is_quicker_by_thirds(job, thirds[1]):
            makers, job = thirds
            return [self.side_by_side(makers), *self.with_products(job)]
        try:
            if factored := with_factors(job):
                return self.plainly(factored)
            if (window := float_window(job, self.target)) and self.is_worth_folding(job, window):
                return self.folded(job, window)
        except RollerError:  # what was asked may suit only the wider unit
            if not job.parameters.given:
                raise
        return self.plainly(job)

    def plainly(self, job: Job) -> list[Stage]:
        earlier, job = self.product(self.with_slow_widening_first(job))
        return [self.side_by_side(earlier), ((job,),)]

    def product(self, job: Job) -> tuple[tuple[Job, ...], Job]:
        """The jobs that rewrite a product's operands, and the product's own."""
        converters, job = converted_first(widen(job, self.target), self.target)
        makers, job = relayout(with_defaults(job, self.target, self.symbols), self.target)
        makers += converters
        if job.parameters.number("mac_m") <= FEW_ROWS and self._rows(job) <= _MOST_THIN_ROWS:
            thin = Parameters(mac_m=1, mac_n=_THIN_TILE)
            makers = tuple(replace(x, parameters=thin) if x.size("m") == job.size("m") else x for x in makers)
        return makers, job

    def _rows(self, job: Job) -> int:
        """Rounded as the model does, so that calls with whole steps of rows meet every variant."""
        return int(round_up(self.symbols.value(job.size("m")), ROW_STEP))

    def _rows_per_matrix(self, job: Job) -> float:
        return self._rows(job) / max(self.symbols.value(job.groups[1]) if job.groups else 1, 1)

    def with_slow_widening_first(self, job: Job) -> Job:
        straddles = any(x.dtype.bits == 6 for product in job.products for x in reads_of(product.b))
        is_free = self.target.producer_waves and not job.parameters.given
        if straddles and is_free and self._rows_per_matrix(job) >= _WIDENS_ONCE_FROM:
            return replace(job, parameters=Parameters(rewrite_operands="all"))
        return job

    def _clocks(self, job: Job) -> float:
        return product_clocks(widen(job, self.target), self.target, self.symbols)

    def is_quicker_by_thirds(self, job: Job, by_thirds: Job) -> bool:
        whole = cut = inf  # for a way that does not suit what was asked
        with suppress(RollerError):
            whole = self._clocks(job)
        with suppress(RollerError):
            cut = self._clocks(with_factors(by_thirds) or by_thirds)
        sizes = Problem.of(job, self.target, self.symbols.value, units=1)  # which are the same for invariant batches
        cutting = _LAUNCH_CLOCKS + BYTES_TO_CUT * sizes.batch * sizes.m * sizes.k / self.target.bytes_per_clock
        return cutting + cut < whole

    def is_worth_folding(self, job: Job, window: Window) -> bool:
        batch, cols, depth = (self.symbols.value(job.size(axis)) for axis in "bnk")
        rows = self._rows_per_matrix(job)
        is_thin = min(rows, cols) <= FEW_ROWS
        # Unfolded, fp16 takes an fp32 unit, which even few rows keep busy.
        if (is_thin and window.dtype.bits == 8) or rows * cols * depth * batch == 0:
            return False
        # Parameters may suit just one of the two ways. For 8-bit ones, the model is fitted on Hopper only.
        is_rated = not job.parameters.given and (self.target.producer_waves or window.dtype.bits > 8)
        if not is_rated or rows * cols * depth > _ALWAYS_FOLDS:
            return not is_thin
        return self._clocks(fold(job, (window,)).ways[0]) + _SURVEY_CLOCKS < self._clocks(job)

    def folded(self, job: Job, floats: Window) -> list[Stage]:
        if can_fold_to_integers(job, self.target, self.symbols.value(job.size("k"))):
            with suppress(RollerError):  # the integer unit has fewer shapes than can be asked for
                return self._ways(job, (INTEGERS, floats))
        return self._ways(job, (floats,))

    def _ways(self, job: Job, windows: tuple[Window, ...]) -> list[Stage]:
        """All ways share a launch. The one in folded floats comes first, and chooses the workgroup and the cluster."""
        parts = fold(job, windows)
        first: dict[Job, list[Job]] = {survey: [] for survey in parts.surveys}  # makers that stand in for each
        guarded: dict[Job, list[Job]] = {}

        def planned(way: int, parameters: Parameters) -> Job:
            makers, own = self.product(replace(parts.ways[way], parameters=parameters))
            guarded[own] = []
            for maker in makers:
                if (survey := survey_read_by(maker, parts.surveys)) and (line := self._whole_line(maker, parts)):
                    first[survey].append(with_own_survey(maker, survey, parts.flags, line))
                else:
                    guarded[own].append(parts.making_for(way, maker))
            return own

        rewrites = "all" if windows[-1].dtype.bits == 8 and self._rows_per_matrix(job) >= _FOLDS_ONCE_FROM else None
        ways = [planned(-2, job.parameters.completed(rewrite_operands=rewrites))]
        chosen = ways[0].parameters.completed(**dict.fromkeys(_OF_THE_LAUNCH, 1)).given
        tile = {name: value for name, value in chosen.items() if name not in _OF_ONE_UNIT}
        if INTEGERS in windows:
            is_pinned = replace(job.parameters, rewrite_operands=None).given  # what was asked may fit no other tile
            same = tile | {"mac_k": chosen["mac_k"]} if is_pinned else {name: tile[name] for name in _OF_THE_LAUNCH}
            ways.append(planned(0, job.parameters.completed(**same)))
        exact = planned(-1, Parameters(**tile, accumulate="fp32"))
        # The last way's makers seldom run, and few workgroups find that out sooner than many.
        seldom = [replace(x, parameters=Parameters(persistent=True, workgroups_per_cu=4)) for x in guarded[exact]]
        choices = [*zip_longest(*(guarded[way] for way in ways), seldom), (parts.relay,)]
        second = tuple(tuple(with_defaults(x, self.target, self.symbols) for x in jobs if x) for jobs in choices)
        surveying = self.side_by_side(job for survey, makers in first.items() for job in makers or [survey])
        return [surveying, second, ((*ways, exact),)]

    def _whole_line(self, maker: Job, parts: Folded) -> int:
        """The tile along k with which a job that folds an operand should survey it too; or 0."""
        lines, depth = self._rows(maker), self.symbols.value(maker.size("n"))
        is_sure_or_cheap = len(parts.flags) == 1 or lines * depth <= _FOLDED_EVERY_WAY
        line = 1 << (depth - 1).bit_length()
        return line if is_sure_or_cheap and line <= _LONGEST_LINE and keeps_lines_together(maker) else 0
