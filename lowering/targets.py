"""Every target, by name."""

from roller.lowering.amd.tables import AMD_TARGETS
from roller.lowering.nvidia.tables import SM_90A
from roller.lowering.target import Target
from roller.ops.errors import unknown

TARGETS: dict[str, Target] = {entry.name: entry for entry in (*AMD_TARGETS, SM_90A)}


def target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise unknown("target", name, TARGETS)
    return TARGETS[name]
