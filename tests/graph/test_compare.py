import numpy as np
import pytest

from roller.ops import BlockQuantize, Command, T_Execute, T_Mul, T_Store_Tiled, Tensor, gelu, relu, sigmoid, silu, tanh
from roller.ops.reference import Reference
from roller.ops.types import FP32
from roller.testing import assert_close, assert_product_close, make_inputs, random_command
from roller.testing.bounds import Bounds
from roller.testing.compare import mismatches, outside
from tests.graph.graphs import gemm, mlp, mx_gemm

SIZES = {"M": 33, "N": 38, "K": 96}


class SinglePrecision(Reference):
    """What a right kernel might do."""

    def product(self, op, a, b):
        return super().product(op, a.astype(np.float32), b.astype(np.float32)).astype(np.float64)

    def _value(self, tag, op):
        value = super()._value(tag, op)
        return FP32.round(value) if isinstance(op, T_Execute | T_Mul) and self.cmd.dtype(tag) is FP32 else value


def stored(cmd, inputs):
    reference = SinglePrecision(cmd, inputs)
    return {name: cmd.dtype(name).round(reference.output(name)) for name in cmd.outputs}


def test_bounds_hold_fp32_results_of_random_graphs_and_little_else():
    for seed in range(150):
        cmd = random_command(seed)
        inputs = make_inputs(cmd, SIZES, seed)
        results = stored(cmd, inputs)
        assert_close(results, cmd, inputs)
        bounds = Bounds(Reference(cmd, inputs))
        for name, result in results.items():
            large = np.abs(result) > 0.01
            assert outside(bounds, name, 0 * result)[large].sum() >= 0.9 * large.sum(), seed


@pytest.mark.parametrize("out", ["fp32", "fp16", "bf16", "fp8"])
@pytest.mark.parametrize("unit", ["fp32", "hopper_fp8", "flushing"])
def test_zeros_and_one_wrong_element_fail(out, unit):
    cmd = gemm(out=out)
    inputs = make_inputs(cmd, SIZES | {"K": 2048})
    d = stored(cmd, inputs)["D"]
    assert_close(d, cmd, inputs, unit=unit)
    with pytest.raises(AssertionError, match="of them are zero"):
        assert_close(0 * d, cmd, inputs, unit=unit)
    d[7, 9] = cmd.dtype("D").round(d[7, 9] + 0.5)
    with pytest.raises(AssertionError, match=r"1 of 1254 elements are wrong\n  worst: D\[7, 9\](.*\n)+.*columns: 9"):
        assert_close(d, cmd, inputs, unit=unit)


def test_the_allowance_for_truncation_is_only_for_products_of_one_sign():
    a, b = np.random.default_rng(0).standard_normal((2, 16, 4096), np.float32).astype(float)
    loss = 2**-8.9 * (abs(a) @ abs(b.T))  # as measured on an H100 with positive fp8 operands
    assert_product_close(abs(a) @ abs(b.T) - loss, abs(a), abs(b.T), unit="hopper_fp8")
    with pytest.raises(AssertionError, match="256 of 256"):
        assert_product_close(a @ b.T - loss, a, b.T, unit="hopper_fp8")


def test_one_wrong_element_fails_after_a_quantised_intermediate():
    inputs = make_inputs(mlp(), SIZES)
    y = stored(mlp(), inputs)["Y"]
    y[3, 4] *= 1.02
    with pytest.raises(AssertionError, match="1 of"):
        assert_close(y, mlp(), inputs)


def test_a_block_whose_scale_may_be_zero_may_take_any_small_one():
    cmd = Command()
    y = cmd.add(T_Mul(cmd.add(Tensor("A")), cmd.add(Tensor("B")), acc="bf16"))
    cmd.add(T_Store_Tiled(cmd.add(BlockQuantize(y, "fp8", (1, 16), "e4m3")), cmd.add(Tensor("Q", "fp8"))))
    inputs = {"A": np.ones((1, 3), np.float32), "B": np.zeros((3, 16), np.float32)}
    inputs["B"][:, :2] = [[1024, 64], [-1024, -64], [0, -0.5]]
    bounds = Bounds(Reference(cmd, inputs))
    assert not mismatches(bounds, {"Q": cmd.evaluate(**inputs)})


def test_nan_must_be_where_the_reference_has_it():
    a, b = np.array([[1.0], [np.nan], [np.inf]]), np.ones((1, 1))
    assert_product_close(a, a, b)
    for wrong in ([[1], [0], [np.inf]], [[np.nan], [np.nan], [np.inf]], [[1], [np.nan], [5]], [[1, 1]]):
        with pytest.raises(AssertionError):
            assert_product_close(np.array(wrong), a, b)


@pytest.mark.parametrize(("name", "line"), [("scaleA", "row"), ("scaleB", "column")])
def test_a_wrong_scale_is_traced_to_its_block(name, line):
    inputs = make_inputs(mx_gemm(), SIZES)
    scales = inputs[name].astype(np.float64)
    scales[(5, 2) if name == "scaleA" else (2, 5)] *= 4
    with pytest.raises(AssertionError, match=f"wrong scales in Tensor '{name}': in {line} 5, block 2 counts 4 times"):
        assert_close(mx_gemm().evaluate(**inputs | {name: scales}), mx_gemm(), inputs)


def test_noise_is_not_blamed_on_scales():
    inputs = make_inputs(mx_gemm(), SIZES)
    with pytest.raises(AssertionError, match="rows: 0-32") as failure:
        assert_close(np.random.default_rng(0).normal(size=(33, 38)), mx_gemm(), inputs)
    assert "scales" not in str(failure.value)


def test_inputs_repeat_and_scales_vary():
    first, again, other = (make_inputs(mx_gemm(), SIZES, seed) for seed in (1, 1, 2))
    assert all(first[name].tobytes() == again[name].tobytes() != other[name].tobytes() for name in first)
    assert len(np.unique(first["scaleA"].view(np.uint8))) >= 4
    assert 0.3 < mx_gemm().evaluate(**first).std() < 3


@pytest.mark.parametrize("function", [gelu, silu, sigmoid, tanh, relu], ids=lambda function: function.__name__)
def test_activations_have_tight_bounds_wherever_exp_overflows(function):
    cmd, x = Command(), np.float32([*np.arange(-30, 30, 0.01), *np.arange(-800, 800, 0.5)])
    cmd.add(T_Store_Tiled(function(cmd.add(Tensor("x"))), cmd.add(Tensor("y"))))
    low, high = Bounds(Reference(cmd, {"x": x})).output("y")
    assert (high - low <= 1e-4 * np.maximum(np.abs(x), 1)).all()


def test_a_comparison_that_zeros_would_pass_warns():
    a, b = np.tile([2.0**30, 1, -(2.0**30)], (4, 1)), np.ones((3, 4))
    with pytest.warns(UserWarning, match="zeros would pass"):
        assert_product_close(np.zeros((4, 4)), a, b)
