import re
import sys

import numpy as np
import pytest


@pytest.mark.parametrize("given", ["model-00001-of-00002.safetensors", "."])
def test_real_layer(tmp_path, monkeypatch, capsys, given):
    safetensors = pytest.importorskip("safetensors.numpy")
    from examples import real_layer

    weights = np.random.default_rng(0).standard_normal((40, 96)).astype(np.float16)
    others = {"embed.weight": np.ones((99, 99), np.float32), "packed.weight": np.ones((99, 99), np.uint8)}
    safetensors.save_file(others | {"up.weight": weights}, tmp_path / "model-00001-of-00002.safetensors")
    monkeypatch.setattr(sys, "argv", ["real_layer", str(tmp_path / given), "--rows", "33"])
    real_layer.main()
    printed = capsys.readouterr().out
    assert "up.weight" in printed
    assert "33 x 40 x 96" in printed
    assert 8 < float(re.search(r"original ones: (.*)%", printed)[1]) < 15


@pytest.mark.oracle
def test_language_model_on_the_emulator():
    import copy

    import torch
    import transformers

    from examples.language_model import logit_errors, swap_linear_layers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=99)).eval()
    original, twin, tokens = copy.deepcopy(model), copy.deepcopy(model), torch.randint(99, (1, 5))
    assert swap_linear_layers(model.model.layers, "fp4", twin.model.layers) == 7
    assert logit_errors(model, twin, tokens)["eager"] < 1e-5 < 1e-2 < logit_errors(model, original, tokens)["eager"]
