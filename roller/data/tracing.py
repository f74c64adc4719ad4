"""Keeps `torch.compile` from tracing into Roller's own Python, which it cannot follow."""

import functools
import sys
from collections.abc import Callable


def is_being_traced() -> bool:
    """By torch.compile, torch.export or make_fx, which see only calls of ops."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        torch.compiler.is_compiling() or torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    )


def untraced[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Under `torch.compile`, the function breaks the graph and runs as it is."""
    hidden: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> R:
        nonlocal hidden
        # Not `is_being_traced`: the compiler may skip this frame, and still trace those that it calls.
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **named)
        hidden = hidden or sys.modules["torch"].compiler.disable(function)
        return hidden(*arguments, **named)

    return call
