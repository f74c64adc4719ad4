import itertools

import ml_dtypes
import numpy as np
import pytest

from roller import Packed, RollerError, dequantize, layouts, preSwizzle, quantize
from roller.data import native
from roller.ops.quantization import MODES, QUANTIZED_TYPES, quantize_codes
from roller.ops.types import BF6, BF8, E4M3, E5M3, E8M0, FP4, FP6, FP8

MX_TYPES = (FP4, FP6, BF6, FP8, BF8)
RULES = [(E8M0, mode) for mode in MODES] + [(E4M3, None), (E5M3, None)]


def hard_values(seed, shape, spread=20):
    """Normal values, ties of every narrow type and their float32 neighbours, over many binades."""
    rng = np.random.default_rng(seed)
    coarse = (rng.integers(-512, 513, shape) / 2.0 ** rng.integers(0, 9, shape)).astype(np.float32)
    nudged = np.nextafter(coarse, coarse + rng.integers(-1, 2, shape).astype(np.float32))
    values = np.where(rng.random((*shape[:-1], 1)) < 0.3, rng.standard_normal(shape), nudged)
    return (values * 2.0 ** rng.integers(-spread, spread + 1, (*shape[:-1], 1))).astype(np.float32)


def block(*values):
    return np.array([*values] + [0] * (32 - len(values)), np.float32)


def test_ties_go_to_the_even_code():
    elements, scales = quantize(block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6), "fp4")
    assert scales.codes().tolist() == [127]
    assert elements.values()[:8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@pytest.mark.parametrize(
    ("amax", "codes"),
    [(4, (127,) * 4), (4.5, (127, 127, 127, 128)), (6, (127, 127, 127, 128)), (6.5, (127, 128, 127, 128)),
     (7, (127, 128, 128, 128))],
)  # fmt: skip
def test_each_mode_steps_up_where_it_should(amax, codes):
    assert tuple(quantize(block(amax), "fp4", mode=mode)[1].codes()[0] for mode in MODES) == codes


def test_floor_clips_and_rceil_does_not():
    assert dequantize(*quantize(block(7, 1), "fp4"))[:2].tolist() == [6, 1]
    assert dequantize(*quantize(block(7, 1), "fp4", mode="rceil"))[:2].tolist() == [8, 1]


@pytest.mark.parametrize(("scale_type", "nan"), [("e8m0", 255), ("e4m3", 127), ("e5m3", 255)])
def test_zero_nan_and_infinite_blocks(scale_type, nan, host_path):
    x = np.stack([block(-0.0), block(1, np.nan), block(1, -np.inf), block(6)])
    elements, scales = quantize(x, "fp4", scale_type=scale_type)
    assert scales.codes()[:3, 0].tolist() == [0, nan, nan]
    back = dequantize(elements, scales)
    assert np.isnan(back[1:3]).all() and back[[0, 3]].tobytes() == x[[0, 3]].tobytes()


def test_the_smallest_scale_is_not_zero(host_path):
    x = block(3 * 2.0**-127, 2.0**-128)
    elements, scales = quantize(x, "fp4")
    assert scales.codes().tolist() == [0] and np.array_equal(dequantize(elements, scales), x)


def test_other_scales_are_amax_over_the_largest_element():
    assert quantize(block(10), "fp4", scale_type="e4m3")[1].values().tolist() == [1.625]
    assert np.asarray(quantize(block(6 * 2.0**16), "fp4", scale_type="e5m3")[1]).tolist() == [2.0**16]


@pytest.mark.parametrize("dtype", QUANTIZED_TYPES)
def test_the_compiled_path_gives_the_definitions_bits(dtype, monkeypatch):
    monkeypatch.setattr(native, "COMPILED_FROM", 0)
    any_bits = np.random.default_rng(0).integers(0, 1 << 32, (64, 96)).astype(np.uint32).view(np.float32)
    x = np.concatenate([hard_values(1, (400, 96)), hard_values(2, (200, 96), 118), any_bits])
    sources = itertools.cycle((np.float32, np.float32, ml_dtypes.bfloat16, np.float32, np.float32, np.float32))
    cases = [(*rule, source, 32) for rule, source in zip(RULES, sources, strict=False)] + [(E4M3, None, np.float16, 16)]
    for scale_type, mode, source, size in cases:
        with np.errstate(all="ignore"):
            values = x.astype(source)
        got = quantize(values, dtype, 1, size, scale_type, mode)
        for packed, codes in zip(got, quantize_codes(values, dtype, 1, size, scale_type, mode), strict=True):
            assert np.array_equal(packed.codes(), codes), (scale_type, mode, source)


@pytest.mark.parametrize("shape", [(1, 1), (33, 70), (2, 3, 17, 64), (1100, 2100), (0, 32), (5, 0)])
def test_any_shape_axis_and_strides(shape, host_path):
    dtype = FP6 if len(shape) == 4 else FP4
    x = hard_values(3, shape)[..., ::-1, :] if np.prod(shape) < 1e5 else np.resize(hard_values(3, (99, 101)), shape)
    for axis, pair in zip((-1, -2), quantize(x, dtype, axis="both"), strict=True):
        for packed, codes in zip(pair, quantize_codes(x, dtype, axis, 32), strict=True):
            assert packed.shape == codes.shape and np.array_equal(packed.codes(), codes)
            assert packed.layout.is_plain and packed.layout.transposed == (axis == -2)
        if x.size < 1e5:
            assert np.array_equal(quantize(np.asfortranarray(x), dtype, x.ndim + axis)[0].data, pair[0].data)


@pytest.mark.parametrize(("axis", "size"), [(0, 16), (0, 32), (1, 16), (1, 32)])
def test_dequantize_finds_the_blocks_in_any_layout(axis, size):
    x = np.random.default_rng(4).standard_normal((70, 50))
    elements, scales = quantize(x, "fp8", axis, size, mode="rceil")
    back = dequantize(preSwizzle(elements, layouts.hipblaslt("fp8")), preSwizzle(scales, layouts.cublas_128x4()))
    assert back.dtype == np.float32 and 0 < np.abs(back - x).max() <= np.abs(x).max() / 16
    assert np.array_equal(dequantize(np.asarray(elements), scales.codes(), dtype=np.float64), back)


def test_float64_is_rounded_once():
    assert quantize(np.array([6, 2.5 + 2.0**-40]), "fp4")[0].values().tolist() == [6, 3]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dtype": "fp16"}, "cannot quantise to fp16"),
        ({"block": 64}, "16 or 32"),
        ({"axis": 0}, "last two axes"),
        ({"axis": "rows"}, "last two axes"),
        ({"mode": "flor"}, "did you mean 'floor'"),
        ({"scale_type": "e4m3", "mode": "ceil"}, "leave mode out"),
        ({"scale_type": "fp32"}, "no type of block scale"),
        ({"x": np.zeros((2, 32), np.uint8)}, "16 bits or more"),
        ({"x": ["a"]}, "array of numbers"),
    ],
)
def test_quantize_refuses(arguments, words):
    with pytest.raises(RollerError, match=words):
        quantize(**{"x": np.zeros((2, 2, 32), np.float32), "dtype": "fp4", **arguments})


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (64, 1), (1, 256)], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_dequantize_takes_the_scales_that_matmul_takes(block, batch):
    rng = np.random.default_rng(5)
    elements = rng.standard_normal((*batch, 130, 200)).astype(FP8.numpy)
    scales = rng.random((*batch, -(-130 // block[0]), -(-200 // block[1])), np.float32)
    expected = np.float32(elements) * scales.repeat(block[0], -2).repeat(block[1], -1)[..., :130, :200]
    assert np.array_equal(dequantize(elements, scales), expected)


def test_dequantize_refuses():
    elements = Packed(bytes(64), (2, 64), "fp4")
    with pytest.raises(RollerError, match=r"need scales of shape \(2, 2\) or \(2, 4\)"):
        dequantize(elements, np.zeros((2, 3), np.uint8))
    with pytest.raises(RollerError, match="do not tell their type"):
        dequantize(np.zeros((2, 32), np.uint8), np.zeros((2, 2), np.uint8))


@pytest.mark.oracle
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", MX_TYPES)
@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_bit_equal_to_torchao(dtype, mode, source):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    values = hard_values(5, (20000, 32), 60)
    if mode == "rceil":  # torchao's float32 log2 misses an amax a few ulps above a boundary, so keep 16 bits
        values = (values.view(np.uint32) & 0xFFFFFF00).view(np.float32)
    values[:2] = [[0.0], [-0.0]]
    x = torch.from_numpy(values).to(getattr(torch, source))
    theirs = {FP4: torch.float4_e2m1fn_x2, FP6: "fp6_e2m3", BF6: "fp6_e3m2", FP8: torch.float8_e4m3fn}
    their_scales, their_elements = to_mx(
        x, theirs.get(dtype, torch.float8_e5m2), 32, ScaleCalculationMode[mode.upper()]
    )
    elements, scales = quantize(x, dtype, mode=mode)
    assert np.array_equal(scales.data, their_scales.view(torch.uint8).ravel())
    ours = elements.codes() if dtype.bits == 6 else elements.data  # torchao leaves 6-bit codes one to a byte
    assert np.array_equal(ours.ravel(), their_elements.view(torch.uint8).ravel())
