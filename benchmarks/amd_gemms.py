"""One GEMM in Roller and in plain Triton: K is contiguous, scales are row-major, and the result is fp32."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import roller
from tests.lowering.gemms import gemm as command
from tests.oracles.triton_kernels import scaled_gemm

SIZES = {"M": 8192, "N": 8192, "K": 8192}
_POINTERS = {"bf16": "*bf16", "fp8_fnuz": "*fp8e4b8"}
_FORMATS = {"mxfp4": "e2m1", "mxfp8": "e4m3"}


class Gemm(NamedTuple):
    target: str
    kind: str
    tile: tuple[int, ...] = ()  # Roller's default if empty

    def __str__(self) -> str:
        return f"{self.target} {self.kind} {'x'.join(map(str, self.tile))}"


@triton.jit
def unscaled_gemm(a, b, c, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    a += rows * k + tl.arange(0, BK)[None, :]
    b += columns * k + tl.arange(0, BK)[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, k, BK):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += BK
        b += BK
    tl.store(c + rows * n + columns, total)


def in_roller(gemm: Gemm) -> roller.Program:
    tile = dict(zip(("mac_m", "mac_n", "mac_k"), gemm.tile, strict=False))
    whole_tiles = {"split_k": 1} if tile else {}  # as Triton's kernel has it
    return roller.compile(command(gemm.kind), gemm.target, sizes=SIZES, **tile, **whole_tiles)


def in_triton(gemm: Gemm) -> triton.compiler.CompiledKernel:
    constants: dict[str, object] = dict(zip(("BM", "BN", "BK"), gemm.tile, strict=True))
    if gemm.kind in _FORMATS:
        function, types = scaled_gemm, ["*u8"] * 4
        constants |= {"A": _FORMATS[gemm.kind], "B": _FORMATS[gemm.kind], "ALONG_K": True, "BLOCK": 32}
    else:
        function, types = unscaled_gemm, [_POINTERS[gemm.kind]] * 2
    types += ["*fp32", "i32", "i32"]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {
        (i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (kind != "i32") for i, kind in enumerate(types)
    }
    return triton.compile(
        triton.compiler.ASTSource(function, signature, constants, hints),
        target=GPUTarget("hip", gemm.target, 32 if gemm.target.startswith("gfx12") else 64),
        options={"num_warps": 4, "matrix_instr_nonkdim": 16},
    )
