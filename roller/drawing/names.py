"""Puts the Command's own names back into the compiler's labels and expressions."""

import re

from roller.ops import Command
from roller.ops.dimensions import Dimensions

_INTERNAL = re.compile(
    r"(?:\b(?P<times>\d+)\*)?\$(?:large_|no_)?(?P<kind>[a-z_]+?)(?P<tag>\d+)(?:/(?P<unit>\d+))?"
    r"|(?<![\w.])t(?P<tensor>\d+)(?:_\d+)?(?!\w)"
)
_AXES = {"batch": -3, "rows": -2, "cols": -1}


class Names:
    def __init__(self, cmd: Command) -> None:
        self.cmd, self._axes = cmd, Dimensions(cmd, {}).axes

    def __call__(self, text: object) -> str:
        return _INTERNAL.sub(self._replace, str(text))

    def _replace(self, match: re.Match[str]) -> str:
        if match["tensor"]:
            return self.cmd.name(int(match["tensor"]))
        kind, tag = match["kind"], int(match["tag"])
        name = str((1, 1, 1, *self._axes[tag])[_AXES[kind]]) if kind in _AXES else f"{kind}({self.cmd.name(tag)})"
        times, unit = int(match["times"] or 1), int(match["unit"] or 1)
        if unit % times == 0:
            return name + f"/{unit // times}" * (unit > times)
        return f"{times // unit}*{name}" if times % unit == 0 else f"{times}*{name}/{unit}"
