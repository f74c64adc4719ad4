"""Kernels that LLVM compiles: control flow, every address space, atomics and clusters."""

import mmap

import numpy as np
import pytest

from roller.emulator import EmulatorError
from tests.emulator.harness import TARGETS, from_ir, run

every_target = pytest.mark.parametrize("target", TARGETS)
ELEMENT = """
    %from = getelementptr i32, ptr addrspace(1) %in, i32 %thread
    %to = getelementptr i32, ptr addrspace(1) %out, i32 %thread
    %x = load i32, ptr addrspace(1) %from
"""
BARRIER = """
    fence syncscope("workgroup") release
    call void @llvm.amdgcn.s.barrier()
    fence syncscope("workgroup") acquire
"""


def collatz_steps(x):
    return 0 if x == 1 else 1 + collatz_steps(3 * x + 1 if x % 2 else x // 2)


@every_target
def test_lanes_and_waves_loop_for_different_counts(target):
    body = """
        br label %loop
    loop:
        %value = phi i32 [%x, %entry], [%next, %join]
        %steps = phi i32 [0, %entry], [%more, %join]
        %finished = icmp eq i32 %value, 1
        br i1 %finished, label %exit, label %step
    step:
        %odd = trunc i32 %value to i1
        br i1 %odd, label %grow, label %join
    grow:
        store volatile i32 0, ptr addrspace(1) %to
        %triple = mul i32 %value, 6
        %grown = add i32 %triple, 2
        br label %join
    join:
        %twice = phi i32 [%value, %step], [%grown, %grow]
        %next = lshr i32 %twice, 1
        %more = add i32 %steps, 1
        br label %loop
    exit:
        store i32 %steps, ptr addrspace(1) %to
    """
    source, result = np.arange(1, 151, dtype=np.int32), np.zeros(150, np.int32)
    run(from_ir(ELEMENT + body, target, threads=150), source, result, threads=150)
    assert result.tolist() == [collatz_steps(x) for x in source.tolist()]


@every_target
def test_constant_tables_and_scratch(target):
    table = [(37 * i + 11) % 256 for i in range(64)]
    module = f"""
        @bytes = private addrspace(4) constant [64 x i8] [{", ".join(f"i8 {x}" for x in table)}]
        @floats = private addrspace(4) constant [4 x float] [float 0.5, float -3.0, float 0.0, float 1024.0]
    """
    body = """
        %stack = alloca [80 x i32], addrspace(5)
        %byte_at = getelementptr i8, ptr addrspace(4) @bytes, i32 %x
        %byte = load i8, ptr addrspace(4) %byte_at
        %low = and i32 %x, 3
        %float_at = getelementptr float, ptr addrspace(4) @floats, i32 %low
        %bits = load i32, ptr addrspace(4) %float_at
        %word = zext i8 %byte to i32
        %both = or i32 %bits, %word
        %slot = getelementptr i32, ptr addrspace(5) %stack, i32 %x
        store volatile i32 %both, ptr addrspace(5) %slot
        %last = getelementptr i32, ptr addrspace(5) %stack, i32 79
        store volatile i32 0, ptr addrspace(5) %last
        %back = load volatile i32, ptr addrspace(5) %slot
        store i32 %back, ptr addrspace(1) %to
    """
    source, result = np.random.default_rng(0).integers(0, 64, 128, np.uint32), np.zeros(128, np.uint32)
    stats = run(from_ir(ELEMENT + body, target, threads=128, module=module), source, result, threads=128)
    floats = np.array([0.5, -3, 0, 1024], np.float32).view(np.uint32)
    np.testing.assert_array_equal(result, floats[source % 4] | np.array(table, np.uint32)[source])
    assert any(opcode.startswith(("scratch_store", "buffer_store")) for opcode in stats.opcodes)


@every_target
def test_every_access_width_through_global_memory_and_lds(target):
    kinds = {"i8": 1, "i16": 2, "i32": 4, "<2 x i32>": 8, "<3 x i32>": 12, "<4 x i32>": 16, "<2 x i16>": 4}
    body = "%other = xor i32 %thread, 63\n"
    for i, kind in enumerate(kinds):
        body += f"""
            %from{i} = getelementptr [8 x <4 x i32>], ptr addrspace(1) %in, i32 %thread, i32 {i}
            %value{i} = load {kind}, ptr addrspace(1) %from{i}, align 16
            %mine{i} = getelementptr [8 x <4 x i32>], ptr addrspace(3) @tile, i32 %thread, i32 {i}
            store {kind} %value{i}, ptr addrspace(3) %mine{i}, align 16"""
    body += BARRIER
    for i, kind in enumerate(kinds):
        body += f"""
            %theirs{i} = getelementptr [8 x <4 x i32>], ptr addrspace(3) @tile, i32 %other, i32 {i}
            %back{i} = load {kind}, ptr addrspace(3) %theirs{i}, align 16
            %to{i} = getelementptr [8 x <4 x i32>], ptr addrspace(1) %out, i32 %thread, i32 {i}
            store {kind} %back{i}, ptr addrspace(1) %to{i}, align 16"""
    source = np.random.default_rng(0).integers(1, 256, (64, 8, 16), np.uint8)
    result, module = np.zeros_like(source), "@tile = internal addrspace(3) global [8192 x i8] undef, align 16"
    stats = run(from_ir(body, target, module=module), source, result)
    np.testing.assert_array_equal(result, source[::-1] * (np.arange(16) < np.array([*kinds.values(), 0])[:, None]))
    assert stats.global_bytes_written == stats.lds_bytes_read == 64 * sum(kinds.values())


@every_target
def test_atomics_apply_lane_by_lane(target):
    names = ("add", "sub", "min", "umax", "and", "or", "xor")
    body = ELEMENT + "%parity = and i32 %thread, 1\n"
    for i, name in enumerate(names):
        body += f"""
            %at{i} = getelementptr [2 x i32], ptr addrspace(1) %out, i32 {i}, i32 %parity
            %old{i} = atomicrmw {name} ptr addrspace(1) %at{i}, i32 %x syncscope("agent") monotonic"""
    body += """
        %sum = getelementptr i32, ptr addrspace(1) %out, i32 14
        %seen = atomicrmw fadd ptr addrspace(1) %sum, float 0.5 syncscope("agent") monotonic
        %count = getelementptr i32, ptr addrspace(1) %out, i32 15
        %turn = atomicrmw add ptr addrspace(1) %count, i32 1 syncscope("agent") monotonic
        %log = getelementptr i32, ptr addrspace(1) %count, i32 1
        %mine = getelementptr i32, ptr addrspace(1) %log, i32 %turn
        store i32 1, ptr addrspace(1) %mine
    """
    source, result = np.random.default_rng(0).integers(-999, 999, 64, np.int32), np.zeros(16 + 192, np.int32)
    result[8:10] = -1
    run(from_ir(body, target), source, result, groups=3)
    x = source.reshape(-1, 2)
    expected = [3 * x.sum(0), -3 * x.sum(0), x.min(0), x.view(np.uint32).max(0).view(np.int32)]
    expected += [function.reduce(x) for function in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)]
    np.testing.assert_array_equal(result[:14].reshape(-1, 2), expected)
    assert (result.view(np.float32)[14], result[15], result[16:].sum()) == (96, 192, 192)


def last_arrival_sums(target, missing=None):
    """Each of three workgroups stores a row; the last to count itself adds the rows."""
    parts = {"release": 'fence syncscope("agent") release', "acquire": 'fence syncscope("agent") acquire'}
    parts |= {"barrier": BARRIER, missing: ""}
    body = f"""
        %row = getelementptr [128 x i32], ptr addrspace(1) %out, i32 %group, i32 %thread
        %part = shl i32 %x, %group
        store i32 %part, ptr addrspace(1) %row
        {parts["release"]}
        {parts["barrier"]}
        %leader = icmp eq i32 %thread, 0
        br i1 %leader, label %count, label %counted
    count:
        %counter = getelementptr i32, ptr addrspace(1) %out, i32 512
        %before = atomicrmw add ptr addrspace(1) %counter, i32 1 syncscope("agent") monotonic
        store i32 %before, ptr addrspace(3) @place
        br label %counted
    counted:
        {BARRIER}
        %place = load i32, ptr addrspace(3) @place
        %last = icmp eq i32 %place, 2
        br i1 %last, label %add, label %exit
    add:
        {parts["acquire"]}
        %second = getelementptr i32, ptr addrspace(1) %to, i32 128
        %third = getelementptr i32, ptr addrspace(1) %to, i32 256
        %fourth = getelementptr i32, ptr addrspace(1) %to, i32 384
        %a = load i32, ptr addrspace(1) %to
        %b = load i32, ptr addrspace(1) %second
        %c = load i32, ptr addrspace(1) %third
        %ab = add i32 %a, %b
        %abc = add i32 %ab, %c
        store i32 %abc, ptr addrspace(1) %fourth
        br label %exit
    exit:
    """
    return from_ir(ELEMENT + body, target, threads=128, module="@place = internal addrspace(3) global i32 undef")


@every_target
def test_workgroups_hand_over_data_with_release_and_acquire(target):
    kernel, source = last_arrival_sums(target), np.arange(128, dtype=np.int32)
    for order in ("together", "shuffled", "serial"):
        result = np.zeros(513, np.int32)
        run(kernel, source, result, groups=3, threads=128, order=order)
        np.testing.assert_array_equal(result[384:512], 7 * source)


@pytest.mark.parametrize(
    ("target", "missing", "named"),
    [
        *((target, "acquire", "acquire") for target in TARGETS),
        *((target, "barrier", "release") for target in TARGETS),
        *((target, "release", "release") for target in ("gfx950", "gfx942", "gfx1250")),
    ],
)
def test_a_missing_fence_between_workgroups_is_reported(target, missing, named):
    with pytest.raises(EmulatorError, match=f"global race, missing {named}.*global_store"):
        run(last_arrival_sums(target, missing), np.zeros(128, np.int32), np.zeros(513, np.int32), groups=3, threads=128)


def test_shuffled_orders_run_each_workgroup_once_as_the_seed_says():
    body = """
        %turn = atomicrmw add ptr addrspace(1) %out, i32 1 syncscope("agent") monotonic
        %log = getelementptr i32, ptr addrspace(1) %out, i32 1
        %slot = getelementptr i32, ptr addrspace(1) %log, i32 %turn
        store i32 %group, ptr addrspace(1) %slot
    """
    kernel, logs = from_ir(body, "gfx950", threads=1), np.zeros((3, 21), np.int32)
    for log, seed in zip(logs, (1, 1, 2), strict=True):
        run(kernel, logs[0], log, groups=20, threads=1, order="shuffled", seed=seed)
        assert sorted(log[1:]) == list(range(20))
    assert logs[0].tolist() == logs[1].tolist() != logs[2].tolist()


@every_target
def test_offsets_past_4_gib(target):
    body = """
        %wide = zext i32 %thread to i64
        %offset = mul i64 %wide, 83886081
        %to = getelementptr i8, ptr addrspace(1) %out, i64 %offset
        store i32 %thread, ptr addrspace(1) %to, align 1
    """
    result = np.frombuffer(mmap.mmap(-1, 5 << 30), np.uint8)
    run(from_ir(body, target), np.zeros(1, np.uint8), result)
    assert result[::83886081].tolist() == list(range(64))


def test_gfx1250_clusters_and_the_entry_sequence():
    body = """
        call void @llvm.amdgcn.s.cluster.barrier()
        %cluster = call i32 @llvm.amdgcn.cluster.id.x()
        %member = call i32 @llvm.amdgcn.cluster.workgroup.id.x()
        %flat = call i32 @llvm.amdgcn.cluster.workgroup.flat.id()
        %at = getelementptr [3 x i32], ptr addrspace(1) %out, i32 %group
        %a = insertelement <3 x i32> poison, i32 %cluster, i32 0
        %b = insertelement <3 x i32> %a, i32 %member, i32 1
        %c = insertelement <3 x i32> %b, i32 %flat, i32 2
        store <3 x i32> %c, ptr addrspace(1) %at, align 4
    """
    words = ", ".join(f"i32 {word}" for word in (0xBEC00180, 0x7E000000, 0xEE174040, 0x40000, 0))
    kernel = from_ir(body, "gfx1250", attributes=f"prologue [5 x i32] [{words}]")
    result = np.full((8, 3), -1, np.int32)
    stats = run(kernel, result.copy(), result, groups=8, cluster=4, order="shuffled")
    assert result.tolist() == [[group // 4, group % 4, group % 4] for group in range(8)]
    assert stats.opcodes["global_prefetch_b8"] == 16
    kernel.instructions[:] = [each for each in kernel.instructions if each.text != "s_barrier_signal -3"]
    with pytest.raises(EmulatorError, match=r"deadlock.*s_barrier_wait -3"):
        run(kernel, result.copy(), result, groups=8, cluster=4)


def test_a_kernel_runs_only_in_the_clusters_it_was_compiled_for():
    kernel, data = from_ir("", "gfx1250", attributes='"amdgpu-cluster-dims"="2,1,1"'), np.zeros(1, np.int32)
    assert run(kernel, data, data, groups=4, cluster=2).waves == 8
    with pytest.raises(EmulatorError, match=r"compiled for clusters of \(2, 1, 1\)"):
        run(kernel, data, data, groups=4)
