"""Common element-wise functions, as ordinary compositions."""

import math

from .errors import RollerError
from .tags import Tag


def _execute(name: str, *operands: Tag | float) -> Tag:
    for operand in operands:
        if isinstance(operand, Tag):
            return operand.command.execute(name, *operands)
    raise RollerError(f"{name} needs a tag among its operands, not only {operands!r:.100}")


def exp(x: Tag) -> Tag:
    return _execute("exp", x)


def tanh(x: Tag) -> Tag:
    return _execute("tanh", x)


def minimum(a: Tag | float, b: Tag | float) -> Tag:
    return _execute("min", a, b)


def maximum(a: Tag | float, b: Tag | float) -> Tag:
    return _execute("max", a, b)


def where(condition: Tag, a: Tag | float, b: Tag | float) -> Tag:
    return _execute("conditional", condition, a, b)


def clamp(x: Tag, low: Tag | float, high: Tag | float) -> Tag:
    return minimum(maximum(x, low), high)


def relu(x: Tag) -> Tag:
    return maximum(x, 0.0)


def sigmoid(x: Tag) -> Tag:
    return 1.0 / (1.0 + exp(-x))


def silu(x: Tag) -> Tag:
    return x / (1.0 + exp(-x))


def gelu(x: Tag) -> Tag:
    """The tanh form of GELU, written with one exp: (1 + tanh u) / 2 = 1 / (1 + exp(-2u))."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (1.0 + exp(x * (slope + slope * 0.044715 * (x * x))))
