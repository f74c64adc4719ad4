"""An fp32 A beside a narrower B runs on the bf16 unit as three matrices, and loses no bit."""

import numpy as np
import pytest

import roller
from roller.lowering.parameters import Parameters
from roller.ops import Command, T_Mul, T_Store_Tiled, Tensor, silu
from roller.testing import assert_no_spills, check
from tests.lowering.gemms import as_prepared, gemm, operand
from tests.lowering.large import planned_for
from tests.ptx.launch import interpreted

ON_BF16_UNIT = {"wave_k": 16}  # products this small would not be worth cutting
pytestmark = pytest.mark.targets("gfx950", "gfx942", "gfx1201", "sm_90a")


def gate():
    cmd = Command()
    x = operand(cmd, "A", "fp32", "T")
    gated = silu(x @ operand(cmd, "B", "mxfp4", "N")) * (x @ operand(cmd, "B2", "mxfp4", "N"))
    cmd.add(T_Store_Tiled(gated, cmd.add(Tensor("D"))))
    return cmd


def grouped():
    cmd = Command()
    a, b = operand(cmd, "A", "fp32", "T"), operand(cmd, "B", "mxfp4", "N", batch=True)
    product = cmd.add(T_Mul(a, b, groups=cmd.add(Tensor("offsets", "int32"))))
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D"))))
    return cmd


CASES = {
    "prepared": (gemm("fp32", "mxfp4", of_b=as_prepared("sm_90a", "mxfp4")), (5, 140, 544), {}),
    "by columns": (gemm("fp32", "bf16", orders="NT"), (70, 72, 77), {}),
    "batched": (gemm("fp32", "mxfp8", batch=True), (9, 70, 96), {}),
    "split": (gemm("fp32", "mxfp6"), (20, 70, 544), {"split_k": 2}),
    "float scales": (gemm("fp32", "mxfp8", block=128, scale_type="fp32"), (20, 70, 272), {}),
    "gate": (gate(), (40, 70, 160), {}),
    "grouped": (grouped(), (40, 70, 160), {}),
}


def is_cut(job):
    return len(job.products) % 3 == 0 and job.products[0].a.dtype.bits == 16


def assert_every_bit_arrives(program):
    x = np.random.default_rng(0).integers(2**32, size=(40, 64), dtype=np.uint32).view(np.float32)
    x[~np.isfinite(x)] = 1
    limits = np.finfo(np.float32)
    x[0, :4] = limits.max, limits.min, np.nextafter(limits.tiny, 1, dtype=np.float32), limits.smallest_subnormal
    np.testing.assert_array_equal(check(program, inputs={"A": x, "B": np.eye(64)}).outputs["D"], x)
    assert is_cut(program.variants[0].main.graph.job)


@pytest.mark.parametrize("case", CASES)
def test_results(target, case):
    cmd, sizes, parameters = CASES[case]
    assert is_cut(check(cmd, target, sizes=sizes, **ON_BF16_UNIT, **parameters).program.variants[0].main.graph.job)


@pytest.mark.parametrize("case", CASES)
def test_results_of_interpreted_ptx(case):
    cmd, sizes, parameters = CASES[case]
    check(interpreted(cmd, **ON_BF16_UNIT, **parameters), sizes=sizes)


def test_thirds_that_are_stored_in_another_order_of_k_are_stored_once_and_fetched_as_boxes():
    program = planned_for(interpreted(gemm("fp32", "mxfp4")), (64, 4096, 4096))
    _, laying_out, product = check(program, sizes=(20, 70, 512)).program.variants[0].kernels
    assert len(laying_out.writes) >= 3
    assert all(product.paths[name.lstrip("\0")].startswith("TDMToLDS") for name in laying_out.writes)


def test_every_bit_arrives(target):
    assert_every_bit_arrives(roller.compile(gemm("fp32", "bf16"), target, **ON_BF16_UNIT))


def test_every_bit_arrives_in_interpreted_ptx():
    assert_every_bit_arrives(interpreted(gemm("fp32", "bf16"), **ON_BF16_UNIT))


def test_infinities_and_nans_are_those_of_fp32(target):
    x, w = np.ones((4, 16), np.float32), np.ones((16, 4), roller.ops.types.BF16.numpy)
    x[0, 0], x[1, 1], w[2, 0], w[0, 1] = np.inf, -np.inf, np.inf, 0
    x.view(np.uint32)[2, 0] = 0x7F800001  # a NaN whose upper half is an infinity
    with np.errstate(invalid="ignore"):
        expected = (np.float64(x)[:, :, None] * np.float64(w)).sum(1)
    np.testing.assert_array_equal(roller.matmul(x, w, target=target, **ON_BF16_UNIT), expected)


def product_job(name, sizes, **parameters):
    program = roller.Program(gemm("fp32", "mxfp4"), name, Parameters(**parameters), sizes)
    return program.specialise(program.described_call).stages[-1][0][0]


@pytest.mark.parametrize("name", ["gfx950", "gfx942", "gfx1201", "gfx1250", "sm_90a"])
def test_only_products_that_gain_are_cut(name):
    assert is_cut(product_job(name, (2048, 4096, 4096)))
    assert not is_cut(product_job(name, (8, 64, 64)))
    assert not is_cut(product_job(name, (2048, 4096, 4096), rewrite_operands=False))


def test_a_unit_that_flushes_is_not_used():
    assert not is_cut(product_job("gfx90a", (2048, 4096, 4096)))


@pytest.mark.parametrize("depth", [64, 256, 4096])
def test_invariant_batches_all_go_one_way(depth):
    jobs = [product_job("sm_90a", (rows, 256, depth), batch_invariant=True) for rows in (1, 100, 50_000)]
    assert len(set(map(is_cut, jobs))) == 1


@pytest.mark.parametrize("name", ["gfx950", "sm_90a"])
@pytest.mark.parametrize("rows", [16, 4096])
def test_a_large_layer_spills_nothing(name, rows):
    assert_no_spills(roller.compile(gemm("fp32", "mxfp4"), name, sizes=(rows, 7168, 7168)))
