"""Calls of several kernels that recur with the same addresses, kept as graphs: one launch then queues them all."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from roller.lowering.variant import Binary, Launch
from roller.runtime.gpu import DeviceError, Gpu

Submit = Callable[[], int]
CALLS_BEFORE_GRAPH = 64  # by then, the launches that a graph would have saved have cost about as much as making it
MOST_CALLS = 2048


class Kernel(NamedTuple):
    binary: Binary
    launch: Launch
    parameters: int  # the address of its array of pointers


class Replays:
    """For NVIDIA GPUs. A graph holds addresses and no memory, and serves only calls with those very addresses.

    The caller holds the GPU's lock.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.ready: dict[Hashable, Submit] = {}
        self._counts: dict[Hashable, int] = {}
        self._executables: list[Any] = []

    def count(self, call: Hashable, kernels: Sequence[Kernel], stream: int) -> None:
        """Notes a call that was just launched kernel by kernel."""
        if len(self._counts) >= MOST_CALLS and call not in self._counts:
            self._counts.clear()
        self._counts[call] = count = self._counts.get(call, 0) + 1
        if count == CALLS_BEFORE_GRAPH:
            with contextlib.suppress(DeviceError), self._gpu.current():  # with no room for a graph, go on without
                if len(self._executables) >= MOST_CALLS:
                    self._forget()
                self._executables.append(executable := self._instantiate(kernels))
                handles = map(ctypes.c_void_p, (int(executable), stream))
                self.ready[call] = functools.partial(self._gpu.c_function("GraphLaunch"), *handles)

    def _forget(self) -> None:
        self.ready.clear()
        self._counts.clear()
        while self._executables:
            self._gpu.call("GraphExecDestroy", self._executables.pop())  # the driver lets a running one finish

    def _instantiate(self, kernels: Sequence[Kernel]) -> Any:
        """Node by node: during a capture, another thread's wait for the whole device would be an error."""
        gpu, driver = self._gpu, self._gpu.bindings
        graph = gpu.call("GraphCreate", 0)
        try:
            nodes = [self._add_node(graph, kernel) for kernel in kernels]
            for before, node, kernel in zip(nodes, nodes[1:], kernels[1:], strict=False):
                edge = driver.CUgraphEdgeData()
                if kernel.launch.overlaps_previous:
                    edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                    edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
                gpu.call("GraphAddDependencies", graph, [before], [node], [edge], 1)
            return gpu.call("GraphInstantiate", graph, 0)
        finally:
            gpu.call("GraphDestroy", graph)

    def _add_node(self, graph: Any, kernel: Kernel) -> Any:
        gpu, driver, launch = self._gpu, self._gpu.bindings, kernel.launch
        settings = driver.CUDA_KERNEL_NODE_PARAMS()
        settings.func, settings.kernelParams = gpu.function(kernel.binary), kernel.parameters
        settings.gridDimX, settings.blockDimX = launch.workgroups, launch.threads
        settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1
        settings.sharedMemBytes = launch.dynamic_shared_bytes
        node = gpu.call("GraphAddKernelNode", graph, None, 0, settings)
        if launch.cluster > 1:
            value, name = (
                driver.CUkernelNodeAttrValue(),
                driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            )
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = launch.cluster, 1, 1
            gpu.call("GraphKernelNodeSetAttribute", node, name, value)
        return node


replays_of = functools.cache(Replays)
