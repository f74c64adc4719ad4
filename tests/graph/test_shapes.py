import pytest

from roller import RollerError
from roller.ops import Command, E_RandomNumber, Gather, RandomNumberGenerator, T_Store_Linear, T_Store_Tiled, Tensor
from roller.testing import random_command
from tests.graph.graphs import experts, gemm, mlp, mx_gemm

GEMM = {"A": (5, 7), "B": (7, 3)}


def test_example_shapes():
    assert mlp().example_shapes({"M": 5, "N": 70, "K": 33, "N2": 9}) == {
        "X": (5, 33),
        "W1": (33, 70),
        "scaleW1": (2, 70),
        "W2": (35, 9),
        "scaleW2": (2, 9),
    }
    shapes = experts().example_shapes({"m": 9, "M2": 4, "groups": 5, "N": 6})
    assert (shapes["X"][0], shapes["tokens"], shapes["offsets"], shapes["bias"]) == (4, (9,), (6,), (5, 1, 6))


def test_a_tensor_given_by_name_sets_the_sizes_that_meet_it():
    assert gemm().example_shapes({"A": (3, 11), "N": 4, "C": ("N",)}) == {"A": (3, 11), "B": (11, 4), "C": (4,)}
    assert mx_gemm().example_shapes({"A": (1, 64), "N": 4})["scaleA"] == (1, 2)
    with pytest.raises(RollerError, match="did you mean 'batch'"):
        gemm().example_shapes({"batches": 3})


@pytest.mark.parametrize("size", [0, 2, 66])
def test_example_shapes_fit_any_graph(size):
    for seed in range(60):
        cmd = random_command(seed)
        shapes = cmd.output_shapes(cmd.example_shapes({"M": size, "N": size, "K": size}))
        assert all(shape[-2] == size for shape in shapes.values())


@pytest.mark.parametrize("c", [(5, 3), (3,), (1, 3), (5, 1), ()])
def test_vectors_broadcast(c):
    assert gemm().output_shapes(GEMM | {"C": c}) == {"D": (5, 3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"B": (3, 7)}, "Tensor 'A' is 5 x 7 and Tensor 'B' is 3 x 7.*transpose"),
        ({"C": (5,)}, "a value per row is rows x 1"),
        ({"D": (5, 4)}, "Tensor 'D' is 5 x 4, but the value stored in it is 5 x 3"),
        ({"A": (2, 5, 7)}, "batch=True"),
        ({"A": (2**31, 7)}, "limits"),
        ({"a": (5, 7)}, "did you mean 'A'"),
    ],
)
def test_wrong_shapes_are_named(change, message):
    with pytest.raises(RollerError, match=message):
        gemm().infer(GEMM | change)


def test_wrong_scales_and_offsets_are_named():
    with pytest.raises(RollerError, match=r"'scaleB' is 128 x 8.* need 8 x 128 scales; pass its transpose"):
        mx_gemm().infer(mx_gemm().example_shapes() | {"scaleB": (128, 8)})
    with pytest.raises(RollerError, match="needs 4 offsets"):
        experts().infer(experts().example_shapes() | {"offsets": (3,)})


def test_c_may_be_left_out_only_when_beta_is_zero():
    gemm().check_given(GEMM, {"alpha": 1, "beta": 0})
    with pytest.raises(RollerError, match="missing input 'C'"):
        gemm().check_given(GEMM, {"alpha": 1, "beta": 0.5})
    with pytest.raises(RollerError, match="missing input 'B'"):
        gemm().check_given(["A"], {"alpha": 0, "beta": 0})
    with pytest.raises(RollerError, match="Scalar 'beta' is missing"):
        gemm().check_given(GEMM, {"alpha": 1})


def test_given_offsets_set_the_groups():
    shapes = experts().example_shapes({"offsets": (6,)})
    assert shapes["W"][0] == shapes["bias"][0] == 5


def test_sizes_may_be_a_tuple():
    assert gemm().example_shapes((2, 3, 4)) == gemm().example_shapes({"M": 2, "N": 3, "K": 4})


def test_work_on_vectors_gives_a_vector():
    cmd = Command()
    cmd.add(T_Store_Linear(cmd.add(Tensor("x", "fp32")) * 2, cmd.add(Tensor("y", "fp32"))))
    assert cmd.output_shapes({"x": (9,)}) == {"y": (9,)}
    assert cmd.output_shapes({"x": (1, 9)}) == {"y": (1, 9)}


def test_random_values_take_the_shape_that_they_meet():
    cmd = Command()
    number = cmd.add(E_RandomNumber(cmd.add(RandomNumberGenerator(7))))
    cmd.add(T_Store_Tiled(number & 1, cmd.add(Tensor("y", "uint32"))))
    assert cmd.infer({"y": (4, 6)})[number] == (4, 6)
    with pytest.raises(RollerError, match="nothing gives 'y' a shape"):
        cmd.infer({})


@pytest.mark.parametrize("pick", [slice(2, None), slice(None, None, 2), "gather"], ids=str)
def test_picking_rows_of_a_vector_is_refused(pick):
    cmd = Command()
    x, given = 2 * cmd.add(Tensor("x")), {"rows": (3,)} if pick == "gather" else {}
    picked = cmd.add(Gather(x, cmd.add(Tensor("rows", "int32")))) if given else x[pick]
    cmd.add(T_Store_Tiled(picked, cmd.add(Tensor("y"))))
    assert cmd.output_shapes({"x": (6 if pick != slice(2, None) else 5, 1), **given}) == {"y": (3, 1)}
    with pytest.raises(RollerError, match="is a vector, so one row"):
        cmd.output_shapes({"x": (8,), **given})
