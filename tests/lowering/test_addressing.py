"""Strides, alignments, slices, overlaps and offsets past 4 GiB."""

import mmap
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import roller
from roller.ops import Command, T_Store_Tiled, Tensor
from roller.testing import assert_close, check, make_inputs
from tests.graph import graphs
from tests.lowering.gemms import gemm, operand

pytestmark = pytest.mark.targets("gfx950", "sm_90a")
FP8 = ml_dtypes.float8_e4m3fn


@pytest.fixture
def placed(target):
    """Gives `place(values, strides, start)`, a view of a new buffer where kernels use it as it lies, and its inverse.

    Strides count items. On the emulator the buffer is a sparse mapping, and on a GPU a tensor of PyTorch's.
    """

    def items(values, strides, start):
        return start + 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))

    if target not in [gpu.target for gpu in roller.gpus()]:
        if sys.platform != "linux":
            pytest.skip("needs sparse mappings")

        def on_host(values, strides, start=0):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
            room = mmap.mmap(-1, items(values, strides, start) * values.itemsize, flags)
            bits = np.frombuffer(room, f"u{values.itemsize}")[start:]
            view = as_strided(bits, values.shape, [stride * values.itemsize for stride in strides]).view(values.dtype)
            view[...] = values
            return view

        return on_host, np.array

    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU build of PyTorch")

    def on_gpu(values, strides, start=0):
        bits = torch.from_numpy(values.view(f"i{values.itemsize}").copy())
        room = torch.empty(items(values, strides, start), dtype=bits.dtype, device="cuda")
        view = room.as_strided(values.shape, strides, start).copy_(bits)
        return view.view(getattr(torch, values.dtype.name))

    return on_gpu, lambda tensor: tensor.cpu().numpy()


def small_integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float16)


@pytest.mark.parametrize("name", ["A", "B", "D"])
def test_rows_past_4_gib(target, placed, name):
    place, fetch = placed
    a, b = small_integers(3, 32), small_integers(3, 32, seed=1)
    program = roller.compile(gemm("fp16", out="fp16"), target)
    for stride_bytes in (2**31, 2**32 + 16):
        pitch = {"A": 32, "B": 32, "D": 3, name: stride_bytes // 2}
        d = place(np.zeros((3, 3), np.float16), (pitch["D"], 1))
        program(A=place(a, (pitch["A"], 1)), B=place(b.T, (1, pitch["B"])), D=d)
        np.testing.assert_array_equal(fetch(d), a @ b.T)


def test_a_usual_pitch_and_many_rows_pass_4_gib(target, placed):
    place, fetch = placed
    cmd, pitch = Command(), 2**19 - 64
    cmd.add(T_Store_Tiled(cmd.add(Tensor("A", "fp32")) @ cmd.add(Tensor("B", "fp32", "N")), cmd.add(Tensor("D"))))
    a, b = small_integers(2100, 8).astype(np.float32), small_integers(8, 4).astype(np.float32)
    d = place(np.zeros((2100, 4), np.float32), (pitch, 1))
    roller.compile(cmd, target)(A=place(a, (pitch, 1)), B=place(b, (1, 8)), D=d)
    np.testing.assert_array_equal(fetch(d), a @ b)


def test_batches_and_scales_past_4_gib(target, placed):
    place, fetch = placed
    cmd, far = gemm("mxfp8", batch=True), 2**32 + 64
    inputs = make_inputs(cmd, {"M": 5, "N": 6, "K": 64, "batch": 2})
    strides = {"A": (far, 64, 1), "scaleA": (2, far // 4, 1), "B": (384, 1, 64), "scaleB": (far, 1, 2)}
    d = place(np.zeros((2, 5, 6), np.float32), (far // 4, 6, 1))
    roller.compile(cmd, target)(**{name: place(inputs[name], strides[name]) for name in inputs}, D=d)
    assert_close(fetch(d), cmd, inputs)


def test_row_strides_of_data_scales_and_output(target, placed):
    place, fetch = placed
    wide = np.full((4, 96), np.nan, FP8)
    wide[:, :64] = np.arange(1, 5)[:, None]
    codes = np.full((4, 7), 255, np.uint8)
    codes[:, 3:5] = [127, 128]
    a, scale_a, frame = place(wide, (96, 1)), place(codes, (7, 1)), place(np.full((6, 21), -1, np.float32), (21, 1))
    b = place(np.ones((64, 16), FP8), (1, 64))
    expected = np.full((6, 21), -1.0)
    for scales, factor in ((None, 64), (scale_a[:, 3:5], 96), (place(codes[:, 3:5], (1, 9)), 96)):
        roller.matmul(a[:, :64], b, scales, out=frame[1:5, 3:19], target=target)
        expected[1:5, 3:19] = factor * np.arange(1, 5)[:, None]
        np.testing.assert_array_equal(fetch(frame), expected)


def test_a_misaligned_start_and_an_odd_k(target, placed):
    place, fetch = placed
    a = place(np.array([[1, 2, 3], [4, 5, 6]], np.float16), (3, 1), start=1)
    d = roller.matmul(a, place(np.ones((3, 4), np.float16), (1, 3), start=3), target=target)
    np.testing.assert_array_equal(fetch(d), [[6] * 4, [15] * 4])


@pytest.mark.parametrize("sharing", [{}, {"split_k": 3}])
def test_d_may_be_c(target, placed, sharing):
    place, fetch = placed
    a, b, c = small_integers(70, 200), small_integers(200, 90), small_integers(70, 90).astype(np.float32)
    both = place(c, (90, 1))
    program = roller.compile(graphs.gemm("fp16"), target, **sharing)
    program(A=place(a, (200, 1)), B=place(b, (1, 200)), C=both, D=both, alpha=2, beta=3)
    np.testing.assert_array_equal(fetch(both), 2 * (a.astype(float) @ b) + 3 * c)


@pytest.mark.parametrize(
    ("kind", "of_a", "of_b"),
    [
        ("mxfp4", np.s_[:, 1:], np.s_[1:, :]),
        ("mxfp6", np.s_[-7:, -33:], np.s_[-33:, 3::3]),
        ("fp4", np.s_[1::2, 0::2], np.s_[1::2, :-5]),
        ("mxfp4", np.s_[:, 32:], np.s_[:-32, -9:-2]),
        ("bf16", np.s_[:, 5:5], np.s_[9:9, :]),
    ],
)
def test_slices_that_cut_bytes_and_blocks(target, kind, of_a, of_b):
    cmd = Command()
    product = operand(cmd, "A", kind, "T")[of_a] @ operand(cmd, "B", kind, "N")[of_b]
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D"))))
    check(cmd, target, sizes={"A": (70, 128), "B": (128, 75)})


def test_a_slice_of_packed_values_is_stored_packed(target):
    cmd = Command()
    cmd.add(T_Store_Tiled(cmd.add(Tensor("A", "fp4"))[1:, 3:], cmd.add(Tensor("D", "fp4"))))
    check(cmd, target, sizes={"A": (9, 70)})


@pytest.mark.parametrize("order", ["T", "N"])
@pytest.mark.parametrize(("kind", "width"), [("bf16", 1027), ("bf16", 1026), ("fp32", 515), ("fp8", 2052)])
def test_element_wise_work_on_unaligned_rows(target, kind, width, order):
    cmd = Command()
    cmd.add(T_Store_Tiled(-cmd.add(Tensor("X", kind, order)), cmd.add(Tensor("Y", kind))))
    check(cmd, target, sizes={"X": (67, width)})
