"""The parameters that tuning found best, kept in the cache."""

import json
from typing import Any

from roller import cache
from roller.lowering.parameters import Parameters
from roller.lowering.variant import Call
from roller.ops import Command, T_Mul


def _entry(command: Command, target: str, given: Parameters, call: Call) -> str:
    """A winner serves every M up to the same power of two, since M varies from call to call."""
    products = [(call.shapes[op.a], call.shapes[op.b]) for op in command.operations if isinstance(op, T_Mul)]
    shapes = [(*a[:-2], max(a[-2] - 1, 0).bit_length(), *b) for a, b in products]
    sizes = shapes or [call.shapes[tag] for tag in command.outputs.values()]
    return cache.key(command.fingerprint(), target, call.units, given.given, sizes) + ".tuned"


def remember(command: Command, target: str, given: Parameters, call: Call, winner: dict[str, Any]) -> None:
    cache.write(_entry(command, target, given, call), json.dumps(winner).encode())


def recall(command: Command, target: str, given: Parameters, call: Call) -> dict[str, Any] | None:
    if given.batch_invariant:
        return None  # a winner for one M would round otherwise than the kernel for another
    stored = cache.read(_entry(command, target, given, call))
    return dict(json.loads(stored)) if stored else None
