"""Compiles generated LLVM IR for this CPU, in this process."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

COMPILED_FROM = 1 << 19  # elements; below this, compiling costs more than it saves
_LOCK = threading.Lock()
_BYTES_A_THREAD = 1 << 23
_MOST_THREADS = 16


def in_parallel(work: Callable[[Any], None], pieces: Sequence[Any], total_bytes: int) -> None:
    """Calls `work` on each piece, with as many threads as the size is worth."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MOST_THREADS, len(pieces), total_bytes // _BYTES_A_THREAD)
    if threads < 2:
        for piece in pieces:
            work(piece)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, pieces))


def compile_function(arguments: Sequence[str], body: Iterable[str]) -> Callable[..., None]:
    """A function of 64-bit integers and pointers. It runs without the GIL."""
    import llvmlite.binding as llvm

    ir = "\n".join([f"define void @run({', '.join(arguments)}) {{", *body, "ret void }"])
    with _LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(ir), machine)
        engine.finalize_object()
        function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(engine.get_function_address("run"))
    function.engine = engine  # the code lives as long as its engine
    return function  # type: ignore[no-any-return]


def loop(name: str, count: str, body: Iterable[str]) -> list[str]:
    """IR that runs `body` with %`name` from 0 to `count` - 1. `count` must be at least 1."""
    return [
        f"br label %{name}.enter",
        f"{name}.enter: br label %{name}.body",
        f"{name}.body: %{name} = phi i64 [0, %{name}.enter], [%{name}.next, %{name}.latch]",
        *body,
        f"br label %{name}.latch",
        f"{name}.latch: %{name}.next = add i64 %{name}, 1",
        f"%{name}.more = icmp slt i64 %{name}.next, {count}",
        f"br i1 %{name}.more, label %{name}.body, label %{name}.done",
        f"{name}.done:",
    ]


def shuffle(result: str, vector: str, first: str, second: str, lanes: Iterable[int]) -> str:
    picked = [f"i32 {lane}" for lane in lanes]
    return f"{result} = shufflevector {vector} {first}, {vector} {second}, <{len(picked)} x i32> <{', '.join(picked)}>"
