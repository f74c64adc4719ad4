"""Times a compile beside Triton's, for the same GEMM and tile: no cache, and a warm process on both sides.

Both sides end with a listing and a loadable code object. Needs the `oracles` extra.
"""

import os
import statistics
import sys
import tempfile
import time

os.environ["ROLLER_CACHE_MB"] = "0"
os.environ["TRITON_ALWAYS_COMPILE"] = "1"
_folder = tempfile.TemporaryDirectory()
os.environ["TRITON_CACHE_DIR"] = os.environ["ROLLER_CACHE_DIR"] = _folder.name  # a limit of 0 still reads old entries

from benchmarks.amd_gemms import Gemm, in_roller, in_triton  # noqa: E402

GEMMS = [
    Gemm("gfx950", "mxfp4", (256, 256, 256)),
    Gemm("gfx950", "mxfp4", (128, 128, 256)),
    Gemm("gfx950", "mxfp8", (256, 256, 128)),
    Gemm("gfx950", "mxfp8", (128, 128, 128)),
    Gemm("gfx950", "bf16", (256, 256, 64)),
    Gemm("gfx950", "bf16", (128, 128, 64)),
    Gemm("gfx942", "fp8_fnuz", (256, 128, 128)),
    Gemm("gfx942", "bf16", (128, 128, 64)),
    Gemm("gfx1250", "mxfp4", (128, 128, 256)),
]


def forget() -> None:
    """Empties what Roller remembers within the process."""
    for module in [module for name, module in sys.modules.items() if name.startswith("roller.")]:
        for member in vars(module).values():
            if hasattr(member, "cache_clear"):
                member.cache_clear()


def main(rounds: int = 5) -> None:
    print(f"{'':36}{'Roller':>8}{'Triton':>8}{'ratio':>7}   (seconds, median of {rounds})")
    for gemm in GEMMS:
        ours, theirs = [], []
        for _ in range(rounds + 1):
            forget()
            start = time.perf_counter()
            assert in_roller(gemm).code_object
            middle = time.perf_counter()
            assert in_triton(gemm).asm["hsaco"]
            ours.append(middle - start)
            theirs.append(time.perf_counter() - middle)
        a, b = statistics.median(ours[1:]), statistics.median(theirs[1:])
        print(f"{gemm!s:36}{a:8.3f}{b:8.3f}{a / b:7.2f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
