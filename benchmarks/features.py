"""Times each feature on a GPU, on sizes that no default was fitted to, to find the slow corners.

python -m benchmarks.features [--sizes small large tenfold] [--only NAME ...]

Calls are eager, so small ones show host time. Results are not checked here: the GPU tests do that.
"""

import argparse
import time
from functools import partial

import torch

import roller
from benchmarks.sizes import SIZES
from examples.swiglu_mlp import swiglu_mlp
from roller.ops import Command, T_Store_Tiled, Tensor, gelu
from roller.torch import MXLinear

TIMED_SECONDS = 0.02
matmul = partial(roller.matmul, out_dtype=torch.bfloat16)


def scaled(x, w, a, b, prepare=roller.prepare, **form):
    a, scale_a = roller.quantize(x, a, **form) if a else (x, None)
    b, scale_b = prepare(*roller.quantize(w.T, b, axis=0, **form))
    return partial(matmul, a, b, scale_a, scale_b)


def per_row(x, w):
    ones = [torch.ones(shape, device="cuda") for shape in ((len(x), 1), (1, len(w)))]
    return partial(matmul, x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn).T, *ones)


def per_block(x, w):
    blocks = -(-x.shape[1] // 128)
    scales = [torch.rand(shape, device="cuda") for shape in ((len(x), blocks), (blocks, -(-len(w) // 128)))]
    return partial(matmul, x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn).T, *scales, block=128)


def mlp(x, w):
    weights = {}
    for name, matrix in {"gate": w.T, "up": w.T, "down": w}.items():
        weights[name], weights[f"{name}_scales"] = roller.quantize(matrix, "fp4", axis=0)
    return partial(roller.compile(swiglu_mlp()), X=x, **weights)


def elementwise(_, w):
    cmd = Command()
    cmd.add(T_Store_Tiled(gelu(cmd.add(Tensor("X", "bf16"))), cmd.add(Tensor("Y", "bf16"))))
    return partial(roller.compile(cmd), X=w)


def linear(w):
    layer = torch.nn.Linear(*w.shape[::-1], device="meta")
    layer.weight, layer.bias = torch.nn.Parameter(w), torch.nn.Parameter(w[:, 0].clone())
    return layer


PRODUCTS = {
    "torch.mm": lambda x, w: partial(torch.mm, x, w.T),
    "bf16": lambda x, w: partial(matmul, x, w.T),
    "other-orders": lambda x, w: partial(matmul, x.T.contiguous().T, w.T.contiguous()),
    "odd-sizes": lambda x, w: partial(matmul, x[1:, 1:].clone(), w[1:, 1:].clone().T),
    "torch.mm-odd": lambda x, w: partial(torch.mm, x[1:, 1:].clone(), w[1:, 1:].clone().T),
    "plus-c": lambda x, w: partial(matmul, x, w.T, c=x @ w.T, alpha=2, beta=1),
    "batch-of-8": lambda x, w: partial(matmul, x.unflatten(0, (8, -1)), w.expand(8, -1, -1).contiguous().mT),
    "stream-k": lambda x, w: partial(matmul, x, w.T, stream_k="two_tile"),
    "split-k": lambda x, w: partial(matmul, x, w.T, split_k=2),
    "batch-invariant": lambda x, w: partial(matmul, x, w.T, batch_invariant=True),
    "fp32": lambda x, w: partial(matmul, x.float(), w.float().T),
    "torch.mm-fp32": lambda x, w: partial(torch.mm, x.float(), w.float().T),
    "fp8-per-row": per_row,
    "fp8-per-block": per_block,
    "mxfp4": partial(scaled, a="fp4", b="fp4"),
    "mxfp6": partial(scaled, a="fp6", b="fp6"),
    "blocks-of-16": partial(scaled, a="fp4", b="fp4", block=16, scale_type="e4m3"),
    "plain-weights": partial(scaled, a=None, b="fp4", prepare=lambda *parts: parts),
    "fp16-mxfp4": lambda x, w: scaled(x.half(), w, None, "fp4"),
    "fp32-mxfp4": lambda x, w: scaled(x.float(), w, None, "fp4"),
    "quantize-a": lambda x, w: partial(scaled(x, w, None, "fp4"), quantize_a="fp4"),
    "swiglu-mlp": mlp,  # three products
    "MXLinear": lambda x, w: partial(MXLinear.from_linear(linear(w)), x),
    "MXLinear-fp4": lambda x, w: partial(MXLinear.from_linear(linear(w), activations="fp4"), x),
}
OF_WEIGHTS = {
    "torch.clone": lambda _, w: w.clone,
    "element-wise": elementwise,
    "quantize": lambda _, w: partial(roller.quantize, w, "fp4"),
    "dequantize": lambda _, w: partial(roller.dequantize, *roller.quantize(w, "fp4")),
    "preSwizzle": lambda _, w: partial(roller.preSwizzle, w, "hipblaslt(bf16)"),
    "prepare": lambda _, w: partial(roller.prepare, *roller.quantize(w.T, "fp4", axis=0)),
    "from_linear": lambda _, w: partial(MXLinear.from_linear, linear(w)),
}


def seconds(call, repeats=1):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


@torch.no_grad()
def main():
    features = PRODUCTS | OF_WEIGHTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", nargs="+", choices=features, default=list(features))
    options = parser.parse_args()
    shapes = [SIZES[name] for name in options.sizes]
    operands = [[torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n)] for m, n, k in shapes]
    print(f"{'us':16}", *(f"{'x'.join(map(str, shape)):>18}" for shape in shapes))
    for name in options.only:
        times = []
        for x, w in operands:
            call = features[name](x, w)
            call()
            times.append(seconds(call, int(TIMED_SECONDS / seconds(call)) + 1))
        print(f"{name:16}", *(f"{1e6 * each:18.0f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
