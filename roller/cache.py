"""Compiled kernels on disk, shared between processes.

An entry is a file of plain bytes behind their SHA-256. It is renamed into place when whole, so there are no locks to
abandon; a damaged entry is a miss. A kernel's key is its IR and the identity of the tools.
"""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

from roller.lowering import llvm_process, toolchain
from roller.lowering.amd import linker
from roller.lowering.nvidia import assembler
from roller.lowering.variant import Binary
from roller.ops.errors import RollerError

FORMAT_VERSION = 1
DEFAULT_LIMIT_MB = 1024
_DIGEST_BYTES = 32
_written_since_pruning: dict[Path, int] = {}


def folder() -> Path:
    return _folder_in(os.environ.get("ROLLER_CACHE_DIR"))


@functools.lru_cache(16)
def _folder_in(chosen: str | None) -> Path:
    root = chosen or platformdirs.user_cache_dir("roller", appauthor=False)
    return Path(os.path.expanduser(root)).absolute() / f"roller-v{FORMAT_VERSION}"


def limit_bytes() -> int:
    written = os.environ.get("ROLLER_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not written.isdecimal():
        raise RollerError(f"ROLLER_CACHE_MB must be a whole number of megabytes (0 writes nothing), not {written!r}")
    return int(written) << 20


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def key_of_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def read(name: str) -> bytes | None:
    path = folder() / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(name, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # pruning takes the least recently used
    return payload


def write(name: str, payload: bytes) -> bool:
    """Returns whether it was stored."""
    place, limit = folder(), limit_bytes()
    if len(payload) > limit:
        return False
    unfinished = place / f"{name}.{secrets.token_hex(8)}.part"  # not a tempfile, which only its owner could read
    try:
        place.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_bytes(_digest(name, payload) + payload)
            unfinished.replace(place / name)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        advice = "kernels and tunings will not be kept; set ROLLER_CACHE_DIR to a folder with room"
        warnings.warn(f"Roller cannot write its cache in {place} ({error.strerror}): {advice}", stacklevel=1)
        return False
    _written_since_pruning[place] = _written_since_pruning.get(place, limit) + len(payload)
    if _written_since_pruning[place] > limit // 8:
        _written_since_pruning[place] = 0
        prune(limit - limit // 8)
    return True


def entries() -> list[tuple[float, int, Path]]:
    """Each file's time of last use, size and path, oldest first."""
    found = []
    for path in folder().glob("*"):
        with contextlib.suppress(OSError):  # another process may be pruning
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def prune(keep_bytes: int = 0) -> None:
    """Removes the least recently used entries until the rest fit."""
    found = entries()
    excess = sum(size for _, size, _ in found) - keep_bytes
    for _, size, path in found:
        if excess <= 0 and keep_bytes:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size


def _remembered(name: str, make: Callable[[], bytes]) -> bytes:
    if (payload := read(name)) is None:
        write(name, payload := make())
    return payload


@functools.cache
def _our_tools() -> str:
    sources = [Path(str(module.__file__)) for module in (toolchain, llvm_process, linker, assembler)]
    return key_of_files([*sources, sources[0].with_name("llvm_worker.py")])


def assemble(llvm_ir: str, symbol: str, processor: str, *, eager: bool = False) -> Binary:
    """`toolchain.assemble`, through the cache."""
    name = key(llvm_ir, symbol, processor, toolchain.identity(processor), _our_tools())
    compiled = functools.cache(lambda: toolchain.assemble(llvm_ir, symbol, processor, eager=eager))

    def listing() -> bytes:
        binary = compiled()
        if eager or not processor.startswith("gfx"):
            write(f"{name}.object", binary.code_object)
        return json.dumps([binary.assembly, dict(binary.stats)]).encode()

    def code_object() -> bytes:
        if processor.startswith("gfx"):
            return _remembered(f"{name}.object", lambda: toolchain.amd_code_object(llvm_ir, processor))
        return _remembered(f"{name}.object", lambda: compiled().code_object)

    assembly, stats = json.loads(_remembered(f"{name}.listing", listing))
    return Binary(symbol, llvm_ir, assembly, code_object, stats)
