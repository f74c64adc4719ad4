"""The scale probe: a product whose result spells out one operand's scales."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roller.ops import BlockScale, Command, SubTileTranspose, T_Store_Tiled, Tensor
from roller.ops.errors import unknown
from roller.ops.types import E8M0, data_type
from roller.testing.checking import Checked, check
from roller.testing.inputs import typed


class Probe(NamedTuple):
    inputs: dict[str, NDArray[Any]]  # logical A, scaleA, B and scaleB
    expected: NDArray[np.float64]


def scale_probe(rows: int, k: int, operand: str = "A", dtype: object = "fp4") -> Probe:
    """For "A", D[m, j] is the scale of A's row m and block j: 2^((m + 3j) mod 7). For "B", D is its transpose.

    The probed operand is all ones, and the other picks the first element of each block of 32.
    """
    if operand not in ("A", "B"):
        raise unknown("operand to probe", operand, ("A", "B"))
    element, blocks = data_type(dtype), -(-k // 32)
    scales = np.exp2((np.arange(rows)[:, None] + 3 * np.arange(blocks)) % 7)
    picks = np.arange(k)[:, None] == 32 * np.arange(blocks)
    parts = [(np.ones((rows, k)), element), (scales, E8M0), (picks, element), (np.ones((blocks, blocks)), E8M0)]
    arrays = [typed(values, each) for values, each in parts]
    if operand == "A":
        return Probe(dict(zip(("A", "scaleA", "B", "scaleB"), arrays, strict=True)), scales)
    return Probe(dict(zip(("B", "scaleB", "A", "scaleA"), (array.T for array in arrays), strict=True)), scales.T)


def check_scales(
    target: str | None = None,
    layout: Any = None,
    *,
    rows: int = 128,
    k: int = 256,
    operand: str = "A",
    dtype: object = "fp4",
    **options: Any,
) -> Checked:
    """Runs the probe with the operand's scales in `layout`, given as to SubTileTranspose. `options` go to `check`."""
    __tracebackhide__ = True
    probe, cmd, scaled = scale_probe(rows, k, operand, dtype), Command(), []
    for name, order, block in (("A", "T", (1, 32)), ("B", "N", (32, 1))):
        scales = cmd.add(Tensor(f"scale{name}", "e8m0", order))
        if layout is not None and name == operand:
            scales = cmd.add(SubTileTranspose(scales, layout))
        scaled.append(cmd.add(BlockScale(cmd.add(Tensor(name, dtype, order)), scales, block)))
    cmd.add(T_Store_Tiled(scaled[0] @ scaled[1], cmd.add(Tensor("D", "fp32"))))
    checked = check(cmd, target, inputs=probe.inputs, **options)
    np.testing.assert_array_equal(checked.outputs["D"], probe.expected)
    return checked
