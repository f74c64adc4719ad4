"""The jobs and shapes (M x N x K), each with the least ratio to its best peer that we aim for."""

from typing import NamedTuple


class Case(NamedTuple):
    kinds: tuple[str, str]
    shape: tuple[int, int, int]
    must: float
    spread: int = 0  # binary orders between the scales of neighbouring blocks
    forms: tuple[str, ...] = ()  # of the weights, besides prepared
    skipped: tuple[str, ...] = ()  # peers
    reads: bool = False  # also time a kernel that only reads the weights


FP4, WEIGHTS_ONLY, MIXED, FP8 = ("mxfp4", "mxfp4"), ("bf16", "mxfp4"), ("mxfp8", "mxfp4"), ("mxfp8", "mxfp8")
LARGE = [(8192, 8192, 8192), (4096, 4096, 4096), (2048, 14336, 4096)]
MIDDLE = (256, 8192, 8192)
SMALL = [(1, 8192, 8192), (16, 8192, 8192), (64, 8192, 8192)]
WIDE = (16, 28672, 8192)

# N x K of layers of Llama 3 (8B, 70B), Qwen 2.5 (7B, 32B, 72B), Qwen 3 4B and gpt-oss.
LAYERS = [
    *((6144, 4096), (4096, 14336), (10240, 8192), (18944, 3584), (3584, 18944)),
    *((5120, 5120), (8192, 29568), (9728, 2560), (5760, 2880), (2880, 4096)),
]
FEW_ROWS = (1, 2, 3, 8, 13, 24, 32, 37, 64, 5)
SOME_ROWS = (110, 147, 270, 333, 420, 500, 96, 640, 777, 160)
MANY_ROWS = (1100, 1750, 2048, 3333, 4096, 8192, 1280, 5000, 2500, 7777)
# Triton's plain kernel has no K tail, and is never near the best peer on the shapes above.
_NO_TRITON = ("Triton",)


def _layers(kinds, rows):
    return [
        Case(kind, (m, *layer), 0.9, skipped=_NO_TRITON) for kind, m, layer in zip(kinds, rows, LAYERS, strict=True)
    ]


SUITES = {
    "large": [
        *(Case(FP4, shape, 1.7, forms=("plain", "aiter")) for shape in LARGE),
        Case(FP4, MIDDLE, 1.5),
        *(Case(kinds, shape, 1.0, forms=("plain",)) for kinds in (WEIGHTS_ONLY, MIXED, FP8) for shape in LARGE),
        *(Case(kinds, MIDDLE, 1.0) for kinds in (WEIGHTS_ONLY, MIXED, FP8)),
    ],
    "small": [
        *(Case(kinds, shape, 1.15, reads=kinds == FP4) for kinds in (FP4, WEIGHTS_ONLY, MIXED) for shape in SMALL),
        *(Case(kinds, WIDE, 1.1, reads=kinds == FP4) for kinds in (FP4, WEIGHTS_ONLY, MIXED)),
        *(Case(FP8, shape, 1.05, reads=True) for shape in (*SMALL, WIDE)),
    ],
    "unscaled": [Case((kind, kind), shape, 0.95) for kind in ("fp16", "bf16", "fp8") for shape in (*LARGE, MIDDLE)],
    "uneven-scales": [Case(FP4, shape, 0.9, spread=8, skipped=_NO_TRITON) for shape in (*LARGE, MIDDLE)],
    "wide-scales": [Case(FP4, shape, 0.9, spread=40, skipped=_NO_TRITON) for shape in (*LARGE, MIDDLE)],
    "models-few-rows": _layers([FP4] * 10, FEW_ROWS),
    "models-some-rows": _layers([WEIGHTS_ONLY, FP4, MIXED] * 3 + [WEIGHTS_ONLY], SOME_ROWS),
    "models-many-rows": _layers([FP4] * 10, MANY_ROWS),
}
