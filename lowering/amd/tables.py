"""AMD's GPUs: matrix and copy instructions, memory sizes and banks. Of two that do the same, the first is preferred."""

from dataclasses import dataclass

from roller.lowering.amd.instructions import mfma, mfma_8_bit, mfma_f8f6f4, wmma_gfx12, wmma_gfx1250
from roller.lowering.boxes import BoxCopy
from roller.lowering.copies import LaneExchange, LoadToShared
from roller.lowering.target import MatrixInstruction, Target, plain_fma
from roller.ops.types import BF8, BF8_FNUZ, BF16, FP8, FP8_FNUZ, FP16, FP32, DataType

_KIB = 1024


@dataclass(frozen=True, eq=False)
class AmdTarget(Target):
    eight_bit: tuple[DataType, ...] = ()  # what its conversions call fp8 and bf8
    scaled_conversions: bool = False  # one instruction widens two values and applies their scale
    rounds_to_bf16: bool = False
    entry_words: tuple[int, ...] = ()  # that every kernel must start with

    @property
    def is_cdna(self) -> bool:
        """These have accumulation registers, and one instruction that waits on every counter."""
        return self.wave_size == 64


def _groups(*halves: list[int]) -> tuple[tuple[int, ...], ...]:
    """From the first lanes of runs of four, in the lower half of a wave."""
    return tuple(
        tuple(first + lane + half for first in runs for lane in range(4)) for half in (0, 32) for runs in halves
    )


def _cdna3_16_bit(clocks: int, unit: str = "fp32") -> tuple[MatrixInstruction, ...]:
    return (
        *mfma("bf16.1k", 16, (BF16, BF16), "i16", clocks, unit),
        *mfma("f16", 16, (FP16, FP16), "half", clocks, unit),
    )


_MFMA_FP32 = tuple(mfma("f32", 4, (FP32, FP32), "float", 32))

GFX950 = AmdTarget(
    name="gfx950",
    vendor="amd",
    wave_size=64,
    units=256,
    shared_bytes=160 * _KIB,
    registers=4 * 512 * 64,
    max_registers=512,
    operand_registers=256,
    matrix=(
        *mfma_f8f6f4(),
        *mfma_8_bit(FP8, BF8),
        *mfma(".bf16", 32, (BF16, BF16), "bfloat", 16),
        *mfma(".f16", 32, (FP16, FP16), "half", 16),
        *_cdna3_16_bit(16),
        *_MFMA_FP32,
        plain_fma(64),
    ),
    copies=(
        LoadToShared(16),
        LoadToShared(4),
        LaneExchange("ds.read.tr16.b64", 16, 4, lambda lane, at: (lane // 16 * 16 + lane % 4 * 4 + at, lane // 4 % 4)),
        LaneExchange("ds.read.tr8.b64", 8, 8, lambda lane, at: (lane // 16 * 16 + lane % 2 * 8 + at, lane // 2 % 8)),
        LaneExchange("ds.read.tr4.b64", 4, 16, lambda lane, at: (lane // 16 * 16 + at, lane % 16)),
    ),
    banks=64,
    write_banks=32,
    bank_groups={16: _groups([0, 12, 20, 24], [4, 8, 16, 28])},
    lane_swaps=(16, 32),
    chiplets=8,
    bytes_per_clock=3000,
    eight_bit=(FP8, BF8),
    scaled_conversions=True,
    rounds_to_bf16=True,
)

GFX942 = AmdTarget(
    name="gfx942",
    vendor="amd",
    wave_size=64,
    units=304,
    shared_bytes=64 * _KIB,
    registers=4 * 512 * 64,
    max_registers=512,
    operand_registers=256,
    matrix=(*mfma_8_bit(FP8_FNUZ, BF8_FNUZ), *_cdna3_16_bit(16), *_MFMA_FP32, plain_fma(64)),
    copies=(LoadToShared(4),),
    bank_groups={16: _groups([0, 20], [4, 16], [8, 28], [12, 24])},
    chiplets=8,
    bytes_per_clock=2500,
    eight_bit=(FP8_FNUZ, BF8_FNUZ),
)

GFX1250 = AmdTarget(
    name="gfx1250",
    vendor="amd",
    wave_size=32,
    units=256,
    shared_bytes=320 * _KIB,
    registers=4 * 1024 * 32,
    max_registers=1024,
    matrix=(*wmma_gfx1250(), plain_fma(32)),
    copies=(
        *(LoadToShared(size, checks_bounds=False) for size in (16, 8, 4)),
        BoxCopy("tensor.load.to.lds", granule=4),
        LaneExchange("ds.load.tr16.b128", 16, 8, lambda lane, at: (lane // 8 * 8 + at, lane % 8)),
        LaneExchange(
            "ds.load.tr8.b64",
            8,
            8,
            lambda lane, at: (lane // 16 * 16 + lane // 4 % 2 * 8 + at, lane % 4 + lane // 8 % 2 * 4),
        ),
        LaneExchange("ds.load.tr4.b64", 4, 16, lambda lane, at: (lane // 8 % 2 * 16 + at, lane % 8 + lane // 16 * 8)),
    ),
    banks=64,
    max_cluster=16,
    chiplets=8,
    bytes_per_clock=8000,
    experimental=True,
    longest_epilogue=6144,
    eight_bit=(FP8, BF8),
    rounds_to_bf16=True,
    # Zeroes s[64:65], then v_nop and global_prefetch_b8: it avoids a hardware fault that LLVM 22 does not know of.
    entry_words=(0xBEC00180, 0x7E000000, 0xEE174040, 0x00040000, 0),
)

GFX1201 = AmdTarget(
    name="gfx1201",
    vendor="amd",
    wave_size=32,
    units=32,  # workgroup processors, which is what HIP counts
    shared_bytes=64 * _KIB,
    registers=4 * 1536 * 32,
    max_registers=256,
    matrix=(*wmma_gfx12(), plain_fma(32)),
    bytes_per_clock=250,
    eight_bit=(FP8, BF8),
)

GFX90A = AmdTarget(
    name="gfx90a",
    vendor="amd",
    wave_size=64,
    units=104,
    shared_bytes=64 * _KIB,
    registers=4 * 512 * 64,
    max_registers=512,
    operand_registers=256,
    matrix=(
        *_cdna3_16_bit(32, "flushing"),
        *mfma("bf16", 8, (BF16, BF16), "i16", 32, "flushing"),
        *_MFMA_FP32,
        plain_fma(64),
    ),
    copies=(LoadToShared(4),),
    bytes_per_clock=950,
)

AMD_TARGETS = (GFX950, GFX942, GFX1250, GFX1201, GFX90A)
