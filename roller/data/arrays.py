"""Arrays of other libraries: where they live, and their host forms."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.ops.errors import RollerError
from roller.ops.types import DataType, storage_type

_HOST_DEVICES = (1, 3, 11)  # DLPack's CPU, and the pinned host memory of CUDA and ROCm


def is_torch(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def on_device(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return False
    if is_torch(x):
        return not x.is_cpu
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] not in _HOST_DEVICES


def holds_pairs(x: Any) -> bool:
    """Whether `x` is torch's fp4, whose shape counts bytes."""
    return str(getattr(x, "dtype", "")).endswith("_x2")


def is_column_major(x: Any) -> bool:
    """Whether the strides of the last two axes say so."""
    strides: tuple[int, ...] = x.stride() if is_torch(x) else getattr(x, "strides", ())
    return len(strides) > 1 and min(x.shape[-2:]) > 1 and 0 < strides[-2] < strides[-1]


def refuse_wrapper(kind: type) -> None:
    """A torch subclass that stands for other tensors has no memory of its own."""
    if hasattr(kind, "__tensor_flatten__"):
        raise RollerError(
            f"a {kind.__name__} wraps other tensors: pass those, such as torchao's .qdata and .scale, or a "
            "DTensor's .to_local()"
        )


def host_array(x: Any, what: str) -> tuple[NDArray[Any], DataType]:
    """`x` as a NumPy array in native byte order, copied only if need be, and its type. torch's fp4 stays bytes."""
    if is_torch(x):
        refuse_wrapper(type(x))
        torch, dtype = sys.modules["torch"], storage_type(x.dtype)
        if x.layout is not torch.strided:
            raise RollerError(f"{what} is a {x.layout} tensor: make it dense with .to_dense()")
        same_width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        bits = x.detach().resolve_neg().view(same_width).cpu().numpy()
        return (bits if holds_pairs(x) else bits.view(dtype.numpy)), dtype
    if isinstance(x, tuple) and len(x) == 2 and all(hasattr(part, "codes") for part in x):
        raise RollerError(f"{what} is a pair of Packed, as roller.quantize returns: pass its elements and scales apart")
    try:
        array = np.from_dlpack(x, device="cpu") if on_device(x) else np.asarray(x)
        dtype = storage_type(array.dtype)
    except (RollerError, ValueError) as error:
        raise RollerError(f"{what} must be an array of numbers, and is {type(x).__name__}: {error}") from None
    return array.astype(dtype.numpy, copy=False), dtype


def flat_bytes(x: Any, what: str) -> Any:
    """The bytes of a contiguous array, flat: NumPy's on the host, and in the array's own library on a device."""
    if not on_device(x):
        array = np.frombuffer(x, np.uint8) if isinstance(x, bytes | bytearray) else host_array(x, what)[0]
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if is_torch(x):
        uint8 = sys.modules["torch"].uint8
        if x.element_size() > 1:
            x = x.detach().resolve_neg().contiguous()
            return (x.as_strided((1,), (1,)) if x.numel() == 1 else x.view(-1)).view(uint8)  # a lone one has any stride
        x = (x if x.dtype is uint8 else x.view(uint8)).contiguous()  # torch cannot copy every narrow type
        return x if x.ndim == 1 else x.view(-1)
    return x if len(x.shape) == 1 and str(x.dtype) == "uint8" else x.reshape(-1).view(np.uint8)
