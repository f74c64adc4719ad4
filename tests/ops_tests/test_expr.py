import operator
import pickle
import random

import numpy as np
import pytest

from roller.ops.expr import evaluate, highest, known_factor, lowest, maximum, minimum, partition, rejoined, var
from roller.ops.transforms import Edge, Merge, Split, Xor, invert, walk

EXTENTS = {"a": 4, "b": 6, "c": 64, "d": 1000}


def random_pair(rng, values, depth):
    """One random computation, done on expressions and on arrays."""
    if depth == 0:
        name = rng.choice([*EXTENTS, None])
        number = rng.randrange(40)
        return (var(name, EXTENTS[name]), values[name]) if name else (number, np.full(200, number))
    x, xs = random_pair(rng, values, depth - 1)
    kind = rng.choice(["constant"] * 3 + ["pair"] * 2 + ["divide", "extreme", "difference"])
    if kind == "constant":
        op = rng.choice([operator.mul, operator.floordiv, operator.mod, operator.xor])
        number = rng.choice([1, 2, 3, 4, 6, 8, 16, 24, 32])
        return op(x, number), op(xs, number)
    y, ys = random_pair(rng, values, rng.randrange(depth))
    if kind == "pair":
        op = rng.choice([operator.add, operator.add, operator.mul, operator.xor])
        return op(x, y), op(xs, ys)
    if kind == "divide":
        op = rng.choice([operator.floordiv, operator.mod])
        return op(x, (y + 1) * 4), op(xs, (ys + 1) * 4)
    if kind == "difference":
        return maximum(x - y, 0), np.maximum(xs - ys, 0)
    return minimum(x, y), np.minimum(xs, ys)


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_values_ranges_and_factors(seed):
    rng = random.Random(seed)
    values = {name: np.random.default_rng(seed + extent).integers(extent, size=200) for name, extent in EXTENTS.items()}
    for _ in range(400):
        x, expected = random_pair(rng, values, 4)
        for i in range(0, 200, 25):
            assert evaluate(x, {name: int(v[i]) for name, v in values.items()}) == expected[i], x
        assert evaluate(rejoined(x), {name: int(v[0]) for name, v in values.items()}) == expected[0], x
        assert lowest(x) <= expected.min() and expected.max() <= highest(x)
        assert not (expected % (known_factor(x) or 1)).any()


def test_digits_stay_linear_through_division_and_xor():
    tile, lane, element = var("tile", 1000), var("lane", 64), var("element", 8)
    column = tile * 512 + lane * 8 + element
    assert column // 8 == tile * 64 + lane
    assert partition(column ^ var("row", 8) * 8, ["element"])[0] == element


def test_digits_that_lie_side_by_side_are_rejoined():
    lane = var("lane", 64)
    scattered = sum(lane // 2**i % 2 * 2**i * 8 for i in range(6)) + 3
    assert scattered != lane * 8 + 3 == rejoined(scattered)


def test_expressions_survive_pickling():
    x = (var("a", 9) * var("b", 5) + 3) // 2
    assert pickle.loads(pickle.dumps(x)) == x


def test_an_inverted_chain_restores_the_coordinates():
    edges = [
        Edge(Split((5, 3, 4)), ("x",), ("a", "b", "c")),
        Edge(Xor(4), ("c", "a"), ("c2", "a2")),
        Edge(Merge((4, 5, 3)), ("c2", "a2", "b"), ("y",)),
    ]
    y = walk(edges, {"x": np.arange(60)})["y"]
    assert sorted(y) == list(range(60)) != list(y)
    assert list(walk(invert(edges), {"y": y})["x"]) == list(range(60))
