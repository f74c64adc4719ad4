"""What a program accepts, what it tells the compiler of it, and what it refuses. Nothing is compiled."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roller
from roller import RollerError
from roller.data import as_packed
from roller.lowering.variant import Storage
from roller.ops import Command, T_Store_Tiled, Tensor
from roller.ops.types import ELEMENT_TYPES
from roller.runtime.operands import Footprint
from roller.testing import make_inputs
from tests.graph.graphs import experts, gemm, mx_gemm

SIZES = {"M": 4, "N": 16, "K": 64}


@pytest.fixture(scope="module")
def plain():
    return roller.compile(gemm("fp16"), "gfx950", emulate=True)


@pytest.fixture
def arguments(plain):
    return make_inputs(plain.command, SIZES)


def test_slices_are_used_in_place_with_their_pitch_and_alignment(plain, arguments):
    wide = np.zeros((4, 96), np.float16)
    binding = plain.check(arguments | {"A": wide[:, 1:65]})
    assert binding.call(0).storage["A"] == Storage(pitch=96, alignment=2)
    assert np.shares_memory(binding.operands["A"].memory, wide)
    assert binding.operands["A"].memory.size == 2 * (3 * 96 + 64)


@pytest.mark.parametrize(
    "disguise",
    [np.asfortranarray, lambda a: a[::-1].copy()[::-1], lambda a: a.repeat(2, 1)[:, ::2], lambda a: a.astype(">f2")],
)
def test_host_arrays_may_have_any_strides(plain, arguments, disguise):
    operand = plain.check(arguments | {"A": disguise(arguments["A"])}).operands["A"]
    assert operand.memory.tobytes() == arguments["A"].tobytes()


@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_type_binds_from_a_strided_array(dtype):
    program = roller.compile(gemm(dtype), "gfx950", emulate=True)
    inputs = make_inputs(program.command, SIZES)
    operand = program.check(inputs | {"A": inputs["A"].repeat(2, 1)[:, ::2]}).operands["A"]
    assert operand.memory.tobytes() == roller.preSwizzle(inputs["A"], "plain").data.tobytes()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda x: {"A": x["A"].astype(np.float32)}, "A must be fp16.*but is fp32"),
        (lambda x: {"A": x["A"][:, :32]}, "32 columns must equal b's 64 rows"),
        (lambda x: {"A": None}, "missing input 'A'"),
        (lambda x: {"C": None}, "missing input 'C'"),
        (lambda x: {"alpha": None}, "Scalar 'alpha' is missing"),
        (lambda x: {"alpha": np.ones(2, np.float32)}, "one number"),
        (lambda x: {"alpha": "2"}, "alpha"),
        (lambda x: {"alhpa": 1.0}, "did you mean 'alpha'"),
        (lambda x: {"D": np.zeros((4, 15), np.float32)}, "4 x 15"),
        (lambda x: {"D": np.zeros((4, 16), np.float16)}, "D must be fp32"),
        (lambda x: {"D": np.lib.stride_tricks.as_strided(np.zeros(16, np.float32), (4, 16), (0, 4))}, "overlap"),
        (lambda x: {"D": np.frombuffer(bytes(256), np.float32).reshape(4, 16)}, "cannot be written"),
        (lambda x: {"D": x["A"].view(np.float32)[:, :16]}, "D is written, but overlaps A"),
        (lambda x: {"C": (c := np.zeros((5, 16), np.float32))[1:], "D": c[:4]}, "D is written, but overlaps C"),
    ],
)
def test_refusals_name_the_operand(plain, arguments, change, complaint):
    with pytest.raises(RollerError, match=complaint):
        plain(**arguments | change(arguments))


@pytest.mark.parametrize(("name", "index", "value"), [("tokens", 1, -1), ("slots", 0, 4), ("offsets", -1, 3)])
def test_indices_on_the_host_must_be_in_range(name, index, value):
    program = roller.compile(experts(), "gfx950", emulate=True)
    program.check(inputs := make_inputs(program.command, SIZES))
    inputs[name][index] = value
    with pytest.raises(RollerError, match=f"{name} (holds|must rise)"):
        program(**inputs)


@pytest.mark.parametrize("order", "CF")
def test_two_outputs_may_not_be_one_array(order):
    cmd, d = Command(), np.zeros((2, 2), np.float32, order=order)
    x = cmd.add(Tensor("x"))
    for name in "pq":
        cmd.add(T_Store_Tiled(x, cmd.add(Tensor(name))))
    with pytest.raises(RollerError, match="overlaps"):
        roller.compile(cmd, "gfx950").check({"x": d + 1, "p": d, "q": d})


def test_a_scatter_may_not_name_a_row_twice_though_a_gather_may():
    program = roller.compile(experts(), "gfx950", emulate=True)
    inputs = make_inputs(program.command, SIZES)
    inputs["tokens"][0] = inputs["tokens"][1]
    program.check(inputs)
    inputs["slots"][0] = inputs["slots"][1]
    with pytest.raises(RollerError, match="more than once"):
        program.check(inputs)


@pytest.mark.parametrize("dtype", ["fp4", "bf16"])
@pytest.mark.parametrize("order", "TN")
@pytest.mark.parametrize("stored", "TN")
@pytest.mark.parametrize(
    ("given", "declared", "meant"),
    [
        ((3, 5), {"batch": True}, (3, 1, 5)),
        ((3, 5), {"batch": True, "sizes": (None, 1)}, (3, 5, 1)),
        ((5,), {"sizes": (None, 1)}, (5, 1)),
        ((5,), {}, (1, 5)),
    ],
)
def test_packed_vectors_bind_as_the_matrices_that_they_stand_for(dtype, order, stored, given, declared, meant):
    cmd = Command()
    x = cmd.add(Tensor("X", dtype, order, **declared))
    cmd.add(T_Store_Tiled(-x, cmd.add(Tensor("Y", batch=len(meant) == 3))))
    program, numbers = roller.compile(cmd, "gfx950", emulate=True), cmd.dtype("X")
    values = np.arange(1, 1 + np.prod(given), dtype=numbers.code_dtype).view(numbers.numpy)
    got = program.check({"X": as_packed(values.reshape(given), order=stored)}).operands["X"]
    expected = program.check({"X": as_packed(values.reshape(meant), order=order)}).operands["X"]
    assert (got.storage, got.memory.tobytes()) == (expected.storage, expected.memory.tobytes())


def test_an_output_may_be_its_addend_or_lie_beside_it(plain, arguments):
    both = np.zeros((4, 32), np.float32)
    assert plain.check(arguments | {"D": arguments["C"]}).call(0).storage["D"].pitch == 16
    assert plain.check(arguments | {"C": both[:, :16], "D": both[:, 16:]}).call(0).storage["D"].pitch == 32


def test_both_layouts_are_named_in_either_direction(plain, arguments):
    cmd = mx_gemm()
    with pytest.raises(RollerError, match=r"B is declared in layout tiled.*given in layout plain"):
        roller.compile(cmd, "gfx950")(**make_inputs(cmd, {"M": 4, "N": 32, "K": 256}))
    swizzled = roller.preSwizzle(arguments["A"], roller.layouts.hipblaslt("fp16"))
    with pytest.raises(RollerError, match=r"A is declared in layout plain.*given in layout hipblaslt"):
        plain(**arguments | {"A": swizzled})


def test_bytes_and_values_of_fp4_bind_alike():
    program = roller.compile(cmd := mx_gemm(), "gfx950", emulate=True)
    inputs = make_inputs(cmd, SIZES)
    inputs |= {name: roller.preSwizzle(inputs[name], cmd.layout(name)) for name in ("B", "scaleB")}
    codes = inputs["A"].view(np.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    assert inputs["A"].dtype == ml_dtypes.float4_e2m1fn
    for a in (inputs["A"], packed):
        operand = program.check(inputs | {"A": a}).operands["A"]
        assert (operand.shape, operand.storage.pitch, operand.memory.tobytes()) == ((4, 64), 64, packed.tobytes())


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(0, 4)] * 3), st.integers(0, 20), st.integers(0, 20))
def test_a_footprint_that_is_passed_has_no_byte_twice(counts, batch_stride, pitch):
    footprint = Footprint(counts, (batch_stride, pitch, 1))
    offsets = [b * batch_stride + r * pitch + c for b, r, c in np.ndindex(counts)]
    assert footprint.span == max(offsets, default=-1) + 1
    assert footprint.overlaps_itself or len(set(offsets)) == len(offsets)
