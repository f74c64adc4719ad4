"""Says where the wrong elements of a result lie, and what they point to."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roller.ops import operations as ops
from roller.ops.reference import Array
from roller.testing.bounds import Bounds

Mask = NDArray[np.bool_]
_MAP_ROWS, _MAP_COLS = 16, 48
_LINES_FITTED = 4


def runs(indices: Any, most: int = 6) -> str:
    """Sorted indices as ranges, such as "0-31, 64"."""
    groups = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    shown = [str(group[0]) + f"-{group[-1]}" * (len(group) > 1) for group in groups[:most]]
    return ", ".join(shown) + f", ... ({len(indices)} in all)" * (len(groups) > most)


class Element(NamedTuple):
    place: tuple[Any, ...]
    got: Any
    expected: Any
    low: Any
    high: Any


def describe_places(name: str, wrong: Mask, label: str, example: Element) -> list[str]:
    place, got, expected, low, high = example
    lines = [
        f"{name}: {np.count_nonzero(wrong)} of {wrong.size} elements are wrong",
        f"{label}: {name}{list(map(int, place))} = {got:.9g}, but the reference is {expected:.9g} "
        f"(right: {low:.9g} to {high:.9g})",
    ]
    stack = wrong.reshape((1, 1, *wrong.shape)[-3:])
    for axis, kind in enumerate(("batches", "rows", "columns")):
        if stack.shape[axis] > 1:
            lines.append(f"{kind}: {runs(np.flatnonzero(np.moveaxis(stack, axis, 0).any(axis=(1, 2))))}")
    return lines + _tile_map(np.logical_or.reduce(stack))


def describe_errors(bounds: Bounds, name: str, got: Array, wrong: Mask) -> str:
    expected, (low, high) = bounds.reference.output(name), bounds.output(name)
    with np.errstate(invalid="ignore"):
        worst = np.unravel_index(np.argmax(np.where(wrong, np.abs(got - expected), -1)), wrong.shape)
    lines = describe_places(name, wrong, "worst", Element(worst, *(each[worst] for each in (got, expected, low, high))))
    if nans := int(np.isnan(got[wrong]).sum()):
        lines.append(f"{nans} of them are NaN: never written, or computed from padding or from memory past an input")
    if zeros := int((got[wrong] == 0).sum()):
        lines.append(f"{zeros} of them are zero")
    return "\n  ".join(lines + _blame_scales(bounds, name, got, wrong))


def _tile_map(wrong: Mask) -> list[str]:
    def side(size: int, cells: int) -> int:
        return max(4, 1 << (-(-size // cells) - 1).bit_length())

    height, width = side(len(wrong), _MAP_ROWS), side(wrong.shape[1], _MAP_COLS)
    lines = [f"tiles of {height} x {width} (# all wrong, + some, . none):"]
    for top in range(0, len(wrong), height):
        tiles = (wrong[top : top + height, left : left + width] for left in range(0, wrong.shape[1], width))
        lines.append(f"{top:6} " + "".join("#" if tile.all() else "+" if tile.any() else "." for tile in tiles))
    return lines


def _blame_scales(bounds: Bounds, name: str, got: Array, wrong: Mask) -> list[str]:
    """Where an output is a product itself, finds the factor for each scale block that would explain the errors."""
    cmd, values = bounds.cmd, bounds.reference.values
    store = cmd.operations[cmd.stores[name]]
    product = cmd.operations[store.operands[0]]
    if not isinstance(product, ops.T_Mul) or len(product.operands + store.operands) != 4 or got.ndim != 2:
        return []
    low, high = bounds.output(name)
    a, b, slack = values[product.a], values[product.b], high - low + np.abs(got) * 2.0 ** -cmd.dtype(name).mantissa_bits
    sides = (
        (product.a, 1, "row", (a, b, got, slack, wrong)),
        (product.b, 0, "column", (b.T, a.T, got.T, slack.T, wrong.T)),
    )
    for operand, k_axis, line, arrays in sides:
        scaled = cmd.operations[operand]
        if isinstance(scaled, ops.BlockScale) and scaled.block and (found := _fit(scaled.block[k_axis], *arrays)):
            index, block, factor = found[0]
            blocks = runs(np.unique([block for _, block, _ in found]))
            return [
                f"the errors are those of wrong scales in {cmd.describe(scaled.scale)}: in {line} {index}, "
                f"block {block} counts {factor:.4g} times what it should "
                f"(blocks {blocks} are off in the first wrong {line}s). Check the layout of those scales"
            ]
    return []


def _fit(block: int, own: Array, other: Array, got: Array, slack: Array, wrong: Mask) -> list[tuple[int, int, float]]:
    """(row, block, factor) for each block of `own` that is off, if such factors explain the first wrong rows."""
    found: list[tuple[int, int, float]] = []
    starts = np.arange(0, own.shape[1], block)
    if not 0 < len(starts) < got.shape[1] - 2:
        return []
    for row in np.flatnonzero(wrong.any(axis=1))[:_LINES_FITTED]:
        partial_sums = np.add.reduceat(own[row][:, None] * other, starts).T
        if not (np.isfinite(partial_sums).all() and np.isfinite(got[row]).all()):
            return []
        error = got[row] - partial_sums.sum(axis=1)
        excess = np.linalg.lstsq(partial_sums, error)[0]
        if np.linalg.norm(partial_sums @ excess - error) > min(np.linalg.norm(slack[row]), np.linalg.norm(error) / 8):
            return []
        found += [(int(row), int(j), round(1 + excess[j], 6) + 0.0) for j in np.flatnonzero(np.abs(excess) > 0.05)]
    return found
