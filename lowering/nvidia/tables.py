"""NVIDIA Hopper: matrix and copy instructions with their lane layouts, and memory sizes."""

from functools import partial
from itertools import product
from typing import Any

from roller.lowering.boxes import BoxCopy
from roller.lowering.copies import LaneExchange
from roller.lowering.fragments import REPLICA, Fragment, digits, parse_digits
from roller.lowering.target import MatrixInstruction, Target, plain_fma
from roller.ops.types import BF6, BF8, BF16, E8M0, FP4, FP6, FP8, FP16, FP32, INT8, DataType

PTX_TYPES = {BF16: "bf16", FP16: "f16", FP8: "e4m3", BF8: "e5m2", FP32: "tf32", INT8: "s8"}

_ROWS = parse_digits("i1 i2 i4 i16 i32")  # the lanes' and the four warps' share of the 64 rows
_LOWER_HALF = parse_digits("i8")


def _wgmma(width: int, a: DataType, b: DataType) -> MatrixInstruction:
    """A warpgroup's 64 x width product, 32 bytes deep."""
    in_word = 32 // a.bits
    depth = 8 * in_word
    is_coarse = a in (FP8, BF8)
    fragments = {
        "a": Fragment(digits("k", 4, in_word) + _ROWS, digits("k", in_word) + _LOWER_HALF + digits("k", 2, depth // 2)),
        "b": Fragment(digits(REPLICA, 128), digits("j", width) + digits("k", depth)),
        "result": Fragment(digits("j", 4, 2) + _ROWS, digits("j", 2) + _LOWER_HALF + digits("j", width // 8, 8)),
    }
    return MatrixInstruction(
        f"wgmma.m64n{width}k{depth}.{'f32' if a.is_float else 's32'}.{PTX_TYPES[a]}.{PTX_TYPES[b]}",
        (64, width, depth),
        (a, b),
        fragments,
        clocks=width / 2,
        reads_shared=True,
        unit="hopper_fp8" if is_coarse else "fp32",
        promote_every=128 if is_coarse else 0,
        significant_bits=11,
    )


def _by_rows(lane: Any, position: Any, in_word: int = 2) -> tuple[Any, Any]:
    return lane % 8 * 4 + position // in_word, lane // 8 * in_word + position % in_word


def _by_columns(lane: Any, position: Any) -> tuple[Any, Any]:
    return position * 4 + lane % 8 // 2, lane // 8 * 2 + lane % 2


_PAIRS = (*product((FP8, BF8), repeat=2), (BF16, BF16), (FP16, FP16), (FP32, FP32))

SM_90A = Target(
    name="sm_90a",
    vendor="nvidia",
    wave_size=32,
    units=132,
    shared_bytes=227 * 1024,
    registers=65536,
    max_registers=255,
    matrix=(
        *(_wgmma(width, a, b) for a, b in _PAIRS for width in range(256, 0, -8)),
        *(_wgmma(width, INT8, INT8) for width in (*range(256, 16, -16), 24, 16, 8)),
        plain_fma(32),
    ),
    copies=(
        BoxCopy("cp.async.bulk.tensor"),
        LaneExchange("stmatrix.sync.aligned.m8n8.x4.shared.b16", 16, 8, _by_rows, stores=True),
        LaneExchange("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 16, 8, _by_columns, stores=True),
        LaneExchange("ldmatrix.sync.aligned.m8n8.x4.shared.b16", 4, 32, partial(_by_rows, in_word=8), whole_words=True),
    ),
    reserved_bytes=1024,
    producer_waves=4,
    # Such a scale and the difference of the two types' biases are one finite bf16.
    shortcuts=frozenset(("mul", BF16, dtype, E8M0) for dtype in (FP4, FP6, BF6, FP8)),
    max_cluster=8,
    bytes_per_clock=1750,
)
