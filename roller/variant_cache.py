"""What it takes to launch a variant, kept in the cache, so that a new process need not lower it again."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from roller import cache
from roller.lowering import compiler, targets, toolchain
from roller.lowering.variant import Binary, Integer, Launch, Pointer, ScalarBits, Temporary, TensorMap
from roller.ops import Command
from roller.ops.expr import Atom, Expr

_RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Atom, Expr, Integer, Launch, Pointer, ScalarBits, Temporary, TensorMap)
}
_PACKAGE = Path(__file__).parent
# Taken as the compiler loads, so that it describes the code that runs.
_COMPILER = cache.key_of_files(sorted(path for name in ("ops", "lowering") for path in (_PACKAGE / name).rglob("*.py")))


def _record(thing: Any) -> dict[str, Any]:
    is_dataclass = dataclasses.is_dataclass(thing)
    return {type(thing).__name__: list(vars(thing).values()) if is_dataclass else thing.__reduce__()[1]}


def _rebuilt(stored: Any) -> Any:
    if isinstance(stored, dict):
        ((kind, members),) = stored.items()
        return _RECORDS[kind](*_rebuilt(members))
    return tuple(map(_rebuilt, stored)) if isinstance(stored, list) else stored


def without_graphs(
    command: Command, target: str, launches: list[tuple[Binary, Launch]], temporaries: tuple[Temporary, ...]
) -> compiler.Variant:
    """A variant that can be launched, but not described."""
    kernels = tuple(compiler.Kernel(binary, launch, (), ()) for binary, launch in launches)
    return compiler.Variant(command, targets.target(target), kernels, temporaries)


def launchable(
    command: Command,
    specialisation: compiler.Specialisation,
    lower: Callable[[], compiler.Variant],
    assemble: compiler.Assemble,
) -> compiler.Variant:
    """The variant from `lower`, or from the cache the same without its kernel graphs."""
    if os.environ.get("ROLLER_VERIFY"):  # asks for the passes to run
        return lower()
    target = specialisation.target
    name = cache.key(command.to_json(), specialisation, toolchain.identity(target), _COMPILER) + ".variant"
    if stored := cache.read(name):
        launches, temporaries = _rebuilt(json.loads(stored))
        assembled = [(assemble(ir, launch.symbol, target), launch) for ir, launch in launches]
        return without_graphs(command, target, assembled, temporaries)
    variant = lower()
    launches = [(kernel.binary.llvm_ir, kernel.launch) for kernel in variant.kernels]
    cache.write(name, json.dumps([launches, variant.temporaries], default=_record).encode())
    return variant
