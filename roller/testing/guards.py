"""Runs a program on buffers whose surroundings and padding are poisoned, and sees that they stay so."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.data import Packed, preSwizzle
from roller.ops.layout import Layout
from roller.ops.shapes import Shape
from roller.ops.types import DataType
from roller.program import Program
from roller.runtime.operands import POISON

GUARD_BYTES = 4096


def _data_bits(shape: Shape, dtype: DataType, layout: Layout) -> NDArray[np.uint8]:
    """The stored bytes, with ones where an element lies and zeros in the padding."""
    zeros, ones = (
        np.full((1, 1, *shape)[-max(len(shape), 2) :], code, dtype.code_dtype) for code in (0, 2**dtype.bits - 1)
    )
    return np.asarray(
        preSwizzle(zeros.view(dtype.numpy), layout).data ^ preSwizzle(ones.view(dtype.numpy), layout).data
    )


class Guarded:
    """A tensor between two guards. With no data, it is an output, and is all poison."""

    def __init__(self, shape: Shape, dtype: DataType, layout: Layout, data: NDArray[np.uint8] | None = None) -> None:
        elements = _data_bits(shape, dtype, layout)
        self.buffer = np.full(len(elements) + 3 * GUARD_BYTES, POISON, np.uint8)
        start = GUARD_BYTES + -self.buffer.ctypes.data % 256
        inside = slice(start, start + len(elements))
        self.packed = Packed(self.buffer[inside], shape, dtype, layout)
        self._kept = np.ones(len(self.buffer), bool)
        if data is None:  # packed values are stored in whole groups, padding and all
            group_bytes = dtype.group * dtype.bits // 8
            self._kept[inside] = np.repeat(~elements.reshape(-1, group_bytes).any(axis=1), group_bytes)
        else:
            self.buffer[inside] = data | ~elements
        self.start, self._before = start, self.buffer.copy()

    def damage(self) -> str:
        """What was written that must not be, or ""."""
        changed = np.flatnonzero((self.buffer != self._before) & self._kept) - self.start
        return f"{len(changed)} bytes from byte {changed[0]} of its {self.packed.nbytes}" if len(changed) else ""


def run_guarded(program: Program, tensors: Mapping[str, Guarded], others: Mapping[str, Any]) -> str:
    """Runs the program, and says which kind of matrix unit it used."""
    arguments = {name: guarded.packed for name, guarded in tensors.items()} | dict(others)
    before, program.guard_bytes = program.guard_bytes, GUARD_BYTES  # for the copies on a GPU
    try:
        program(**arguments)
    finally:
        program.guard_bytes = before
    has_results = any(tensors[name].packed.size for name in program.command.outputs)
    return program.variant_of(**arguments).unit if has_results else "fp32"
