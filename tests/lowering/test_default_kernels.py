"""With no GPU, ptxas reports that Hopper's default kernels keep to their registers and run `wgmma` asynchronously."""

import random
import re
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import roller
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.parameters import Parameters
from roller.lowering.variant import TensorMap
from roller.lowering.verify import verify_launch
from roller.matmul import program_for
from roller.testing import assert_no_spills
from tests.lowering.gemms import as_prepared, gemm

SCALED = [("mxfp4", "mxfp4"), ("bf16", "mxfp4"), ("mxfp8", "mxfp4"), ("mxfp8", "mxfp8")]
LARGE = [(8192, 8192, 8192), (4096, 4096, 4096), (2048, 14336, 4096), (256, 8192, 8192)]
FEW_ROWS = [(1, 8192, 8192), (16, 8192, 8192), (64, 8192, 8192), (16, 28672, 8192)]
CASES = [*product(SCALED, LARGE + FEW_ROWS), *product([(kind, kind) for kind in ("fp16", "bf16", "fp8")], LARGE)]
# The tightest for registers.
CASES += product(SCALED[:1], [(130, 9664, 4288), (280, 5760, 2880), (501, 832, 22912)])
CASES += [(("fp8", "fp8"), (194, 5760, 21952))]


def _default_program(kinds, sizes, is_prepared=True):
    of_b = as_prepared("sm_90a", kinds[1]) if is_prepared and kinds[1].startswith("mx") else None
    return roller.compile(gemm(*kinds, out="bf16", of_b=of_b), "sm_90a", sizes=sizes)


def _faults(stats):
    return stats["spill_bytes"], stats["serialized_wgmma"], stats["ignored_setmaxnreg"]


@pytest.mark.parametrize(("kinds", "sizes"), CASES, ids=str)
def test_no_spills_and_no_serialised_wgmma(kinds, sizes):
    for kernel in _default_program(kinds, sizes).kernels:
        assert _faults(kernel.binary.stats) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(14))
def test_nor_with_a_random_shape_and_plain_or_prepared_weights(seed):
    rng = random.Random(seed)
    sizes = int(2 ** rng.uniform(0, 13)), 64 * rng.randint(8, 300), 64 * rng.randint(8, 300)
    kinds = [*SCALED, ("bf16", "mxfp8"), ("bf16", "mxfp6"), ("fp16", "mxfp4")][seed // 2]
    for kernel in _default_program(kinds, sizes, is_prepared=seed % 2).kernels:
        assert _faults(kernel.binary.stats) == (0, 0, 0)


@pytest.mark.parametrize(
    ("kinds", "sizes", "is_prepared"),
    [
        (("bf16", "mxfp4"), (467, 1792, 1152), False),
        (("mxfp4", "mxfp4"), (199, 20096, 17280), True),
        (("mxfp4", "mxfp4"), (1709, 13632, 1088), True),
        (("bf16", "mxfp6"), (113, 22336, 2304), False),
        (("mxfp4", "mxfp4"), (250, 3392, 17088), False),
    ],
    ids=str,
)
def test_nor_where_the_first_attempt_runs_out_of_registers(kinds, sizes, is_prepared):
    for kernel in _default_program(kinds, sizes, is_prepared).kernels:
        assert _faults(kernel.binary.stats) == (0, 0, 0)


def test_products_that_share_a_launch_agree_on_its_workgroup_and_cluster():
    rng = random.Random(0)
    cmd = gemm("mxfp4", out="bf16", of_b=as_prepared("sm_90a", "mxfp4"))
    for _ in range(25):
        sizes = (int(2 ** rng.uniform(6.1, 13)), 64 * rng.randint(2, 300), 64 * rng.randint(2, 300))
        program = roller.Program(cmd, "sm_90a", Parameters(rewrite_operands=True), sizes)
        (jobs,) = program.specialise(program.described_call).stages[-1]
        graphs = [KernelGraph(job, program.target, threads=job.parameters.threads) for job in jobs]
        assert len(graphs) > 1
        verify_launch(graphs)


@pytest.mark.parametrize("sharing", [{"split_k": 2}, {"stream_k": "two_tile"}], ids=str)
def test_workgroups_that_share_a_tile_order_their_sums_across_the_gpu(sharing):
    assembly = roller.compile(gemm(), "sm_90a", sizes=(256, 256, 4096), **sharing).assembly
    assert set(re.findall(r"\batom\.\S+", assembly)) == {"atom.acq_rel.gpu.global.add.u32"}


@pytest.mark.parametrize("mode", ["two_tile", "last_wave"])
def test_stream_k_divides_in_32_bits_and_so_spills_nothing(mode):
    cmd = gemm("mxfp4", out="bf16", of_b=as_prepared("sm_90a", "mxfp4"))
    program = roller.compile(cmd, "sm_90a", sizes=(1500, 4096, 14336), mac_m=256, mac_n=128, stream_k=mode)
    assert not re.findall(r"\b(?:div|rem)\.[su]64", program.assembly)
    assert program.stats["spill_bytes"] == 0


@pytest.mark.parametrize("kinds", [("mxfp4", "mxfp4"), ("mxfp8", "mxfp4")], ids=str)
def test_converted_rows_fill_their_last_tile(kinds):
    program = roller.compile(gemm(*kinds), "sm_90a", sizes=(129, 512, 1024), mac_m=128, rewrite_operands=True)
    arguments = program.variant.schedule(program.described_call).launches[-1].arguments
    maps = [x for x in arguments if isinstance(x, TensorMap) and x.tensor.endswith("operand0")]
    assert {x.extents[1] for x in maps} == {256}


@pytest.mark.parametrize(("weights", "rows", "kernels"), [("mxfp6", 64, 1), ("mxfp6", 2048, 2), ("mxfp4", 2048, 1)])
def test_six_bit_weights_are_widened_once_for_many_rows(weights, rows, kernels):
    cmd = gemm("bf16", weights, of_b=as_prepared("sm_90a", weights))
    assert len(roller.compile(cmd, "sm_90a", sizes=(rows, 1024, 1024)).kernels) == kernels


def _parameters(cmd, sizes, **given):
    program = roller.Program(cmd, "sm_90a", Parameters(**given), sizes)
    return program.specialise(program.described_call).stages[-1][0][0].parameters


@pytest.mark.parametrize("layer", [(5248, 4160), (4096, 4096), (20480, 16384)], ids=str)
def test_one_batch_invariant_kernel_suits_many_rows_too(layer):
    (chosen,) = {_parameters(gemm(), (rows, *layer), batch_invariant=True) for rows in (1, 100, 3000, 16384)}
    assert chosen.mac_m * chosen.mac_n >= 128 * 128


@pytest.mark.parametrize("given", [{"mac_m": 64}, {"batch_invariant": True}], ids=str)
def test_thin_tiles_that_may_meet_many_rows_run_in_bands(given):
    cmd = gemm("bf16", "mxfp4", of_b=as_prepared("sm_90a", "mxfp4"))
    chosen = _parameters(cmd, (8192, 4096, 4096), **given)
    assert chosen.mac_m == 64
    assert chosen.workgroup_mapping_value > 1


@pytest.mark.parametrize("sizes", [(2999, 5247, 4159), (4096, 50257, 768), (4096, 50258, 768)], ids=str)
def test_unaligned_sizes_spill_nothing_and_copy_operands_in_whole_vectors(sizes):
    *copies, main = roller.compile(gemm("bf16", out="bf16"), "sm_90a", sizes=sizes).kernels
    assert len(copies) == sizes[2] % 2
    assert not any(re.search(r"st\.global\.[bu]16", copy.binary.assembly) for copy in copies)
    assert main.binary.stats["spill_bytes"] == 0


@pytest.mark.parametrize("rows", [3000, 8192])
def test_large_fp32_products_take_large_tiles_and_do_not_split_every_one(rows):
    chosen = _parameters(gemm("fp32"), (rows, 8192, 8192))
    assert chosen.mac_m * chosen.mac_n >= 128 * 128
    assert not chosen.split_k


@pytest.mark.parametrize(
    ("a", "b", "is_prepared"),
    [("mxfp4", "mxfp4", False), ("mxfp8", "mxfp8", False), ("mxfp6", "mxfp6", False), ("bf16", "mxfp6", True)],
)
def test_few_rows_read_their_weights_in_long_runs_and_spill_nothing(a, b, is_prepared):
    cmd = gemm(a, b, of_b=as_prepared("sm_90a", b) if is_prepared else None)
    program = roller.compile(cmd, "sm_90a", sizes=(16, 4096, 4096))
    tile = program.parameters
    values = tile["mac_n"] * tile["mac_k"] // program.variant.main.graphs[0].threads
    assert len(re.findall(r"\bld\.shared|\bldmatrix", program.assembly)) < values
    assert program.stats["spill_bytes"] == 0


def test_matmul_with_a_scale_for_each_row_and_column_spills_nothing():
    a, scales = np.zeros((8, 128), ml_dtypes.float8_e4m3fn), np.ones((8, 1), np.float32)
    cmd = program_for((a, a.T, scales, scales.T, None, None, None, None), "bf16", "sm_90a").command
    sizes = {"M": 4096, "N": 4096, "K": 4096, "scaleA": ("M", 1), "scaleB": (1, "N")}
    assert_no_spills(roller.compile(cmd, "sm_90a", sizes=sizes))
