"""Kernels that Roller did not write give exact results on its emulator."""

import numpy as np
import pytest

from roller.emulator import EmulatorError

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]

RAGGED, WHOLE = (80, 112, 208), (128, 128, 768)
OCP, FNUZ = ("fp8e4nv", "fp8e5"), ("fp8e4b8", "fp8e5b16")


@pytest.fixture
def kernels():
    from tests.oracles import triton_kernels

    return triton_kernels


def check(problem, opcodes, **options):
    compiled, grid, result, expected = problem
    stats = compiled.run(grid, result, **options)
    np.testing.assert_array_equal(result, expected)
    assert set(opcodes.split()) <= stats.opcodes.keys()


@pytest.mark.parametrize(
    ("target", "types", "side", "depth", "opcodes"),
    [
        ("gfx950", "fp16", 16, 64, "v_mfma_f32_16x16x32_f16 ds_read_b64_tr_b16"),
        ("gfx950", "fp16", 32, 64, "v_mfma_f32_32x32x16_f16"),
        ("gfx950", "bf16", 16, 64, "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", "bf16", 32, 64, "v_mfma_f32_32x32x16_bf16"),
        ("gfx950", "fp32", 16, 32, "v_mfma_f32_16x16x4_f32"),
        ("gfx950", OCP, 16, 64, "v_mfma_f32_16x16x32_bf8_fp8 ds_read_b64_tr_b8"),
        ("gfx950", OCP, 32, 64, "v_mfma_f32_32x32x64_f8f6f4"),
        ("gfx950", "i8", 16, 64, "v_mfma_i32_16x16x64_i8"),
        ("gfx942", "fp16", 16, 64, "v_mfma_f32_16x16x16_f16"),
        ("gfx942", "fp16", 32, 64, "v_mfma_f32_32x32x8_f16"),
        ("gfx942", "bf16", 16, 64, "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", "bf16", 32, 64, "v_mfma_f32_32x32x8_bf16"),
        ("gfx942", "fp32", 32, 32, "v_mfma_f32_32x32x2_f32"),
        ("gfx942", FNUZ, 16, 64, "v_mfma_f32_16x16x32_bf8_fp8"),
        ("gfx942", FNUZ, 32, 64, "v_mfma_f32_32x32x16_bf8_fp8"),
        ("gfx90a", "fp16", 16, 64, "v_mfma_f32_16x16x16f16"),
        ("gfx90a", "fp16", 32, 64, "v_mfma_f32_32x32x8f16"),
        ("gfx90a", "bf16", 16, 64, "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx90a", "bf16", 32, 64, "v_mfma_f32_32x32x8bf16_1k"),
        ("gfx90a", "fp32", 32, 32, "v_mfma_f32_32x32x2f32"),
        ("gfx1201", "fp16", 16, 64, "v_wmma_f32_16x16x16_f16"),
        ("gfx1201", "bf16", 16, 64, "v_wmma_f32_16x16x16_bf16"),
        ("gfx1201", OCP, 16, 64, "v_wmma_f32_16x16x16_bf8_fp8"),
        ("gfx1201", "i8", 16, 64, "v_wmma_i32_16x16x16_iu8"),
        ("gfx1250", "fp16", 16, 64, "v_wmma_f32_16x16x32_f16 ds_load_tr16_b128 global_load_async_to_lds_b128"),
        ("gfx1250", "bf16", 16, 64, "v_wmma_f32_16x16x32_bf16"),
        ("gfx1250", "fp32", 16, 32, "v_wmma_f32_16x16x4_f32"),
        ("gfx1250", OCP, 16, 64, "v_wmma_f32_16x16x64_bf8_fp8 ds_load_tr8_b64"),
        ("gfx1250", OCP, 16, 128, "v_wmma_f32_16x16x128_bf8_fp8"),
    ],
)
def test_plain_gemms(kernels, target, types, side, depth, opcodes):
    pair = (types, types) if isinstance(types, str) else types
    check(kernels.plain_problem(target, pair, RAGGED, (64, 64, depth), matrix_instr_nonkdim=side), opcodes)


@pytest.mark.parametrize("types", [("e2m1", "e2m1"), ("e4m3", "e4m3"), ("e5m2", "e2m1")], ids="-".join)
@pytest.mark.parametrize(
    ("target", "side", "opcodes"),
    [
        ("gfx950", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", 32, "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("gfx1250", 16, "v_wmma_scale_f32_16x16x128_f8f6f4"),
    ],
)
def test_block_scaled_gemms(kernels, target, side, opcodes, types):
    problem = kernels.scaled_problem(target, types, WHOLE, (64, 64, 256), matrix_instr_nonkdim=side)
    check(problem, opcodes, order="shuffled")


@pytest.mark.parametrize(
    ("first", "block", "scale_type"), [("e4m3", 16, "u8"), ("e2m1", 16, "fp8e4nv"), ("e2m1", 32, "fp8e4nv")]
)
def test_blocks_of_16_and_e4m3_scales(kernels, first, block, scale_type):
    problem = kernels.scaled_problem(
        "gfx1250", (first, "e2m1"), WHOLE, (64, 64, 256), block=block, scale_type=scale_type
    )
    check(problem, f"v_wmma_scale{'16' * (block == 16)}_f32_16x16x128_f8f6f4")


@pytest.mark.parametrize(("target", "opcode"), [("gfx950", "ds_read_b64_tr_b4"), ("gfx1250", "ds_load_tr4_b64")])
def test_four_bit_transposed_reads(kernels, target, opcode):
    check(kernels.scaled_problem(target, ("e4m3", "e2m1"), WHOLE, (64, 64, 256), along_k=False), opcode)


@pytest.mark.parametrize(
    ("target", "opcodes"),
    [
        ("gfx950", "v_cvt_scalef32_pk_bf16_fp4"),
        ("gfx1250", "v_cvt_scale_pk8_bf16_fp4"),
        ("gfx942", "v_perm_b32"),
        ("gfx1201", "v_perm_b32"),
    ],
)
def test_mxfp4_widened_to_bf16(kernels, target, opcodes):
    check(kernels.scaled_problem(target, ("bf16", "e2m1"), (64, 64, 256), (32, 32, 128)), opcodes)


@pytest.mark.parametrize(
    ("target", "waves", "opcodes"), [("gfx950", 8, "scratch_load_dword"), ("gfx1250", 4, "s_set_vgpr_msb")]
)
def test_the_largest_tile(kernels, target, waves, opcodes):
    sizes, tile = (256, 256, 768), (256, 256, 256)
    check(
        kernels.scaled_problem(
            target, ("e2m1", "e2m1"), sizes, tile, num_warps=waves, matrix_instr_nonkdim=32 if waves == 8 else 16
        ),
        opcodes,
    )


def test_the_tensor_data_mover(kernels):
    problem = kernels.plain_problem("gfx1250", ("fp16", "fp16"), RAGGED, (64, 64, 64), kernels.descriptor_gemm)
    check(problem, "tensor_load_to_lds tensor_store_from_lds")


@pytest.mark.parametrize(
    ("target", "removed", "message"),
    [
        ("gfx950", "s_barrier", "LDS race"),
        ("gfx950", "s_waitcnt vmcnt(0) lgkmcnt(0)", "missing wait"),
        ("gfx1250", "s_wait_asynccnt", "missing wait"),
        ("gfx1250", "s_barrier", "LDS race"),
    ],
)
def test_sabotaged_kernels_are_reported(kernels, target, removed, message):
    compiled, grid, result, _ = kernels.scaled_problem(
        target, ("e2m1", "e2m1"), WHOLE, (64, 64, 256), matrix_instr_nonkdim=16
    )
    compiled.kernel.instructions[:] = [x for x in compiled.kernel.instructions if not x.text.startswith(removed)]
    with pytest.raises(EmulatorError, match=message):
        compiled.run(grid, result)
