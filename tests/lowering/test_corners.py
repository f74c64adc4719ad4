"""Graphs in which two things that are usually alike differ, or a part is empty."""

import numpy as np
import pytest

import roller
from roller import Layout, RollerError, layouts, ops
from roller.ops import BlockQuantize, BlockScale, Command, Gather, Scalar, T_Mul, T_Store_Tiled, Tensor
from roller.testing import assert_close, check

pytestmark = pytest.mark.targets("gfx950", "sm_90a")


def store(cmd, value, name="D"):
    cmd.add(T_Store_Tiled(value, cmd.add(Tensor(name))))
    return cmd


def scaled(cmd, name, dtype, block, scale_type="e8m0"):
    order = "T" if block[0] == 1 else "N"
    return cmd.add(
        BlockScale(cmd.add(Tensor(name, dtype, order)), cmd.add(Tensor(f"s{name}", scale_type, order)), block)
    )


def grouped(cmd):
    a, b = cmd.add(Tensor("A")), cmd.add(Tensor("B", batch=True))
    return cmd.add(T_Mul(a, b, groups=cmd.add(Tensor("offsets", "int32"))))


@pytest.mark.targets("gfx950", "gfx1250", "sm_90a")
@pytest.mark.parametrize("blocks", [(32, 16), (16, 32)])
def test_fused_products_keep_their_own_blocks(target, blocks):
    cmd = Command()
    first, second = (scaled(cmd, f"A{x}", "fp4", (1, x)) @ scaled(cmd, f"B{x}", "fp4", (x, 1)) for x in blocks)
    check(store(cmd, first + second), target, sizes=(20, 24, 128))


@pytest.mark.targets("gfx950", "gfx1250", "sm_90a")
def test_only_one_fused_product_may_have_all_its_scales_in_a_factor(target):
    cmd = Command()
    a = scaled(cmd, "A", "fp8", (1, 128), "fp32")
    first, second = (a @ scaled(cmd, f"B{x}", "fp8", (x, 1)) for x in (128, 32))
    check(store(cmd, first + second), target, sizes=(20, 24, 256))


@pytest.mark.parametrize(
    "alike",
    [
        [Layout((tile,), (tile,), (0, 2, 1, 3)).named("mine") for tile in (4, 8)],
        [layouts.aiter_weight(), layouts.aiter_weight().resolve("fp4")],
    ],
)
def test_layouts_of_one_name_do_not_share_a_kernel(target, alike):
    for layout in alike:
        cmd = Command()
        a = cmd.add(ops.SubTileTranspose(cmd.add(Tensor("A", "fp8")), layout))
        check(store(cmd, a @ cmd.add(Tensor("B"))), target, sizes=(32, 8, 64))


def test_a_value_that_is_stored_in_both_orders(target):
    cmd = Command()
    rounded = cmd.add(ops.E_StochasticRoundingCvt(grouped(cmd), cmd.add(Tensor("seeds", "uint32", batch=True)), "fp4"))
    program, eye = roller.compile(store(cmd, cmd.add(Tensor("X")) @ rounded), target), np.eye(2, dtype=np.float32)
    b, seeds = np.float32([[[1, 2], [3, 4]]]), np.zeros((1, 1, 1), np.uint32)
    assert np.array_equal(program(A=eye, B=b, offsets=np.int32([0, 2]), seeds=seeds, X=eye), b[0])


def test_scales_of_blocks_of_rows_are_not_grouped():
    cmd = Command()
    scales = cmd.add(BlockQuantize(grouped(cmd), "fp8", (32, 1))).scales
    with pytest.raises(RollerError, match="batch"):
        store(cmd, scales + cmd.add(Tensor("bias", batch=True)))


def test_an_empty_index_is_not_read(target):
    cmd = Command()
    b = cmd.add(Gather(cmd.add(Tensor("B")), cmd.add(Tensor("rows", "int32"))))
    program = roller.compile(store(cmd, cmd.add(Tensor("A")) @ b), target)
    result = program(A=np.ones((2, 0), np.float32), B=np.ones((5, 2), np.float32), rows=np.int32([]))
    assert result.tolist() == [[0, 0], [0, 0]]
    b = np.arange(10, dtype=np.float32).reshape(5, 2)
    assert np.array_equal(program(A=np.eye(2, dtype=np.float32), B=b, rows=np.int32([4, 1])), b[[4, 1]])


def test_a_number_is_not_read_back_from_an_empty_output(target):
    cmd = Command()
    number = cmd.add(Scalar("s")) * 2.0
    program = roller.compile(store(store(cmd, number, "E"), cmd.add(Tensor("X")) + number), target)
    assert program(s=1.5, X=np.zeros((1, 2), np.float32), E=np.zeros((0, 2), np.float32))["D"].tolist() == [[3, 3]]


def test_a_literal_zero_does_not_make_a_tensor_needed(target):
    cmd = Command()
    x, c = cmd.add(Tensor("X")), cmd.add(Tensor("C"))
    program = roller.compile(store(cmd, x + 0.0 * (c + x) + cmd.add(Scalar("beta")) * c), target)
    ones = np.ones((1, 2), np.float32)
    assert (program(beta=0, X=ones).tolist(), program(beta=2, X=ones, C=ones).tolist()) == ([[1, 1]], [[3, 3]])


@pytest.mark.targets("gfx950", "gfx1250", "sm_90a")
@pytest.mark.parametrize("scale_type", ["fp4", "bf6"])
def test_scales_that_share_bytes(target, scale_type):
    cmd = Command()
    a = scaled(cmd, "A", "fp32", (128, 128), scale_type)
    check(store(cmd, a @ cmd.add(Tensor("B", "bf16"))), target, sizes=(160, 96, 32))


def test_an_element_that_is_scaled_twice_may_be_rounded_twice(target):
    cmd = Command()
    twice = cmd.add(BlockScale(scaled(cmd, "A", "fp4", (1, 32), "fp32"), cmd.add(Scalar("s"))))
    checked = check(store(cmd, twice), target)
    slightly_off = np.float32(checked.outputs["D"] * (1 + 2.0**-21))
    with pytest.raises(AssertionError, match="wrong"):
        assert_close(slightly_off, cmd, checked.inputs)
