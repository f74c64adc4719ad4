import json
import pickle
import random

import numpy as np
import pytest

from roller import Layout, Packed, RollerError, layouts, preSwizzle
from roller.ops.expr import evaluate, terms_of, var
from roller.ops.layout_text import as_layout
from roller.ops.transforms import invert, walk
from roller.ops.types import BF16, FP4, FP6, FP8, FP32, UINT8
from roller.testing.layouts import random_layout
from tests.data_tests.models import lay_out, random_codes, stored_bytes

TYPES = (FP4, FP6, FP8, BF16, FP32)
BIG = 1 << 20


def grid(rows, cols):
    return np.arange(rows)[:, None], np.arange(cols)


def offsets(layout, rows, cols):
    return np.broadcast_to(layout.offset(*grid(rows, cols), rows, cols), (rows, cols))


def draw(seed):
    rng = random.Random(seed)
    dtype = TYPES[seed % len(TYPES)]
    layout = random_layout(seed, rng.choice((1, dtype.group, dtype.group)))
    shape = (*rng.choice(((), (), (2,), (2, 1))), rng.randint(1, 150), rng.randint(1, 40) * rng.choice((1, 4)))
    return (layout.T if rng.random() < 0.25 else layout), dtype, shape


@pytest.mark.parametrize("seed", range(40))
def test_host_bytes_are_those_of_the_model_and_come_back(seed, host_path):
    layout, dtype, shape = draw(seed)
    codes = random_codes(seed, shape, dtype)
    packed = preSwizzle(codes.view(dtype.numpy), layout)
    assert np.array_equal(packed.data, stored_bytes(codes, dtype, layout))
    assert np.array_equal(packed.codes(), codes)
    other = random_layout(seed + 1000, dtype.group)
    assert np.array_equal(preSwizzle(packed, other).data, stored_bytes(codes, dtype, other))


@pytest.mark.parametrize("seed", range(100))
def test_a_kernels_symbolic_address_points_at_the_hosts_element(seed):
    layout, dtype, (*_, rows, cols) = draw(seed)
    resolved = layout.resolve(dtype)
    sizes = var("rows", BIG), var("cols", BIG)
    address = walk(resolved.edges(*sizes), {"row": var("row", BIG), "col": var("col", BIG)})["offset"]
    row, col = grid(rows, cols)
    where = evaluate(address, {"row": row, "col": col, "rows": rows, "cols": cols})
    codes = random_codes(seed, (rows, cols), dtype)
    stream = np.unpackbits(preSwizzle(codes.view(dtype.numpy), layout).data, bitorder="little").reshape(-1, dtype.bits)
    assert np.array_equal(stream[where] @ (1 << np.arange(dtype.bits)), codes)
    assert evaluate(resolved.size(*sizes), {"rows": rows, "cols": cols}) == len(stream)
    back = walk(invert(resolved.edges(rows, cols)), {"offset": where})
    assert (back["row"] == row).all() and (back["col"] == col).all()


@pytest.mark.parametrize("seed", range(30))
def test_then_is_one_layout_after_another_and_associates(seed):
    a, b, c = (random_layout(3 * seed + i, fill=10 + i) for i in range(3))
    x = random_codes(seed, (seed + 5, 40 - seed), UINT8)
    first = preSwizzle(x, a).data.reshape(a.stored_shape(*x.shape))
    assert np.array_equal(preSwizzle(x, a.then(b)).data, preSwizzle(first, b).data)
    assert a.then(b).then(c).steps == a.then(b.then(c)).steps
    assert a.then(layouts.plain()) == layouts.plain().then(a) == a == a.T.T
    assert np.array_equal(offsets(a.T, 9, 14), offsets(a, 14, 9).T)


def test_matches_agrees_with_comparing_every_offset():
    pool = [Layout((r,), (c,), order) for r in (1, 2, 4) for c in (2, 4) for order in ((0, 2, 1, 3), (2, 0, 3, 1))]
    pool += [Layout(), Layout().T, Layout((2, 2), (4,), (0, 3, 1, 2, 4)), Layout((2,), (2,)).xor(3, 1)]
    pool += [Layout((2,), (2,)).xor(3, 1).xor(3, 1), pool[2].then(pool[2]), pool[0].T]
    verdicts = set()
    for shape in ((1, 4), (4, 4), (3, 8), (8, 7)):
        for a in pool:
            for b in pool:
                same = np.array_equal(offsets(a, *shape), offsets(b, *shape))
                assert a.matches(b, shape, "fp8") == same, (a, b, shape)
                verdicts.add(same and a != b)
    assert verdicts == {True, False}


def test_a_swizzle_in_place_keeps_addresses_free_of_division_by_a_size():
    layout = layouts.declared("N", [((8, 32), False), ((32, 8, 4), False)])
    address = layout.offset(var("row", BIG), var("col", BIG), var("rows", BIG), var("cols", BIG))

    def divisors(x):
        for atom, _ in terms_of(x):
            yield from atom.operands[1:] if atom.kind in ("//", "%") else ()
            for operand in atom.operands:
                yield from divisors(operand)

    assert {type(divisor) for divisor in divisors(address)} == {int}


@pytest.mark.parametrize("seed", range(30))
def test_a_layout_survives_json_pickle_and_printing(seed):
    layout, dtype, _ = draw(seed)
    for each in (layout, layout.resolve(dtype)):
        copies = Layout.from_dict(json.loads(json.dumps(each.to_dict()))), pickle.loads(pickle.dumps(each))
        assert all(copy == each and hash(copy) == hash(each) for copy in copies)
    assert as_layout(str(layout)).chain == layout.chain


def test_xor_gives_tilelangs_shared_memory_swizzle():
    width, vector, period, modulus = 32, 4, 2, 8
    layout = Layout(cols=(modulus, vector)).xor(2, 0, period)
    row, col = grid(32, width)
    expected = row * width + vector * (col // vector ^ row // period % modulus) + col % vector
    assert np.array_equal(offsets(layout, 32, width), expected)


def test_the_rest_may_stand_anywhere():
    x = np.arange(12).reshape(6, 2)
    assert lay_out(x, Layout(rows=(2, -1), order=(1, 0, 2))).tolist() == [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 4, 4), (0, 0)])
@pytest.mark.parametrize("dtype", [FP4, BF16])
def test_empty_data(shape, dtype):
    packed = preSwizzle(np.zeros(shape, dtype.numpy), random_layout(1))
    assert packed.nbytes == 0 and np.asarray(packed).shape == shape
    assert preSwizzle(packed, layouts.plain()).shape == shape


def test_rows_of_packed_types_fill_whole_bytes():
    assert [Layout().resolve(dtype).size(3, 5) for dtype in (FP4, FP6, FP8)] == [18, 24, 15]
    assert Layout().T.resolve(FP4).size(3, 5) == 20
    assert np.asarray(Packed(bytes([0x21, 0x03, 0x54, 0x06]), (2, 3), FP4), float).tolist() == [
        [0.5, 1, 1.5],
        [2, 3, 4],
    ]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Layout(rows=(0,)), "positive"),
        (lambda: Layout(rows=(-1, -1)), "at most one -1"),
        (lambda: Layout(rows=(2.5,)), "integers"),
        (lambda: Layout(rows=16), "sequence"),
        (lambda: Layout((2,), (2,), (0, 1, 2)), "each of the axes 0 to 3"),
        (lambda: Layout(fill=0.5), "fill is a code"),
        (lambda: Layout((1 << 40,)), "at most"),
        (lambda: Layout((2,), (3,)).xor(3, 1), "power of two"),
        (lambda: Layout((2,), (2,)).xor(1, 1), "two different axes"),
        (lambda: layouts.aiter_weight().resolve(FP6), "cut through fp6"),
        (lambda: layouts.aiter_weight().size(16, 32), "resolve"),
        (lambda: Layout.from_dict({"version": 2}), "upgrade"),
        (lambda: Layout.from_dict({"version": 1, "steps": [{"kind": "twist"}]}), "not a description"),
        (lambda: as_layout("aiter_wieght"), "did you mean 'aiter_weight'"),
        (lambda: as_layout("print(1).x()"), "cannot read"),
        (lambda: as_layout((32, 16)), "a layout is"),
    ],
)
def test_refusals(build, words):
    with pytest.raises(RollerError, match=words):
        build()
