"""One small case of each kind of Hopper kernel gives right results on the interpreter, which notices wrong ones."""

import re
from functools import partial

import pytest

from roller.testing import check
from tests.lowering.gemms import as_prepared, check_every_way, gemm
from tests.ptx.errors import PtxError
from tests.ptx.launch import interpreted

LARGE_TILE = {"mac_m": 128, "mac_n": 256}


@pytest.mark.parametrize(
    ("kind", "orders", "sizes", "parameters"),
    [
        ("bf16", "TN", (200, 520, 136), LARGE_TILE | {"workgroup_cluster_size_x": 2}),
        ("bf16", "TN", (131, 257, 67), LARGE_TILE),
        ("fp16", "NT", (72, 136, 200), {"split_k": 2}),
        ("fp8", "TN", (70, 200, 400), {"stream_k": "two_tile", "mac_m": 64, "mac_n": 64}),
        ("fp32", "TN", (130, 70, 36), {}),
    ],
    ids=str,
)
def test_unscaled_products(kind, orders, sizes, parameters):
    check(interpreted(gemm(kind, orders=orders, out="bf16"), **parameters), sizes=sizes)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize(
    ("a", "b"), [("bf16", "mxfp4"), ("bf16", "mxfp6"), *((x, x) for x in ("mxfp4", "mxbf6", "mxfp8"))]
)
def test_few_rows(a, b, is_prepared):
    check(interpreted(gemm(a, b, of_b=as_prepared("sm_90a", b) if is_prepared else None)), sizes=(7, 70, 352))


def test_each_way_to_fold():
    program = interpreted(gemm("mxfp4", of_b=as_prepared("sm_90a", "mxfp4")), rewrite_operands=True)
    check_every_way(program, None, (66, 72, 160))
    assert len(program.variants[0].main.graphs) == 3


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"(wgmma.mma_async.*), 1, 1, 1,", r"\1, 0, 1, 1,", AssertionError, "repeat it with"),
        (r"(mbarrier.init.*), 1;", r"\1, 2;", PtxError, "deadlocks"),
        (r"@%p\d+ st\.global", "st.global", PtxError, "out of bounds"),
        (r"(st\.global\S+ \[%rd\d+)", r"\1+1", PtxError, "misaligned"),
    ],
)
def test_a_damaged_kernel_fails(pattern, replacement, error, message):
    program = interpreted(gemm(), partial(re.sub, pattern, replacement))
    with pytest.raises(error, match=message):
        check(program, sizes=(7, 70, 128))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(try_wait.parity.*), \S+;( @)", r"\1, 1;\2", "race|deadlocks"),
        (r"wgmma.wait_group.sync.aligned 1", "wgmma.wait_group.sync.aligned 2", "a multiply of warp . may still be"),
        (r"fence.proxy.async.shared::cta;", "", "no proxy fence"),
        (r"wait_group.read 1", "wait_group.read 2", "overwrites what a box copy of warp . may still be reading"),
        (r"wait_group.read 0", "wait_group.read 1", "ends, and frees what a box copy"),
        (r"bar.sync %r\d+, 128;", "", "what (a box copy of )?warp . may"),
        (r"griddepcontrol.wait;", "", "the previous kernel may still be running"),
    ],
)
def test_a_missing_wait_is_a_race(pattern, replacement, message):
    program = interpreted(gemm(), partial(re.sub, pattern, replacement), **LARGE_TILE, stages=2)
    with pytest.raises(PtxError, match=message):
        check(program, sizes=(128, 256, 256))
