"""Each rule that the emulator enforces: a kernel that keeps it, and the same kernel breaking it."""

import numpy as np
import pytest

from roller import emulator
from roller.emulator import EmulatorError
from tests.emulator.harness import from_assembly, run

# v1 is the thread's dword offset, s[4:5] the source and s[6:7] the result.
START = """
    s_load_dwordx4 s[4:7], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 2, v0
    s_waitcnt lgkmcnt(0)
"""
SOURCE = np.arange(1000, 1256, dtype=np.uint32)


def result_of(body, threads=128, **options):
    """Runs `body`, then stores v2."""
    result = np.zeros(threads, np.uint32)
    run(from_assembly(f"{START}{body}\nglobal_store_dword v1, v2, s[6:7]"), SOURCE, result, threads=threads, **options)
    return result


def without(body, marker):
    kept = [line for line in body.splitlines() if not line.endswith(f"; {marker}")]
    assert len(kept) == len(body.splitlines()) - 1
    return "\n".join(kept)


EXCHANGE = """
    global_load_dword v3, v1, s[4:5]
    s_waitcnt vmcnt(0) ; load
    ds_write_b32 v1, v3
    s_waitcnt lgkmcnt(0) ; write
    s_barrier ; filled
    v_xor_b32_e32 v4, 0x100, v1
    ds_read_b32 v2, v4
    s_waitcnt lgkmcnt(0) ; read
    s_barrier ; emptied
    ds_write_b32 v1, v0
"""


def test_waves_exchange_through_lds():
    np.testing.assert_array_equal(result_of(EXCHANGE), SOURCE[np.arange(128) ^ 64])


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("load", r"`ds_write_b32 v1, v3`.*missing wait.*global_load_dword"),
        ("write", r"`ds_read_b32 v2, v4`.*LDS race.*written by wave 1 in `ds_write_b32 v1, v3`"),
        ("filled", r"`ds_read_b32 v2, v4`.*missing barrier"),
        ("read", r"`ds_write_b32 v1, v0`.*LDS race.*read by wave \d in `ds_read_b32"),
        ("emptied", r"`ds_write_b32 v1, v0`.*missing barrier"),
    ],
)
def test_each_missing_wait_or_barrier_is_named(marker, message):
    with pytest.raises(EmulatorError, match=message):
        result_of(without(EXCHANGE, marker))


def test_a_counted_wait_completes_only_the_oldest_loads():
    loads = "global_load_dword v2, v1, s[4:5]\nglobal_load_dword v3, v1, s[4:5]\ns_waitcnt vmcnt(1)\n"
    np.testing.assert_array_equal(result_of(loads), SOURCE[:128])
    with pytest.raises(EmulatorError, match="missing wait: vector register 3"):
        result_of(loads + "v_mov_b32_e32 v3, 0")


@pytest.mark.parametrize(
    ("load", "wait", "most"),
    [
        ("global_load_dword {}, v1, s[4:5]", "lgkmcnt(0)", 63),
        ("ds_bpermute_b32 {}, v1, v0", "vmcnt(0)", 15),
    ],
)
def test_a_counter_that_a_wait_leaves_out_stands_at_its_maximum(load, wait, most):
    def body(newer):
        return "\n".join([load.format("v2"), *[load.format("v3")] * newer, f"s_waitcnt {wait}"])

    result_of(body(most))
    with pytest.raises(EmulatorError, match="missing wait"):
        result_of(body(most - 1))


def test_counted_waits_follow_each_waves_own_path():
    body = """
        global_load_dword v2, v1, s[4:5]
        v_cmp_gt_u32_e32 vcc, 64, v0
        s_cbranch_vccz .skip
        global_load_dword v3, v1, s[4:5]
    .skip:
        s_waitcnt vmcnt(1)
    """
    np.testing.assert_array_equal(result_of(body, threads=64), SOURCE[:64])
    with pytest.raises(EmulatorError, match=r"wave 1 of workgroup \(0, 0, 0\): missing wait"):
        result_of(body)


def test_scalar_loads_arrive_in_any_order():
    body = "s_load_dword s8, s[4:5], 0x4\ns_load_dword s9, s[4:5], 0x8\ns_waitcnt lgkmcnt({})\nv_mov_b32_e32 v2, s8"
    assert result_of(body.format(0))[0] == 1001
    with pytest.raises(EmulatorError, match="missing wait: s8"):
        result_of(body.format(1))


def test_a_load_may_overwrite_one_of_its_own_queue_only():
    first = "ds_write_b32 v1, v0\nglobal_load_dword v2, v1, s[4:5]\n"
    assert result_of(first + "global_load_dword v2, v1, s[4:5] offset:8\ns_waitcnt vmcnt(0)")[0] == 1002
    with pytest.raises(EmulatorError, match="missing wait"):
        result_of(first + "ds_read_b32 v2, v1\ns_waitcnt vmcnt(0) lgkmcnt(0)")


def test_a_load_to_lds_arrives_when_waited_for():
    body = """
        s_mov_b32 m0, 16
        global_load_lds_dword v1, s[4:5] offset:4
        s_waitcnt vmcnt(0) ; copy
        ds_read_b32 v2, v1 offset:20
        s_waitcnt lgkmcnt(0)
    """
    np.testing.assert_array_equal(result_of(body, threads=64), SOURCE[1:65])
    with pytest.raises(EmulatorError, match=r"missing wait.*global_load_lds_dword.*still in flight"):
        result_of(without(body, "copy"), threads=64)


def test_waves_may_share_a_dword_or_agree_on_a_value():
    interleaved = """
        v_and_b32_e32 v3, 0xfc, v1
        v_lshrrev_b32_e32 v4, 6, v0
        v_lshl_add_u32 v4, v4, 1, v3
        ds_write_b16 v4, v0
        s_waitcnt lgkmcnt(0)
        s_barrier
        ds_read_b32 v2, v3
        s_waitcnt lgkmcnt(0)
    """
    assert result_of(interleaved)[1] == 1 | 65 << 16
    result_of("v_and_b32_e32 v3, 0xfc, v1\nds_write_b32 v3, v3")
    with pytest.raises(EmulatorError, match="LDS race"):
        result_of("v_and_b32_e32 v3, 0xfc, v1\nds_write_b32 v3, v0")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ds_read_b32 v2, v1", "unwritten LDS"),
        ("ds_write_b8 v1, v0\nds_read_u16 v2, v1", "unwritten LDS: reads LDS byte 1,"),
        ("ds_write_b32 v1, v0 offset:516", "stray LDS access: 4 bytes at 1024"),
        ("global_load_dword v2, v1, s[4:5] offset:516", "wave 1 .* offset 1024 of source, which has 1024 bytes"),
        ("global_load_dword v2, v1, s[4:5] offset:-4", "offset -4 of source"),
        ("global_store_dword v1, v0, s[4:5]", "source, which is read-only"),
        ("s_mov_b32 s5, 0\nglobal_load_dword v2, v1, s[4:5]", "nothing is mapped"),
        ("scratch_load_dword v2, off, off", "stray scratch access"),
        ("v_frobnicate_b32 v2, v1", "`v_frobnicate_b32 v2, v1` .* does not know"),
        ("v_add_u32_e32 v2, v1", "does not know this form"),
        ("v_mov_b32_e32 v64, v1", "v64.*more registers than"),
        ("s_branch .nowhere", "no label .nowhere"),
        ("s_add_u32 s4, s4, 2\ns_load_dword s8, s[4:5], 0x0", "misaligned access"),
        ("ds_read_b64_tr_b16 v[2:3], v1", "misaligned access: 0x4 is no multiple of 8"),
        ("s_mov_b32 s7, 0\nbuffer_load_dword v2, v1, s[4:7], 0 offen", "needs a data format"),
        ("s_trap 2", "trapped"),
        ("s_mov_b32 exec_lo, 1\nv_mfma_f32_16x16x4_f32 v[4:7], v0, v1, 0", "needs all lanes"),
        (".again:\ns_branch .again", "deadlock.*`s_branch .again`"),
        (".again:\nv_add_u32_e32 v2, 1, v2\ns_branch .again", "runaway loop"),
    ],
)
def test_illegal_kernels_are_reported(body, message):
    with pytest.raises(EmulatorError, match=message):
        result_of(body, step_limit=2000)


def test_buffers_check_each_dword_and_count_the_scalar_offset():
    body = """
        s_mov_b64 s[8:9], s[4:5]
        s_mov_b32 s10, 22
        s_mov_b32 s11, 0x27000
        s_mov_b32 s12, 4
        buffer_load_dwordx2 v[2:3], v1, s[8:11], s12 offen offset:4
        s_waitcnt vmcnt(0)
        v_lshl_or_b32 v2, v3, 16, v2
    """
    assert result_of(body)[:4].tolist() == [1002 | 1003 << 16, 1003 | 1004 << 16, 1004, 0]


def test_a_long_branch_as_llvm_writes_it():
    body = """
        v_mov_b32_e32 v2, 1
        s_getpc_b64 s[8:9]
    .Lpost_getpc0:
        s_add_u32 s8, s8, (.LBB0_1-.Lpost_getpc0)&4294967295
        s_addc_u32 s9, s9, (.LBB0_1-.Lpost_getpc0)>>32
        s_setpc_b64 s[8:9]
        v_mov_b32_e32 v2, 2
    .LBB0_1:
    """
    assert result_of(body)[0] == 1


def test_a_wave_that_has_ended_holds_up_no_barrier():
    body = "v_cmp_gt_u32_e32 vcc, 64, v0\ns_cbranch_vccnz .stay\ns_endpgm\n.stay:\ns_barrier\nv_mov_b32_e32 v2, 7"
    assert result_of(body).tolist() == [7] * 64 + [0] * 64


def test_a_split_barrier_that_nobody_signals_is_a_deadlock():
    with pytest.raises(EmulatorError, match=r"deadlock.*s_barrier_wait"):
        run(from_assembly("s_barrier_wait -1", "gfx1201"), SOURCE, SOURCE.copy())


def test_waiting_for_a_workgroup_that_is_not_resident_is_a_deadlock():
    body = """
        v_mov_b32_e32 v3, 0
        s_cmp_eq_u32 s2, 1
        s_cbranch_scc1 .raise
    .poll:
        global_load_dword v2, v3, s[6:7] sc1
        s_waitcnt vmcnt(0)
        v_cmp_eq_u32_e32 vcc, 0, v2
        s_cbranch_vccnz .poll
        s_endpgm
    .raise:
        v_mov_b32_e32 v2, 5
    """
    assert result_of(body, groups=2)[0] == 5
    with pytest.raises(EmulatorError, match=r"deadlock.*workgroup \(0, 0, 0\)"):
        result_of(body, groups=2, order="serial")


@pytest.mark.parametrize(
    ("target", "opcode", "stride", "conflicts"),
    [
        ("gfx950", "ds_read_b32 v2", 4, 0),
        ("gfx950", "ds_read_b32 v2", 0, 0),
        ("gfx950", "ds_read_b32 v2", 256, 63),
        ("gfx942", "ds_read_b32 v2", 8, 2),
        ("gfx950", "ds_read_b128 v[4:7]", 16, 0),
        ("gfx950", "ds_read_b128 v[4:7]", 64, 12),
        ("gfx942", "ds_read_b128 v[4:7]", 128, 56),
    ],
)
def test_bank_conflicts_are_counted(target, opcode, stride, conflicts):
    body = f"v_mul_u32_u24_e32 v1, {stride}, v0\nds_write_b128 v1, v[8:11]\n{opcode}, v1"
    kernel = from_assembly(body, target, lds=16384)
    stats = run(kernel, SOURCE, SOURCE.copy(), groups=3)
    assert stats.bank_conflicts_by_line[kernel.instructions[2].line] == 3 * conflicts
    assert (stats.lds_bytes_written, stats.opcodes["ds_write_b128"], stats.waves) == (3 * 64 * 16, 3, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2000}, "1 to 1024 threads"),
        ({"dynamic_lds": 1 << 20}, "bytes of LDS"),
        ({"cluster": 2, "groups": 2}, "only gfx1250"),
        ({"order": "random"}, "order must be"),
    ],
)
def test_impossible_launches_are_refused(options, message):
    with pytest.raises(EmulatorError, match=message):
        run(from_assembly(""), SOURCE, SOURCE.copy(), **options)


def test_listings_of_other_gpus_are_refused():
    with pytest.raises(EmulatorError, match="cannot emulate gfx1100"):
        from_assembly("", "gfx1100")
    with pytest.raises(EmulatorError, match="amdgcn_target"):
        emulator.parse(".version 8.7")


def test_a_job_of_hours_is_refused_with_an_estimate():
    emulator.refuse_if_too_long(multiply_adds=4096**3)
    with pytest.raises(EmulatorError, match=r"about [\d.]+ hours"):
        emulator.refuse_if_too_long(multiply_adds=65536**3)


def test_progress_is_reported_on_long_runs_only(monkeypatch):
    calls = []
    options = {"groups": 3, "order": "serial", "progress": lambda *call: calls.append(call)}
    monkeypatch.setattr(emulator.dispatch, "SECONDS_PER_REPORT", 1e9)
    run(from_assembly(""), SOURCE, SOURCE.copy(), **options)
    assert calls == []
    monkeypatch.setattr(emulator.dispatch, "SECONDS_PER_REPORT", 0)
    run(from_assembly(""), SOURCE, SOURCE.copy(), **options)
    assert calls == [(1, 3), (2, 3), (3, 3)]


def test_no_line_of_a_listing_is_passed_over():
    assert (result_of("first: second: v_mov_b32_e32 v2, 7") == 7).all()
    for opening, closing in ((".rept 3", ".endr"), (".if 0", ".endif"), (".macro add", ".endm")):
        with pytest.raises(EmulatorError, match="not expanded"):
            result_of(f"{opening}\nv_mov_b32_e32 v2, 7\n{closing}")
