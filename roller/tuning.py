"""Searches the kernel parameters for one Command and one set of sizes."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress

from roller import tuned, variant_cache
from roller.lowering import compiler, targets
from roller.lowering.parameters import Parameters
from roller.lowering.variant import Binary, Call, Launch, Temporary
from roller.ops import Command
from roller.ops.dimensions import Sizes
from roller.ops.errors import RollerError
from roller.program import Program, compile
from roller.runtime import DeviceError, Gpu
from roller.runtime.plan import Plans
from roller.trial import Trial

MOST_CANDIDATES = 10_000
Measure = Callable[[Program, Mapping[str, Any]], float]
Settings = dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    parameters: Settings
    cost: float | None = None  # None if it was not measured
    problem: str = ""  # why not: refused by the compiler, or wrong


@dataclass(frozen=True)
class Tuning:
    program: Program  # with the winner's parameters
    candidates: list[Candidate]  # the cheapest first
    default: Candidate
    unit: str  # of the costs
    remembered: bool

    @property
    def parameters(self) -> Settings:
        return self.candidates[0].parameters


class _Compiled(NamedTuple):
    """What comes back from the executor. Kernel graphs stay there: they are large, and launching needs none."""

    launches: list[tuple[Binary, Launch]]
    temporaries: tuple[Temporary, ...]
    chosen: Settings  # the main kernel's parameters
    unit: str


def _lower(cmd: Command, target: str, parameters: Parameters, call: Call) -> _Compiled | str:
    """Runs on the executor, which may be on another machine."""
    try:
        variant = compiler.lower(cmd, compiler.specialise(cmd, targets.target(target), parameters, call))
    except RollerError as error:
        return str(error)
    launches = [(kernel.binary, kernel.launch) for kernel in variant.kernels]
    return _Compiled(launches, variant.temporaries, variant.main.parameters, variant.unit)


def _seconds(program: Program, arguments: Mapping[str, Any]) -> float:
    return program.time(**arguments)


def _instructions(program: Program, arguments: Mapping[str, Any]) -> float:
    return sum(run.opcodes.total() + run.bank_conflicts for _, run in program.last_run)


def _around(value: int) -> list[int]:
    return [value // 2, value, value * 2] if value > 1 else [1, 2]


def _tiles(chosen: Settings) -> Iterable[Settings]:
    if "mac_m" in chosen and "mac_n" in chosen:
        for m, n in itertools.product(_around(chosen["mac_m"]), _around(chosen["mac_n"])):
            yield {"mac_m": m, "mac_n": n}


def _one_change(chosen: Settings) -> Iterable[Settings]:
    stages = chosen.get("stages", 2)
    choices: dict[str, Iterable[Any]] = {
        "mac_k": _around(chosen["mac_k"]) if "mac_k" in chosen else (),
        "stages": (max(stages - 1, 1), stages + 1),
        "split_k": sorted({1, *_around(chosen.get("split_k", 2))}),
        "stream_k": ("none", "two_tile"),
        "swap_operands": (False, True),
        "workgroup_mapping_value": (4, 8, 16),
        "workgroup_cluster_size_x": (1, 2),
        "workgroup_cluster_size_y": (1, 2),
    }
    chosen = {"split_k": 1, "stream_k": "none", "workgroup_cluster_size_x": 1, "workgroup_cluster_size_y": 1} | chosen
    return ({name: value} for name, values in choices.items() for value in values if value != chosen.get(name))


def _grid(space: Mapping[str, Sequence[Any]]) -> list[Settings]:
    for name, values in space.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise RollerError(f"space[{name!r}] must list the values to try, such as [64, 128], not {values!r:.100}")
    if (count := math.prod(map(len, space.values()))) > MOST_CANDIDATES:
        raise RollerError(f"the space has {count} candidates, and the limit is {MOST_CANDIDATES}: tune it in parts")
    for name, values in space.items():
        for value in values:
            Parameters.of(**{name: value})
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


class _Search:
    def __init__(self, base: Program, trial: Trial, measure: Measure, executor: Executor, bar: Progress) -> None:
        self.base, self.trial, self.measure, self.executor, self.bar = base, trial, measure, executor, bar
        self.task = bar.add_task("tuning", total=0)
        self.tried: dict[Parameters, Candidate] = {}
        self.best: tuple[float, Program, Settings] | None = None

    def run(self, changes: Iterable[Settings]) -> None:
        """Tries each change to the best parameters so far. Those that the user fixed stay."""
        base, call = self.base, self.base.described_call
        start = (self.best[1] if self.best else base).given_parameters.given
        fresh = {Parameters.of(**start | change | base.given_parameters.given) for change in changes} - set(self.tried)
        self.bar.update(self.task, total=len(self.tried) + len(fresh))
        futures = {self.executor.submit(_lower, base.command, base.target.name, each, call): each for each in fresh}
        try:
            for future in as_completed(futures):
                self.tried[futures[future]] = self._try(futures[future], future.result())
                self.bar.advance(self.task)
        finally:
            for future in futures:
                future.cancel()

    def _try(self, parameters: Parameters, compiled: _Compiled | str) -> Candidate:
        if isinstance(compiled, str):
            return Candidate(parameters.given, problem=compiled)
        program = Program(self.base.command, self.base.target.name, parameters, self.base.sizes)
        program.uses_tuning, program.guard_bytes = False, 256  # the guard also poisons the outputs
        variant = variant_cache.without_graphs(program.command, program.target.name, *compiled[:2])
        program.adopt(self.base.described_call, variant)
        try:
            if complaints := self.trial.judge(program(**self.trial.arguments), compiled.unit).complaints:
                return Candidate(parameters.given, problem=f"wrong result: {complaints[0]}")
        except DeviceError:
            raise  # the GPU may be unusable now
        except RollerError as error:
            return Candidate(parameters.given, problem=str(error))
        cost, program.guard_bytes = self.measure(program, self.trial.arguments), 0
        if self.best is None or cost < self.best[0]:
            self.best = cost, program, compiled.chosen
        return Candidate(parameters.given, cost)


def tune(
    cmd: Command | Program,
    target: str | None = None,
    *,
    sizes: Sizes,
    space: Mapping[str, Sequence[Any]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    measure: Measure | None = None,
    progress: bool = True,
    **fixed: Any,
) -> Tuning:
    """Finds the fastest parameters whose result is right. Later programs for these sizes use them by themselves.

    `space` lists values by parameter, and every combination is tried; without it, the search climbs from the
    compiler's choice. Candidates compile on `executor`, and run here on seeded inputs, or on those in `inputs`.
    `measure(program, arguments)` replaces the GPU's time as the cost. With neither, the cost is the emulator's
    count of instructions, which is no speed and is not remembered.
    """
    if isinstance(cmd, Program):
        target, fixed = target or cmd.target.name, cmd.given_parameters.given | fixed
        cmd = cmd.command
    grid = None if space is None else _grid(space)
    if both := sorted(fixed.keys() & (space or {})):
        raise RollerError(f"{both[0]} is both fixed and in the space: keep one")
    base = compile(cmd, target, sizes=sizes, **fixed)
    on_gpu = isinstance(base.home, Gpu)
    trial, console = Trial(base, given=inputs), Console(stderr=True)
    with contextlib.ExitStack() as stack:
        pool = executor or stack.enter_context(ThreadPoolExecutor(os.cpu_count()))
        bar = stack.enter_context(Progress(console=console, disable=not progress, redirect_stdout=False))
        search = _Search(base, trial, measure or (_seconds if on_gpu else _instructions), pool, bar)
        search.run([{}, *(grid or ())])
        for step in (_tiles, _one_change, _one_change) if grid is None and search.best else ():
            assert search.best
            search.run(step(search.best[2]))
    default = search.tried[base.given_parameters]
    if search.best is None:
        raise RollerError(f"no candidate gave a right result; with the default parameters: {default.problem}")
    winner = search.best[1]
    remembered = (on_gpu or measure is not None) and tuned.applies(base.command, base.given_parameters)
    if remembered:
        entry = base.command, base.target.name, base.given_parameters, base.described_call
        remembered = tuned.remember(*entry, winner.given_parameters.given)
        Plans.forget_all()  # they would go on launching the earlier kernels
    ranked = sorted(search.tried.values(), key=lambda each: math.inf if each.cost is None else each.cost)
    unit = "cost" if measure else "seconds" if on_gpu else "emulated instructions"
    return Tuning(winner, ranked, default, unit, remembered)
