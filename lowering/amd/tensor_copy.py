"""The descriptor with which gfx1250's tensor data mover (TDM) copies a box into LDS."""

from collections.abc import Iterable
from functools import reduce

from roller.lowering.boxes import Box
from roller.lowering.control import Copy
from roller.lowering.emit.builder import I32, I64, Builder, Value, integer
from roller.lowering.emit.machine import Machine
from roller.lowering.shared import Shared
from roller.ops.expr import Index, maximum

# Bit positions in the descriptor's four groups of registers, laid end to end.
_GROUP_WORDS = (4, 8, 4, 4)
_TENSOR_SIZES = (176, 208, 384, 416, 560)
_BOX_SIZES = (240, 256, 272, 496, 592)
_STRIDES = (288, 336, 448, 512)

Field = tuple[int, int, Value | int]  # first bit, length and contents, which fit that length


def descriptor(machine: Machine, copy: Copy, receivers: Value) -> list[Value]:
    """`receivers` has a bit for each workgroup of the cluster that asks for the same box."""
    code, indices, box = machine.code, machine.indices, copy.instruction
    (tensor, tile), shared = copy.views, copy.views[1].memory
    assert isinstance(box, Box) and isinstance(shared, Shared)
    array = box.tensor_map
    steps = zip(tensor.bounds, (array.element_bytes, *array.strides), strict=True)
    start: Index = sum((x * stride for (x, _), stride in steps), array.start_bytes)
    address = code.cast("ptrtoint", code.advance(machine.base(tensor.memory), indices.value(start, I64)), I64)
    fields: list[Field] = [
        (0, 2, code.resize(indices.holds(tile.bounds), I32)),  # a wave with no share issues an empty copy
        (32, 32, code.cast("ptrtoint", machine.pointer(tile), I32)),
        (64, 57, address),
        (126, 2, 2),  # the descriptor's kind
        (128, 16, receivers),
        (144, 2, array.element_bytes.bit_length() - 1),
    ]
    if shared.pad:
        run, pad = shared.pad
        fields += [(148, 1, 1), (150, 3, run.bit_length() - 4), (153, 7, pad // 4 - 1)]
    for (x, extent), side, size_at, side_at in zip(tensor.bounds, array.box, _TENSOR_SIZES, _BOX_SIZES, strict=False):
        fields += [(size_at, 32, indices.value(maximum(extent - x, 0), I32)), (side_at, 16, side)]
    for stride, first in zip(array.strides, _STRIDES, strict=False):
        fields.append((first, 48, indices.value(stride // array.element_bytes, I64)))
    words = iter(_words(code, fields))
    return [code.vector([next(words) for _ in range(length)]) for length in _GROUP_WORDS]


def _words(code: Builder, fields: Iterable[Field]) -> list[Value]:
    parts = [[integer(0)] for _ in range(sum(_GROUP_WORDS))]
    for first, length, contents in fields:
        wide = code.resize(contents, I64) if isinstance(contents, Value) else integer(contents, I64)
        for word in range(first // 32, (first + length - 1) // 32 + 1):
            shift = first - 32 * word
            parts[word].append(code.resize(code.op("shl" if shift >= 0 else "lshr", wide, abs(shift)), I32))
    return [reduce(lambda a, b: code.op("or", a, b), own) for own in parts]
