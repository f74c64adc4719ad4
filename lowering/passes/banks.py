"""Finds the swizzle or the padding under which a buffer's accesses meet the fewest bank conflicts."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roller.lowering.control import Copy, Register
from roller.lowering.copies import WIDEST_ACCESS, CopyInstruction
from roller.lowering.fragments import Digit, count
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.passes.staging import frame_view, lane_positions
from roller.lowering.passes.vectorise import plan_copy
from roller.lowering.shared import Shared, conflicts
from roller.lowering.target import Target
from roller.ops.expr import variables


class Access(NamedTuple):
    """The first of a wave's accesses to a buffer that has neither swizzle nor padding."""

    positions: NDArray[np.int64]  # of each lane's first value
    values: int  # that a lane moves at once
    issues: int  # how many such accesses there are
    writes: bool


def access(
    kernel: KernelGraph, shared: Shared, frame: str, instruction: CopyInstruction | None = None, writes: bool = False
) -> Access:
    view, fragment = frame_view(kernel, shared, frame), kernel.fragments[frame]
    register = Register(
        "", shared.dtype, frame, tuple(d for d in fragment.registers if d.name in variables(view.offset))
    )
    planned = Copy(register, view, frame) if writes else Copy(view, register, frame, instruction=instruction)
    copy, run = plan_copy(kernel, planned)
    positions = lane_positions(kernel, copy.views[0], frame)
    return Access(positions, count(run), count(register.digits) // count(run), writes)


def _cost(target: Target, shared: Shared, accesses: Iterable[Access]) -> int:
    total, bits = 0, shared.dtype.bits
    for positions, values, issues, writes in accesses:
        addresses, size_bytes = positions * bits // 8, -(-values * bits // 8)
        if shared.pad:
            addresses = addresses + addresses // shared.pad[0] * shared.pad[1]
        total += issues * conflicts(target, addresses, min(size_bytes & -size_bytes, WIDEST_ACCESS), writes)
    return total


def swizzled(
    target: Target, shared: Shared, accesses: Sequence[Access], least_values: int, must: bool = False
) -> Shared:
    """XORs one digit into a lower one, for as long as that helps. Runs of `least_values` stay whole."""
    weights = {digit: count(shared.order[:i]) for i, digit in enumerate(shared.order) if digit.extent == 2}
    by_lane = [d for d, weight in weights.items() if any((own.positions // weight % 2).any() for own in accesses)]
    # A digit that lanes do not vary comes last: each of its values would need an address register of its own.
    within_banks = [
        digit
        for digit in dict.fromkeys([*by_lane, *weights])
        if least_values <= weights[digit] < target.banks * 32 // shared.dtype.bits
    ]

    def crossed(digit: Digit, key: Digit) -> list[Access]:
        def moved(x: NDArray[np.int64]) -> NDArray[np.int64]:
            return x + x // weights[key] % 2 * (1 - x // weights[digit] % 2 * 2) * weights[digit]

        return [own._replace(positions=moved(own.positions)) for own in accesses]

    least = _cost(target, shared, accesses)
    while least or (must and not shared.crossed):
        changed, keys = ({pair[side] for pair in shared.crossed} for side in (0, 1))
        pairs = [
            (digit, key)
            for digit in within_banks
            for key in by_lane
            if weights[key] > weights[digit] and digit not in keys and key not in changed
            if (digit, key) not in shared.crossed
        ]
        costs = {pair: _cost(target, shared, crossed(*pair)) for pair in pairs}
        best = min(costs, key=costs.__getitem__, default=None)
        if best is None or (costs[best] >= least and (shared.crossed or not must)):
            break
        accesses, least, shared = crossed(*best), costs[best], replace(shared, crossed=(*shared.crossed, best))
    return shared


def padded(target: Target, shared: Shared, accesses: Sequence[Access], choices: Iterable[tuple[int, int]]) -> Shared:
    """With the best of these paddings, and the smallest of equals."""
    options = (replace(shared, pad=(run, pad) if pad else None) for run, pad in choices)
    return min(options, key=lambda option: (_cost(target, option, accesses), option.size_bytes))
