"""Counts the main loops of the default kernels for large GEMMs, beside plain Triton's for the same tile.

Nothing runs on a GPU: bank conflicts come from the emulator, and the rating from llvm-mca. Needs the `oracles` extra.
"""

import re

from benchmarks.amd_gemms import Gemm, in_roller, in_triton
from roller.lowering.amd.listing import instruction_mix, main_loop
from tests.amd.loops import LARGE_DEFAULTS, emulated_conflicts, matrix_share

COLUMNS = ("matrix", "vector_alu", "accumulator_copies", "spills", "draining_waits", "lds_reads", "lds_writes")


def row(name: str, assembly: str, target: str, conflicts: object) -> str:
    loop = main_loop(assembly)
    mix, registers = instruction_mix(loop), re.findall(r"TotalNumVgprs: (\d+)", assembly)[-1]
    counts = "".join(f"{mix[column]:{len(column) + 2}}" for column in COLUMNS)
    return f"  {name:8}{counts}{registers:>11}{conflicts:>11}{matrix_share(loop, target):>10.0%}"


def main() -> None:
    print(" " * 10 + "".join(f"  {column}" for column in (*COLUMNS, "registers", "conflicts", "llvm-mca")))
    for target, kind in LARGE_DEFAULTS:
        program = in_roller(Gemm(target, kind))
        gemm = Gemm(target, kind, tuple(program.parameters[f"mac_{axis}"] for axis in "mnk"))
        print(gemm)
        print(row("Roller", program.assembly, target, emulated_conflicts(program)))
        print(row("Triton", in_triton(gemm).asm["amdgcn"], target, "-"))


if __name__ == "__main__":
    main()
