"""rocRoller's own configurations run as they are written, through the command line."""

import json
import re

import pytest
from typer.testing import CliRunner

import roller
from roller.cli import app
from roller.testing import check
from tests.amd.cases import CASES, shrunk

ACCUMULATORS = {"Float": "f32", "Half": "f16", "BFloat16": "bf16"}
FUSIONS = ["f32_leaky_relu", "f32_no_lds_a", "f32_unroll8_lds_a", "fp8_out_nearest", "fp8_out_stochastic"]


def run(case, folder):
    path = folder / "case.json"
    path.write_text(json.dumps(case))
    result = CliRunner().invoke(app, ["gemm", "--case", str(path), "--json"])
    return result.exit_code, json.loads(result.stdout)


def assert_runs_as_written(case, folder):
    status, report = run(case, folder)
    assert (status, report["message"]) == (0, None)
    assert report["tile"] == [case[f"mac{axis}"] for axis in "MNK"]
    shape = "x".join(str(case[f"wave{axis}"]) for axis in "MNK")
    assert re.search(rf"\.{ACCUMULATORS[case['typeAcc']]}\.{shape}(?!\d)", report["instruction"])
    assert ("scale" in report["instruction"]) == ("Separate" in (case["scaleAMode"], case["scaleBMode"]))
    paths = [report["paths"][name].split()[0] for name in "ABD"]
    assert paths == [case["loadPathA"], case["loadPathB"], case["storePath"]]


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    assert_runs_as_written(shrunk(CASES[name]), tmp_path)


@pytest.mark.parametrize("name", [*(name for name in CASES if name.startswith("sk_")), *FUSIONS])
@pytest.mark.parametrize("order", ["serial", "shuffled"])
def test_stream_k_and_fusion_cases_in_any_order_of_workgroups(name, order):
    """The emulator itself fails a call that does not leave its counters zero."""
    problem = roller.GEMMProblem(**shrunk(CASES[name]))
    program = roller.compile(problem.command(), problem.arch, emulate=order, **problem.parameters())
    check(program, sizes=problem.sizes, inputs=problem.scalars())


def test_fp8_means_the_fnuz_type_on_gfx942():
    for arch, dtype in (("gfx942", "fp8_fnuz"), ("gfx950", "fp8")):
        assert roller.GEMMProblem(**CASES["fp8_nt"] | {"arch": arch}).command().dtype("A") == dtype


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"waveB": 4}, "wave_b must be 1"),
        ({"workgroupClusterSizeZ": 2}, "clusters run along M and N"),
        ({"loadPathA": "TDMToLDS"}, "load_path_a='TDMToLDS' cannot load 'A' on gfx90a"),
        ({"swizzleScale": True}, "swizzle_scale needs scales"),
        ({"loadScalePathA": "BufferToLDS"}, "needs block scales on A"),
        ({"waveK": 3}, "no matrix instruction of shape 32 x 32 x 3"),
    ],
)
def test_a_case_that_cannot_work_is_refused(change, message, tmp_path):
    status, report = run(shrunk(CASES["f32_default"]) | change, tmp_path)
    assert status != 0 and not report["ok"] and message in report["message"]
