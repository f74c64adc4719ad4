"""gelu(x @ w + bias) with bf16 activations and MXFP4 weights. The bias and the activation fuse into the product.

python examples/bias_gelu.py [TARGET]
"""

import sys

import numpy as np
from ml_dtypes import bfloat16

import roller
from roller.ops import BlockScale, Command, SubTileTranspose, T_Store_Tiled, Tensor, gelu


def bias_gelu(w: np.ndarray, bias: np.ndarray, target: str | None = None):
    """The layer for K x N weights, as a function of X."""
    weights, scales = roller.prepare(*roller.quantize(w, "fp4", axis=0), target)

    cmd = Command()
    x = cmd.add(Tensor("X", "bf16"))
    b = cmd.add(SubTileTranspose(cmd.add(Tensor("W", "fp4", order="N")), weights.layout))
    b_scales = cmd.add(SubTileTranspose(cmd.add(Tensor("scales", "e8m0", order="N")), scales.layout))
    y = gelu(x @ cmd.add(BlockScale(b, b_scales, (32, 1))) + cmd.add(Tensor("bias", "fp32", sizes=(1, None))))
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("Y", "bf16"))))
    return roller.compile(cmd, target).bind(W=weights, scales=scales, bias=bias)


def main(target: str | None = None) -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((50, 320)).astype(bfloat16)
    w, bias = rng.standard_normal((320, 200), np.float32) / 18, rng.standard_normal(200, np.float32)

    layer = bias_gelu(w, bias, target)
    y = layer(X=x)

    h = x.astype(float) @ roller.dequantize(*roller.quantize(w, "fp4", axis=0)) + bias
    expected = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
    np.testing.assert_allclose(y.astype(float), expected, rtol=2**-8, atol=1e-5)
    print(f"{y.shape[0]} x {y.shape[1]} results match NumPy, on {layer.program.device}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
