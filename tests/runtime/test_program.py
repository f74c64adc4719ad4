import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import roller
from roller import RollerError
from roller.ops import Command, T_Store_Tiled, Tensor
from roller.testing import assert_close, assert_product_close, make_inputs
from tests.graph.graphs import gemm, mx_gemm

pytestmark = pytest.mark.targets("gfx950", "gpu")
SIZES = {"M": 17, "N": 24, "K": 64}


@pytest.fixture(scope="module")
def program(target):
    return roller.compile(gemm("fp16"), target)


def test_outputs_are_made_or_given(program):
    inputs = make_inputs(program.command, SIZES)
    assert_close(made := program(**inputs), program.command, inputs)
    frame = np.full((20, 40), 7, np.float32)
    for given in (frame[2:19, 8:32], np.zeros((24, 17), np.float32).T):
        assert program(**inputs, D=given) is given
        np.testing.assert_array_equal(given, made)
    frame[2:19, 8:32] = 7
    assert (frame == 7).all()
    np.testing.assert_array_equal(program(**inputs, D=inputs["C"]), made)


def test_c_may_be_a_vector_or_left_out(program):
    inputs = make_inputs(program.command, SIZES)
    for change in ({"C": inputs["C"][0]}, {"C": inputs["C"][:, :1]}):
        assert_close(program(**inputs | change), program.command, inputs | change)
    without = {name: value for name, value in inputs.items() if name != "C"} | {"beta": 0}
    assert_close(program(**without), program.command, without)


def test_empty_sizes(program):
    for axis, shape in (("M", (0, 24)), ("N", (17, 0))):
        assert program(**make_inputs(program.command, SIZES | {axis: 0})).shape == shape
    inputs = make_inputs(program.command, SIZES | {"K": 0}) | {"beta": 2.0}
    np.testing.assert_array_equal(program(**inputs), 2 * inputs["C"])


def test_a_new_m_needs_no_new_compile(program):
    program(**make_inputs(program.command, SIZES))
    known = len(program.variants)
    for m in (19, 21, 23):
        program(**make_inputs(program.command, SIZES | {"M": m}))
    assert len(program.variants) == known


def test_binding_some_or_all_arguments(program):
    inputs = make_inputs(program.command, SIZES)
    expected = program(**inputs)
    np.testing.assert_array_equal(program.bind(**inputs)(), expected)
    np.testing.assert_array_equal(program.bind(B=inputs.pop("B"))(**inputs), expected)
    with pytest.raises(RollerError, match="did you mean 'beta'"):
        program.bind(bta=1)


def test_threads_get_their_own_results(program):
    calls = [make_inputs(program.command, SIZES, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for inputs, result in zip(calls, threads.map(lambda inputs: program(**inputs), calls), strict=True):
            assert_close(result, program.command, inputs)


def test_a_program_is_a_snapshot_and_pickles():
    cmd = Command()
    x = cmd.add(Tensor("stream", "fp32"))
    cmd.add(T_Store_Tiled(x + x, cmd.add(Tensor("twice", "fp32", order="N"))))
    cmd.add(T_Store_Tiled(-x, cmd.add(Tensor("negated", "fp16"))))
    program = roller.compile(cmd, "gfx950")
    cmd.add(T_Store_Tiled(x, cmd.add(Tensor("later", "fp32"))))
    values = np.arange(15, dtype=np.float32).reshape(3, 5)
    outputs = pickle.loads(pickle.dumps(program))(stream=values)
    assert list(outputs) == ["twice", "negated"]
    assert outputs["twice"].flags.f_contiguous
    np.testing.assert_array_equal(outputs["twice"], 2 * values)
    np.testing.assert_array_equal(outputs["negated"], -values)


def test_it_describes_its_main_kernel():
    program = roller.compile(gemm("fp16"), "gfx950", sizes=SIZES, emulate=True)
    assert program.device == "gfx950 (emulated)"
    assert "v_mfma" in program.assembly
    assert program.code_object[:4] == b"\x7fELF"
    assert "global_bytes_written" not in program.stats
    program(**make_inputs(program.command, SIZES))
    assert program.stats["global_bytes_written"] >= 17 * 24 * 4
    assert program.stats["vgprs"] > 0


def test_hopeless_calls_are_refused_at_once():
    program = roller.compile(gemm("fp16"), "gfx950", emulate=True)
    square = np.empty((32768, 32768), np.float16)  # never touched
    with pytest.raises(RollerError, match="hours"):
        program(A=square, B=square.T, alpha=1, beta=0)
    with pytest.raises(RollerError, match="did you mean 'mac_m'"):
        roller.compile(mx_gemm(), "gfx950", macM=64)
    with pytest.raises(RollerError, match="unknown target"):
        roller.matmul(square, square, target=["gfx950"])
    with pytest.raises(RollerError, match=r"sizes must be \(M, N, K\) or a dict"):
        roller.compile(mx_gemm(), "gfx950", sizes=5)
    if not roller.gpus("nvidia"):
        with pytest.raises(RollerError, match="run only on such a GPU"):
            roller.compile(gemm("fp16"), "sm_90a")(**make_inputs(gemm("fp16"), SIZES))


def values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_matmul_reads_types_blocks_and_layouts_from_its_arguments(target):
    a, scale_a = roller.quantize(values(17, 96), "fp8", axis=1)
    b, scale_b = roller.quantize(values(24, 96), "fp4", axis=1)
    exact_a, exact_b = roller.dequantize(a, scale_a), roller.dequantize(b, scale_b).T
    scale_b = roller.preSwizzle(scale_b, roller.layouts.gfx950_scales())
    d = roller.matmul(
        np.asarray(a), b.T, scale_a.codes(), scale_b.T, out_dtype="bf16", target=target, accumulate="fp32"
    )
    assert d.dtype == ml_dtypes.bfloat16
    assert_product_close(d, exact_a, exact_b, out_dtype="bf16")


@pytest.mark.parametrize(
    "scale", [np.uint8(128), np.array(128, np.uint8), np.uint8([128]), np.uint8([[128]])], ids=repr
)
def test_a_single_uint8_scale_is_e8m0_in_any_container(scale):
    assert roller.matmul(np.ones((1, 8), "f"), np.ones((8, 1), "f"), scale).item() == 16


def test_quantize_a_takes_a_block_that_no_scales_take_and_otherwise_it_is_refused():
    a, b = values(3, 64), np.eye(64, dtype="f")
    expected = roller.dequantize(*roller.quantize(a, "fp4", block=16))
    np.testing.assert_array_equal(roller.matmul(a, b, quantize_a="fp4", block=16), expected)
    with pytest.raises(RollerError, match="no block scales"):
        roller.matmul(a, b, block=16)


def test_matmul_takes_either_byte_order():
    a = values(3, 4)
    np.testing.assert_array_equal(roller.matmul(a.astype(">f4"), np.eye(4, dtype="f")), a)


def test_matmul_with_numbers_a_bias_and_a_batch(target):
    a, b, bias = (
        np.arange(24.0).reshape(2, 3, 4).astype(np.float16),
        np.ones((4, 5), np.float16),
        np.arange(5, dtype="f"),
    )
    d = roller.matmul(a, b, 0.5, c=bias, alpha=3, beta=2, target=target)
    np.testing.assert_array_equal(d, 1.5 * (a @ b) + 2 * bias)


@pytest.mark.parametrize(("shape_a", "shape_b"), [((5, 1), (1, 130)), ((1,), (1, 1)), ((5, 2), (2, 2))])
def test_matmul_with_fp32_scales_by_row_by_tensor_and_by_128_blocks(target, shape_a, shape_b):
    a, b = values(5, 160, dtype=ml_dtypes.float8_e4m3fn), values(130, 160, dtype=ml_dtypes.float8_e4m3fn).T
    scale_a, scale_b = values(*shape_a), values(*shape_b)

    def scaled(data, scales, block):
        rows, cols = np.indices(data.shape)
        scales = np.atleast_2d(scales).astype(np.float64)
        steps = [
            1 if count == size else block if count > 1 else size
            for count, size in zip(scales.shape, data.shape, strict=True)
        ]
        return data.astype(np.float64) * scales[rows // steps[0], cols // steps[1]]

    d = roller.matmul(a, b, scale_a, scale_b, target=target, accumulate="fp32")
    assert_product_close(d, scaled(a, scale_a, 128), scaled(b, scale_b, 128))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"a": np.zeros((4, 64), np.uint8)}, "does not say what numbers"),
        ({"a": np.zeros((4, 64))}, "convert to float32"),
        ({"a": np.zeros(64, np.float16)}, "takes a matrix"),
        ({"scale_a": np.zeros((4, 3), np.uint8)}, "fits no block size"),
        ({"scale_b": np.zeros((24, 2), np.uint8)}, "transposed"),
        ({"beta": 1}, "no c"),
        ({"alpha": np.ones(24)}, "single numbers"),
        ({"block": 0}, "share a scale"),
        ({"b": roller.quantize(np.zeros((64, 24)), "fp4", axis=0)}, "elements and scales apart"),
        ({"out": np.zeros((4, 24), np.float32), "out_dtype": "fp16"}, "out holds fp32"),
        ({"target": "gfx951"}, "did you mean"),
    ],
)
def test_matmul_refusals(change, complaint):
    with pytest.raises(RollerError, match=complaint):
        roller.matmul(**{"a": np.zeros((4, 64), np.float16), "b": np.zeros((64, 24), np.float16)} | change)


def test_a_command_with_no_product_refuses_a_products_parameters():
    cmd = Command()
    cmd.add(T_Store_Tiled(2 * cmd.add(Tensor("x")), cmd.add(Tensor("y"))))
    roller.compile(cmd, "gfx950", mac_m=4, split_k=1, batch_invariant=True)
    with pytest.raises(RollerError, match="split_k needs a product"):
        roller.compile(cmd, "gfx950", split_k=4)


@pytest.mark.parametrize(
    ("k", "n", "scales"), [(128, 16, (1, 16)), (8192, 8, (1, 8)), (512, 256, (4, 2)), (1024, 64, (8, 64))]
)
def test_scales_the_wrong_way_round_are_refused(k, n, scales):
    x, w, right = np.ones((2, k), ml_dtypes.float8_e4m3fn), np.ones((k, n), ml_dtypes.float8_e4m3fn), values(*scales)
    np.testing.assert_allclose(roller.matmul(x, w, None, right)[0], roller.dequantize(w, right).sum(0), atol=1e-2)
    for call in (
        lambda: roller.matmul(x, w, None, right.T),
        lambda: roller.matmul(w.T, x.T, right),
        lambda: roller.dequantize(w, right.T),
    ):
        with pytest.raises(RollerError, match="is it transposed"):
            call()


def test_scales_that_only_look_transposed_are_taken_with_their_block():
    x, w = np.ones((2, 128), ml_dtypes.float8_e4m3fn), np.ones((128, 16), ml_dtypes.float8_e4m3fn)
    assert (roller.matmul(x, w, None, np.arange(16, dtype=np.float32)[:, None], block=8) == 8 * 120).all()


@pytest.mark.parametrize(
    ("a", "b", "scale_a", "scale_b", "complaint"),
    [
        ((4, 1, 128), (4, 128, 8), None, np.ones((4, 1), np.float32), "three axes"),
        ((4, 1, 128), (4, 128, 8), None, np.ones((4, 8), np.float32), "three axes"),
        ((16, 512), (512, 64), np.ones((1, 64), np.float32), np.ones((16, 1), np.float32), "exchange them"),
        ((2, 512), (512, 8), np.ones((2, 1), np.int32), None, "holds int32"),
        ((1, 64), (64, 2304), None, np.ones((1, 3), np.float32), "would be 64 x 1024"),
        ((1, 2304), (2304, 8), None, np.ones((3, 8), np.float32), "would be 1024 x 1"),
    ],
)
def test_misplaced_scales_are_refused(a, b, scale_a, scale_b, complaint):
    with pytest.raises(RollerError, match=complaint):
        roller.matmul(np.ones(a, ml_dtypes.float8_e4m3fn), np.ones(b, ml_dtypes.float8_e4m3fn), scale_a, scale_b)


def test_a_batch_may_share_scales_or_have_its_own():
    a, b = np.ones((4, 1, 128), ml_dtypes.float8_e4m3fn), np.ones((4, 128, 8), ml_dtypes.float8_e4m3fn)
    scales = np.float32([[1], [2], [3], [4]]).repeat(8, 1)
    assert roller.matmul(a, b, None, scales[:, None])[:, 0, 0].tolist() == [128, 256, 384, 512]
    assert (roller.matmul(a, b, None, scales[None]) == 320).all()


def test_an_output_is_written_through_or_refused(tmp_path):
    ones, mapped = np.ones((8, 8), np.float32), np.memmap(tmp_path / "d", np.float32, "w+", shape=(8, 8))
    roller.matmul(ones, ones, out=mapped)
    assert (np.fromfile(tmp_path / "d", np.float32) == 8).all()
    negated = pytest.importorskip("torch").tensor(ones * 1j).conj().imag
    for copied in (negated, ones.astype(">f4")):
        with pytest.raises(RollerError, match="cannot be written to"):
            roller.matmul(ones, ones, out=copied)
