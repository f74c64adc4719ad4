"""PyTorch on the CPU, where kernels run on the emulator. test_gpu.py has the rest."""

import copy
import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import roller
from roller import RollerError
from tests.lowering.gemms import gemm

torch = pytest.importorskip("torch")
from roller.torch import MXLinear  # noqa: E402


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(128, 32, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def layer(linear):
    return MXLinear.from_linear(linear)


@pytest.fixture(scope="module")
def x():
    return torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(1)).bfloat16()


def exact(layer, x):
    return torch.nn.functional.linear(x.double(), layer.dequantized().double(), layer.bias.double())


def assert_rounded(result, expected):
    torch.testing.assert_close(result.double(), expected, atol=1e-5, rtol=2**-8)


def test_tensors_go_in_and_come_out_with_their_narrow_types():
    values = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    (a, scale_a), (b, scale_b) = roller.quantize(values, "fp8"), roller.quantize(values, "fp4")

    def tensor(packed, dtype):
        return torch.tensor(packed.data).reshape(8, -1).view(dtype)

    scales = [tensor(each, torch.float8_e8m0fnu) for each in (scale_a, scale_b)]
    operands = tensor(a, torch.float8_e4m3fn), tensor(b, torch.float4_e2m1fn_x2).T, scales[0], scales[1].T
    d = roller.matmul(*operands, out_dtype=torch.bfloat16, accumulate="fp32")
    assert d.dtype == torch.bfloat16
    assert_rounded(d, torch.tensor(roller.dequantize(a, scale_a) @ roller.dequantize(b, scale_b).T).double())


def test_mx_linear_is_the_linear_layer_of_its_dequantised_weights(linear, layer, x):
    assert 0 < (layer.dequantized() - linear.weight).norm() / linear.weight.norm() < 0.2
    assert_rounded(layer(x), exact(layer, x))
    assert layer(x[:0]).shape == (0, 3, 32)
    with pytest.raises(RollerError, match="takes 128 features"):
        layer(x[..., :64])


def test_autocast_sets_the_type(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(input=x.float())
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, layer(x))


def test_what_is_no_linear_layer_or_tensor_is_refused(linear, layer, x):
    transposed = torch.nn.Module()  # as GPT-2's Conv1D, whose weight is in x out
    transposed.weight, transposed.bias = torch.ones(32, 32), None
    for other in (transposed, torch.nn.Sequential(linear), torch.nn.Conv1d(32, 32, 1), layer):
        with pytest.raises(RollerError, match=r"takes a torch\.nn\.Linear"):
            MXLinear.from_linear(other)
    with pytest.raises(RollerError, match="cannot quantise to bf16"):
        MXLinear.from_linear(linear, activations="bf16")
    with pytest.raises(RollerError, match="takes a torch tensor"):
        layer(x.float().numpy())


def test_activations_may_be_quantised_too(linear, x):
    layer = MXLinear.from_linear(linear, activations="fp4")
    assert_rounded(layer(x), exact(layer, torch.tensor(roller.dequantize(*roller.quantize(x, "fp4")))))


def test_a_state_dict_brings_its_type_and_layout(linear, layer, x):
    safetensors = pytest.importorskip("safetensors.torch")
    weight, scales = layer.packed()
    foreign = roller.preSwizzle(weight.T, roller.layouts.aiter_weight()).T, roller.preSwizzle(scales.T, "aiter_e8m0").T
    saved = safetensors.load(safetensors.save(torch.nn.Sequential(MXLinear(*foreign, layer.bias)).state_dict()))
    other = torch.nn.Sequential(MXLinear.from_linear(torch.nn.Linear(128, 32, dtype=torch.bfloat16), "fp8"))
    other.load_state_dict(saved)
    assert other[0].packed()[0].layout.name.startswith("aiter_weight")
    assert torch.equal(copy.deepcopy(other)[0].dequantized(), layer.dequantized())
    assert_rounded(other(x), exact(layer, x))
    with pytest.raises(RollerError, match="lacks mx_format"):
        other[0].load_state_dict(linear.state_dict())
    with pytest.raises(RollerError, match="maps 128 to 32"):
        MXLinear.from_linear(torch.nn.Linear(64, 32)).load_state_dict(layer.state_dict())


def test_the_ops_text_arguments_are_safe_to_paste_into_code(layer):
    weight, scales = layer.packed()
    named = roller.Packed(weight.data, weight.shape, weight.dtype, weight.layout.named("''')\n\\"))
    hostile = MXLinear(named, scales)
    assert re.fullmatch(r"[\w%,./~-]*", hostile._form)


def test_shards_hold_the_same_weights(layer):
    for dim in (0, 1):
        parts = [layer.shard(rank, 2, dim).dequantized() for rank in range(2)]
        assert torch.equal(torch.cat(parts, dim), layer.dequantized())
    with pytest.raises(RollerError, match="no part"):
        layer.shard(0, 8, dim=1)
    with pytest.raises(RollerError, match="dim is 0"):
        layer.shard(0, 2, dim=-1)


@pytest.mark.parametrize("block", [(32, 1), (16, 1), (128, 128), (512, 1)], ids=str)
@pytest.mark.parametrize("shape", [(240, 192), (256, 256), (48, 12)], ids=str)
def test_shards_are_right_or_refused(shape, block):
    rng = np.random.default_rng(0)
    scales = rng.random([-(-size // length) for size, length in zip(shape, block, strict=True)], np.float32)
    weights = rng.standard_normal(shape).astype(roller.ops.types.FP8.numpy)
    whole = MXLinear(roller.preSwizzle(weights, "plain"), roller.preSwizzle(scales, "plain"), torch.ones(shape[1]))
    for dim, ranks in itertools.product((0, 1), (1, 2, 4)):
        features, length = shape[1 - dim], block[1 - dim]
        if ranks > 1 and length < features and features % (ranks * length):
            with pytest.raises(RollerError, match="whole blocks"):
                whole.shard(0, ranks, dim)
            continue
        parts = [whole.shard(rank, ranks, dim) for rank in range(ranks)]
        assert torch.equal(torch.cat([part.dequantized() for part in parts], dim), whole.dequantized())
        assert parts[0].bias.data_ptr() != whole.bias.data_ptr()


def test_a_layer_takes_what_roller_loads(layer, x, tmp_path):
    roller.save(tmp_path / "layer", layer.state_dict())
    loaded = roller.load(tmp_path / "layer")
    other = MXLinear.from_linear(torch.nn.Linear(128, 32, dtype=torch.bfloat16), "fp8")
    other.load_state_dict(loaded)
    for each in (
        other,
        MXLinear(*layer.packed(), loaded["bias"]),
        MXLinear(*layer.packed(), np.asarray(loaded["bias"])),
    ):
        assert torch.equal(each(x), layer(x))


def test_attributes_may_be_set(linear, x):
    layer = MXLinear.from_linear(linear, block=16)
    layer.shard(0, 8, dim=1)
    layer.activations, layer.bias = "fp4", linear.bias
    assert torch.equal(layer(x), MXLinear.from_linear(linear, block=16, activations="fp4")(x))
    with pytest.raises(RollerError, match="whole blocks of 32"):
        layer.shard(0, 8, dim=1)


def test_a_layer_on_the_meta_device_takes_a_state_dict(layer, x):
    empty = MXLinear.from_linear(torch.nn.Linear(128, 32, device="meta"))
    assert empty.weight.is_meta and empty.weight.shape == layer.weight.shape
    assert empty.shard(1, 2, dim=1).weight.shape == layer.shard(1, 2, dim=1).weight.shape
    empty.load_state_dict(layer.state_dict(), assign=True)
    empty.weight = torch.nn.Parameter(empty.weight, requires_grad=False)
    assert torch.equal(empty(x), layer(x))


@pytest.mark.oracle
def test_make_fx_records_the_ops(layer, x):
    from torch.fx.experimental.proxy_tensor import make_fx

    def model(x):
        return roller.matmul(layer(x), torch.ones(32, 4, dtype=torch.bfloat16))

    assert torch.equal(make_fx(model)(x)(-x), model(-x))


def test_weights_that_their_scales_cannot_reach_are_refused(linear):
    MXLinear.from_linear(linear, "fp4", block=16, scale_type="e4m3")
    with pytest.raises(RollerError, match="outside the range of e4m3 scales"):
        MXLinear.from_linear(linear, "fp8", scale_type="e4m3")


@pytest.mark.oracle
def test_transposes_and_changing_numbers_stay_in_one_graph(x):
    def model(x, weight, scales, number):
        c = torch.ones(2, 3, len(scales))
        return roller.matmul(x, weight.T, number, scales.T, c=c, beta=1, out_dtype=roller.ops.types.BF16)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows, dtype, number in ((8, "fp4", 2.0), (8, "fp4", 3.0), (16, "fp4", 3.0), (24, "fp8", 0.5)):
        arguments = (x[0], *roller.quantize(torch.randn(rows, 128), dtype), number)
        assert torch.equal(compiled(*arguments), model(*arguments))


@pytest.mark.oracle
def test_what_cannot_be_traced_breaks_the_graph(x):
    program, ones = roller.compile(gemm("bf16")), torch.ones(4, 128, dtype=torch.bfloat16).T

    def without_tensors(elements, scales):  # a frame that the compiler skips
        return roller.matmul(elements, *roller.prepare(elements.T)[:1], scales, out_dtype="fp4")

    def model(x):
        elements, scales = roller.quantize(x * 2, "fp4")
        out = roller.matmul(x, ones, alpha=torch.tensor(2.0), out=torch.empty(3, 4))
        values = roller.dequantize(roller.preSwizzle(elements, "hipblaslt(fp4)")[:2], scales[:2])
        out += torch.from_numpy(np.asarray(elements).astype(np.float32))[:, :4]
        return out + program(A=x, B=ones) + program.bind(B=ones)(A=x), values, without_tensors(elements, scales)

    for got, expected in zip(torch.compile(model, backend="aot_eager")(x[0]), model(x[0]), strict=True):
        assert np.array_equal(got, expected)


@pytest.mark.oracle
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(layer, x, backend):
    def model(x, weight, scales):
        return layer(x).relu(), roller.matmul(x[0], weight, 0.5, scales, alpha=2.0, out_dtype="bf16")

    compiled, (weight, scales) = torch.compile(model, fullgraph=True, backend=backend), layer.packed()
    other = roller.preSwizzle(weight.T, roller.layouts.aiter_weight()).T
    for arguments in ((x, weight, scales), (x[:, :2], weight, scales), (x, other, scales)):
        for got, expected in zip(compiled(*arguments), model(*arguments), strict=True):
            assert torch.equal(got, expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.compile(layer, fullgraph=True, backend=backend)(x.float()), layer(x))


def rank_of_two(rank, rendezvous, layer, x, device):
    import torch.distributed as ranks

    ranks.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    layer, x = layer.to(device).float(), x.to(device).float()
    columns = [torch.empty(*x.shape[:-1], layer.out_features // 2) for _ in range(2)]
    ranks.all_gather(columns, layer.shard(rank, 2, dim=0)(x).cpu())
    ranks.all_reduce(summed := layer.shard(rank, 2, dim=1)(x.chunk(2, -1)[rank]).cpu())
    ranks.destroy_process_group()
    for result in (torch.cat(columns, -1), summed):
        torch.testing.assert_close(result, layer(x).cpu(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.oracle), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_layer_sharded_over_two_ranks_matches_the_whole(layer, x, device, tmp_path):
    torch.multiprocessing.spawn(rank_of_two, (tmp_path / "rendezvous", layer, x, device), nprocs=2)


@pytest.mark.parametrize("activations", [None, "fp4"])
def test_after_the_manuals_warm_up_no_number_of_rows_compiles(linear, activations, monkeypatch):
    layer = MXLinear.from_linear(linear, activations=activations)
    x = torch.randn(72, 128, generator=torch.Generator().manual_seed(2)).bfloat16()
    for rows in (1, *range(8, len(x) + 1, 8)):
        layer(x[:rows])
    monkeypatch.setattr("roller.variant_cache.launchable", lambda *_: pytest.fail("a new variant was needed"))
    whole = layer(x)
    for rows in range(2, len(x), 5):
        torch.testing.assert_close(layer(x[:rows]), whole[:rows])


def stored(array):
    return roller.Packed(array, array.shape, array.dtype)


def test_blocks_that_look_transposed_are_confirmed_once():
    weight, scales = stored(np.ones((1024, 16), ml_dtypes.float8_e4m3fn)), stored(np.ones((8, 1), np.float32))
    part = MXLinear(weight, scales).shard(0, 2)  # 8 outputs, and 8 scales along the inputs
    with pytest.raises(RollerError, match="pass block="):
        MXLinear(*part.packed())
    with pytest.raises(RollerError, match="blocks of 128 inputs"):
        MXLinear(*part.packed(), block=32)
    for each in (part, MXLinear(*part.packed(), block=128)):
        assert (each(torch.ones(1, 1024)) == 1024).all() and (each.dequantized() == 1).all()


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_tensors_single_scale_has_any_shape(shape):
    weight, scale = np.ones((64, 16), ml_dtypes.float8_e4m3fn), np.full(shape, 0.5, np.float32)
    assert (roller.dequantize(weight, scale) == 0.5).all()
    for parts in ((stored(weight), stored(scale)), roller.prepare(weight, scale)):
        part = MXLinear(*parts).shard(1, 2)
        assert (part(torch.ones(1, 64)) == 32).all() and (part.dequantized() == 0.5).all()


def test_tied_layers_load(layer, x, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    other = MXLinear.from_linear(torch.nn.Linear(128, 32, dtype=torch.bfloat16), "fp8")
    safetensors.save_model(torch.nn.Sequential(layer, layer), tmp_path / "file")
    safetensors.load_model(torch.nn.Sequential(other, other), tmp_path / "file")
    assert torch.equal(other(x), layer(x))


def test_a_tensor_that_wraps_others_is_refused():
    wrapper = torch.nested.as_nested_tensor([torch.ones(2, 32)], layout=torch.jagged)
    for call in (lambda: roller.quantize(wrapper, "fp4"), lambda: roller.matmul(wrapper, torch.ones(32, 8))):
        with pytest.raises(RollerError, match="wraps other tensors"):
            call()
