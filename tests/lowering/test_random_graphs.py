"""Any graph gives what the reference gives."""

import random

import pytest

from roller.testing import check, random_command
from tests.graph import graphs
from tests.ptx.launch import interpreted

pytestmark = pytest.mark.targets("gfx950", "sm_90a")


def random_sizes(seed):
    rng = random.Random(seed)
    return rng.choice([1, 17, 70, 130]), rng.choice([2, 36, 64, 138]), rng.choice([5, 64, 96, 200, 400])


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(target, seed):
    check(random_command(seed), target, sizes=random_sizes(seed), seed=seed)


@pytest.mark.parametrize("seed", range(24, 32))
def test_random_graphs_as_interpreted_ptx(seed):
    check(interpreted(random_command(seed)), sizes=random_sizes(seed), seed=seed)


@pytest.mark.parametrize("graph", [graphs.mlp, graphs.experts])
@pytest.mark.parametrize("rows", [9, 300])
def test_layers(target, graph, rows):
    check(graph(), target, sizes=(rows, 192, 160))
