import json
from pathlib import Path

import pytest

from roller import GEMMProblem, RollerError, layouts

ROCROLLER = json.loads((Path(__file__).parents[1] / "data" / "rocroller_cases.json").read_text())
MX = {"typeA": "FP4", "typeB": "FP4", "transA": "T", "transB": "N", "scaleAMode": "Separate", "scaleBMode": "Separate"}


def test_every_case_of_rocrollers_gives_a_command_and_parameters():
    for case in ROCROLLER["cases"]:
        problem = GEMMProblem(**ROCROLLER["defaults"] | case)
        assert list(problem.command().outputs) == ["D"]
        assert problem.parameters()["mac_m"] == (ROCROLLER["defaults"] | case)["macM"]


def test_both_spellings_mean_the_same():
    theirs = GEMMProblem(typeA="Half", macM=64, numWGs=3, streamK="TwoTile", workgroupMappingDim=-1, fuseLoops=False)
    ours = GEMMProblem(type_a="fp16", mac_m="64", num_wgs=3.0, stream_k="two_tile")
    assert theirs.command().fingerprint() == ours.command().fingerprint()
    assert theirs.parameters() == ours.parameters() == {"mac_m": 64, "num_wgs": 3, "stream_k": "two_tile"}


def test_fp8_is_fnuz_on_gfx942():
    assert [GEMMProblem(typeA="FP8", arch=arch).command().dtype("A").name for arch in ("gfx942", "gfx950")] == [
        "fp8_fnuz",
        "fp8",
    ]


@pytest.mark.parametrize(
    ("fields", "layout"),
    [
        ({"scaleSkipPermlane": "PreSwizzleScaleGFX950", "scalePretileA": [32, 8]}, layouts.gfx950_scales()),
        ({"scaleShuffleTileA": [32, 8, 4], "scalePretileA": [32, 8]}, layouts.preswizzle((32, 8, 4), (8, 32))),
        ({"scaleSkipPermlane": "PreSwizzleScale", "swizzleScale": True, "waveK": 64}, layouts.preswizzle((64, 4, 2))),
    ],
)
def test_scale_options_are_layouts(fields, layout):
    assert GEMMProblem(**MX, **fields).command().layout("scaleA").matches(layout, (128, 16), "e8m0")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"tpyeA": "FP4"}, "did you mean 'type_a'"),
        ({"macM": 64, "mac_m": 32}, "twice"),
        ({"m": 1.5}, "m: must be a whole number"),
        ({"m": "1,024"}, "m: must be a whole number"),
        ({"alpha": "0,5"}, "alpha: must be a number"),
        ({"transA": "C"}, "trans_a: unknown"),
        ({"notSetC": True}, "beta must be 0"),
        ({"arch": "gfx1201", "wavefrontSize": 64}, "waves of 32"),
        ({"scalePretileA": [32, 8]}, "not Separate"),
        ({"waveB": 2}, "wave_b"),
    ],
)
def test_refusals(fields, complaint):
    with pytest.raises(RollerError, match=complaint):
        (problem := GEMMProblem(**fields)).command(), problem.parameters()
