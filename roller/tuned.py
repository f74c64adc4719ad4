"""The parameters that tuning found best, kept in the cache."""

import functools
import json
from typing import Any

from roller import cache
from roller.lowering.parameters import Parameters
from roller.lowering.variant import Call
from roller.ops import Command, T_Mul, Tensor
from roller.ops import operations as ops


@functools.lru_cache(1024)
def _structure(command: Command) -> str:
    """What a Command computes, whatever its names and the order that it was written in. It must not change later."""
    digests: list[str] = []
    for tag, op in enumerate(command.operations):
        if isinstance(op, ops.Load | ops.SubTileTranspose):
            digests.append(digests[op.source])
        elif isinstance(op, Tensor):
            digests.append(cache.key(op.dtype, op.batch, command.layout(op.name).chain))
        elif isinstance(op, ops.Argument):
            digests.append(cache.key(op.kind, command.dtype(tag)))
        else:
            digests.append(cache.key(op.with_operands({name: digests[x] for name, x in op.named_operands.items()})))
    return cache.key(sorted(digests[tag] for tag in command.stores.values()))


def _entry(command: Command, target: str, given: Parameters, call: Call) -> str:
    """A winner serves every M that rounds up to the same power of two, since M varies from call to call."""
    products = [(call.shapes[op.a], call.shapes[op.b]) for op in command.operations if isinstance(op, T_Mul)]
    shapes = [(*a[:-2], max(a[-2] - 1, 0).bit_length(), *b) for a, b in products]
    sizes = shapes or [call.shapes[tag] for tag in command.outputs.values()]
    return cache.key(_structure(command), target, call.units, given.given, sizes) + ".tuned"


def applies(command: Command, given: Parameters) -> bool:
    """Not with `batch_invariant`: a winner for one M would round otherwise than the kernel for another."""
    own = (Parameters.of(**op.parameters) for op in command.operations if isinstance(op, T_Mul) and op.settings)
    return not any(parameters.batch_invariant for parameters in (given, *own))


def remember(command: Command, target: str, given: Parameters, call: Call, winner: dict[str, Any]) -> bool:
    return cache.write(_entry(command, target, given, call), json.dumps(winner).encode())


def recall(command: Command, target: str, given: Parameters, call: Call) -> dict[str, Any] | None:
    if not applies(command, given):
        return None
    stored = cache.read(_entry(command, target, given, call))
    return dict(json.loads(stored)) if stored else None
