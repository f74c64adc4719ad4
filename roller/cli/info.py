"""`roller info`."""

import json
import platform
from typing import Annotated

import typer

from roller.cli import options


def info(
    clear_cache: Annotated[bool, typer.Option("--clear-cache", help="Remove cached kernels and tunings.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the GPUs, runtimes, targets and cache that were found."""
    import roller
    from roller import cache
    from roller.lowering import targets, toolchain
    from roller.lowering.nvidia import assembler
    from roller.runtime import devices

    if clear_cache:
        cache.prune()
        if left := cache.entries():
            raise roller.RollerError(f"{len(left)} files are left in {cache.folder()}: is it read-only, or in use?")
    present, entries = [gpu.target for gpu in devices.gpus()], cache.entries()
    size = sum(size for _, size, _ in entries)
    sections: dict[str, dict[str, object]] = {
        "versions": {"roller": roller.__version__, "python": platform.python_version()},
        "gpus": {f"{gpu.vendor} {gpu.index}": f"{gpu}, {gpu.units} compute units" for gpu in devices.gpus()},
        "runtimes": {
            runtime: "working" if devices.gpus(vendor) else devices.why_no_gpu(vendor)
            for vendor, runtime in devices.RUNTIMES.items()
        },
        "tools": {"llvm": toolchain.identity(devices.EMULATED_BY_DEFAULT), "ptxas": assembler.ptxas() or "not found"},
        "targets": {
            name: ("on a GPU" if name in present else "emulated" if target.vendor == "amd" else "compile only")
            + ", experimental" * target.experimental
            + ", the default" * (name == devices.default_target())
            for name, target in targets.TARGETS.items()
        },
        "cache": {"folder": cache.folder(), "files": len(entries), "bytes": size, "limit_bytes": cache.limit_bytes()},
    }
    if as_json:
        print(json.dumps(sections, default=str))
        return
    for title, rows in sections.items():
        print(title, *([f"{name:12} {value}" for name, value in rows.items()] or ["none"]), sep="\n  ")
