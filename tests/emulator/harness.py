"""Ways to run a few lines of assembly, or of LLVM IR, on the emulator."""

import re
import struct

import ml_dtypes
import numpy as np

from roller import emulator
from roller.lowering import toolchain

TARGETS = ("gfx950", "gfx942", "gfx90a", "gfx1201", "gfx1250")
NARROW = {  # in the order of their format codes
    "fp8": ml_dtypes.float8_e4m3fn,
    "bf8": ml_dtypes.float8_e5m2,
    "fp6": ml_dtypes.float6_e2m3fn,
    "bf6": ml_dtypes.float6_e3m2fn,
    "fp4": ml_dtypes.float4_e2m1fn,
}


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


def call(target, expression, *arguments):
    """Run one wave through "TYPE @intrinsic(TYPE %0, ...)", where %i is a lane's row of argument i.

    Returns each lane's result as bytes, followed by zeros.
    """
    lanes, body = lanes_of(target), ""
    source = np.zeros((lanes, 8, 128), np.uint8)
    for index, argument in enumerate(arguments):
        data = np.ascontiguousarray(argument).reshape(lanes, -1).view(np.uint8)
        source[:, index, : data.shape[1]] = data
        kind = re.search(rf"(<[^<]*>|\w+) %{index}", expression)[1]
        body += f"%at{index} = getelementptr [8 x [128 x i8]], ptr addrspace(1) %in, i32 %thread, i32 {index}\n"
        body += f"%x{index} = load {kind}, ptr addrspace(1) %at{index}, align 16\n"
    body += f"""
        %result = call {expression.replace("%", "%x").replace("@", "@llvm.amdgcn.")}
        %to = getelementptr [128 x i8], ptr addrspace(1) %out, i32 %thread
        store {expression.partition(" @")[0]} %result, ptr addrspace(1) %to, align 16
    """
    result = np.zeros((lanes, 128), np.uint8)
    run(from_ir(body, target, threads=lanes), source, result, threads=lanes)
    return result


def packed(values):
    """Each row's values end to end, lowest bits first."""
    bits = ml_dtypes.finfo(values.dtype).bits
    codes = np.ascontiguousarray(values)[..., None].view(np.uint8)
    each = np.unpackbits(codes, axis=-1, count=bits, bitorder="little")
    return np.packbits(each.reshape(len(values), -1), axis=1, bitorder="little")
