"""Which lane holds which element, and which banks of LDS each lane meets."""

from typing import Any

import numpy as np

from roller.drawing.names import Names
from roller.drawing.picture import Picture, cell, grid, new_graph, tables, tint
from roller.inspection import SharedAccess, shared_accesses
from roller.lowering.control import Multiply, Register, find
from roller.lowering.fragments import REPLICA, Digit, Fragment, count
from roller.lowering.kernel_graph import OUTPUT, KernelGraph
from roller.lowering.shared import CHUNK_BYTES, Shared
from roller.ops.transforms import walk

_MOST_ROWS, _MOST_COLS = 32, 24
_CONFLICT, _UNUSED = "#f87171", "#f5f7fa"


def _spans(starts: Any, length: int) -> list[str]:
    return [f"{start}-{start + length - 1}" if length > 1 else str(start) for start in starts]


def _holders(title: str, note: str, fragment: Fragment, axes: str, per: int = 1) -> str:
    """A table of the lowest thread, divided by `per`, that holds each element. A run with one holder is one cell."""
    numbers = np.arange(0, count(fragment.threads), per)
    told = [d for d, value in fragment.thread_values(numbers) if d.axis != REPLICA and np.any(value)]
    runs = {axis: min((d.weight for d in told if d.axis == axis), default=0) for axis in axes}
    repeats = tuple(d for d in fragment.registers if 0 < runs.get(d.axis, 0) <= d.weight)
    coarse = Fragment(fragment.threads, repeats)
    found = dict(zip(coarse.axes, coarse.apply(numbers[:, None], np.arange(count(repeats))), strict=True))
    shape = len(numbers), count(repeats)
    rows, cols = (np.broadcast_to(found.get(axis, 0), shape).ravel().tolist() for axis in axes)
    holders = dict(
        zip(zip(rows[::-1], cols[::-1], strict=True), np.repeat(numbers // per, shape[1])[::-1].tolist(), strict=True)
    )
    headings, starts = [], [sorted(set(rows)), sorted(set(cols))]
    for axis, own, most in zip(axes, starts, (_MOST_ROWS, _MOST_COLS), strict=True):
        lowest = [d for d in fragment.threads + fragment.registers if d.axis == axis and not 0 < runs[axis] <= d.weight]
        note += f"; the first {most} {'rows' if axis == axes[0] else 'columns'}" * (len(own) > most)
        del own[most:]
        headings.append(_spans(own, runs[axis] or 1 + sum(d.weight * (d.extent - 1) for d in lowest)))
    body = (
        (heading, [cell(holders[row, col], tint(holders[row, col], len(numbers))) for col in starts[1]])
        for heading, row in zip(headings[0], starts[0], strict=True)
    )
    return grid(title, f"{axes[0]} down, {axes[1]} across{note}", headings[1], body)


def draw_lanes(title: str, kernel: KernelGraph, names: Names) -> Picture:
    lanes, whole = kernel.target.wave_size, kernel.fragments[OUTPUT]
    multiply = next(iter(find(kernel.body, Multiply)), None)
    panels, notes = [], ["Each cell shows the lane that holds those elements of the tile."]
    if multiply and multiply.instruction:
        instruction = multiply.instruction
        notes.append(f"Operands and sums are those of one {instruction.name}.")
        if instruction.threads > lanes:
            notes.append(f"Its {instruction.threads // lanes} waves issue it together, so lanes count on from {lanes}.")
        for role, fragment in instruction.fragments.items():
            if isinstance(register := getattr(multiply, role), Register):
                axes = "mn" if role == "result" else next((a for a in fragment.axes if a != "k"), "m") + "k"
                panels.append(_holders("The sums" if role == "result" else names(register), "", fragment, axes))
    axes = "".join(axis for axis in "mnk" if axis in dict(kernel.job.sizes)).ljust(2, "n")[:2]
    if not panels:
        first_wave = Fragment(whole.threads[: lanes.bit_length() - 1], whole.registers)
        panels.append(_holders("The first wave", "", first_wave, axes))
    waves = _holders("Waves", "\ncells show which wave holds the sums", whole, axes, lanes)
    graph = new_graph(title, *notes)
    tables(graph, [*panels, waves], 6)
    return Picture(graph)


def _banks(access: SharedAccess, names: Names) -> str:
    words, banks = -(-access.size_bytes // 4), len(access.lanes[0])
    width = 1 if (access.addresses % (4 * words)).any() else words  # the banks of one lane share a cell
    rows = [
        (f"group {number}", [_bank_cell(lanes, access.target.wave_size) for lanes in group[::width]])
        for number, group in enumerate(access.lanes)
    ]
    verb, cost = (
        "Writing" if access.writes else "Reading",
        f"{access.conflicts} extra passes" if access.conflicts else "no conflict",
    )
    note = f"{access.size_bytes}-byte accesses; banks across"
    return grid(f"{verb} {names(access.buffer.label)}: {cost}", note, _spans(range(0, banks, width), width), rows)


def _bank_cell(lanes: list[int], wave_size: int) -> str:
    if len(lanes) > 1:
        return cell(f"×{len(lanes)}", _CONFLICT)
    return cell(lanes[0], tint(lanes[0], 2 * wave_size)) if lanes else cell("", _UNUSED)


def _swizzle(buffer: Shared, banks: int, names: Names) -> str:
    """For a buffer that only the copy engine and the matrix unit touch: where its first lines lie."""
    chunk, line = CHUNK_BYTES * 8 // buffer.dtype.bits, buffer.swizzle.line_bytes // CHUNK_BYTES
    numbers = np.arange(min(8 * line, count(buffer.order) // chunk) // line * line).reshape(-1, line) * chunk
    digits: dict[Digit, Any] = {}
    for digit in buffer.order:
        numbers, digits[digit] = np.divmod(numbers, digit.extent)
    position = walk(buffer.arrangement(), {digit.name: value for digit, value in digits.items()})["position"]
    first_banks = (position * buffer.dtype.bits // 32 % banks).tolist()
    rows = (
        (f"line {i}", [cell(f"{b}-{b + 3}", tint(b // 4, banks // 2)) for b in row])
        for i, row in enumerate(first_banks)
    )
    note = "no lane addresses it; each cell shows the banks of one 16-byte piece"
    return grid(names(buffer.label), note, range(line), rows)


def draw_banks(title: str, kernel: KernelGraph, names: Names) -> Picture:
    accesses = shared_accesses(kernel)
    untouched = [b for b in kernel.shared if b.swizzle.modulus > 1 and all(a.buffer != b for a in accesses)]
    panels = [_banks(access, names) for access in accesses] + [
        _swizzle(b, kernel.target.banks, names) for b in untouched
    ]
    notes = [
        "One wave's worst access to each buffer. A row is a group of lanes that is served together; cells show lanes.",
        "Red marks a conflict: ×2 means that a bank is asked for 2 different words.",
    ]
    graph = new_graph(title, *(notes if panels else ["No lane of this kernel reads or writes LDS."]))
    tables(graph, panels, 1)
    return Picture(graph)
