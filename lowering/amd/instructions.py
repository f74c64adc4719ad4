"""AMD's matrix instructions: the lane layouts of MFMA and WMMA, and how LLVM's intrinsics take their operands."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from roller.lowering.fragments import REPLICA, Fragment, digits
from roller.lowering.target import MatrixInstruction
from roller.ops.types import BF6, BF8, BF16, E4M3, E5M3, E8M0, FP4, FP6, FP8, FP16, FP32, DataType

F8F6F4 = (FP8, BF8, FP6, BF6, FP4)  # these two are in the order of their format codes
SCALE_FORMATS = (E8M0, E5M3, E4M3)

Pair = tuple[DataType, DataType]


@dataclass(frozen=True, eq=False)
class Intrinsic(MatrixInstruction):
    """`arguments` are constants such as "i1 0", or else name an operand or a property of one, such as "format_a"."""

    lane: str = "i32"  # the LLVM type of one lane of the vectors a and b
    arguments: str = "a, b, result, i32 0, i32 0, i32 0"
    overloaded: bool = False
    function: str = ""  # LLVM's name for it, if that is another


def _operand(axis: str, lines: int, lanes: int, depth: int, run: int) -> Fragment:
    """A lane holds one line. Along k, the groups of lanes take turns of `run` values."""
    groups = lanes // lines
    beyond = digits("k", depth // (run * groups), run * groups)
    return Fragment(digits(axis, lines) + digits("k", groups, run), digits("k", run) + beyond)


def _eight_bit_names(types: Pair) -> str:
    return ".".join(dtype.name[:3] for dtype in types)


def _mfma_fragments(size: int, depth: int, runs: tuple[int, int]) -> dict[str, Fragment]:
    groups = 64 // size
    rows = digits("i", 4) + digits("i", size // (4 * groups), 4 * groups)
    return {
        "a": _operand("i", size, 64, depth, runs[0]),
        "b": _operand("j", size, 64, depth, runs[1]),
        "result": Fragment(digits("j", size) + digits("i", groups, 4), rows),
    }


def mfma(suffix: str, depth: int, types: Pair, lane: str, clocks: int, unit: str = "fp32") -> Iterator[Intrinsic]:
    """The 16 x 16 x depth form and the 32 x 32 one, which is half as deep."""
    for size, deep in ((16, depth), (32, depth // 2)):
        fragments = _mfma_fragments(size, deep, (depth // 4, depth // 4))
        name = f"mfma.f32.{size}x{size}x{deep}{suffix}"
        yield Intrinsic(name, (size, size, deep), types, fragments, clocks * size / 16, unit=unit, lane=lane)


def mfma_8_bit(*family: DataType) -> Iterator[Intrinsic]:
    for a, b in product(family, repeat=2):
        yield from mfma(f".{_eight_bit_names((a, b))}", 32, (a, b), "i64", 16)


def mfma_f8f6f4() -> Iterator[Intrinsic]:
    """Unscaled and scaled. One intrinsic serves for both: constant zeros as its scales select the first."""
    for (a, b), (size, depth) in product(product(F8F6F4, repeat=2), ((16, 128), (32, 64))):
        fragments = _mfma_fragments(size, depth, (16 if a.bits == 8 else 32, 16 if b.bits == 8 else 32))
        stem, operands = f"f32.{size}x{size}x{depth}.f8f6f4", "a, b, result, format_a, format_b"
        unscaled = Intrinsic(
            f"mfma.{stem}",
            (size, size, depth),
            (a, b),
            fragments,
            clocks=size * (2 if 8 in (a.bits, b.bits) else 1),
            arguments=operands + ", i32 0" * 4,
            overloaded=True,
            function=f"mfma.scale.{stem}",
        )
        yield unscaled
        blocks = digits("k", 64 // size, 32)
        scales = {
            f"scale_{role}": Fragment(digits(axis, size) + blocks, ()) for role, axis in zip("ab", "ij", strict=True)
        }
        yield replace(
            unscaled,
            name=unscaled.function,
            fragments=fragments | scales,
            scale_types=((a, E8M0), (b, E8M0)),
            block=32,
            arguments=f"{operands}, byte_a, scale_a, byte_b, scale_b",
        )


def _wmma_fragments(rows: int, depth: int, runs: tuple[int, int], block: int = 0) -> dict[str, Fragment]:
    a, lower = _operand("i", 16, 32, depth, runs[0]), digits("i", rows // 16, 16)
    fragments = {
        "a": Fragment(a.threads, a.registers + lower),
        "b": _operand("j", 16, 32, depth, runs[1]),
        "result": Fragment(digits("j", 16) + digits("i", 2, 8), digits("i", 8) + lower),
    }
    for role, axis, lines in (("scale_a", "i", rows), ("scale_b", "j", 16)) if block else ():
        fragments[role] = Fragment(
            digits(axis, lines) + digits(REPLICA, 32 // lines), digits("k", depth // block, block)
        )
    return fragments


def _wmma(suffix: str, depth: int, run: int, types: Pair, clocks: int, lane: str, arguments: str) -> Intrinsic:
    return Intrinsic(
        f"wmma.f32.16x16x{depth}.{suffix}",
        (16, 16, depth),
        types,
        _wmma_fragments(16, depth, (run, run)),
        clocks,
        narrow_sums=types[0] if types[0].bits == 16 else None,
        lane=lane,
        arguments=arguments,
        overloaded=True,
    )


def wmma_gfx12() -> Iterator[Intrinsic]:
    for a, b in product((FP8, BF8), repeat=2):
        yield _wmma(_eight_bit_names((a, b)), 16, 8, (a, b), 8, "i32", "a, b, result")
    yield _wmma("bf16", 16, 4, (BF16, BF16), 16, "i16", "a, b, result, narrow_half")
    yield _wmma("f16", 16, 4, (FP16, FP16), 16, "half", "a, b, result, narrow_half")


def _wmma_deep(rows: int, types: Pair, operands: str) -> Iterator[Intrinsic]:
    """The forms that are 128 deep: unscaled, and with each type of scales for blocks of 32 and of 16."""
    a, b = types
    stem, runs = (
        f"f32.{rows}x16x128.{'f8f6f4' if rows == 16 else 'f4'}",
        (16 if a.bits == 8 else 32, 16 if b.bits == 8 else 32),
    )
    scaled = f"{operands}, i32 0, scale_format_a, scale_a, i32 0, scale_format_b, scale_b, i1 0, i1 0"
    forms = [(f"wmma.{stem}", 0, E8M0, operands)] + [
        (f"wmma.{prefix}.{stem}", block, scale_type, scaled)
        for prefix, block in (("scale", 32), ("scale16", 16))
        for scale_type in (SCALE_FORMATS if FP4 in types else (E8M0,))
    ]
    for name, block, scale_type, arguments in forms:
        yield Intrinsic(
            name,
            (rows, 16, 128),
            types,
            _wmma_fragments(rows, 128, runs, block),
            clocks=8,
            scale_types=tuple((dtype, scale_type if dtype is FP4 else E8M0) for dtype in types if block),
            block=block,
            arguments=arguments,
            overloaded=True,
        )


def wmma_gfx1250() -> Iterator[Intrinsic]:
    for a, b in product((FP8, BF8), repeat=2):
        yield _wmma(_eight_bit_names((a, b)), 64, 16, (a, b), 4, "i32", "a, b, i16 0, result, i1 0, i1 0")
    for a, b in product(F8F6F4, repeat=2):
        yield from _wmma_deep(16, (a, b), "format_a, a, format_b, b, i16 0, result")
    yield from _wmma_deep(32, (FP4, FP4), "a, b, i16 0, result")
    with_signs = "i1 0, a, i1 0, b, i16 0, result, i1 0, i1 0"
    yield _wmma("bf16", 32, 8, (BF16, BF16), 8, "bfloat", with_signs)
    yield _wmma("f16", 32, 8, (FP16, FP16), 8, "half", with_signs)
    yield _wmma("f32", 4, 2, (FP32, FP32), 16, "float", with_signs)
