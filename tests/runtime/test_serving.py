"""What happens to a model server between calls: errors, offloading and reloading."""

import shutil

import numpy as np
import pytest

import roller
from roller.runtime import DeviceError
from roller.runtime.cuda import EncodedTensorMap
from tests.graph.graphs import gemm
from tests.runtime import interpreted_cuda, stand_in


def a_call_that_stops_between_its_kernels_harms_no_later_one(torch, driver):
    a, b = (torch.randint(-3, 4, (rows, 1024)).bfloat16() for rows in (4, 64))
    x = np.random.default_rng(0).standard_normal((72, 128), np.float32)
    x[:, :32] *= 2.0**-8  # so that the first kernel raises a flag
    elements, scales = (packed.to(torch.device("cpu:0")) for packed in roller.quantize(x, "fp4"))
    driver.after_launch = lambda: driver.failures.update(LaunchKernelEx=stand_in.OUT_OF_MEMORY)
    with pytest.raises(DeviceError, match="launching"):
        roller.matmul(elements, elements.T, scales, scales.T, rewrite_operands=True)
    driver.after_launch = lambda: None
    assert torch.equal(roller.matmul(a, b.T, split_k=4), a.float() @ b.float().T)


def an_interrupt_while_addresses_are_patched_harms_no_later_call(torch, driver):
    a, ones, twos = (torch.full((64, 64), value).bfloat16() for value in (1, 1, 2))
    point_at = EncodedTensorMap.point_at

    def interrupted(tensor_map, address):
        before = tensor_map.address
        point_at(tensor_map, address)
        tensor_map.address = before
        raise KeyboardInterrupt

    roller.matmul(a, ones.T)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EncodedTensorMap, "point_at", interrupted)
        with pytest.raises(KeyboardInterrupt):
            roller.matmul(a, twos.T)
    assert (roller.matmul(a, ones.T) == 64).all()


def a_repeated_preswizzle_pads_as_the_first_did(torch, driver):
    scales = torch.rand(5, 4)
    first, second = (roller.preSwizzle(scales, "aiter_gfx1250_scales").data for _ in range(2))
    assert (second.dtype, second.tolist()) == (torch.uint8, first.tolist())


def weights_may_be_offloaded(torch, driver):
    a, program = torch.ones(4, 64).bfloat16(), roller.compile(gemm("bf16"))
    weight = torch.nn.Parameter(torch.ones(64 * 64).bfloat16().view(torch.uint8), requires_grad=False)
    given = {"A": a, "B": roller.Packed(weight, (64, 64), "bf16").T, "alpha": 1, "beta": 0}
    bound, memory = program.bind(**given), torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage())
    weight.data = weight.data.clone()
    assert not memory.expired()
    assert (bound() == 64).all()

    driver.on_host.add(weight.data_ptr())
    blocks = []
    driver.after_launch = lambda: blocks.append(len(driver.blocks))
    assert (program(**given) == 64).all()
    assert blocks[-1] > len(driver.blocks)  # it was copied to the device for the call
    driver.on_host.clear()

    plain, weight.data = torch.ones(64, 64).bfloat16().T, weight.data.clone()
    program(**given | {"B": plain})
    for b, freed in ((given["B"], weight), (plain, plain)):
        freed.untyped_storage().resize_(0)
        with pytest.raises(roller.RollerError, match="B has no memory"):
            program(**given | {"B": b})


def a_layer_may_be_assigned_strided_weights(torch, driver):
    from roller.torch import MXLinear

    layer, x = MXLinear.from_linear(torch.nn.Linear(128, 32)), torch.randn(3, 128).bfloat16()
    before, saved = layer(x), layer.state_dict()
    for name in ("weight", "weight_scale"):
        saved[name] = torch.stack([saved[name], 0 * saved[name]], 1)[:, 0]
    layer.load_state_dict(saved, assign=True)
    assert torch.equal(layer(x), before)


def a_shard_keeps_only_its_own_memory(torch, driver):
    from roller.torch import MXLinear

    for part in MXLinear.from_linear(torch.nn.Linear(64, 256)).shard(1, 4).buffers():
        assert part.untyped_storage().nbytes() == part.nbytes


def a_remembered_call_still_notices_unusual_tensors(torch, driver):
    x, scales = torch.ones(4, 32), torch.full((4, 4), 2.0)
    elements, _ = roller.quantize(x, "fp8")
    assert torch.equal(roller.dequantize(elements, scales[:1, 3]), 2 * torch.tensor(elements.values()).float())
    assert (roller.dequantize(*roller.quantize(torch._neg_view(x), "fp8")) == -1).all()
    roller.matmul(x, x.T)
    with pytest.raises(roller.RollerError, match="resolve_neg"):
        roller.matmul(torch._neg_view(x), x.T)
    freed = torch.ones(4, 32)
    freed.untyped_storage().resize_(0)
    with pytest.raises(roller.RollerError, match="has no memory"):
        roller.quantize(freed, "fp8")


def serve(folder):
    torch, driver = interpreted_cuda.start(folder)
    torch.manual_seed(0)
    for story in (
        a_call_that_stops_between_its_kernels_harms_no_later_one,
        an_interrupt_while_addresses_are_patched_harms_no_later_call,
        a_repeated_preswizzle_pads_as_the_first_did,
        weights_may_be_offloaded,
        a_layer_may_be_assigned_strided_weights,
        a_shard_keeps_only_its_own_memory,
        a_remembered_call_still_notices_unusual_tensors,
    ):
        story(torch, driver)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to build the stand-in")
def test_serving(tmp_path):
    """In one process, since starting torch takes longer than all of them."""
    for module in ("cuda.bindings", "torch"):
        pytest.importorskip(module)
    stand_in.run_alone("tests.runtime.test_serving", "serve", tmp_path)
