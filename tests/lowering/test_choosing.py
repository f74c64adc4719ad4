"""How a call's sizes choose its variant."""

import random

import pytest

import roller
from roller.lowering.cut import cut
from roller.lowering.defaults.model import ROW_STEP, Problem
from roller.lowering.defaults.products import candidates
from roller.lowering.parameters import Parameters
from roller.lowering.rewrites.widen import widen
from roller.lowering.symbols import Symbols
from tests.lowering.gemms import gemm

JOBS = [("bf16", "bf16"), ("bf16", "mxfp4"), ("mxfp4", "mxfp4"), ("bf16", "mxfp6")]
TARGETS = ["sm_90a", "gfx942"]


def _call(program, m, n, k):
    return program.interface.dense_call(program.command.example_shapes({"M": m, "N": n, "K": k}), 0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kinds", JOBS, ids=str)
def test_rows_up_to_a_whole_step_share_its_variant(kinds, target):
    program = roller.Program(gemm(*kinds), target, Parameters())
    for rows in (8, 64, 72, 320, 1024, 1464, 3072, 3800):  # each rule that asks for the rows changes at one of these
        within = range(max(rows - ROW_STEP + 1, 2), rows + 1)
        assert len({program.specialise(_call(program, m, 6300, 2880)) for m in within}) == 1, rows


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kinds", JOBS[:2], ids=str)
def test_no_candidate_is_faster_than_the_bound_that_rules_it_out(kinds, target):
    rng, program = random.Random(0), roller.Program(gemm(*kinds), target, Parameters())
    table, cmd = program.target, program.command
    call = _call(program, 512, 512, 512)
    (job,) = cut(cmd, call, Symbols(cmd, call, table.units), Parameters())
    job = widen(job, table)
    for _ in range(60):
        m, n, k = (int(2 ** rng.uniform(3, 14)) for _ in range(3))
        problem = Problem(job, table, table.units, rng.choice([1, 7]), rng.choice([1, 2, 32]), m, n, k)
        assert all(each.least_clocks(problem) <= each.clocks(problem) for each in candidates(job, table))


@pytest.mark.parametrize("name", [*TARGETS, "gfx950", "gfx1201"])
def test_a_batch_invariant_product_is_one_job_for_any_rows_and_types(name):
    rng = random.Random(name)
    kinds = ["fp16", "bf16", "fp8", "bf8_fnuz", "mxfp4", "mxfp6", "mxfp8"]
    for pair in [("mxfp4", "mxfp4"), ("fp16", "mxfp4"), *(rng.choices(kinds, k=2) for _ in range(4))]:
        chosen = set()
        for rows in (8, 72, 400, 4096):
            program = roller.Program(gemm(*pair), name, Parameters(batch_invariant=True), (rows, 4096, 4096))
            ((job,),) = program.specialise(program.described_call).stages[-1]
            chosen.add((job.parameters, job.products[0].a.dtype, job.products[0].b.dtype))
        assert len(chosen) == 1, pair
