"""Epilogues that are partly moved between the steps of a K loop, on Hopper."""

import numpy as np
import pytest

import roller
from roller.lowering.compiler import run_passes
from roller.lowering.control import Compute, find
from roller.lowering.passes import PASSES, overlap_epilogue
from roller.lowering.symbols import Symbols
from roller.ops import Command, T_Store_Tiled, Tensor, gelu, relu, silu
from roller.testing import assert_no_spills, check
from tests.lowering.gemms import operand
from tests.lowering.replay import Replay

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


def with_few_workgroups(name, out, rows):
    columns = 128 if name == "swiglu" or rows == 64 else 256
    return roller.compile(layer(name, out), "sm_90a", mac_m=rows, mac_n=columns, persistent=True, num_wgs=4)


layers = pytest.mark.parametrize(
    ("name", "out", "rows"),
    [*((name, "bf16", 128) for name in EPILOGUES), ("silu", "fp32", 128), ("gelu of a sum", "bf16", 64)],
)


@layers
@pytest.mark.parametrize(("k", "n"), [(0, 776), (128, 776), (512, 776), (128, 775)])
def test_a_thread_stores_the_same_terms_in_the_same_order(name, out, rows, k, n):
    program = with_few_workgroups(name, out, rows)
    shapes = program.command.example_shapes((300, n, k))
    call = program.interface.dense_call(shapes | {"C": (n,)} if "C" in shapes else shapes, 132)
    ((job,),) = program.specialise(call).stages[-1]
    others = [step for step in PASSES if step is not overlap_epilogue]
    bodies = [run_passes(job, program.target, passes)[-1][1].body for passes in (others, PASSES)]
    assert n % 2 or bodies[0] != bodies[1]
    symbols, terms = Symbols(program.command, call, 132), {}
    before, after = (Replay(body, symbols, terms, workgroup=1, wave=0, lane=0) for body in bodies)
    assert before.stores and (before.stores, before.tokens) == (after.stores, after.tokens)


@pytest.mark.targets("sm_90a")
@layers
def test_several_tiles_for_each_workgroup(target, name, out, rows):
    program = with_few_workgroups(name, out, rows)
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
