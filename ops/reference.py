"""The float64 reference: what a Command means."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import elementwise as xops
from . import indices, quantization, random_numbers
from . import operations as ops
from .command import Command
from .errors import RollerError, unknown
from .shapes import Shape, normalise, output_shapes, zero_factor, zero_tags
from .types import BOOL, FP32, INT32, UINT32, DataType

Array = NDArray[np.float64]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "exp": np.exp,
    "tanh": np.tanh,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "greater_than": np.greater,
    "greater_equal": np.greater_equal,
    "less_than": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "conditional": np.where,
}


def logical_values(given: Any, dtype: DataType, order: str = "T", what: str = "the data") -> Array:
    """The numbers in an array, torch tensor or Packed. Unsigned integers of a float type's width are raw bits."""
    if hasattr(given, "codes"):
        source = given.view(dtype) if dtype.is_float and not given.dtype.is_float else given
        return np.asarray(source.values())
    if hasattr(given, "detach"):  # NumPy knows none of torch's narrow types, so go by their bits
        import torch

        tensor = given.detach().cpu()
        if "float4" in str(tensor.dtype):
            tensor = tensor.view(torch.uint8)
        given = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    try:
        array = np.asarray(given)
        if array.dtype != dtype.code_dtype or not dtype.is_float or (dtype.bits > 8 and not array.ndim):
            return array.astype(np.float64)
    except (TypeError, ValueError):
        raise RollerError(f"{what} must hold numbers, not {given!r:.100}") from None
    if dtype.bits >= 8 or not array.ndim:
        return dtype.decode(array)
    axis = -2 if order == "N" and array.ndim > 1 else -1
    bits = np.unpackbits(np.moveaxis(array, axis, -1), axis=-1, bitorder="little")
    count = bits.shape[-1] // dtype.bits
    fields = bits[..., : count * dtype.bits].reshape(*bits.shape[:-1], count, dtype.bits)
    return np.moveaxis(dtype.decode(fields @ (1 << np.arange(dtype.bits))), -1, axis)


def _bits(values: Array) -> NDArray[np.uint32]:
    return np.asarray(values).astype(np.int64).astype(np.uint32)


def convert(values: Array, source: DataType, target: DataType) -> Array:
    if {source, target} == {INT32, UINT32}:
        return target.decode(_bits(values))
    return target.round(values)


def round_stochastically(values: Array, seeds: Array, dtype: DataType) -> Array:
    magnitude = np.minimum(np.abs(FP32.round(values)), dtype.largest)
    exponent = np.frexp(np.fmax(magnitude, 2.0**dtype.min_exponent))[1] - 1
    spacing, dropped = np.ldexp(1.0, exponent - dtype.mantissa_bits), FP32.mantissa_bits - dtype.mantissa_bits
    steps = np.floor(magnitude / spacing + (_bits(seeds) >> (32 - dropped)) / 2.0**dropped)
    return dtype.round(np.copysign(steps * spacing, values))


def spread(scales: Array, block: tuple[int, int] | None, shape: Shape) -> Array:
    """Each element's scale."""
    if block is None:
        return scales
    return quantization.spread(quantization.spread(scales, -2, block[0], shape[-2]), -1, block[1], shape[-1])


def quantize(values: Array, op: ops.BlockQuantize) -> tuple[Array, Array]:
    """The values of the elements and of the scales."""
    axis = values.ndim - (2 if op.block[0] > 1 else 1)
    codes, scales = quantization.quantize_codes(values, op.type, axis, max(op.block), op.scale_type, op.mode)
    return op.type.decode(codes), op.scale_type.decode(scales)


class Reference:
    """Every live tag's value for one set of inputs."""

    def __init__(self, cmd: Command, inputs: Mapping[str, Any]) -> None:
        self.cmd = cmd
        self.given = {
            name: self._read(name, data)
            for name, data in inputs.items()
            if name not in cmd.scratch and data is not None
        }
        scalars = {name: float(value) for name, value in self.given.items() if name in cmd.scalars}
        cmd.check_given(self.given, scalars)
        given_shapes = {name: value.shape for name, value in self.given.items() if name in cmd.tensors}
        self.shapes = cmd.infer(given_shapes)
        self.output_shapes = output_shapes(cmd, given_shapes, self.shapes)
        self.zeros = zero_tags(cmd, scalars)
        self.values: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for tag in cmd.live():
                self.values[tag] = np.broadcast_to(self._value(tag, cmd.operations[tag]), self.shapes[tag])

    def output(self, name: str) -> Array:
        return self.values[self.cmd.stores[name]].reshape(self.output_shapes[name]).copy()

    def _read(self, name: str, data: Any) -> Array:
        if name in self.cmd.tensors:
            tensor = self.cmd.argument(name, ops.Tensor)
            return logical_values(data, tensor.dtype, tensor.order, f"Tensor {name!r}")
        if name not in self.cmd.scalars:
            raise unknown("input", name, self.cmd.tensors | self.cmd.scalars)
        dtype = self.cmd.dtype(name)
        value = logical_values(data, dtype, what=f"Scalar {name!r}")
        if value.size != 1 or not (dtype.is_float or dtype.round(value) == value):
            raise RollerError(f"Scalar {name!r} must be one number that fits {dtype}, not {data!r:.100}")
        return dtype.round(value.reshape(()))

    def _value(self, tag: int, op: ops.Operation) -> Any:
        values = self.values
        match op:
            case ops.TypedArgument():
                if op.name not in self.given:
                    return 0.0
                given = self.given[op.name]
                return given.reshape(normalise(op, given.shape)) if isinstance(op, ops.Tensor) else given
            case ops.Literal():
                return float(op.value)
            case ops.RandomNumberGenerator():
                return values[op.seed]
            case ops.T_Execute():
                if zero_factor(self.cmd, op, self.zeros) is not None:
                    return 0.0
                return self.execute(tag, op.op, [self.beside(tag, values[operand]) for operand in op.operands])
            case ops.BlockScale():
                return values[op.data] * spread(values[op.scale], op.block, self.shapes[tag])
            case ops.T_Mul():
                return self.product(op, values[op.a], values[op.b])
            case ops.BlockQuantize():
                elements, values[tag + 1] = quantize(values[op.source], op)
                return elements
            case ops.ScalesOf():
                return values[tag]
            case ops.Store():
                return self.stored(op, values[op.value], values[op.tensor])
        return self.moved(op, values[op.operands[0]])

    # What follows takes its arrays as arguments, so that error bounds can go the same way as values.

    def moved(self, op: ops.Operation, source: Array) -> Array:
        """The result of an operation that only picks elements."""
        if isinstance(op, ops.Slice):
            return source[..., slice(*op.rows), slice(*op.cols)]
        return source[self._indices(op, op.index, len(source))] if isinstance(op, ops.Gather) else source

    def stored(self, op: ops.Store, value: Array, before: Array) -> Array:
        if op.rows is None:
            return value
        after = before.copy()
        after[self._indices(op, op.rows, len(before))] = value
        return after

    def product(self, op: ops.T_Mul, a: Array, b: Array) -> Array:
        if op.groups is None:
            return np.asarray(a @ b)
        offsets = self._indices(op, op.groups, len(a))
        result = np.zeros((len(a), b.shape[-1]))
        for weights, start, stop in zip(b, offsets[:-1], offsets[1:], strict=True):
            result[start:stop] = a[start:stop] @ weights
        return result

    def beside(self, tag: int, operand: Array) -> Array:
        """An operand of the element-wise operation `tag`; one that is per group becomes per row."""
        groups = self.cmd.values[tag].groups
        if groups is None or operand.ndim < 3:
            return operand
        counts = np.diff(self.values[groups].astype(np.int64).ravel())  # which their product has checked
        return np.repeat(np.broadcast_to(operand[:, 0], (len(counts), operand.shape[-1])), counts, axis=0)

    def execute(self, tag: int, op: xops.XOp, operands: list[Array]) -> Array:
        dtype = self.cmd.dtype(tag)
        match op:
            case xops.E_Cvt():
                return convert(operands[0], self.cmd.dtype(op.a), dtype)
            case xops.E_StochasticRoundingCvt():
                return round_stochastically(operands[0], operands[1], dtype)
            case xops.E_RandomNumber():
                return self._random(tag, op, _bits(operands[0]))
        if dtype.is_float or isinstance(op, xops.Comparison):
            return np.asarray(FUNCTIONS[op.name](*operands), dtype=np.float64)
        result = FUNCTIONS[op.name](*(operand.astype(bool if dtype is BOOL else np.int64) for operand in operands))
        return dtype.decode(np.asarray(result).astype(dtype.code_dtype))

    def _random(self, tag: int, op: xops.E_RandomNumber, seed: NDArray[np.uint32]) -> Array:
        if self.cmd.values[tag].uniform:
            return UINT32.decode(random_numbers.shared(seed, op.draw or 0))
        position = np.indices((1, 1, 1, *self.shapes[tag])[-3:], dtype=np.uint32, sparse=True)
        return UINT32.decode(random_numbers.per_element(seed, op.draw or 0, *position)).reshape(self.shapes[tag])

    def _indices(self, op: ops.Operation, tag: int, rows: int) -> NDArray[np.int64]:
        return indices.checked(op, self.cmd.name(tag) or self.cmd.describe(tag), self.values[tag], rows)


def evaluate(cmd: Command, inputs: Mapping[str, Any]) -> dict[str, Array]:
    if not cmd.outputs:
        raise RollerError("the Command stores nothing; end it with T_Store_Tiled(value, tensor)")
    reference = Reference(cmd, inputs)
    return {name: reference.output(name) for name in cmd.outputs}
