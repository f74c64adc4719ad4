"""`roller draw`."""

from pathlib import Path
from typing import Annotated

import typer

from roller.cli import options

_VIEWS = "command, control, coordinates, lanes, banks or explorer. Default: explorer for .html, else command."


def draw(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .svg, .png, .dot or .html file to write.")],
    view: Annotated[str | None, typer.Option(help=_VIEWS)] = None,
    after: Annotated[str | None, typer.Option(help="A pass, such as tile, whose changes are marked.")] = None,
    kernel: Annotated[int | None, typer.Option(help="Which launch, from 0. Default: the main one.")] = None,
    layout: Annotated[str | None, typer.Option(help="Draw a layout, such as gfx950_scales, not a graph.")] = None,
) -> None:
    """Draw a Command, a kernel or a layout. It needs no GPU.

    Any field of GEMMProblem and any kernel parameter is an option too: --type-d bf16 --mac-m 128.
    A layout takes --type-a, and --m rows with --k columns.
    """
    import roller
    from roller.drawing.picture import suffix

    suffix(output)  # refuses a wrong name before any compiling
    m, n, k, type_a, case = (context.params[name] for name in ("m", "n", "k", "type_a", "case"))
    if layout is not None:
        of_graphs = ("n", "type_b", "target", "case", "command_file", "pre_swizzle", "prepared")
        if context.args or (m is None) != (k is None) or any(context.params[name] for name in of_graphs):
            raise roller.RollerError("--layout takes only --type-a, and --m together with --k")
        shape = None if m is None or k is None else (m, k)
        roller.draw(layout, output, view=view, after=after, kernel=kernel, shape=shape, dtype=type_a)
    else:
        work = options.read_work(context)
        is_sized = case or (m, n, k) != (None, None, None) or (work.problem is None and work.sizes)
        sizes = work.sizes if is_sized else None
        program = roller.compile(work.command, work.target, sizes=sizes, **work.parameters)
        is_command = view == "command" or (view, after, kernel, suffix(output) == ".html") == (None, None, None, False)
        roller.draw(program, output, view=view, after=after, kernel=kernel, sizes=sizes if is_command else None)
    print(output)
