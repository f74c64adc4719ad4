"""A SwiGLU MLP as one Command. The first product's epilogue gates and quantises to MXFP4, ready for the second.

python examples/swiglu_mlp.py [TARGET]
"""

import sys

import numpy as np
from ml_dtypes import bfloat16

import roller
from roller.ops import BlockQuantize, BlockScale, Command, T_Store_Tiled, Tensor, silu


def swiglu_mlp() -> Command:
    cmd = Command()

    def weights(name: str):
        data, scales = cmd.add(Tensor(name, "fp4", order="N")), cmd.add(Tensor(f"{name}_scales", "e8m0", order="N"))
        return cmd.add(BlockScale(data, scales, (32, 1)))

    x = cmd.add(Tensor("X", "bf16"))
    hidden = cmd.add(BlockQuantize(silu(x @ weights("gate")) * (x @ weights("up")), "fp4"))
    y = cmd.add(BlockScale(hidden, hidden.scales, (1, 32))) @ weights("down")
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("Y", "bf16"))))
    return cmd


def main(target: str | None = None) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((70, 128)).astype(bfloat16)
    stored, w = {}, {}
    for name, (k, n) in {"gate": (128, 192), "up": (128, 192), "down": (192, 128)}.items():
        stored[name], stored[f"{name}_scales"] = roller.quantize(rng.standard_normal((k, n)) / k**0.5, "fp4", axis=0)
        w[name] = roller.dequantize(stored[name], stored[f"{name}_scales"]).astype(float)

    mlp = roller.compile(swiglu_mlp(), target).bind(**stored)
    y = mlp(X=x).astype(float)

    gate, up = x.astype(float) @ w["gate"], x.astype(float) @ w["up"]
    expected = roller.dequantize(*roller.quantize(gate / (1 + np.exp(-gate)) * up, "fp4")) @ w["down"]
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    assert error < 2**-8, error  # Y's own rounding
    print(f"relative error against NumPy: {error:.1e}, on {mlp.program.device}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
