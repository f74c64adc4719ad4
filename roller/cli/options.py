"""How `gemm`, `compile`, `tune` and `draw` are told what to work on."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from roller.ops import Command
    from roller.problem import GEMMProblem

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
_TYPES = "fp32, fp16, bf16, fp8, bf8, fp8_fnuz, bf8_fnuz, fp6, bf6 or fp4 (the default)"
_SHARED = {
    "m": (int, typer.Option("--m", "-m", "-M", help="Rows of A and D.")),
    "n": (int, typer.Option("--n", "-n", "-N", help="Columns of B and D.")),
    "k": (int, typer.Option("--k", "-k", "-K", help="The length of the sums.")),
    "type_a": (str, typer.Option(help=f"{_TYPES}. OCP types of up to 8 bits get MX scales.")),
    "type_b": (str, typer.Option(help="As --type-a, and the same by default.")),
    "target": (str, typer.Option(help="Such as gfx950 or sm_90a. Default: this GPU, else gfx950.")),
    "case": (Path, typer.Option(help="A JSON object with rocRoller's fields. Options override them.")),
    "command_file": (Path, typer.Option("--command", help="A Command as JSON, in place of a GEMM.")),
    "pre_swizzle": (
        bool,
        typer.Option("--pre-swizzle", "--preswizzle", help="Store B pre-tiled, its scales swizzled."),
    ),
    "prepared": (bool, typer.Option("--prepared", help="Store B and its scales as roller.prepare does.")),
}
_MX_TYPES = ("fp8", "bf8", "fp6", "bf6", "fp4")
_DEFAULTS = {"m": 256, "n": 256, "k": 256, "alpha": 1, "beta": 0, "trans_a": "T", "trans_b": "N", "trans_d": "T"}


def with_shared(command: Callable[..., None], *left_out: str) -> Callable[..., None]:
    """`command` with the options that `read_work` reads. Typer takes a command's options from its signature."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(**{name: value for name, value in given.items() if name not in _SHARED})

    by_name = inspect.Parameter.KEYWORD_ONLY
    shared = [
        inspect.Parameter(name, by_name, default=False if kind is bool else None, annotation=Annotated[kind, option])
        for name, (kind, option) in _SHARED.items()
        if name not in left_out
    ]
    own = [parameter.replace(kind=by_name) for parameter in inspect.signature(command).parameters.values()]
    vars(run)["__signature__"] = inspect.Signature([*shared, *own])
    return run


def further_options(words: Sequence[str]) -> dict[str, str]:
    """`--mac-m 128`, `--mac-m=128`, and `--prefetch` alone for true."""
    from roller.ops.errors import RollerError

    found, name = {}, None
    for word in words:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            key = key.replace("-", "_")
            found[key], name = (value, None) if equals else ("true", key)
        elif name:
            found[name], name = word, None
        else:
            raise RollerError(f"{word!r} follows no option: write settings as --mac-m 128, and a file as --case FILE")
    return found


def read_file(path: Path) -> bytes:
    """No more than it takes to see that a file is past the limit."""
    from roller.ops.serialization import MAX_JSON_BYTES

    with path.open("rb") as file:
        return file.read(MAX_JSON_BYTES + 1)


def _read_case(path: Path) -> dict[str, Any]:
    from roller.ops.errors import RollerError
    from roller.ops.serialization import read_json

    case = read_json(read_file(path), str(path))
    if not isinstance(case, dict) or "cases" in case:
        raise RollerError(f'{path} must hold one JSON object for one GEMM, such as {{"m": 128, "typeA": "FP4"}}')
    return case


def read_problem(case: Path | None, pre_swizzle: bool, written: dict[str, Any]) -> "GEMMProblem":
    """With no case, the defaults are those of an MX layer: K is contiguous, D is row-major, and there is no C."""
    from roller.lowering.targets import target
    from roller.ops.types import data_type
    from roller.problem import GEMMProblem
    from roller.runtime import default_target

    fields = GEMMProblem.spelled({name: value for name, value in written.items() if value is not None})
    if case:
        from_case = GEMMProblem.spelled(_read_case(case))
        fields = from_case | fields
        fields["arch"] = fields.get("arch") or default_target()
        if "arch" in from_case and fields["arch"] != from_case["arch"] and "wavefront_size" in from_case:
            fields["wavefront_size"] = target(fields["arch"]).wave_size
    else:
        fields = _DEFAULTS | {"type_a": "fp4", "type_b": fields.get("type_a", "fp4")} | fields
        for side in "ab":
            name = str(fields[f"type_{side}"]).lower().removeprefix("mx")
            fields[f"type_{side}"] = name
            fields.setdefault(f"scale_{side}_mode", "Separate" if data_type(name).name in _MX_TYPES else "None")
        fields.setdefault("type_c", fields.get("type_d"))
        if "wavefront_size" in fields:
            fields.setdefault("arch", default_target())
    problem = GEMMProblem(**fields)
    if pre_swizzle:
        bits = problem.type_b.bits
        fields.setdefault("pretile_b", (32 if bits == 6 else 128 // bits, 16))
        fields.setdefault("scale_shuffle_tile_b", (32, 8, 4) if problem.scale_b_mode == "Separate" else ())
    return GEMMProblem(**fields)


def _prepared_layouts(problem: "GEMMProblem") -> dict[str, Any]:
    from roller.ops.errors import RollerError
    from roller.prepare import layouts_for
    from roller.runtime import default_target

    if problem.trans_b != "N" or problem.pretile_b or problem.scale_pretile_b or problem.scale_shuffle_tile_b:
        raise RollerError("--prepared gives B its layout: leave out --pre-swizzle, B's tiles, and a trans_b of T")
    return dict(zip(("B", "scaleB"), layouts_for(problem.arch or default_target(), problem.type_b), strict=True))


@dataclass(frozen=True)
class Work:
    """A Command, with what to compile it for."""

    command: "Command"
    target: str | None
    sizes: dict[str, int]
    parameters: dict[str, Any]
    inputs: dict[str, Any]  # that are fixed; None leaves one out
    problem: "GEMMProblem | None" = None

    def tell_assumed_sizes(self) -> None:
        from roller.ops.dimensions import Dimensions

        free = Dimensions(self.command, self.sizes).free_sizes
        if assumed := [f"--{name.lower()} {size}" for name, size in free.items() if name not in self.sizes]:
            typer.echo(f"The sizes that were left out are taken as {' '.join(assumed)}", err=True)


def _work_on(command: "Command", written: dict[str, Any]) -> Work:
    """The options are its sizes by name, its target and kernel parameters."""
    from roller.lowering.parameters import Parameters
    from roller.ops.dimensions import DEFAULT_SIZES, Dimensions
    from roller.ops.errors import RollerError
    from roller.problem import GEMMProblem, read_value

    values = {name: read_value(value) for name, value in written.items()}
    names = {name.lower(): name for name in (*"MNK", *Dimensions(command, {}).free_sizes)}
    sizes = {names[name.lower()]: values.pop(name) for name in written if name.lower() in names}
    for name in values.keys() & DEFAULT_SIZES.keys():
        raise RollerError(f"this Command has no {name}: its sizes are {', '.join(names.values())}")
    parameters = GEMMProblem.spelled(values)
    target = parameters.pop("arch", None)
    Parameters.of(**parameters)  # refuses the fields of a GEMM
    return Work(command, target and str(target).lower(), sizes, parameters, {})


def read_work(context: typer.Context) -> Work:
    """From the shared options, and any further ones."""
    from dataclasses import replace

    from roller.ops import Command
    from roller.ops.errors import RollerError

    options, further = context.params, further_options(context.args)
    case, command_file = options["case"], options.get("command_file")
    if command_file:
        if case or options["type_a"] or options["type_b"] or options["pre_swizzle"] or options["prepared"]:
            raise RollerError("--command gives the whole graph: leave out --case and the options for types and layouts")
        given = {name: options[name] for name in ("m", "n", "k", "target") if options[name] is not None}
        return _work_on(Command.from_json(read_file(Path(command_file))), given | further)
    written = {name: options[name] for name in ("m", "n", "k", "type_a", "type_b", "target")}
    written = {name: value for name, value in written.items() if value is not None} | further
    problem = read_problem(Path(case) if case else None, options["pre_swizzle"], written)
    stored = _prepared_layouts(problem) if options["prepared"] else None
    # Only rocRoller's own cases mean the fnuz types by FP8 and BF8 on gfx942.
    command = (problem if case else replace(problem, arch=None)).command(lean=not case, stored=stored)
    inputs: dict[str, Any] = {name: value for name, value in problem.scalars().items() if name in command.scalars}
    inputs |= {"C": None} if problem.not_set_c else {}
    return Work(command, problem.arch, problem.sizes, problem.parameters(), inputs, problem)
