"""Seeded inputs for a Command, and the verdict on a program's result: what `roller gemm` and tuning share."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from roller.data import preSwizzle
from roller.ops import Command
from roller.ops.reference import Reference, logical_values
from roller.program import Program
from roller.runtime import emulated
from roller.testing.bounds import Bounds
from roller.testing.compare import mismatches
from roller.testing.inputs import make_inputs, shapes_of
from roller.testing.repeats import Comparison, Repeats

MOST_DISTINCT_VALUES = 1 << 23  # in all tensors; the reference for this many takes about a second


class Verdict(NamedTuple):
    error: float  # the norm of the difference from the float64 reference, over the reference's norm
    complaints: list[str]  # about elements outside their bounds; none if the result is right


class Trial:
    def __init__(
        self, program: Program, seed: int = 0, given: Mapping[str, Any] | None = None, distinct: bool = False
    ) -> None:
        """For the program's pinned sizes. Inputs that are `given` as None are left out.

        Large inputs repeat their rows and columns, unless `distinct`.
        """
        cmd: Command = program.command
        if isinstance(program.home, emulated.Emulator):
            emulated.refuse_if_too_long(cmd, program.described_call.shapes)
        program.device_for(None)
        fixed = {name: value for name, value in (given or {}).items() if value is not None}
        self.repeats, sizes = None, program.sizes
        count = sum(math.prod(program.described_call.shapes[tag]) for tag in cmd.tensors.values())
        if count > MOST_DISTINCT_VALUES and not distinct:
            repeats = Repeats(cmd, cmd.example_shapes(sizes | shapes_of(cmd, fixed)), seed, fixed)
            if repeats.picks:
                self.repeats, sizes = repeats, dict(repeats.small_shapes())
        made = make_inputs(cmd, sizes, seed, fixed)
        values = {name: value for name, value in made.items() if name in fixed or name not in (given or {})}
        self.arguments = {}
        for name, value in values.items():
            full = self.repeats.enlarged(name, value) if self.repeats else value
            self.arguments[name] = preSwizzle(full, cmd.layout(name), cmd.dtype(name)) if np.ndim(full) > 1 else full
        self._reference = Reference(cmd, values)
        self._bounds = functools.cache(functools.partial(Bounds, self._reference))

    def judge(self, result: Any, unit: str) -> Verdict:
        """`unit` is the variant's kind of matrix unit."""
        cmd, bounds = self._reference.cmd, self._bounds(unit)
        outputs = result if isinstance(result, dict) else dict.fromkeys(cmd.outputs, result)
        found = [(self.repeats.compare if self.repeats else _norms)(bounds, *pair) for pair in outputs.items()]
        errors = [math.sqrt(each.squared_error / (each.squared_reference or 1)) for each in found]
        complaints = (each.complaint for each in found) if self.repeats else mismatches(bounds, outputs)
        return Verdict(max(errors), list(filter(None, complaints)))


def _norms(bounds: Bounds, name: str, result: Any) -> Comparison:
    expected = bounds.reference.output(name)
    difference = logical_values(result, bounds.cmd.dtype(name)) - expected
    return Comparison(float(np.vdot(difference, difference)), float(np.vdot(expected, expected)), "")
