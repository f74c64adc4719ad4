"""Remembers what a call on a device tensor came to, since checking it again would take as long as its kernel."""

from collections.abc import Callable, Hashable
from typing import Any

from roller.data.arrays import is_torch
from roller.data.packed import Packed

Run = Callable[[Any], list[Packed]]
_MOST_CALLS = 4096
_calls: dict[Hashable, Run] = {}


def signature(x: Any, *arguments: object) -> Hashable | None:
    """All that decides a call on a contiguous torch tensor on a device, or a Packed of one; None for anything else."""
    if isinstance(x, Packed):
        x, arguments = x.data, (x.shape, x.dtype, x.layout, *arguments)
    if not is_torch(x) or x.is_cpu or not x.is_contiguous() or x.is_neg():
        return None
    return (x.shape, x.dtype, x.device, *arguments) if all(argument.__hash__ for argument in arguments) else None


def repeat(key: Hashable | None, x: Any) -> list[Packed] | None:
    run = _calls.get(key)
    return run(x.data if isinstance(x, Packed) else x) if run else None


def run_and_remember(key: Hashable | None, run: Run, x: Any, source: Packed) -> list[Packed]:
    """`source` is `x` as a Packed."""
    results = run(source.data)
    if key is not None and (isinstance(x, Packed) or not source.layout.transposed):  # else its bytes are a copy
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        _calls[key] = run
    return results
