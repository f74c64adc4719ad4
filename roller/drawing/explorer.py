"""A kernel's page: all its pictures, passes and assembly in one HTML file that needs no network."""

import html
import inspect
import json
import string
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

from roller.drawing.assembly import assembly_by_node
from roller.drawing.changes import Box
from roller.drawing.command import draw_command
from roller.drawing.kernel import GRAPHS, TABLES, KernelPictures
from roller.drawing.picture import Picture, printable, suffix
from roller.inspection import fused_tags
from roller.lowering.control import Node
from roller.lowering.passes import PASSES
from roller.lowering.passes.translate import translate
from roller.ops.errors import RollerError

_MOST_LINES = 200  # of assembly for one box


def _file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _purpose(name: str) -> str:
    """What a pass is for, from the first line of its module."""
    step = next((step for step in PASSES if step.__name__ == name), translate)
    return (inspect.getdoc(inspect.getmodule(step)) or "").partition("\n")[0]


class Explorer(Picture):
    """As a Picture, it is the Command's; its HTML is the page."""

    def __init__(self, pictures: KernelPictures) -> None:
        super().__init__(draw_command(pictures.program.command, None, fused_tags(pictures.program)).graph)
        self.pictures = pictures

    def save(self, path: str | Path) -> None:
        if suffix(path) != ".html":
            raise RollerError(f"the explorer is a page, so {str(path)!r} must end in .html")
        super().save(path)

    def _repr_html_(self) -> str:
        return f'<iframe sandbox="allow-scripts" width="100%" height="720" srcdoc="{html.escape(self.html)}"></iframe>'

    @cached_property
    def html(self) -> str:
        data = json.dumps(self._data()).replace("<", "\\u003c")  # so that no text can close the script element
        parts = {"style": _file("explorer.css"), "script": _file("explorer.js"), "data": data}
        return string.Template(_file("explorer.html")).substitute(parts, title=html.escape(self.pictures.title))

    def _data(self) -> dict[str, Any]:
        pictures, steps = self.pictures, self.pictures.steps
        with ThreadPoolExecutor(1) as beside:  # LLVM works in its own process meanwhile
            pending = beside.submit(assembly_by_node, list(steps.values())[-1])
            drawn = {(name, view): pictures.graph(view, name) for name in steps for view in GRAPHS}
            svgs = {key: picture.svg for key, (picture, _) in drawn.items()}
            assembly = pending.result()
        last = list(steps)[-1]
        code: dict[Any, list[tuple[int, str]]] = {}  # earlier steps show the code of the box of the same identity
        for box in drawn[last, "control"][1].boxes.values():
            code.setdefault((box.title, box.identity), []).extend(_lines(box, assembly))

        def facts(name: str, box: Box) -> dict[str, Any]:
            lines = sorted(set(_lines(box, assembly) if name == last else code.get((box.title, box.identity), [])))
            shown = [text for _, text in lines[:_MOST_LINES]] + ["..."] * (len(lines) > _MOST_LINES)
            sections = {"": box.lines, **box.facts, f"Assembly ({len(lines)} instructions)": shown}
            listed = [[printable(key), list(map(printable, value))] for key, value in sections.items() if value]
            return {"title": printable(box.title), "sections": listed}

        def graph(name: str, view: str) -> dict[str, Any]:
            changes = drawn[name, view][1]
            boxes = {key: facts(name, box) for key, box in changes.boxes.items()}
            return {"svg": svgs[name, view], "boxes": boxes, "changes": changes.counts.total()}

        binary = pictures.kernel.binary
        return {
            "passes": [
                {"name": name, "purpose": _purpose(name), **{v: graph(name, v) for v in GRAPHS}} for name in steps
            ],
            "pictures": {"command": self.svg, **{view: pictures.picture(view, None).svg for view in TABLES}},
            "texts": {"assembly": binary.assembly, "ir": binary.llvm_ir, "why": pictures.program.explain()},
            "stats": {"threads": pictures.kernel.launch.threads, **binary.stats},
        }


def _lines(box: Box, assembly: dict[int, list[tuple[int, str]]]) -> list[tuple[int, str]]:
    return [line for node in box.members if isinstance(node, Node) for line in assembly.get(id(node), [])]
