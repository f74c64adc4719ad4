"""Puts the Command's own names back into the compiler's labels and expressions."""

import re

from roller.ops import Command
from roller.ops.dimensions import Dimensions

_INTERNAL = re.compile(
    r"(?:\b(?P<times>\d+)\*)?\$(?:large_|no_)?(?P<kind>[a-z_]+?)(?P<tag>\d+)(?:/(?P<unit>\d+))?"
    r"|(?<![\w.])(?:t|value)(?P<tensor>\d+)(?:_\d+)?(?!\w)"
)
_ROUNDED_UP = re.compile(r"\(\(([A-Za-z][\w/]*) \+ (\d+)\) // (\d+)\)")
_AXES = {"batch": -3, "rows": -2, "cols": -1}


def _divided(size: str, by: int) -> str:
    """Joins divisions: K/32 by 8 is K/256."""
    whole, _, earlier = size.rpartition("/")
    return f"{whole}/{int(earlier) * by}" if whole and earlier.isdecimal() else f"{size}/{by}"


def _ceiling(match: re.Match[str]) -> str:
    return f"ceil({_divided(match[1], int(match[3]))})" if int(match[2]) + 1 == int(match[3]) else match[0]


class Names:
    def __init__(self, cmd: Command) -> None:
        self.cmd, self._axes = cmd, Dimensions(cmd, {}).axes

    def __call__(self, text: object) -> str:
        return _ROUNDED_UP.sub(_ceiling, _INTERNAL.sub(self._replace, str(text)))

    def _replace(self, match: re.Match[str]) -> str:
        if match["tensor"]:
            tag = int(match["tensor"])
            return self.cmd.name(tag) or f"{self.cmd.operations[tag].kind}%{tag}"
        kind, tag = match["kind"], int(match["tag"])
        name = str((1, 1, 1, *self._axes[tag])[_AXES[kind]]) if kind in _AXES else f"{kind}({self.cmd.name(tag)})"
        times, unit = int(match["times"] or 1), int(match["unit"] or 1)
        if unit % times == 0:
            return _divided(name, unit // times) if unit > times else name
        return f"{times // unit}*{name}" if times % unit == 0 else f"{times}*{name}/{unit}"
