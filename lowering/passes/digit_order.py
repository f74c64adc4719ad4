"""Which of a tile's digits a matrix instruction takes for its own, so that each lane's reads are wide.

A sum may run in any order, and lines may be dealt to lanes in any order.
"""

from roller.lowering.control import Copy
from roller.lowering.copies import vector_values
from roller.lowering.fragments import Digit, Digits, digits, leading, without
from roller.lowering.kernel_graph import FACTOR, KernelGraph
from roller.lowering.memory_order import memory_order
from roller.lowering.parameters import is_direct
from roller.lowering.passes.paths import loads_of, path_of
from roller.lowering.target import MatrixInstruction


def _data_loads(kernel: KernelGraph) -> list[Copy]:
    return [load for load in loads_of(kernel) if load.frame != FACTOR and "scale" not in path_of(kernel, load)[0]]


def packed_k_order(kernel: KernelGraph, instruction: MatrixInstruction) -> Digits:
    """For each digit of k as instructions count it, the tile's digit. A lane's values for several lie side by side."""
    natural = kernel.tile_digits("k")
    steps = tuple(d for d in natural if d.weight >= instruction.shape[2] and d.extent == 2)
    a, b = (tuple(d for d in instruction.fragments[role].registers if d.axis == "k") for role in "ab")
    scales = [load for load in loads_of(kernel) if load.frame.startswith("scale")]
    first: Digits = ()
    if scales:  # blocks stay whole, but a lane's may be neighbours
        blocks = digits("k", 4, instruction.block)
        shared_by_lanes = blocks[0] in instruction.fragments["scale_a"].threads
        orders = [memory_order(kernel, load.views[0]) for load in scales]
        adjacent = max(n for n in range(3) if all(order[:n] == blocks[:n] for order in orders))
        if shared_by_lanes and kernel.parameters.swizzle_scale is None:
            first = digits("k", instruction.block) + steps[:adjacent]
    elif a == b:
        dtypes = [load.views[0].memory.dtype for load in _data_loads(kernel) if load.views[0].memory]
        read_bytes = 8 * (kernel.parameters.k_pack or 2)
        first = leading(a + steps, max((vector_values(dtype, read_bytes) for dtype in dtypes), default=1))
    names = dict(zip(first + without(natural, first), natural, strict=True))
    return tuple(names[digit] for digit in natural)


def stored_lines(kernel: KernelGraph) -> dict[Digit, Digit]:
    """New names for the digits of m and n: lanes that load straight to registers take lines as they are stored."""
    names: dict[Digit, Digit] = {}
    for load in _data_loads(kernel):
        if is_direct(path_of(kernel, load)[1]):
            natural = kernel.tile_digits("m" if load.frame == "a" else "n")
            stored = [digit for digit in memory_order(kernel, load.views[0]) if digit in natural]
            if [digit.extent for digit in stored] == [digit.extent for digit in natural]:
                names |= zip(natural, stored, strict=True)
    return names
