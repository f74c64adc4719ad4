"""A real GPU. CUDA's driver API and HIP are nearly one API under two sets of names, so most is written once here."""

import contextlib
import ctypes
import functools
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from roller.lowering.variant import Binary, Launch
from roller.ops.errors import RollerError

_RELAXED_CAPTURE = 2
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6


class DeviceError(RollerError):
    """The GPU's driver reported a failure."""


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint32 * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig, and equally HIP_LAUNCH_CONFIG."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )

    @classmethod
    def of(cls, launch: Launch, can_overlap: bool) -> "LaunchConfig":
        chosen: list[Any] = []
        if launch.cluster > 1:
            chosen.append((_CLUSTER_DIMENSION, (launch.cluster, 1, 1)))
        if launch.overlaps_previous and can_overlap:
            chosen.append((_PROGRAMMATIC_STREAM_SERIALIZATION, (1, 0, 0)))
        attributes = (_Attribute * len(chosen))(*chosen) if chosen else None
        grid, block = (launch.workgroups, 1, 1), (launch.threads, 1, 1)
        return cls(grid, block, launch.dynamic_shared_bytes, None, attributes, len(chosen))


class Gpu(ABC):
    """One GPU of this machine. Streams and device addresses are plain ints."""

    vendor: ClassVar[str]
    prefix: ClassVar[str]
    spellings: ClassVar[Mapping[str, str]]  # of the calls whose name is not the prefix and CUDA's name
    relaxed_capture: Any  # the bindings' own value for that capture mode

    def __init__(self, bindings: Any, index: int, name: str, target: str, units: int) -> None:
        self.bindings, self.index, self.name, self.target, self.units = bindings, index, name, target, units
        # Held while a call's kernels are queued, so that threads on one stream do not share scratch mid-call.
        self.lock = threading.RLock()
        self.c_function = functools.cache(self.find_c_function)
        self._functions: dict[tuple[str, str], Any] = {}

    def __str__(self) -> str:
        return f"{self.target} ({self.name})"

    def __repr__(self) -> str:
        return f"<GPU {self.index}: {self}>"

    @abstractmethod
    def describe(self, status: int) -> str:
        """The driver's name and words for an error code."""

    @abstractmethod
    def find_c_function(self, name: str) -> Any:
        """A driver function through ctypes, for where the bindings are too slow or hide an argument."""

    @abstractmethod
    def enter(self) -> int | None:
        """Makes this the calling thread's GPU. Returns what `leave` must restore, or None. Needs the lock."""

    @abstractmethod
    def leave(self, previous: int) -> None: ...

    @abstractmethod
    def capture_of(self, stream: int) -> tuple[int, int]:
        """The id and the graph of the capture that the stream is in."""

    @abstractmethod
    def submitter(self, binary: Binary, launch: Launch, parameters: int) -> tuple[LaunchConfig, Callable[[], int]]:
        """A function that queues the launch on its configuration's stream, and returns the status.

        `parameters` is the address of the kernel's array of pointers.
        """

    def check(self, status: int, doing: str) -> None:
        if status:
            raise DeviceError(f"{doing} failed on GPU {self.index}, {self}: {self.describe(int(status))}")

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the bindings and returns the result, or the tuple of them if there is not just one."""
        spelling = self.spellings.get(name) or sys.intern(self.prefix + name)
        try:
            status, *results = getattr(self.bindings, spelling)(*arguments)
        except RuntimeError as error:
            raise DeviceError(f"this GPU's driver is too old for {spelling}: {error}") from None
        self.check(status, spelling)
        return results[0] if len(results) == 1 else tuple(results)

    def call_c(self, name: str, *arguments: Any) -> None:
        self.check(self.c_function(name)(*arguments), self.prefix + name)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For set-up work. It is allowed while a graph is being captured, and is not recorded."""
        with self.lock:
            previous, mode = self.enter(), ctypes.c_int(_RELAXED_CAPTURE)
        self.call_c("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self.call_c("ThreadExchangeStreamCaptureMode", ctypes.byref(mode))
            if previous is not None:
                self.leave(previous)

    def function(self, binary: Binary) -> Any:
        """The loaded kernel. It is never unloaded, because a captured graph may still launch it."""
        key = (binary.symbol, binary.assembly)
        if key not in self._functions:
            module = self.call("ModuleLoadData", binary.code_object or binary.assembly.encode() + b"\0")
            self._functions[key] = self.call("ModuleGetFunction", module, binary.symbol.encode())
        return self._functions[key]

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self.c_function("StreamIsCapturing")(ctypes.c_void_p(stream), ctypes.byref(status))  # the launch reports errors
        return status.value != 0
