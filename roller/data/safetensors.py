"""The safetensors container, read and written one tensor at a time, whatever the type."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from roller.data.bits import Bytes
from roller.ops.errors import RollerError
from roller.ops.types import DataType, storage_type

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA = "__metadata__"
TYPES = {
    code: storage_type(name)
    for code, name in {
        **{"F64": "float64", "F32": "fp32", "F16": "fp16", "BF16": "bf16", "BOOL": "bool"},
        **{"F8_E4M3": "fp8", "F8_E5M2": "bf8", "F8_E4M3FNUZ": "fp8_fnuz", "F8_E5M2FNUZ": "bf8_fnuz", "F8_E8M0": "e8m0"},
        **{"F6_E2M3": "fp6", "F6_E3M2": "bf6", "F4": "fp4"},
        **{f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    }.items()
}
_CODES = {dtype: code for code, dtype in TYPES.items()}
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a NumPy .npy file",
    b"{": "JSON, such as the index of a sharded checkpoint: name one of its files",
    b"GGUF": "a GGUF file",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}


@dataclass(frozen=True)
class Entry:
    """A tensor as the container describes it."""

    dtype: DataType
    shape: tuple[int, ...]
    start: int = 0  # in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8


def read_header(file: BinaryIO, what: str) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors and the metadata, once it is sure that the file holds all their bytes."""
    size, head = os.fstat(file.fileno()).st_size, file.read(32)
    length = int.from_bytes(head[:8], "little")
    if head[8:9] != b"{" or length > MAX_HEADER_BYTES:
        kinds = [kind for magic, kind in _OTHER_FILES.items() if head.startswith(magic)]
        cause = f"it is {kinds[0]}" if kinds else f"it has only {size} bytes" if size < 9 else "it has no header"
        raise RollerError(f"{what} is not a safetensors file: {cause}")
    _require_whole(what, size, 8 + length)
    file.seek(8)
    try:
        header = json.loads(file.read(length))
        metadata = dict(header.pop(METADATA, None) or {})
        entries = {name: _entry(name, record, 8 + length) for name, record in header.items()}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise RollerError(f"{what} has a damaged safetensors header: {error}") from None
    _require_whole(what, size, max((entry.start + entry.nbytes for entry in entries.values()), default=0))
    return entries, metadata


def _require_whole(what: str, size: int, needed: int) -> None:
    if size < needed:
        raise RollerError(f"{what} is cut short: it has {size} bytes and needs {needed}; copy or download it again")


def _entry(name: str, record: Mapping[str, Any], data_start: int) -> Entry:
    if record["dtype"] not in TYPES:
        raise RollerError(f"tensor {name!r} has the unknown type {record['dtype']!r}; known are {', '.join(TYPES)}")
    start, stop = record["data_offsets"]
    if not all(isinstance(number, int) and number >= 0 for number in (start, stop, *record["shape"])):
        raise ValueError(f"tensor {name!r} has a shape or offsets that are not whole numbers")
    entry = Entry(TYPES[record["dtype"]], tuple(record["shape"]), data_start + start)
    if entry.nbytes != stop - start:
        raise ValueError(f"tensor {name!r} of shape {entry.shape} takes {entry.nbytes} bytes, not {stop - start}")
    return entry


def read_bytes(file: BinaryIO, entry: Entry) -> Bytes:
    file.seek(entry.start)
    return np.fromfile(file, np.uint8, entry.nbytes)


def write(
    path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str], bytes_of: Callable[[str], Bytes]
) -> None:
    """Writes the file beside `path` and renames it when whole, so a failure leaves what was there."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise RollerError(f"cannot write {path}: it is a folder, a pipe or a device, not a file")
    names = sorted(entries, key=lambda name: -entries[name].dtype.bits)  # keeps every tensor aligned
    header: dict[str, Any] = {METADATA: dict(metadata)}
    start = 0
    for name in names:
        entry = entries[name]
        span = [start, start := start + entry.nbytes]
        header[name] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    unfinished = path.parent / f".{secrets.token_hex(8)}.part"
    try:
        with unfinished.open("xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                file.write(bytes_of(name).data)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
    except OSError as error:
        raise RollerError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if unfinished.exists():
            unfinished.unlink()
