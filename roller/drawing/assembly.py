"""Ties lines of assembly to the control nodes that they came from, by LLVM's line tables."""

import re
from collections import defaultdict

from roller.lowering import compiler, toolchain
from roller.lowering.control import Body
from roller.lowering.emit.emitter import Emitter, Part
from roller.lowering.kernel_graph import KernelGraph

_FIRST = 1000  # past the numbers of the kernel's own metadata
_TABLES = f"""
!llvm.dbg.cu = !{{!{_FIRST - 1}}}
!llvm.module.flags = !{{!{_FIRST - 2}}}
!{_FIRST - 1} = distinct !DICompileUnit(language: DW_LANG_C, file: !{_FIRST - 3}, emissionKind: DebugDirectivesOnly)
!{_FIRST - 2} = !{{i32 2, !"Debug Info Version", i32 3}}
!{_FIRST - 3} = !DIFile(filename: "nodes", directory: "")
!{_FIRST - 4} = !DISubroutineType(types: !{{}})
!{_FIRST} = distinct !DISubprogram(name: "kernel", file: !{_FIRST - 3}, type: !{_FIRST - 4}, unit: !{_FIRST - 1}, \
spFlags: DISPFlagDefinition)
"""


class _Numbering(Emitter):
    """Gives each node a line number, and notes which lines of IR it emits."""

    def body(self, body: Body) -> None:
        for node in body:
            start = len(self.code.lines)
            super().body((node,))
            self.nodes.append(id(node))
            self._mark(start, len(self.nodes))

    def _mark(self, start: int, number: int) -> None:
        """In the text itself, for a loop puts its phis in ahead of the lines that its body has emitted."""
        lines = self.code.lines
        for position, line in enumerate(lines[start:], start):
            if not line.endswith(":") and ", !dbg !" not in line:
                lines[position] = f"{line}, !dbg !{_FIRST + number}"

    def annotated(self, kernel: KernelGraph) -> str:
        self.nodes: list[int] = []
        self.kernel("kernel", [Part(kernel)])
        self._mark(0, len(self.nodes) + 1)
        locations = (f"!{_FIRST + n} = !DILocation(line: {n}, scope: !{_FIRST})" for n in range(1, len(self.nodes) + 2))
        module = re.sub(r"(?m)^(define .*) \{$", rf"\1 !dbg !{_FIRST} {{", self.machine.module("kernel"))
        return module + _TABLES + "\n".join(locations)


def assembly_by_node(kernel: KernelGraph) -> dict[int, list[tuple[int, str]]]:
    """The position and text of each instruction, by the id of its node. It compiles the graph again, on its own."""
    emitter = _Numbering(compiler._MACHINES[kernel.target.vendor]([kernel]))
    listing = toolchain._listing(emitter.annotated(kernel), kernel.target.name, 2)
    found, number = defaultdict(list), 0
    for position, line in enumerate(listing.partition(".Lfunc_end")[0].partition("$L__func_end")[0].splitlines()):
        words = line.split()
        if words[:1] == [".loc"]:
            number = int(words[2])
        elif words and 0 < number <= len(emitter.nodes) and not words[0].startswith((".", ";", "//", "$", "{", "}")):
            found[emitter.nodes[number - 1]].append((position, " ".join(words)))
    return found
