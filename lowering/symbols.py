"""Sizes and strides that come at launch. A symbol's name says how to read its value from a call.

"$cols7/32" is the columns of tag 7 divided by 32: a variant that uses it holds only where 32 divides them.
"""

import re
from math import gcd

from roller.lowering.variant import Call
from roller.ops import Command
from roller.ops.expr import Index, evaluate, var, variables

UNITS = var("$units", 4096, low=1)
_NAME = re.compile(r"\$(?:large_|small_)?(?:no_)?([a-z_]+?)(\d*)(?:/(\d+))?")
_AXES = {"batch": -3, "rows": -2, "cols": -1}

# Below these, index arithmetic fits 32 bits. Larger values get variants of their own.
_USUAL = {"batch": 2**16, "rows": 2**30, "cols": 2**30, "pitch": 2**19, "batch_stride": 2**44}
_LARGE = 2**44
_SMALL = 2**20  # below this, so do counts of tiles, and offsets under layouts that make strides of sizes


def is_symbol(name: str) -> bool:
    return name.startswith("$")


class Symbols(dict[str, int]):
    """The value of every symbol for one call."""

    def __init__(self, command: Command, call: Call, usual_units: int) -> None:
        super().__init__({str(UNITS): call.units or usual_units})
        self._command, self._call = command, call

    def _read(self, kind: str, tag: int) -> int:
        if kind in _AXES:
            return (1, 1, 1, *self._call.shapes[tag])[_AXES[kind]]
        return int(getattr(self._call.storage[self._command.name(tag)], kind))

    def __missing__(self, name: str) -> int:
        parts = _NAME.fullmatch(name)
        assert parts, name
        self[name] = self._read(parts[1], int(parts[2])) // int(parts[3] or 1)
        return self[name]

    def make(self, kind: str, tag: int, granule: int = 1) -> Index:
        """A size or stride of a tag, known to be a multiple of as much of `granule` as it is in this call."""
        value = self._read(kind, tag)
        factor, is_large = gcd(value, granule), value >= _USUAL[kind]
        is_small = kind in ("rows", "cols") and value < _SMALL
        name = f"${'large_' * is_large}{'small_' * is_small}{'no_' * (value == 0)}{kind}{int(tag)}" + f"/{factor}" * (
            factor > 1
        )
        self[name] = value // factor
        return (
            var(name, (_LARGE if is_large else _SMALL if is_small else _USUAL[kind]) // factor, low=int(value > 0))
            * factor
        )

    def value(self, x: Index) -> int:
        if isinstance(x, int):
            return x
        return int(evaluate(x, {name: self[name] for name in variables(x)}))
