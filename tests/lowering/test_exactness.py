"""Elements and scales reach the matrix unit as they are, whichever unit it is."""

import ml_dtypes
import numpy as np
import pytest

import roller
from roller.ops.types import E8M0, FP4, data_type
from roller.testing import check
from tests.graph import graphs
from tests.lowering.gemms import as_prepared, check_every_way, gemm

pytestmark = pytest.mark.targets("gfx950", "sm_90a")
LINES, BLOCKS = 80, 8
FOLDS = {"rewrite_operands": True}  # on Hopper, from 65 lines on, however small the product


def typed(values, dtype):
    dtype = data_type(dtype)
    return dtype.encode(values).view(dtype.numpy)


def scales(codes):
    return np.asarray(codes, np.uint8).view(E8M0.numpy)


def spell_out(target, values, codes, side, kind="mxfp4", prepared=False):
    """Multiplies by the identity, so that the result is each scaled element by itself."""
    k, dtype = values.shape[1], kind.removeprefix("mx")
    probed = (typed(values, dtype), scales(codes))
    identity = (typed(np.eye(k), dtype), scales(np.full((k, k // 32), 127)))
    (a, scale_a), (b, scale_b) = (probed, identity) if side == "A" else (identity, probed)
    cmd = gemm(kind, of_b=as_prepared(target, kind) if prepared else None)
    layouts = {name: cmd.layout(name) for name in ("B", "scaleB")}
    stored = {name: roller.preSwizzle(x.T, layouts[name]) for name, x in (("B", b), ("scaleB", scale_b))}
    d = roller.compile(cmd, target, **FOLDS)(A=a, scaleA=scale_a, **stored)
    return d if side == "A" else d.T


def every_fp4_value(seed=0):
    return FP4.decode(np.random.default_rng(seed).integers(16, size=(LINES, BLOCKS * 32)))


@pytest.mark.parametrize(("side", "prepared"), [("A", False), ("B", False), ("B", True)])
def test_scales_that_spread_over_many_orders(target, side, prepared):
    values = every_fp4_value()
    for spread in (0, 3, 4, 14, 15, 26, 27, 28, 29, 100):
        codes = np.full((LINES, BLOCKS), 140)
        codes[-1] -= np.linspace(0, spread, BLOCKS).round().astype(int)
        expected = values * np.exp2(codes - 127.0).repeat(32, 1)
        np.testing.assert_array_equal(spell_out(target, values, codes, side, prepared=prepared), expected, f"{spread=}")


@pytest.mark.parametrize(("side", "prepared"), [("A", False), ("B", True)])
def test_extreme_codes_and_blocks_of_zeros(target, side, prepared):
    values = every_fp4_value()
    values[:, 32:64], values[3] = -0.0, 0
    for code in (2, 60, 127, 200, 252):
        codes = np.full((LINES, BLOCKS), code)
        codes[:, 1] = codes[3] = 0
        expected = values * np.exp2(codes - 127.0).repeat(32, 1)
        np.testing.assert_array_equal(spell_out(target, values, codes, side, prepared=prepared), expected, f"{code=}")


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp6", "mxbf6", "mxfp8"])
def test_few_rows_meet_weights_whose_scales_lie_on_both_sides_of_two(target, kind):
    values, codes = every_fp4_value(), np.full((LINES, BLOCKS), 127)
    codes[np.arange(0, LINES, 9), np.arange(9) % BLOCKS] = [128, 129, 142, 143, 200, 128, 250, 130, 128]
    b, scale_b = roller.prepare(typed(values, kind.removeprefix("mx")).T, scales(codes).T, target)
    for first in range(0, BLOCKS * 32, 64):
        d = roller.matmul(typed(np.eye(BLOCKS * 32)[first : first + 64], "bf16"), b, None, scale_b, target=target)
        np.testing.assert_array_equal(d.T, (values * np.exp2(codes - 127.0).repeat(32, 1))[:, first : first + 64])


def test_both_operands_converted_beforehand(target):
    check_every_way(gemm("mxfp4"), target, (70, LINES, BLOCKS * 32), rewrite_operands="all")


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("k", [16384, 232992, 233024])
def test_sums_of_integers_are_exact_and_never_overflow(target, k):
    a, b = np.full((LINES, k), 6.0), np.full((k, LINES), -6.0)
    a[:, 0], b[0] = 0.5, 0.5
    codes = np.full((LINES, k // 32), 127)
    codes[:, 0] -= 3
    d = roller.matmul(typed(a, "fp4"), typed(b, "fp4"), scales(codes), scales(codes).T, target=target, **FOLDS)
    exact = (0.25 - 31 * 36) / 64 - 36 * (k - 32)
    np.testing.assert_allclose(d, np.float32(exact), rtol=0 if k < 233017 else 2**-16)


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("lines", [1, LINES])
def test_a_tiny_block_meets_a_huge_one(target, kind, lines):
    ones = typed(np.ones((lines, 64)), kind.removeprefix("mx"))
    for tiny, huge in ((0, 254), (254, 0), (115, 139)):
        scale_a, scale_b = (scales(np.tile([code, 127], (lines, 1))) for code in (tiny, huge))
        d = roller.matmul(ones, ones.T, scale_a, scale_b.T, target=target, **FOLDS)
        np.testing.assert_array_equal(d, np.full((lines, lines), 64))


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8"])
def test_code_255_is_nan_for_its_own_line_only(target, kind):
    ones, codes = typed(np.ones((LINES, 64)), kind.removeprefix("mx")), np.full((LINES, 2), 127)
    codes[5, 1] = 255
    expected = np.full((LINES, LINES), 64.0)
    expected[5] = expected[:, 5] = np.nan
    d = roller.matmul(ones, ones.T, scales(codes), scales(codes).T, target=target, **FOLDS)
    np.testing.assert_array_equal(d, expected)


@pytest.mark.parametrize("kind", ["mxfp8", "mxbf8", "mxfp6", "mxbf6"])
def test_every_finite_code_of_the_wider_types(target, kind):
    dtype = data_type(kind.removeprefix("mx"))
    values = np.nan_to_num(dtype.decode(np.arange(256) % 2**dtype.bits), nan=0, posinf=0, neginf=0).reshape(4, 64)
    codes = np.arange(8).reshape(4, 2) * 20 + 60
    for side in "AB":
        np.testing.assert_array_equal(
            spell_out(target, values, codes, side, kind), values * np.exp2(codes - 127.0).repeat(32, 1)
        )


def test_a_nan_element_stays_nan(target):
    b = np.ones((32, 3))
    b[7, 1] = np.nan
    d = roller.matmul(np.ones((2, 32), ml_dtypes.bfloat16), typed(b, "fp8"), None, scales([[127] * 3]), target=target)
    np.testing.assert_array_equal(d, [[32, np.nan, 32]] * 2)


def test_fp8_sums_move_to_fp32(target):
    a = np.ones((1, 4096))
    a[0, 0] = 256
    a = typed(a, "fp8")
    assert roller.matmul(a, a.T, target=target, accumulate="fp32").item() == 69631
    assert 69504 <= roller.matmul(a, a.T, target=target).item() <= 69631


def test_c_is_not_read_when_beta_is_zero(target):
    ones, c = np.ones((17, 32), np.float16), np.full((17, 17), np.nan, np.float32)
    np.testing.assert_array_equal(roller.matmul(ones, ones.T, c=c, beta=0, target=target), np.full((17, 17), 32))
    check(graphs.gemm(), target, sizes=(17, 17, 32), inputs={"beta": 0.0, "C": c})
