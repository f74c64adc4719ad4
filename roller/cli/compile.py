"""`roller compile`."""

from pathlib import Path
from typing import Annotated

import typer

from roller.cli import options


def compile_command(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
) -> None:
    """Write code objects and a launch manifest, with no GPU.

    Any field of GEMMProblem and any kernel parameter is an option too: --type-d bf16 --mac-m 128.
    """
    from roller import ahead
    from roller.program import compile

    work = options.read_work(context)
    work.tell_assumed_sizes()
    print(*ahead.write(compile(work.command, work.target, sizes=work.sizes, **work.parameters), output), sep="\n")
