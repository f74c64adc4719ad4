"""Any graph gives what the reference gives."""

import random

import pytest

import roller
from roller.testing import check, random_command
from tests.graph import graphs
from tests.lowering.large import layer_sizes, planned_for
from tests.ptx.launch import interpreted

pytestmark = pytest.mark.targets("gfx950", "sm_90a")


def random_sizes(seed):
    rng = random.Random(seed)
    return rng.choice([1, 17, 70, 130]), rng.choice([2, 36, 64, 138]), rng.choice([5, 64, 96, 200, 400])


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(target, seed):
    check(random_command(seed), target, sizes=random_sizes(seed), seed=seed)


@pytest.mark.parametrize("seed", range(24, 32))
def test_the_kernels_of_real_layers(target, seed):
    program = planned_for(roller.compile(random_command(seed), target), layer_sizes(seed))
    check(program, sizes=random_sizes(seed), seed=seed)


@pytest.mark.parametrize("seed", range(32, 38))
def test_the_kernels_of_real_layers_as_interpreted_ptx(seed):
    check(planned_for(interpreted(random_command(seed)), layer_sizes(seed)), sizes=random_sizes(seed), seed=seed)


@pytest.mark.parametrize("graph", [graphs.mlp, graphs.experts])
@pytest.mark.parametrize("rows", [9, 300])
def test_layers(target, graph, rows):
    check(graph(), target, sizes=(rows, 192, 160))
