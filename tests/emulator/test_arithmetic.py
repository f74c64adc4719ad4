"""LLVM compiles one random program for a GPU and for this CPU; the emulator must agree with the CPU."""

import numpy as np
import pytest

from tests.emulator.harness import TARGETS, from_ir, run
from tests.emulator.programs import INPUT_BYTES, SLOT_BYTES, Program, random_inputs


def difference(seed, target, uniform, length=60):
    """With `uniform`, a workgroup computes one row, so LLVM picks scalar instructions."""
    program, inputs = Program(seed, length), random_inputs(seed, 128)
    kernel = from_ir(
        f"""
        %first = mul i32 %group, 64
        %row = add i32 {"%group, 0" if uniform else "%first, %thread"}
        %source = getelementptr [{INPUT_BYTES} x i8], ptr addrspace(1) %in, i32 %row
        %target = getelementptr [{SLOT_BYTES * length} x i8], ptr addrspace(1) %out, i32 %row
        {program.text("ptr addrspace(1)")}
        """,
        target,
        threads=1 if uniform else 64,
    )
    expected = program.on_cpu(inputs)
    got = np.zeros_like(expected)
    run(kernel, inputs, got, *((128, 1) if uniform else (2, 64)))
    return program.first_difference(got, expected)


@pytest.mark.parametrize("uniform", [False, True], ids=["vector", "scalar"])
@pytest.mark.parametrize("target", TARGETS)
def test_random_programs_match_the_cpu(target, uniform):
    for seed in range(2):
        assert difference(10 * TARGETS.index(target) + 5 * uniform + seed, target, uniform) is None
