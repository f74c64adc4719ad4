"""Each part of the graph language, against the reference."""

import numpy as np
import pytest

import roller
from roller import layouts, ops
from roller.lowering.passes.translate import translate
from roller.ops import BlockQuantize, BlockScale, Command, Gather, Scalar, T_Mul, T_Store_Tiled, Tensor
from roller.ops.command import MAX_DEPTH
from roller.ops.elementwise import XOPS
from roller.ops.types import data_type
from roller.testing import assert_close, assert_fused, check, make_inputs
from roller.testing.layouts import random_layout
from tests.graph import graphs
from tests.lowering.gemms import check_every_way, gemm, operand

pytestmark = pytest.mark.targets("gfx950", "sm_90a")
SMALL = (37, 40, 64)


def store(cmd, value, name="D", dtype=None, order="T", layout=None, rows=None):
    tensor = cmd.add(Tensor(name, dtype or value.dtype, order, cmd.values[value].batched))
    cmd.add(T_Store_Tiled(value, cmd.add(ops.SubTileTranspose(tensor, layout)) if layout else tensor, rows))


def product(cmd, a="bf16", b="bf16"):
    return operand(cmd, "A", a, "T") @ operand(cmd, "B", b, "N")


def dequantised(cmd, q, block=(1, 32)):
    return cmd.add(BlockScale(q, q.scales, block))


# Element-wise operations.

COMPARISONS = ["greater_than", "greater_equal", "less_than", "less_equal", "equal", "not_equal"]
ARITHMETIC = ["neg", "abs", "add", "sub", "mul", "min", "max", *COMPARISONS]
LOGIC = ["not", "and", "or", "xor"]
OPERATIONS = {
    "fp32": [*ARITHMETIC, "div", "exp", "tanh"],
    "int32": [*ARITHMETIC, *LOGIC, "div"],
    "uint32": [*ARITHMETIC, *LOGIC],
    "bool": LOGIC,
}
EDGES = {
    "fp32": [0.0, -0.0, 1, -1, 0.3, 1e-3, -2.5, 17, 90, -110, 1e30, -3e38, np.inf, -np.inf, np.nan],
    "int32": [0, 1, -1, 7, -100, 65537, 2**31 - 1, -(2**31)],
    "uint32": [0, 1, 7, 65537, 2**31, 2**32 - 1],
    "bool": [False, True],
}


def test_no_operation_is_left_out():
    tested_below = {"conditional", "cvt", "stochastic_rounding_cvt", "random_number"}
    assert set().union(*OPERATIONS.values(), tested_below) == set(XOPS)


@pytest.mark.parametrize("dtype", OPERATIONS)
def test_every_operation_on_every_pair_of_edge_values(target, dtype):
    cmd, values = Command(), np.array(EDGES[dtype], data_type(dtype).numpy)
    x, y = cmd.add(Tensor("x", dtype)), cmd.add(Tensor("y", dtype))
    for name in OPERATIONS[dtype]:
        store(cmd, cmd.add(XOPS[name](*(x, y)[: len(XOPS[name].operand_fields)])), name)
    store(cmd, ops.where(x if dtype == "bool" else x < y, x, y), "conditional")
    check(cmd, target, inputs=dict(zip("xy", np.meshgrid(values, values), strict=True)))


def test_conversion_to_every_type(target):
    cmd, types = Command(), [*ops.types.ELEMENT_TYPES, "e8m0", "e5m3", "int32", "uint32", "bool"]
    x = cmd.add(Tensor("x"))
    for dtype in types:
        store(cmd, cmd.add(ops.E_Cvt(x, dtype)), str(dtype))
    ties = np.outer(np.exp2(np.arange(-26, 18)), 1 + np.arange(16) / 16).ravel()
    near = [np.nextafter(ties.astype(np.float32), np.float32(way)) for way in (0, np.inf)]
    values = np.concatenate([ties, -ties, *near, 1 + np.exp2(-np.arange(7.0, 13)), [1 + 3 / 256] * 3, EDGES["fp32"]])
    check(cmd, target, inputs={"x": values.astype(np.float32).reshape(-1, 8)})


def test_literals_vectors_and_several_outputs_share_the_products_kernel(target):
    cmd = Command()
    rows, cols = cmd.add(Tensor("rows", "fp16", sizes=(None, 1))), cmd.add(Tensor("cols", "bf16", sizes=(1, None)))
    x = product(cmd) * rows + cols * cmd.add(ops.Literal(0.3, "bf16")) - 1
    store(cmd, x, "before", "fp16", "N")
    store(cmd, ops.gelu(x), "after", "bf16")
    store(cmd, x > 0, "mask")
    assert_fused(check(cmd, target, sizes=SMALL).program)


def test_linear_loads_and_stores(target):
    cmd = Command()
    x, y = (cmd.add(ops.T_Load_Linear(cmd.add(Tensor(name)))) for name in "xy")
    alpha = cmd.add(ops.T_Load_Scalar(cmd.add(Scalar("alpha"))))
    cmd.add(ops.T_Store_Linear(alpha * x + y, cmd.add(Tensor("z"))))
    values = np.arange(5001, dtype=np.float32)
    np.testing.assert_array_equal(roller.compile(cmd, target)(x=values, y=values[::-1], alpha=2), values + 5000)


def test_c_is_not_read_when_beta_is_a_literal_zero(target):
    cmd = Command()
    store(cmd, product(cmd) + 0 * cmd.add(Tensor("C")))
    assert np.isfinite(check(cmd, target, inputs={"C": np.full((17, 17), np.nan)}).outputs["D"]).all()


# Rounding and quantising.


@pytest.mark.parametrize(("dtype", "dropped"), [("fp8", 20), ("bf8", 21)])
def test_a_scalar_seed_has_rocrollers_meaning(target, dtype, dropped):
    cmd = Command()
    store(cmd, cmd.add(ops.E_StochasticRoundingCvt(cmd.add(Tensor("x")), cmd.add(Scalar("seed", "uint32")), dtype)))
    rng, program = np.random.default_rng(0), roller.compile(cmd, target)
    x = (rng.choice([-1, 1], 999) * np.exp2(rng.uniform(-6, 8, 999))).astype(np.float32)
    for seed in (0, 56789, 2**31, 2**32 - 1):
        bits = (x.view(np.uint32) + (seed >> 32 - dropped)) >> dropped << dropped
        np.testing.assert_array_equal(program(x=x, seed=seed).astype(np.float32), bits.view(np.float32))


def test_the_generator_rounds_a_product_without_bias(target):
    cmd = Command()
    generator = cmd.add(ops.RandomNumberGenerator(cmd.add(Scalar("seed", "uint32"))))
    x = product(cmd, "fp16", "fp16") / 64
    store(cmd, cmd.add(ops.E_StochasticRoundingCvt(x, cmd.add(ops.E_RandomNumber(generator)), "fp8")))
    ones, program = np.ones((128, 66), np.float16), roller.compile(cmd, target)
    first, second = (program(A=ones, B=ones.T, seed=seed).astype(float) for seed in (1, 2))
    np.testing.assert_array_equal(first, cmd.evaluate(A=ones, B=ones.T, seed=1))
    assert set(first.ravel()) == {1, 1.125} and (first != second).mean() > 0.3
    assert abs(first.mean() - 66 / 64) < 0.002  # 5 sigma; rounding to nearest is 0.03 off


def test_a_kernel_quantises_ties_to_even_in_both_modes(target):
    x = np.zeros((2, 32), np.float32)
    x[0, :8], x[1, :2] = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6), (7, 1)
    cmd = Command()
    source = cmd.add(Tensor("x"))
    for mode in ("floor", "rceil"):
        store(cmd, dequantised(cmd, cmd.add(BlockQuantize(source, "fp4", mode=mode))), mode, "fp32")
    found = roller.compile(cmd, target)(x=x)
    assert found["floor"][0, :8].tolist() == found["rceil"][0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert (found["floor"][1, :2].tolist(), found["rceil"][1, :2].tolist()) == ([6, 1], [8, 1])


@pytest.mark.parametrize(
    ("dtype", "layout", "scale_layout"),
    [
        ("fp4", layouts.aiter_weight(), layouts.gfx950_scales()),
        ("fp8", random_layout(3), layouts.cublas_128x4()),
        ("fp6", None, random_layout(5)),
    ],
    ids=["fp4", "fp8", "fp6"],
)
def test_a_quantised_output_in_any_layout_feeds_the_next_gemm(target, dtype, layout, scale_layout):
    first = Command()
    q = first.add(BlockQuantize(product(first), dtype))
    store(first, q, "Q", layout=layout)
    store(first, q.scales, "S", layout=scale_layout)
    checked = check(first, target, sizes=(48, 192, 40))
    made = checked.program(**checked.inputs)

    second = gemm(f"mx{dtype}", "mxfp4", of_a={"layout": layout, "scale_layout": scale_layout})
    inputs = make_inputs(second, {"M": 48, "N": 20, "K": 192}) | {"A": made["Q"], "scaleA": made["S"]}
    program = roller.compile(second, target)
    logical = inputs | {"A": checked.outputs["Q"], "scaleA": checked.outputs["S"]}
    assert_close(program(**inputs), second, logical, unit=program.variant_of(**inputs).unit)


def test_an_output_quantised_along_both_axes(target):
    cmd = Command()
    x = product(cmd)
    for order, settings in (("T", {"block": (1, 16), "scale_type": "e4m3"}), ("N", {"block": (32, 1)})):
        q = cmd.add(BlockQuantize(x, "fp4", **settings))
        store(cmd, q, f"Q{order}", order=order)
        store(cmd, q.scales, f"S{order}", order=order)
    check(cmd, target, sizes=(70, 45, 64))


# Several kernels.


def work_before_a_product(cmd):
    a = cmd.add(ops.E_Cvt(ops.silu(operand(cmd, "A", "bf16", "T")) * cmd.add(Tensor("gain", sizes=(1, None))), "bf16"))
    return a @ dequantised(cmd, cmd.add(BlockQuantize(operand(cmd, "B", "fp16", "N"), "fp4", (32, 1))), (32, 1))


def low_rank_update(cmd):
    a = operand(cmd, "A", "bf16", "T")
    down = cmd.add(ops.E_Cvt(a @ cmd.add(Tensor("down", "bf16", sizes=(None, 8))), "bf16"))
    return a @ operand(cmd, "B", "mxfp4", "N") + down @ cmd.add(Tensor("up", "bf16"))


def three_products_of_one_operand(cmd):
    a = operand(cmd, "A", "bf16", "T")
    first, second, third = (a @ operand(cmd, name, "bf16", "N") for name in ("B", "E", "F"))
    return first + second * third


def a_product_meets_its_own_row_and_column(cmd):
    x = product(cmd)
    return x - x[0:1, :] - x[:, -1:]


@pytest.mark.parametrize(
    "graph",
    [work_before_a_product, low_rank_update, three_products_of_one_operand, a_product_meets_its_own_row_and_column],
)
def test_graphs_that_are_cut_into_kernels(target, graph):
    cmd = Command()
    store(cmd, graph(cmd))
    check(cmd, target, sizes=SMALL)


@pytest.mark.parametrize("step", ["arithmetic", "rounding", "gather", "product"])
def test_the_deepest_command_that_is_accepted(step):
    cmd = Command()
    x, w = cmd.add(Tensor("x")), cmd.add(Tensor("w"))
    index, seed = cmd.add(Tensor("index", "int32")), cmd.add(Scalar("seed", "uint32"))
    deeper = {
        "arithmetic": lambda x: x * seed,
        "rounding": lambda x: cmd.add(ops.E_StochasticRoundingCvt(x, seed, "fp8")),
        "gather": lambda x: cmd.add(Gather(x, index)),
        "product": lambda x: x @ w,
    }[step]
    while cmd.depth < MAX_DEPTH - 1:
        x = deeper(x)
    store(cmd, x)
    program = roller.compile(cmd, "gfx950")
    last_job = program.specialise(program.described_call).stages[-1][0][0]
    assert len(translate(last_job, program.target).body) > 1


# Batches and groups.


@pytest.mark.parametrize(("of_a", "of_b", "of_c"), [(1, 3, 1), (3, 1, 3), (1, 1, 3), (0, 0, 0)])
def test_batches_of_one_are_shared(target, of_a, of_b, of_c):
    cmd = Command()
    a, b = operand(cmd, "A", "bf16", "T", batch=True), operand(cmd, "B", "mxfp4", "N", batch=True)
    store(cmd, a @ b + cmd.add(Tensor("C", batch=True)))
    sizes = {"A": (of_a, 9, 64), "B": (of_b, 64, 20), "scaleB": (of_b, 2, 20), "C": (of_c, 9, 20)}
    check(cmd, target, sizes=sizes)


@pytest.mark.parametrize("layout", [None, (4, 4)])
def test_offsets_are_read_where_they_lie(target, layout):
    cmd = Command()
    offsets = cmd.add(Tensor("offsets", "int32", "N"))
    offsets = cmd.add(ops.SubTileTranspose(offsets, layout)) if layout else offsets
    store(cmd, cmd.add(T_Mul(cmd.add(Tensor("A")), cmd.add(Tensor("B", batch=True)), groups=offsets)))
    given = np.int32([[0, 0, 2, 0, 4, 0]])[:, ::2]
    inputs = {"A": np.ones((4, 1), np.float32), "B": np.float32([1, 2]).reshape(2, 1, 1)}
    inputs["offsets"] = roller.preSwizzle(given, cmd.layout("offsets")) if layout else given
    assert roller.compile(cmd, target)(**inputs).ravel().tolist() == [1, 1, 2, 2]


def test_each_group_draws_its_own_random_numbers(target):
    cmd = Command()
    b, offsets = operand(cmd, "B", "bf16", "N", batch=True), cmd.add(Tensor("offsets", "int32"))
    y = cmd.add(T_Mul(operand(cmd, "A", "bf16", "T"), b, groups=offsets))
    seeds = cmd.add(ops.E_RandomNumber(cmd.add(ops.RandomNumberGenerator(7))))
    store(cmd, y + cmd.add(ops.E_StochasticRoundingCvt(cmd.add(Tensor("bias", batch=True)), seeds, "fp4")))
    check(cmd, target, sizes={"M": 8, "N": 16, "K": 32, "groups": 2}, inputs={"offsets": np.int32([0, 4, 8])})


def test_empty_groups(target):
    cmd = Command()
    a, b = cmd.add(Tensor("A", "fp16")), cmd.add(Tensor("B", "fp16", "N", batch=True))
    store(cmd, cmd.add(T_Mul(a, b, groups=cmd.add(Tensor("offsets", "int32")))))
    program, weights = roller.compile(cmd, target), np.ones((3, 32, 16), np.float16)
    weights *= np.arange(1, 4)[:, None, None]
    for counts in ((2, 0, 3), (0, 0, 5), (5, 0, 0), (0, 0, 0)):
        d = program(A=np.ones((sum(counts), 32), np.float16), B=weights, offsets=np.int32([0, *np.cumsum(counts)]))
        assert d.shape == (sum(counts), 16)
        np.testing.assert_array_equal(d, np.repeat([[32] * 16, [64] * 16, [96] * 16], counts, axis=0))


@pytest.mark.parametrize(
    "sharing",
    [{"split_k": 3}, {"stream_k": "standard", "num_wgs": 5}, {"stream_k": "two_tile_dp_first", "num_wgs": 3}],
    ids=["split_k", "standard", "two_tile_dp_first"],
)
def test_gathered_biased_and_scattered_groups_share_k(target, sharing):
    order = {"emulate": "shuffled"} if target.startswith("gfx") else {}
    program = roller.compile(graphs.experts(), target, **sharing, **order)
    for offsets in ([0, 0, 1, 1, 70, 70], [0, 0, 0, 0, 0, 70]):
        check(program, sizes={"M": 70, "N": 40, "K": 544, "groups": 5}, inputs={"offsets": np.int32(offsets)})


def test_a_batch_shares_k(target):
    sizes = {"M": 20, "N": 70, "K": 600, "batch": 3}
    check(gemm("fp16", batch=True), target, sizes=sizes, stream_k="standard", num_wgs=4)


@pytest.mark.targets("gfx1201", "sm_90a")
def test_groups_are_folded_or_fall_back_from_call_to_call(target):
    cmd = Command()
    a = operand(cmd, "A", "mxfp4", "T", scale_layout=(32, 8, 4))
    store(
        cmd, cmd.add(T_Mul(a, operand(cmd, "B", "mxfp4", "N", batch=True), groups=cmd.add(Tensor("offsets", "int32"))))
    )
    program = check_every_way(cmd, target, {"M": 201, "N": 80, "K": 96, "groups": 3}, rewrite_operands=True)
    assert len(program.variants[0].main.graphs) == (3 if target == "sm_90a" else 2)


def test_groups_may_end_within_a_block_of_scales_or_a_byte(target):
    cmd = Command()
    b, offsets = operand(cmd, "B", "bf16", "N", batch=True), cmd.add(Tensor("offsets", "int32"))
    y = cmd.add(T_Mul(operand(cmd, "A", "bf16", "T"), b, groups=offsets))
    q = cmd.add(BlockQuantize(y, "fp8", (32, 1)))
    store(cmd, y, "packed", "fp4", "N")
    store(cmd, q.scales, "scales")
    store(cmd, dequantised(cmd, q, (32, 1)) + cmd.add(Tensor("bias", batch=True)))
    check(cmd, target, sizes=(70, 20, 32), inputs={"offsets": np.int32([0, 5, 5, 41, 70])})


def test_a_scatter_leaves_other_rows_alone(target):
    cmd = Command()
    picked = cmd.add(Gather(cmd.add(Tensor("x")), cmd.add(Tensor("take", "int32"))))
    store(cmd, picked, rows=cmd.add(Tensor("put", "int32")))
    x, d = np.arange(12, dtype=np.float32).reshape(4, 3), np.full((6, 3), -1, np.float32)
    roller.compile(cmd, target)(x=x, take=np.int32([3, 3, 0]), put=np.int32([5, 0, 2]), D=d)
    np.testing.assert_array_equal(d, [x[3], [-1] * 3, x[0], [-1] * 3, [-1] * 3, x[3]])


# Scratch.


def with_scratch(target):
    cmd = gemm("fp16")
    cmd.add(ops.Scratch("sums"))
    cmd.add(ops.Scratch("counters", "zeroed_before_and_after"))
    return roller.compile(cmd, target, split_k=8)


def test_the_callers_scratch_is_used_and_left_zero(target):
    program, a, b = with_scratch(target), np.ones((4, 4096), np.float16), np.ones((64, 4096), np.float16).T
    sizes = program.scratch_bytes(A=a, B=b)
    scratch = {"sums": np.empty(sizes["sums"], np.uint8), "counters": np.zeros(sizes["counters"], np.uint8)}
    assert all(sizes.values())
    for value in (1, 2):
        scratch["sums"][:] = 0xFF
        np.testing.assert_array_equal(program(A=a * value, B=b, **scratch), np.full((4, 64), 4096 * value))
        assert not scratch["counters"].any()
        assert (scratch["sums"] != 0xFF).any() or "emulated" not in program.device  # a GPU works on a copy
    with pytest.raises(roller.RollerError, match=f"sums has 16 bytes, but this call needs {sizes['sums']}"):
        program(A=a, B=b, **scratch | {"sums": scratch["sums"][:16]})


@pytest.mark.gpu
def test_a_graph_replays_on_the_callers_dirty_scratch(torch):
    program = with_scratch(None)
    a, b = (torch.ones(rows, 4096, dtype=torch.float16, device="cuda") for rows in (4, 64))
    sizes = program.scratch_bytes(A=a, B=b.T)
    scratch = {name: torch.zeros(size, dtype=torch.uint8, device="cuda") for name, size in sizes.items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        d = program(A=a, B=b.T, **scratch)
    for value in (1, 2):
        a.fill_(value), scratch["sums"].fill_(0xFF)
        graph.replay()
        assert (d == 4096 * value).all() and not scratch["counters"].any() and (scratch["sums"] != 0xFF).any()
