import errno
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

import roller
from roller import cache
from roller.lowering import compiler, toolchain
from tests.graph.graphs import gemm
from tests.runtime.test_toolchain import AMD


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLER_CACHE_DIR", str(tmp_path))
    return cache.folder()


@pytest.fixture
def compiles(monkeypatch):
    made, generate = [], toolchain.llvm_process.generate
    monkeypatch.setattr(toolchain.llvm_process, "generate", lambda request: made.append(request) or generate(request))
    return made


def assemble(last=1, processor="gfx950"):
    binary = cache.assemble(AMD.format(last=last, extra=""), "look_up", processor)
    return binary.assembly, binary.stats, binary.code_object


def test_only_the_same_kernel_and_target_hit(compiles):
    first = assemble()
    assert (assemble(), len(compiles)) == (first, 2)
    assert first != assemble(last=2) != assemble(processor="gfx942")
    assert len(compiles) == 6


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:100] + b"?" + x[101:]])
def test_a_damaged_entry_is_rebuilt(folder, compiles, damage):
    first = assemble()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert assemble() == first == assemble()
    assert len(compiles) == 4


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("one", b"1")
    (folder / "one").rename(folder / "two")
    assert cache.read("two") is None


def test_a_full_or_unusable_disk_costs_a_warning(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="cannot write its cache"):
        first = assemble()
    folder.unlink()
    monkeypatch.setattr(os, "replace", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert assemble() == first
    assert not list(folder.iterdir())


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("ROLLER_CACHE_MB", "1")
    for index in range(30):
        cache.write(str(index), bytes(100_000))
        os.utime(folder / str(index), (index, index))
        assert cache.read("0")
        assert sum(size for _, size, _ in cache.entries()) <= 2**20
    assert cache.read("29")
    assert not cache.read("1")


@pytest.mark.parametrize("processor", ["gfx950", "sm_90a"])
def test_a_later_program_launches_the_same_without_lowering(processor, monkeypatch):
    def launches(m, **parameters):
        program = roller.compile(gemm(), processor, **parameters)
        call = program.interface.dense_call(program.command.example_shapes({"M": m, "N": 64, "K": 512}), 0)
        variant = program._launchable_for(call)
        return variant.schedule(call), [kernel.binary for kernel in variant.kernels]

    monkeypatch.delenv("ROLLER_VERIFY", raising=False)
    first = launches(7, split_k=2)
    monkeypatch.setattr(compiler, "lower", lambda *_: 1 / 0)
    assert launches(7, split_k=2) == first
    assert launches(9, split_k=2)[1] == first[1]
    with pytest.raises(ZeroDivisionError):
        launches(7, split_k=4)


# The builders are forks, so that eight of them cost one import.
RACE = """
import os, signal, sys, numpy as np, roller
from roller import cache, program

def build(is_victim):
    if is_victim:  # dies with its entry written but not yet in place
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    ones = np.ones((64, 64), np.float16)
    sys.exit(int(not (roller.matmul(ones, ones, target="gfx950") == 64).all()))

def race(count, victim=None):
    children = []
    for index in range(count):
        if not (child := os.fork()):
            build(index == victim)
        children.append(child)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)

race(8, victim=0)
for path in cache.folder().glob("*.listing"):
    path.write_bytes(b"")
race(2)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_eight_processes_fill_one_cache_and_one_is_killed(folder):
    environment = os.environ | {"ROLLER_EMULATE": "1", "ROLLER_VERIFY": ""}
    done = subprocess.run([sys.executable, "-c", RACE], env=environment, capture_output=True, text=True, timeout=200)
    assert done.stdout == f"{-signal.SIGKILL} 0 0 0 0 0 0 0\n0 0\n", done.stderr
    assert all(cache.read(path.name) for path in folder.glob("*.listing"))


def test_entries_are_as_readable_as_any_new_file(folder, tmp_path):
    cache.write("one", b"1")
    (tmp_path / "other").touch()
    assert (folder / "one").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_relative_folder_stays_where_it_was_first_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROLLER_CACHE_DIR", "a relative folder")
    cache.write("one", b"1")
    monkeypatch.chdir(tmp_path.parent)
    assert cache.read("one") == b"1"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_while_a_program_compiles_can_compile_it_too(monkeypatch):
    program, lower = roller.compile(gemm("fp16"), "gfx950"), compiler.lower

    def forking(*arguments):
        monkeypatch.setattr(compiler, "lower", lower)
        child = multiprocessing.get_context("fork").Process(target=program.variant_for, args=[program.described_call])
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
        return lower(*arguments)

    monkeypatch.setattr(compiler, "lower", forking)
    assert "mfma" in program.assembly
    assert compiler.lower is lower
