"""Any graph gives what the reference gives."""

import random

import pytest

from roller.testing import check, random_command
from tests.graph import graphs

pytestmark = pytest.mark.targets("gfx950", "sm_90a")


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(target, seed):
    rng = random.Random(seed)
    sizes = (rng.choice([1, 17, 70, 130]), rng.choice([2, 36, 64, 138]), rng.choice([5, 64, 96, 200]))
    check(random_command(seed), target, sizes=sizes, seed=seed)


@pytest.mark.parametrize("graph", [graphs.mlp, graphs.experts])
@pytest.mark.parametrize("rows", [9, 300])
def test_layers(target, graph, rows):
    check(graph(), target, sizes=(rows, 192, 160))
