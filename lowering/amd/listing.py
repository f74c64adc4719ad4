"""Reads an assembly listing: its main loop, and the mix of instructions there."""

import re
from collections.abc import Sequence

# An instruction counts as the first kind that it matches.
_KINDS = {
    "matrix": r"v_(?:mfma|wmma)",
    "accumulator_copies": r"v_accvgpr",
    "spills": r"scratch_|v_(?:read|write)lane",
    "vector_alu": r"v_",
    "lds_reads": r"ds_(?:read|load)",
    "lds_writes": r"ds_(?:write|store)",
    "loads_to_lds": r"\w+_to_lds|buffer_load.* lds",
    "loads": r"(?:buffer|global)_load",
    "barriers": r"s_barrier(?:_wait\b|$)",
    "draining_waits": r"s_waitcnt .*vmcnt\(0\)|s_wait_(?:load|async|tensor)cnt 0x0$|s_wait_loadcnt_dscnt 0x\w\w?$",
    "waits": r"s_wait",
    "scalar": r"s_",
    "other": r"",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()))
_LABEL_OR_BRANCH = re.compile(r"^(\.LBB\w+):|^\s+s_c?branch\w* (\.LBB\w+)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s+([a-z][^;\n]*?) *(?:;.*)?$", re.MULTILINE)
_MULTIPLY = re.compile(r"v_(?:mfma|wmma)")
_PLAIN_MULTIPLY = re.compile(r"v_(?:pk_|dual_)?fma")


def main_loop(assembly: str) -> list[str]:
    """The loop with the most multiplies, of the innermost ones. A far sparser one is a fallback."""
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}  # by the loop's start
    for found in _LABEL_OR_BRANCH.finditer(assembly):
        if found[1]:
            labels[found[1]] = found.start()
        elif found[2] in labels:
            ends[labels[found[2]]] = found.end()
    multiply = _MULTIPLY if _MULTIPLY.search(assembly) else _PLAIN_MULTIPLY
    loops = {(start, end): n for start, end in ends.items() if (n := len(multiply.findall(assembly, start, end)))}
    innermost = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    density = {(start, end): loops[start, end] / (end - start) for start, end in innermost}
    dense = (loop for loop in innermost if 2 * density[loop] >= max(density.values()))
    return _INSTRUCTION.findall(assembly, *max(dense, key=loops.__getitem__, default=(0, 0)))


def instruction_mix(instructions: Sequence[str]) -> dict[str, int]:
    kinds = [found.lastgroup for found in map(_KIND.match, instructions) if found]
    return {kind: kinds.count(kind) for kind in _KINDS}
