"""The layouts in which a target reads weights and their scales fastest. They act on N x K, as stored."""

from math import gcd

from roller.lowering.target import Target
from roller.ops import layouts
from roller.ops.layout import Layout
from roller.ops.types import FP4, DataType

_PANEL = 64  # rows that a warpgroup multiplies
_BLOCK = 32


def scale_layout(target: Target) -> Layout:
    if not target.producer_waves:
        return layouts.gfx950_scales()
    return Layout(rows=(_PANEL // 16, 2, 8), order=(0, 4, 1, 3, 2))  # a thread's two rows, 8 apart, side by side


def data_layout(target: Target, dtype: DataType, k: int) -> Layout:
    """Where weights are widened in registers, panels in which each thread finds its values together.

    Of a block of 32, a thread multiplies the pairs that start at 2t, 2t + 8, 2t + 16 and 2t + 24. Two FP4 values
    that become one pair of bf16 lie half a word apart, so that one instruction moves both.
    """
    if not target.producer_waves or dtype.bits not in (4, 8) or k % _BLOCK:
        return Layout()
    blocks = gcd(k // _BLOCK, 64 * 8 // dtype.bits // _BLOCK)  # that divide K, up to 64 bytes a row
    panel, row, step, block, eighth, thread, pair = range(7)
    within = (block, thread, pair, eighth) if dtype is FP4 else (thread, block, eighth, pair)
    return Layout(rows=(_PANEL,), cols=(blocks, 4, 4, 2), order=(panel, step, row, *within))
