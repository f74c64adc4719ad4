"""One layer of a real model as an MXFP4 GEMM: quantise its weights, pre-swizzle them, and multiply through a graph.

python examples/real_layer.py [MODEL or FILE.safetensors] [--tensor NAME] [--target gfx950]
"""

import argparse
import math
from pathlib import Path

import numpy as np
from safetensors import safe_open

import roller
from roller.ops import BlockScale, Command, SubTileTranspose, T_Mul, T_Store_Tiled, Tensor
from roller.testing import assert_close


def read_weights(model: str, name: str | None) -> tuple[str, np.ndarray]:
    """The named matrix, or else the first large one that is no embedding, as K x N."""
    path = min(Path(model).glob("model*.safetensors"), default=Path(model))  # of a folder, the first shard
    if not path.is_file():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(model, "model.safetensors"))
    with safe_open(path, "numpy") as file:
        stored = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  (it is no dict)
        shapes = {key: x.get_shape() for key, x in stored.items() if x.get_dtype() in ("F32", "F16", "BF16")}
        matrices = [key for key, shape in shapes.items() if len(shape) == 2]
        layers = [key for key in matrices if not any(word in key for word in ("embed", "wte", "wpe", "head"))]
        name = name or max(layers or matrices, key=lambda key: math.prod(shapes[key]), default=None)
        if name not in matrices:
            raise SystemExit(f"{path} has no unquantised matrix {name!r}; it has {', '.join(matrices[:8]) or 'none'}")
        weights = file.get_tensor(name).astype(np.float32)
    # GPT-2 stores its layers as inputs x outputs; torch.nn.Linear has them the other way round.
    return name, weights if ".c_" in name else weights.T


def mx_gemm() -> Command:
    cmd = Command()
    a = cmd.add(Tensor("A", "fp4", order="T"))
    scale_a = cmd.add(Tensor("scaleA", "e8m0", order="T"))
    b = cmd.add(SubTileTranspose(cmd.add(Tensor("B", "fp4", order="N")), (32, 16)))
    scale_b = cmd.add(SubTileTranspose(cmd.add(Tensor("scaleB", "e8m0", order="N")), (32, 8, 4)))
    product = cmd.add(T_Mul(cmd.add(BlockScale(a, scale_a, (1, 32))), cmd.add(BlockScale(b, scale_b, (32, 1)))))
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D", "fp32"))))
    return cmd


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--tensor", help="default: the largest matrix that is no embedding")
    parser.add_argument("--target", help="default: this machine's GPU, else an emulated gfx950")
    parser.add_argument("--rows", type=int, default=128, help="of the random activations")
    options = parser.parse_args()

    cmd = mx_gemm()
    name, weights = read_weights(options.model, options.tensor)
    x = np.random.default_rng(0).standard_normal((options.rows, len(weights)), dtype=np.float32)
    a, scale_a = roller.quantize(x, "fp4", axis=1)
    b, scale_b = roller.quantize(weights, "fp4", axis=0)
    inputs = {
        "A": a,
        "scaleA": scale_a,
        "B": roller.preSwizzle(b, cmd.layout("B")),
        "scaleB": roller.preSwizzle(scale_b, cmd.layout("scaleB")),
    }
    sizes = {"M": len(x), "N": weights.shape[1], "K": len(weights)}
    program = roller.compile(cmd, options.target, sizes=sizes)
    d = program(**inputs)
    assert_close(d, cmd, inputs, unit=program.variant.unit)

    print(f"{name} of {options.model}: M x N x K = {' x '.join(map(str, sizes.values()))}")
    print(f"ran on {program.device}, with {program.variant.main.instruction}")
    print(f"kernel against the float64 reference:    {relative_error(d, cmd.evaluate(**inputs)):.1e}")
    print(
        f"MXFP4 weights against the original ones: {relative_error(roller.dequantize(b, scale_b, axis=0), weights):.1%}"
    )
    print(f"result against the unquantised layer:    {relative_error(d, x @ weights):.1%}")


if __name__ == "__main__":
    main()
