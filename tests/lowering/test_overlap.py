"""Epilogues that are partly moved between the steps of a K loop, on Hopper."""

import numpy as np
import pytest

import roller
from roller.lowering.control import Compute, find
from roller.ops import Command, T_Store_Tiled, Tensor, gelu, relu, silu
from roller.testing import assert_no_spills, check
from tests.lowering.gemms import operand

EPILOGUES = {
    "gelu of a sum": lambda y, other, _: gelu(y + other()),
    "silu": lambda y, _, __: silu(y),
    "relu of a sum": lambda y, other, _: relu(y + other()),
    "a sum after gelu": lambda y, other, _: gelu(y) + other(),
    "swiglu": lambda y, _, product: silu(y) * product(),
}


def layer(name, out="bf16"):
    cmd = Command()
    a = operand(cmd, "A", "bf16", "T")
    y = EPILOGUES[name](
        a @ operand(cmd, "B", "bf16", "N"),
        lambda: cmd.add(Tensor("C", "bf16")),
        lambda: a @ operand(cmd, "V", "bf16", "N"),
    )
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("D", out))))
    return cmd


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize(("name", "out"), [*((name, "bf16") for name in EPILOGUES), ("silu", "fp32")])
@pytest.mark.parametrize("rows", [64, 128])
def test_several_tiles_for_each_workgroup(target, name, out, rows):
    columns = 128 if name == "swiglu" or rows == 64 else 256
    program = roller.compile(layer(name, out), target, mac_m=rows, mac_n=columns, persistent=True, num_wgs=4)
    for k in (0, 64, 128, 704):
        check(program, sizes=(300, 776, k))
    if "C" in program.command.inputs:
        for k in (0, 64, 704):
            check(program, sizes=(300, 776, k), inputs={"C": np.arange(776) % 31 / 8 - 2})


@pytest.mark.parametrize(
    ("name", "is_late"), [("silu", True), ("gelu of a sum", False), ("swiglu", True), ("relu of a sum", False)]
)
def test_slow_work_is_left_for_the_next_tile_where_registers_allow(name, is_late):
    program = roller.compile(layer(name), "sm_90a")
    computes = find(program.variant.main.graph.body, Compute)
    assert any(node.result.name.endswith(".later") for node in computes) == is_late
    assert_no_spills(program)
