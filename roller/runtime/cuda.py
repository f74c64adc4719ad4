"""NVIDIA GPUs, through cuda-bindings."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from roller.lowering.variant import Binary, Launch, TensorMap
from roller.runtime.gpu import DeviceError, Gpu, LaunchConfig

_ABI_VERSION = 12000  # of the C functions that are called directly
_NEVER_BLOCK = ("CtxGetCurrent", "TensorMapReplaceAddress")
_TENSOR_MAP_BYTES = 128
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned CUtensorMapDataType of each size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_256_BYTES = 3
_PORTABLE_CLUSTER = 8


class CudaGpu(Gpu):
    vendor = "nvidia"
    prefix = "cu"
    spellings: ClassVar[dict[str, str]] = {}

    def __init__(self, driver: Any, index: int) -> None:
        super().__init__(driver, index, "starting", "NVIDIA", 0)
        self._device = self.call("DeviceGet", index)
        attributes = driver.CUdevice_attribute
        major, minor, self.units = (
            self.call("DeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), self._device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.name = self.call("DeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        self.target = f"sm_{major}{minor}" + "a" * (major >= 9)
        self.driver_version: int = self.call("DriverGetVersion")
        self.relaxed_capture = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._shared_bytes_allowed: dict[int, int] = {}
        self._current = ctypes.c_void_p()
        self._read_current = functools.partial(self.c_function("CtxGetCurrent"), ctypes.byref(self._current))

    def describe(self, status: int) -> str:
        result = self.bindings.CUresult(status)
        return f"{result.name}, {(self.bindings.cuGetErrorString(result)[1] or b'').decode()}"

    def find_c_function(self, name: str) -> Any:
        address, _ = self.call("GetProcAddress", f"cu{name}".encode(), _ABI_VERSION, 1)  # 1: legacy default stream
        if not address:
            raise DeviceError(f"this NVIDIA driver has no cu{name}: Roller needs a driver for CUDA 13")
        prototype = ctypes.PYFUNCTYPE if name in _NEVER_BLOCK else ctypes.CFUNCTYPE  # the first keeps the GIL
        return prototype(ctypes.c_int)(int(address))

    @functools.cached_property
    def _context(self) -> int:
        return int(self.call("DevicePrimaryCtxRetain", self._device))

    def enter(self) -> int | None:
        self._read_current()
        if (current := self._current.value) == self._context:
            return None
        self.leave(self._context)
        return current

    def leave(self, previous: int) -> None:
        self.call("CtxSetCurrent", previous)

    def capture_of(self, stream: int) -> tuple[int, int]:
        _, identifier, graph, *_ = self.call("StreamGetCaptureInfo", stream)
        return int(identifier), int(graph)

    def submitter(self, binary: Binary, launch: Launch, parameters: int) -> tuple[LaunchConfig, Callable[[], int]]:
        function, attributes = self.function(binary), self.bindings.CUfunction_attribute
        if launch.dynamic_shared_bytes > self._shared_bytes_allowed.get(int(function), 0):
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("FuncSetAttribute", function, limit, launch.dynamic_shared_bytes)
            self._shared_bytes_allowed[int(function)] = launch.dynamic_shared_bytes
        if launch.cluster > _PORTABLE_CLUSTER:
            self.call("FuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        config = LaunchConfig.of(launch, can_overlap=True)
        arguments = (ctypes.byref(config), ctypes.c_void_p(int(function)), ctypes.c_void_p(parameters), None)
        return config, functools.partial(self.c_function("LaunchKernelEx"), *arguments)


class EncodedTensorMap:
    """A CUtensorMap in host memory, at `location`, that follows its tensor's address."""

    def __init__(self, gpu: CudaGpu, description: TensorMap) -> None:
        self._gpu = gpu
        self._description: Any = description  # from a Schedule, so every Index in it is an int
        self._memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        self.location = (ctypes.addressof(self._memory) + _TENSOR_MAP_BYTES - 1) & -_TENSOR_MAP_BYTES
        self.address = 0
        self._map, self._new_address = ctypes.c_void_p(self.location), ctypes.c_void_p()
        self._replace = functools.partial(gpu.c_function("TensorMapReplaceAddress"), self._map, self._new_address)
        extents, strides = self._description.extents, [self._description.element_bytes, *self._description.strides]
        self._is_empty = 0 in extents
        # Drivers up to CUDA 13.1 set a bit that can fault on a small tensor; CUTLASS and Triton clear it too.
        last_byte: Any = sum((extent - 1) * stride for extent, stride in zip(extents, strides, strict=True))
        needs_repair = gpu.driver_version <= 13010 and last_byte + 1 < 128 * 1024
        self._faulty_word = ctypes.c_uint64.from_address(self.location + 8) if needs_repair else None

    def point_at(self, address: int) -> None:
        if self._is_empty or not address:
            return  # no kernel reads it
        self._new_address.value = address + self._description.start_bytes
        if status := self._replace() if self.address else self._encode():
            self._gpu.check(status, f"encoding {self._description} at {address:#x}")
        if self._faulty_word is not None:
            self._faulty_word.value &= ~(1 << 21)
        self.address = address

    def _encode(self) -> int:
        shape, rank = self._description, len(self._description.extents)
        status: int = self._gpu.c_function("TensorMapEncodeTiled")(
            self._map,
            _ELEMENT_TYPES[shape.element_bytes],
            rank,
            self._new_address,
            (ctypes.c_uint64 * rank)(*shape.extents),
            (ctypes.c_uint64 * rank)(*shape.strides),
            (ctypes.c_uint32 * rank)(*shape.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            0,  # no interleaving
            _SWIZZLES[shape.swizzle_bytes],
            _L2_PROMOTION_256_BYTES,
            0,  # reads out of range give zero
        )
        return status


def find() -> list[Gpu]:
    """This machine's NVIDIA GPUs. Raises, with the reason, if there is no way to reach any."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("cuda-bindings is not installed; it comes with Roller's `cuda` extra") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError("no NVIDIA driver was found") from None
    if status:
        raise DeviceError(f"the NVIDIA driver reports {status.name}")
    return [CudaGpu(driver, index) for index in range(driver.cuDeviceGetCount()[1])]
