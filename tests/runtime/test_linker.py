"""Our linker against LLVM's own tools."""

import re
import subprocess

import pytest

import roller
from roller import emulator
from roller.lowering import llvm_process, toolchain
from roller.lowering.amd import linker
from tests.graph.graphs import gemm, mx_gemm
from tests.runtime.test_toolchain import AMD

pytestmark = pytest.mark.oracle
PROCESSORS = ["gfx90a", "gfx942", "gfx950", "gfx1201", "gfx1250"]


def tool(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


def symbols(path):
    rows = re.findall(r"^ +\d+: (\w+) +(\d+) (\w+ +GLOBAL +\w+) +\d+ (\S+)", tool("llvm-readelf-22", "-s", path), re.M)
    return {name: (int(address, 16), size, kind) for address, size, kind, name in rows}


def section(path, name):
    """Its address and its bytes."""
    tool("llvm-objcopy-22", f"--dump-section={name}={path}{name}", path, f"{path}.copy")
    address = re.search(rf"\{name} +\w+ +(\w+)", tool("llvm-readelf-22", "-S", path))[1]
    return int(address, 16), bytearray(path.with_name(path.name + name).read_bytes())


def loaded_form(path, symbol):
    """What a loader sees of a code object, less the addresses that a linker is free to choose."""
    table = symbols(path)
    start, constants = section(path, ".rodata")
    entry_field = table[f"{symbol}.kd"][0] - start + 16
    entry = table[f"{symbol}.kd"][0] + int.from_bytes(constants[entry_field : entry_field + 8], "little", signed=True)
    assert entry == table[symbol][0]
    assert entry % 256 == 0
    constants[entry_field : entry_field + 8] = bytes(8)
    header = re.findall(r"(?:Class|OS/ABI|ABI Version|Type|Machine|Flags):.*", tool("llvm-readelf-22", "-h", path))
    segments = re.findall(r"^ +(LOAD|DYNAMIC|NOTE) +(?:0x\w+ ){5}(...)", tool("llvm-readelf-22", "-l", path), re.M)
    return {
        "header": header,
        "segments": set(segments),
        "symbols": {name: rest for name, (_, *rest) in table.items()},
        "metadata": section(path, ".note")[1],
        "constants": constants,
    }


def link_both_ways(llvm_ir, processor, folder):
    request = toolchain._request(llvm_ir, processor, 2, as_object=True)
    (folder / "kernel.o").write_bytes(relocatable := llvm_process.generate(request))
    (folder / "ours").write_bytes(linker.link(relocatable))
    tool("ld.lld-22", "-shared", folder / "kernel.o", "-o", folder / "theirs")
    return folder / "ours", folder / "theirs"


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_constant_table_is_found_where_it_lies(processor, tmp_path):
    ours, theirs = link_both_ways(AMD.format(last=0x5EED, extra=""), processor, tmp_path)
    mine, reference = loaded_form(ours, "look_up"), loaded_form(theirs, "look_up")
    assert mine.pop("constants")[:64] in reference.pop("constants")
    assert mine == reference
    tool("llvm-readelf-22", "--all", "--hash-symbols", ours)

    code = tool("llvm-objdump-22", "-d", ours)
    after_getpc = int(re.search(r"s_get_?pc_[bi]64.*// (\w+):", code)[1], 16) + 4
    distance = int(re.search(r"s_add\w*_u(?:32|64) \S+ \S+ (?:lit64\()?(0x\w+)", code)[1], 16)
    table = (after_getpc + distance) % 2**32
    assert ours.read_bytes()[table : table + 16] == b"".join(n.to_bytes(4, "little") for n in (3, 1, 4, 0x5EED))


def placed_code(path):
    """The code, with each distance to a constant counted as if the constants began where the code does."""
    (start, code), constants = section(path, ".text"), section(path, ".rodata")[0]
    relocations = tool("llvm-readelf-22", "-r", path.with_name("kernel.o")).partition(".rela.rodata")[0]
    for offset, kind in re.findall(r"^(\w{16}) .* R_AMDGPU_(REL64|REL32_LO) ", relocations, re.M):
        field = slice(int(offset, 16), int(offset, 16) + (size := 8 if kind == "REL64" else 4))
        distance = int.from_bytes(code[field], "little", signed=True) + start - constants
        code[field] = distance.to_bytes(size, "little", signed=True)
    return code


def comparable(opcode, operands, relocated):
    """An instruction less what only the two printers disagree on: labels, symbols and the spelling of numbers."""
    if "branch" in opcode or relocated:
        return (opcode,)
    modulus = 2**16 if opcode == "s_barrier_wait" else 2**32
    words = re.split(r"[\s,]+", operands.strip())
    return (opcode, *(int(word, 0) % modulus if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", word) else word for word in words))


@pytest.mark.parametrize("graph", [mx_gemm, gemm])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_code_object_is_what_the_emulator_runs_and_what_lld_links(processor, graph, tmp_path):
    for kernel in roller.compile(graph(), processor, sizes={"M": 1029, "N": 777, "K": 2080}).kernels:
        binary = kernel.binary
        ours, theirs = link_both_ways(binary.llvm_ir, processor, tmp_path)
        assert ours.read_bytes() == binary.code_object
        assert loaded_form(ours, binary.symbol) == loaded_form(theirs, binary.symbol)
        assert placed_code(ours) == placed_code(theirs)

        listed, code = emulator.parse(binary.assembly), tool("llvm-objdump-22", "-d", ours)
        decoded = re.findall(r"^\t(\w+)(.*?)// (\w+):.*?(?:<\w+(?:\+0x(\w+))?>)?$", code, re.M)
        ran, found = listed.instructions, decoded[: len(listed.instructions)]
        assert {opcode for opcode, *_ in decoded[len(ran) :]} <= {"s_nop", "s_code_end"}
        start, lines = int(decoded[0][2], 16), binary.assembly.splitlines()
        for instruction, (opcode, operands, _, destination) in zip(ran, found, strict=True):
            written, relocated = (
                instruction.text.removeprefix(instruction.opcode),
                "@rel" in lines[instruction.line - 1],
            )
            assert comparable(instruction.opcode, written, relocated) == comparable(opcode, operands, relocated)
            if "branch" in instruction.opcode:
                line = listed.labels[instruction.text.split()[-1]]
                landing = next(place for x, (_, _, place, _) in zip(ran, found, strict=True) if x.line > line)
                assert int(landing, 16) - start == int(destination or "0", 16)
