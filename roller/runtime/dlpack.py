"""Reads where an array lies from its DLPack capsule. No library hands that out for arrays on a GPU."""

import ctypes
from typing import Any, NamedTuple

from roller.ops.errors import RollerError

_VENDORS = {2: "nvidia", 13: "nvidia", 10: "amd"}  # kDLCUDA, kDLCUDAManaged, kDLROCM
_DEFAULT_STREAMS = {"nvidia": 1, "amd": 0}
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NAMED_TYPES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn_x2",
}

Place = tuple[str, int]  # a GPU's vendor and index


class View(NamedTuple):
    """An array in memory, less its address. Strides count items."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    type_name: str
    place: Place | None  # None on the host


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def place_of(array: Any) -> Place | None:
    kind, index = array.__dlpack_device__()
    return (_VENDORS[kind], int(index)) if kind in _VENDORS else None


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return tuple(strides[: len(shape)])


def read(array: Any, place: Place) -> tuple[View, int]:
    """The view and address of a GPU array. Its library orders what it has queued before the default stream."""
    capsule = array.__dlpack__(stream=_DEFAULT_STREAMS[place[0]])  # unused, it releases the array when dropped
    tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    name = _NAMED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code, 'unknown')}{tensor.bits}"
    if tensor.bits * tensor.lanes != max(tensor.bits, 8):
        raise RollerError(f"an array of {tensor.lanes} x {tensor.bits}-bit items cannot be read: pack it into uint8")
    return View(shape, strides, name, place), tensor.data + tensor.byte_offset
