"""The way of a Command: `specialise` decides what to compile for a call, and `lower` compiles it."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from typing import Any

from roller.lowering import toolchain
from roller.lowering.amd.machine import AmdMachine
from roller.lowering.control import Copy, Multiply, find
from roller.lowering.cut import cut
from roller.lowering.economy import ECONOMIES, Economy
from roller.lowering.emit.emitter import Emitter, Part
from roller.lowering.explaining import explain
from roller.lowering.job import Job, Memory
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.nvidia.machine import NvidiaMachine
from roller.lowering.parameters import Parameters
from roller.lowering.passes import PASSES, Pass
from roller.lowering.passes.paths import path_taken
from roller.lowering.passes.translate import translate
from roller.lowering.planning import Stage, plan
from roller.lowering.symbols import Symbols
from roller.lowering.target import Target
from roller.lowering.targets import TARGETS
from roller.lowering.temporaries import renamed, shared_names, temporaries
from roller.lowering.variant import Argument, Binary, Call, Integer, Launch, Schedule, Temporary, TensorMap
from roller.lowering.verify import verify, verify_launch
from roller.ops import Command
from roller.ops.errors import RollerError
from roller.ops.expr import Index, maximum

Assemble = Callable[[str, str, str], Binary]
_MACHINES = {"amd": AmdMachine, "nvidia": NvidiaMachine}
_MOST_WORKGROUPS = 2**31 - 1
_FRAMES_PER_OPERATION = 16
_SPILLS_LIKE_SERIALISING = 1000


@dataclass(frozen=True)
class Specialisation:
    """All that decides a variant's code. Calls that give equal ones share the variant."""

    target: str
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Kernel:
    """One launch of a variant. It may hold several kernel graphs; `graph` is the first."""

    binary: Binary
    launch: Launch
    graphs: tuple[KernelGraph, ...]
    steps: tuple[tuple[str, KernelGraph], ...]  # of the first graph, by the pass that made each, if they were kept

    @property
    def graph(self) -> KernelGraph:
        return self.graphs[0]

    @property
    def instruction(self) -> str | None:
        """The name of its matrix instruction."""
        return next((node.instruction.name for node in find(self.graph.body, Multiply) if node.instruction), None)

    @property
    def paths(self) -> dict[str, str]:
        """How each tensor, by name, really moves."""
        views = ((copy, view.memory) for copy in find(self.graph.body, Copy) for view in copy.views)
        return {memory.name.lstrip("\0"): path_taken(copy) for copy, memory in views if isinstance(memory, Memory)}

    @property
    def parameters(self) -> dict[str, Any]:
        return self.graph.parameters.given

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(write.place.memory.name for graph in self.graphs for write in graph.job.writes))

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(memory.name for graph in self.graphs for memory in graph.job.sources))


@dataclass(frozen=True)
class Variant:
    command: Command = field(repr=False)
    target: Target
    kernels: tuple[Kernel, ...]
    temporaries: tuple[Temporary, ...]

    @property
    def main(self) -> Kernel:
        """The last kernel with a product, or else the last."""
        return next((kernel for kernel in reversed(self.kernels) if kernel.graph.job.products), self.kernels[-1])

    @property
    def unit(self) -> str:
        """The least exact kind of matrix unit that it may use."""
        nodes = (node for kernel in self.kernels for graph in kernel.graphs for node in find(graph.body, Multiply))
        return next((n.instruction.unit for n in nodes if n.instruction and n.instruction.unit != "fp32"), "fp32")

    def schedule(self, call: Call) -> Schedule:
        value = Symbols(self.command, call, self.target.units).value

        def concrete(argument: Argument) -> Argument:
            if isinstance(argument, TensorMap):
                extents, strides = (tuple(map(value, sizes)) for sizes in (argument.extents, argument.strides))
                return replace(argument, extents=extents, strides=strides, start_bytes=value(argument.start_bytes))
            return Integer(value(argument.value), argument.bits) if isinstance(argument, Integer) else argument

        launches = tuple(
            replace(launch, arguments=tuple(map(concrete, launch.arguments)), workgroups=value(launch.workgroups))
            for launch in (kernel.launch for kernel in self.kernels)
        )
        if any(value(launch.workgroups) > _MOST_WORKGROUPS for launch in launches):
            raise RollerError(f"these sizes need more than {_MOST_WORKGROUPS} workgroups: choose a larger tile")
        return Schedule(launches, tuple(replace(t, size_bytes=value(t.size_bytes)) for t in self.temporaries))

    def explain(self) -> str:
        return explain(self)


def specialise(command: Command, target: Target, parameters: Parameters, call: Call) -> Specialisation:
    if not command.outputs:
        raise RollerError("the Command stores nothing; end it with T_Store_Tiled(value, tensor)")
    # Cutting follows each path of the Command by recursion. Only one far deeper than usual moves the limit.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 400 + _FRAMES_PER_OPERATION * command.depth))
    symbols = Symbols(command, call, target.units)
    return Specialisation(target.name, plan(cut(command, call, symbols, parameters), target, symbols))


def run_passes(
    job: Job, target: Target, passes: Sequence[Pass] = PASSES, economy: Economy = Economy.NONE
) -> list[tuple[str, KernelGraph]]:
    """The kernel graph after each pass. ROLLER_VERIFY=1 checks each, as the tests do."""
    steps = [("translate", replace(translate(job, target), economy=economy))]
    for step in passes:
        steps.append((step.__name__, step(steps[-1][1])))
        if os.environ.get("ROLLER_VERIFY"):
            verify(steps[-1][1])
    return steps


def lower(
    command: Command,
    specialisation: Specialisation,
    assemble: Assemble = toolchain.assemble,
    keep_steps: bool = False,
    passes: Sequence[Pass] = PASSES,
) -> Variant:
    target = TARGETS[specialisation.target]
    build = partial(_kernel, target, cache(assemble), keep_steps, passes)
    economies = ECONOMIES if target.vendor == "nvidia" else ECONOMIES[:1]
    kernels = tuple(_soundest(partial(build, stage), economies) for stage in specialisation.stages)
    graphs = [graph for kernel in kernels for graph in kernel.graphs]
    workspaces = (workspace for graph in graphs for workspace in graph.job.workspaces + graph.scratch)
    names = shared_names(specialisation.stages)
    kernels = tuple(replace(kernel, launch=renamed(kernel.launch, names)) for kernel in kernels)
    return Variant(command, target, kernels, temporaries(workspaces, names))


def _soundest(build: Callable[[Economy], Kernel], economies: Sequence[Economy]) -> Kernel:
    """A thriftier kernel must more than halve the shortage: what is left mostly lies outside the K loop."""
    best = build(economies[0])
    if _shortage(best):
        with ThreadPoolExecutor() as pool:
            for kernel in pool.map(build, economies[1:]):
                best = kernel if 2 * _shortage(kernel) < _shortage(best) else best
    return best


def _shortage(kernel: Kernel) -> int:
    stats = kernel.binary.stats
    return stats.get("spills", 0) + _SPILLS_LIKE_SERIALISING * stats.get("serialized_wgmma", 0)


def _kernel(
    target: Target, assemble: Assemble, keep_steps: bool, passes: Sequence[Pass], stage: Stage, economy: Economy
) -> Kernel:
    parts, histories = [], []
    first: Index = 0
    for choice in stage:
        own = [run_passes(job, target, passes, economy) for job in choice]
        graphs = [steps[-1][1] for steps in own]
        alone = len(stage) == len(choice) == 1
        parts += [Part(graph, first, None if alone else first + graph.workgroups) for graph in graphs]
        first += reduce(maximum, (graph.workgroups for graph in graphs))
        histories += own
    graphs = [part.kernel for part in parts]
    verify_launch(graphs)
    machine, symbol = _MACHINES[target.vendor](graphs), f"roller_{graphs[0].job.name}"
    binary = assemble(Emitter(machine).kernel(symbol, parts), symbol, target.name)
    on_nvidia = target.vendor == "nvidia"
    launch = Launch(
        symbol,
        tuple(machine.arguments),
        first,
        machine.threads,
        machine.shared_bytes * on_nvidia,
        graphs[0].cluster(),
        on_nvidia,
    )
    return Kernel(binary, launch, tuple(graphs), tuple(histories[0]) if keep_steps else ())
