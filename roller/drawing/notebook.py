"""Has IPython show Commands, layouts and programs as pictures."""

import sys
from typing import Any

import roller

_DRAWN = (("roller.ops.command", "Command"), ("roller.ops.layout", "Layout"), ("roller.program", "Program"))


def _svg(thing: Any) -> str | None:
    try:
        return roller.draw(thing).svg
    except roller.RollerError:
        return None  # too large to draw; the notebook shows its text


def register() -> None:
    shell = sys.modules["IPython"].get_ipython()
    for module, name in _DRAWN if shell else ():
        shell.display_formatter.formatters["image/svg+xml"].for_type_by_name(module, name, _svg)
