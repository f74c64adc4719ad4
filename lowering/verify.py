"""Checks a kernel graph between passes: its coordinates, its use of registers, and its pipeline."""

from collections import deque
from collections.abc import Sequence
from math import prod

import networkx as nx

from roller.lowering.boxes import Box
from roller.lowering.control import (
    Acquire,
    Await,
    Body,
    Commit,
    Copy,
    Issue,
    Multiply,
    Node,
    Release,
    Ring,
    Role,
    Settle,
    Token,
    View,
    every,
    find,
)
from roller.lowering.job import Job
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.tracing import Trace
from roller.ops.errors import RollerError


class VerificationError(RollerError):
    """A pass has left a kernel graph that would not compute its job."""


def verify(kernel: KernelGraph) -> None:
    if not nx.is_directed_acyclic_graph(kernel.coordinates.graph):
        raise VerificationError("the coordinate graph has a cycle")
    for view in (x for node in every(kernel.body) for x in node.operands if isinstance(x, View)):
        for dimension in (view.dimension, *(name for name, _ in view.limits)):
            if dimension not in kernel.coordinates.graph:
                raise VerificationError(f"the coordinate graph lacks the dimension {dimension!r}")
    bodies = [role.body for role in find(kernel.body, Role)] or [kernel.body]
    for body in bodies:
        _check_registers(body)
    for token in find(kernel.body, Token)[:1]:
        _check_box_bytes(kernel.body, token.ring)
        for trips in (0, 1, 2, token.ring.stages + 2):
            _Pipeline(token.ring.stages, restarts=len(bodies) == 1).check(bodies, trips)


def verify_independent(jobs: Sequence[Job]) -> None:
    """Nothing orders the workgroups of one launch, so none may read what another writes."""
    written = {write.place.memory.name for job in jobs for write in job.writes}
    for job in jobs:
        if early := [memory.label for memory in job.sources if memory.name in written]:
            raise VerificationError(f"{job.name} reads {early[0]}, which is written in the same launch")


def verify_launch(kernels: Sequence[KernelGraph]) -> None:
    """Graphs that share a launch must expect the same workgroup and cluster."""
    shapes = {kernel.job.name: (kernel.threads, kernel.producer_waves, kernel.cluster()) for kernel in kernels}
    if len(set(shapes.values())) > 1:
        raise VerificationError(f"one launch cannot give these jobs their threads, producers and clusters: {shapes}")


def _check_box_bytes(body: Body, ring: Ring) -> None:
    """A stage counts as full when the bytes that it expects have come. Any other number would hang the kernel."""
    boxes = [(copy, copy.instruction) for copy in find(body, Copy) if isinstance(copy.instruction, Box)]
    loads = [box for copy, box in boxes if copy.elements and copy.views[0].is_global and not box.only_hints]
    arriving = sum(prod(box.tensor_map.box) * box.tensor_map.element_bytes * box.cluster for box in loads)
    if ring.signals and loads and arriving != ring.box_bytes:
        raise VerificationError(f"each stage expects {ring.box_bytes} bytes, but its boxes bring {arriving}")


def _check_registers(body: Body) -> None:
    written: dict[str, set[int]] = {}
    vectorised = any(getattr(node, "elements", ()) for node in every(body))
    for node in every(body):
        for register, some in node.reads:
            if register.name not in written or (vectorised and not written[register.name].issuperset(some)):
                raise VerificationError(f"{type(node).__name__} reads {register} before it is written")
        for register, some in node.writes:
            written.setdefault(register.name, set()).update(some)


class _Pipeline:
    """Runs the roles by turns, each as far as its tokens let it."""

    def __init__(self, stages: int, restarts: bool) -> None:
        self.stages, self.restarts = stages, restarts
        self.seen: dict[type, set[int]] = {kind: set() for kind in (Acquire, Commit, Await, Release)}
        self.groups: deque[set[int]] = deque()  # the steps that each unfinished group of multiplies reads

    def check(self, bodies: list[Body], trips: int) -> None:
        queues = [
            deque((node, self._steps(node, trace)) for node in trace) for trace in (Trace(b, trips) for b in bodies)
        ]
        while any(queues):
            before = sum(map(len, queues))
            for queue in queues:
                while queue and self._run(*queue[0]):
                    queue.popleft()
            if sum(map(len, queues)) == before:
                stuck = " and ".join(
                    f"{type(queue[0][0]).__name__} of step {queue[0][1][0]}" for queue in queues if queue
                )
                raise VerificationError(f"with {trips} steps along k, the pipeline deadlocks at {stuck}")

    @staticmethod
    def _steps(node: Node, trace: Trace) -> list[int]:
        if isinstance(node, Token):
            return [trace.step(node.step)]
        views = [x for x in node.operands if isinstance(x, View)] if isinstance(node, Copy | Multiply) else []
        return [trace.step(view.step) for view in views if view.step is not None]

    def _run(self, node: Node, steps: list[int]) -> bool:
        if isinstance(node, Token):
            return self._pass_token(node, steps[0])
        if isinstance(node, Issue):
            self.groups.append(set())
        elif isinstance(node, Settle):
            while len(self.groups) > node.pending:
                self.groups.popleft()
        writes = isinstance(node, Copy) and isinstance(node.destination, View)
        opens, closes = (Acquire, Commit) if writes else (Await, Release)
        for step in steps:
            if step not in self.seen[opens] or step in self.seen[closes]:
                verb = "written" if writes else "read"
                raise VerificationError(
                    f"the stage of step {step} is {verb} outside its {opens.__name__} and {closes.__name__}"
                )
            if isinstance(node, Multiply) and self.groups:
                self.groups[-1].add(step)
        return True

    def _pass_token(self, token: Token, step: int) -> bool:
        if isinstance(token, Acquire):
            if self.restarts and step == 0:
                for steps in self.seen.values():
                    steps.clear()
            if step >= self.stages and step - self.stages not in self.seen[Release]:
                return False
        elif isinstance(token, Await) and step not in self.seen[Commit]:
            return False
        elif isinstance(token, Release) and any(step in group for group in self.groups):
            raise VerificationError(f"the stage of step {step} is released while a multiply still reads it")
        self.seen[type(token)].add(step)
        return True
