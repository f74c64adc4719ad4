"""Measures of a main loop, for the tests and the benchmark."""

import re
import shutil
import subprocess

import roller
from roller.testing import check

LARGE_DEFAULTS = [
    ("gfx950", "mxfp4"),
    ("gfx950", "mxfp8"),
    ("gfx950", "bf16"),
    ("gfx942", "fp8_fnuz"),
    ("gfx942", "bf16"),
]
LLVM_MCA = shutil.which("llvm-mca-22") or shutil.which("llvm-mca")


def emulated_conflicts(program):
    """Runs one tile with the same parameters, checks the result, and gives the bank conflicts."""
    parameters = program.parameters
    small = roller.compile(program.command, program.target.name, emulate=True, **parameters)
    check(small, sizes=(parameters["mac_m"], parameters["mac_n"], 1024))
    return small.stats["bank_conflicts"]


def matrix_share(loop, target):
    """The cycles that llvm-mca gives the loop's matrix instructions alone, over those of the whole loop."""

    def cycles(lines):
        command = [LLVM_MCA, "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={target}"]
        report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
        return int(re.search(r"Total Cycles: +(\d+)", report)[1])

    return cycles(line for line in loop if line.startswith("v_mfma")) / cycles(loop)
