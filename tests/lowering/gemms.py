"""A GEMM from a short description of each operand, for the compiler's tests."""

import numpy as np

from roller.lowering import prepared, targets
from roller.ops import BlockScale, Command, SubTileTranspose, T_Store_Tiled, Tensor
from roller.ops.types import E8M0, data_type
from roller.testing import check


def operand(cmd, name, kind, order, layout=None, scale_layout=None, batch=False, block=32, scale_type="e8m0"):
    """`kind` is a type, or "mx" and a type."""

    def tensor(name, dtype, layout):
        tag = cmd.add(Tensor(name, dtype, order, batch))
        return tag if layout is None else cmd.add(SubTileTranspose(tag, layout))

    data = tensor(name, kind.removeprefix("mx"), layout)
    if not kind.startswith("mx"):
        return data
    scales = tensor(f"scale{name}", scale_type, scale_layout)
    return cmd.add(BlockScale(data, scales, (1, block) if name == "A" else (block, 1)))


def gemm(a="bf16", b=None, orders="TN", out="fp32", out_order="T", of_a=None, of_b=None, **both):
    cmd = Command()
    product = operand(cmd, "A", a, orders[0], **both, **of_a or {}) @ operand(
        cmd, "B", b or a, orders[1], **both, **of_b or {}
    )
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D", out, out_order, cmd.values[product].batched))))
    return cmd


def as_prepared(target, kind):
    table = targets.target(target)
    layout = prepared.data_layout(table, data_type(kind.removeprefix("mx")))
    return {"layout": layout.T, "scale_layout": prepared.scale_layout(table).T}


def check_every_way(cmd, target, sizes, **parameters):
    """`check`; and if the product is folded, again on scales for int8, for the exact fallback, and for int8."""
    checked = check(cmd, target, sizes=sizes, **parameters)  # its scales spread over 4 orders, which takes bf8
    rng = np.random.default_rng(0)
    scales = {name: x for name, x in checked.inputs.items() if name in ("scaleA", "scaleB")}
    for spread in (3, 40, 3) * any(len(variant.main.graphs) > 1 for variant in checked.program.variants):
        codes = {name: 126 - rng.integers(spread + 1, size=x.shape, dtype=np.uint8) for name, x in scales.items()}
        check(checked.program, sizes=sizes, inputs={name: x.view(E8M0.numpy) for name, x in codes.items()})
    return checked.program
