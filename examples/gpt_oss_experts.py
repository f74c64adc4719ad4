"""gpt-oss's mixture-of-experts layer as one Command, on weights as its checkpoints store them.

python examples/gpt_oss_experts.py [FILE.safetensors] [--layer 0] [--target gfx950]

With no file it writes a small random one in the same format. The routing is random.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import roller
from roller.ops import BlockScale, Command, E_Cvt, Gather, T_Mul, T_Store_Tiled, Tensor, clamp, minimum, sigmoid
from roller.testing import assert_close

TOP_K, ALPHA, LIMIT = 4, 1.702, 7.0
PARTS = [f"{proj}_{part}" for proj in ("gate_up_proj", "down_proj") for part in ("blocks", "scales", "bias")]


def experts_layer() -> Command:
    cmd = Command()
    tokens, offsets, rows = (cmd.add(Tensor(name, "int32")) for name in ("tokens", "offsets", "rows"))

    def project(x, name: str):
        blocks = cmd.add(Tensor(f"{name}_blocks", "fp4", order="N", batch=True))
        scales = cmd.add(Tensor(f"{name}_scales", "e8m0", order="N", batch=True))
        bias = cmd.add(Tensor(f"{name}_bias", "bf16", batch=True))
        return cmd.add(T_Mul(x, cmd.add(BlockScale(blocks, scales, (32, 1))), groups=offsets)) + bias

    both = project(cmd.add(Gather(cmd.add(Tensor("X", "bf16")), tokens)), "gate_up_proj")
    gate, up = minimum(both[:, 0::2], LIMIT), clamp(both[:, 1::2], -LIMIT, LIMIT)
    hidden = cmd.add(E_Cvt(gate * sigmoid(ALPHA * gate) * (up + 1), "bf16"))
    by_token = cmd.add(Gather(project(hidden, "down_proj"), rows))
    shares = cmd.add(Tensor("shares", "fp32", sizes=(None, TOP_K)))
    first, *others = (by_token[k::TOP_K, :] * shares[:, k : k + 1] for k in range(TOP_K))
    cmd.add(T_Store_Tiled(sum(others, first), cmd.add(Tensor("Y", "bf16"))))
    return cmd


def load_experts(path: Path, layer: int) -> dict:
    """Blocks and scales come as experts x N x K, which is K x N in column-major order: no byte moves."""
    tensors = roller.load(path, [f"model.layers.{layer}.mlp.experts.{part}" for part in PARTS])
    return {part: x if part.endswith("bias") else x.T for part, x in zip(PARTS, tensors.values(), strict=True)}


def route(logits: np.ndarray) -> dict:
    """Sorts each token's best experts into groups of rows. `rows` leads back."""
    chosen = np.argsort(-logits, axis=1)[:, :TOP_K]
    shares = np.exp(np.take_along_axis(logits, chosen, 1) - logits.max(1, keepdims=True))
    order = np.argsort(chosen.ravel(), kind="stable")
    offsets = np.searchsorted(chosen.ravel()[order], np.arange(logits.shape[1] + 1))
    indices = {"tokens": order // TOP_K, "offsets": offsets, "rows": np.argsort(order)}
    shares = (shares / shares.sum(1, keepdims=True)).astype(np.float32)
    return {name: x.astype(np.int32) for name, x in indices.items()} | {"shares": shares}


def write_random_checkpoint(path: Path, experts: int = 8, width: int = 96) -> Path:
    from safetensors.numpy import save_file

    rng, tensors = np.random.default_rng(0), {}
    for name, n in (("gate_up_proj", 2 * width), ("down_proj", width)):
        tensors[f"{name}_blocks"] = rng.integers(0, 256, (experts, n, width // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = rng.integers(122, 126, (experts, n, width // 32), np.uint8)
        tensors[f"{name}_bias"] = rng.standard_normal((experts, n)).astype(bfloat16)
    save_file({f"model.layers.0.mlp.experts.{name}": x for name, x in tensors.items()}, path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--target", help="default: this machine's GPU, else an emulated gfx950")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        weights = load_experts(options.file or write_random_checkpoint(Path(folder) / "layer"), options.layer)

    experts, width = weights["down_proj_bias"].shape
    rng = np.random.default_rng(0)
    x = rng.standard_normal((11, width)).astype(bfloat16)
    inputs = {"X": x, **route(rng.standard_normal((len(x), experts))), **weights}
    program = roller.compile(experts_layer(), options.target)
    assert_close(program(**inputs), program.command, inputs, unit=program.variant_of(**inputs).unit)
    print(f"{len(x)} tokens through {TOP_K} of {experts} experts match the reference, on {program.device}")


if __name__ == "__main__":
    main()
