"""However tiles and K are dealt to workgroups, the result is the same."""

import ml_dtypes
import numpy as np
import pytest

import roller
from roller.testing import check
from tests.graph import graphs
from tests.lowering.gemms import as_prepared, check_every_way, gemm

pytestmark = pytest.mark.targets("gfx950", "sm_90a")
SMALL = {"mac_m": 64, "mac_n": 64}


def emulation(target, order):
    return {"emulate": order} if target.startswith("gfx") else {}


@pytest.mark.parametrize("mode", ["standard", "two_tile", "two_tile_dp_first", "last_wave"])
@pytest.mark.parametrize(("workgroups", "order"), [(4, "shuffled"), (13, "serial")])
def test_stream_k(target, mode, workgroups, order):
    options = {"stream_k": mode, "num_wgs": workgroups, **SMALL, **emulation(target, order)}
    program = check(graphs.gemm(), target, sizes=(130, 190, 330), **options).program
    check(program, sizes=(130, 190, 330), seed=1)  # the counters were left zero


@pytest.mark.parametrize("kind", ["fp16", "mxfp4", "fp8"])
@pytest.mark.parametrize("splits", [3, 8])
def test_split_k(target, kind, splits):
    check_every_way(gemm(kind, out="bf16"), target, (70, 130, 640), split_k=splits, **emulation(target, "shuffled"))


@pytest.mark.parametrize("sharing", [{"split_k": 2}, {"split_k": 5}, {"stream_k": "standard", "num_wgs": 7}], ids=str)
def test_large_tiles_give_the_same_bits_whichever_sharer_ends_last(target, sharing):
    waves = {"workgroup_size_x": 128, "workgroup_size_y": 2} if target.startswith("gfx") else {}
    found = set()
    for order in ("serial", "shuffled"):
        program = roller.compile(gemm(), target, mac_m=128, mac_n=128, **waves, **sharing, **emulation(target, order))
        found.add(check(program, sizes=(130, 250, 1100)).outputs["D"].tobytes())
        check(program, sizes=(130, 250, 70))  # fewer steps than sharers, on the counters that were left
    assert len(found) == 1


@pytest.mark.parametrize("workgroups", [1, 3, 7, 200])
def test_one_tile_and_a_long_k(target, workgroups):
    a = np.ones((64, 8200), np.float16)
    d = roller.matmul(a, a.T, target=target, stream_k="standard", num_wgs=workgroups, mac_k=64, **SMALL)
    np.testing.assert_array_equal(d, np.full((64, 64), 8200))


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("bf16", "mxfp4"), ("mxfp4", "mxfp4")])
def test_persistent_workgroups_reuse_the_ring(target, stages, a, b):
    check_every_way(gemm(a, b, out="bf16"), target, (200, 264, 640), persistent=True, num_wgs=2, stages=stages)


@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("bf16", "mxfp4"), ("mxfp4", "mxfp4")])
@pytest.mark.parametrize("splits", [1, 2])
def test_waves_share_a_tiles_k(target, a, b, splits):
    check_every_way(gemm(a, b), target, (70, 72, 800), workgroup_size_z=2, mac_k=256, split_k=splits, **SMALL)


@pytest.mark.parametrize(("rows", "out"), [(8, "bf16"), (64, "fp32")])
def test_four_groups_of_waves_share_a_tiles_k(target, rows, out):
    tile = {"mac_m": max(rows, 32 * target.startswith("gfx")), "mac_n": 64, "mac_k": 256}
    check(gemm("bf16", "mxfp4", out=out), target, sizes=(rows + 3, 72, 1056), workgroup_size_z=4, **tile)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("k", [96, 256, 384, 1184])
@pytest.mark.parametrize(
    "more", [{"num_wgs": 2, "stages": 3}, {"split_k": 5}, {"stream_k": "standard", "num_wgs": 5}], ids=str
)
def test_warpgroups_that_take_turns_at_the_8_bit_unit(target, k, more):
    check_every_way(gemm("mxfp4", out="bf16"), target, (200, 264, k), mac_m=128, mac_n=128, **more)


@pytest.mark.gpu
@pytest.mark.targets("sm_90a")
def test_no_launch_adds_the_partial_sums_of_the_one_before(target, torch):
    weights = torch.ones(16384, 2048, device="cuda", dtype=torch.bfloat16).T
    rows = [torch.full((16, 2048), value, device="cuda", dtype=torch.bfloat16) for value in (1, 2)]
    wrong = torch.zeros((), device="cuda", dtype=torch.int64)
    for turn in range(400):
        d = roller.matmul(rows[turn % 2], weights, split_k=4, workgroups_per_cu=2, mac_m=16, mac_n=64)
        wrong += (d != 2048 * (1 + turn % 2)).sum()
    assert wrong.item() == 0


@pytest.mark.parametrize("dim", [0, 1])
def test_bands_with_a_short_last_one(target, dim):
    check(gemm(), target, sizes=(330, 270, 64), workgroup_mapping_dim=dim, workgroup_mapping_value=4, **SMALL)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("fp8", "fp8"), ("bf16", "mxfp4"), ("mxfp4", "mxfp4")])
@pytest.mark.parametrize("more", [{}, {"stream_k": "two_tile", "num_wgs": 6}])
def test_clusters_of_large_tiles(target, a, b, more):
    swapped = b.startswith("mx")
    tile = {"mac_m": 256, "mac_n": 128, "workgroup_cluster_size_y": 2}
    tile = tile if swapped else {"mac_m": 128, "mac_n": 256, "workgroup_cluster_size_x": 2}
    check_every_way(gemm(a, b, out="bf16"), target, (777, 840, 1024), **tile, **more)


def test_a_row_does_not_depend_on_its_batch(target):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((300, 2048)).astype(ml_dtypes.bfloat16)
    b, scales = roller.quantize(rng.standard_normal((2048, 128), np.float32), "fp4", axis=0)
    found = set()
    for count in (1, 3, 65, 300):
        batch = rows[:count].copy()
        batch[-1] = batch[0]
        d = roller.matmul(batch, b, None, scales, target=target, batch_invariant=True)
        found |= {d[0].tobytes(), d[-1].tobytes()}
    assert len(found) == 1


@pytest.mark.targets("gfx942", "sm_90a")
def test_nor_on_the_scales_of_other_rows(target):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((70, 1024)) * np.exp2(rng.integers(-8, 8, (70, 32))).repeat(32, 1)
    b, scale_b = roller.quantize(rng.standard_normal((1024, 80)), "fp4", axis=0)
    batches = (roller.quantize(x, "fp4", axis=1) for x in (rows, rows[-3:]))
    whole, few = (roller.matmul(a, b, scale, scale_b, target=target, batch_invariant=True) for a, scale in batches)
    np.testing.assert_array_equal(whole[-3:], few)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("bf16", "mxfp4"), ("mxfp8", "mxfp8"), ("fp16", "fp8")])
@pytest.mark.parametrize("rows", [13, 37])
def test_few_rows(target, a, b, rows):
    check(gemm(a, b, out="bf16"), target, sizes=(rows, 200, 1184))


def test_thin_tiles_of_folded_operands(target):
    check_every_way(gemm("mxfp4"), target, (70, 72, 4160), mac_m=64)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(
    ("b", "columns", "tile"),
    [
        ("bf16", 519, {"mac_m": 128, "mac_n": 256}),
        ("bf16", 520, {"mac_m": 136, "mac_n": 128, "swap_operands": True}),
        ("bf16", 519, {"mac_m": 128, "mac_n": 200}),
        ("mxfp4", 519, {"mac_m": 256, "mac_n": 128}),
        ("mxfp4", 520, {"mac_m": 160, "mac_n": 192}),
        ("mxfp4", 520, {"mac_m": 8, "mac_n": 64, "workgroups_per_cu": 5}),
    ],
    ids=str,
)
def test_the_tiles_of_large_products_at_ragged_edges(target, b, columns, tile):
    check(gemm("bf16", b, out="bf16"), target, sizes=(301, columns, 416), **tile)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("sizes", [(200, 1000, 2080), (333, 4104, 4096), (1500, 3080, 1056), (3100, 2056, 544)])
def test_the_default_tiles_of_folded_products(target, sizes):
    check_every_way(gemm("mxfp4", out="bf16", of_b=as_prepared(target, "mxfp4")), target, sizes, rewrite_operands=True)
