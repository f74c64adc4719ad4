"""Each contender gives, for a problem, one call for each copy of the weights; or none, if the job is not for it."""

from functools import partial

import torch

import roller
from benchmarks.hopper import triton_kernels

_WIDENING_IS_FREE = 256  # up to this many rows, Humming is not charged for widening MX activations


def ours(problem, form="prepared", **parameters):
    """`form` is how the weights are stored: "prepared", "plain", or "aiter" for a foreign layout."""
    a, scale_a = problem.a.for_roller()
    calls = []
    for weights in problem.weights:
        b, scale_b = weights.for_roller()
        if scale_b is not None and form == "aiter":
            b, scale_b = (
                roller.preSwizzle(b, roller.layouts.aiter_weight((16, 16))),
                roller.preSwizzle(scale_b, roller.layouts.aiter_e8m0()),
            )
        b, scale_b = b.T, None if scale_b is None else scale_b.T
        if scale_b is not None and form == "prepared":
            b, scale_b = roller.prepare(b, scale_b)
        calls.append(partial(roller.matmul, a, b, scale_a, scale_b, out_dtype=problem.out_dtype, **parameters))
    return calls


def cublas(problem):
    if any(kind.startswith("mx") for kind in problem.kinds):
        return []
    if problem.kinds[0] != "fp8":
        return [partial(torch.mm, problem.a.data, b.data.T) for b in problem.weights]
    one = torch.ones((), device="cuda")
    options = {"out_dtype": problem.out_dtype, "use_fast_accum": False}
    return [partial(torch._scaled_mm, problem.a.data, b.data.T, one, one, **options) for b in problem.weights]


def _widener(operand, k):
    wide = torch.empty(len(operand.data), k, dtype=torch.bfloat16, device="cuda")
    return lambda x: x.data if x.scales is None else triton_kernels.widened(x, wide)


def widen_then_cublas(problem):
    if not problem.kinds[1].startswith("mx"):
        return []
    widen_a, widen_b = (_widener(x, problem.k) for x in (problem.a, problem.weights[0]))
    return [lambda b=b: widen_a(problem.a) @ widen_b(b).T for b in problem.weights]


def triton(problem):
    if not problem.kinds[1].startswith("mx"):
        return []
    result = torch.empty(problem.m, problem.n, dtype=problem.out_dtype, device="cuda")
    return [partial(triton_kernels.product, problem.a, b, result) for b in problem.weights]


def humming_layer(kind, weights, **options):
    from humming.layer import HummingLayer

    element = {"mxfp4": "float4e2m1", "mxfp8": "float8e4m3"}[kind]
    config = {"dtype": element, "group_size": 32, "scale_dtype": "float8e8m0"}
    n, k = weights.shape[-2:]
    padding = {"pad_n_to_multiple": 256 if n % 128 else 1, "pad_k_to_multiple": 128 if k % 128 else 1}
    layer = HummingLayer(shape_n=n, shape_k=k, torch_dtype=torch.bfloat16, weight_config=config, **padding, **options)
    layer.cuda().load_from_unquantized(weights)
    layer.transform()
    return layer


def humming_call(layer, rows, gemm_type="dense"):
    """The layer with Humming's own choice of kernel for so many rows; left alone, it compiles those for all others."""
    from humming.tune import get_heuristics_config

    choices = get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    chosen = [choice for choice in choices if choice[0] < rows <= choice[1]]
    return partial(layer, compute_config={"gemm_type": gemm_type}, tuning_config=chosen)


def humming(problem):
    if not problem.kinds[1].startswith("mx"):
        return []
    exact = problem.weights[0].values().bfloat16()
    layers = [humming_call(humming_layer(problem.kinds[1], exact), problem.m) for _ in problem.weights]
    widen = _widener(problem.a, problem.k)
    if problem.m <= _WIDENING_IS_FREE:
        return [partial(layer, widen(problem.a)) for layer in layers]
    return [lambda layer=layer: layer(widen(problem.a)) for layer in layers]


PEERS = {"cuBLAS": cublas, "widen+cuBLAS": widen_then_cublas, "Triton": triton, "Humming": humming}
