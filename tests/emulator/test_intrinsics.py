"""Lane exchanges, narrow conversions and transcendentals, reached through LLVM's intrinsics."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.harness import NARROW, call, lanes_of, packed

FNUZ = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
WIDE = {"f32": ("float", np.float32), "f16": ("half", np.float16), "bf16": ("bfloat", ml_dtypes.bfloat16)}
OLD = 999


def dpp(control, rows=15, zero="false"):
    return f"i32 @update.dpp(i32 {OLD}, i32 %0, i32 {control}, i32 {rows}, i32 15, i1 {zero})"


@pytest.mark.parametrize(
    ("target", "text", "expected"),
    [
        ("gfx950", dpp(0b10110001), lambda lane: lane ^ 1),
        ("gfx950", dpp(0x112), lambda lane: np.where(lane % 16 < 2, OLD, lane - 2)),
        ("gfx950", dpp(0x103, zero="true"), lambda lane: np.where(lane % 16 > 12, 0, lane + 3)),
        ("gfx942", dpp(0x121), lambda lane: lane // 16 * 16 + (lane - 1) % 16),
        ("gfx90a", dpp(0x142, rows=10), lambda lane: np.where(lane & 16, lane // 16 * 16 - 1, OLD)),
        ("gfx1201", dpp(0x165), lambda lane: lane ^ 5),
        ("gfx950", "i32 @ds.swizzle(i32 %0, i32 16415)", lambda lane: lane ^ 16),
        ("gfx950", "i32 @ds.swizzle(i32 %0, i32 32795)", lambda lane: lane ^ 3),
        ("gfx1201", "i32 @ds.swizzle(i32 %0, i32 1116)", lambda lane: (lane & 28 | 2) ^ 1),
        ("gfx950", "i32 @ds.bpermute(i32 %1, i32 %0)", lambda lane: (lane + 5) % 64),
        ("gfx1250", "i32 @ds.permute(i32 %1, i32 %0)", lambda lane: (lane - 5) % 32),
        ("gfx950", "i32 @readlane(i32 %0, i32 37)", lambda lane: 0 * lane + 37),
        ("gfx1201", f"i32 @writelane(i32 {OLD}, i32 7, i32 %0)", lambda lane: np.where(lane == 7, OLD, lane)),
        ("gfx950", "i32 @mbcnt.hi(i32 -1, i32 %0)", lambda lane: lane + np.maximum(lane - 32, 0)),
        ("gfx1201", "i32 @permlanex16(i32 0, i32 %0, i32 u0x76543210, i32 u0xFEDCBA98, i1 0, i1 0)",
         lambda lane: lane ^ 16),
        ("gfx950", "{i32, i32} @permlane32.swap(i32 %0, i32 %1, i1 0, i1 0)",
         lambda lane: np.where(lane < 32, lane, 4 * (lane - 32 + 5))),
        ("gfx1250", "{i32, i32} @permlane16.swap(i32 %0, i32 %1, i1 0, i1 0)",
         lambda lane: np.where(lane < 16, lane, 4 * (lane - 16 + 5))),
        ("gfx950", "i32 @perm(i32 u0x77665544, i32 u0x33221100, i32 %0)",
         lambda lane: np.select([lane < 8, lane > 12], [0x11 * lane, 0xFF])),
        ("gfx950", "i32 @perm(i32 %1, i32 %0, i32 u0x01000104)", lambda lane: lane << 16 | 4 * (lane + 5) % 256),
        ("gfx950", "i32 @perm(i32 -2130706432, i32 %0, i32 218893056)", lambda lane: 0xFF00FF00 | lane),
    ],
)  # fmt: skip
def test_lane_exchanges(target, text, expected):
    lane = np.arange(lanes_of(target), dtype=np.uint32)
    result = call(target, text, *[lane, 4 * (lane + 5)][: 1 + ("%1" in text)])
    np.testing.assert_array_equal(result.view(np.uint32)[:, 0], expected(lane.astype(np.int64)))


def same(result, expected):
    got = result.view(expected.dtype)[:, : expected.shape[1]]
    np.testing.assert_array_equal(got.astype(float), expected.astype(float))


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201", "gfx1250"])
@pytest.mark.parametrize("name", ["fp8", "bf8"])
def test_eight_bit_conversions_use_the_targets_family(target, name):
    lanes, dtype = lanes_of(target), (FNUZ if target == "gfx942" else NARROW)[name]
    random = np.random.default_rng(0)
    codes, numbers = random.integers(0, 256, (lanes, 4), np.uint8), random.normal(0, 99, (lanes, 2)).astype(np.float32)
    values = codes.view(dtype).astype(np.float32)
    same(call(target, f"float @cvt.f32.{name}(i32 %0, i32 1)", codes), values[:, 1:2])
    same(call(target, f"<2 x float> @cvt.pk.f32.{name}(i32 %0, i1 true)", codes), values[:, 2:])
    result = call(target, f"i32 @cvt.pk.{name}.f32(float %0, float %1, i32 %2, i1 true)", *numbers.T, codes)
    np.testing.assert_array_equal(result[:, :4], np.hstack([codes[:, :2], packed(numbers.astype(dtype))]))


@pytest.mark.parametrize(
    ("narrow", "wide", "first", "count", "text"),
    [
        ("fp4", "bf16", 2, 2, "<2 x bfloat> @cvt.scalef32.pk.bf16.fp4(i32 %0, float %1, i32 1)"),
        ("fp4", "f32", 4, 2, "<2 x float> @cvt.scalef32.pk.f32.fp4(i32 %0, float %1, i32 2)"),
        ("fp8", "f32", 1, 1, "float @cvt.scalef32.f32.fp8(i32 %0, float %1, i32 1)"),
        ("bf8", "f16", 2, 2, "<2 x half> @cvt.scalef32.pk.f16.bf8(i32 %0, float %1, i1 true)"),
        ("fp6", "f32", 0, 32, "<32 x float> @cvt.scalef32.pk32.f32.fp6(<6 x i32> %0, float %1)"),
        ("bf6", "bf16", 0, 32, "<32 x bfloat> @cvt.scalef32.pk32.bf16.bf6(<6 x i32> %0, float %1)"),
    ],
)
def test_scaled_widening_uses_only_the_scales_exponent(narrow, wide, first, count, text):
    random = np.random.default_rng(0)
    values, powers = random.normal(0, 2, (64, 32)).astype(NARROW[narrow]), 2.0 ** random.integers(-3, 4, (64, 1))
    result = call("gfx950", text, packed(values), (-1.75 * powers).astype(np.float32))
    same(result, (values.astype(float) * powers)[:, first : first + count].astype(WIDE[wide][1]))


@pytest.mark.parametrize(
    ("target", "narrow", "wide", "count", "start", "text"),
    [
        ("gfx950", "fp4", "f16", 2, 1, "i32 @cvt.scalef32.pk.fp4.f16(i32 0, <2 x half> %0, float %1, i32 1)"),
        ("gfx950", "fp4", "bf16", 2, 2, "i32 @cvt.scalef32.pk.fp4.bf16(i32 0, <2 x bfloat> %0, float %1, i32 2)"),
        ("gfx950", "fp8", "f16", 2, 2,
         "<2 x i16> @cvt.scalef32.pk.fp8.f16(<2 x i16> zeroinitializer, <2 x half> %0, float %1, i1 true)"),
        ("gfx950", "bf6", "f16", 32, 0, "<6 x i32> @cvt.scalef32.pk32.bf6.f16(<32 x half> %0, float %1)"),
        ("gfx1250", "fp4", "f32", 8, 0, "i32 @cvt.scalef32.pk8.fp4.f32(<8 x float> %0, float %1)"),
        ("gfx1250", "fp6", "bf16", 16, 0, "<3 x i32> @cvt.scalef32.pk16.fp6.bf16(<16 x bfloat> %0, float %1)"),
    ],
)  # fmt: skip
def test_scaled_narrowing(target, narrow, wide, count, start, text):
    random, lanes = np.random.default_rng(0), lanes_of(target)
    values, powers = (
        random.normal(0, 9, (lanes, count)).astype(WIDE[wide][1]),
        2.0 ** random.integers(-2, 3, (lanes, 1)),
    )
    expected = packed((values.astype(np.float32) / powers).astype(NARROW[narrow]))
    result = call(target, text, values, powers.astype(np.float32))
    np.testing.assert_array_equal(result, np.pad(expected, ((0, 0), (start, 128 - start - expected.shape[1]))))


@pytest.mark.parametrize(
    ("name", "function"),
    [("exp2", np.exp2), ("log", np.log2), ("rcp", np.reciprocal), ("frexp.mant", lambda x: np.frexp(x)[0])],
)
def test_transcendentals(name, function):
    x = np.geomspace(1e-9, 99, 64, dtype=np.float32)[:, None]
    same(call("gfx950", f"float @{name}(float %0)", x), function(x.astype(float)).astype(np.float32))


def test_f32_transcendentals_flush_subnormals():
    x = np.full((64, 1), -130, np.float32)
    same(call("gfx950", "float @exp2(float %0)", x), np.zeros_like(x))
