"""Triton's reductions and conversions: evidence for the emulator's lane exchanges and 8-bit formats."""

import numpy as np
import pytest

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]


@pytest.mark.parametrize(
    ("target", "shape", "opcodes"),
    [
        ("gfx950", (64, 16), {"v_permlane32_swap_b32_e32", "v_permlane16_swap_b32_e32", "v_mov_b32_dpp"}),
        ("gfx942", (4, 512), {"v_mov_b32_dpp", "v_readlane_b32"}),
        ("gfx90a", (64, 16), {"ds_bpermute_b32", "v_add_f32_dpp"}),
        ("gfx1201", (64, 16), {"v_permlanex16_b32", "v_add_f32_dpp"}),
        ("gfx1250", (4, 512), {"v_permlanex16_b32", "v_readlane_b32"}),
    ],
)
def test_reductions(target, shape, opcodes):
    from tests.oracles.triton_kernels import Compiled, sums_and_maxima

    x, result = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32), np.zeros(sum(shape), np.float32)
    stats = Compiled(sums_and_maxima, target, [x, result], {"ROWS": shape[0], "COLUMNS": shape[1]}).run((1, 1), result)
    np.testing.assert_array_equal(result, np.concatenate([x.sum(axis=0), x.max(axis=1)]))
    assert opcodes <= stats.opcodes.keys()


@pytest.mark.parametrize(
    ("target", "name", "opcodes"),
    [
        ("gfx950", "fp8e4nv", ("v_cvt_scalef32_pk_fp8_f32", "v_cvt_scalef32_pk_f32_fp8")),
        ("gfx942", "fp8e4b8", ("v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8_sdwa")),
        ("gfx1250", "fp8e5", ("v_cvt_scalef32_pk8_bf8_f32", "v_cvt_scale_pk8_f32_bf8")),
    ],
)
def test_conversions(target, name, opcodes):
    from tests.oracles.triton_kernels import TYPES, Compiled, convert

    wide = np.random.default_rng(0).normal(0, 50, 2048).astype(np.float32)
    for source, dtype, opcode in zip((wide, wide.astype(TYPES[name])), (TYPES[name], np.float32), opcodes, strict=True):
        result = np.zeros(source.size, dtype)
        stats = Compiled(convert, target, [source, result], {"SIZE": source.size}).run((1, 1), result)
        assert result.tobytes() == source.astype(dtype).tobytes()
        assert opcode in stats.opcodes
