"""The verifier finds faults planted in Hopper's pipeline, with no GPU."""

import functools
from dataclasses import replace

import pytest

import roller
from roller.lowering import compiler
from roller.lowering.control import Acquire, Await, Commit, Compute, Copy, Register, Release, Settle, View, rewrite
from roller.lowering.passes import PASSES
from roller.lowering.verify import VerificationError, verify, verify_independent
from roller.ops.transforms import Join
from tests.lowering.gemms import gemm


@functools.cache
def steps(b):
    program = roller.compile(gemm("bf16", b), "sm_90a")
    job = program.specialise(program.described_call).stages[-1][0][0]
    return dict(compiler.run_passes(job, program.target))


@pytest.fixture(params=["bf16", "mxfp4"])
def kernel(request):
    """With both operands in shared memory, or one widened in registers. Its multiplies run in the background."""
    return steps(request.param)["order"]


def planted(kernel, kind, change):
    body = rewrite(kernel.body, lambda node: change(node) if isinstance(node, kind) else None)
    assert body != kernel.body
    return kernel.edited(body=body)


def removed(node):
    return []


def shifted(by):
    return lambda token: [replace(token, step=token.step + by)]


def test_the_kernel_as_compiled_passes(kernel):
    assert kernel.producer_waves and kernel.parameters.stages > 1
    verify(kernel)


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        pytest.param(Release, removed, "deadlocks at Await.* and Acquire", id="no release"),
        pytest.param(Commit, removed, "deadlocks at Await of step 0", id="no commit"),
        pytest.param(Await, shifted(1), "deadlocks|read outside", id="waits for the wrong step"),
        pytest.param(Release, shifted(1), "released while a multiply still reads it|read outside", id="early release"),
        pytest.param(Settle, lambda s: [replace(s, pending=s.pending + 1)], "released while", id="too short a wait"),
        pytest.param(Acquire, removed, "written outside its Acquire and Commit", id="reuse with no wait"),
        pytest.param(Acquire, shifted(-1), "written outside", id="reuse a step early"),
        pytest.param(Await, removed, "read outside its Await and Release", id="read with no wait"),
    ],
)
def test_a_fault_in_the_pipeline(kernel, kind, change, complaint):
    with pytest.raises(VerificationError, match=complaint):
        verify(planted(kernel, kind, change))


def test_sums_that_were_never_zeroed(kernel):
    with pytest.raises(VerificationError, match=r"reads sum.* before it is written"):
        verify(planted(kernel, Compute, lambda node: [] if node.op == "zero" else None))


def test_one_load_of_a_register_is_missing():
    dropped = []

    def drop_the_first(copy):
        if not dropped and isinstance(copy.destination, Register) and copy.frame in "ab":
            dropped.append(copy)
            return []

    with pytest.raises(VerificationError, match="before it is written"):
        verify(planted(steps("mxfp4")["vectorise"], Copy, drop_the_first))


def test_faults_in_the_coordinate_graph(kernel):
    with pytest.raises(VerificationError, match="lacks the dimension 'nowhere'"):
        verify(
            planted(kernel, Copy, lambda c: [c.with_operands(lambda view: replace(view, dimension="nowhere"), View)])
        )
    cyclic = kernel.edited()
    cyclic.coordinates.connect(Join((1,)), ["m"], ["m.tile"])
    with pytest.raises(VerificationError, match="cycle"):
        verify(cyclic)


def test_it_runs_after_every_pass(monkeypatch):
    monkeypatch.setenv("ROLLER_VERIFY", "1")
    start, position = steps("bf16")["translate"], list(steps("bf16")).index("pipeline")

    def forget_to_release(kernel):
        return planted(kernel, Release, removed)

    with pytest.raises(VerificationError, match="deadlocks"):
        compiler.run_passes(start.job, start.target, (*PASSES[:position], forget_to_release))


def test_jobs_that_depend_on_each_other_cannot_share_a_launch():
    program = roller.compile(gemm("mxfp4"), "sm_90a")
    *_, before, last = program.specialise(program.described_call).stages
    with pytest.raises(VerificationError, match="is written in the same launch"):
        verify_independent([job for choice in before + last for job in choice])
