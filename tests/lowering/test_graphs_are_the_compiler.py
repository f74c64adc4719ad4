"""The coordinate and control graphs are what a kernel is made from, whatever it computes."""

from dataclasses import replace

import numpy as np
import pytest

import roller
from roller.lowering import compiler
from roller.lowering.control import Compute, rewrite
from roller.lowering.passes import PASSES
from roller.ops import BlockScale, Command, SubTileTranspose, T_Mul, T_Store_Tiled, Tensor
from roller.ops.expr import var
from roller.ops.transforms import Formula
from roller.testing import assert_product_close
from tests.lowering.gemms import gemm

pytestmark = pytest.mark.targets("gfx950", "sm_90a")


def test_the_design_example_as_written(target):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((129, 352)), rng.standard_normal((352, 77))

    cmd = Command()
    a = cmd.add(Tensor("A", "fp4", order="T"))
    sa = cmd.add(Tensor("scaleA", "e8m0", order="T"))
    b = cmd.add(Tensor("B", "fp4", order="N"))
    sb = cmd.add(Tensor("scaleB", "e8m0", order="N"))
    b = cmd.add(SubTileTranspose(b, (32, 16)))
    sb = cmd.add(SubTileTranspose(sb, (32, 8, 4)))
    ab = cmd.add(T_Mul(cmd.add(BlockScale(a, sa, (1, 32))), cmd.add(BlockScale(b, sb, (32, 1)))))
    cmd.add(T_Store_Tiled(ab, cmd.add(Tensor("D", "fp32"))))

    qa, scale_a = roller.quantize(x, "fp4", axis=1)
    qb, scale_b = roller.quantize(w, "fp4", axis=0)
    kernel = roller.compile(cmd, target)
    d = kernel(
        A=qa,
        scaleA=scale_a,
        B=roller.preSwizzle(qb, cmd.layout("B")),
        scaleB=roller.preSwizzle(scale_b, cmd.layout("scaleB")),
    )

    exact = qa.values() * scale_a.values().repeat(32, 1), qb.values() * scale_b.values().repeat(32, 0)
    unit = kernel.variants[0].unit
    assert_product_close(d, *exact, unit=unit)
    one_wrong = d.copy()
    one_wrong[128, 76] += 0.25
    for wrong in (np.zeros_like(d), one_wrong):
        with pytest.raises(AssertionError):
            assert_product_close(wrong, *exact, unit=unit)


def sum_of_two():
    cmd = Command()
    cmd.add(T_Store_Tiled(cmd.add(Tensor("A")) + cmd.add(Tensor("B")), cmd.add(Tensor("D"))))
    return cmd


@pytest.mark.parametrize("name", ["gfx950", "sm_90a"])
def test_element_wise_work_goes_through_the_same_passes_and_emitter(name, monkeypatch):
    emitted, emit = [], compiler.Emitter.kernel

    def recording(emitter, symbol, parts):
        emitted.extend(part.kernel for part in parts)
        return emit(emitter, symbol, parts)

    monkeypatch.setattr(compiler.Emitter, "kernel", recording)
    for cmd in (sum_of_two(), gemm()):
        program = roller.compile(cmd, name)
        call = program.interface.dense_call(cmd.example_shapes({"M": 64, "N": 64, "K": 64}), 0)
        (kernel,) = compiler.lower(cmd, program.specialise(call), keep_steps=True).kernels
        assert [step for step, _ in kernel.steps] == ["translate", *(step.__name__ for step in PASSES)]
        assert emitted[-1] is kernel.steps[-1][1]
    assert [len(graph.job.products) for graph in emitted] == [0, 1]


def run_passes(passes, program, **arguments):
    call = program.check(arguments).call(program.home.units)
    program.adopt(call, compiler.lower(program.command, program.specialise(call), passes=passes))
    return program(**arguments)


def run_with(edit, cmd, target, **arguments):
    """Runs a Command with one more pass before all others."""
    return run_passes((edit, *PASSES), roller.compile(cmd, target), **arguments)


def reading(cmd, name, *indices):
    """The pass that changes one edge: that from the job's axes to a tensor's batch, row and column."""

    def edit(kernel):
        kernel = kernel.edited()
        (edge,) = kernel.coordinates.producers(f"t{int(cmd.tensors[name])}.row")
        kernel.coordinates.edit(edge, Formula("edited", edge.inputs, indices))
        return kernel

    return edit


M, N, K = (var(axis, 2**31) for axis in "mnk")


def test_an_edited_edge_transposes_an_operand_of_a_sum(target):
    cmd, (a, b) = sum_of_two(), np.random.default_rng(0).standard_normal((2, 48, 48), np.float32)
    np.testing.assert_array_equal(run_with(reading(cmd, "B", 0, N, M), cmd, target, A=a, B=b), a + b.T)


@pytest.mark.parametrize(
    ("indices", "predicted"),
    [
        ((0, M ^ 1, K), lambda a: a[np.arange(64) ^ 1]),
        ((0, M, K ^ 8), lambda a: a[:, np.arange(128) ^ 8]),
    ],
    ids=["rows", "k"],
)
def test_an_edited_edge_permutes_an_operand_of_a_product(target, indices, predicted):
    cmd, (a, b) = gemm("fp16"), np.random.default_rng(0).integers(-4, 5, (2, 64, 128)).astype(np.float16)
    d = run_with(reading(cmd, "A", *indices), cmd, target, A=a, B=b.T)
    np.testing.assert_array_equal(d, predicted(a).astype(float) @ b.T)


def test_an_edited_control_node_changes_the_arithmetic(target):
    def subtract(kernel):
        def rule(node):
            return [replace(node, op="sub")] if isinstance(node, Compute) and node.op == "add" else None

        return kernel.edited(body=rewrite(kernel.body, rule))

    a, b = np.random.default_rng(0).standard_normal((2, 5, 7), np.float32)
    np.testing.assert_array_equal(run_with(subtract, sum_of_two(), target, A=a, B=b), a - b)


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7])
def test_a_loop_may_end_in_any_copy_of_its_body(target, steps):
    def repeated(kernel):
        return kernel.with_k_loop(lambda loop: [replace(loop, copies=3)])

    a, b = np.random.default_rng(steps).integers(-4, 5, (2, 64, 128 * steps)).astype(np.float16)
    program = roller.compile(gemm("fp16"), target, mac_m=64, mac_n=64, mac_k=64, split_k=2)  # an overrun meets data
    d = run_passes((*PASSES, repeated), program, A=a, B=b.T)
    np.testing.assert_array_equal(d, a.astype(float) @ b.T.astype(float))
