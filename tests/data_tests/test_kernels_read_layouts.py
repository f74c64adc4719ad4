"""Every named layout goes straight into a GEMM."""

import numpy as np
import pytest

import roller
from roller import Packed, RollerError, layouts, preSwizzle
from roller.ops import BlockScale, Command, Scalar, SubTileTranspose, T_Store_Tiled, Tensor
from roller.ops.layout_text import as_layout
from roller.testing import assert_close, check, make_inputs, scale_probe
from tests.data_tests.models import pad

pytestmark = pytest.mark.targets("gfx950", "sm_90a")

# Element type, layout of the weights, layout of the scales.
PAIRS = [
    ("fp4", "preswizzle(tile=(32, 16))", "preswizzle((32, 8, 4), (8, 32))"),
    ("fp4", "plain", "preswizzle((64, 4, 4))"),
    ("fp4", "hipblaslt(fp4)", "gfx950_scales"),
    ("fp8", "hipblaslt(fp8, col_major=True)", "te_gfx1250_scales(columnwise=True)"),
    ("fp8", "hipblaslt(fp8)", "gfx1250_scales"),
    ("fp8", "ck_weight(fp8)", "ck_gfx950_scales(1, 2)"),
    ("fp4", "ck_weight_permute_n(fp4, 128, 2)", "ck_scales_permute_n(128, 2)"),
    ("fp6", "ck_flatmm_weight(fp6)", "ck_gfx1250_scales"),
    ("fp4", "aiter_weight", "aiter_e8m0"),
    ("fp4", "aiter_gate_up_weight", "aiter_gate_up_scales"),
    ("fp4", "ck_flatmm_weight(fp4, 32)", "aiter_gfx1250_scales"),
    ("fp8", "aiter_weight((32, 16))", "cublas_128x4"),
]
ROWS, K = 192, 384
by_scales = pytest.mark.parametrize(("dtype", "weights", "scales"), PAIRS, ids=[pair[2] for pair in PAIRS])


def gemm(dtype, operand, weights, scales):
    """A block-scaled product with one operand in the given layouts. A layout for K x R data is stored that way."""
    cmd, factors = Command(), []
    for name, block in (("A", (1, 32)), ("B", (32, 1))):
        tags = []
        for prefix, kind, text in (("", dtype, weights), ("scale", "e8m0", scales)):
            layout = as_layout(text if name == operand else "plain").padded()
            order = "T" if (name == "A") != layout.transposed else "N"
            tensor = cmd.add(Tensor(prefix + name, kind, order))
            tags.append(tensor if layout.is_plain else cmd.add(SubTileTranspose(tensor, layout)))
        factors.append(cmd.add(BlockScale(*tags, block)))
    cmd.add(T_Store_Tiled(factors[0] @ factors[1], cmd.add(Tensor("D", "fp32"))))
    return cmd


def assert_read_directly(variant, names):
    assert set(names) <= set(variant.main.reads)
    assert not any(set(names) & set(kernel.reads) for kernel in variant.kernels if kernel is not variant.main)


def probe(program, rows, k, operand, dtype):
    inputs, expected = scale_probe(rows, k, operand, dtype)
    np.testing.assert_array_equal(check(program, inputs=inputs).outputs["D"], expected)
    return inputs


def test_the_pairs_cover_every_name():
    assert {text.partition("(")[0] for pair in PAIRS for text in pair[1:]} == set(layouts.NAMED)


@by_scales
def test_a_gemm_reads_the_layout(target, dtype, weights, scales):
    operand = "AB"[PAIRS.index((dtype, weights, scales)) % 3 > 0]
    program = roller.compile(gemm(dtype, operand, weights, scales), target, rewrite_operands=False)
    shapes = {name: value.shape for name, value in probe(program, ROWS, K, operand, dtype).items()}
    check(program, sizes=shapes)  # the probe's elements are all 1, so only random ones show where they are read
    for variant in program.variants:
        assert_read_directly(variant, (operand, f"scale{operand}"))


@by_scales
def test_hopper_has_a_variant_that_reads_the_layout(dtype, weights, scales):
    program = roller.compile(gemm(dtype, "B", weights, scales), "sm_90a", rewrite_operands=False)
    assert_read_directly(program.variant, ("B", "scaleB"))
    assert "wgmma" in program.assembly


@pytest.mark.targets("sm_90a")
@by_scales
def test_the_default_variant_on_a_gpu(target, dtype, weights, scales):
    for operand in "AB":
        program = roller.compile(gemm(dtype, operand, weights, scales), target)
        probe(program, ROWS, K, operand, dtype)
        check(program, sizes=(300, 520, 1056))


def hipblaslt_gemm(dtype, bias):
    cmd = Command()
    a = cmd.add(SubTileTranspose(cmd.add(Tensor("A", dtype, "T")), layouts.hipblaslt(dtype)))
    b = cmd.add(Tensor("B", dtype, "N"))
    a, b = (cmd.add(BlockScale(x, cmd.add(Scalar(name, "fp32")))) for x, name in ((a, "scaleA"), (b, "scaleB")))
    d = cmd.add(Scalar("alpha")) * (a @ b) + cmd.add(Scalar("beta")) * cmd.add(Tensor("C", "fp16", "N"))
    d = d + cmd.add(Tensor("bias", "fp16", sizes=(None, 1))) if bias else d
    cmd.add(T_Store_Tiled(d, cmd.add(Tensor("D", "fp16", "N"))))
    return cmd


def swizzle_a(a):
    """hipBLASLt's rule, in NumPy alone."""
    run = 16 // a.itemsize
    padded = pad(a.view(f"u{a.itemsize}"), 16, 4 * run)
    return padded.reshape(-1, 16, padded.shape[1] // run, run).transpose(0, 2, 1, 3).copy()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", ["fp16", "fp8_fnuz"])
def test_hipblaslts_own_cases(target, dtype, bias):
    program = roller.compile(hipblaslt_gemm(dtype, bias), target, rewrite_operands=False)
    for size in (128, 129):
        for beta in (0, 2):
            check(program, sizes=(size,) * 3, inputs={"beta": beta}, prepare={"A": swizzle_a})
    for variant in program.variants:
        assert_read_directly(variant, ["A"])


def test_plain_and_swizzled_scales_are_not_mixed_up(target):
    inputs, expected = scale_probe(128, 256)
    forms = {name: preSwizzle(inputs["scaleA"], name) for name in ("plain", "cublas_128x4")}
    for declared in forms:
        program = roller.compile(gemm("fp4", "A", "plain", declared), target)
        for given, scales in forms.items():
            if given == declared:
                np.testing.assert_array_equal(program(**{**inputs, "scaleA": scales}), expected)
                continue
            with pytest.raises(RollerError, match=f"{declared}.*{given}"):
                program(**{**inputs, "scaleA": scales})
    assert expected[0, 1] == 8


def test_fewer_rows_than_a_tile_of_scales(target):
    program = roller.compile(gemm("fp4", "A", "plain", "ck_gfx950_scales"), target)
    for rows in (1, 2, 8, 31, 32, 33):
        probe(program, rows, 256, "A", "fp4")


@pytest.mark.parametrize("tile_n", [8, 24, 40, 48, 64])
def test_an_odd_tile_is_exact_or_refused(target, tile_n):
    try:
        program = roller.compile(gemm("fp4", "A", "plain", "gfx950_scales"), target, mac_n=tile_n)
        probe(program, 64, 1536, "A", "fp4")
    except RollerError as refusal:
        assert "mac_n" in str(refusal) and tile_n != 64


@pytest.mark.parametrize("junk", [0, 127, 255])
def test_padding_never_reaches_the_result(target, junk):
    cmd = gemm("fp4", "A", "plain", "gfx950_scales")
    rows = np.full((32, 96), 0x77, np.uint8)  # 6.0 after each row's 128 ones
    rows[:, :64] = 0x22
    scales = np.full((32, 8), junk, np.uint8)
    scales[:, :4] = 127
    padded = Packed(preSwizzle(scales, "gfx950_scales").data, (32, 4), "e8m0", "gfx950_scales")
    d = roller.compile(cmd, target)(A=rows[:, :64], scaleA=padded, B=rows[:, :64].T, scaleB=scales[:, :4].T)
    assert d.shape == (32, 32) and (d == 128).all()


def test_the_k_tail_meets_no_stray_nan_scale(target):
    memory = np.full(4096, 0xFF, np.uint8)
    ones = np.full((64, 4), 0xFF, np.uint8)
    ones[:, :3] = 127
    memory[1024:1536] = preSwizzle(pad(ones, 128, 4, 0xFF), "cublas_128x4").data
    scales = Packed(memory[1024:1536], (64, 3), "e8m0", "cublas_128x4")
    a, b = np.ones((64, 96), roller.ops.types.BF16.numpy), Packed(bytes([0x22]) * (64 * 48), (64, 96), "fp4")
    assert (roller.matmul(a, b.T, None, scales.T, target=target, mac_k=128) == 96).all()


def test_aiters_bytes_fit_a_tensor_declared_for_hipblaslt(target):
    cmd = gemm("fp4", "B", "hipblaslt(fp4)", "gfx950_scales")
    inputs = make_inputs(cmd, {"M": 20, "N": 64, "K": 256})
    raw = {name: roller.data.as_packed(inputs[name].T).data.reshape(64, -1) for name in ("B", "scaleB")}
    b, scale_b = preSwizzle(raw["B"], layouts.aiter_weight()), preSwizzle(raw["scaleB"], layouts.aiter_e8m0())
    assert_close(roller.compile(cmd, target)(**{**inputs, "B": b.T, "scaleB": scale_b.T}), cmd, inputs)
