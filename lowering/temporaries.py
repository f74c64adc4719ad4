"""The memory that a variant's jobs leave values in for one another."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from roller.lowering.job import Workspace
from roller.lowering.planning import Stage
from roller.lowering.variant import Launch, Pointer, Temporary, TensorMap
from roller.ops.expr import ceil_div, maximum


def shared_names(stages: Iterable[Stage]) -> dict[str, str]:
    """The Temporary that holds each job's workspaces. Only one job of a choice runs, so they take the same ones."""
    choices = (choice for stage in stages for choice in stage)
    alike = (same for choice in choices for same in zip(*(job.workspaces for job in choice), strict=True))
    return {workspace.memory.name: same[0].memory.name for same in alike for workspace in same}


def renamed(launch: Launch, names: Mapping[str, str]) -> Launch:
    arguments = (
        replace(x, tensor=names.get(x.tensor, x.tensor)) if isinstance(x, Pointer | TensorMap) else x
        for x in launch.arguments
    )
    return replace(launch, arguments=tuple(arguments))


def temporaries(workspaces: Iterable[Workspace], names: Mapping[str, str]) -> tuple[Temporary, ...]:
    found: dict[str, Temporary] = {}
    for workspace in workspaces:
        memory = workspace.memory
        name = names.get(memory.name, memory.name)
        size_bytes = ceil_div(memory.batch_stride * workspace.batches * memory.dtype.bits, 8)
        largest = maximum(size_bytes, found[name].size_bytes) if name in found else size_bytes
        found[name] = Temporary(name, largest, workspace.zeroed)
    return tuple(found.values())
