import numpy as np
import pytest
from hypothesis import given, settings

import roller
from roller import RollerError
from roller.data import Packed
from roller.inspection import shared_accesses
from roller.ops import BlockQuantize, BlockScale, E_Exp, T_Mul, layouts
from roller.ops.types import E8M0, data_type
from roller.testing import (
    assert_feeds,
    assert_fused,
    assert_no_bank_conflicts,
    assert_no_spills,
    assert_uses,
    check,
    check_scales,
    checking,
    guards,
    instructions,
    make_inputs,
    scale_probe,
    strategies,
)
from tests.graph.graphs import gemm, mlp, mx_gemm

SMALL = {"mac_m": 64, "mac_n": 64}


@pytest.fixture(scope="module")
def program():
    return roller.compile(mx_gemm(), "gfx950", sizes=checking.DEFAULT_SIZES, **SMALL)


def test_check_returns_what_ran(program):
    checked = check(program, seed=3)
    np.testing.assert_allclose(checked.outputs["D"], mx_gemm().evaluate(**checked.inputs), atol=1e-5)
    assert check(program, sizes=(0, 8, 32)).outputs["D"].shape == (0, 8)


def test_host_code_that_makes_the_declared_layout_passes(program):
    check(program, prepare={"scaleB": lambda s: roller.preSwizzle(s.T, layouts.preswizzle((32, 8, 4)).padded()).data})


def test_a_planted_scale_layout_is_named(program):
    with pytest.raises(AssertionError, match=r"^the scales in scaleB are not in their declared layout(.*\n)+.*seed=5"):
        check(program, seed=5, prepare={"scaleB": lambda s: roller.preSwizzle(s.T, layouts.gfx950_scales()).data})
    with pytest.raises(RollerError, match="scaleB is declared in layout"):
        check(program, prepare={"scaleB": lambda s: roller.preSwizzle(s, layouts.plain())})


def after_each_run(monkeypatch, fault, before=lambda tensors: None):
    def faulty(program, tensors, scalars):
        before(tensors)
        unit = guards.run_guarded(program, tensors, scalars)
        fault(tensors)
        return unit

    monkeypatch.setattr(checking, "run_guarded", faulty)


def test_a_kernel_that_misreads_scales_is_named(program, monkeypatch):
    def rotate(tensors):
        scales = tensors["scaleA"]
        scales.packed.data[:] = np.roll(scales.packed.data, 1)

    after_each_run(monkeypatch, lambda tensors: None, before=rotate)
    monkeypatch.setattr(guards.Guarded, "damage", lambda self: "")
    with pytest.raises(AssertionError, match=r"^the scales in scaleA are misread[^\n]*\nD: "):
        check(program)


@pytest.mark.parametrize(("name", "byte"), [("D", -1), ("D", 45 * 70 * 4), ("A", 7)])
def test_a_write_outside_the_outputs_fails(program, monkeypatch, name, byte):
    def scribble(tensors):
        tensors[name].buffer[tensors[name].start + byte] ^= 1

    after_each_run(monkeypatch, scribble)
    with pytest.raises(AssertionError, match=f"wrote outside its outputs: at {name}, 1 bytes from byte {byte} "):
        check(program)


def test_padding_is_poisoned():
    layout, codes = layouts.gfx950_scales().resolve(E8M0), np.zeros((3, 2), np.uint8)
    guarded = guards.Guarded((3, 2), E8M0, layout, roller.preSwizzle(codes, layout).data)
    assert np.count_nonzero(guarded.buffer != 0xFF) == 6
    assert not guarded.packed.codes().any()


def test_given_inputs_must_fit_their_type(program):
    with pytest.raises(RollerError, match="do not fit fp4"):
        check(program, inputs={"A": np.full((4, 32), 0.3)})
    check(program, inputs={"A": np.full((45, 144), 0x21, np.uint8)})
    check(program, inputs={"A": Packed(np.full(45 * 144, 0x21, np.uint8), (45, 288), "fp4")})


def test_an_unread_input_may_be_left_out():
    assert "C" not in check(gemm(), "gfx950", sizes=(8, 8, 32), inputs={"beta": 0, "C": None}).inputs


def test_the_probe_spells_out_the_scales():
    for operand in "AB":
        probe = scale_probe(5, 80, operand)
        np.testing.assert_array_equal(mx_gemm().evaluate(**probe.inputs), probe.expected)
    assert check_scales("gfx950", layouts.gfx950_scales(), rows=33, **SMALL).outputs["D"][0, 1] == 8


def test_feeds():
    cmd = mlp()
    assert_feeds(cmd, "scaleW1", "Y")
    assert_feeds(cmd, BlockQuantize, BlockScale, directly=True)
    assert_feeds(mx_gemm(), "B", BlockScale, directly=True)
    with pytest.raises(AssertionError, match="Tensor 'W2' does not feed"):
        assert_feeds(cmd, "W2", E_Exp)
    with pytest.raises(AssertionError, match="does not directly feed"):
        assert_feeds(cmd, E_Exp, "Y", directly=True)


def test_fused():
    program = roller.compile(mlp(), "gfx950")
    assert_fused(program, 4, E_Exp, BlockQuantize)
    assert_fused(roller.compile(gemm(), "gfx950"))
    for apart in ([T_Mul], [E_Exp, "Y"], []):
        with pytest.raises(AssertionError, match=r"kernel 1: .*T_Mul"):
            assert_fused(program, *apart)


def test_instructions_and_spills(program, monkeypatch):
    assert_uses(program, "v_mfma_scale")
    assert instructions(program)["s_endpgm"] >= 1
    with pytest.raises(AssertionError, match="no instruction on gfx950 starts with 'v_wmma'"):
        assert_uses(program, "v_wmma")
    assert_no_spills(program)
    monkeypatch.setitem(program.kernels[0].binary.stats, "spills", 3)
    with pytest.raises(AssertionError, match="spills 3"):
        assert_no_spills(program)


def test_ptx_mnemonics_are_found():
    program = roller.compile(gemm(), "sm_90a", sizes={"M": 128, "N": 128, "K": 128})
    assert_uses(program, "wgmma.mma_async")
    assert_uses(program, "cp.async.bulk.tensor")


@pytest.mark.parametrize("swizzled", [False, True])
def test_bank_conflicts_agree_with_the_emulator(swizzled):
    plain = {} if swizzled else {"lds_swizzle_mode": "None", "pad_a": (0, 0), "pad_b": (0, 0)}
    sizes = {"M": 64, "N": 64, "K": 128}
    program = roller.compile(gemm("fp16"), "gfx950", sizes=sizes, mac_k=64, split_k=1, **SMALL, **plain)
    check(program, sizes=sizes)
    assert bool(program.stats["bank_conflicts"]) != swizzled
    assert ("×" in roller.draw(program, view="banks").dot.rpartition("different words")[2]) != swizzled
    if swizzled:
        assert shared_accesses(program.kernels[0].graph)
        assert_no_bank_conflicts(program)
    else:
        with pytest.raises(AssertionError, match=r"of [AB].tile takes \d+ extra passes"):
            assert_no_bank_conflicts(program)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(strategies.gemm_problems(largest=40), strategies.layouts("fp4"), strategies.commands(["scales"]))
def test_strategies_give_things_that_fit(problem, layout, cmd):
    shapes = problem.command().example_shapes(problem.sizes)
    assert problem.command().output_shapes(shapes) == {"D": (problem.m, problem.n)}
    assert layout.resolve("fp4").offset(0, 1, 8, 8) == 1
    assert cmd.outputs


def test_the_kernels_that_are_checked_are_those_that_the_program_describes():
    pinned = roller.compile(gemm(), "gfx950", sizes=(3, 20, 40))
    assert check(pinned).outputs["D"].shape == (3, 20)
    assert check(roller.compile(gemm(), "gfx950")).outputs["D"].shape == (45, 70)
    ran = check(gemm(), "gfx950", sizes=(3, 20, 40)).program
    assert ran.variants == [ran.variant]


def test_the_line_that_repeats_a_failure_leaves_nothing_out(program):
    with pytest.raises(AssertionError, match=r"check\(program, sizes=.*, seed=0, prepare=prepare\)$"):
        check(program, prepare={"scaleB": lambda s: roller.preSwizzle(s.T, layouts.gfx950_scales()).data})


@pytest.mark.parametrize("dtype", ["fp4", "fp6", "bf6"])
def test_unscaled_narrow_inputs_hold_every_value_and_leave_small_sums_too(dtype):
    inputs = make_inputs(gemm(dtype), (40, 40, 512))
    a, b = (inputs[name].astype(np.float64) for name in "AB")
    assert len(np.unique(inputs["A"].view(np.uint8))) == 2 ** data_type(dtype).bits
    assert ((abs(a @ b) < 2) & (a @ b != 0)).mean() > 0.1


@pytest.mark.parametrize("assertion", [assert_fused, assert_no_spills, assert_no_bank_conflicts, instructions])
def test_assertions_on_kernels_ask_for_a_program(assertion):
    with pytest.raises(RollerError, match="takes a program"):
        assertion(gemm())
