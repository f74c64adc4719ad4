"""From LLVM IR to a loadable kernel: an AMD code object, or PTX and its cubin."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

from roller.lowering import llvm_process
from roller.lowering.amd import linker
from roller.lowering.amd.listing import instruction_mix, main_loop
from roller.lowering.llvm_process import Request
from roller.lowering.nvidia import assembler
from roller.lowering.variant import Binary
from roller.ops.errors import RollerError

FINAL = "; needs no IR passes"  # as a module's first line: they would only take time, and undo its forms
_AMD_STATS = {
    "vgprs": r"; NumVgprs: (\d+)",
    "agprs": r"; NumAgprs: (\d+)",
    "sgprs": r"\.sgpr_count: +(\d+)",
    "spills": r"\.[sv]gpr_spill_count: +(\d+)",  # registers, scalar and vector together
    "scratch_bytes": r"\.private_segment_fixed_size: +(\d+)",
    "lds_bytes": r"\.group_segment_fixed_size: +(\d+)",
    "occupancy": r"; Occupancy: (\d+)",  # waves for each SIMD
}
# LLVM turns an intrinsic that it does not know into a call of an undefined function.
_UNKNOWN_INTRINSIC = re.compile(r"\b(llvm\.[\w.]+)@(?:gotpcrel|rel)|\.extern \.func[^;]*?\b(llvm[._$][\w.$]+)")


def _request(llvm_ir: str, processor: str, optimization: int, as_object: bool = False) -> Request:
    optimization *= not llvm_ir.startswith(FINAL)
    if processor.startswith("gfx"):
        return Request(llvm_ir, "amdgcn-amd-amdhsa", processor, "", optimization, as_object)
    return Request(llvm_ir, "nvptx64-nvidia-cuda", processor, "+ptx87", optimization, as_object)


def _listing(llvm_ir: str, processor: str, optimization: int) -> str:
    listing = llvm_process.generate(_request(llvm_ir, processor, optimization)).decode()
    if "llvm" in listing and (call := _UNKNOWN_INTRINSIC.search(listing)):
        raise RollerError(f"LLVM has no intrinsic {call[1] or call[2]} for {processor}")
    return listing


def amd_code_object(llvm_ir: str, processor: str, optimization: int = 2) -> bytes:
    return linker.link(llvm_process.generate(_request(llvm_ir, processor, optimization, as_object=True)))


def assemble(llvm_ir: str, symbol: str, processor: str, optimization: int = 2, *, eager: bool = False) -> Binary:
    """Compiles a module that holds one kernel. `optimization` is the level of the IR pipeline; 0 skips it.

    An AMD code object costs a second code generation, which the emulator has no use for. It is made on first use
    or, with `eager`, beside the listing.
    """
    if not processor.startswith("gfx"):
        ptx = _listing(llvm_ir, processor, optimization)
        cubin, stats = assembler.assemble(ptx, processor)
        return Binary(symbol, llvm_ir, ptx, functools.partial(bytes, cubin), stats)
    make_code_object = functools.partial(amd_code_object, llvm_ir, processor, optimization)
    with ThreadPoolExecutor(1) as beside:
        early = beside.submit(make_code_object) if eager else None
        listing = _listing(llvm_ir, processor, optimization)
    epilogue = listing[listing.rfind(".end_amdhsa_kernel") :]
    stats = {name: sum(map(int, re.findall(pattern, epilogue))) for name, pattern in _AMD_STATS.items()}
    stats |= {f"loop_{kind}": number for kind, number in instruction_mix(main_loop(listing)).items()}
    return Binary(
        symbol, llvm_ir, listing, functools.partial(bytes, early.result()) if early else make_code_object, stats
    )


def identity(processor: str) -> str:
    """Names the tools that `assemble` would use now: other tools may give other code."""
    import llvmlite

    tool = llvm_process.users_tool("llc") if processor.startswith("gfx") else assembler.ptxas()
    return f"llvmlite {llvmlite.__version__}" + (f", {tool.resolve()} of {tool.stat().st_mtime_ns}" if tool else "")
