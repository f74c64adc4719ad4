"""Any draw of types, shapes, layouts and parameters is right, or refused with the parameter at fault."""

import pytest

import roller
from roller.testing import check
from tests.amd.draws import draw

QUICK = 16


def is_accepted(seed):
    command, target, sizes, parameters = draw(seed)
    try:
        check(command, target, sizes=sizes, seed=seed, emulate=True, **parameters)
    except roller.RollerError as error:
        if type(error) is not roller.RollerError or "LLVM" in str(error):  # the emulator's or the verifier's
            raise
        assert any(word in str(error) for word in (*parameters, "shared memory")), error
        return False
    return True


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.oracle) for first in range(QUICK, 12 * QUICK, QUICK))]
)
def test_draws(first):
    assert sum(map(is_accepted, range(first, first + QUICK))) >= QUICK // 2
