"""Which GPUs this machine has."""

import functools
import importlib
import os

from roller.ops.errors import RollerError
from roller.runtime.gpu import DeviceError, Gpu

RUNTIMES = {"amd": "hip", "nvidia": "cuda"}
EMULATED_BY_DEFAULT = "gfx950"


@functools.cache
def _search(vendor: str) -> tuple[tuple[Gpu, ...], str]:
    if os.environ.get("ROLLER_EMULATE", "0") not in ("", "0"):
        return (), "ROLLER_EMULATE is set"
    try:
        return tuple(importlib.import_module(f"roller.runtime.{RUNTIMES[vendor]}").find()), "its driver lists no GPU"
    except DeviceError as error:
        return (), str(error)


def gpus(vendor: str | None = None) -> list[Gpu]:
    """The GPUs present, of one vendor ("amd" or "nvidia") or of both. The search is made once and never raises."""
    return [gpu for each in ([vendor] if vendor else RUNTIMES) for gpu in _search(each)[0]]


def why_no_gpu(vendor: str) -> str:
    found, reason = _search(vendor)
    return f"this machine has {', '.join(map(str, found))}" if found else reason


def gpu_at(vendor: str, index: int) -> Gpu:
    """The GPU that holds a device array."""
    if index >= len(found := gpus(vendor)):
        raise RollerError(f"an array is on {vendor} GPU {index}, which Roller cannot reach: {why_no_gpu(vendor)}")
    return found[index]


def default_target() -> str:
    """That of this machine's first GPU that Roller supports; else one to emulate."""
    from roller.lowering.targets import TARGETS

    return next((gpu.target for gpu in gpus() if gpu.target in TARGETS), EMULATED_BY_DEFAULT)
