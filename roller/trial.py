"""Seeded inputs for a Command, and the verdict on a program's result: what `roller gemm` and tuning share."""

import functools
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
from roller.testing.inputs import make_inputs


class Verdict(NamedTuple):
    error: float  # the norm of the difference from the float64 reference, over the reference's norm
    complaints: list[str]  # about elements outside their bounds; none if the result is right


class Trial:
    def __init__(self, program: Program, seed: int = 0, given: Mapping[str, Any] | None = None) -> None:
        """For the program's pinned sizes. Inputs that are `given` as None are left out."""
        cmd: Command = program.command
        if isinstance(program.home, emulated.Emulator):
            emulated.refuse_if_too_long(cmd, program.described_call.shapes)
        program.device_for(None)
        fixed = {name: value for name, value in (given or {}).items() if value is not None}
        made = make_inputs(cmd, program.sizes, seed, fixed)
        values = {name: value for name, value in made.items() if name in fixed or name not in (given or {})}
        self.arguments = {
            name: preSwizzle(value, cmd.layout(name), cmd.dtype(name)) if np.ndim(value) > 1 else value
            for name, value in values.items()
        }
        self._reference = Reference(cmd, values)
        self._bounds = functools.cache(functools.partial(Bounds, self._reference))

    def judge(self, result: Any, unit: str) -> Verdict:
        """`unit` is the variant's kind of matrix unit."""
        cmd = self._reference.cmd
        outputs = result if isinstance(result, dict) else dict.fromkeys(cmd.outputs, result)
        errors = []
        for name, output in outputs.items():
            expected = self._reference.output(name)
            difference = logical_values(output, cmd.dtype(name)) - expected
            errors.append(float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1)))
        return Verdict(max(errors), mismatches(self._bounds(unit), outputs))
