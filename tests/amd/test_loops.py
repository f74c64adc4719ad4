"""The default kernels for large GEMMs have clean main loops."""

import pytest

import roller
from roller.lowering.amd.listing import instruction_mix, main_loop
from tests.amd.loops import LARGE_DEFAULTS, LLVM_MCA, emulated_conflicts, matrix_share
from tests.graph.graphs import mx_gemm
from tests.lowering.gemms import gemm

LISTING = """
.LBB0_1:
	v_mov_b32_e32 v0, 0
.LBB0_2:                 ; %loop
	s_waitcnt vmcnt(0) lgkmcnt(0)
	s_waitcnt vmcnt(10)
	; sched_barrier mask(0x00000000)
	v_mfma_f32_16x16x32_bf16 a[0:3], v[0:3], v[4:7], a[0:3]
	v_accvgpr_read_b32 v1, a0
	buffer_load_dwordx4 v2, s[4:7], 0 offen lds
	buffer_load_dword v3, v2, s[4:7], 0 offen
	scratch_load_dword v4, off, off ; 4-byte Folded Reload
	v_add_u32_e32 v2, 1, v2
	s_barrier
	s_cbranch_scc1 .LBB0_2
	v_add_f32_e32 v0, v0, v0
	s_cbranch_scc1 .LBB0_1
"""


def test_the_mix_counts_the_innermost_loop_with_multiplies():
    mix = instruction_mix(main_loop(LISTING))
    assert [kind for kind, number in mix.items() if number != 1] == ["lds_reads", "lds_writes", "other"]
    assert sum(mix.values()) == 10


@pytest.mark.parametrize(
    ("target", "command"),
    [
        *(pytest.param(target, gemm(kind, out="bf16"), id=f"{target} {kind}") for target, kind in LARGE_DEFAULTS),
        pytest.param("gfx950", mx_gemm(), id="pre-swizzled"),
        pytest.param("gfx950", gemm("bf16", orders="TT"), id="row-major"),
    ],
)
def test_clean_loops(target, command):
    program = roller.compile(command, target)
    stats = program.stats
    assert stats["spills"] == stats["loop_accumulator_copies"] == stats["loop_draining_waits"] == 0
    assert stats["loop_matrix"] >= 128 and 10 * stats["loop_vector_alu"] <= stats["loop_matrix"]
    assert emulated_conflicts(program) == 0


@pytest.mark.oracle
@pytest.mark.skipif(not LLVM_MCA, reason="needs llvm-mca")
def test_llvm_mca_rates_the_mxfp4_loop_near_pure_mfma_time():
    program = roller.compile(gemm("mxfp4"), "gfx950", mac_m=256, mac_n=256, mac_k=256)
    assert matrix_share(main_loop(program.assembly), "gfx950") >= 0.9
