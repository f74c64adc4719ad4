"""Gives each thread whole blocks of the operand that it converts, by storing the other operand's k in a new order.

The matrix unit pairs positions, not coordinates, so that reorders both.
"""

from roller.lowering.fragments import Digits, digits, without
from roller.lowering.job import Read, Value
from roller.lowering.memory_order import order_of
from roller.lowering.rewrites.survey import BLOCK
from roller.lowering.target import MatrixInstruction
from roller.ops.layout import Layout
from roller.ops.types import FP4

AS_IT_COMES = (Layout(), 1)


def matching_layout(in_registers: Value, instruction: MatrixInstruction) -> tuple[Layout, int]:
    """The other operand's layout, and the multiple that it pads k to."""
    data = in_registers.inputs[0] if in_registers.inputs else None
    if not isinstance(data, Read):
        return AS_IT_COMES
    by_thread = tuple(digit for digit in instruction.fragments["a"].threads if digit.axis == "k")
    natural = digits("k", BLOCK << len(by_thread))
    address = data.place.given({"b": 0, "m": 0, "n": 0, "k": sum(d.variable * d.weight for d in natural)}).address
    stored = order_of(address, digits("k", BLOCK))
    if in_registers.dtype.bits > 8 and _lies_by_thread(stored, by_thread):
        return AS_IT_COMES
    pair = stored[2:3] * (data.dtype is FP4 and in_registers.dtype.bits == 16)  # half a word apart, as they widen best
    within, blocks = iter(pair + without(stored, pair)), iter(without(natural, stored))
    order: Digits = tuple(next(blocks) if digit in by_thread else next(within) for digit in natural)
    axes = [1 + len(natural) - natural.index(digit) for digit in reversed(order)]
    return Layout(cols=(2,) * len(natural), order=(0, 1, *axes)), BLOCK << len(by_thread)


def _lies_by_thread(stored: Digits, by_thread: Digits) -> bool:
    """Whether each thread's share of a block is in one piece already, as in prepared weights."""
    return stored[-len(by_thread) :] == by_thread
