"""The named layouts against upstream's digests, and against its formulas at other sizes and arguments."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from roller import RollerError, layouts, preSwizzle
from roller.ops.layout_text import as_layout
from roller.ops.types import BF16, FP4, FP6, FP32, UINT8, UINT16
from tests.data_tests.models import bit_stream, pad, random_codes

CASES = json.loads((Path(__file__).parents[1] / "data" / "layout_vectors.json").read_text())["cases"]


def named(case):
    return getattr(layouts, case["layout"])(**{key: value for key, value in case["args"].items() if key != "sizes"})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["layout"])
def test_upstreams_digest(case, host_path):
    size = case["element_bytes"]
    hashed = np.arange(np.prod(case["input_shape"])) * 2654435761 % 2**32
    x = (hashed >> 32 - 8 * size).astype(f"u{size}").reshape(case["input_shape"])
    packed = preSwizzle(x, named(case))
    assert (packed.data.nbytes, hashlib.sha256(packed.data).hexdigest()) == (case["output_bytes"], case["sha256"])
    assert np.array_equal(np.asarray(packed), x)


def test_the_vectors_cover_every_name_and_names_can_be_read_back():
    assert {case["layout"] for case in CASES} | {"plain"} == set(layouts.NAMED)
    assert all(as_layout(str(named(case))) == named(case) for case in CASES)


def permuted(x, shape, order):
    return x.reshape(shape).transpose(order).ravel()


def tile(x, rows, cols):
    return permuted(x, (-1, rows, x.shape[-1] // cols, cols), (0, 2, 1, 3))


def s950(x):
    return permuted(x, (-1, 2, 16, x.shape[-1] // 8, 2, 4), (0, 3, 5, 2, 4, 1))


def k_major(x, group):
    return permuted(x, (len(x), -1, group), (1, 0, 2))


FORMULAS = {
    "gfx950_scales": ((1, 1), lambda x: s950(pad(x, 32, 8))),
    "aiter_e8m0": ((1, 1), lambda x: s950(pad(x, 256, 8))),
    "gfx1250_scales(16)": ((1, 1), lambda x: k_major(pad(x, 1, 8), 8)),
    "te_gfx1250_scales": ((1, 1), lambda x: k_major(pad(x, 4, 4, 127), 4)),
    "te_gfx1250_scales(True)": ((1, 1), lambda x: k_major(pad(x.T, 4, 4, 127), 4)),
    "hipblaslt(fp8, True)": ((1, 1), lambda x: tile(pad(x.T, 16, 64), 16, 16)),
    "hipblaslt(fp4)": ((1, 1), lambda x: tile(pad(x, 16, 32), 16, 16)),
    "ck_weight(fp8)": ((1, 1), lambda x: tile(pad(x, 16, 16), 16, 16)),
    "ck_weight_permute_n(fp4, 192, 2)": (
        (192, 16),
        lambda x: permuted(x, (-1, 2, 16, 3, 2, x.shape[1] // 16, 16), (0, 3, 1, 4, 5, 2, 6)),
    ),
    "ck_scales_permute_n(128, 4)": (
        (128, 8),
        lambda x: permuted(x, (-1, 4, 16, 1, 2, x.shape[1] // 8, 2, 4), (0, 3, 1, 5, 7, 2, 6, 4)),
    ),
    "ck_flatmm_weight(fp6, 32)": ((32, 48), lambda x: tile(x, 32, 24)),
    "ck_gfx1250_scales(16)": ((16, 4), lambda x: tile(x, 16, 4)),
    "aiter_weight((32, 16), 96)": ((32, 1), lambda x: tile(pad(x, 1, 96), 32, 16)),
    "aiter_gate_up_weight": ((32, 64), lambda x: permuted(x, (2, -1, 16, x.shape[1] // 16, 16), (1, 0, 3, 2, 4))),
    "aiter_gate_up_scales": (
        (32, 1),
        lambda x: permuted(pad(x, 1, 8, 127), (2, len(x) // 32, 16, -1, 2, 4), (1, 3, 5, 2, 4, 0)),
    ),
    "aiter_gfx1250_scales": ((1, 4), lambda x: tile(pad(x, 32, 1, 127), 32, 4)),
    "cublas_128x4": ((1, 1), lambda x: permuted(pad(x, 128, 4), (-(-len(x) // 128), 4, 32, -1, 4), (0, 3, 2, 1, 4))),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_at_other_sizes_with_a_batch_and_any_strides(name, host_path):
    multiples, formula = FORMULAS[name]
    for seed, wanted in enumerate([(1, 1), (31, 70), (290, 131)]):
        rows, cols = (-(-size // multiple) * multiple for size, multiple in zip(wanted, multiples, strict=True))
        x = random_codes(seed, (cols, 2, rows * 2), UINT8).transpose(1, 2, 0)[::-1, ::2]
        x = x.copy() if seed == 2 else x
        assert np.array_equal(preSwizzle(x, name).data, np.concatenate([formula(matrix) for matrix in x]))


@pytest.mark.parametrize("tiled", [False, True])
def test_rocrollers_formula_for_every_legal_swizzle(tiled):
    for tm, tk, sub in itertools.product((32, 64), (4, 8, 12), (1, 2, 3, 4, 8)):
        pk, pm = (2 * tk, 3 * tm) if tiled else (4 * tk, tm)
        if sub not in ((2, 4) if tm == 32 else (1, 2, 4, 8)):
            with pytest.raises(RollerError, match="a swizzle"):
                layouts.preswizzle((tm, tk, sub))
            continue
        x = random_codes(tk, (6 * tm, 4 * tk), UINT16)
        v, s = min(tm // 16, sub), 64 // tm
        shape = (-1, pm // tm, v, tm // (16 * v), 16, 4 * tk // pk, pk // tk, s, tk // (s * v), v)
        order = {(32, 4): (0, 5, 1, 9, 3, 4, 6, 8, 7, 2), (32, 2): (0, 5, 1, 2, 3, 4, 6, 9, 7, 8)}
        expected = permuted(x, shape, order.get((tm, sub), (0, 5, 1, 9, 3, 4, 6, 7, 8, 2)))
        got = preSwizzle(x, layouts.preswizzle((tm, tk, sub), (pk, pm) if tiled else ()))
        assert np.array_equal(got.data.view(np.uint16), expected)


@pytest.mark.parametrize(("p", "q", "n"), list(itertools.product((1, 2), (1, 2), (16, 32))))
def test_each_run_of_cks_scales_starts_a_word(p, q, n):
    x = random_codes(0, (128, 24), UINT8)
    runs = permuted(x, (-1, p, n, 24 * n // (64 * q), q, 64 // n), (0, 3, 5, 2, 4, 1)).reshape(-1, p * q)
    assert np.array_equal(preSwizzle(x, layouts.ck_gfx950_scales(p, q, n)).data, pad(runs, 1, 4).ravel())
    assert np.array_equal(preSwizzle(x.T, layouts.ck_gfx950_scales(p, q, n, False)).data, pad(runs, 1, 4).ravel())


def test_hipblaslts_sizes_for_129_by_129():
    sizes = {FP32: 82944, BF16: 46080}
    assert {t: preSwizzle(np.zeros((129, 129), t.numpy), layouts.hipblaslt(t)).nbytes for t in sizes} == sizes


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, FP4) for name in ("aiter_weight", "hipblaslt(fp4)", "ck_weight_permute_n", "aiter_gate_up_weight")),
        *((name, FP4) for name in ("preswizzle(tile=(16, 16))", "gfx950_scales", "ck_flatmm_weight")),
        ("ck_flatmm_weight(fp6)", FP6),
    ],
)
def test_values_give_the_same_bytes_as_their_packed_form(name, dtype, host_path):
    codes = random_codes(1, (64, 256), dtype)
    raw = preSwizzle(bit_stream(codes, dtype.bits).reshape(64, -1), name)
    assert np.array_equal(preSwizzle(codes.view(dtype.numpy), name).data, raw.data)
    assert np.array_equal(raw.view(dtype).codes(), codes)
    assert np.array_equal(raw.T.view(dtype).codes(), codes.T)


@pytest.mark.parametrize(
    "names",
    [
        ("hipblaslt(fp8)", "aiter_weight", "ck_weight(fp8)", "ck_flatmm_weight(fp8)", "preswizzle(tile=(16, 16))"),
        ("gfx950_scales", "aiter_e8m0", "ck_gfx950_scales"),
        ("gfx1250_scales", "te_gfx1250_scales", "preswizzle(tile=(4, 4096))"),
        ("ck_gfx1250_scales", "aiter_gfx1250_scales"),
    ],
)
def test_equal_layouts_match_whatever_their_names(names):
    first, shape = as_layout(names[0]), (4096, 1 << 16)
    assert all(first.matches(as_layout(name), shape, UINT8) for name in names)
    others = ("plain", "preswizzle((32, 8, 4), (8, 32))", "cublas_128x4", "gfx1250_scales(16)")
    assert not any(first.matches(as_layout(name), shape, UINT8) for name in others)


def test_sub_tile_transposes_offsets():
    i, j, s0, s1, t0, t1 = np.arange(12)[:, None], np.arange(8), 12, 8, 3, 4
    by_columns = i % t0 + t0 * (j % t1) + t0 * t1 * (i // t0 + s0 // t0 * (j // t1))
    by_rows = j % t1 + t1 * (i % t0) + t0 * t1 * (j // t1 + s1 // t1 * (i // t0))
    for order, transpose in itertools.product("TN", (False, True)):
        layout = layouts.declared(order, [((t0, t1), transpose)])
        assert np.array_equal(layout.offset(i, j, s0, s1), by_rows if transpose else by_columns)


def test_declared_layouts_are_the_named_ones_as_stored():
    b = layouts.declared("N", [((32, 16), False)])
    assert b.matches(layouts.aiter_weight((16, 16)).T, (256, 48), FP4)
    both = layouts.declared("N", [((8, 32), False), ((32, 8, 4), False)])
    assert both.matches(layouts.preswizzle((32, 8, 4), (8, 32)).T, (24, 96), UINT8)
    for given in (layouts.aiter_weight(), layouts.aiter_weight().T):
        assert layouts.declared("N", [(given, False)]) == layouts.aiter_weight().T


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("preswizzle((64, 4, 4))", (96, 8), "multiple of 64 rows"),
        ("preswizzle(tile=(8, 16))", (16, 12), "8 columns"),
        ("preswizzle((32, 8, 4), (4, 32))", (32, 8), "whole swizzle tiles"),
        ("preswizzle((32, 6, 4))", (32, 12), "multiple of 4"),
        ("preswizzle((32, 8))", (32, 8), "3 positive"),
        ("preswizzle(tile=(0, 4))", (32, 8), "2 positive"),
        ("gfx1250_scales(8)", (4, 4), "16 or 32"),
        ("gfx950_scales(block=1)", (4, 4), "takes no arguments"),
        ("hipblaslt(fp6)", (16, 16), "defined for"),
        ("hipblaslt(fp16)", (16, 16), "is for fp16 data"),
        ("ck_weight_permute_n(fp4, 96, 4)", (96, 16), "32 \\* n_warp"),
        ("ck_flatmm_weight(fp8, 16)", (16, 32), "64 columns"),
        ("ck_scales_permute_n", (512, 4), "8 columns"),
        ("ck_gfx1250_scales", (33, 4), "32 rows"),
        ("ck_gfx1250_scales", (32, 6), "4 columns"),
        ("aiter_weight", (17, 32), "16 rows"),
        ("aiter_weight", (16, 48), "32 columns"),
        ("aiter_weight(pad_k_to=16)", (16, 40), "32 columns"),
        ("aiter_gate_up_weight", (32, 32), "64 columns"),
        ("aiter_gate_up_scales", (48, 8), "32 rows"),
        ("aiter_gfx1250_scales", (32, 6), "4 columns"),
    ],
)
def test_upstreams_refusals(name, shape, words):
    with pytest.raises(RollerError, match=words):
        preSwizzle(np.zeros(shape, np.uint8), name)


def test_padded_takes_the_sizes_that_upstream_refuses():
    x = random_codes(2, (17, 40), UINT8)
    assert np.array_equal(preSwizzle(x, layouts.aiter_weight().padded()).data, tile(pad(x, 16, 32), 16, 16))
