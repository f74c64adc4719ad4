"""Host time of one launch on a GPU, beside Triton's and PyTorch's, and the time that Roller takes to start.

The GEMMs are tiny and the queue is drained between batches, so the host never waits for the GPU.
"""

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


def host_microseconds(call):
    call()
    times = []
    for _ in range(BATCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def start_seconds(*arguments):
    def once():
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    return min(once() for _ in range(3))


@torch.no_grad()
def main():
    linear = torch.nn.Linear(K, N, bias=False, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(M, K, device="cuda", dtype=torch.bfloat16)
    w, out = linear.weight, torch.empty(M, N, device="cuda", dtype=torch.bfloat16)
    layer = MXLinear.from_linear(linear)
    b, scale_b = layer.packed()
    a, scale_a = (packed.to("cuda") for packed in roller.quantize(x.cpu(), "fp4"))
    torch.testing.assert_close(layer(x), x @ layer.dequantized().T.bfloat16(), atol=0.02, rtol=0.02)

    def triton_launch(d=out):
        triton_gemm[(M // 16, N // 64)](x, w, scale_a.data, scale_b.data, d, M, N, K, 16, 64, 64)

    calls = {
        "Triton, output given": triton_launch,
        "Triton, output allocated": lambda: triton_launch(torch.empty(M, N, device=x.device, dtype=x.dtype)),
        "torch.nn.Linear": lambda: linear(x),
        "MXLinear, bf16 x MXFP4": lambda: layer(x),
    }
    for job, (left, left_scales) in {"bf16 x MXFP4": (x, None), "MXFP4 x MXFP4": (a, scale_a)}.items():
        values = left, b, left_scales, scale_b
        program = program_for((*values, None, None, None, None), torch.bfloat16)
        arguments = dict(zip(("A", "B", "scaleA", "scaleB"), values, strict=True))
        arguments = {name: value for name, value in arguments.items() if value is not None}
        job += f" ({len(program.job(program.check(arguments)).schedule.launches)} kernels)"
        calls[f"bound program, {job}"] = program.bind(**arguments)
        calls[f"program, {job}"] = lambda program=program, arguments=arguments: program(**arguments)
        calls[f"roller.matmul, {job}"] = lambda values=values: roller.matmul(*values, out_dtype=torch.bfloat16)
        calls[f"roller.matmul with out=, {job}"] = lambda values=values: roller.matmul(*values, out=out)

    print(f"{torch.cuda.get_device_name()}, {M} x {N} x {K}: median of {BATCHES} batches of {CALLS} calls")
    times = {name: host_microseconds(call) for name, call in calls.items()}
    for name, microseconds in times.items():
        print(f"{name:54} {microseconds:6.1f} us {microseconds / times['Triton, output given']:6.2f} x Triton")

    inputs = [torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in range(9, 16)]
    new_m = []
    for each in inputs:
        start = time.perf_counter()
        layer(each)
        new_m.append(time.perf_counter() - start)
    print(f"{'MXLinear, first call with a new M':54} {statistics.median(new_m) * 1e6:6.0f} us")
    print(f"import roller {start_seconds('-c', 'import roller'):.2f} s")
    print(f"roller --help {start_seconds('-m', 'roller', '--help'):.2f} s")


if __name__ == "__main__":
    main()
