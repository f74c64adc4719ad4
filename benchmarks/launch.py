"""Host time of one launch on a GPU, beside Triton's and PyTorch's, and the time that Roller takes to start.

The GEMMs are tiny and the queue is drained between batches, so the host never waits for the GPU.
"""

import functools
import itertools
import statistics
import subprocess
import sys
import time

import torch
import triton
import triton.language as tl

import roller
from roller.matmul import program_for
from roller.torch import MXLinear

M, N, K = 16, 256, 256
FOLDED_M = 256  # with so many rows, MXFP4 x MXFP4 can fold, which takes a third kernel
LAYERS = 8
CALLS, BATCHES = 200, 15


@triton.jit
def triton_gemm(a, b, scale_a, scale_b, d, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    """Has the arguments of an MX GEMM, which are what a launch pays for."""
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    cols = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    steps = tl.arange(0, TILE_K)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        left = tl.load(a + rows[:, None] * k + start + steps[None, :])
        sums += tl.dot(left, tl.load(b + cols[None, :] * k + start + steps[:, None]))
    tl.store(d + rows[:, None] * n + cols[None, :], sums.to(tl.bfloat16))


def host_microseconds(call, launches=1):
    call()
    times = []
    for _ in range(BATCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS // launches):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def start_seconds(*arguments):
    def once():
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def product_calls(a, b, scale_a, scale_b):
    """The number of kernels, and each way to launch them."""
    values = a, b, scale_a, scale_b
    folds = {"rewrite_operands": True} if a.shape[0] == FOLDED_M else {}
    program = program_for((*values, None, None, None, None), torch.bfloat16, **folds)
    arguments = dict(zip(("A", "B", "scaleA", "scaleB"), values, strict=True))
    arguments = {name: value for name, value in arguments.items() if value is not None}
    out, *others = torch.empty(CALLS + 1, a.shape[0], N, device="cuda", dtype=torch.bfloat16)
    in_turn = itertools.cycle(others)  # no address comes back often enough for a graph
    return len(program.job(program.check(arguments)).schedule.launches), {
        "bound program": program.bind(**arguments),
        "program": lambda: program(**arguments),
        "roller.matmul": lambda: roller.matmul(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, **folds),
        "roller.matmul with out=": lambda: roller.matmul(a, b, scale_a, scale_b, out=out, **folds),
        "the same, with ever new addresses": lambda: roller.matmul(a, b, scale_a, scale_b, out=next(in_turn), **folds),
    }


def report(name, microseconds):
    print(f"{name:48} {microseconds:6.1f} us", flush=True)


@torch.no_grad()
def main():
    linear = torch.nn.Linear(K, N, bias=False, device="cuda", dtype=torch.bfloat16)
    x, tall = (torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in (M, FOLDED_M))
    w, out = linear.weight, torch.empty(M, N, device="cuda", dtype=torch.bfloat16)
    layer = MXLinear.from_linear(linear)
    b, scale_b = layer.packed()
    torch.testing.assert_close(layer(x), x @ layer.dequantized().T.bfloat16(), atol=0.02, rtol=0.02)
    left = [(x, None), *([each.to("cuda") for each in roller.quantize(rows.cpu(), "fp4")] for rows in (x, tall))]
    counts, columns = zip(*(product_calls(a, b, scale_a, scale_b) for a, scale_a in left), strict=True)
    scales = scale_b.data

    def triton_launch(d=out):
        triton_gemm[(M // 16, N // 64)](x, w, scales, scales, d, M, N, K, 16, 64, 64)

    print(f"{torch.cuda.get_device_name()}, {M} x {N} x {K}: median of {BATCHES} batches of {CALLS} calls")
    print(f"{'us, by the number of kernels':36}", *(f"{count:6}" for count in counts))
    for name in columns[0]:
        print(f"{name:36}", *(f"{host_microseconds(column[name]):6.1f}" for column in columns))
    quantised = roller.quantize(w.T, "fp4", axis=0)
    for name, call in {
        "Triton, output given": triton_launch,
        "Triton, output allocated": lambda: triton_launch(torch.empty(M, N, device=x.device, dtype=x.dtype)),
        "torch.nn.Linear": lambda: linear(x),
        "MXLinear": lambda: layer(x),
        "roller.quantize": lambda: roller.quantize(w, "fp4"),
        "roller.prepare": lambda: roller.prepare(*quantised),
        "MXLinear.from_linear": lambda: MXLinear.from_linear(linear),
    }.items():
        report(name, host_microseconds(call))

    for name, counts in (("a new M", range(9, 16)), ("a new multiple of 8", range(24, 520, 8))):
        times = []
        for rows in counts:  # the median leaves out the few that compile
            each = torch.randn(rows, K, device="cuda", dtype=torch.bfloat16)
            start = time.perf_counter()
            layer(each)
            times.append(time.perf_counter() - start)
        report(f"MXLinear, first call with {name}", statistics.median(times) * 1e6)
    for module, layers in itertools.product((layer, linear), (1, LAYERS)):
        compiled = torch.compile(torch.nn.Sequential(*[module] * layers), fullgraph=True)
        microseconds = host_microseconds(functools.partial(compiled, x), layers)
        report(f"torch.compile of {layers} x {type(module).__name__}, for each", microseconds)
    print(f"import roller {start_seconds('-c', 'import roller'):.2f} s")
    print(f"roller --help {start_seconds('-m', 'roller', '--help'):.2f} s")


if __name__ == "__main__":
    main()
