"""Wall time and peak memory of each command, with an empty cache, on an MXFP4 GEMM of the sizes in features.py.

python -m benchmarks.commands [--sizes small large tenfold] [--only NAME ...] [--limit SECONDS]

With no GPU, `gemm` and `tune` are emulated, and so only at the small size. Memory is that of the largest process.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import roller
from benchmarks.sizes import SIZES

COMMANDS = {
    "gemm": "gemm {sizes}",
    "gemm-bench": "gemm {sizes} --bench --type-a bf16 --type-b fp4 --type-d bf16 --prepared",
    "tune": "tune {sizes} --type-d bf16 --prepared",
    "compile-gfx950": "compile {sizes} --target gfx950 -o kernels",
    "compile-sm_90a": "compile {sizes} --target sm_90a -o kernels",
    "draw": "draw {sizes} --target gfx950 -o page.html",
    "layout": "layout weights.safetensors converted.safetensors --to aiter_weight --to aiter_e8m0",
}


def save_weights(path, n, k):
    """N x K, padded to what the layouts need."""
    shape, rng = (n + -n % 32, k + -k % 256), np.random.default_rng(0)
    elements = roller.Packed(rng.bytes(shape[0] * shape[1] // 2), shape, "fp4")
    scales = roller.Packed(rng.bytes(elements.size // 32), (shape[0], shape[1] // 32), "e8m0")
    roller.save(path, {"layer.weight": elements, "layer.weight_scale": scales})


def measure(name, shape, limit):
    m, n, k = shape
    words = COMMANDS[name].format(sizes=f"--m {m} --n {n} --k {k}").split()
    if words[0] in ("gemm", "tune") and not roller.gpus() and ("--bench" in words or shape != SIZES["small"]):
        return "needs a GPU"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        if words[0] == "layout":
            save_weights(Path(folder, words[1]), n, k)
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "roller", *words],
            cwd=folder,
            env=os.environ | {"ROLLER_CACHE_DIR": folder},
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that its workers end with it
        )
        (timer := threading.Timer(limit, os.killpg, (process.pid, signal.SIGKILL))).start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if seconds >= limit:
            return f"over {limit:.0f} s"
        if process.returncode:
            log.seek(0)
            print(log.read()[-1000:], file=sys.stderr)
            return "failed"
    return f"{seconds:.1f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--limit", type=float, default=120, help="seconds after which a command is stopped")
    options = parser.parse_args()
    shapes = [SIZES[name] for name in options.sizes]
    print(f"{'':16}", *(f"{'x'.join(map(str, shape)):>18}" for shape in shapes))
    for name in options.only:
        print(f"{name:16}", *(f"{measure(name, shape, options.limit):>18}" for shape in shapes), flush=True)


if __name__ == "__main__":
    main()
