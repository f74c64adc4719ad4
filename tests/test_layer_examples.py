import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import roller
from examples import bias_gelu, gpt_oss_experts, swiglu_mlp
from roller.ops import BlockQuantize, E_Exp, T_Mul
from roller.testing import assert_fused

pytestmark = pytest.mark.targets("gfx950", "sm_90a")


@pytest.mark.parametrize("example", [bias_gelu, swiglu_mlp], ids=["bias_gelu", "swiglu_mlp"])
def test_a_layer_matches_numpy(target, example, capsys):
    example.main(target)
    assert target in capsys.readouterr().out


def test_the_mlps_first_kernel_gates_and_quantises():
    program = roller.compile(swiglu_mlp.swiglu_mlp(), "gfx950", sizes={"M": 16, "N": 64, "K": 64})
    gate, up, _ = (tag for tag, op in enumerate(program.command.operations) if isinstance(op, T_Mul))
    assert_fused(program, gate, up, E_Exp, BlockQuantize)
    assert len(program.kernels) == 2


def test_gpt_oss_experts_run(target, monkeypatch, capsys):
    pytest.importorskip("safetensors")
    monkeypatch.setattr(sys, "argv", ["gpt_oss_experts", "--target", target])
    gpt_oss_experts.main()
    assert f"4 of 8 experts match the reference, on {target}" in capsys.readouterr().out


@pytest.mark.oracle
def test_gpt_oss_experts_match_transformers(target, tmp_path):
    import torch
    from safetensors.torch import load_file
    from transformers import GptOssConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    path = gpt_oss_experts.write_random_checkpoint(tmp_path / "layer")
    stored = {name.rpartition(".")[2]: x for name, x in load_file(path).items()}
    theirs = GptOssMLP(GptOssConfig(hidden_size=96, intermediate_size=96, num_local_experts=8)).requires_grad_(False)
    torch.manual_seed(0)
    theirs.router.weight.normal_(std=0.1)
    for name in ("gate_up_proj", "down_proj"):
        weights = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
        getattr(theirs.experts, name).copy_(weights)
        getattr(theirs.experts, f"{name}_bias").copy_(stored[f"{name}_bias"])
    x = torch.randn(23, 96).bfloat16().float()
    assert ((x @ theirs.experts.gate_up_proj).abs() > gpt_oss_experts.LIMIT).float().mean() > 0.05  # the clamps matter

    routing = gpt_oss_experts.route(theirs.router(x)[0].numpy())
    program = roller.compile(gpt_oss_experts.experts_layer(), target)
    y = program(X=x.numpy().astype(bfloat16), **routing, **gpt_oss_experts.load_experts(path, 0))
    expected = theirs(x[None])[0][0].numpy()
    assert np.linalg.norm(y.astype(float) - expected) < 2**-8 * np.linalg.norm(expected)
