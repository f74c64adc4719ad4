"""Times preSwizzle and quantize beside a plain copy: on the host, or with --gpu on device arrays.

python benchmarks/host_data.py [--mib 64] [--threads 1] [--only layouts|quantize] [--gpu]
"""

import argparse
import os
import time
import tracemalloc

import numpy as np

import roller
from roller.ops.layout_text import as_layout

LAYOUTS = [
    "plain(N)",
    "preswizzle(tile=(16, 16))",
    "preswizzle((64, 4, 4))",
    "preswizzle((32, 8, 4), (8, 32))",
    "preswizzle((32, 8, 2))",
    "gfx950_scales",
    "gfx1250_scales(32)",
    "gfx1250_scales(16)",
    "te_gfx1250_scales",
    "te_gfx1250_scales(columnwise=True)",
    "hipblaslt(fp16)",
    "hipblaslt(fp16, col_major=True)",
    "hipblaslt(fp8_fnuz)",
    "hipblaslt(fp8_fnuz, col_major=True)",
    "ck_weight",
    "ck_weight_permute_n",
    "ck_flatmm_weight(fp8, 32)",
    "ck_flatmm_weight(fp6)",
    "ck_gfx950_scales",
    "ck_gfx950_scales(k_last=False)",
    "ck_scales_permute_n",
    "ck_gfx1250_scales",
    "ck_gfx1250_scales(16, k_last=False)",
    "aiter_weight",
    "aiter_e8m0",
    "aiter_gate_up_weight",
    "aiter_gate_up_scales",
    "aiter_gfx1250_scales",
    "cublas_128x4",
]
ROW_BYTES = 8192
ELEMENT_TYPES = ("fp4", "fp6", "bf6", "fp8", "bf8")


def clock():
    """On one core, CPU time: other programs on the machine then do not count."""
    return time.process_time() if len(os.sched_getaffinity(0)) == 1 else time.perf_counter()


def best_ms(*calls, repeats=7):
    """The best time of each call. They take turns, so that a busy moment hurts them alike."""
    times = np.empty((repeats, len(calls)))
    for repeat, i in np.ndindex(times.shape):
        start = clock()
        calls[i]()
        times[repeat, i] = clock() - start
    return times.min(axis=0) * 1e3


def gpu_ms(call, repeats=20):
    """The time of one call among several queued one after another, host work included where it is the limit."""
    import torch

    def queue():
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()

    return best_ms(queue, repeats=4)[0] / repeats


def sample(mib, layout):
    """Random raw bits of about `mib` MiB, in a shape that `layout` takes."""
    width = layout.made_for.code_dtype if layout.made_for else np.dtype(np.uint8)
    row_bytes = ROW_BYTES - ROW_BYTES % 96 if layout.made_for == "fp6" else ROW_BYTES
    rows = (mib << 20) // ROW_BYTES
    return np.resize(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8), (rows, row_bytes)).view(width)


def host_layouts(mib):
    print(f"{'layout':40} {'ms':>7} {'copy ms':>8} {'x copy':>7} {'undo x':>7} {'peak / (in + out)':>18}")
    for name in LAYOUTS:
        layout = as_layout(name)
        x = sample(mib, layout)
        packed = roller.preSwizzle(x, layout)
        assert np.array_equal(np.asarray(packed), x)
        ours, copy, undo = best_ms(lambda: roller.preSwizzle(x, layout), x.copy, packed.codes, repeats=5)  # noqa: B023
        tracemalloc.start()
        roller.preSwizzle(x, layout)
        peak = (x.nbytes + tracemalloc.get_traced_memory()[1]) / (x.nbytes + packed.nbytes)
        tracemalloc.stop()
        print(f"{name:40} {ours:7.1f} {copy:8.1f} {ours / copy:7.2f} {undo / copy:7.2f} {peak:18.3f}", flush=True)


def host_quantize(mib):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    theirs = (torch.float4_e2m1fn_x2, "fp6_e2m3", "fp6_e3m2", torch.float8_e4m3fn, torch.float8_e5m2)
    print(f"{'quantize':16} {'ms':>7} {'torchao ms':>11} {'speed-up':>9} {'axis 0 ms':>10} {'both ms':>8}")
    for source in (torch.float32, torch.bfloat16):
        x = torch.randn((mib << 20) // source.itemsize // 4096, 4096).to(source)
        for dtype, their_type in zip(ELEMENT_TYPES, theirs, strict=True):
            calls = [lambda axis=axis: roller.quantize(x, dtype, axis) for axis in (1, 0, "both")]  # noqa: B023
            ours, down, both, peer = best_ms(*calls, lambda: to_mx(x, their_type, 32), repeats=3)  # noqa: B023
            name = f"{str(source)[6:]} {dtype}"
            print(f"{name:16} {ours:7.1f} {peer:11.1f} {peer / ours:9.1f} {down:10.1f} {both:8.1f}", flush=True)


def report_bandwidth(name, call, source, outputs):
    copy = 2 * source.nbytes / gpu_ms(source.clone)
    ms = gpu_ms(call)
    rate = (source.nbytes + sum(packed.nbytes for packed in outputs)) / ms
    print(f"{name:40} {ms:8.3f} ms {rate / 1e6:7.0f} GB/s {rate / copy:6.0%} of a copy's", flush=True)


def gpu_layouts(mib):
    import torch

    for name in LAYOUTS:
        layout = as_layout(name)
        host = sample(mib, layout)
        x = torch.from_numpy(host).cuda()
        packed = roller.preSwizzle(x, layout)
        assert np.array_equal(packed.data.cpu().numpy(), roller.preSwizzle(host, layout).data), name
        report_bandwidth(name, lambda: roller.preSwizzle(x, layout), x, [packed])  # noqa: B023


def gpu_quantize(mib):
    import torch

    for source in (torch.float32, torch.bfloat16):
        x = torch.randn((mib << 20) // source.itemsize // 4096, 4096, device="cuda").to(source)
        for dtype, axis in [(dtype, 1) for dtype in ELEMENT_TYPES] + [("fp4", 0), ("fp8", 0), ("fp8", "both")]:
            got, expected = (flat(roller.quantize(v, dtype, axis)) for v in (x, x.cpu()))
            assert all(np.array_equal(a.to("cpu").data, b.data) for a, b in zip(got, expected, strict=True))
            name = f"quantize {str(source)[6:]} to {dtype}, axis {axis}"
            report_bandwidth(name, lambda: roller.quantize(x, dtype, axis), x, got)  # noqa: B023


def flat(result):
    return [*result[0], *result[1]] if isinstance(result[0], tuple) else list(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=64, help="size of the input")
    parser.add_argument("--threads", type=int, help="run on this many cores only")
    parser.add_argument("--only", choices=("layouts", "quantize"))
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    if options.threads:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    parts = (gpu_layouts, gpu_quantize) if options.gpu else (host_layouts, host_quantize)
    for name, part in zip(("layouts", "quantize"), parts, strict=True):
        if options.only in (None, name):
            part(options.mib)


if __name__ == "__main__":
    main()
