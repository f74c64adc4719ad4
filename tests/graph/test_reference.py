import math

import numpy as np
import pytest

from roller import RollerError, ops
from roller.ops import Command, Scalar, T_Store_Tiled, Tensor
from roller.ops.types import FP8
from roller.testing import make_inputs
from tests.graph.graphs import experts, gemm, mx_gemm


def apply(function, x, dtype="fp32", **scalars):
    cmd = Command()
    y = function(cmd.add(Tensor("x", dtype)), *(cmd.add(Scalar(name, "uint32")) for name in scalars))
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("y", y.dtype))))
    return cmd.evaluate(x=np.asarray(x), **scalars)


def wide(inputs):
    return {name: np.asarray(value).astype(np.float64) for name, value in inputs.items()}


def test_scaled_product_with_a_short_last_block():
    inputs = make_inputs(mx_gemm(), {"M": 3, "N": 4, "K": 70})
    x = wide(inputs)
    a, b = x["A"] * x["scaleA"].repeat(32, 1)[:, :70], x["B"] * x["scaleB"].repeat(32, 0)[:70]
    np.testing.assert_array_equal(mx_gemm().evaluate(**inputs), a @ b)


def test_uint8_is_raw_bits_packed_along_the_fast_axis():
    a, b = np.full((1, 16), 0x21, np.uint8), np.full((16, 1), 0x42, np.uint8)  # (0.5, 1) and (1, 2)
    scales = {"scaleA": np.zeros((1, 1), np.uint8), "scaleB": np.full((1, 1), 254, np.uint8)}
    assert mx_gemm().evaluate(A=a, B=b, **scales) == 16 * 2.5


def test_c_is_not_read_when_beta_is_zero():
    inputs = {"A": np.ones((2, 32)), "B": np.ones((32, 3)), "alpha": 1, "beta": 0}
    assert (gemm().evaluate(**inputs, C=np.full((2, 3), np.nan)) == 32).all()
    assert (gemm().evaluate(**inputs) == 32).all()


def test_experts():
    inputs = make_inputs(experts(), {"M": 9, "M2": 4, "N": 5, "K": 32})
    x, expected = wide(inputs), np.zeros((9, 5))
    for row, (token, slot) in enumerate(zip(inputs["tokens"], inputs["slots"], strict=True)):
        group = np.searchsorted(inputs["offsets"], row, "right") - 1
        expected[slot] = x["X"][token] @ (x["W"] * x["scaleW"])[group] + x["bias"][group, 0]
    np.testing.assert_allclose(experts().evaluate(**inputs), expected, rtol=1e-12)
    for name, value, message in [("offsets", 3, "must rise"), ("tokens", 4, "index 4"), ("slots", 0, "than once")]:
        with pytest.raises(RollerError, match=message):
            experts().evaluate(**inputs | {name: np.full_like(inputs[name], value)})


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (ops.relu, lambda x: max(x, 0)),
        (ops.silu, lambda x: x / (1 + math.exp(-x))),
        (ops.gelu, lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        (lambda x: ops.where((x > 0) & ~(x >= 2), x**2, 1 - x), lambda x: x * x if 0 < x < 2 else 1 - x),
        (lambda x: ops.clamp(abs(x), 1, 2) / -x, lambda x: min(max(abs(x), 1), 2) / -x),
        (lambda x: x.ne(0.5) * ops.tanh(x), lambda x: (x != 0.5) * math.tanh(x)),
    ],
)
def test_functions(function, expected):
    x = [-3, -0.25, 0.5, 1.5, 2, 7]
    np.testing.assert_allclose(apply(function, x), list(map(expected, x)), rtol=1e-6)


def test_integers_wrap():
    assert list(apply(lambda x: x * 0xFFFFFFFF + 1, [2, 0xFFFFFFFF], "uint32")) == [0xFFFFFFFF, 2]
    assert list(apply(lambda x: x.command.add(ops.E_Cvt(~x, "uint32")), [0, -2], "int32")) == [0xFFFFFFFF, 1]


def test_conversions_round_and_stores_do_not():
    assert list(apply(lambda x: x.command.add(ops.E_Cvt(x, "fp8")), [17, 19, 1e4])) == [16, 20, 448]
    assert gemm(out="fp8").evaluate(A=[[17.0]], B=[[1.0]], alpha=1, beta=0) == 17


def test_block_quantize():
    x = np.zeros((1, 34))
    x[0, :2], x[0, 32:] = (7, 1), (0.25, 0.75)
    for mode, first in [("floor", [6, 1]), ("rceil", [8, 1])]:

        def round_trip(x, mode=mode):
            q = x.command.add(ops.BlockQuantize(x, "fp4", mode=mode))
            return x.command.add(ops.BlockScale(q, q.scales, (1, 32)))

        assert list(apply(round_trip, x)[0, [0, 1, 32, 33]]) == [*first, 0.25, 0.75]


def stochastic(x, seed):
    return x.command.add(ops.E_StochasticRoundingCvt(x, seed, "fp8"))


def drawn(seed, mode="per_element", draws=1):
    generator = seed.command.add(ops.RandomNumberGenerator(seed, mode))
    return [seed.command.add(ops.E_RandomNumber(generator)) for _ in range(draws)][-1]


def test_a_scalar_seed_is_added_to_the_mantissa():
    x = np.random.default_rng(0).uniform(-400, 400, 500).astype(np.float32)
    for seed in (56789, 2**31, 2**32 - 1):
        expected = ((x.view(np.uint32) + (seed >> 12)) & 0xFFF00000).view(np.float32)
        np.testing.assert_array_equal(apply(stochastic, x, seed=seed), expected)


@pytest.mark.parametrize("value", [1.03, -200.0, 0.003])
def test_stochastic_rounding_is_unbiased_in_rows_and_columns(value):
    y = apply(lambda x, seed: stochastic(x, drawn(seed)), np.full((256, 256), value), seed=0)
    low, high = np.unique(y)
    assert low < value < high and FP8.round(value) in (low, high)
    assert abs(y.mean() - value) < 4 * y.std() / 256
    assert all(0.8 < y.mean(axis).std() / (y.std() / 16) < 1.2 for axis in (0, 1))


def test_random_numbers_depend_on_position_seed_and_draw_alone():
    def numbers(shape, seed=1, **options):
        return apply(lambda x, seed: x | drawn(seed, **options), np.zeros(shape), "uint32", seed=seed)

    np.testing.assert_array_equal(numbers((9, 9))[:3, :5], numbers((3, 5)))
    assert len(np.unique([numbers((9, 9)), numbers((9, 9), seed=2), numbers((9, 9), draws=2)])) == 3 * 81
    assert (numbers((2, 2), seed=0x80000001, mode="Default", draws=2) == (2 ^ 0xC5) << 1).all()


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", np.uint16([0x3F80])), ("fp32", np.uint32([0x3F800000]))])
def test_unsigned_integers_are_raw_bits_as_at_a_launch(dtype, bits):
    cmd = Command()
    cmd.add(T_Store_Tiled(cmd.add(Tensor("x", dtype)) * cmd.add(Scalar("s", dtype)), cmd.add(Tensor("y"))))
    assert cmd.evaluate(x=bits, s=bits.dtype.type(3)).tolist() == [3]
