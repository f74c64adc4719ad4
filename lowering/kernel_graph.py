"""The kernel graph: a coordinate graph and a control graph. Each pass makes a new one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import networkx as nx

from roller.lowering.control import Body, Loop, Node, every, find, rewrite
from roller.lowering.coordinates import CoordinateGraph, Walk
from roller.lowering.economy import Economy
from roller.lowering.fragments import Digits, Fragment, count, digits
from roller.lowering.job import Job, Workspace
from roller.lowering.parameters import Parameters
from roller.lowering.shared import Shared
from roller.lowering.target import Target
from roller.ops.expr import Expr, Index, ceil_div, highest, var
from roller.ops.transforms import Merge

OUTPUT = "output"  # the frame of the results; operands have the frames "a", "b", "scale_a" and "scale_b"
FACTOR = "factor"  # the frame of a product's factor, which lies as the results do
WORKGROUP = var("workgroup", 2**31)


@dataclass
class KernelGraph:
    job: Job
    target: Target
    coordinates: CoordinateGraph = field(default_factory=CoordinateGraph)
    body: Body = ()
    variables: dict[str, Expr] = field(default_factory=dict)  # the dimensions that loops and Lets give values to
    fragments: dict[str, Fragment] = field(default_factory=dict)  # by frame
    scratch: tuple[Workspace, ...] = ()
    workgroups: Index = 1
    threads: int = 0  # that compute; producer waves come on top
    producer_waves: int = 0
    economy: Economy = Economy.NONE

    def edited(self, **changes: Any) -> "KernelGraph":
        """A copy that a pass may change."""
        own: dict[str, Any] = {
            "coordinates": self.coordinates.copy(),
            "variables": {**self.variables},
            "fragments": {**self.fragments},
        }
        return replace(self, **own | changes)

    @property
    def parameters(self) -> Parameters:
        return self.job.parameters

    @property
    def sums(self) -> int:
        """That each thread holds."""
        return count(self.fragments[OUTPUT].registers) * len(self.job.products)

    def tile(self, axis: str) -> int:
        return self.parameters.number(f"mac_{axis}")

    def tiles(self, axis: str) -> Index:
        total: Index = ceil_div(self.job.size(axis), self.tile(axis))
        return total

    def tile_digits(self, axes: Iterable[str]) -> Digits:
        return tuple(digit for axis in axes if axis != "b" for digit in digits(axis, self.tile(axis)))

    def cluster(self, axis: str = "mn") -> int:
        """The workgroups of a cluster along "m" or "n", or in all."""
        x, y = (self.parameters.number(f"workgroup_cluster_size_{name}") for name in "xy")
        return {"m": x, "n": y, "mn": x * y}.get(axis, 1)

    def declare(self, name: str, extent: Index) -> Expr:
        self.variables[name] = var(name, max(highest(extent), 1))
        return self.variables[name]

    def add_frame(self, frame: str, fragment: Fragment, outputs: Iterable[str] | None = None) -> None:
        """Connects a fragment to the tile's coordinates, or to other dimensions."""
        self.fragments[frame] = fragment
        local = [f"{axis}.local" for axis in fragment.axes]
        self.coordinates.connect(fragment, ("thread", f"{frame}.register"), local if outputs is None else outputs)

    def thread(self, threads: int) -> Index:
        lanes = self.target.wave_size
        return (var("wave", threads // lanes) if threads > lanes else 0) * lanes + var("lane", lanes)

    def walk(self, frame: str) -> Walk:
        """The coordinates of one thread's elements in a frame, with a variable for each register digit."""
        fragment = self.fragments[frame]
        slowest_first = fragment.registers[::-1]
        (register,) = Merge(tuple(d.extent for d in slowest_first)).apply(*(d.variable for d in slowest_first))
        untiled = {f"{axis}.local": 0 for axis in "mnk" if self.tile(axis) == 1}
        seeds = {"thread": self.thread(count(fragment.threads)), f"{frame}.register": register}
        return self.coordinates.walk(self.variables | untiled | seeds)

    def walk_tile(self, overrides: Mapping[str, Index] | None = None) -> Walk:
        """The coordinates of a whole tile, with a variable for each of its digits."""
        local = {f"{axis}.local": sum(d.variable * d.weight for d in self.tile_digits(axis)) for axis in "mnk"}
        return self.coordinates.walk({**self.variables, **local, **(overrides or {})})

    @property
    def k_loop(self) -> Loop | None:
        return next((loop for loop in find(self.body, Loop) if is_k_loop(loop)), None)

    def with_k_loop(self, rule: Callable[[Loop], Iterable[Node]]) -> "KernelGraph":
        body = rewrite(self.body, lambda node: rule(node) if isinstance(node, Loop) and is_k_loop(node) else None)
        return replace(self, body=body)

    @property
    def shared(self) -> list[Shared]:
        """Every buffer in shared memory."""
        found: dict[str, Shared] = {}
        for node in every(self.body):
            for operand in node.operands:
                buffer = getattr(operand, "memory", None) or getattr(operand, "signals", operand)
                if isinstance(buffer, Shared):
                    found[buffer.label] = buffer
        return list(found.values())

    @property
    def control(self) -> "nx.MultiDiGraph[int]":
        """The control graph. Nodes are numbers, with `node`; edges have a `kind`: a body's name, sequence or data."""
        graph: nx.MultiDiGraph[int] = nx.MultiDiGraph()
        graph.add_node(0, node=None)
        writers: dict[tuple[str, int], int] = {}

        def add(body: Body, parent: int, kind: str) -> None:
            for position, node in enumerate(body):
                number = len(graph)
                graph.add_node(number, node=node)
                graph.add_edge(parent, number, kind="sequence" if position else kind)
                used = [(r.name, e) for r, some in node.reads for e in some or (0,)]
                graph.add_edges_from(((w, number) for w in {writers[u] for u in used if u in writers}), kind="data")
                writers.update({(r.name, e): number for r, some in node.writes for e in some or (0,)})
                for name in node.bodies:
                    add(getattr(node, name), number, name)
                parent = number

        add(self.body, 0, "body")
        return graph


def is_k_loop(loop: Loop) -> bool:
    return str(loop.variable) == "k.tile"
