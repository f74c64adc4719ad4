"""Calls that have arrays on the host: new outputs there, and the copies to and from a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from roller.ops.errors import RollerError
from roller.ops.expr import round_up
from roller.runtime.binding import Binding
from roller.runtime.gpu import Gpu
from roller.runtime.launcher import Launcher
from roller.runtime.operands import POISON, Footprint, Operand


class Outputs:
    """The outputs that a call left out: on the GPU if any argument is, else on the host."""

    def __init__(self, binding: Binding, host_fill: int | None) -> None:
        self.binding, self._recipes = binding, binding.recipes()
        self._arrays: dict[str, Any] = {}
        self.operands = dict(binding.operands)
        for name, (shape, dtype, fill, *_) in self._recipes.items():
            storage, size = binding.interface.declarations[name].dense_storage(binding.new_shapes[name])
            if binding.place:
                self._arrays[name] = binding.library.allocator(binding.like, shape, dtype, fill)()
                memory, address = None, binding.library.address(self._arrays[name])
            else:
                memory, fill = np.empty(size, np.uint8), host_fill if fill is None else fill
                if fill is not None:
                    memory[:] = fill
                self._arrays[name], address = memory.view(dtype.numpy).reshape(shape), memory.ctypes.data
            self.operands[name] = Operand(shape, storage, Footprint.run(size), address, binding.place, memory)
        self.blank = {name for name, recipe in self._recipes.items() if recipe.fill is None}

    def finish(self) -> Any:
        """What the call returns."""
        binding, made = self.binding, {}
        for name in binding.interface.command.outputs:
            if write_back := self.operands[name].write_back:
                write_back()
        for name, array in self._arrays.items():
            *_, present, is_packed = self._recipes[name]
            array = array if binding.place or is_packed else binding.library.from_numpy(binding.like, array)
            made[name] = present(array) if present else array
        return binding.result(made)


@contextlib.contextmanager
def uploaded(gpu: Gpu, outputs: Outputs, stream: int, guard_bytes: int = 0) -> Iterator[dict[str, int]]:
    """Each tensor's address on the GPU. Those on the host, and those that lack padding, have copies for a while."""
    addresses = {}
    with gpu.current(), contextlib.ExitStack() as stack:
        for name, operand in outputs.operands.items():
            addresses[name], size = operand.address if operand.place else 0, operand.footprint.span
            if not size or (operand.place and not operand.missing_bytes):
                continue
            if not operand.place and gpu.is_capturing(stream):
                raise RollerError(f"{name} is on the host, and a graph is being captured: move it to the GPU first")
            room = size + operand.missing_bytes + 2 * guard_bytes
            start = int(gpu.call("MemAllocAsync", room, stream))
            stack.callback(gpu.call, "MemFreeAsync", start, stream)
            addresses[name] = start + guard_bytes
            if room > size:
                gpu.call("MemsetD8Async", start, POISON if guard_bytes else 0, room, stream)
            if name not in outputs.blank:
                copy = "MemcpyDtoDAsync" if operand.place else "MemcpyHtoDAsync"
                gpu.call(copy, addresses[name], operand.address, size, stream)
        yield addresses


def run(launcher: Callable[[list[str]], Launcher], gpu: Gpu, outputs: Outputs, stream: int, guard_bytes: int) -> None:
    """`guard_bytes` of poison go before and after each copy, and must be found unchanged."""
    binding, guard_bytes, guards = outputs.binding, round_up(guard_bytes, 256), []
    with uploaded(gpu, outputs, stream, guard_bytes) as addresses:
        words = addresses | binding.scalars
        launcher(list(words))(list(words.values()), stream)
        for name, operand in outputs.operands.items():
            if operand.memory is None or not operand.memory.size:
                continue
            if name not in binding.interface.command.inputs:
                gpu.call("MemcpyDtoHAsync", operand.address, addresses[name], operand.memory.size, stream)
            for start in (-guard_bytes, operand.memory.size) if guard_bytes else ():
                guards.append((name, start, guard := np.empty(guard_bytes, np.uint8)))
                gpu.call("MemcpyDtoHAsync", guard.ctypes.data, addresses[name] + start, guard_bytes, stream)
        if not (binding.library.knows_streams and all(operand.place for operand in outputs.operands.values())):
            gpu.call("StreamSynchronize", stream)
    for name, start, guard in guards:
        if (changed := np.flatnonzero(guard != POISON)).size:
            raise RollerError(f"a kernel wrote outside {name}, at byte {start + changed[0]} from its start")
