"""Runs LLVM outside this process: in kept-alive workers, or as the tools of the folder that ROLLER_LLVM names."""

import atexit
import contextlib
import importlib.util
import marshal
import os
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import NamedTuple

from roller.ops.errors import RollerError

_REQUESTS_PER_WORKER = 500  # LLVM leaks a little with each


class Request(NamedTuple):
    llvm_ir: str
    triple: str
    processor: str
    features: str
    optimization: int  # of the IR pipeline; 0 skips it
    as_object: bool


def _failure(request: Request, message: str) -> RollerError:
    return RollerError(f"LLVM could not compile the kernel for {request.processor}: {message.strip()[:4000]}")


class _Worker:
    def __init__(self) -> None:
        llvmlite = importlib.util.find_spec("llvmlite")
        if llvmlite is None or llvmlite.origin is None:
            raise RollerError("compiling needs llvmlite: pip install llvmlite")
        script = Path(__file__).with_name("llvm_worker.py")
        self.served = 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, Path(llvmlite.origin).parents[1]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Request) -> bytes | str:
        """The generated code, or LLVM's complaint."""
        assert self._process.stdin and self._process.stdout
        self.served += 1
        log_start = self._log.seek(0, os.SEEK_END)
        try:
            marshal.dump(tuple(request), self._process.stdin)
            self._process.stdin.flush()
            reply: bytes | str = marshal.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            self._log.seek(log_start)
            return self._log.read().decode(errors="replace") or f"its process ended with status {status}"
        return reply

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process, self._log:
            pass


# One worker serves one thread at a time; a deque's pop and append need no lock that a fork could leave held.
_idle: deque[_Worker] = deque()
_inherited: list[_Worker] = []


def _disown_workers() -> None:
    """After a fork the workers are still the parent's: never talk to them, and never collect them."""
    _inherited.extend(_idle)
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)


@atexit.register
def _stop_workers() -> None:
    while _idle:
        _idle.pop().stop()


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while not (worker := _idle.pop()).alive:
            worker.stop()
        return worker
    return _Worker()


def warm_up() -> None:
    """Starts a worker if none waits, so that LLVM loads while the caller lowers its graph."""
    if not _idle:
        _idle.append(_Worker())


def _in_worker(request: Request) -> bytes:
    worker = _take_worker()
    try:
        reply = worker.ask(request)
    except BaseException:  # interrupted: its next reply would answer the wrong request
        worker.stop()
        raise
    if worker.alive and worker.served < _REQUESTS_PER_WORKER:
        _idle.append(worker)
    else:
        worker.stop()
    if isinstance(reply, str):
        raise _failure(request, reply)
    return reply


def users_tool(name: str) -> Path | None:
    """A tool of the LLVM that the user chose with ROLLER_LLVM, or None if they chose none."""
    folder = os.environ.get("ROLLER_LLVM")
    if not folder:
        return None
    if not (tool := Path(folder) / name).is_file():
        raise RollerError(f"ROLLER_LLVM={folder} holds no {name}: name LLVM's bin folder, such as /opt/rocm/llvm/bin")
    return tool


def _in_users_llvm(request: Request) -> bytes:
    machine = [f"-mtriple={request.triple}", f"-mcpu={request.processor}", f"-mattr={request.features}"]
    output = ["-relocation-model=pic", f"-filetype={'obj' if request.as_object else 'asm'}"]
    steps = [("opt", [f"-O{request.optimization}"])] if request.optimization else []
    code = request.llvm_ir.encode()
    for name, options in [*steps, ("llc", [f"-O{max(request.optimization, 2)}", *output])]:
        command = [str(users_tool(name)), *machine, *options, "-o", "-"]
        done = subprocess.run(command, input=code, capture_output=True, check=False)
        if done.returncode:
            raise _failure(request, done.stderr.decode(errors="replace"))
        code = done.stdout
    return code


def generate(request: Request) -> bytes:
    """The listing or relocatable object for a module of IR. The same IR always gives the same instructions."""
    if request.triple.startswith("amdgcn") and users_tool("llc"):
        return _in_users_llvm(request)
    return _in_worker(request)
