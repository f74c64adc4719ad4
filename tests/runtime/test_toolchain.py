import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from roller.lowering import toolchain
from roller.lowering.nvidia import assembler
from roller.ops.errors import RollerError

AMD = """
@table = internal unnamed_addr addrspace(4) constant [4 x i32] [i32 3, i32 1, i32 4, i32 {last}]
@tile = internal addrspace(3) global [256 x i32] poison
define amdgpu_kernel void @look_up(ptr addrspace(1) %out) {{
  %lane = call i32 @llvm.amdgcn.workitem.id.x()
  %from = getelementptr i32, ptr addrspace(4) @table, i32 %lane
  %value = load i32, ptr addrspace(4) %from
  %slot = getelementptr i32, ptr addrspace(3) @tile, i32 %lane
  store volatile i32 %value, ptr addrspace(3) %slot
  {extra}
  store i32 %value, ptr addrspace(1) %out
  ret void
}}
declare void @llvm.amdgcn.not.there()
"""

WGMMA = """
define ptx_kernel void @product(ptr addrspace(1) %out, i64 %a, i64 %b) "nvvm.reqntid"="128" {registers} {{
  call void asm sideeffect "setmaxnreg.inc.sync.aligned.u32 232; wgmma.fence.sync.aligned;", ""()
  %d = call {{float, float, float, float}} asm sideeffect
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{$0,$1,$2,$3}}, $4, $5, 0, 1, 1, 0, 0;",
    "=f,=f,=f,=f,l,l"(i64 %a, i64 %b)
  {between}
  call void asm sideeffect "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;", ""()
  %first = extractvalue {{float, float, float, float}} %d, 0
  store float %first, ptr addrspace(1) %out
  ret void
}}
declare i32 @vprintf(ptr, ptr)
"""


def amd(last=7, extra="", processor="gfx950", **options):
    return toolchain.assemble(AMD.format(last=last, extra=extra), "look_up", processor, **options)


def table_ends_with(last):
    return f".long\t{last}" in amd(last).assembly


def test_an_amd_kernel_has_a_listing_stats_and_a_shared_object():
    binary = amd()
    assert ".amdhsa_kernel look_up" in binary.assembly
    assert binary.stats["lds_bytes"] == 1024
    assert binary.stats["spills"] == 0
    assert min(binary.stats[name] for name in ("vgprs", "sgprs", "occupancy")) > 0
    assert binary.code_object[:4] == b"\x7fELF"
    assert binary.code_object[16] == 3  # ET_DYN
    assert amd(eager=True).code_object == binary.code_object


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ("%x = add i32 %missing, 1", "undefined value"),
        ("call void @llvm.amdgcn.not.there()", "no intrinsic llvm.amdgcn.not.there"),
        ("call void @llvm.amdgcn.s.wait.asynccnt(i16 0)", "Cannot select"),  # aborts the worker
    ],
)
def test_llvm_failures_are_errors_and_the_next_compile_works(extra, complaint):
    with pytest.raises(RollerError, match=complaint):
        amd(extra=extra)
    assert table_ends_with(9)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_processes_get_their_own_answers():
    assert table_ends_with(99)
    with multiprocessing.get_context("fork").Pool(1) as processes, ThreadPoolExecutor(2) as threads:
        forked = processes.map_async(table_ends_with, range(100, 110))
        assert all(threads.map(table_ends_with, range(200, 210)))
        assert all(forked.get(60))


def test_a_script_needs_no_main_guard(tmp_path):
    ir = AMD.format(last=5, extra="")
    script = tmp_path / "script.py"
    script.write_text(f"from roller.lowering.toolchain import *\nprint(assemble({ir!r}, 'look_up', 'gfx942').symbol)")
    done = subprocess.run([sys.executable, "-Werror", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("look_up\n", "")


def test_roller_llvm_must_hold_the_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLER_LLVM", str(tmp_path))
    with pytest.raises(RollerError, match="holds no llc"):
        amd()


@pytest.mark.oracle
def test_roller_llvm_compiles_with_the_users_tools(monkeypatch):
    ours = toolchain.identity("gfx950"), amd().stats
    monkeypatch.setenv("ROLLER_LLVM", "/usr/lib/llvm-22/bin")
    theirs = amd()
    assert toolchain.identity("gfx950") != ours[0]
    assert theirs.stats == ours[1]
    assert theirs.code_object[16] == 3


def nvidia(registers='"nvvm.maxnreg"="168"', between=""):
    if not assembler.ptxas():
        pytest.skip("needs the cuda extra")
    return toolchain.assemble(WGMMA.format(registers=registers, between=between), "product", "sm_90a")


def test_ptx_is_assembled_with_no_gpu():
    binary = nvidia()
    assert ".target sm_90a" in binary.assembly
    assert binary.code_object[:4] == b"\x7fELF"
    assert binary.stats["registers"] == 168
    assert not any(binary.stats[name] for name in ("spills", "serialized_wgmma", "ignored_setmaxnreg"))


def test_the_assemblers_warnings_reach_the_stats():
    assert nvidia(registers="").stats["ignored_setmaxnreg"]
    early_read = "%e = extractvalue {float, float, float, float} %d, 1\nstore volatile float %e, ptr addrspace(1) %out"
    assert nvidia(between=early_read).stats["injected_wgmma_waits"]
    assert nvidia(between="call i32 @vprintf(ptr null, ptr null)").stats["serialized_wgmma"]


def test_bad_ptx_is_an_error_with_the_assemblers_words():
    with pytest.raises(RollerError, match="no_such"):
        nvidia(between='call void asm sideeffect "no_such.u32 0;", ""()')
