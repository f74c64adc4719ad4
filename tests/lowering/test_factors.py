"""Float scales on long blocks are applied to each block's sums, so that the elements keep their own fast unit."""

import ml_dtypes
import numpy as np
import pytest

import roller
from roller.ops import BlockScale, Command, SubTileTranspose, T_Store_Tiled, Tensor, silu
from roller.prepare import layouts_for
from roller.testing import assert_no_spills, check
from tests.ptx.launch import interpreted

ROWS, SQUARES = (1, 128), (128, 128)
pytestmark = pytest.mark.targets("gfx950", "gfx1201", "sm_90a")


def scaled(cmd, name, dtype, block, scale_type="fp32", stored=None):
    order = "N" if name != "A" or stored == "by columns" else "T"
    data = cmd.add(Tensor(name, dtype, order))
    data = cmd.add(SubTileTranspose(data, layouts_for("sm_90a", data.dtype)[0])) if stored == "prepared" else data
    if not block:
        return data
    scales = cmd.add(Tensor(f"scale{name}", scale_type, order))
    return cmd.add(BlockScale(data, scales, block if name == "A" else block[::-1]))


def command(a=("fp8", ROWS), b=("fp8", SQUARES), gated=False):
    cmd = Command()
    rows = scaled(cmd, "A", *a)
    result = rows @ scaled(cmd, "B", *b)
    result = silu(result) * (rows @ scaled(cmd, "B2", *b)) if gated else result
    cmd.add(T_Store_Tiled(result, cmd.add(Tensor("D"))))
    return cmd


CASES = [
    ({}, (130, 270, 400), {}),
    ({}, (5, 270, 1040), {"split_k": 3}),
    ({}, (130, 140, 400), {"mac_m": 128, "mac_n": 128, "stream_k": "two_tile", "num_wgs": 3}),
    ({"gated": True}, (70, 140, 272), {}),
    ({"b": ("fp8", ROWS)}, (70, 140, 272), {"accumulate": "fp32"}),
    ({"a": ("bf16", None), "b": ("fp4", ROWS, "bf16")}, (9, 140, 1056), {}),
    ({"a": ("fp4", (1, 32), "e8m0")}, (70, 140, 288), {}),
    # Elements that go to the unit through registers, just as they were loaded.
    ({"b": ("fp8", SQUARES, "fp32", "prepared")}, (16, 256, 512), {"swap_operands": True}),
    ({"a": ("fp8", None), "b": ("fp8", SQUARES, "fp32", "prepared")}, (130, 256, 384), {}),
    ({"a": ("fp8", ROWS, "fp32", "by columns")}, (256, 256, 384), {}),
]


def assert_factored(program):
    products = program.variants[0].main.graph.job.products
    assert all(product.factor and product.a.dtype.bits <= 16 for product in products)


@pytest.mark.parametrize(("graph", "sizes", "parameters"), CASES, ids=str)
def test_results(target, graph, sizes, parameters):
    assert_factored(check(command(**graph), target, sizes=sizes, **parameters).program)


@pytest.mark.parametrize(("graph", "sizes", "parameters"), CASES, ids=str)
def test_results_of_interpreted_ptx(graph, sizes, parameters):
    assert_factored(check(interpreted(command(**graph), **parameters), sizes=sizes).program)


def test_each_block_gets_its_own_scales_and_a_tiny_one_meets_a_huge_one(target):
    ones = np.ones((130, 256), ml_dtypes.float8_e4m3fn)
    scale_a = np.float32(np.arange(1, 131)[:, None] * [2.0**-120, 2.0**110])
    scale_b = np.float32([[2.0**120, 3 * 2.0**120], [2.0**-102, np.nan]])
    d = roller.matmul(ones, ones.T, scale_a, scale_b, target=target)
    np.testing.assert_array_equal(d, 128 * (np.float64(scale_a) @ scale_b).repeat(128, 1)[:, :130])


def test_a_huge_scale_of_rows_meets_a_tiny_one_of_columns(target):
    a = np.full((2, 1024), 256, ml_dtypes.float8_e4m3fn)
    scales = np.full((2, 1), 2.0**103, np.float32), np.full((1, 2), 2.0**-103, np.float32)
    for of_rows in (scales[0], 2.0**103, np.uint8(127 + 103)):
        assert (roller.matmul(a, a.T, of_rows, scales[1], target=target) == 2**26).all()


def test_parameters_that_suit_only_scaled_elements_get_those():
    program = check(command(), "gfx950", sizes=(40, 140, 300), emulate=True, mac_k=256).program
    assert program.variants[0].main.instruction == "mfma.f32.16x16x4f32"


@pytest.mark.parametrize("name", ["gfx950", "sm_90a"])
@pytest.mark.parametrize("rows", [16, 4096])
def test_a_large_layer_takes_the_fp8_unit_and_spills_nothing(name, rows):
    program = roller.compile(command(), name, sizes=(rows, 7168, 7168))
    assert program.variant.main.graph.job.products[0].a.dtype.bits == 8
    assert_no_spills(program)
