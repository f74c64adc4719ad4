"""Times the emulator, with all its checks, on Roller's own GEMMs. Compiling is not counted.

python benchmarks/emulator.py [--size 1024] [--target gfx950 ...]
"""

import argparse
import time
from unittest import mock

import numpy as np

import roller
from roller import emulator

TARGETS = ("gfx950", "gfx942", "gfx90a", "gfx1201", "gfx1250")


def measure(target: str, m: int, n: int, k: int) -> list[np.ndarray]:
    """CPU seconds and wave instructions of an MXFP4 GEMM, for a first call and a second one."""
    random, launch, calls = np.random.default_rng(0), emulator.launch, []
    a, scale_a = roller.quantize(random.standard_normal((m, k), np.float32), "fp4", axis=1)
    b, scale_b = roller.quantize(random.standard_normal((k, n), np.float32), "fp4", axis=0)

    def timed(*arguments, **options):
        start = time.process_time()
        stats = launch(*arguments, **options | {"progress": None})
        calls[-1] += (time.process_time() - start, stats.opcodes.total())
        return stats

    with mock.patch.object(emulator, "launch", timed):
        for _ in range(2):
            calls.append(np.zeros(2))
            roller.matmul(a, b, scale_a, scale_b, target=target)
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--target", nargs="+", default=TARGETS)
    options = parser.parse_args()
    print(f"{'target':8} {'M x N x K':>20} {'first':>8} {'again':>8} {'estimate':>9} {'wave instructions':>18}")
    for target in options.target:
        for m, n, k in ((129, 77, 352), (options.size,) * 3):
            (first, instructions), (again, _) = measure(target, m, n, k)
            estimate = emulator.estimate_seconds(m * n * k, (m + n) * k // 2 + 4 * m * n)
            sizes = f"{m} x {n} x {k}"
            print(f"{target:8} {sizes:>20} {first:7.2f}s {again:7.2f}s {estimate:8.2f}s {instructions:18,.0f}")


if __name__ == "__main__":
    main()
