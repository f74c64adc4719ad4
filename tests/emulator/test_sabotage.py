"""Taking a wait or a barrier out of one of Roller's own kernels is reported."""

import dataclasses
import re

import numpy as np
import pytest

import roller
from roller import emulator

TRIPS = 3  # an instruction that each wave runs this often is in the main loop
KINDS = {
    "barrier": (r"s_barrier", "LDS race|unwritten LDS"),
    "wait for global memory": (r"s_wait.*(vm|load|async|tensor)cnt", "missing wait"),
    "wait for LDS": (r"s_wait.*(lgkm|ds)cnt", "missing wait"),
}


@pytest.fixture(scope="module", params=["gfx950", "gfx942", "gfx1250"])
def gemm(request):
    """The launch of an MXFP4 GEMM's main kernel: the kernel, its other arguments and its counts."""
    launches, launch, random = [], emulator.launch, np.random.default_rng(0)

    def record(kernel, *arguments, **options):
        launches.append((kernel, arguments, launch(kernel, *arguments, **options)))
        return launches[-1][2]

    a, scale_a = roller.quantize(random.standard_normal((64, 2048), np.float32), "fp4", axis=1)
    b, scale_b = roller.quantize(random.standard_normal((2048, 64), np.float32), "fp4", axis=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator, "launch", record)
        roller.matmul(a, b, scale_a, scale_b, target=request.param, mac_m=64, mac_n=64, split_k=1)
    return launches[-1]


def in_loop(gemm, pattern):
    kernel, _, stats = gemm
    return [
        each
        for each in kernel.instructions
        if re.match(pattern, each.text) and stats.executed_by_line[each.line] >= TRIPS * stats.waves
    ]


def run_without(gemm, removed):
    kernel, arguments, _ = gemm
    kept = [each for each in kernel.instructions if each not in removed]
    emulator.launch(dataclasses.replace(kernel, instructions=kept), *arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_the_main_loop_without_a_kind_of_synchronisation(gemm, kind):
    pattern, message = KINDS[kind]
    with pytest.raises(emulator.EmulatorError, match=message):
        run_without(gemm, in_loop(gemm, pattern))


def test_the_main_loop_without_one_barrier(gemm):
    with pytest.raises(emulator.EmulatorError, match=r"LDS race|unwritten LDS|signals the barrier again"):
        run_without(gemm, in_loop(gemm, r"s_barrier(_wait|$)")[:1])


def test_the_kernel_without_its_first_wait(gemm):
    first = next(each for each in gemm[0].instructions if re.match(r"s_wait.*(lgkm|km)cnt", each.text))
    with pytest.raises(emulator.EmulatorError, match=r"missing wait: s\d+ is still being loaded by `s_load"):
        run_without(gemm, [first])
