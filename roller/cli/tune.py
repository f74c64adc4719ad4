"""`roller tune`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from roller.cli import options

_SHOWN = 10


def _space(entries: list[str]) -> dict[str, list[Any]]:
    """Names are spelled as in any other option, and values for the same name add up."""
    from roller.ops.errors import RollerError
    from roller.problem import GEMMProblem, read_value

    space: dict[str, list[Any]] = {}
    for entry in entries:
        written, _, listed = entry.partition("=")
        if not (values := listed.replace(",", " ").split()):
            raise RollerError(f"--vary {entry} lists no values: write it as --vary mac-m=64,128")
        (name,) = GEMMProblem.spelled({written: values})
        space.setdefault(name, []).extend(map(read_value, values))
    return space


def tune(
    context: typer.Context,
    vary: Annotated[list[str] | None, typer.Option(help="Values to try, as mac-m=64,128. Repeat it for more.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes that compile. Default: one a core.")] = None,
    as_json: options.Json = False,
) -> None:
    """Find the fastest right parameters, and remember them.

    Kernel parameters given as options, such as --mac-k 128, stay fixed.
    """
    import multiprocessing
    import signal
    from concurrent.futures import ProcessPoolExecutor

    from roller import tuning

    work, space = options.read_work(context), _space(vary or []) or None
    work.tell_assumed_sizes()
    ignored = signal.SIGINT, signal.SIG_IGN  # Ctrl-C is this process's to handle
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), signal.signal, ignored) as pool:
        found = tuning.tune(
            work.command,
            work.target,
            sizes=work.sizes,
            space=space,
            inputs=work.inputs,
            executor=pool,
            **work.parameters,
        )
    if as_json:
        summary = {"device": found.program.device, "unit": found.unit, "remembered": found.remembered}
        candidates = [dataclasses.asdict(candidate) for candidate in found.candidates]
        print(json.dumps(summary | {"parameters": found.parameters, "candidates": candidates}))
        return
    scale, unit = (1e6, "microseconds") if found.unit == "seconds" else (1, found.unit)
    measured = [candidate for candidate in found.candidates if candidate.cost is not None]
    print(f"{len(measured)} of {len(found.candidates)} candidates compiled and were right on {found.program.device}")
    print(f"{unit:>22}  parameters")
    for rank, candidate in enumerate(measured):
        if rank < _SHOWN or candidate is found.default:
            listed = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in candidate.parameters.items())
            print(f"{(candidate.cost or 0) * scale:22,.1f}  {listed or 'the defaults'}")
    for candidate in found.candidates:
        if candidate.problem.startswith("wrong") or (space and candidate.problem):
            print(f"with {candidate.parameters}: {candidate.problem}")
    why_not = (
        "the cache is not writable, or batch_invariant is set" if found.unit == "seconds" else "no GPU timed these"
    )
    print("The winner is remembered." if found.remembered else f"Nothing is remembered: {why_not}.")
