"""What a call needs of the runtime's scratch, and how it leaves it."""

import numpy as np
import pytest

import roller
from roller.ops import Command, T_Mul, T_Store_Tiled, Tensor, indices
from roller.testing import make_inputs
from tests.lowering.gemms import gemm, operand
from tests.lowering.large import planned_for
from tests.ptx.launch import interpreted


def schedule(cmd, sizes, **parameters):
    program = roller.compile(cmd, "sm_90a", sizes=sizes, **parameters)
    return program.variant.schedule(program.described_call)


@pytest.mark.parametrize(
    ("cmd", "sizes", "bytes_for_each_value"),
    [
        (gemm("fp32", "bf16", batch=True), {"M": 4, "N": 128, "K": 4096, "batch": 4096}, 6),
        (gemm("mxfp4"), {"M": 2**17, "N": 1024, "K": 16384}, 2),
    ],
    ids=["thirds of a batch", "the ways of a folded product"],
)
def test_a_rewritten_operand_takes_the_room_of_one_copy(cmd, sizes, bytes_for_each_value):
    one_copy = sizes.get("batch", 1) * sizes["M"] * sizes["K"] * bytes_for_each_value
    assert one_copy <= sum(x.size_bytes for x in schedule(cmd, sizes).temporaries) < 1.05 * one_copy


def test_many_short_rows_are_not_rewritten_one_by_one():
    rewriting, _ = schedule(gemm("bf16"), (2**20, 64, 27), mac_m=64).launches
    assert rewriting.workgroups < 2**20 // 32


@pytest.mark.parametrize("groups", [2, 9])
def test_a_folded_product_whose_groups_are_all_empty_lowers_its_flags(monkeypatch, groups):
    """As where a rank of experts got no tokens for its padded rows. The interpreter fails a flag that stays up."""
    monkeypatch.setattr(indices, "checked", lambda *_: None)  # as on a GPU
    cmd = Command()
    a, b = operand(cmd, "A", "mxfp4", "T"), operand(cmd, "B", "mxfp4", "N", batch=True)
    cmd.add(T_Store_Tiled(cmd.add(T_Mul(a, b, groups=cmd.add(Tensor("offsets", "int32")))), cmd.add(Tensor("D"))))
    program = planned_for(interpreted(cmd), {"M": 4096, "N": 4096, "K": 4096, "groups": groups})
    inputs = make_inputs(cmd, {"M": 16, "N": 16, "K": 128, "groups": groups})
    untouched = program(**inputs | {"offsets": np.zeros(groups + 1, np.int32)}, D=np.full((16, 16), 7, np.float32))
    assert (untouched == 7).all()
    assert len(program.variants[0].main.graphs) == 3
