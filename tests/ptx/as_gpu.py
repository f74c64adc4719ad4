"""A pytest plugin that stands the interpreter in for an H100, in the tests that pass host arrays: `make test-ptx`."""

import pytest

import roller
from roller.runtime import devices
from tests.ptx.launch import Interpreter, run_interpreted

_MOST_BYTES = 2**20  # of a call's arguments; more take minutes


def _run_staged(program, arguments, stream=None):
    if sum(operand.footprint.span for operand in program.check(arguments).operands.values()) > _MOST_BYTES:
        pytest.skip("too large to interpret")
    return run_interpreted(program, arguments)


roller.Program.run_staged = _run_staged
devices._search = lambda vendor: ((Interpreter(),) * (vendor == "nvidia"), "")
