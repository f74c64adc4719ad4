"""fp16 beside a block-scaled operand runs on the fp16 unit, exactly, unless the scales lie too far apart."""

import random

import numpy as np
import pytest

import roller
from roller.lowering.parameters import Parameters
from roller.ops import Command, T_Mul, T_Store_Tiled, Tensor
from roller.ops.types import E8M0, data_type
from roller.testing import check
from tests.lowering.gemms import as_prepared, gemm, operand
from tests.ptx.launch import interpreted

LINES, BLOCKS = 72, 3
FOLDS = {"rewrite_operands": True}
SPREADS = {"mxfp4": 14, "mxfp6": 12, "mxbf6": 13, "mxfp8": 12}  # the widest that fold
on_each_kind_of_unit = pytest.mark.targets("gfx950", "gfx90a", "gfx1201", "sm_90a")


def assert_spelt_out(program, kind, spread):
    """Multiplies every code by the identity, under scales `spread` orders apart."""
    dtype = data_type(kind.removeprefix("mx"))
    codes = np.resize(np.arange(2**dtype.bits), (LINES, BLOCKS * 32)).T
    values = np.nan_to_num(dtype.decode(codes), nan=0)
    scales = np.exp2(np.arange(LINES) - 40.0 - np.array([[0], [spread], [1]]))
    inputs = {"A": np.eye(BLOCKS * 32), "B": values, "scaleB": scales}
    np.testing.assert_array_equal(check(program, inputs=inputs).outputs["D"], values * scales.repeat(32, 0))


@on_each_kind_of_unit
@pytest.mark.parametrize(("kind", "widest"), SPREADS.items())
def test_every_code_on_both_sides_of_the_widest_spread(target, kind, widest):
    program = roller.compile(gemm("fp16", kind), target, **FOLDS)
    for spread in (widest, widest + 1, 0):
        assert_spelt_out(program, kind, spread)
        if program.last_run:
            opcodes = program.last_run[-1][1].opcodes
            assert any("ma_f32_16x16x" in x and x.endswith("f16") for x in opcodes) == (spread <= widest)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize(("kind", "widest"), SPREADS.items())
def test_the_same_on_interpreted_ptx(kind, widest, is_prepared):
    program = interpreted(gemm("fp16", kind, of_b=as_prepared("sm_90a", kind) if is_prepared else None), **FOLDS)
    for spread in (widest, widest + 1):
        assert_spelt_out(program, kind, spread)
    assert program.variants[0].main.instruction.endswith("f16.f16")


@on_each_kind_of_unit
def test_nan_reaches_only_its_own_column(target):
    b, codes = np.ones((64, LINES)), np.full((2, LINES), 127)
    program = roller.compile(gemm("fp16", "mxfp8"), target, **FOLDS)
    b[3, 5] = np.nan
    for nan_scale, columns in ((127, [5]), (255, [5, 9])):
        codes[1, 9] = nan_scale
        d = check(program, inputs={"A": np.ones((LINES, 64)), "B": b, "scaleB": E8M0.decode(codes)}).outputs["D"]
        np.testing.assert_array_equal(d, np.tile(np.where(np.isin(np.arange(LINES), columns), np.nan, 64), (LINES, 1)))


@pytest.mark.targets("gfx950", "sm_90a")
@pytest.mark.parametrize("rewrites", [True, "all"])
@pytest.mark.parametrize(("kinds", "orders"), [(("fp16", "mxfp4"), "NT"), (("mxfp8", "fp16"), "TN")], ids=str)
def test_either_side_in_any_order(target, kinds, orders, rewrites):
    program = check(gemm(*kinds, orders=orders), target, sizes=(70, 90, 160), rewrite_operands=rewrites).program
    assert len(program.variants[0].main.graphs) == 2


def test_folded_sums_stay_fp32_even_where_fp16_ones_are_allowed():
    cmd = Command()
    product = cmd.add(T_Mul(operand(cmd, "A", "fp16", "T"), operand(cmd, "B", "mxfp8", "N"), acc="fp16"))
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D", "fp16"))))
    inputs = {"A": np.ones((LINES, 64)), "B": np.full((64, LINES), 448.0), "scaleB": np.full((2, LINES), 2.0**-6)}
    np.testing.assert_array_equal(check(cmd, "gfx1201", inputs=inputs, emulate=True, **FOLDS).outputs["D"], 448)


@pytest.mark.parametrize("name", ["gfx950", "gfx942", "gfx90a", "gfx1201", "gfx1250", "sm_90a"])
def test_large_products_take_the_fp16_unit_by_default(name):
    program = roller.Program(gemm("fp16", "mxfp4"), name, Parameters(), (2048, 4096, 4096))
    (ways,) = program.specialise(program.described_call).stages[-1]
    assert ways[0].products[0].b.dtype is data_type("fp16")


def test_parameters_that_suit_only_the_wider_unit_get_it():
    program = check(gemm("fp16", "mxfp4"), "gfx1201", sizes=(70, 90, 64), emulate=True, mac_k=8).program
    assert program.variants[0].main.instruction == "fma"


@pytest.mark.parametrize("seed", range(4))
def test_both_ways_of_a_hopper_launch_have_producer_waves(seed):
    rng = random.Random(seed)
    sizes = (72, 72, 64) if seed == 0 else tuple(8 * rng.randint(9, 40) for _ in "mnk")
    program = roller.compile(gemm("fp16", "mxfp8"), "sm_90a", sizes=sizes, **FOLDS)
    assert [graph.producer_waves for graph in program.variant.main.graphs] == [4, 4]
