"""Matches a call's arguments to a Command, and refuses what no kernel could run rightly."""

import functools
import math
import numbers
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from roller.data import Packed
from roller.data.arrays import host_array
from roller.lowering.variant import Call, Shape, Storage
from roller.ops import Command, Scratch, Tensor, indices
from roller.ops import operations as ops
from roller.ops.errors import RollerError, unknown
from roller.ops.shapes import output_shapes
from roller.ops.types import FP32, DataType
from roller.runtime.dlpack import Place, dense_strides
from roller.runtime.libraries import library_of, place_of
from roller.runtime.operands import Declaration, Footprint, Operand, Recipe, bind_tensor

_LARGEST_FP32 = FP32.largest
_float_bytes = struct.Struct("<f").pack
_as_word = struct.Struct("<I").unpack


@functools.lru_cache(4096)
def _encoded(dtype: DataType, number: float, sign: float) -> int:
    return int(dtype.encode(number))


def scalar_bits(name: str, dtype: DataType, value: Any) -> int:
    """A Scalar's code. A uint8 for a narrow float is that code already."""
    if dtype is FP32 and type(value) in (float, int) and -_LARGEST_FP32 <= value <= _LARGEST_FP32:
        return _as_word(_float_bytes(value))[0]  # type: ignore[no-any-return]
    if not isinstance(value, numbers.Real):
        if place_of(value):
            raise RollerError(f"Scalar {name!r} is on a GPU: pass a number, or declare a Tensor and pass one of size 1")
        array = host_array(value, f"Scalar {name!r}")[0]
        if array.size != 1:
            raise RollerError(f"Scalar {name!r} must be one number, not {value!r:.100}")
        value = array.reshape(())[()]
    if isinstance(value, np.uint8) and dtype.is_float and dtype.bits <= 8:
        return int(value)
    number = float(min(max(value, -1e308), 1e308) if isinstance(value, int) else value)
    code = _encoded(dtype, number, math.copysign(1, number))
    if not dtype.is_float and dtype.decode(code) != number:
        raise RollerError(f"Scalar {name!r} is declared {dtype}, which cannot hold {value!r:.100}")
    return code


def array_in(value: Any) -> Any:
    return value.data if isinstance(value, Packed) else value


class Interface:
    """What a Command asks of every call, worked out once."""

    def __init__(self, command: Command) -> None:
        if not command.outputs:
            raise RollerError("the Command stores nothing: add T_Store_Tiled(value, cmd.add(Tensor(...)))")
        self.command = command
        self.names = command.tensors | command.scalars | command.scratch
        self.declarations = {
            name: Declaration(command.argument(name, Tensor), command.layout(name), name in command.outputs)
            for name in command.tensors
        }
        self.scattered = {name for name, tag in command.stores.items() if len(command.operations[tag].operands) > 2}
        self.indices: list[tuple[str, int, ops.Operation]] = []  # each Tensor's name, whose rows it counts, its user
        for op in command.operations:
            if isinstance(op, ops.Gather):
                self.indices.append((command.name(op.index), op.source, op))
            elif isinstance(op, ops.Store) and op.rows is not None:
                self.indices.append((command.name(op.rows), op.tensor, op))
            elif isinstance(op, ops.T_Mul) and op.groups is not None:
                self.indices.append((command.name(op.groups), op.a, op))

    def check_names(self, names: Mapping[str, Any]) -> None:
        for name in names:
            if name not in self.names:
                raise unknown("argument", name, self.names)

    def may_replace(self, output: str, name: str) -> bool:
        """Whether each element of an input is used only for the same element of this output."""
        cmd = self.command
        reached = {cmd.tensors[name]}
        for tag in cmd.live():
            op = cmd.operations[tag]
            if reached.intersection(op.operands):
                if not isinstance(op, ops.Load | ops.SubTileTranspose | ops.T_Execute) and tag != cmd.stores[output]:
                    return False
                reached.add(tag)
        ours, theirs = self.declarations[output], self.declarations[name]
        alike = ours.tensor.dtype.bits == theirs.tensor.dtype.bits and ours.layout.chain == theirs.layout.chain
        return alike and not theirs.is_output and output not in self.scattered

    def dense_call(self, shapes: Mapping[str, Shape], units: int) -> Call:
        """The call that contiguous, aligned tensors of these shapes would make."""
        inferred = self.command.infer(shapes)
        tags = self.command.tensors
        storage = {
            name: declared.dense_storage(inferred[tags[name]])[0] for name, declared in self.declarations.items()
        }
        return Call(inferred, storage, units)


class Binding:
    """One call's arguments, checked. An argument that is None counts as left out."""

    def __init__(self, interface: Interface, arguments: Mapping[str, Any], keep_strides: bool) -> None:
        cmd, self.interface = interface.command, interface
        self.arguments = given = {name: value for name, value in arguments.items() if value is not None}
        interface.check_names(given)
        self.scalars = {name: scalar_bits(name, cmd.dtype(name), given[name]) for name in cmd.scalars if name in given}
        cmd.check_given(given, {name: self._zero_or_not(name) for name in self.scalars})
        self.operands = {
            name: bind_tensor(declared, given[name], keep_strides)
            for name, declared in interface.declarations.items()
            if name in given
        }
        shapes = {name: operand.shape for name, operand in self.operands.items()}
        self.shapes = cmd.infer(shapes)
        outputs = output_shapes(cmd, shapes, self.shapes)
        self.new_shapes = {name: shape for name, shape in outputs.items() if name not in given}
        self.is_empty = all(0 in self.shapes[tag] for tag in cmd.outputs.values())

        self._check_indices()

        self.scratch: dict[int, str] = {}  # by region
        for name in cmd.scratch.keys() & given.keys():
            self.scratch[int(cmd.argument(name, Scratch).policy != "none")] = name
            self.operands[name] = _scratch(name, given[name])
        self.place, self.like = self._home()
        self.library = library_of(self.like)
        self.hazards = self._hazards()
        check_apart = self.overlap_checker()
        for output, other in self.hazards:
            pair = self.operands[output], self.operands[other]
            check_apart(output, other, pair[0].address, pair[1].address)
            if other in cmd.outputs and any(operand.write_back for operand in pair):  # its address is a copy's
                first, second = (host_array(array_in(given[name]), name)[0] for name in (output, other))
                if np.shares_memory(first, second):
                    raise RollerError(f"{output} is written, but overlaps {other} in memory: give it its own")

    def _zero_or_not(self, name: str) -> float:
        """Zero only if it is so as written and as rounded: later calls are told apart by what is written."""
        value = self.arguments[name]
        is_zero = self.interface.command.dtype(name).decode(self.scalars[name]) == 0
        return float(not is_zero or (isinstance(value, numbers.Real) and value != 0))

    def _check_indices(self) -> None:
        """Of those on the host: reading the others would mean waiting for the GPU."""
        for name, tag, op in self.interface.indices:
            if name in self.operands and not self.operands[name].place:
                indices.checked(op, name, self.arguments[name], self.shapes[tag][0])

    def _home(self) -> tuple[Place | None, Any]:
        """The GPU of the device arrays, and an array of the library that outputs belong to."""
        placed = {operand.place: name for name, operand in reversed(self.operands.items()) if operand.place}
        if len(placed) > 1:
            listed = " and ".join(f"{name} is on {place[0]} GPU {place[1]}" for place, name in placed.items())
            raise RollerError(f"{listed}: move them to one GPU")
        for place, name in placed.items():
            return place, array_in(self.arguments[name])
        arrays = (array_in(self.arguments[name]) for name in self.operands)
        return None, next((array for array in arrays if not isinstance(array, np.ndarray | list | tuple)), None)

    def _hazards(self) -> list[tuple[str, str]]:
        """The pairs that must not overlap: something written, and anything else in the same memory."""
        written = [name for name in self.operands if name not in self.interface.command.inputs]
        return [
            (output, other)
            for index, output in enumerate(written)
            for other, operand in self.operands.items()
            if other not in written[: index + 1] and operand.place == self.operands[output].place
        ]

    def overlap_checker(self) -> Callable[[str, str, int, int], None]:
        """Checks a pair of `hazards` at any two addresses. It keeps no array alive."""
        interface = self.interface
        forms = {name: (operand.footprint, operand.shape) for name, operand in self.operands.items()}
        may_replace = functools.cache(interface.may_replace)

        def check(output: str, other: str, address: int, other_address: int) -> None:
            ours, theirs = forms[output][0], forms[other][0]
            is_same = address == other_address and forms[output] == forms[other]
            if is_same and {output, other} <= interface.declarations.keys() and may_replace(output, other):
                return
            near = ours.span and theirs.span and -ours.span < address - other_address < theirs.span
            if near and np.shares_memory(ours.array_at(address), theirs.array_at(other_address)):
                raise RollerError(
                    f"{output} is written, but overlaps {other} in memory: give it its own. Only an input that is used "
                    "element by element, such as C in A·B + C, may be the very same array, if declared alike"
                )

        return check

    def call(self, units: int) -> Call:
        storage = dict.fromkeys(self.interface.declarations, Storage())
        storage |= {name: operand.storage for name, operand in self.operands.items() if name in storage}
        for name, shape in self.new_shapes.items():
            storage[name] = self.interface.declarations[name].dense_storage(shape)[0]
        return Call(self.shapes, storage, units)

    def recipes(self) -> dict[str, Recipe]:
        """For the outputs that were left out."""
        recipes = {}
        for name, shape in self.new_shapes.items():
            declared = self.interface.declarations[name]
            declared.layout.check(self.shapes[self.interface.command.tensors[name]], name)
            has_type = self.library.has(declared.tensor.dtype)
            recipes[name] = Recipe.of(declared, shape, has_type, name in self.interface.scattered)
        return recipes

    def check_scratch(self, sizes: tuple[int, int]) -> None:
        for region, name in self.scratch.items():
            if (size := self.operands[name].footprint.span) < sizes[region]:
                raise RollerError(
                    f"{name} has {size} bytes, but this call needs {sizes[region]}: see Program.scratch_bytes"
                )

    def result(self, made: Mapping[str, Any]) -> Any:
        return one_or_all({name: made.get(name, self.arguments.get(name)) for name in self.interface.command.outputs})


def one_or_all(outputs: dict[str, Any]) -> Any:
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _scratch(name: str, value: Any) -> Operand:
    library, memory = library_of(value), None
    if place := place_of(value):
        view, address = library.locate(value)
        usable = view.type_name == "uint8" and view.strides == dense_strides(view.shape) and address % 16 == 0
        size = math.prod(view.shape)
    else:
        memory = host_array(value, name)[0]
        usable = memory.dtype == np.uint8 and memory.flags.c_contiguous and memory.flags.writeable
        memory, address, size = memory.reshape(-1), memory.ctypes.data, memory.size
    if not usable:
        raise RollerError(f"{name} must be a contiguous, writable uint8 array, aligned to 16 bytes if it is on a GPU")
    return Operand((size,), Storage(), Footprint.run(size), address, place, memory)
