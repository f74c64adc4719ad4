"""Products are right for every kind of operand, size and layout."""

import random

import numpy as np
import pytest

import roller
from roller.ops import Command, SubTileTranspose, T_Store_Tiled, Tensor
from roller.ops.types import data_type
from roller.testing import check
from roller.testing.layouts import random_layout
from tests.graph import graphs
from tests.lowering.gemms import as_prepared, check_every_way, gemm

pytestmark = pytest.mark.targets("gfx950", "sm_90a")
FOLDED_OR_NOT = (True, None)  # by default, Hopper widens MXFP4 products this small
RAGGED = (129, 77, 352)


def test_the_pre_swizzled_mxfp4_gemm(target):
    check(graphs.mx_gemm(), target, sizes=RAGGED)


def test_the_same_in_one_kernel(target):
    assert len(check(graphs.mx_gemm(), target, sizes=RAGGED, rewrite_operands=False).program.variants[0].kernels) == 1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *((kind, kind) for kind in ("bf16", "fp16", "fp32", "fp8", "fp4", "mxfp4", "mxfp8", "mxfp6", "fp8_fnuz")),
        *[
            ("bf16", "mxfp4"),
            ("mxfp8", "mxfp4"),
            ("mxfp4", "bf16"),
            ("fp16", "mxfp4"),
            ("bf8", "mxfp4"),
            ("bf16", "mxbf8"),
        ],
    ],
)
def test_pairs_of_types(target, a, b):
    check(gemm(a, b), target, sizes=RAGGED)


@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
@pytest.mark.parametrize(("orders", "out_order"), [("TT", "T"), ("NN", "N"), ("NT", "T")])
def test_orders(target, kind, orders, out_order):
    check_every_way(
        gemm(kind, orders=orders, out="bf16", out_order=out_order), target, (136, 200, 160), rewrite_operands=True
    )


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 5, 7), (0, 4, 32), (4, 0, 32), (5, 6, 0), (65, 67, 33)])
@pytest.mark.parametrize("kind", ["fp16", "mxfp4"])
def test_tiny_odd_and_empty_sizes(target, kind, sizes):
    for rewrites in FOLDED_OR_NOT:
        check_every_way(gemm(kind), target, sizes, rewrite_operands=rewrites)


@pytest.mark.parametrize(
    ("a", "b"), [("bf16", "mxfp4"), ("bf16", "mxfp6"), ("mxfp4", "mxfp4"), ("mxbf6", "mxbf6"), ("mxfp8", "mxfp8")]
)
@pytest.mark.parametrize("sizes", [(7, 200, 512), (300, 264, 448)])
def test_prepared_weights(target, a, b, sizes):
    for rewrites in FOLDED_OR_NOT:
        check_every_way(gemm(a, b, out="bf16", of_b=as_prepared(target, b)), target, sizes, rewrite_operands=rewrites)


def test_prepare_gives_what_matmul_takes(target):
    rng = np.random.default_rng(0)
    a, scale_a = roller.quantize(rng.standard_normal((70, 192), np.float32), "fp4", axis=1)
    b, scale_b = roller.quantize(rng.standard_normal((192, 100), np.float32), "fp4", axis=0)
    weights, scales = roller.prepare(b, scale_b, target)
    np.testing.assert_array_equal(weights.codes(), b.codes())
    expected = roller.dequantize(a, scale_a, axis=1).astype(float) @ roller.dequantize(b, scale_b, axis=0)
    np.testing.assert_allclose(roller.matmul(a, weights, scale_a, scales, target=target), expected, atol=0.05)


@pytest.mark.parametrize(("block", "scale_type"), [(16, "e4m3"), (32, "e5m3"), (128, "fp32"), (48, "e8m0")])
def test_other_blocks_and_scales(target, block, scale_type):
    check(gemm("mxfp4", block=block, scale_type=scale_type), target, sizes=(40, 72, 288))


def test_alpha_beta_and_a_batch(target):
    check(graphs.gemm(out="bf16"), target, sizes=(130, 264, 72))
    for rewrites in FOLDED_OR_NOT:
        sizes = {"M": 70, "N": 72, "K": 160, "batch": 3}
        check_every_way(gemm("mxfp4", batch=True), target, sizes, rewrite_operands=rewrites)


@pytest.mark.parametrize("seed", range(12))
def test_layouts_that_no_back_end_has_seen(target, seed):
    rng = random.Random(seed)
    kinds = rng.choice([("mxfp4", "mxfp4"), ("mxfp8", "mxfp4"), ("bf16", "mxfp4"), ("mxfp6", "mxfp8")])
    of_a, of_b = (
        {
            "layout": random_layout(rng.getrandbits(32), data_type(kind.removeprefix("mx")).group),
            "scale_layout": random_layout(rng.getrandbits(32)),
        }
        for kind in kinds
    )
    sizes = (rng.randint(1, 100), rng.randint(1, 100), rng.randint(1, 300))
    check(gemm(*kinds, of_a=of_a, of_b=of_b), target, sizes=sizes, seed=seed, rewrite_operands=bool(seed % 2))


@pytest.mark.parametrize("tile", [8, 24, 40, 48])
def test_odd_tiles_are_right_or_refused(target, tile):
    try:
        check(gemm("fp16"), target, sizes=(64, 48, 192), mac_n=tile)
    except roller.RollerError as refusal:
        assert target != "sm_90a" and "mac_n" in str(refusal)


@pytest.mark.parametrize("out", ["fp4", "fp6"])
@pytest.mark.parametrize("swapped", [False, True])
def test_packed_outputs_whichever_lanes_hold_them(target, out, swapped):
    check(gemm(out=out), target, sizes=(37, 45, 32), swap_operands=swapped)


@pytest.mark.parametrize("rows", [64, 96])
def test_a_copy_that_brings_distant_rows_together(target, rows):
    cmd = Command()
    stored = cmd.add(SubTileTranspose(cmd.add(Tensor("Y", "e8m0", batch=True)), roller.layouts.aiter_gate_up_scales()))
    cmd.add(T_Store_Tiled(cmd.add(Tensor("X", "e8m0", batch=True)), stored))
    check(cmd, target, sizes={"X": (2, rows, 24)})


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("a", ["mxfp6", "bf16", "fp32"])
def test_six_bit_weights_for_many_rows(target, a):
    check(gemm(a, "mxfp6", of_b=as_prepared(target, "mxfp6")), target, sizes=(515, 77, 352))


@pytest.mark.parametrize("n", [257, 258, 260])
@pytest.mark.parametrize("out", ["bf16", "fp32"])
def test_unaligned_results_through_shared_memory(target, out, n):
    path = "VGPRToGlobalMemoryViaLDSWithBuffer"
    check(gemm(out=out), target, sizes=(131, n, 67), mac_m=128, mac_n=256, store_path=path)
