"""What differs between the emulated GPUs, apart from their opcodes."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    generation: int  # 9 for CDNA, 12 for RDNA4 and its successor
    lanes: int
    lds_bytes: int
    lds_banks: int
    fnuz: bool = False  # which family its fp8 and bf8 instructions use
    writes_back: bool = False  # it has several L2 caches, so a release must write one back


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("gfx90a", 9, 64, 64 * KIB, 32),
        Architecture("gfx942", 9, 64, 64 * KIB, 32, fnuz=True, writes_back=True),
        Architecture("gfx950", 9, 64, 160 * KIB, 64, writes_back=True),
        Architecture("gfx1200", 12, 32, 64 * KIB, 32),
        Architecture("gfx1201", 12, 32, 64 * KIB, 32),
        Architecture("gfx1250", 12, 32, 320 * KIB, 64, writes_back=True),
    )
}
