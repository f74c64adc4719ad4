"""Measures c, the largest |result - truth| / Σ|a||b|, for each kind of matrix unit that a target has.

python benchmarks/accuracy.py [--target gfx950] [--k 4096 ...]

Errors of signed operands mostly cancel; positive ones show a unit that truncates. With a CUDA build of PyTorch, fp8 is
also run on cuBLAS. On the emulator the figures are those of its model, not of a GPU.
"""

import argparse
import importlib.util
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import roller
from roller.ops import BlockScale, Command, T_Store_Tiled, Tensor
from roller.ops.types import data_type
from roller.testing import accumulation_error

LINES = 128  # enough that MXFP4 is folded where it can be
CASES = [
    ("fp32", "fp32", {}),
    ("fp16", "fp16", {}),
    ("bf16", "bf16", {}),
    ("fp8", "fp8", {}),
    ("fp8", "fp8", {"accumulate": "fp32"}),
    ("bf16", "mxfp4", {}),
    ("mxfp8", "mxfp4", {}),
    ("mxfp4", "mxfp4", {}),
]


def declare(cmd: Command, name: str, kind: str):
    order, block = ("T", (1, 32)) if name == "A" else ("N", (32, 1))
    data = cmd.add(Tensor(name, kind.removeprefix("mx"), order))
    if kind.startswith("mx"):
        return cmd.add(BlockScale(data, cmd.add(Tensor(f"scale{name}", "e8m0", order)), block))
    return data


def operand(name: str, kind: str, k: int, positive: bool) -> tuple[dict, np.ndarray]:
    """The arguments for one operand, and its exact values. Magnitudes vary from block to block."""
    random = np.random.default_rng(ord(name))
    x = random.standard_normal((LINES, k), np.float32)
    x *= np.exp2(random.uniform(-3, 3, (LINES, k // 32))).astype(np.float32).repeat(32, 1)
    x = np.abs(x) if positive else x
    dtype = data_type(kind.removeprefix("mx"))
    if kind.startswith("mx"):
        stored = roller.quantize(x, dtype)
        exact = roller.dequantize(*stored)
    else:
        stored = (exact := dtype.encode(x).view(dtype.numpy),)
    arguments = {key: x if name == "A" else x.T for key, x in zip((name, f"scale{name}"), stored, strict=False)}
    return arguments, (exact if name == "A" else exact.T).astype(np.float64)


def measured_c(multiply, a: str, b: str, k: int) -> list[float]:
    """For signed operands, then positive ones."""
    found = []
    for positive in (False, True):
        (of_a, exact_a), (of_b, exact_b) = operand("A", a, k, positive), operand("B", b, k, positive)
        error = np.abs(multiply(**of_a, **of_b) - exact_a @ exact_b)
        found.append(float((error / (np.abs(exact_a) @ np.abs(exact_b))).max()))
    return found


def cublas_fp8(fast: bool):
    import torch

    def multiply(A, B):
        a, b = (torch.from_numpy(x.view(np.uint8)).cuda().view(torch.float8_e4m3fn) for x in (A, B.T))
        one = torch.ones((), device="cuda")
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=fast).cpu().numpy()

    return multiply


def has_cublas() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return bool(torch.version.cuda) and torch.cuda.is_available()


def power(c: float) -> str:
    return f"2^{math.log2(c):.1f}" if c else "0"


def report(label: str, k: int, found: list[float], rest: str = "") -> None:
    print(f"{label:30} {k:6} {power(found[0]):>9} {power(found[1]):>9} {rest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", help="default: this machine's GPU, else an emulated gfx950")
    parser.add_argument("--k", type=int, nargs="+", default=[4096], help="multiples of 32")
    options = parser.parse_args()

    def compiled(case: tuple[str, str, dict], k: int) -> roller.Program:
        a, b, parameters = case
        cmd = Command()
        cmd.add(T_Store_Tiled(declare(cmd, "A", a) @ declare(cmd, "B", b), cmd.add(Tensor("D", "fp32"))))
        # One long sum is the least accurate way to add, and the way of large products.
        return roller.compile(cmd, options.target, sizes={"M": LINES, "N": LINES, "K": k}, split_k=1, **parameters)

    work = [(case, k) for k in options.k for case in CASES]
    with ThreadPoolExecutor() as threads:
        programs = list(threads.map(compiled, *zip(*work, strict=True)))
    print(f"{programs[0].device}, M = N = {LINES}")
    print(f"{'operands':30} {'K':>6} {'signed':>9} {'positive':>9} {'bound':>9}  unit, instruction")
    within = True
    for ((a, b, parameters), k), program in zip(work, programs, strict=True):
        found, variant = measured_c(program, a, b, k), program.variant
        within &= max(found) <= (bound := accumulation_error(k, variant.unit))
        label = f"{a} x {b}" + "".join(f", {name}={value}" for name, value in parameters.items())
        report(label, k, found, f"{power(bound):>9}  {variant.unit}, {variant.main.instruction}")
    if programs[0].target.vendor == "nvidia" and has_cublas():
        for k in options.k:
            for fast in (False, True):
                report(f"cuBLAS fp8, fast_accum={fast}", k, measured_c(cublas_fp8(fast), "fp8", "fp8", k))
    if not within:
        raise SystemExit("a measured c is above its bound")


if __name__ == "__main__":
    main()
