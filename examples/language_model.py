"""Swaps a language model's linear layers for MXLinear, and compares it with the same model on dequantised weights.

python examples/language_model.py [MODEL or FOLDER] [--weights fp8] [--prompt TEXT]

It takes models that are built as Llama is, with their blocks in `model.layers`.
With no GPU the layers run on the emulator, so only the first block's are swapped and no text is generated.
"""

import argparse
import copy

import torch

from roller.torch import MXLinear


def swap_linear_layers(module: torch.nn.Module, dtype: str, twin: torch.nn.Module | None = None) -> int:
    """Returns how many there were. The same layers of `twin` get the values that the new weights stand for."""
    linear = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)]
    for name, layer in linear:
        module.set_submodule(name, quantized := MXLinear.from_linear(layer, dtype))
        if twin is not None:
            twin.get_submodule(name).weight.data.copy_(quantized.dequantized())
    return len(linear)


def captured(function, *arguments):
    """The result of `function`, from a replay of its CUDA graph."""
    function(*arguments)  # compiles the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function(*arguments)
    result.zero_()
    graph.replay()
    return result.clone()


@torch.no_grad()
def logit_errors(model, twin, tokens, backend: str = "inductor") -> dict[str, float]:
    """The norm of the logits' difference from the twin's, over their norm, for each way of running the model."""
    length = tokens.shape[1]
    # A ready-made mask keeps the model from reading values back to the host, which no graph can hold.
    causal = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).tril()

    def logits(tokens, of=model):
        return of(tokens, attention_mask=causal, use_cache=False).logits

    results = {"eager": logits(tokens)}
    if tokens.is_cuda:
        results["compiled"] = torch.compile(logits, fullgraph=True, backend=backend)(tokens)
        results["captured"] = captured(logits, tokens)
    expected = logits(tokens, twin).float()
    return {way: float((got.float() - expected).norm() / expected.norm()) for way, got in results.items()}


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="fp4", help="the MX element type")
    parser.add_argument("--prompt", default="The capital of France is")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device).eval()
    if "model.layers" not in dict(model.named_modules()):
        raise SystemExit(f"{options.model} has no model.layers: this example takes models that are built as Llama is")
    twin = copy.deepcopy(model)
    blocks = "model.layers" if device == "cuda" else "model.layers.0"
    count = swap_linear_layers(model.get_submodule(blocks), options.weights, twin.get_submodule(blocks))
    print(
        f"{count} linear layers now hold MX {options.weights}, on {'the GPU' if device == 'cuda' else 'the emulator'}"
    )
    for way, error in logit_errors(model, twin, tokens).items():
        print(f"{way:9} logits differ from the dequantised model's by {error:.1e} of their norm")
    if device == "cuda":
        print(tokenizer.decode(model.generate(tokens, max_new_tokens=30, do_sample=False)[0]))


if __name__ == "__main__":
    main()
