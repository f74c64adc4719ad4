"""The peers that are written in Triton: a `dot_scaled` GEMM, a widening pass, and a kernel that only reads."""

import torch
import triton
import triton.language as tl

FORMATS = {"bf16": "bf16", "mxfp4": "e2m1", "mxfp8": "e4m3"}
LARGE_TILES = [(128, 128, 128, 8, 3), (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 4)]
SMALL_TILES = [(16, 64, 256, 4, 4), (16, 32, 512, 2, 4), (16, 128, 256, 4, 3), (64, 64, 256, 4, 3)]


def _suited(configs, arguments, **_):
    return configs[len(LARGE_TILES) :] if arguments["few_rows"] else configs[: len(LARGE_TILES)]


@triton.autotune(
    [
        triton.Config({"TM": m, "TN": n, "TK": k}, num_warps=w, num_stages=s)
        for m, n, k, w, s in LARGE_TILES + SMALL_TILES
    ],
    key=["M", "N", "K", "A_FORMAT", "B_FORMAT"],
    prune_configs_by={"early_config_prune": _suited},
    do_bench=lambda call, quantiles: triton.testing.do_bench(call, warmup=1, rep=5, quantiles=quantiles),
)
@triton.jit(do_not_specialize=["M", "few_rows"])
def _product(
    a, a_scales, b, b_scales, out, M, N, K, few_rows,
    A_FORMAT: tl.constexpr, B_FORMAT: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
):  # fmt: skip
    A_PACK: tl.constexpr = 1 + (A_FORMAT == "e2m1")
    B_PACK: tl.constexpr = 1 + (B_FORMAT == "e2m1")
    across = tl.cdiv(N, TN)
    tile_m, tile_n = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(M, TM), across, 8)
    rows, cols = tile_m * TM + tl.arange(0, TM)[:, None], tile_n * TN + tl.arange(0, TN)
    a += rows % M * (K // A_PACK) + tl.arange(0, TK // A_PACK)
    b += cols % N * (K // B_PACK) + tl.arange(0, TK // B_PACK)[:, None]
    a_scales += rows % M * (K // 32) + tl.arange(0, TK // 32)
    b_scales += (cols % N)[:, None] * (K // 32) + tl.arange(0, TK // 32)
    total = tl.zeros((TM, TN), tl.float32)
    for step in range(K // TK):
        x, y = tl.load(a + step * (TK // A_PACK)), tl.load(b + step * (TK // B_PACK))
        y_scales = tl.load(b_scales + step * (TK // 32))
        if A_FORMAT == "bf16":
            total = tl.dot_scaled(x, None, A_FORMAT, y, y_scales, B_FORMAT, total)
        else:
            total = tl.dot_scaled(x, tl.load(a_scales + step * (TK // 32)), A_FORMAT, y, y_scales, B_FORMAT, total)
    tl.store(out + rows * N + cols, total.to(out.dtype.element_ty), mask=(rows < M) & (cols < N))


def product(a, b, out):
    """K must be a multiple of 512."""
    (m, n), k = out.shape, b.scales.shape[1] * 32
    data = [x.data.view(torch.float8_e4m3fn) if x.kind == "mxfp8" else x.data for x in (a, b)]
    a_scales = b.scales if a.scales is None else a.scales

    def grid(tile):
        return (triton.cdiv(m, tile["TM"]) * triton.cdiv(n, tile["TN"]),)

    _product[grid](data[0], a_scales, data[1], b.scales, out, m, n, k, int(m <= 64), FORMATS[a.kind], FORMATS[b.kind])
    return out


@triton.jit
def _widen(data, scales, out, blocks, IS_FP4: tl.constexpr, BLOCKS: tl.constexpr):
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    inside = block < blocks
    if IS_FP4:
        pairs = tl.load(data + block * 16 + tl.arange(0, 16), inside).to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4)
        elements = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    else:
        elements = tl.load(data + block * 32 + tl.arange(0, 32), inside).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    factors = (tl.load(scales + block, inside).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    tl.store(out + block * 32 + tl.arange(0, 32), (elements * factors).to(tl.bfloat16), inside)


def widened(operand, out):
    blocks = operand.scales.numel()
    _widen[(triton.cdiv(blocks, 128),)](operand.data, operand.scales, out, blocks, operand.kind == "mxfp4", 128)
    return out


@triton.jit
def _read(words, out, length, STEP: tl.constexpr):
    seen = tl.zeros((STEP,), tl.int32)
    for start in tl.range(tl.program_id(0) * STEP, length, tl.num_programs(0) * STEP, loop_unroll_factor=4):
        where = start + tl.arange(0, STEP)
        seen |= tl.load(words + where, where < length, 0)
    tl.store(out + tl.program_id(0), tl.max(seen))


def only_read(words, out, workgroups, step):
    _read[(workgroups,)](words, out, words.numel(), step, num_warps=8)
