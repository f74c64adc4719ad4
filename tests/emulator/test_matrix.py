"""Matrix instructions that no foreign kernel exercises, against the documented place of each element."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.harness import NARROW, call, lanes_of, packed

VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6])  # exact in every format
CODES = list(NARROW)


def fragment(matrix, lanes, side, run):
    """Lane i + side * g holds line i; its element e is k = run * (g + groups * (e // run)) + e % run."""
    groups, (group, line) = lanes // side, np.divmod(np.arange(lanes)[:, None], side)
    element = np.arange(matrix.shape[1] // groups)
    depth = run * (group + groups * (element // run)) + element % run
    return np.hstack([packed(matrix[first + line, depth]) for first in range(0, len(matrix), side)])


def by_lane(matrix, lanes):
    """The result registers of each lane."""
    side, turn = matrix.shape[1], 4 if lanes == 64 else 8
    (group, column), register = np.divmod(np.arange(lanes)[:, None], side), np.arange(matrix.size // lanes)
    return matrix[register % turn + turn * (group + lanes // side * (register // turn)), column]


def operands(shape, types, seed=0):
    (m, n, k), random = shape, np.random.default_rng(seed)
    a, b = (random.choice(VALUES, (lines, k)).astype(dtype) for lines, dtype in zip((m, n), types, strict=True))
    return a, b, random.choice(VALUES, (m, n)).astype(np.float32)


def words(data):
    return f"<{data.shape[1] // 4} x i32>"


def check(result, expected, target, dtype=np.float32):
    wanted = by_lane(expected.astype(dtype), lanes_of(target))
    np.testing.assert_array_equal(result.view(dtype)[:, : wanted.shape[1]].astype(float), wanted.astype(float))


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize("first", range(5))
def test_scaled_mfma_in_every_format(first, side):
    second, depth = (first + side // 16) % 5, 2048 // side
    a, b, c = operands((side, side, depth), (NARROW[CODES[first]], NARROW[CODES[second]]))
    codes = np.random.default_rng(1).integers(126, 130, (2, 64, 4), np.uint8)
    x, y = (fragment(m, 64, side, 16 if code < 2 else 32) for m, code in ((a, first), (b, second)))
    total, picks = f"<{side * side // 64} x float>", (first % 4, 3 - second % 4)
    result = call(
        "gfx950",
        f"{total} @mfma.scale.f32.{side}x{side}x{depth}.f8f6f4({words(x)} %0, {words(y)} %1, {total} %2, "
        f"i32 {first}, i32 {second}, i32 {picks[0]}, i32 %3, i32 {picks[1]}, i32 %4)",
        *(x, y, by_lane(c, 64), *codes),
    )
    scales = [2.0 ** (each[:, byte].reshape(-1, side).T - 127.0) for each, byte in zip(codes, picks, strict=True)]
    left, right = (m.astype(float) * np.repeat(s, 32, axis=1) for m, s in zip((a, b), scales, strict=True))
    check(result, left @ right.T + c, "gfx950")


def test_scale_code_0_is_tiny_and_255_is_nan():
    ones, codes = fragment(np.ones((16, 128), NARROW["fp4"]), 64, 16, 32), np.zeros((2, 64), np.uint32)
    codes[0, 16 + 3], codes[1] = 255, 254
    result = call(
        "gfx950",
        "<4 x float> @mfma.scale.f32.16x16x128.f8f6f4(<4 x i32> %0, <4 x i32> %1, <4 x float> zeroinitializer, "
        "i32 4, i32 4, i32 0, i32 %2, i32 0, i32 %3)",
        *(ones, ones, *codes),
    )
    check(result, np.where(np.arange(16)[:, None] == 3, np.nan, np.full((16, 16), 128.0)), "gfx950")


@pytest.mark.parametrize(("target", "expected"), [("gfx90a", 0), ("gfx942", 2.0**-16)])
def test_only_gfx90a_flushes_subnormal_halves(target, expected):
    text = "<4 x float> @mfma.f32.16x16x16f16(<4 x half> %0, <4 x half> %1, <4 x float> zeroinitializer, {})"
    a, b = np.full((64, 4), 2.0**-20, np.float16), np.ones((64, 4), np.float16)
    check(call(target, text.format("i32 0, i32 0, i32 0"), a, b), np.full((16, 16), expected), target)


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "run", "result", "text"),
    [
        ("gfx90a", (32, 32, 4), ml_dtypes.bfloat16, 2, np.float32,
         "<16 x float> @mfma.f32.32x32x4bf16(<2 x i16> %0, <2 x i16> %1, <16 x float> %2, i32 0, i32 0, i32 0)"),
        ("gfx1201", (16, 16, 16), np.float16, 4, np.float16,
         "<8 x half> @wmma.f16.16x16x16.f16(<8 x half> %0, <8 x half> %1, <8 x half> %2, i1 0)"),
        ("gfx1201", (16, 16, 16), ml_dtypes.bfloat16, 4, ml_dtypes.bfloat16,
         "<8 x i16> @wmma.bf16.16x16x16.bf16(<8 x i16> %0, <8 x i16> %1, <8 x i16> %2, i1 0)"),
        ("gfx1250", (16, 16, 64), NARROW["fp8"], 16, np.float16,
         "<8 x half> @wmma.f16.16x16x64.fp8.fp8(<8 x i32> %0, <8 x i32> %1, i16 0, <8 x half> %2, i1 0, i1 0)"),
        ("gfx1250", (32, 16, 128), NARROW["fp4"], 32, np.float32,
         "<16 x float> @wmma.f32.32x16x128.f4(<16 x i32> %0, <8 x i32> %1, i16 0, <16 x float> %2)"),
    ],
)  # fmt: skip
def test_unscaled_forms(target, shape, dtype, run, result, text):
    (a, b, c), lanes = operands(shape, (dtype, dtype)), lanes_of(target)
    got = call(target, text, *(fragment(m, lanes, shape[1], run) for m in (a, b)), by_lane(c.astype(result), lanes))
    check(got, a.astype(float) @ b.astype(float).T + c, target, result)


@pytest.mark.parametrize("block", [32, 16])
@pytest.mark.parametrize(
    ("rows", "first", "second", "scale_format"), [(16, 0, 2, 0), (16, 3, 1, 0), (16, 4, 4, 1), (32, 4, 4, 2)]
)
def test_scaled_wmma(rows, first, second, scale_format, block):
    a, b, c = operands((rows, 16, 128), (NARROW[CODES[first]], NARROW[CODES[second]]))
    x, y = (fragment(m, 32, 16, 16 if code < 2 else 32) for m, code in ((a, first), (b, second)))
    exponents = np.random.default_rng(1).integers(-1, 3, (2, 32, 128 // block))
    codes = (exponents + 127, (exponents + 15) * 8 + 4, (exponents + 7) * 8 + 4)[scale_format].astype(np.uint8)
    scales = 2.0**exponents * (1.5 if scale_format else 1)
    total, scale = f"<{rows // 2} x float>", f"i32 {scale_format}, i{1024 // block}"
    name = f"wmma.scale{'16' * (block == 16)}.f32.{rows}x16x128.{'f4' if rows == 32 else 'f8f6f4'}"
    formats = ("", "") if rows == 32 else (f"i32 {first}, ", f"i32 {second}, ")
    result = call(
        "gfx1250",
        f"{total} @{name}({formats[0]}{words(x)} %0, {formats[1]}{words(y)} %1, i16 0, {total} %2, "
        f"i32 0, {scale} %3, i32 1, {scale} %4, i1 0, i1 0)",
        *(x, y, by_lane(c, 32), *codes),
    )
    left, right = np.repeat(scales[0, :rows], block, axis=1), np.repeat(scales[1, 16:], block, axis=1)
    check(result, (a.astype(float) * left) @ (b.astype(float) * right).T + c, "gfx1250")
