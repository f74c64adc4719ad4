"""What a kernel does to save registers changes no bit of its results."""

import re

import numpy as np
import pytest

import roller
from examples.swiglu_mlp import swiglu_mlp
from roller.lowering import compiler
from roller.lowering.economy import ECONOMIES
from roller.testing import assert_no_spills, check
from tests.lowering.gemms import gemm
from tests.ptx.launch import interpreted

CASES = [
    (("bf16", "mxfp4"), (13, 136, 1056), {"mac_m": 16, "mac_n": 64, "mac_k": 512, "workgroup_size_z": 2}),
    (("bf16", "mxfp8"), (70, 136, 416), {"mac_m": 48, "mac_n": 128, "stream_k": "two_tile", "num_wgs": 3}),
    (("mxfp4", "mxfp4"), (70, 136, 416), {"mac_m": 256, "mac_n": 128, "stream_k": "last_wave", "num_wgs": 3}),
]


def assert_same_bits(monkeypatch, make_program, sizes):
    outputs, codes = [], set()
    for economy in (ECONOMIES[0], ECONOMIES[-1]):
        monkeypatch.setattr(compiler, "ECONOMIES", (economy,))
        checked = check(make_program(), sizes=sizes)
        outputs.append(checked.outputs["D"])
        codes.add(checked.program.variants[0].main.binary.assembly)
    assert len(codes) == 2
    np.testing.assert_array_equal(*outputs)


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(("kinds", "sizes", "parameters"), CASES, ids=str)
def test_on_a_gpu(monkeypatch, target, kinds, sizes, parameters):
    assert_same_bits(monkeypatch, lambda: roller.compile(gemm(*kinds), target, **parameters), sizes)


@pytest.mark.parametrize(("kinds", "sizes", "parameters"), CASES, ids=str)
def test_interpreted(monkeypatch, kinds, sizes, parameters):
    assert_same_bits(monkeypatch, lambda: interpreted(gemm(*kinds), **parameters), sizes)


@pytest.mark.parametrize("warpgroups", [2, 3, 4])
def test_waves_ask_for_no_more_registers_than_the_workgroup_has(monkeypatch, warpgroups):
    """They would wait for them for ever."""
    monkeypatch.setattr(compiler, "ECONOMIES", ECONOMIES[-1:])
    tile = {"mac_m": 16, "mac_n": 64 * warpgroups, "workgroup_size_x": 32, "workgroup_size_y": 4 * warpgroups}
    program = roller.compile(gemm("bf16", "mxfp4"), "sm_90a", sizes=(16, 4096, 4096), **tile)
    shares = dict(re.findall(r"setmaxnreg\.(inc|dec)\S+ (\d+)", program.assembly))
    assert warpgroups * int(shares["inc"]) + int(shares["dec"]) <= (warpgroups + 1) * program.stats["registers"]


def test_a_quantised_output_keeps_no_row_addresses_across_the_k_loop():
    assert_no_spills(roller.compile(swiglu_mlp(), "sm_90a", sizes={"M": 2048, "N": 14336, "K": 4096}))


def test_jobs_that_share_a_launch_keep_their_indices_apart(monkeypatch):
    monkeypatch.setattr(compiler, "ECONOMIES", ECONOMIES[-1:])
    check(interpreted(gemm("mxfp4", orders="NT"), rewrite_operands=True), sizes=(70, 72, 96))
