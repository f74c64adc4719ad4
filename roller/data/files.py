"""Dicts of Packed as safetensors files, and public MX checkpoints as they are."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from roller.data import safetensors
from roller.data.bits import byte_count
from roller.data.packed import Packed
from roller.data.safetensors import Entry
from roller.data.swizzle import as_packed
from roller.ops.errors import RollerError, unknown
from roller.ops.layout import Layout, integers
from roller.ops.types import BF8, E8M0, FP4, FP8, UINT8, DataType, storage_type

FORMAT_VERSION = 1
_KEY = "roller"
_SCALES_OF = {"blocks": "scales", "weight": "weight_scale", "weight_packed": "weight_scale"}  # by a name's ending


@dataclass(frozen=True)
class Description:
    """All of a Packed but its bytes."""

    shape: tuple[int, ...]
    dtype: DataType
    layout: Layout

    def entry(self) -> Entry:
        """How other readers see it: the padded matrices as stored, in bytes where the type is not a common one."""
        matrices = (1,) * (2 - len(self.shape)) + self.shape
        resolved = self.layout.resolve(self.dtype)
        rows, cols = resolved.stored_shape(*matrices[-2:])
        if cols % self.dtype.group:
            rows, cols = 1, resolved.size(*matrices[-2:])
        common = self.dtype.bits > 8 or self.dtype in (FP8, BF8) or not self.dtype.is_float
        shape = (*matrices[:-2], rows, cols if common else byte_count(cols, self.dtype))
        shape = shape[2 - len(self.shape) :] if len(self.shape) < 2 and rows == 1 else shape
        return Entry(self.dtype if common else UINT8, shape)

    def fits(self, found: Entry) -> bool:
        """Of an entry with the right number of bytes, which may have kept another tool's type and last axes."""
        own = self.entry()
        return found.dtype in (own.dtype, self.dtype) and found.shape[: len(own.shape[:-1])] == own.shape[:-1]


class Checkpoint:
    """An open file, whose tensors are read when asked for."""

    def __init__(self, file: BinaryIO, what: str) -> None:
        self._file = file
        self.entries, self.metadata = safetensors.read_header(file, what)
        recorded = self.metadata.pop(_KEY, None)
        self.tensors = {name: Description(e.shape, e.dtype, Layout()) for name, e in self.entries.items()}
        self.tensors |= _public_forms(self.tensors) if recorded is None else _read_descriptions(recorded, what)
        for name, tensor in self.tensors.items():
            if name not in self.entries or tensor.entry().nbytes != self.entries[name].nbytes:
                raise RollerError(f"{what} describes {name!r} as {tensor}, but does not hold that many bytes of it")
            if recorded is not None and not tensor.fits(found := self.entries[name]):
                raise RollerError(
                    f"{what} holds {name!r} as {found.dtype} of shape {found.shape}, but describes it as {tensor}: "
                    f"another tool has changed it; have that tool drop the metadata key {_KEY!r}"
                )

    def __getitem__(self, name: str) -> Packed:
        if name not in self.tensors:
            raise unknown("tensor", name, self.tensors)
        tensor = self.tensors[name]
        return Packed(safetensors.read_bytes(self._file, self.entries[name]), tensor.shape, tensor.dtype, tensor.layout)


@contextlib.contextmanager
def open_checkpoint(path: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    path = Path(os.path.expanduser(path))
    try:
        file = path.open("rb")
    except OSError as error:
        raise RollerError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield Checkpoint(file, str(path))


def load(path: str | os.PathLike[str], names: Iterable[str] | None = None) -> dict[str, Packed]:
    """The tensors of a safetensors file, or only those in `names`.

    In a file that Roller did not write, MXFP4 weights of gpt-oss and Quark become fp4, and their scales e8m0.
    """
    with open_checkpoint(path) as checkpoint:
        wanted = checkpoint.tensors if names is None else [names] if isinstance(names, str) else names
        return {name: checkpoint[name] for name in wanted}


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    """Writes Packed tensors, or plain arrays, with their types, shapes and layouts. The file is whole or unchanged."""
    if not isinstance(tensors, Mapping):
        raise RollerError(f"save takes a path and a dict of tensors by name, not {type(tensors).__name__}")
    packed = {name: as_packed(tensor, what=f"tensor {name!r}") for name, tensor in tensors.items()}
    described = {name: Description(p.shape, p.dtype, p.layout) for name, p in packed.items()}
    write(path, described, metadata or {}, packed.__getitem__)


def write(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Description],
    metadata: Mapping[str, str],
    make: Callable[[str], Packed],
    kept: Mapping[str, Entry] | None = None,
) -> None:
    """As `save`, calling `make` for one tensor at a time. Those in `kept` look to other readers as they did."""
    for name in tensors:
        if not isinstance(name, str) or name == safetensors.METADATA:
            raise RollerError(f"a tensor's name must be a string other than {safetensors.METADATA!r}, not {name!r}")
    if _KEY in metadata or not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise RollerError(f"metadata maps strings to strings, and the key {_KEY!r} is taken")
    layouts = {layout: i for i, layout in enumerate(dict.fromkeys(tensor.layout for tensor in tensors.values()))}
    recorded = {
        "version": FORMAT_VERSION,
        "layouts": [layout.to_dict() for layout in layouts],
        "tensors": {
            name: {"dtype": t.dtype.name, "shape": t.shape, "layout": layouts[t.layout]} for name, t in tensors.items()
        },
    }
    entries = {name: tensor.entry() for name, tensor in tensors.items()} | dict(kept or {})
    noted = {**metadata, _KEY: json.dumps(recorded)}
    safetensors.write(Path(os.path.expanduser(path)), entries, noted, lambda name: make(name).to("cpu").data)


def _read_descriptions(text: str, what: str) -> dict[str, Description]:
    try:
        recorded = json.loads(text)
        if recorded["version"] != FORMAT_VERSION:
            raise RollerError(f"it has format version {recorded['version']!r}, not {FORMAT_VERSION}: upgrade Roller")
        layouts = [Layout.from_dict(layout) for layout in recorded["layouts"]]
        return {
            name: Description(integers("a shape", t["shape"]), storage_type(t["dtype"]), layouts[t["layout"]])
            for name, t in recorded["tensors"].items()
        }
    except (RollerError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise RollerError(f"cannot read the types and layouts in {what}: {error}") from error


def _public_forms(tensors: Mapping[str, Description]) -> dict[str, Description]:
    """The true types of weights and scales that are stored as bytes, told by their names and shapes."""
    found = {}
    for name, weight in tensors.items():
        if name.endswith("blocks") and weight.dtype is UINT8 and weight.shape[2:][-1:] == (16,):  # even with no scales
            found[name] = replace(weight, shape=(*weight.shape[:-2], weight.shape[-2] * 32), dtype=FP4)
        for ending, scale_ending in _SCALES_OF.items():
            scale_name = name.removesuffix(ending) + scale_ending
            scales = tensors.get(scale_name) if name.endswith(ending) else None
            if scales is None or scales.dtype not in (UINT8, E8M0) or len(scales.shape) < 2:
                continue
            shape = (*scales.shape[:-1], scales.shape[-1] * 32)
            if weight.shape[: len(shape) - 1] != shape[:-1]:
                continue
            bits = 8 * weight.entry().nbytes / max(math.prod(shape), 1)
            if bits in (4, 6, 8):
                found[scale_name] = replace(scales, dtype=E8M0)
            if bits == 4 and weight.dtype is UINT8:  # six bits could be fp6 or bf6, so those stay raw bits
                found[name] = replace(weight, shape=shape, dtype=FP4)
    return found
