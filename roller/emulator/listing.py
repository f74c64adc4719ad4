"""Reads LLVM's assembly text: instructions, labels, constant tables, the descriptor and the arguments."""

import codecs
import re
from dataclasses import dataclass
from typing import NamedTuple

from roller.emulator.architectures import ARCHITECTURES, Architecture
from roller.emulator.errors import EmulatorError
from roller.emulator.memory import CODE, CONSTANTS

DATA_WIDTHS = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
# gfx1250's entry sequence, as it appears when it was given to LLVM as data ahead of the first instruction.
ENTRY_SEQUENCE = {
    bytes.fromhex("8001c0be 0000007e 404017ee 00000400 00000000"): (
        "s_mov_b64 s[64:65], 0",
        "v_nop",
        "global_prefetch_b8 v0, s[64:65] scope:SCOPE_SE",
    )
}
LABEL = re.compile(r'("[^"]+"|[\w.$]+):')
EXPANDING = re.compile(r"\.(if|rep|irp|macro|include)")
RELOCATION = re.compile(r'("[^"]+"|[\w.$]+)@rel(32@lo|32@hi|64)([+-]\d+)')
LONG_BRANCH = re.compile(r"\(?([\w.$]+)-\.Lpost_(?:get|add)pc\d+\)?(&4294967295|>>32)?")
HIGH_REGISTER = re.compile(r"v(?:\d+(?:\.[lh])?|\[\d+:\d+\]) /\*(v.*?)\*/")


class Instruction(NamedTuple):
    opcode: str
    text: str
    line: int

    def __str__(self) -> str:
        return f"`{self.text}` (line {self.line})"


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


@dataclass
class Kernel:
    """A parsed listing. `instructions` is what runs: labels name lines, so the list may be edited."""

    name: str
    architecture: Architecture
    instructions: list[Instruction]
    labels: dict[str, int]
    descriptor: dict[str, int]  # the .amdhsa_ directives, without that prefix
    arguments: list[Argument]
    max_threads: int
    constants: bytes
    cluster: tuple[int, ...] | None  # the one that it was compiled for, if any

    @property
    def target(self) -> str:
        return self.architecture.name


def parse(listing: str) -> Kernel:
    """Parse the listing of one kernel."""
    target = re.search(r'\.amdgcn_target\s+"[^"]*?(gfx\w+)', listing)
    names = re.findall(r"^\s*\.amdhsa_kernel\s+(.+?)\s*$", listing, re.MULTILINE)
    if target is None or len(names) != 1:
        raise EmulatorError("a listing needs an .amdgcn_target line and exactly one .amdhsa_kernel descriptor")
    if target[1] not in ARCHITECTURES:
        raise EmulatorError(f"cannot emulate {target[1]}: choose from {', '.join(ARCHITECTURES)}")
    body, _, metadata = listing.partition(".amdgpu_metadata")
    reader = _Reader()
    for number, line in enumerate(body.splitlines(), 1):
        reader.read(line.strip(), number)
    fields = re.findall(r"\.offset:\s+(\d+)[^-]*?\.size:\s+(\d+)[^-]*?\.value_kind:\s+(\w+)", metadata)
    max_threads = re.search(r"\.max_flat_workgroup_size:\s+(\d+)", metadata)
    cluster = re.search(r"\.cluster_dims:" + r"\s+- (\d+)" * 3, metadata)
    return Kernel(
        names[0],
        ARCHITECTURES[target[1]],
        reader.resolved(),
        reader.labels,
        {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+)[ \t]+(\d+)\s*$", body, re.MULTILINE)},
        [Argument(int(offset), int(size), kind) for offset, size, kind in fields],
        int(max_threads[1]) if max_threads else 1024,
        bytes(reader.constants),
        tuple(map(int, cluster.groups())) if cluster else None,
    )


class _Reader:
    def __init__(self) -> None:
        self.section = ".text"
        self.instructions: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self.symbols: dict[str, int] = {}
        self.constants = bytearray()
        self.code_as_data = bytearray()

    def read(self, line: str, number: int) -> None:
        if label := LABEL.match(line):
            if self.section.startswith(".text"):
                self.labels[label[1]] = number
            else:
                self.symbols[label[1]] = CONSTANTS + len(self.constants)
            self.read(line[label.end() :].strip(), number)
        elif line.startswith("."):
            if EXPANDING.match(name := line.split()[0]):
                raise EmulatorError(f"line {number}: {name} is not expanded here: pass the listing through llvm-mc")
            self._directive(name, line[len(name) :].strip())
        elif self.section.startswith(".text") and (text := line.partition(";")[0].strip()):
            if self.code_as_data:
                if bytes(self.code_as_data) not in ENTRY_SEQUENCE:
                    raise EmulatorError(f"line {number}: cannot run code given as data ({self.code_as_data.hex()})")
                known = ENTRY_SEQUENCE[bytes(self.code_as_data)]
                self.instructions += [Instruction(each.split()[0], each, number - 1) for each in known]
                self.code_as_data.clear()
            if "/*" in text:  # after s_set_vgpr_msb, LLVM prints the register that is really meant
                text = HIGH_REGISTER.sub(r"\1", text)
            self.instructions.append(Instruction(text.split(None, 1)[0], text, number))

    def _directive(self, name: str, rest: str) -> None:
        if name in (".text", ".data", ".bss", ".section"):
            self.section = rest.strip('"') if name == ".section" else name
        elif self.section.startswith(".rodata"):
            self.constants += _data(name, rest, len(self.constants))
        elif self.section.startswith(".text") and (name in DATA_WIDTHS or name.startswith(".asci")):
            self.code_as_data += _data(name, rest, 0)

    def resolved(self) -> list[Instruction]:
        """The instructions, with symbols replaced by their distance from what s_getpc returns, which is CODE."""
        result, last_getpc = list(self.instructions), 0
        for index, (opcode, text, line) in enumerate(result):
            if opcode in ("s_getpc_b64", "s_get_pc_i64"):
                last_getpc = index
            if "@" in text and (match := RELOCATION.search(text)):
                if match[1] not in self.symbols:
                    raise EmulatorError(f"{result[index]}: {match[1]} is not a constant table of this listing")
                # The addend includes the distance from s_getpc to the literal, which the linker takes off again.
                distance = self.symbols[match[1]] - CODE + int(match[3]) - 4 * (index - last_getpc)
                value = distance >> 32 if match[2] == "32@hi" else distance
            elif ".Lpost_" in text and (match := LONG_BRANCH.search(text)):
                value = 0 if match[2] == ">>32" else self.labels[match[1]]
            else:
                continue
            result[index] = Instruction(opcode, text.replace(match[0], hex(value)), line)
        return result


def _data(directive: str, rest: str, position: int) -> bytes:
    if directive in (".ascii", ".asciz"):
        text = rest[1 : rest.rindex('"')]
        return codecs.decode(text, "unicode_escape").encode("latin-1") + b"\0" * (directive == ".asciz")
    if directive not in (*DATA_WIDTHS, ".zero", ".p2align"):
        return b""
    first, *others = (int(value, 0) for value in rest.partition(";")[0].split(","))
    if directive == ".p2align":
        return bytes(-position % (1 << first))
    if directive == ".zero":
        return bytes(others or [0]) * first
    width = DATA_WIDTHS[directive]
    return b"".join((value % 256**width).to_bytes(width, "little") for value in (first, *others))
