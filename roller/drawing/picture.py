"""A Graphviz graph, its files, and the labels that keep users' text as text."""

import colorsys
import html
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pygraphviz

from roller.ops.errors import RollerError

FONT = "Liberation Sans,Arial,Helvetica,sans-serif"  # of one width, so that a browser agrees with Graphviz
INK, FAINT = "#1f2933", "#616e7c"
# (fill, outline) by what a box stands for; the same in every picture
COLOURS = {
    "memory": ("#dbeafe", "#3b6fc4"),
    "output": ("#dcfce7", "#2f8a4c"),
    "layout": ("#f3e8ff", "#8b5cc7"),
    "scale": ("#fef3c7", "#b7862a"),
    "multiply": ("#fed7aa", "#c2601a"),
    "compute": ("#ffffff", "#7b8794"),
    "control": ("#e4e7eb", "#7b8794"),
}
ADDED, CHANGED, REMOVED = "#15803d", "#d97706", "#dc2626"
FORMATS = (".svg", ".png", ".dot", ".html")


def printable(text: object) -> str:
    """`text` with control characters spelled out, since XML cannot hold most of them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def escape(text: object, most: int = 80) -> str:
    """`text` for an HTML-like label. A joiner after each backslash stops Graphviz from expanding \\N and the like."""
    shown = printable(text)
    shown = shown if len(shown) <= most else shown[: most - 1] + "…"
    return html.escape(shown).replace("\\", "\\&#8288;") or " "


def small(text: object, colour: str = FAINT, size: int = 10, most: int = 80) -> str:
    return f'<font point-size="{size}" color="{colour}">{escape(text, most)}</font>'


def bold(text: object) -> str:
    return f"<b>{escape(text)}</b>"


def label(*lines: str, align: str = "center") -> str:
    """An HTML-like label from lines that are escaped already."""
    cells = "".join(f'<tr><td align="{align}">{line}</td></tr>' for line in lines if line)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'


def style(kind: str) -> dict[str, str]:
    return dict(zip(("fillcolor", "color"), COLOURS[kind], strict=True))


def tint(number: int, count: int) -> str:
    """One of `count` light colours from blue to red; neighbours differ in shade."""
    rgb = colorsys.hls_to_rgb(0.64 * (1 - min(number / max(count - 1, 1), 1)), 0.9 - 0.1 * (number % 2), 0.75)
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


def cell(text: object, colour: str = "#ffffff", ink: str = INK) -> str:
    return f'<td bgcolor="{colour}" width="22" height="16">{small(text, ink, 9)}</td>'


def grid(title: str, note: str, columns: Iterable[object], rows: Iterable[tuple[object, Iterable[str]]]) -> str:
    """A label that is a table of `cell`s, under numbered columns and beside numbered rows."""
    head = "".join(f"<td>{small(column, size=9)}</td>" for column in columns)
    body = "".join(f'<tr><td align="right">{small(name, size=9)}</td>{"".join(cells)}</tr>' for name, cells in rows)
    table = f'<table border="0" cellspacing="1" cellpadding="1"><tr><td></td>{head}</tr>{body}</table>'
    return label(bold(title), *(small(line, most=200) for line in note.splitlines()), table, align="left")


def new_graph(title: str = "", *notes: str, **attributes: Any) -> Any:
    graph = pygraphviz.AGraph(name="roller", directed=True, strict=False)
    graph.graph_attr.update(
        {"fontname": FONT, "fontcolor": INK, "pad": 0.15, "nodesep": 0.3, "ranksep": 0.3} | attributes
    )
    graph.graph_attr.update(labelloc="t", labeljust="l")
    graph.node_attr.update(fontname=FONT, fontcolor=INK, fontsize=12, shape="box", style="rounded,filled")
    graph.node_attr.update(margin="0.08,0.03", height=0.3, width=0.4)
    graph.edge_attr.update(fontname=FONT, fontsize=10, color="#7b8794", arrowsize=0.7)
    if title:
        set_title(graph, title, *(small(note, most=200) for note in notes))
    return graph


def set_title(graph: Any, title: str, *lines: str) -> None:
    heading = label(f"<b>{escape(title, 160)}</b>", *lines, " ", align="left")
    graph.graph_attr.update(label=heading)


def tables(graph: Any, grids: list[str], across: int) -> None:
    """Each is a node of its own, since Graphviz would stretch a table inside another to fill its cell."""
    for number, text in enumerate(grids):
        graph.add_node(number, shape="plain", style="", label=text)
        if number >= across:
            graph.add_edge(number - across, number, style="invis")


class Picture:
    """What `roller.draw` returns. A notebook shows it inline."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph

    @property
    def dot(self) -> str:
        return str(self.graph.string())

    @property
    def svg(self) -> str:
        text: str = self.graph.draw(format="svg", prog="dot").decode()
        return text[text.index("<svg") :]

    @property
    def png(self) -> bytes:
        return bytes(self.graph.draw(format="png", prog="dot"))

    @property
    def html(self) -> str:
        return f'<!doctype html>\n<meta charset="utf-8">\n<title>Roller</title>\n{self.svg}'

    def _repr_svg_(self) -> str:
        return self.svg

    def save(self, path: str | Path) -> None:
        content = getattr(self, suffix(path)[1:])
        try:
            Path(os.path.expanduser(path)).write_bytes(content if isinstance(content, bytes) else content.encode())
        except OSError as error:
            raise RollerError(f"cannot write {path}: {error.strerror}") from None


def suffix(path: str | Path) -> str:
    found = Path(path).suffix.lower()
    if found not in FORMATS:
        raise RollerError(f"cannot tell the format of {str(path)!r}: end its name in {', '.join(FORMATS)}")
    return found
