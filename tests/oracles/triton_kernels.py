"""Kernels written in Triton, compiled ahead of time with no GPU, and run on the emulator."""

import struct

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from roller import emulator

TYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "i32": np.int32,
    "u8": np.uint8,
}


@triton.jit
def plain_gemm(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Row-major operands, masked on every edge."""
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, k, BK):
        depth = start + tl.arange(0, BK)
        x = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0.0)
        y = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(x, y, total, input_precision="ieee", out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def descriptor_gemm(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The same through tensor descriptors, which gfx1250 serves with its tensor data mover."""
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [BM, BK])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [BK, BN])
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        total = tl.dot(left.load([row, start]), right.load([start, column]), total)
    tl.make_tensor_descriptor(c, [m, n], [n, 1], [BM, BN]).store([row, column], total)


@triton.jit
def scaled_gemm(
    a, scale_a, b, scale_b, c, n, k,
    A: tl.constexpr, B: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ALONG_K: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A and B are contiguous along K; or else B is contiguous, and packed, along N."""
    PA: tl.constexpr = 2 if A == "e2m1" else 1
    PB: tl.constexpr = 2 if B == "e2m1" else 1
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    a += rows * (k // PA) + tl.arange(0, BK // PA)[None, :]
    if ALONG_K:
        b += columns[None, :] * (k // PB) + tl.arange(0, BK // PB)[:, None]
    else:
        b += tl.program_id(1) * (BN // PB) + tl.arange(0, BN // PB)[None, :] + tl.arange(0, BK)[:, None] * (n // PB)
    scale_a += rows * (k // BLOCK) + tl.arange(0, BK // BLOCK)[None, :]
    scale_b += columns[:, None] * (k // BLOCK) + tl.arange(0, BK // BLOCK)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, k, BK):
        x, y = tl.load(a), tl.load(b)
        x_scale = None if A == "bf16" else tl.load(scale_a)
        total = tl.dot_scaled(x, x_scale, A, y, tl.load(scale_b), B, total, rhs_k_pack=ALONG_K or PB == 1)
        a += BK // PA
        b += BK // PB if ALONG_K else BK * (n // PB)
        scale_a += BK // BLOCK
        scale_b += BK // BLOCK
    tl.store(c + rows * n + columns[None, :], total)


@triton.jit
def sums_and_maxima(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each column's sum, then each row's maximum: reductions across lanes and waves."""
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    tile = tl.load(x + rows[:, None] * COLUMNS + columns[None, :])
    tl.store(out + columns, tl.sum(tile, 0))
    tl.store(out + COLUMNS + rows, tl.max(tile, 1))


@triton.jit
def convert(x, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, tl.load(x + index).to(out.dtype.element_ty))


class Compiled:
    """A Triton kernel for these arguments: arrays, then integers that are multiples of 16."""

    def __init__(self, function, target, arguments, constants, **options):
        self.arguments = arguments
        names = {np.dtype(dtype): name for name, dtype in reversed(TYPES.items())}
        types = [f"*{names[value.dtype]}" if isinstance(value, np.ndarray) else "i32" for value in arguments]
        signature = dict(zip(function.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
        hints = {
            (index,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (kind != "i32")
            for index, kind in enumerate(types)
        }
        lanes = 32 if target.startswith("gfx12") else 64
        source = triton.compiler.ASTSource(function, signature, constants, hints)
        compiled = triton.compile(source, target=GPUTarget("hip", target, lanes), options=options)
        self.kernel = emulator.parse(compiled.asm["amdgcn"])
        self.threads, self.lds = compiled.metadata.num_warps * lanes, compiled.metadata.shared

    def run(self, grid, output, **options):
        memory, kernarg = emulator.Memory(), b""
        for name, value in enumerate(self.arguments):
            if isinstance(value, np.ndarray):
                address = memory.map(value.reshape(-1).view(np.uint8), value is output, f"argument {name}")
                kernarg += struct.pack("Q", address)
            else:
                kernarg += struct.pack("i", value)
        kernarg += bytes(-len(kernarg) % 8 + 16)  # Triton's two scratch pointers
        return emulator.launch(self.kernel, memory, kernarg, (*grid, 1), self.threads, self.lds, **options)


def small_values(random, shape, name):
    """Values whose products and sums are exact in fp32."""
    choices = np.arange(-4, 5) if name == "i8" else np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * [[1], [-1]]
    return random.choice(choices.ravel(), shape).astype(TYPES[name])


def stored(values):
    if values.itemsize > 1:
        return values
    codes = np.ascontiguousarray(values).view(np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4 if values.dtype == ml_dtypes.float4_e2m1fn else codes


def scaled_problem(target, types, sizes, tile, along_k=True, block=32, scale_type="u8", **options):
    """The compiled kernel, its grid, its output and the expected result."""
    (m, n, k), random = sizes, np.random.default_rng(1)
    values = [small_values(random, (lines, k), name) for lines, name in zip((m, n), types, strict=True)]
    scales = [random.integers(126, 130, (lines, k // block), np.uint8) for lines in (m, n)]
    if types[0] == "bf16":  # it has no scales
        scales[0][:] = 127
    factors = [2.0 ** (codes - 127.0) for codes in scales]
    if scale_type != "u8":
        factors = [factor * random.choice([1, 1.5], factor.shape) for factor in factors]
        scales = [factor.astype(TYPES[scale_type]) for factor in factors]
    a, b = (x.astype(float) * np.repeat(factor, block, axis=1) for x, factor in zip(values, factors, strict=True))
    c = np.full((m, n), np.nan, np.float32)
    arguments = [stored(values[0]), scales[0], stored(values[1] if along_k else values[1].T), scales[1], c, n, k]
    constants = dict(
        zip(("A", "B", "BM", "BN", "BK", "ALONG_K", "BLOCK"), (*types, *tile, along_k, block), strict=True)
    )
    return Compiled(scaled_gemm, target, arguments, constants, **options), (m // tile[0], n // tile[1]), c, a @ b.T


def plain_problem(target, types, sizes, tile, function=plain_gemm, **options):
    (m, n, k), random = sizes, np.random.default_rng(2)
    a, b = small_values(random, (m, k), types[0]), small_values(random, (k, n), types[1])
    c = np.full((m, n), -1, np.int32 if types[0] == "i8" else np.float32)
    constants = dict(zip(("BM", "BN", "BK"), tile, strict=True))
    compiled = Compiled(function, target, [a, b, c, m, n, k], constants, **options)
    return compiled, (-(-m // tile[0]), -(-n // tile[1])), c, a.astype(float) @ b.astype(float)
