"""Composable Kernel's MX configurations, with the data as CK stores it."""

import pytest

import roller
from roller.lowering.presets import PRESETS
from roller.ops import layouts
from roller.testing import check
from tests.lowering.gemms import gemm

CONFIGURATIONS = [
    ("ck_async_128x128x512", "fp4", 4),
    ("ck_async_64x128x256", "fp8", 4),
    ("ck_ping_pong_128x256x128", "fp8", 8),
    ("ck_preshuffle_128x512x256", "fp4", 4),
    ("ck_preshuffle_128x256x256", "fp8", 4),
]


def test_all_are_tested():
    assert [name for name, *_ in CONFIGURATIONS] == list(PRESETS)


@pytest.mark.parametrize(("name", "dtype", "waves"), CONFIGURATIONS)
def test_preset(name, dtype, waves):
    tile = [int(size) for size in name.rpartition("_")[2].split("x")]
    of_a = of_b = {"scale_layout": layouts.ck_gfx950_scales()}
    if preshuffled := "preshuffle" in name:
        of_b = {
            "layout": layouts.ck_weight_permute_n(dtype, tile[1]),
            "scale_layout": layouts.ck_scales_permute_n(tile[1]),
        }
    sizes = {"M": 160, "N": 512, "K": 1536}
    program = roller.compile(gemm(f"mx{dtype}", of_a=of_a, of_b=of_b), "gfx950", sizes=sizes, emulate=True, preset=name)
    check(program, sizes=sizes)
    kernel, stats = program.variant.main, program.stats
    assert [program.parameters[f"mac_{axis}"] for axis in "mnk"] == tile and kernel.launch.threads == 64 * waves
    assert kernel.instruction == "mfma.scale.f32.16x16x128.f8f6f4"
    assert kernel.paths["A"].startswith("BufferToLDS ") and ("LDS" in kernel.paths["B"]) != preshuffled
    assert stats["spills"] == stats["loop_accumulator_copies"] == stats["bank_conflicts"] == 0
    if preshuffled:  # with its N permutation, each wave's load of B is one run of memory
        rows = [digit.weight for digit in kernel.graph.fragments["b"].threads[:4]]
        assert rows == [tile[1] // 64 << i for i in range(4)] and stats["loop_loads"] == 16


def test_given_parameters_override_a_preset():
    program = roller.compile(gemm("mxfp4"), "gfx950", preset="ck_async_64x128x256", stages=3)
    assert (program.parameters["stages"], program.parameters["mac_m"]) == (3, 64)
