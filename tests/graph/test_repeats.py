"""The check of large results, whose inputs repeat their rows and columns. Here 8 of them are distinct, not 512."""

import numpy as np
import pytest

import roller
from roller import trial
from roller.lowering.parameters import Parameters
from roller.ops.reference import Reference, evaluate
from roller.program import Program
from roller.testing import make_inputs, random_command, repeats
from roller.testing.bounds import Bounds
from roller.testing.inputs import typed
from tests.graph.graphs import experts, gemm, mlp, mx_gemm

SIZES = {"M": 45, "N": 70, "K": 64}


@pytest.fixture(autouse=True)
def few_distinct(monkeypatch):
    monkeypatch.setattr(repeats, "DISTINCT", 8)
    monkeypatch.setattr(trial, "MOST_DISTINCT_VALUES", 0)


@pytest.mark.parametrize("seed", range(60))
def test_the_small_reference_predicts_the_large_one(seed):
    cmd = random_command(seed)
    repeated = repeats.Repeats(cmd, cmd.example_shapes(SIZES), seed)
    small = make_inputs(cmd, repeated.small_shapes(), seed)
    bounds = Bounds(Reference(cmd, small))
    large = evaluate(cmd, {name: repeated.enlarged(name, value) for name, value in small.items()})
    for name, values in large.items():
        for order in "CF":
            result = np.asarray(typed(values, cmd.dtype(name)), order=order)
            assert not repeated.compare(bounds, name, result).complaint


@pytest.mark.parametrize(
    ("cmd", "given", "expected"),
    [
        (mx_gemm(), (), {"A": "rows", "scaleA": "rows", "B": "columns", "scaleB": "columns", "D": "rows columns"}),
        (gemm(), ("A",), {"B": "columns", "C": "columns", "D": "columns"}),
        (mlp(), (), {"X": "rows", "W2": "columns", "scaleW2": "columns", "Y": "rows columns"}),
        (experts(), (), {"W": "columns", "scaleW": "columns", "bias": "columns", "Y": "columns"}),
    ],
)
def test_only_independent_lines_repeat(cmd, given, expected):
    picks = repeats.Repeats(cmd, cmd.example_shapes(SIZES), 0, given).picks
    axes = {"rows": repeats.ROWS, "columns": repeats.COLUMNS}
    assert set(picks) == {(name, axes[word]) for name, words in expected.items() for word in words.split()}
    for lines in picks.values():
        runs = lines[: len(lines) // 8 * 8].reshape(-1, 8)
        assert (np.sort(runs) == np.arange(8)).all()
        assert len(np.unique(runs, axis=0)) > 1


def spoil_one(d):
    d[44, 69] += 0.001


def leave_unwritten(d):
    d[16:32, 32:48] = np.nan


def misplace_a_tile(d):
    d[16:32, 32:48] = d[:16, 32:48]


def exchange_neighbours(d):
    d[[8, 9]] = d[[9, 8]]


@pytest.mark.parametrize("order", "TN")
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoil_one, ["1 of 3150 elements", "first: D[44, 69]"]),
        (leave_unwritten, ["256 of 3150", "rows: 16-31", "columns: 32-47"]),
        (misplace_a_tile, ["columns: 32-47"]),
        (exchange_neighbours, ["rows: 8-9"]),
    ],
)
def test_a_planted_fault_is_found(order, spoil, words):
    cmd = roller.GEMMProblem(type_a="bf16", type_b="bf16", trans_d=order).command()
    made = trial.Trial(Program(cmd, "gfx950", Parameters(), SIZES))
    assert made.repeats
    exact = cmd.evaluate(**made.arguments)
    d = np.asarray(exact, np.float32, order="C" if order == "T" else "F")
    error, complaints = made.judge(d, "fp32")
    assert not complaints
    assert error == pytest.approx(np.linalg.norm(d - exact) / np.linalg.norm(exact), rel=1e-3)
    spoil(d)
    (complaint,) = made.judge(d, "fp32").complaints
    assert all(each in complaint for each in words), complaint
