"""Runs the kernels that large sizes get on sizes that are small enough to emulate or interpret."""

import random

from roller.lowering.compiler import Specialisation
from roller.lowering.cut import cut
from roller.lowering.planning import plan
from roller.lowering.symbols import Symbols


def layer_sizes(seed):
    rng = random.Random(seed)
    return rng.choice([7, 16, 32, 64, 128, 256, 777, 4096]), *rng.choices([1024, 2880, 4096, 8192], k=2)


def planned_for(program, sizes):
    """Has a program's jobs fit each call, but take the rewrites and parameters that are chosen for these sizes."""
    cmd, target = program.command, program.target
    large = Symbols(cmd, program.interface.dense_call(cmd.example_shapes(sizes), 0), target.units)

    def specialise(call):
        jobs = cut(cmd, call, Symbols(cmd, call, target.units), program.given_parameters)
        return Specialisation(target.name, plan(jobs, target, large))

    program.specialise = specialise
    return program
