"""The kernels behind preSwizzle and quantize give the host's bytes: on each target, and on device arrays."""

import numpy as np
import pytest

from roller import Layout, Packed, dequantize, layouts, preSwizzle, quantize
from roller.data import as_packed, device, recall
from roller.data.quantizer import Format
from roller.ops.layout_text import as_layout
from roller.ops.quantization import block_shape
from roller.ops.types import BF6, BF8, BF16, E4M3, E5M3, E8M0, FP4, FP6, FP8, FP16, FP32, UINT8
from roller.prepare import layouts_for
from roller.program import Program
from roller.testing.layouts import random_layout
from tests.data_tests.models import random_codes
from tests.data_tests.test_quantize import hard_values

pytestmark = pytest.mark.targets("gfx950", "sm_90a")

CONVERSIONS = [
    ("plain", "gfx950_scales", E8M0, (50, 13)),
    ("plain", "te_gfx1250_scales(True)", UINT8, (5, 18)),
    ("plain", "aiter_gate_up_scales", UINT8, (2, 2, 64, 12)),
    ("plain(N)", "hipblaslt(fp16)", FP16, (129, 129)),
    ("plain", "aiter_weight", FP4, (32, 128)),
    ("plain(N)", "hipblaslt(fp4)", FP4, (33, 45)),
    ("aiter_e8m0", "plain", E8M0, (100, 10)),
    ("ck_flatmm_weight(fp6)", "plain(N)", FP6, (18, 128)),
    ("plain(N)", layouts_for("sm_90a", FP6)[0], FP6, (96, 70)),
    ("plain", random_layout(3), FP32, (40, 30)),
    (random_layout(4, 2), random_layout(5, 2), FP4, (37, 50)),
    ("plain", Layout((3,), (5,), (2, 0, 3, 1), 7).then(Layout((4,), (), (0, 2, 1), 9)), BF16, (7, 9)),
]
FORMATS = [
    (FP32, Format(FP4, 32, E8M0, None), (-1, -2), (70, 99)),
    (BF16, Format(FP8, 32, E8M0, "rceil"), (-1,), (2, 40, 128)),
    (FP32, Format(FP6, 16, E8M0, "even"), (-2,), (50, 33)),
    (FP32, Format(BF6, 32, E8M0, "ceil"), (-1,), (64, 70)),
    (FP16, Format(FP4, 16, E4M3, None), (-1,), (64, 64)),
    (FP32, Format(BF8, 32, E5M3, None), (-1,), (64, 64)),
]
conversions = pytest.mark.parametrize(("old", "new", "dtype", "shape"), CONVERSIONS, ids=lambda x: str(x)[:24])
formats = pytest.mark.parametrize(("source", "form", "axes", "shape"), FORMATS, ids=lambda x: str(x)[:24])


def stored(layout, dtype, shape):
    return preSwizzle(random_codes(0, shape, dtype).view(dtype.numpy), layout)


def values(source, shape):
    x = hard_values(0, shape, 4 if source is FP16 else 60)
    x[..., 0, :] = 0
    x[..., 1, :] = np.linspace(-1, 1, shape[-1]) * 2.0**-125
    x[..., 2, 3], x[..., 20, 5] = np.nan, -np.inf
    return x.astype(source.numpy)


def assert_same(got, expected):
    assert (got.shape, got.dtype, got.layout) == (expected.shape, expected.dtype, expected.layout)
    stored = got.to("cpu").data
    if got.dtype is BF8:  # it has several NaN codes, and GPUs differ in which one a conversion gives
        stored = BF8.encode(BF8.decode(stored))
    np.testing.assert_array_equal(stored, expected.data)


@conversions
def test_the_copy_command(target, old, new, dtype, shape):
    source = stored(old, dtype, shape)
    assert_same(device.copying(source, as_layout(new), target=target)(source.data)[0], preSwizzle(source, new))


def test_the_copy_command_takes_a_window(target):
    source = stored("aiter_weight", FP4, (64, 256))
    (shard,) = device.copying(source, source.layout, (range(16, 48), range(64, 192)), target)(source.data)
    assert_same(shard, source[16:48, 64:192])


@formats
def test_the_quantize_command(target, source, form, axes, shape):
    x = values(source, shape)
    packed = as_packed(x)
    on_host = [p for axis in axes for p in quantize(x, form.dtype, axis, form.block, form.scale_type, form.mode)]
    for got, expected in zip(device.quantizing(packed, form, axes, target)(packed.data), on_host, strict=True):
        assert_same(got, expected)


def test_a_repeated_call_passes_the_same_arguments_without_checking_again(monkeypatch):
    torch, calls, checks = pytest.importorskip("torch"), [], []
    monkeypatch.setattr(recall, "_calls", {})
    monkeypatch.setattr(device, "_target", lambda packed: checks.append(packed) or "sm_90a")
    monkeypatch.setattr(Program, "__call__", lambda _, **arguments: calls.append(repr(arguments)))
    monkeypatch.setattr(Program, "find_plan", lambda *_: (None, []))
    x = torch.empty(2, 64, 128, dtype=torch.bfloat16, device="meta")
    for call in (lambda x: preSwizzle(x, "hipblaslt(bf16)"), lambda x: quantize(x, "fp4", "both")):
        checks.clear()
        assert repr(call(x)) == repr(call(x.clone())) and calls[-1] == calls[-2] and len(checks) == 1
        call(x.mT.contiguous().mT)
        call(x[:1])
        assert len(set(calls[-3:])) == len(checks) == 3


@pytest.mark.parametrize(("dtype", "axis", "shape"), [(FP4, -1, (2, 2, 20, 70)), (FP8, -2, (70, 40))], ids=str)
def test_the_dequantize_command(target, dtype, axis, shape):
    elements, scales = quantize(hard_values(0, shape), dtype, axis)
    got = device.dequantize(elements, preSwizzle(scales, "gfx950_scales"), block_shape(axis, 32), FP32, target)
    np.testing.assert_array_equal(got, dequantize(elements, scales))


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs torch with a GPU")
    return module


@pytest.mark.gpu
@conversions
def test_preswizzle_stays_on_the_device(torch, old, new, dtype, shape):
    source = stored(old, dtype, shape)
    got = preSwizzle(source.to("cuda"), new)
    assert got.data.is_cuda
    assert_same(got, preSwizzle(source, new))


@pytest.mark.gpu
@formats
def test_quantize_stays_on_the_device(torch, source, form, axes, shape):
    x = values(source, shape)
    tensor = torch.from_numpy(x.view(source.code_dtype)).view(getattr(torch, source.numpy.name)).cuda()
    for axis in axes:
        for on_device in (tensor, tensor.clone(), tensor.mT.contiguous().mT):
            pairs = (quantize(v, form.dtype, axis, form.block, form.scale_type, form.mode) for v in (on_device, x))
            for got, expected in zip(*pairs, strict=True):
                assert got.data.is_cuda
                assert_same(got, expected)


@pytest.mark.gpu
def test_torch_tensors_of_any_strides_and_their_shards(torch):
    raw = random_codes(1, (64, 160), UINT8)
    tensor = torch.from_numpy(raw).cuda()[:, 16:144]
    expected = preSwizzle(raw[:, 16:144], layouts.aiter_weight(), FP4)
    got = preSwizzle(tensor.view(torch.float4_e2m1fn_x2), layouts.aiter_weight())
    assert_same(got, expected)
    assert_same(preSwizzle(tensor.T, layouts.aiter_weight().T, FP4), expected.T)
    assert_same(Packed(got.data.view(64, 128), (64, 256), FP4, got.layout), expected)
    for key in (np.s_[32:], np.s_[:, 64:128], np.s_[3:20, 1::3], np.s_[:0]):
        assert got[key].data.is_cuda
        assert_same(got[key], expected[key])
    np.testing.assert_array_equal(got.codes(), expected.codes())
    scales = 120 + raw[:, :8] % 16
    np.testing.assert_array_equal(dequantize(got, torch.from_numpy(scales).cuda()).cpu(), dequantize(expected, scales))


@pytest.mark.gpu
def test_repeated_calls_follow_the_address_and_its_alignment(torch):
    memory = torch.randn(40 * 128 + 64, device="cuda").bfloat16()
    for start in (1, 0, 8, 3, 64):
        x = memory[start : start + 40 * 128].view(40, 128)
        for got, expected in zip(quantize(x, "fp4"), quantize(x.cpu(), "fp4"), strict=True):
            assert_same(got, expected)
        assert_same(preSwizzle(x, "hipblaslt(bf16)"), preSwizzle(x.cpu(), "hipblaslt(bf16)"))
