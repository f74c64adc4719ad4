"""Says in words what a variant does, and why."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from roller.lowering.job import Apply, reads_of
from roller.lowering.shared import places

if TYPE_CHECKING:
    from roller.lowering.compiler import Kernel, Variant


def explain(variant: "Variant") -> str:
    lines = [f"{len(variant.kernels)} launch{'es' * (len(variant.kernels) > 1)} on {variant.target.name}"]
    for kernel in variant.kernels:
        lines += ["", f"{kernel.binary.symbol}: {_names(kernel.reads)} -> {_names(kernel.writes)}"]
        lines += [f"  {line}" for line in _reasons(kernel)]
    return "\n".join(lines)


def _names(names: tuple[str, ...]) -> str:
    return ", ".join(f"({name[1:]})" if name.startswith("\0") else repr(name) for name in names) or "nothing"


def _reasons(kernel: "Kernel") -> Iterator[str]:
    graph = kernel.graph
    tile = " x ".join(str(graph.tile(axis)) for axis in "mnk" if axis in dict(graph.job.sizes))
    if graph.job.products:
        yield f"instruction {kernel.instruction}: the fastest that holds both operands exactly"
        for side in "ab":
            value = getattr(graph.job.products[0], side)
            if isinstance(value, Apply):
                how = (
                    "its scales are folded in, relative to each line's top one"
                    if value.op == "fold"
                    else "the unit cannot take it as stored"
                )
                yield f"{side.upper()} goes from {reads_of(value)[0].dtype} to {value.dtype} in the kernel: {how}"
        if graph.job.products[0].factor:
            yield "the scales of long blocks are applied to each step's sums: scaled elements would need an fp32 unit"
        if graph.parameters.swap_operands:
            why = (
                "only its rows can come from registers, and its columns may be few"
                if graph.producer_waves
                else "a lane then holds neighbours of the output"
            )
            yield f"B gives the instruction's rows: {why}"
        yield f"tile {tile}: of those that fit the parameters given, the model rates it fastest for these sizes"
    else:
        yield f"tile {tile or 1}: whole lines of each tensor"
    if graph.shared:
        stages = graph.parameters.number("stages")
        yield f"{stages} stage{'s' * (stages > 1)} in {places(graph.shared)[1]} bytes of shared memory"
    yield from (f"{name!r} moves by: {path}" for name, path in kernel.paths.items())
    if others := [other.job.name for other in kernel.graphs[1:] if other.job.guard != 1]:
        yield f"flags on the device, set by the scales' spread, pick between this code and {', '.join(others)}"
    yield f"parameters: {', '.join(f'{name}={value!r}' for name, value in kernel.parameters.items())}"
