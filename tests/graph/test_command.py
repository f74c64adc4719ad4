import copy
import pickle
import re

import numpy as np
import pytest

from roller import RollerError
from roller.ops import (
    BlockQuantize,
    BlockScale,
    Command,
    E_Add,
    E_Cvt,
    E_RandomNumber,
    E_StochasticRoundingCvt,
    Gather,
    Literal,
    Nop,
    RandomNumberGenerator,
    Scalar,
    Scratch,
    SubTileTranspose,
    T_Load_Scalar,
    T_Load_Tiled,
    T_Mul,
    T_Store_Tiled,
    Tensor,
    layouts,
    where,
)
from roller.ops.command import MAX_DEPTH, MAX_OPERATIONS
from tests.graph.graphs import experts, gemm, mlp, mx_gemm


def test_listing_is_stable():
    assert str(gemm()).splitlines() == [
        "%0 = Tensor('A', bf16)",
        "%1 = Tensor('B', bf16, order='N')",
        "%2 = T_Mul(%0, %1)",
        "%3 = Scalar('alpha', fp32)",
        "%4 = E_Mul(%3, %2)",
        "%5 = Scalar('beta', fp32)",
        "%6 = Tensor('C', fp32)",
        "%7 = E_Mul(%5, %6)",
        "%8 = E_Add(%4, %7)",
        "%9 = Tensor('D', fp32)",
        "%10 = T_Store_Tiled(%8, %9)",
    ]


def test_graph_follows_the_data():
    cmd = gemm()
    assert cmd.graph.edges[0, 2]["roles"] == ("a",)
    assert set(cmd.graph.predecessors(8)) == {4, 7}
    assert (list(cmd.inputs), list(cmd.scalars), list(cmd.outputs)) == (["A", "B", "C"], ["alpha", "beta"], ["D"])


def test_numbers_become_literals_of_the_type_beside_them():
    cmd = Command()
    x, i = cmd.add(Tensor("x", "bf16")), cmd.add(Tensor("i", "uint32"))
    results = [2 * x, np.float32(2) * x, i + 1, i * 0.5, i / 2, i & 255, x > 0, (x > 0) * x, (x > 0) & (i > 3)]
    assert " ".join(tag.dtype.name for tag in results) == "fp32 fp32 uint32 fp32 fp32 uint32 bool fp32 bool"
    assert cmd.operations[cmd.operations[cmd.add(E_Add(x, 1))].op.b] == Literal(1.0)


def test_tags_work_as_keys_and_indices():
    cmd = Command()
    x = cmd.add(Tensor("x", "fp32"))
    assert {x: 1}[cmd.tag("x")] == {0: 1}[x.index] == [1][x] == 1
    assert x != Command().add(Tensor("x", "fp32"))
    store = cmd.add(T_Store_Tiled(y := -x, d := cmd.add(Tensor("d"))))
    assert (cmd.inputs["x"], cmd.outputs["d"], cmd.stores["d"], cmd.source(x)) == (x, d, store, x)
    assert y in cmd.live() and cmd.infer({"x": (2, 3)})[y] == (2, 3) and cmd.operations[y].operands == (x,)
    assert list(cmd.graph.pred[y]) == [x] and cmd.graph.has_edge(y, store) and cmd.graph.nodes[x]["op"].name == "x"


@pytest.mark.parametrize("number", [0, 1, 0.0, np.float32(2), True])
def test_python_cannot_branch_on_a_tag_and_a_number(number):
    cmd = Command()
    x, y = cmd.add(Tensor("x")), cmd.add(Tensor("y"))
    for branch in (lambda: x == number or y == number, lambda: 2 if number != y else 3, lambda: x in (number, 7)):
        with pytest.raises(RollerError, match="no value until the kernel runs"):
            branch()


def test_declared_layouts_include_the_transposition():
    cmd = mx_gemm()
    assert cmd.layout("A").is_plain
    assert cmd.layout("B").matches(layouts.aiter_weight((16, 16)).T, (128, 32), "fp4")
    assert not cmd.layout("B").matches(layouts.plain("N"), (128, 32), "fp4")


def test_rocroller_order_of_loads_and_transposes():
    cmd = Command()
    tiled = cmd.add(SubTileTranspose(cmd.add(Tensor("s", "e8m0")), (32, 8), True))
    cmd.add(SubTileTranspose(cmd.add(T_Load_Tiled(tiled)), (32, 8, 4)))
    assert cmd.layout("s").matches(layouts.preswizzle((32, 8, 4), (8, 32)), (64, 16), "e8m0")


def test_an_output_takes_a_layout():
    cmd = Command()
    q = cmd.add(BlockQuantize(cmd.add(Tensor("x", "bf16")), "fp4"))
    cmd.add(T_Store_Tiled(q.scales, cmd.add(SubTileTranspose(cmd.add(Tensor("s", "e8m0")), layouts.gfx950_scales()))))
    assert cmd.layout("s").matches(layouts.gfx950_scales(), (32, 8), "e8m0")
    assert cmd.output_shapes({"x": (5, 70)}) == {"s": (5, 3)}


REFUSED = {
    "is taken": lambda c, x, s, i: c.add(Scalar("x")),
    "order must be": lambda c, x, s, i: Tensor("y", "fp32", order="C"),
    "did you mean 'bf16'": lambda c, x, s, i: Tensor("y", "bff16"),
    "another Command": lambda c, x, s, i: x + Command().add(Scalar("s")),
    "pass it to cmd.add": lambda c, x, s, i: c.add(T_Mul(x, Tensor("y", "fp32"))),
    "not a ndarray": lambda c, x, s, i: x + np.ones(3),
    "not None": lambda c, x, s, i: c.add(T_Mul(x, None)),
    "added already": lambda c, x, s, i: c.add(x),
    "where a matrix is needed": lambda c, x, s, i: c.add(T_Mul(x, 2)),
    "where floats are needed": lambda c, x, s, i: x @ i,
    "acc must be": lambda c, x, s, i: c.add(T_Mul(x, x, acc="fp8")),
    "batch=True": lambda c, x, s, i: c.add(T_Mul(x, x, groups=i)),
    "needs a block": lambda c, x, s, i: c.add(BlockScale(x, x)),
    "takes no block": lambda c, x, s, i: c.add(BlockScale(x, s, (1, 32))),
    "declare scales": lambda c, x, s, i: c.add(BlockScale(x, i, (1, 32))),
    "block must be 2": lambda c, x, s, i: BlockScale(x, x, 32),
    "must be a Tensor": lambda c, x, s, i: c.add(SubTileTranspose(s, (4, 4))),
    "must be a Scalar": lambda c, x, s, i: c.add(T_Load_Scalar(x)),
    "tileMN": lambda c, x, s, i: c.add(SubTileTranspose(x, (16, 8, 4))),
    "is also read": lambda c, x, s, i: c.add(T_Store_Tiled(x, x)),
    "must be bool": lambda c, x, s, i: where(x, 1.0, 2.0),
    "compare floats first": lambda c, x, s, i: x & 1,
    "does not fit": lambda c, x, s, i: i + 2**31,
    "no value until": lambda c, x, s, i: bool(x),
    "until the kernel runs": lambda c, x, s, i: Literal(s),
    "not tags": lambda c, x, s, i: x[:, :s],
    "positive step": lambda c, x, s, i: x[:, ::-1],
    "takes a slice": lambda c, x, s, i: x[0],
    "only a BlockQuantize": lambda c, x, s, i: x.scales,
    "cannot quantise": lambda c, x, s, i: BlockQuantize(x, "bf16"),
    "int32 Tensor": lambda c, x, s, i: c.add(Gather(x, x)),
    "a seed must be": lambda c, x, s, i: c.add(E_StochasticRoundingCvt(x, s, "fp8")),
    "8 bits or fewer": lambda c, x, s, i: c.add(E_StochasticRoundingCvt(x, 5, "fp16")),
    "E_RandomNumber(generator)": lambda c, x, s, i: c.add(E_RandomNumber(s)),
    "scratch policy": lambda c, x, s, i: Scratch(policy="zeroed"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_operation_names_its_fault_and_changes_nothing(message):
    cmd = Command()
    tags = cmd.add(Tensor("x", "fp32")), cmd.add(Scalar("s")), cmd.add(Tensor("i", "int32"))
    before = copy.deepcopy(vars(cmd))
    with pytest.raises(RollerError, match=re.escape(message)):
        REFUSED[message](cmd, *tags)
    assert vars(cmd) == before


def test_a_tensor_has_one_role_and_one_layout():
    cmd = mx_gemm()
    with pytest.raises(RollerError, match="has a layout already"):
        cmd.add(SubTileTranspose(cmd.tag("B"), (8, 8)))
    with pytest.raises(RollerError, match="stored to twice"):
        cmd.add(T_Store_Tiled(cmd.tag("A"), cmd.tag("D")))
    with pytest.raises(RollerError, match="use the stored value"):
        cmd.add(E_Cvt(cmd.tag("D"), "fp16"))
    with pytest.raises(RollerError, match="has no value"):
        cmd.add(Nop()) + 1


def test_limits_on_size_and_depth():
    cmd = Command()
    x = cmd.add(Tensor("x", "fp32"))
    for _ in range(MAX_DEPTH - 1):
        x = -x
    with pytest.raises(RollerError, match="deep"):
        abs(x)
    while len(cmd.operations) < MAX_OPERATIONS:
        cmd.add(Nop())
    with pytest.raises(RollerError, match="at most"):
        cmd.add(Nop())


def test_fingerprints_tell_commands_apart():
    assert len({build().fingerprint() for build in (gemm, mlp, experts, mx_gemm, lambda: gemm("fp16"))}) == 5
    cmd = pickle.loads(pickle.dumps(mx_gemm()))
    assert cmd.fingerprint() == mx_gemm().fingerprint()
    cmd.add(RandomNumberGenerator(1))
    assert cmd.fingerprint() != mx_gemm().fingerprint()


def test_stored_operations_can_be_added_to_another_command():
    cmd = Command()
    for op in mlp().operations:
        cmd.add(op)
    assert str(cmd) == str(mlp())


def test_equality_as_an_operand_compares_values():
    cmd = Command()
    x, y = cmd.add(Tensor("x")), cmd.add(Tensor("y"))
    assert x == cmd.tag("x") and x != y and x in [y, x] and x != None and len(cmd.operations) == 2  # noqa: E711
    cmd.add(T_Store_Tiled(where(x == 0, 7, x) + ((x != y) & (np.float32(3) == y)) * 10, cmd.add(Tensor("z"))))
    assert cmd.evaluate(x=[0.0, 2, 3], y=[3.0, 1, 3]).tolist() == [17, 2, 3]


def test_an_equality_outlives_an_operation_that_is_refused():
    cmd = Command()
    x = cmd.add(Tensor("x"))
    mask = x == 0
    with pytest.raises(RollerError):
        mask & x
    y = x * 2 + 1
    cmd.add(T_Store_Tiled(mask * y, cmd.add(Tensor("y"))))
    assert cmd.evaluate(x=[0.0, 3]).tolist() == [1, 0]


@pytest.mark.parametrize(
    "mistake", [np.flip, np.nan_to_num, lambda x: np.dot(x, x), lambda x: where(x == np.zeros(2), 9, x)]
)
def test_numpy_functions_and_arrays_do_not_mix_with_tags(mistake):
    with pytest.raises(RollerError, match=r"not tags|data go to a launch"):
        mistake(Command().add(Tensor("x")))
