"""Ways to run a few lines of assembly, or of LLVM IR, on the emulator."""

import struct

import numpy as np

from roller import emulator
from roller.lowering import toolchain

TARGETS = ("gfx950", "gfx942", "gfx90a", "gfx1201", "gfx1250")


def lanes_of(target):
    return 32 if target.startswith("gfx12") else 64


def from_assembly(body, target="gfx950", lds=1024):
    """A kernel whose s[0:1] points at its arguments. On gfx9, s2 is the workgroup's number."""
    return emulator.parse(f"""
        .amdgcn_target "amdgcn-amd-amdhsa--{target}"
        {body}
        s_endpgm
        .amdhsa_kernel test
            .amdhsa_group_segment_fixed_size {lds}
            .amdhsa_user_sgpr_count 2
            .amdhsa_user_sgpr_kernarg_segment_ptr 1
            .amdhsa_system_sgpr_workgroup_id_x 1
            .amdhsa_next_free_vgpr 64
        .end_amdhsa_kernel
    """)


def from_ir(body, target, threads=64, module="", attributes=""):
    """A kernel of two pointers, %in and %out. %thread and %group are defined."""
    source = f"""
        {module}
        define amdgpu_kernel void @test(ptr addrspace(1) noalias %in, ptr addrspace(1) noalias %out)
            "amdgpu-flat-work-group-size"="{threads},{threads}" {attributes} {{
        entry:
            %thread = call i32 @llvm.amdgcn.workitem.id.x()
            %group = call i32 @llvm.amdgcn.workgroup.id.x()
            {body}
            ret void
        }}
    """
    return emulator.parse(toolchain.assemble(source, "test", target).assembly)


def run(kernel, source, result, groups=1, threads=64, **options):
    """Launch with a read-only array and a writable one as the arguments."""
    memory = emulator.Memory()
    first = memory.map(source.reshape(-1).view(np.uint8), False, "source")
    second = memory.map(result.reshape(-1).view(np.uint8), True, "result")
    return emulator.launch(kernel, memory, struct.pack("QQ", first, second), (groups, 1, 1), threads, **options)
