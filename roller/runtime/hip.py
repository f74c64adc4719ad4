"""AMD GPUs, through hip-python."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, ClassVar

from roller.lowering.variant import Binary, Launch
from roller.runtime.gpu import DeviceError, Gpu, LaunchConfig


def _text(chars: Any) -> str:
    return str(chars.decode() if isinstance(chars, bytes) else chars).partition("\0")[0]


class HipGpu(Gpu):
    vendor = "amd"
    prefix = "hip"
    spellings: ClassVar[dict[str, str]] = {
        "CtxSynchronize": "hipDeviceSynchronize",
        "EventCreate": "hipEventCreateWithFlags",
        "GraphInstantiate": "hipGraphInstantiateWithFlags",
        "MemAlloc": "hipMalloc",
        "MemAllocAsync": "hipMallocAsync",
        "MemFree": "hipFree",
        "MemFreeAsync": "hipFreeAsync",
        "StreamCreate": "hipStreamCreateWithFlags",
    }

    def __init__(self, hip: Any, index: int) -> None:
        super().__init__(hip, index, "starting", "AMD", 0)
        properties = self.call("GetDeviceProperties", index)
        self.name, self.units = _text(properties.name), properties.multiProcessorCount
        self.target = _text(properties.gcnArchName).partition(":")[0]  # less features such as ":xnack-"
        self.relaxed_capture = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed

    def describe(self, status: int) -> str:
        error = self.bindings.hipError_t(status)
        return f"{error.name}, {_text(self.bindings.hipGetErrorString(error)[1])}"

    def find_c_function(self, name: str) -> Any:
        from rocm.bindings.util.paths import get_library_path

        return ctypes.CDLL(os.fsdecode(get_library_path("amdhip64")))[f"hip{name}"]

    def enter(self) -> int | None:
        current: int = self.call("GetDevice")
        if current == self.index:
            return None
        self.leave(self.index)
        return current

    def leave(self, previous: int) -> None:
        self.call("SetDevice", previous)

    def capture_of(self, stream: int) -> tuple[int, int]:
        _, identifier, graph, _ = self.call("StreamGetCaptureInfo_v2", stream, None)
        return identifier, int(graph)

    def submitter(self, binary: Binary, launch: Launch, parameters: int) -> tuple[LaunchConfig, Callable[[], int]]:
        function, config = self.function(binary), LaunchConfig.of(launch, can_overlap=False)
        sizes = (*config.grid, *config.block, config.shared_bytes)

        def submit() -> int:
            return int(self.bindings.hipModuleLaunchKernel(function, *sizes, config.stream, parameters, None)[0])

        def submit_clusters() -> int:  # a call that only ROCm 7 and later have
            self.call("DrvLaunchKernelEx", ctypes.addressof(config), function, parameters, None)
            return 0

        return config, submit_clusters if config.attribute_count else submit


def find() -> list[Gpu]:
    """This machine's AMD GPUs. Raises, with the reason, if there is no way to reach any."""
    try:
        from rocm.bindings import hip
    except ImportError:
        raise DeviceError("hip-python is not installed; it exists for Linux on x86-64") from None
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError:
        raise DeviceError("no HIP runtime (libamdhip64) was found; ROCM_PATH says where ROCm is") from None
    if status:
        raise DeviceError(f"the HIP runtime reports {status.name}")
    return [HipGpu(hip, index) for index in range(count)]
