"""Runs a call's AMD kernels on the emulator."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roller import emulator
from roller.emulator.dispatch import ORDERS
from roller.lowering.variant import Binary, Integer, Launch, Pointer, ScalarBits, Schedule
from roller.ops import T_Mul
from roller.ops.errors import unknown
from roller.runtime.binding import Binding
from roller.runtime.operands import POISON, Operand
from roller.runtime.scratch import Arrangement

_parse = functools.lru_cache(64)(emulator.parse)


def refuse_if_too_long(command: Any, shapes: Mapping[int, tuple[int, ...]]) -> None:
    products = ((tag, op) for tag, op in enumerate(command.operations) if isinstance(op, T_Mul))
    multiply_adds = sum(math.prod(shapes[tag]) * shapes[op.a][-1] for tag, op in products)
    bits = sum(math.prod(shapes[tag]) * command.dtype(tag).bits for tag in command.tensors.values())
    emulator.refuse_if_too_long(multiply_adds, bits // 8)


@contextlib.contextmanager
def _progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """The emulator reports only once a second has passed, so short runs show nothing."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def bar() -> Any:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            progress = stack.enter_context(Progress(console=console, transient=True, redirect_stdout=False))
            return functools.partial(progress.update, progress.add_task(label))

        last_tenth = -1

        def report(done: int, total: int) -> None:
            nonlocal last_tenth
            if sys.stderr.isatty():
                bar()(completed=done, total=total)
            elif last_tenth < (tenth := 10 * done // total):
                last_tenth = tenth
                print(f"{label}: {done} of {total} workgroups", file=sys.stderr)

        yield report


def _kernel_arguments(launch: Launch, words: Mapping[str, int]) -> bytes:
    packed = bytearray()
    for argument in launch.arguments:
        match argument:
            case Pointer(name):
                size, value = 8, words.get(name, 0)
            case ScalarBits(name):
                size, value = 4, words[name]
            case Integer(int(number), bits):
                size, value = bits // 8, number % (1 << bits)
            case _:
                raise emulator.EmulatorError(f"an AMD kernel cannot take {argument}")
        packed += bytes(-len(packed) % size) + value.to_bytes(size, "little")
    return bytes(packed)


@dataclass(frozen=True)
class Emulator:
    target: str
    order: str = "together"
    units: int = 0

    def __post_init__(self) -> None:
        if self.order not in ORDERS:
            raise unknown("order to emulate workgroups in", self.order, ORDERS)

    def __str__(self) -> str:
        return f"{self.target} (emulated)"

    def run(
        self, binaries: Sequence[Binary], schedule: Schedule, binding: Binding, operands: Mapping[str, Operand]
    ) -> list[tuple[str, emulator.RunStats]]:
        """Maps just the bytes that each tensor spans. Returns each launch's symbol and counts."""
        memory, words = emulator.Memory(), dict(binding.scalars)
        inputs = binding.interface.command.inputs
        for name, operand in operands.items():
            assert operand.memory is not None
            words[name] = memory.map(operand.memory, name not in inputs, name, operand.storage.alignment % 16)
        must_stay_zero = {}
        places = Arrangement.of(schedule).places
        for temporary in schedule.temporaries:
            size, (region, offset) = temporary.size_bytes, places[temporary.name]
            assert isinstance(size, int)
            given = operands[binding.scratch[region]].memory if region in binding.scratch else None
            room = (
                np.full(size, 0 if temporary.zeroed else POISON, np.uint8) if given is None else given[offset:][:size]
            )
            words[temporary.name] = memory.map(room, True, temporary.name.lstrip("\0"))
            if temporary.zeroed and given is not None and room.any():
                raise emulator.EmulatorError(
                    f"the Scratch {binding.scratch[region]!r} must be zero before a call: clear it"
                )
            if temporary.zeroed:
                must_stay_zero[temporary.name] = room

        counted = []
        for binary, launch in zip(binaries, schedule.launches, strict=True):
            assert isinstance(launch.workgroups, int)
            if not launch.workgroups:
                continue
            kernel, arguments = _parse(binary.assembly), _kernel_arguments(launch, words)
            sizes = (launch.workgroups, 1, 1), launch.threads, launch.dynamic_shared_bytes, launch.cluster
            with _progress_bar(f"emulating {launch.symbol}") as progress:
                stats = emulator.launch(kernel, memory, arguments, *sizes, self.order, progress=progress)
            counted.append((launch.symbol, stats))
        for name, room in must_stay_zero.items():
            if room.any():
                raise emulator.EmulatorError(f"the scratch {name!r} must be zero before and after a call, and is not")
        return counted
