"""PTX to cubin with ptxas, which needs no GPU and no driver.

nvJitLink will not do: it compiles for separate linking, and so drops `setmaxnreg`.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from roller.ops.errors import RollerError

_LOGGED_NUMBERS = {
    "registers": r"Used (\d+) registers",
    "spill_bytes": r"(\d+) bytes spill stores",
    "stack_bytes": r"(\d+) bytes stack frame",
    "static_shared_bytes": r"(\d+) bytes smem",
}
_LOGGED_WARNINGS = {
    "serialized_wgmma": r"wgmma.mma_async instructions are serialized",
    "ignored_setmaxnreg": r"'setmaxnreg' ignored",
    "injected_wgmma_waits": r"is injected in around line",
}


@functools.cache
def ptxas() -> Path | None:
    """The assembler of the `cuda` extra, else that of a CUDA toolkit."""
    folders = [f"{folder}/nvidia/cu13/bin" for folder in sys.path if folder]
    folders += [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    found = shutil.which("ptxas", path=os.pathsep.join(folders))
    return Path(found) if found else None


def assemble_with_log(ptx: str, processor: str) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory(prefix="roller-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [str(ptxas()), "--verbose", f"--gpu-name={processor}", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RollerError(f"{ptxas()} refused the kernel: {done.stderr[:4000]}")
        return Path(folder, "kernel.cubin").read_bytes(), done.stdout + done.stderr


def assemble(ptx: str, processor: str) -> tuple[bytes, dict[str, int]]:
    """The cubin and what the assembler reports of it. Both are empty where there is no ptxas."""
    if ptxas() is None:
        return b"", {}
    cubin, log = assemble_with_log(ptx, processor)
    stats = {name: max(map(int, re.findall(pattern, log)), default=0) for name, pattern in _LOGGED_NUMBERS.items()}
    stats |= {name: len(re.findall(pattern, log)) for name, pattern in _LOGGED_WARNINGS.items()}
    return cubin, stats | {"spills": -(-stats["spill_bytes"] // 4)}
