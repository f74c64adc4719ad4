"""Stored bytes that know their shape, type and layout."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from roller.data import storing
from roller.data.arrays import flat_bytes, host_array, is_torch, on_device
from roller.data.bits import byte_count
from roller.data.tracing import is_being_traced, untraced
from roller.ops.errors import RollerError
from roller.ops.layout import Layout, integers
from roller.ops.layout_text import as_layout
from roller.ops.types import E5M3, DataType, storage_type


@functools.lru_cache(4096)
def stored_size(shape: tuple[int, ...], dtype: DataType, layout: Layout) -> int:
    """The bytes that a tensor takes. Refuses a shape that the layout does not hold."""
    if min(shape, default=0) < 0:
        raise RollerError(f"a shape must not be negative: {shape}")
    matrix, resolved = (1, 1, *shape)[-2:], layout.resolve(dtype)
    resolved.check(matrix)
    return byte_count(math.prod(shape[:-2]) * resolved.size(*matrix), dtype)


class Packed:
    """A tensor as it is stored. `Packed(data, shape, dtype, layout)` wraps bytes that were laid out elsewhere.

    `data` becomes flat uint8, on the host or on a device. `shape` counts values, without padding. Leading axes are a
    batch of matrices, one after another.
    """

    data: Any
    shape: tuple[int, ...]
    dtype: DataType
    layout: Layout

    @untraced
    def __init__(self, data: Any, shape: Sequence[int], dtype: object, layout: Layout | str = "plain") -> None:
        if isinstance(data, Packed):
            raise RollerError("Packed wraps bytes, not another Packed: convert that with preSwizzle, or pass its .data")
        data, shape = flat_bytes(data, "Packed's data"), integers("Packed's shape", shape)
        vars(self).update(data=data, shape=shape, dtype=storage_type(dtype), layout=as_layout(layout))
        if data.shape[0] != self.nbytes:
            raise RollerError(
                f"{self.dtype} data of shape {shape} in layout {self.layout} takes {self.nbytes} bytes, padding "
                f"included, but {data.shape[0]} were given: check the layout, and that the shape counts values"
            )

    @staticmethod
    def unchecked(data: Any, shape: tuple[int, ...], dtype: DataType, layout: Layout) -> "Packed":
        """For launches, where microseconds count: `data` is already flat uint8 of the right size."""
        packed = object.__new__(Packed)
        vars(packed).update(data=data, shape=shape, dtype=dtype, layout=layout)
        return packed

    # Not a frozen dataclass, which torch.compile would try to rebuild from its fields.
    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Packed never changes: make another for a new {name}")

    @property
    def resolved(self) -> Layout:
        """The layout, counted in values of this type."""
        return self.layout.resolve(self.dtype)

    @property
    def matrices(self) -> tuple[int, ...]:
        """The shape with at least two axes: a vector is one row."""
        return (1,) * (2 - self.ndim) + self.shape

    @property
    def batch_stride(self) -> int:
        """Values from one matrix to the next."""
        return int(self.resolved.size(*self.matrices[-2:]))

    @property
    def nbytes(self) -> int:
        return stored_size(self.shape, self.dtype, self.layout)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def on_device(self) -> bool:
        return on_device(self.data)

    @property
    def T(self) -> "Packed":
        """The same bytes with the last two axes exchanged: N x K weights as the K x N operand of a product."""
        if self.ndim < 2:
            return self
        if is_being_traced():
            from roller.torch import traced_transpose

            return traced_transpose(self)
        return Packed.unchecked(self.data, storing.transposed(self.shape), self.dtype, self.layout.T)

    @untraced
    def view(self, dtype: object) -> "Packed":
        """The same bytes as another type of the same width, or uint8 as the fp4 or fp6 values packed in it."""
        new = storage_type(dtype)
        if new.bits == self.dtype.bits:
            return self if new is self.dtype else Packed(self.data, self.shape, new, self.layout)
        if self.dtype.bits != 8 or new.bits > 8 or not self.shape:
            raise RollerError(f"{self.dtype} data cannot be viewed as {new}: their widths differ")
        shape, axis = list(self.shape), -2 if self.layout.transposed and self.ndim > 1 else -1
        if shape[axis] % byte_count(new.group, new):
            raise RollerError(f"rows of {shape[axis]} bytes do not hold whole {new} values: 4 of them take 3 bytes")
        shape[axis] = shape[axis] * 8 // new.bits
        return Packed(self.data, shape, new, self.layout.over_bytes_of(new))

    @untraced
    def codes(self) -> NDArray[Any]:
        """Each value's bits as an unsigned integer, in logical order, in a new host array."""
        data = host_array(self.data, "Packed's data")[0]
        return storing.fetch(data, self.matrices, self.dtype, self.resolved).reshape(self.shape)

    @untraced
    def values(self) -> NDArray[np.float64]:
        return self.dtype.decode(self.codes())

    @untraced
    def astype(self, dtype: DTypeLike) -> NDArray[Any]:
        """The logical values as a NumPy array of `dtype`."""
        return self.values().astype(dtype, copy=False) if self.dtype.is_float else np.asarray(self).astype(dtype)

    @untraced
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Packed's logical values are always a copy; its bytes are .data")
        if dtype is not None or self.dtype is E5M3:  # NumPy has no e5m3, and float32 holds it exactly
            return self.astype(np.float32 if dtype is None else dtype)
        return self.codes().view(self.dtype.numpy)

    @untraced
    def copy(self) -> "Packed":
        if is_torch(self.data):  # whose deep copy takes all the storage that it is a view of
            return Packed(self.data.clone(), self.shape, self.dtype, self.layout)
        return copy.deepcopy(self)

    @untraced
    def to(self, device: Any) -> "Packed":
        """The same tensor on a torch device, such as "cuda"; "cpu" gives NumPy bytes and needs no torch."""
        if str(device) == "cpu":
            return Packed(host_array(self.data, "Packed's data")[0], self.shape, self.dtype, self.layout)
        import torch

        data = self.data if self.on_device or self.data.flags.writeable else self.data.copy()
        return Packed(torch.as_tensor(data).to(device), self.shape, self.dtype, self.layout)

    @untraced
    def __getitem__(self, key: Any) -> Any:
        """A Packed in the same layout, for slices of rows and columns and any index of the batch; else plain values."""
        from roller.data.slicing import index

        return index(self, key)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self))) if self.ndim > 2 else iter(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.data, self.shape, self.dtype, self.layout)

    def __repr__(self) -> str:
        place = f"on {getattr(self.data, 'device', 'a device')}" if self.on_device else "on the host"
        return f"Packed({self.dtype}, shape={self.shape}, layout={self.layout}, {self.nbytes} bytes {place})"
