"""`roller gemm`."""

import json
import math
from typing import Annotated, Any

import typer

from roller.cli import options


def _run(work: options.Work, seed: int, bench: bool, emulate: bool, distinct: bool, report: dict[str, Any]) -> None:
    """Fills in the report as it goes, so that a refusal still leaves what was known."""
    import numpy as np

    from roller.ops.errors import RollerError
    from roller.program import compile
    from roller.runtime import Gpu
    from roller.trial import Trial

    assert work.problem
    program = compile(work.command, work.target, sizes=work.sizes, emulate=emulate, **work.parameters)
    chosen = program.parameters
    report.update(
        device=program.device,
        tile=[chosen.get(f"mac_{axis}") for axis in "mnk"],
        instruction=program.variant.main.instruction,
        paths=program.variant.main.paths,
        parameters=chosen,
        kernels=[kernel.binary.symbol for kernel in program.kernels],
    )
    if bench and not isinstance(program.device_for(None), Gpu):
        raise RollerError(f"--bench needs a real GPU, and this would run on {program.device}")
    trial, program.guard_bytes = Trial(program, seed, work.inputs, distinct), 256
    report["inputs"] = "repeated" if trial.repeats else "distinct"
    result = program(**trial.arguments)
    error, complaints = trial.judge(result, program.variant.unit)
    # The emulator checks that a call leaves its scratch zero, so there one repeat says as much as a hundred.
    repeats = work.problem.num_iters if isinstance(program.home, Gpu) else min(work.problem.num_iters, 2)
    if any(np.asarray(program(**trial.arguments)).tobytes() != np.asarray(result).tobytes() for _ in range(1, repeats)):
        complaints.append("a repeated launch gave other bits")
    report.update(ok=not complaints, error=error if math.isfinite(error) else None, stats=program.stats)
    report.update(message="\n".join(complaints) or None)
    if bench and not complaints:
        seconds = program.time(**trial.arguments)
        report.update(microseconds=seconds * 1e6, tflops=work.problem.operations / (seconds or math.inf) / 1e12)


def _print(work: options.Work, report: dict[str, Any]) -> None:
    from roller.testing.repeats import DISTINCT

    cmd = work.command
    print("GEMM       ", " x ".join(map(str, work.sizes.values())))
    for name in cmd.tensors:
        if work.inputs.get(name, True) is not None:
            print(f"  {name:9}", f"{cmd.dtype(name)}, {cmd.layout(name)}")
    print("ran on     ", report["device"])
    print("kernel     ", " x ".join(map(str, report["tile"])), "tiles,", report["instruction"])
    print("paths      ", ", ".join(f"{name}: {path}" for name, path in report["paths"].items()))
    if "tflops" in report:
        print("time       ", f"{report['microseconds']:.1f} us, {report['tflops']:.1f} TFLOP/s")
    error = "not finite" if report["error"] is None else f"{report['error']:.1e}"
    verdict = "passed: every element is within its bound" if report["ok"] else f"FAILED\n{report['message']}"
    repeated = f"{DISTINCT} distinct rows and columns at most, repeated in shuffled order (--distinct repeats none)"
    print("inputs     ", "seeded,", repeated if report["inputs"] == "repeated" else "all rows and columns distinct")
    print("error      ", error, "relative to float64")
    print("check      ", verdict)


def gemm(
    context: typer.Context,
    seed: Annotated[int, typer.Option(min=0, help="Of the random inputs.")] = 0,
    bench: Annotated[bool, typer.Option("--bench", help="Also time it, on a real GPU.")] = False,
    emulate: Annotated[bool, typer.Option("--emulate", help="Use the emulator even if there is such a GPU.")] = False,
    distinct: Annotated[bool, typer.Option("--distinct", help="Repeat no row or column of large inputs.")] = False,
    as_json: options.Json = False,
) -> None:
    """Generate a GEMM, run it and check every element.

    Any field of GEMMProblem and any kernel parameter is an option too: --type-d bf16 --beta 1 --mac-m 128.
    """
    from roller.ops.errors import RollerError

    report: dict[str, Any] = dict.fromkeys(("ok", "device", "error", "message", "tile", "instruction", "paths"))
    report["ok"] = False
    try:
        work = options.read_work(context)
        report["sizes"] = work.sizes
        _run(work, seed, bench, emulate, distinct, report)
    except (RollerError, OSError, MemoryError) as error:
        report.update(ok=False, message=str(error))
        raise
    finally:
        if as_json:
            print(json.dumps(report, default=str))
    if not as_json:
        _print(work, report)
    raise typer.Exit(0 if report["ok"] else 1)
