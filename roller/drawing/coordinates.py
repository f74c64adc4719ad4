"""The coordinate graph, cut into one strip for each tensor and for each level of the hardware."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import fields

import networkx as nx

from roller.drawing.changes import Box, Changes
from roller.drawing.names import Names
from roller.drawing.picture import Picture, bold, escape, label, new_graph, set_title, small
from roller.lowering.control import View, every
from roller.lowering.fragments import Fragment
from roller.lowering.job import AXES
from roller.lowering.kernel_graph import KernelGraph
from roller.ops.transforms import Edge, Formula, Join

_WORKGROUPS, _THREADS, _TILES = "Workgroups to tiles", "Threads to places in a tile", "Tiles to the whole problem"


def _settings(edge: Edge, names: Names) -> list[str]:
    transform = edge.transform
    if isinstance(transform, Fragment):
        return [f"{part}: {' '.join(map(repr, getattr(transform, part)))}" for part in ("threads", "registers")]
    if isinstance(transform, Formula):
        return [names(transform)]
    values = {f.name: getattr(transform, f.name) for f in fields(transform) if getattr(transform, f.name) != f.default}
    if "extents" in values:
        extents = " × ".join(map(names, values["extents"]))
        return [re.sub(r"(?<![^ ])2( × 2){3,}(?![^ ])", lambda run: f"2^{run[0].count('2')}", extents)]
    return [f"{key} {names(value)}" for key, value in values.items()]


def describe_edge(edge: Edge, names: Names) -> str:
    inputs, outputs = (names(", ".join(map(_unprefixed, side))) for side in (edge.inputs, edge.outputs))
    transform = f"{type(edge.transform).__name__}[{'; '.join(_settings(edge, names))}]"
    return f"{transform}: {inputs} → {outputs}"


def edges_towards(kernel: KernelGraph, dimension: str) -> list[Edge]:
    """The transforms that a dimension is derived through, in order, less the lane layouts."""
    graph = kernel.coordinates.graph
    ancestors = nx.ancestors(graph, dimension)
    edges = [e for e in kernel.coordinates.edges if e in ancestors and not isinstance(e.transform, Fragment)]
    return sorted(edges, key=lambda edge: len(nx.ancestors(graph, edge)))


def _unprefixed(dimension: str) -> str:
    """Without the name of the tensor or buffer that it belongs to."""
    return dimension if dimension[:2] in ("m.", "n.", "k.") else re.sub(r"^.*\.(step\d+_)?", "", dimension)


def _strips(kernel: KernelGraph, names: Names) -> dict[str, list[Edge]]:
    places = {}
    for node in every(kernel.body):
        for view in node.operands:
            if isinstance(view, View) and view.memory:
                prefix = view.dimension.rpartition(".")[0]
                places[prefix] = f"{names(prefix)} in {'global memory' if view.is_global else 'LDS'}"
    strips: dict[str, list[Edge]] = {_WORKGROUPS: [], _THREADS: [], _TILES: []}
    for edge in kernel.coordinates.edges:
        output = edge.outputs[0] if edge.outputs else ""
        ends = (output, *edge.inputs[:1])
        owners = (prefix for end in ends for prefix in sorted(places, key=len)[::-1] if end.startswith(f"{prefix}."))
        owner = next(owners, "")
        rest = _TILES if output in AXES else "Other indices" if set(edge.inputs) <= set(AXES) else _WORKGROUPS
        strips.setdefault(_THREADS if isinstance(edge.transform, Fragment) else places.get(owner, rest), []).append(
            edge
        )
    return {title: edges for title, edges in strips.items() if edges}


def _box(edge: Edge, names: Names) -> Box:
    kind = (
        "compute"
        if isinstance(edge.transform, Formula)
        else "scale"
        if isinstance(edge.transform, Fragment)
        else "layout"
    )
    facts = {"Transform": [describe_edge(edge, names)]}
    if isinstance(edge.transform, Formula):
        facts["Outputs"] = [
            f"{names(name)} = {names(x)}" for name, x in zip(edge.outputs, edge.transform.outputs, strict=False)
        ]
    named = not isinstance(edge.transform, Fragment | Join) and not set(edge.outputs) <= set(
        AXES
    )  # else a strip ends in it
    lines = _settings(edge, names) + [f"→ {_short(edge.outputs, names)}"] * named
    return Box(type(edge.transform).__name__, lines, kind, facts, (edge.inputs, edge.outputs))


def _short(dimensions: Sequence[str], names: Names, whole: bool = False) -> str:
    """Dimensions without their strip's prefix; a long list as its ends."""
    parts = [names(name if whole else _unprefixed(name)) for name in dimensions]
    return ", ".join(parts) if len(parts) <= 3 else f"{parts[0]} … {parts[-1]}"


def _boxes(strips: Iterable[list[Edge]], names: Names) -> list[Box]:
    return [_box(edge, names) for edges in strips for edge in edges]


def draw_coordinates(
    title: str, kernel: KernelGraph, before: KernelGraph | None, names: Names
) -> tuple[Picture, Changes]:
    changes = Changes(_boxes(_strips(before, names).values(), names) if before else None)
    graph = new_graph(rankdir="LR", ranksep=0.25, nodesep=0.12, pack=4, packmode="array_cut1")  # one column
    for number, (heading, edges) in enumerate(reversed(_strips(kernel, names).items())):  # they stack upwards
        look = {"style": "rounded,filled", "fillcolor": "#f7f8fa", "color": "#cbd2d9"}
        strip = graph.add_subgraph(name=f"cluster{number}", label=label(bold(heading)), **look)
        boxes = {edge: changes.add_node(strip, _box(edge, names)) for edge in edges}
        made, used = ({name for edge in edges for name in getattr(edge, side)} for side in ("outputs", "inputs"))
        for edge, box in boxes.items():
            for user in edges:
                if set(edge.outputs) & set(user.inputs):
                    graph.add_edge(box, boxes[user])
            inputs = [name for name in edge.inputs if name not in made]
            outputs = [name for name in edge.outputs if heading in (_THREADS, _TILES) or name not in used]
            for side, ends in (("in", inputs), ("out", [name for name in outputs if "#" not in name])):
                if ends:
                    text = label(escape(_short(ends, names, whole=heading == _THREADS)))
                    strip.add_node(box + side, label=text, shape="plain", style="", fontsize=11)
                    graph.add_edge(*(box + side, box)[:: 1 if side == "in" else -1])
    notes = [
        "Each box transforms dimensions into others. A dimension that ends one strip starts others.",
        "In a Fragment, m4 is the bit of weight 4 along m, lowest bit first; _ is a bit that changes nothing.",
    ]
    set_title(graph, title, *(small(note, most=120) for note in notes), changes.finish(graph))
    return Picture(graph), changes
