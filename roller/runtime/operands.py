"""One tensor of a call: what was passed, checked against its declaration, as memory that a kernel can use."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roller.data import Packed, as_packed, in_layout
from roller.data.arrays import flat_bytes, holds_pairs, host_array, is_torch
from roller.lowering.copies import WIDEST_ACCESS
from roller.lowering.variant import Shape, Storage
from roller.ops import Tensor, layouts
from roller.ops.errors import RollerError
from roller.ops.expr import round_up
from roller.ops.layout import Layout
from roller.ops.shapes import normalise
from roller.ops.types import FP4, UINT8, DataType
from roller.runtime.dlpack import Place, View
from roller.runtime.libraries import library_of, place_of

POISON = 0xFF  # NaN in most types, so that a read of unwritten memory shows in the result


class Footprint(NamedTuple):
    """The bytes that a tensor occupies: batch x rows as stored x bytes of a row."""

    counts: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def run(cls, size: int) -> "Footprint":
        return cls((1, 1, size), (0, 0, 1))

    @property
    def span(self) -> int:
        last = sum((count - 1) * stride for count, stride in zip(self.counts, self.strides, strict=True))
        return last + 1 if all(self.counts) else 0

    @property
    def overlaps_itself(self) -> bool:
        reach = 1
        for stride, count in sorted(zip(self.strides, self.counts, strict=True)):
            if count > 1 and stride < reach:
                return bool(self.span)
            reach += (count - 1) * stride
        return False

    def array_at(self, address: int) -> NDArray[np.uint8]:
        """For comparing with others; it must not be read."""
        interface = {"data": (address, True), "shape": self.counts, "strides": self.strides, "typestr": "|u1"}
        return np.asarray(type("Bytes", (), {"__array_interface__": {**interface, "version": 3}})())


@dataclass(frozen=True)
class Operand:
    shape: Shape  # in values, as the caller sees it
    storage: Storage
    footprint: Footprint
    address: int
    place: Place | None = None
    memory: NDArray[np.uint8] | None = None  # on the host: the bytes that it spans
    write_back: Callable[[], None] | None = None  # of an output for which a copy stands in
    missing_bytes: int = 0  # of padding that kernels may read, but that the array on the GPU lacks


class Declaration(NamedTuple):
    tensor: Tensor
    layout: Layout  # resolved for the tensor's type
    is_output: bool

    def dense_storage(self, shape: Shape) -> tuple[Storage, int]:
        """Of a tensor with no gaps, and its size in bytes."""
        *batch, rows, cols = normalise(self.tensor, shape)
        slow, fast = self.layout.stored_shape(rows, cols)
        size = self.layout.size(rows, cols)
        storage = Storage(
            self.pitch(slow, fast, fast) if self.layout.is_plain else 0, size if math.prod(batch) > 1 else 0
        )
        return storage, math.prod(batch) * size * self.tensor.dtype.bits // 8

    def pitch(self, rows: int, row_length: int, stride: int) -> int:
        """With a single row any pitch is true, so the one that suits kernels best is given."""
        if rows > 1 and row_length:
            return stride
        return int(round_up(max(row_length, 1), 8 * WIDEST_ACCESS // math.gcd(self.tensor.dtype.bits, 32)))


def _alignment(address: int) -> int:
    return math.gcd(address, WIDEST_ACCESS)


def _holds(type_name: str, dtype: DataType) -> bool:
    """Whether an array of this type is already in the stored form of `dtype`. Unsigned integers are raw bits."""
    own_name = "float4_e2m1fn_x2" if dtype is FP4 else dtype.numpy.name if dtype.bits >= 8 else None
    return type_name in (own_name, dtype.code_dtype.name)


def _strided(declared: Declaration, view: View, address: int) -> Operand:
    """A plain array, used where it lies. Raises if kernels cannot address it."""
    tensor, dtype, by_columns = declared.tensor, declared.tensor.dtype, declared.layout.transposed
    name, item_bytes, shape = tensor.name, max(dtype.bits // 8, 1), list(view.shape)
    if dtype.bits < 8 and shape:
        packed_axis = -2 if by_columns and len(shape) > 1 + tensor.batch else -1
        shape[packed_axis], spare = divmod(shape[packed_axis] * 8, dtype.bits)
        if spare:
            raise RollerError(
                f"{name} has {view.shape[packed_axis]} bytes in a row, which is no whole number of {dtype}"
            )
    *_, rows, cols = normalise(tensor, tuple(shape))
    count, batch_stride = (shape[0], view.strides[0]) if tensor.batch else (1, 0)
    row_stride, col_stride = (1, 1, *view.strides[tensor.batch :], *view.strides[tensor.batch :])[-2:]
    slow, fast, pitch, step = (
        (cols, rows, col_stride, row_stride) if by_columns else (rows, cols, row_stride, col_stride)
    )
    row_bytes = fast * dtype.bits // 8
    footprint = Footprint((count, slow, row_bytes), (batch_stride * item_bytes, pitch * item_bytes, 1))

    def refuse(problem: str) -> RollerError:
        return RollerError(f"{name} has shape {view.shape} and strides {view.strides}, {problem}")

    if all(footprint.counts):
        if (row_bytes > item_bytes and step != 1) or fast % dtype.group:
            order = "column-major (order 'N')" if by_columns else "row-major (order 'T')"
            raise refuse(f"but is declared {order}: copy it into that order, or declare the order that it has")
        if (slow > 1 and pitch * item_bytes < row_bytes) or (count > 1 and batch_stride <= 0):
            fix = "give it room" if declared.is_output else "make it contiguous, or pass an axis of size 1 to broadcast"
            raise refuse(f"so its rows overlap or run backwards: {fix}")
        if declared.is_output and footprint.overlaps_itself:
            raise refuse("so its matrices overlap: give each its own memory")
        if address % item_bytes:
            raise RollerError(
                f"{name} starts at {address:#x}, but {dtype} needs an alignment of {item_bytes} bytes: copy it"
            )
    strides = [stride * 8 * (size > 1) for size, stride in zip(footprint.counts[:2], footprint.strides, strict=False)]
    if any(stride % dtype.bits for stride in strides):
        raise refuse(f"which cut a group of {dtype} values: make it contiguous")
    storage = Storage(
        declared.pitch(slow, fast, strides[1] // dtype.bits), strides[0] // dtype.bits, _alignment(address)
    )
    return Operand(tuple(shape), storage, footprint, address, view.place)


def _strided_on_host(declared: Declaration, array: NDArray[Any]) -> Operand:
    if any(stride % array.itemsize for stride in array.strides):
        raise RollerError(f"{declared.tensor.name} has strides of {array.strides} bytes, which cut its items")
    view = View(array.shape, tuple(stride // array.itemsize for stride in array.strides), array.dtype.name, None)
    operand = _strided(declared, view, array.ctypes.data)
    bits = array.view(f"u{array.itemsize}")  # as_strided cannot name all of ml_dtypes' types
    items = np.lib.stride_tricks.as_strided(bits, (operand.footprint.span // array.itemsize,), (array.itemsize,))
    return replace(operand, memory=items.view(np.uint8))


def _plain_on_host(declared: Declaration, array: NDArray[Any], keep_strides: bool) -> Operand:
    try:
        operand = _strided_on_host(declared, array)
        if keep_strides or operand.footprint.span == array.nbytes:
            return operand
    except RollerError:
        pass  # a copy mends strides; anything else is raised again below
    by_columns = declared.layout.transposed and array.ndim > 1 + declared.tensor.batch
    dense = array.swapaxes(-1, -2).copy().swapaxes(-1, -2) if by_columns else array.copy()
    return replace(_strided_on_host(declared, dense), write_back=lambda: np.copyto(array, dense))


def _as_matrices(declared: Declaration, vectors: Packed, shape: Shape) -> Packed:
    """A batch of vectors, or a vector declared as a column, with the axes that the Command sees."""
    name, dtype, by_columns = declared.tensor.name, vectors.dtype, shape[-1] == 1
    if vectors.resolved.is_plain and (not vectors.resolved.transposed or 1 in vectors.matrices[-2:]):
        along_vectors = layouts.plain("N" if by_columns else "T")
        if dtype.bits >= 8 or not vectors.resolved.transposed:
            return Packed(vectors.data, shape, dtype, along_vectors)
    if vectors.resolved.is_plain and not vectors.on_device:
        return as_packed(vectors.codes().reshape(shape).view(dtype.numpy), dtype, declared.tensor.order, name)
    raise RollerError(f"{name} is {vectors!r}, which stands for shape {shape}: give it that shape before its layout")


def _packed(declared: Declaration, packed: Packed) -> Operand:
    tensor, name = declared.tensor, declared.tensor.name
    packed = as_packed(packed, tensor.dtype, tensor.order, name)
    shape = normalise(tensor, packed.shape)
    matrices = packed if shape == packed.matrices else _as_matrices(declared, packed, shape)
    declared.layout.check(shape, name)
    usable = in_layout(matrices, declared.layout, name)
    storage, needed = declared.dense_storage(packed.shape)
    place, size = place_of(usable.data), usable.nbytes
    data = usable.data if place else flat_bytes(usable.data, name)  # a torch tensor may have been offloaded
    was_converted = not place and size and not np.may_share_memory(data, packed.data)
    if (declared.is_output and was_converted) or (size < needed and (declared.is_output or declared.layout.is_plain)):
        raise RollerError(f"{name} is {packed!r}, but must be {needed} bytes in layout {declared.layout}: convert it")
    # Layouts that match may pad differently, and kernels may read all the padding of the declared one.
    missing = max(declared.layout.size(*shape[-2:]) - usable.batch_stride, 0) * tensor.dtype.bits // 8 if size else 0
    if not place and not declared.is_output and (missing or data.ctypes.data % tensor.dtype.numpy.itemsize):
        data, size, missing = np.pad(data, (0, missing)), size + missing, 0
    address = library_of(data).address(data) if place else data.ctypes.data
    if size and address % tensor.dtype.numpy.itemsize:
        raise RollerError(f"{name} starts at {address:#x}, which is not aligned for {tensor.dtype}: copy it")
    storage = Storage(storage.pitch, usable.batch_stride if storage.batch_stride else 0, _alignment(address))
    return Operand(packed.shape, storage, Footprint.run(size), address, place, None if place else data, None, missing)


def bind_tensor(declared: Declaration, value: Any, keep_strides: bool) -> Operand:
    """`keep_strides` leaves a host array's gaps in place, which only pays when no copy to a GPU follows."""
    operand = _packed(declared, value) if isinstance(value, Packed) else _array(declared, value, keep_strides)
    if operand.footprint.span and not operand.address:
        raise RollerError(f"{declared.tensor.name} has no memory: its storage was freed, so load it again first")
    if declared.is_output and operand.memory is not None and not operand.memory.flags.writeable:
        raise RollerError(f"the output {declared.tensor.name} is read-only: pass a writable array, or leave it out")
    return operand


def _array(declared: Declaration, value: Any, keep_strides: bool) -> Operand:
    tensor, name, dtype = declared.tensor, declared.tensor.name, declared.tensor.dtype
    library = library_of(value)
    if place_of(value):
        view, address = library.locate(value)
        if not _holds(view.type_name, dtype):
            raise RollerError(f"{name} is declared {dtype}, but its array holds {view.type_name}: convert it")
        if not declared.layout.is_plain:
            raise RollerError(
                f"{name} is in layout {layouts.plain(tensor.order)}, but is declared in layout {declared.layout}: pass "
                f"roller.preSwizzle(data, cmd.layout({name!r})), or wrap bytes that are in it already in roller.Packed"
            )
        return _strided(declared, view, address)
    array = host_array(value, name)[0]
    type_name = "float4_e2m1fn_x2" if holds_pairs(value) else array.dtype.name
    if declared.is_output:
        is_view = (
            not value.is_neg() if is_torch(value) else isinstance(value, np.ndarray) and value.dtype == array.dtype
        )
        if not is_view or not array.flags.writeable:
            raise RollerError(f"the output {name} cannot be written to: pass a writable array, or leave it out")
        if Footprint(array.shape, tuple(map(abs, array.strides))).overlaps_itself:
            raise RollerError(f"the output {name} has strides {array.strides}, so its elements overlap: give it room")
    if declared.layout.is_plain and _holds(type_name, dtype):
        return _plain_on_host(declared, array, keep_strides)
    copy = as_packed(value, dtype, tensor.order, name)
    if not declared.is_output:
        return _packed(declared, copy)
    copy = in_layout(copy, declared.layout, name)
    return replace(_packed(declared, copy), write_back=lambda: np.copyto(array, np.asarray(copy)))


class Recipe(NamedTuple):
    """How to make an output that the caller did not give."""

    stored_shape: Shape
    stored_type: DataType
    fill: int | None  # for what the kernels leave unwritten
    present: Callable[[Any], Any] | None  # from the stored array to what the caller gets
    is_packed: bool = False

    @classmethod
    def of(cls, declared: Declaration, shape: Shape, has_type: bool, is_scattered: bool) -> "Recipe":
        dtype, layout = declared.tensor.dtype, declared.layout
        fill = 0 if is_scattered else None
        if not (layout.is_plain and has_type):
            size = declared.dense_storage(shape)[1]
            if 8 * size > math.prod(shape) * dtype.bits:
                fill = layout.fill if dtype.bits == 8 and not is_scattered else 0
            return cls((size,), UINT8, fill, lambda data: Packed.unchecked(data, shape, dtype, layout), True)
        if layout.transposed and len(shape) > 1 + declared.tensor.batch:
            return cls((*shape[:-2], shape[-1], shape[-2]), dtype, fill, lambda stored: stored.swapaxes(-1, -2))
        return cls(shape, dtype, fill, None)
