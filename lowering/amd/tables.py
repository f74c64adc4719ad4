"""AMD's GPUs: matrix and copy instructions with their lane layouts, memory sizes and banks."""

from itertools import product

from roller.lowering.copies import LoadToShared
from roller.lowering.fragments import Fragment, digits
from roller.lowering.target import MatrixInstruction, Target, plain_fma
from roller.ops.types import BF6, BF8, BF16, E8M0, FP4, FP6, FP8, FP16, FP32, DataType

F8F6F4 = (FP8, BF8, FP6, BF6, FP4)  # in the order of their format codes


def _mfma(name: str, size: int, depth: int, types: tuple[DataType, DataType], clocks: int) -> MatrixInstruction:
    """An MFMA of size x size x depth. A lane holds one row of an operand, and one run along k or two."""
    groups = 64 // size
    scaled = name == "f8f6f4"

    def operand(axis: str, dtype: DataType) -> Fragment:
        run = 16 if scaled and dtype.bits == 8 else depth // groups
        beyond = digits("k", depth // (run * groups), run * groups)
        return Fragment(digits(axis, size) + digits("k", groups, run), digits("k", run) + beyond)

    rows = digits("i", 4) + digits("i", size // (4 * groups), 4 * groups)
    fragments = {
        "a": operand("i", types[0]),
        "b": operand("j", types[1]),
        "result": Fragment(digits("j", size) + digits("i", groups, 4), rows),
    }
    if not scaled:
        return MatrixInstruction(f"mfma.f32.{size}x{size}x{depth}{name}", (size, size, depth), types, fragments, clocks)
    for role, axis in (("scale_a", "i"), ("scale_b", "j")):
        fragments[role] = Fragment(digits(axis, size) + digits("k", groups, 32), ())
    name = f"mfma.scale.f32.{size}x{size}x{depth}.f8f6f4"
    return MatrixInstruction(name, (size, size, depth), types, fragments, clocks, (E8M0,), 32)


def _both_sizes(name: str, depth: int, a: DataType, b: DataType, clocks: int) -> list[MatrixInstruction]:
    """The 16 x 16 x depth form and the 32 x 32 one, which is half as deep."""
    return [_mfma(name, 16, depth, (a, b), clocks), _mfma(name, 32, depth // 2, (a, b), clocks * 2)]


def _groups(*halves: list[range]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(lane + half for run in runs for lane in run) for half in (0, 32) for runs in halves)


GFX950 = Target(
    name="gfx950",
    vendor="amd",
    wave_size=64,
    units=256,
    shared_bytes=160 * 1024,
    registers=4 * 512 * 64,
    max_registers=512,
    matrix=(
        *(
            entry
            for a, b in product(F8F6F4, repeat=2)
            for entry in _both_sizes("f8f6f4", 128, a, b, 32 if 8 in (a.bits, b.bits) else 16)
        ),
        *_both_sizes(".bf16", 32, BF16, BF16, 16),
        *_both_sizes(".f16", 32, FP16, FP16, 16),
        *_both_sizes("f32", 4, FP32, FP32, 32),
        plain_fma(64),
    ),
    copies=(LoadToShared(16), LoadToShared(4)),
    banks=64,
    bank_groups={
        16: _groups([range(4), range(12, 16), range(20, 28)], [range(4, 12), range(16, 20), range(28, 32)]),
    },
    chiplets=8,
    bytes_per_clock=3000,
)

AMD_TARGETS = (GFX950,)
