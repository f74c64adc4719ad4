"""The array libraries: where their arrays lie, how to make new ones, and which stream they work on."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.data.arrays import refuse_wrapper
from roller.ops.errors import RollerError
from roller.ops.types import BF16, UINT8, DataType
from roller.runtime import dlpack
from roller.runtime.dlpack import Place, View


class Library:
    """Any library that has DLPack and the array API, such as JAX. NumPy's arrays and plain lists count too."""

    knows_streams = False  # if not, we work on the default stream and wait for the result

    def place(self, array: Any) -> Place | None:
        return dlpack.place_of(array) if hasattr(array, "__dlpack_device__") else None

    def locate(self, array: Any) -> tuple[View, int]:
        """The view and the address of an array on a GPU."""
        return dlpack.read(array, self.place(array) or ("", 0))

    def address(self, array: Any) -> int:
        return self.locate(array)[1]

    def from_numpy(self, like: Any, array: NDArray[Any]) -> Any:
        keep = isinstance(like, np.ndarray | np.generic) or not hasattr(like, "__array_namespace__")
        return array if keep else like.__array_namespace__().asarray(array)

    def has(self, dtype: DataType) -> bool:
        """Whether its GPU arrays can be of this type."""
        return dtype.bits >= 8 and (dtype.numpy != np.uint8 or dtype is UINT8)

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DataType, fill: int | None) -> Callable[[], Any]:
        """Makes dense arrays on the GPU of `like`."""
        if not hasattr(like, "__array_namespace__"):
            raise RollerError(f"Roller cannot make a new {type(like).__name__}: pass each output by name")
        return functools.partial(
            like.__array_namespace__().full, shape, fill or 0, dtype=dtype.numpy, device=like.device
        )

    def current_stream(self, index: int) -> Callable[[], int]:
        return int

    def on_stream(self, stream: int, index: int) -> Any:
        """A context in which new arrays belong to a stream."""
        return contextlib.nullcontext()


class _Torch(Library):
    knows_streams = True

    def __init__(self, torch: Any) -> None:
        self._torch, self._vendor = torch, "amd" if torch.version.hip else "nvidia"
        vars(self)["address"] = operator.methodcaller("data_ptr")  # quicker than a method of ours

    def place(self, array: Any) -> Place | None:
        if not (array.is_cuda or array.is_cpu):
            raise RollerError(f"a tensor is on the device {array.device}: move it to the CPU or to a GPU")
        return (self._vendor, array.get_device()) if array.is_cuda else None

    def locate(self, array: Any) -> tuple[View, int]:
        if array.is_neg():
            raise RollerError("a tensor on the GPU is a negated view of its memory: pass its .resolve_neg()")
        name = str(array.dtype).removeprefix("torch.")
        return View(tuple(array.shape), array.stride(), name, self.place(array)), array.data_ptr()

    def from_numpy(self, like: Any, array: NDArray[Any]) -> Any:
        bits = self._torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(self._torch, array.dtype.name))

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DataType, fill: int | None) -> Callable[[], Any]:
        options = {"dtype": getattr(self._torch, dtype.numpy.name), "device": like.device}
        if fill is not None:
            return functools.partial(self._torch.full, shape, fill, **options)
        sizes, internals, index = (tuple(shape), dlpack.dense_strides(shape)), self._torch._C, like.get_device()
        anywhere = functools.partial(self._torch.empty_strided, *sizes, **options)
        if not like.is_cuda:
            return anywhere
        # What Inductor's code calls: it skips the dispatcher, but knows only the current device.
        here = functools.partial(internals._dynamo.guards._empty_strided_cuda, *sizes, options["dtype"])
        current = internals._cuda_getDevice
        return lambda: here() if current() == index else anywhere()

    def current_stream(self, index: int) -> Callable[[], int]:
        return functools.partial(self._torch._C._cuda_getCurrentRawStream, index)  # builds no Stream object

    def on_stream(self, stream: int, index: int) -> Any:
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, index) if stream else cuda.default_stream(index))


class _CuPy(Library):
    knows_streams = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def locate(self, array: Any) -> tuple[View, int]:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.shape, strides, array.dtype.name, self.place(array)), array.data.ptr

    def has(self, dtype: DataType) -> bool:
        return super().has(dtype) and (dtype.numpy.isbuiltin == 1 or dtype is BF16)

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DataType, fill: int | None) -> Callable[[], Any]:
        device = like.device

        def allocate() -> Any:
            with device:
                return (
                    self._cupy.empty(shape, dtype.numpy) if fill is None else self._cupy.full(shape, fill, dtype.numpy)
                )

        return allocate

    def current_stream(self, index: int) -> Callable[[], int]:
        return lambda: int(self._cupy.cuda.get_current_stream(index).ptr)

    def on_stream(self, stream: int, index: int) -> Any:
        return self._cupy.cuda.ExternalStream(stream, index)


torch_types: set[type] = set()  # those met so far: Tensor, Parameter, ...


@functools.cache
def _library_for(kind: type) -> Library:
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        refuse_wrapper(kind)
        torch_types.add(kind)
        return _Torch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return _CuPy(cupy)
    return Library()


def library_of(array: Any) -> Library:
    kind: Any = type(array)
    return _library_for(kind)


def place_of(array: Any) -> Place | None:
    return None if isinstance(array, np.ndarray) else library_of(array).place(array)


def stream_handle(stream: Any) -> int:
    """The raw handle of a torch, CuPy or cuda-python stream, or of one given as an int."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool | float) or not hasattr(handle, "__int__") or int(handle) < 0:
        raise RollerError(f"stream must be a torch or CuPy stream, or a raw handle, not {stream!r:.100}")
    return int(handle)
