"""The parameters of a job with products: those of the candidates that can work and that the model rates fastest."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import inf, prod

from roller.lowering.defaults.lockstep import lockstep_candidates
from roller.lowering.defaults.model import Candidate, Problem, factor_changes_by_column
from roller.lowering.defaults.roles import role_candidates
from roller.lowering.defaults.rules import objection
from roller.lowering.job import Job
from roller.lowering.matching import as_used_by, shape_in, sums_held, takes_all
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.widen import allowed
from roller.lowering.symbols import UNITS, Symbols
from roller.lowering.target import MatrixInstruction, Target
from roller.ops.errors import RollerError

_FACTORED_SUMS = 64
_ANY_ROWS = (128, 4096)  # by which a kernel that serves every batch is rated


def product_parameters(job: Job, target: Target, symbols: Symbols) -> Parameters:
    return _fastest(Problem.of(job, target, symbols.value, symbols.value(UNITS)))[1]


def product_clocks(job: Job, target: Target, symbols: Symbols) -> float:
    """That the model expects with those parameters."""
    return _fastest(Problem.of(job, target, symbols.value, symbols.value(UNITS)))[0]


@lru_cache(4096)
def _fastest(problem: Problem) -> tuple[float, Parameters]:
    problems = [replace(problem, m=rows) for rows in _ANY_ROWS] if problem.job.parameters.batch_invariant else [problem]
    rated = candidates(problem.job, problem.target)
    bounds = [prod(map(each.least_clocks, problems)) for each in rated]
    found = inf, 0
    for index in sorted(range(len(rated)), key=bounds.__getitem__):
        if bounds[index] > found[0]:
            break
        found = min(found, (prod(map(rated[index].clocks, problems)), index))
    best = rated[found[1]]
    return best.clocks(problem), best.parameters


@lru_cache(1024)
def candidates(job: Job, target: Target) -> list[Candidate]:
    found: dict[Parameters, MatrixInstruction] = {}
    objections = []
    for instruction, given in _instructions(job, target):
        propose = role_candidates if instruction.reads_shared else lockstep_candidates
        for parameters in propose(job, target, instruction, given):
            if why := objection(job, target, instruction, parameters):
                objections.append(why)
            else:
                found.setdefault(parameters, instruction)
    if not found:
        why = max(objections, key=objections.count, default="no matrix instruction and tile fit them")
        raise RollerError(f"{job.parameters} cannot work on {target.name}: {why}")
    roomy = {tile: instruction for tile, instruction in found.items() if _has_room_for_factor(job, instruction, tile)}
    return [Candidate(job, target, instruction, tile) for tile, instruction in (roomy or found).items()]


def _has_room_for_factor(job: Job, instruction: MatrixInstruction, tile: Parameters) -> bool:
    """Beside more sums it spills, or each step moves them out of their accumulation registers and back."""
    most = _FACTORED_SUMS // (2 if factor_changes_by_column(job, instruction, tile) else 1)
    return not job.products[0].factor or sums_held(job, tile) <= most


def _instructions(job: Job, target: Target) -> Iterator[tuple[MatrixInstruction, Parameters]]:
    """Each instruction that takes the job's operands, either way round, with the parameters that name it."""
    asked = job.parameters
    for swapped in (False, True) if asked.swap_operands is None else (asked.swap_operands,):
        given = replace(asked, swap_operands=swapped)
        for instruction in target.matrix:
            if takes_all(instruction, job, swapped) and allowed(instruction, given):
                m, n, k = shape_in(instruction, swapped)
                yield as_used_by(job.products[0], instruction), given.completed(wave_m=m, wave_n=n, wave_k=k)
