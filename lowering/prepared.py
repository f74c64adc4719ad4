"""The layouts in which a target reads weights and their scales fastest. They act on N x K, as stored."""

from roller.lowering.target import Target
from roller.ops import layouts
from roller.ops.layout import Layout
from roller.ops.types import FP4, DataType

_PANEL = 64  # rows that a warpgroup multiplies


def scale_layout(target: Target) -> Layout:
    if not target.producer_waves:
        return layouts.gfx950_scales()
    return Layout(rows=(_PANEL // 16, 2, 8), order=(0, 4, 1, 3, 2))  # a thread's two rows, 8 apart, side by side


def data_layout(target: Target, dtype: DataType) -> Layout:
    """Where weights are widened in registers: panels, block after block, with each thread's values together.

    Of a block of 32, a thread multiplies the pairs that start at 2t, 2t + 8, 2t + 16 and 2t + 24. Two FP4 values
    that become one pair of bf16 lie half a word apart, so that one instruction moves both.
    """
    if not target.producer_waves or dtype.bits > 8:
        return Layout()
    panel, row, block, eighth, thread, pair = range(6)
    within = (thread, pair, eighth) if dtype is FP4 else (thread, eighth, pair)
    return Layout(rows=(_PANEL,), cols=(4, 4, 2), order=(panel, block, row, *within))
