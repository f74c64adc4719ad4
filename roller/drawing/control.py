"""The picture of a control graph."""

import itertools
from collections.abc import Sequence
from typing import Any

from roller.drawing.changes import Changes
from roller.drawing.folding import Block, Item, boxes_of, fold
from roller.drawing.names import Names
from roller.drawing.picture import Picture, bold, label, new_graph, set_title, small
from roller.lowering.kernel_graph import KernelGraph


def _place_items(
    root: Any, graph: Any, items: Sequence[Item], changes: Changes, depth: int
) -> tuple[list[str], list[str]]:
    """Adds items one below the other, and returns the names of the top and the bottom boxes."""
    tops: list[str] = []
    bottoms: list[str] = []
    above: list[str] = []
    follows_role = False
    for item in items:
        beside = False
        if isinstance(item, Block):
            marks = changes.mark(item.box)
            heading = label(f"{bold(item.box.title)}&#160; {small(' '.join(item.box.lines), most=50)}")
            look = {"style": "rounded,filled", "color": "#9aa5b1", "penwidth": 1, "class": ""} | marks
            shade = ("#f5f7fa", "#e9edf2")[depth % 2]
            inside = graph.add_subgraph(name=f"cluster_{marks['id']}", label=heading, fillcolor=shade, **look)
            first, last = _place_items(root, inside, item.items, changes, depth + 1)
            beside = item.box.title == "Else" or (item.box.identity == "role" and follows_role)
        else:
            names = {box: changes.add_node(graph, box) for box in item}
            for source, user in item.edges:
                root.add_edge(names[source], names[user])
            first, last = ([names[box] for box in item if not side[box]] for side in (item.pred, item.succ))
        follows_role = isinstance(item, Block) and item.box.identity == "role"
        above = above if beside else bottoms
        for pair in itertools.product(above, first):
            root.add_edge(*pair, style="invis")
        tops += [] if above else first
        bottoms = bottoms + last if beside else last or bottoms
    return tops, bottoms


def draw_control(title: str, kernel: KernelGraph, before: KernelGraph | None, names: Names) -> tuple[Picture, Changes]:
    changes = Changes(boxes_of(fold(before, names)) if before else None)
    graph = new_graph(ranksep=0.25, nodesep=0.2)
    _place_items(graph, graph, fold(kernel, names), changes, 0)
    note = "Runs from top to bottom. Arrows carry data; repeats of an operation share a box."
    set_title(graph, title, small(note), changes.finish(graph))
    return Picture(graph), changes
