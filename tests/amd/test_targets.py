"""Each GPU takes what it can natively, and the rest widened exactly."""

import itertools
import re

import numpy as np
import pytest

import roller
from roller.lowering import targets
from roller.lowering.amd.tables import AMD_TARGETS
from roller.ops import BlockScale, Command, E_Cvt, SubTileTranspose, T_Mul, T_Store_Tiled, Tensor, gelu, layouts
from roller.ops.types import E8M0, data_type
from roller.testing import check
from tests.lowering.gemms import gemm

NARROW = ("fp8", "bf8", "fp6", "bf6", "fp4")
NAMES = [entry.name for entry in AMD_TARGETS]


def instruction_run(command, target, sizes=(32, 64, 256), inputs=None, **parameters):
    """Checks a GEMM, and gives the matrix instruction that its last kernel executed."""
    program = check(command, target, sizes=sizes, inputs=inputs, emulate=True, **parameters).program
    (opcode,) = (name for name in program.last_run[-1][1].opcodes if re.match("v_(mfma|wmma)", name))
    return opcode


@pytest.mark.parametrize(("number", "pair"), list(enumerate(itertools.product(NARROW, repeat=2))))
def test_all_pairs_of_narrow_types(number, pair):
    """The two GPUs and the four orders take turns."""
    command = gemm(*(f"mx{name}" for name in pair), orders=("TN", "NT", "TT", "NN")[number // 2 % 4])
    opcode = instruction_run(command, ("gfx950", "gfx1250")[number % 2], mac_k=128)
    assert opcode.endswith("_scale_f32_16x16x128_f8f6f4")


@pytest.mark.parametrize(
    ("target", "command", "opcode"),
    [
        ("gfx1250", gemm("mxfp4", block=16, scale_type="e5m3"), "v_wmma_scale16_f32_16x16x128_f8f6f4"),
        ("gfx1250", gemm("mxfp8", "mxfp4", of_b={"scale_type": "e4m3"}), "v_wmma_scale_f32_16x16x128_f8f6f4"),
        ("gfx1250", gemm("mxfp4", of_a={"block": 16}), "v_wmma_scale16_f32_16x16x128_f8f6f4"),
        ("gfx1250", gemm("fp4", "mxfp4", scale_type="e4m3", block=16), "v_wmma_scale16_f32_16x16x128_f8f6f4"),
        ("gfx1250", gemm("mxfp4", of_a={"scale_type": "e4m3"}), "v_wmma_f32_16x16x32_bf16"),
        ("gfx1250", gemm("fp8"), "v_wmma_f32_16x16x64_fp8_fp8"),
        ("gfx950", gemm("mxfp8", "fp6"), "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", gemm("mxfp4", block=16, scale_type="e4m3"), "v_mfma_f32_16x16x32_bf16"),
        ("gfx942", gemm("mxfp4"), "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", gemm("fp4", "fp8_fnuz"), "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx1201", gemm("fp4", "bf8"), "v_wmma_f32_16x16x16_bf8_fp8"),
        ("gfx90a", gemm("bf8"), "v_mfma_f32_16x16x16bf16_1k"),
    ],
)
def test_the_fastest_exact_instruction_is_chosen(target, command, opcode):
    assert instruction_run(command, target) == opcode


@pytest.mark.parametrize(("target", "opcode"), [("gfx942", "16x16x32_bf8_bf8"), ("gfx1201", "16x16x16_bf8_bf8")])
def test_larger_mxfp4_products_fold_to_the_8_bit_unit_unless_their_scales_spread(target, opcode):
    program = roller.compile(gemm("mxfp4"), target, emulate=True)
    for spread, folds in ((10, True), (40, False)):
        codes = np.random.default_rng(0).integers(127 - spread, 127 + spread, (80, 8))
        check(program, sizes=(80, 80, 256), inputs={"scaleA": E8M0.decode(codes)})
        assert any(name.endswith(opcode) for name in program.last_run[-1][1].opcodes) == folds


@pytest.mark.parametrize(("side", "orders"), [("A", "TN"), ("B", "TN"), ("A", "NT"), ("B", "NT")])
def test_only_scales_of_blocks_that_hold_something_count_towards_the_spread(side, orders):
    program = roller.compile(gemm("mxfp4", orders=orders), "gfx942", emulate=True)
    for code, value, folds in ((101, 1, True), (100, 1, False), (0, -0.0, True), (0, 0.5, False)):
        values, codes = np.ones((80, 288)), np.full((80, 9), 127)
        values[77, 256:], values[77, 270], codes[77, 8] = 0, value, code
        inputs = dict.fromkeys("AB", np.ones((80, 288))) | dict.fromkeys(("scaleA", "scaleB"), np.ones((80, 9)))
        inputs |= {side: values, f"scale{side}": E8M0.decode(codes)}
        check(program, inputs={name: x.T if name.endswith("B") else x for name, x in inputs.items()})
        assert any(name.endswith("bf8_bf8") for name in program.last_run[-1][1].opcodes) == folds, (code, value)


@pytest.mark.parametrize(
    ("target", "kind", "weights", "scales", "opcode"),
    [
        ("gfx1250", "mxfp8", None, layouts.te_gfx1250_scales(), "v_wmma_scale_"),
        ("gfx1250", "mxfp4", layouts.aiter_weight(), layouts.aiter_gfx1250_scales(), "v_wmma_scale_"),
        ("gfx1250", "mxfp6", layouts.ck_flatmm_weight("fp6"), layouts.ck_gfx1250_scales(), "v_wmma_scale_"),
        ("gfx1250", "mxbf8", None, layouts.gfx1250_scales(), "v_wmma_scale_"),
        ("gfx942", "fp8_fnuz", layouts.hipblaslt("fp8_fnuz"), None, "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx942", "fp16", layouts.hipblaslt("fp16"), None, "v_mfma_f32_16x16x16_f16"),
        ("gfx950", "mxfp4", layouts.hipblaslt("fp4"), layouts.gfx950_scales(), "v_mfma_scale_"),
        ("gfx950", "mxfp4", layouts.aiter_gate_up_weight(), layouts.aiter_gate_up_scales(), "v_mfma_scale_"),
        ("gfx950", "mxfp8", layouts.ck_weight("fp8"), layouts.aiter_e8m0(), "v_mfma_scale_"),
    ],
    ids=str,
)
def test_layouts_run_natively_on_their_home_gpu(target, kind, weights, scales, opcode):
    command = gemm(kind, of_b={"layout": weights, "scale_layout": scales})
    assert instruction_run(command, target, sizes=(40, 128, 512)).startswith(opcode)


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp6"])
def test_operands_can_be_widened_or_folded_once_ahead_of_the_product(kind):
    program = check(gemm(kind), "gfx942", sizes=(70, 80, 160), emulate=True, rewrite_operands="all").program
    assert not {"A", "B"} & {place.memory.name for place in program.variants[0].main.graph.job.places}


@pytest.mark.parametrize(("target", "dtype", "name"), [("gfx1201", "bf16", "bf16"), ("gfx1250", "fp16", "f16")])
def test_sixteen_bit_sums(target, dtype, name):
    cmd = Command()
    product = cmd.add(T_Mul(cmd.add(Tensor("A", dtype)), cmd.add(Tensor("B", dtype, "N")), acc=dtype))
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D", dtype))))
    assert instruction_run(cmd, target, split_k=2).startswith(f"v_wmma_{name}_")
    assert instruction_run(cmd, target, accumulate="fp32").startswith("v_wmma_f32_")


def test_gfx90a_flushes_subnormal_halves_unless_told_to_accumulate_in_fp32():
    a, b = np.full((1, 16), 2.0**-20, np.float16), np.ones((16, 1), np.float16)
    assert roller.matmul(a, b, target="gfx90a").item() == 0
    assert roller.matmul(a, b, target="gfx90a", accumulate="fp32").item() == 2.0**-16


@pytest.mark.parametrize("name", NAMES)
def test_conversions_in_hardware_give_the_reference_for_every_code(name):
    cmd, inputs = Command(), {}
    edges = np.array([np.nan, np.inf, -np.inf, 1e9, -1e9, -0.0, 1e-30, -1e-30], np.float32)
    for dtype in dict.fromkeys([*targets.target(name).eight_bit, data_type("bf8"), data_type("fp4")]):
        values = dtype.decode(np.arange(256))
        halfway = np.nan_to_num(values / 2 + np.roll(values, 1) / 2, posinf=0, neginf=0)
        values[np.isinf(values)] = 0  # `check` would round infinity to the largest value
        inputs |= {f"{dtype}": values[None], f"to_{dtype}": np.concatenate([edges, halfway[8:]], dtype="f")[None]}
        narrow, wide = cmd.add(Tensor(f"{dtype}", dtype)), cmd.add(Tensor(f"to_{dtype}", "fp32"))
        for out in ("fp32", "bf16"):
            cmd.add(T_Store_Tiled(cmd.add(E_Cvt(narrow, out)), cmd.add(Tensor(f"{dtype}_as_{out}", out))))
        cmd.add(T_Store_Tiled(wide, cmd.add(Tensor(f"{dtype}_rounded", dtype))))
    outputs = check(cmd, name, inputs=inputs, emulate=True).outputs
    for output, values in outputs.items():
        source = output.split("_as_")[0] if "_as_" in output else f"to_{output.removesuffix('_rounded')}"
        np.testing.assert_array_equal(values, cmd.dtype(output).round(inputs[source]))


def test_gfx1250_kernels_start_with_the_entry_sequence():
    program = roller.compile(gemm("fp16"), "gfx1250", sizes={"M": 16, "N": 16, "K": 64})
    words = np.array(program.target.entry_words, "<u4").tobytes()
    first = re.findall(r"^\s+(\.long\s+\d+|[sv]_\w+)", program.assembly.partition("roller_gemm0:")[2], re.MULTILINE)[:5]
    assert np.array([int(line.split()[1]) for line in first], "<u4").tobytes() == words
    assert words in program.code_object and program.target.experimental


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.parametrize("block", [(32, 32), (32, 128)])
def test_scales_that_a_whole_wave_shares_still_sit_in_vector_registers(target, block):
    cmd = Command()
    a = cmd.add(BlockScale(cmd.add(Tensor("A", "fp8")), cmd.add(Tensor("scaleA", "e8m0")), (1, 32)))
    scales = cmd.add(SubTileTranspose(cmd.add(Tensor("scaleB", "e8m0", "N")), (32, 8, 4)))
    b = cmd.add(BlockScale(cmd.add(Tensor("B", "fp4", "N")), scales, block))
    cmd.add(T_Store_Tiled(a @ b, cmd.add(Tensor("D"))))
    assert "scale" in instruction_run(cmd, target, sizes=(16, 256, 256))


def test_gfx1250_takes_a_smaller_tile_for_a_long_epilogue_which_llvm_is_slow_on():
    def tile(steps):
        cmd = Command()
        x = cmd.add(Tensor("A", "bf16")) @ cmd.add(Tensor("B", "bf16", "N"))
        for _ in range(steps):
            x = gelu(x)
        cmd.add(T_Store_Tiled(x, cmd.add(Tensor("D"))))
        program = roller.compile(cmd, "gfx1250")
        chosen = program.specialise(program.described_call).stages[-1][0][0].parameters
        return chosen.mac_m * chosen.mac_n

    assert tile(0) == tile(1) > tile(4) > tile(8) == tile(20)
