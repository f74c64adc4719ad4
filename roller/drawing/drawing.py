"""`roller.draw`: picks the picture for a thing."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from roller.data import Packed
from roller.drawing.command import draw_command
from roller.drawing.explorer import Explorer
from roller.drawing.kernel import GRAPHS, TABLES, KernelPictures
from roller.drawing.layout import draw_layout
from roller.drawing.picture import Picture, suffix
from roller.inspection import fused_tags
from roller.lowering.parameters import Parameters
from roller.ops import Command
from roller.ops.errors import RollerError, unknown
from roller.ops.layout import Layout
from roller.ops.layout_text import as_layout
from roller.program import Program
from roller.runtime.devices import EMULATED_BY_DEFAULT

VIEWS = ("command", *GRAPHS, *TABLES, "explorer")


def draw(
    thing: Command | Program | Layout | Packed | str,
    path: str | Path | None = None,
    *,
    view: str | None = None,
    after: str | None = None,
    kernel: int | None = None,
    sizes: Mapping[str, Any] | None = None,
    shape: Sequence[int] | None = None,
    dtype: object = None,
) -> Picture:
    """Draws a Command, a program or a layout. It saves to `path` (.svg, .png, .dot or .html) if one is given.

    A Command takes `sizes`, to show numbers in place of M, N and K. A layout takes a `shape` and a `dtype`.
    A program takes a `view`: "command", "control", "coordinates", "lanes", "banks" or, by default for .html,
    "explorer". `after` names a pass, whose changes are marked, and `kernel` is a position in `program.kernels`.
    """
    is_page = path is not None and suffix(path) == ".html"
    given = {"view": view, "after": after, "kernel": kernel, "sizes": sizes, "shape": shape, "dtype": dtype}

    def allow(what: str, *options: str) -> None:
        for option, value in given.items():
            if value is not None and option not in options:
                takes = f"it takes {', '.join(options)}" + "; compile it to see its kernels" * isinstance(
                    thing, Command
                )
                raise RollerError(f"{option}= does not apply to {what}: {takes}")

    if isinstance(thing, Program):
        view = view or ("control" if after else "explorer" if is_page else "command" if kernel is None else "control")
        if view not in VIEWS:
            raise unknown("view", view, VIEWS)
        allow(
            f"the view {view!r}", "view", *["sizes" if view == "command" else "kernel"], *["after"] * (view in GRAPHS)
        )
        if view == "command":
            picture = draw_command(thing.command, sizes, fused_tags(thing))
        else:
            pictures = KernelPictures(thing, kernel)
            picture = Explorer(pictures) if view == "explorer" else pictures.picture(view, after)
    elif isinstance(thing, Command):
        allow("a Command", "sizes", *["view"] * (view == "command"))
        picture = draw_command(thing, sizes, _cut(thing, sizes))
    elif isinstance(thing, Layout | Packed | str):
        allow("a layout", "shape", "dtype")
        picture = draw_layout(thing.resolved if isinstance(thing, Packed) else as_layout(thing), shape, dtype)
    else:
        raise RollerError(f"roller.draw takes a Command, a program, a layout or a Packed, not {thing!r:.100}")
    if path is not None:
        picture.save(path)
    return picture


def _cut(cmd: Command, sizes: Mapping[str, Any] | None) -> list[set[int]]:
    """A Command that cannot be compiled yet, such as one with no store, is drawn without kernels."""
    try:
        return fused_tags(Program(cmd, EMULATED_BY_DEFAULT, Parameters(), sizes))
    except RollerError:
        return []
