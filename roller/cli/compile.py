"""`roller compile`."""

from pathlib import Path
from typing import Annotated

import typer

from roller.cli import options


def compile_command(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")],
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    type_a: options.TypeA = None,
    type_b: options.TypeB = None,
    target: options.Target = None,
    case: options.Case = None,
    command_file: options.CommandFile = None,
    pre_swizzle: options.PreSwizzle = False,
    prepared: options.Prepared = False,
) -> None:
    """Write code objects and a launch manifest, with no GPU.

    Any field of GEMMProblem and any kernel parameter is an option too: --type-d bf16 --mac-m 128.
    """
    from roller import ahead
    from roller.program import compile

    work = options.read_work(context)
    print(*ahead.write(compile(work.command, work.target, sizes=work.sizes, **work.parameters), output), sep="\n")
