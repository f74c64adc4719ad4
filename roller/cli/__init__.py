"""The `roller` command. Its modules import the compiler only inside their functions, so that help is quick."""

import sys
from typing import Annotated

import typer

import roller
from roller.cli.compile import compile_command
from roller.cli.draw import draw
from roller.cli.gemm import gemm
from roller.cli.info import info
from roller.cli.layout import layout
from roller.cli.options import with_shared
from roller.cli.tune import tune

app = typer.Typer(
    help="Turns graphs of tensor operations into GPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TAKES_ANY_FIELD = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(context_settings=_TAKES_ANY_FIELD)(with_shared(gemm, "command_file"))
app.command("compile", context_settings=_TAKES_ANY_FIELD)(with_shared(compile_command))
app.command(context_settings=_TAKES_ANY_FIELD)(with_shared(tune))
app.command(context_settings=_TAKES_ANY_FIELD)(with_shared(draw))
app.command()(layout)
app.command()(info)


def _print_version(asked: bool) -> None:
    if asked:
        print("roller", roller.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 for success, 1 for a failed check, and 2 for input that was refused."""
    try:
        app(arguments, prog_name="roller")
    except Exception as error:
        from roller.ops.errors import RollerError

        if not isinstance(error, RollerError | OSError | MemoryError):
            raise
        print(f"roller: {error}", file=sys.stderr)
        sys.exit(2)
