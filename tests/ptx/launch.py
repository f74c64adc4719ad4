"""Runs the PTX of a call on NumPy, so that Hopper's results can be tested with no GPU.

It checks values, bounds, alignment, deadlock, and the order of accesses to shared memory. Clusters run one after
another, in a shuffled order, so it may miss a race between them. It finds none within a warp.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import roller
from roller.lowering.variant import Integer, Pointer, ScalarBits
from roller.runtime import staging
from roller.runtime.scratch import Arrangement
from tests.ptx import arithmetic, barriers  # noqa: F401 (they register their instructions)
from tests.ptx.errors import PtxError
from tests.ptx.memory import Memory
from tests.ptx.ordering import Agent, Clock, History
from tests.ptx.warp import Warp, parse

_GAP = 4096  # before each tensor


@dataclass
class _Workgroup:
    number: int
    threads: int
    arguments: list
    memory: Memory
    shared: Memory
    history: History
    cluster: list
    agents: list
    predecessor: Agent
    barriers: dict = field(default_factory=dict)


def _argument(argument, words):
    if isinstance(argument, Integer):
        return argument.value % 2**argument.bits
    if isinstance(argument, ScalarBits):
        return words[argument.name]
    address = words.get(argument.tensor, 0)
    return address if isinstance(argument, Pointer) else (argument, address + argument.start_bytes)


def run_launch(ptx, launch, memory, arguments):
    """Each argument is a number, or a TensorMap with its address."""
    firsts = range(0, launch.workgroups, launch.cluster)
    for first in random.Random(len(ptx)).sample(firsts, len(firsts)):
        cluster, agents = [], []
        predecessor = Agent(agents, "the previous kernel")
        for number in range(first, first + launch.cluster):
            shared = Memory([slice(0, launch.dynamic_shared_bytes)])
            own = (memory, shared, History(len(shared.bytes), agents), cluster, agents, predecessor)
            cluster.append(_Workgroup(number, launch.threads, arguments, *own))
        warps = [Warp(workgroup, number) for workgroup in cluster for number in range(launch.threads // 32)]
        running, steps = [warp.run(*parse(ptx)) for warp in warps], 0
        while running := [each for each in running if next(each, "ended") != "ended"]:
            if steps == (steps := sum(warp.steps for warp in warps)):
                raise PtxError(f"{launch.symbol} deadlocks")
        for workgroup in cluster:
            _end(workgroup, [warp for warp in warps if warp.workgroup is workgroup])


def _end(workgroup, warps):
    """The next workgroup may take its shared memory."""
    ended = Clock()
    for warp in warps:
        warp.signal(ended)
    workgroup.history.write(slice(None), warps[0].agent, ended, "ends, and frees")


@dataclass
class Interpreter:
    """Stands in for a GPU as a program's `home`. With few units, small sizes give each workgroup several tiles."""

    units: int = 132
    edit: Callable[[str], str] = str  # of each kernel's PTX
    target = "sm_90a"

    def __str__(self):
        return "sm_90a (interpreted)"


def run_interpreted(program, arguments, stream=None):
    """Takes the place of `Program.run_staged`."""
    binding = program.check(arguments)
    outputs = staging.Outputs(binding, None)
    device, binaries, schedule = program.job(binding)
    with np.errstate(all="ignore"):
        _run([device.edit(binary.assembly) for binary in binaries], schedule, outputs)
    return outputs.finish()


def _run(listings, schedule, outputs):
    binding, operands = outputs.binding, outputs.operands
    sizes = {name: operand.footprint.span + operand.missing_bytes for name, operand in operands.items()}
    spans, end = {}, 0
    for name, size in (sizes | {x.name: x.size_bytes for x in schedule.temporaries}).items():
        start = (end // _GAP + 2) * _GAP
        spans[name] = slice(start, end := start + size)
    memory, words = Memory(spans.values()), binding.scalars | {name: span.start for name, span in spans.items()}
    for name, (region, offset) in Arrangement.of(schedule).places.items():
        if region in binding.scratch:
            words[name] = words[binding.scratch[region]] + offset
    zeroed = [memory.bytes[spans[x.name]] for x in schedule.temporaries if x.zeroed]
    for part in zeroed:
        part[:] = 0
    for name in operands.keys() - outputs.blank:
        memory.bytes[spans[name]] = np.pad(operands[name].memory, (0, operands[name].missing_bytes))
    for ptx, launch in zip(listings, schedule.launches, strict=True):
        run_launch(ptx, launch, memory, [_argument(argument, words) for argument in launch.arguments])
    if any(map(np.any, zeroed)):
        raise PtxError("the kernels did not leave their counters zero")
    for name in operands.keys() - binding.interface.command.inputs:
        operands[name].memory[:] = memory.bytes[spans[name]][: operands[name].memory.size]


def interpreted(cmd, edit=str, **parameters):
    """A program that runs on the interpreter, as on a GPU with four multiprocessors."""
    program = roller.compile(cmd, "sm_90a", **parameters)
    program.home, program.run_staged = Interpreter(4, edit), partial(run_interpreted, program)
    return program
