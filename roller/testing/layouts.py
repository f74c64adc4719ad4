"""Seeded layouts that no back end has seen, for property tests."""

import random
from math import prod

from roller.ops.layout import Layout

_FACTORS = (2, 2, 3, 4, 4, 5, 6, 7, 8, 16)
_LARGEST_TILE_SIDE = 48


def random_layout(seed: int, group: int = 1, fill: int = 0xFF) -> Layout:
    """A layout with odd factors and any axis order; some have the rest in the middle, an XOR or a second step.

    Runs of `group` columns stay together: 2 keeps the bytes of fp4 whole, and 4 the groups of fp6.
    """
    rng = random.Random(seed)
    layout = _random_step(rng, group, fill)
    return layout.then(_random_step(rng, group, fill)) if rng.random() < 0.3 else layout


def _random_extents(rng: random.Random) -> list[int]:
    extents = [rng.choice(_FACTORS) for _ in range(rng.choice((0, 1, 1, 2, 2, 3)))]
    while prod(extents) > _LARGEST_TILE_SIDE:
        extents.pop()
    extents.insert(rng.randint(0, len(extents)) if rng.random() < 0.15 else 0, -1)
    return extents


def _random_step(rng: random.Random, group: int, fill: int) -> Layout:
    rows, cols = _random_extents(rng), _random_extents(rng)
    extents = rows + cols
    order = rng.sample(range(len(extents)), len(extents))
    if order == sorted(order):
        order.reverse()
    if group > 1:
        cols, order = [*cols, group], [*order, len(extents)]
    layout = Layout(rows, cols, order, fill)
    swizzlable = [axis for axis, extent in enumerate(extents) if extent in (2, 4, 8, 16)]
    if swizzlable and rng.random() < 0.4:
        axis = rng.choice(swizzlable)
        return layout.xor(
            axis, rng.choice([key for key in order[: len(extents)] if key != axis]), rng.choice((1, 1, 2))
        )
    return layout
