"""The control graph, folded: repeats of one operation are one box, and so is a chain of element-wise steps."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from roller.drawing.changes import Box
from roller.drawing.coordinates import describe_edge, edges_towards
from roller.drawing.names import Names
from roller.lowering import control
from roller.lowering.control import Body, Compute, Copy, Let, Multiply, Node, Register, View
from roller.lowering.kernel_graph import KernelGraph

_WITHOUT_CODE = ("KeepOrder", "Pin")  # they only hold the scheduler back
_LONGEST_PERIOD = 24  # of the repeats that are looked for
_MEANINGS = {
    "Acquire": "wait for a free stage",
    "Commit": "a stage's copies are issued",
    "Await": "wait for a stage's data",
    "Release": "done reading a stage",
    "Barrier": "waves wait for each other",
    "Follow": "wait for the kernel before",
    "Settle": "wait for multiplies",
    "Arrive": "count this workgroup in",
}


@dataclass
class Block:
    """A loop, branch or role, with what it holds."""

    box: Box
    items: list["Item"] = field(default_factory=list)


Item = Block | nx.DiGraph  # type: ignore[type-arg]  # the graph's nodes are the Boxes between two synchronisations


def _place(end: Register | View) -> str:
    if isinstance(end, Register):
        return "registers"
    return "global" if end.is_global else "LDS" if end.is_shared else "index"


def _name(end: Any) -> str:
    if isinstance(end, View):
        return end.memory.label if end.memory else "index"
    return str(getattr(end, "name", getattr(end, "number", end)))


def _sameness(node: Node) -> Any:
    """What the repeats of one operation have in common."""
    if isinstance(node, Copy):
        return _name(node.source), _name(node.destination)
    return type(node).__name__, *(register.name for register, _ in node.writes[:1])


class _Folder:
    def __init__(self, kernel: KernelGraph, names: Names) -> None:
        self.kernel, self.names = kernel, names

    def items(self, body: Body) -> list[Item]:
        found: list[Item] = []
        shown = [node for node in body if type(node).__name__ not in _WITHOUT_CODE]
        for flows, run in itertools.groupby(
            shown, lambda node: not node.bodies and type(node).__name__ not in _MEANINGS
        ):
            nodes = list(run)
            if flows:
                found += self.flow(nodes)
                continue
            for node in nodes:
                blocks = [(name, getattr(node, name)) for name in node.bodies]
                found += [Block(self.block(node, name), self.items(inside)) for name, inside in blocks if inside]
                found += [] if blocks else [self.alone([node])]
        return _rolled_up(found)

    def alone(self, nodes: list[Node]) -> Item:
        graph: nx.DiGraph[Box] = nx.DiGraph()
        graph.add_node(self.box(nodes))
        return graph

    def flow(self, nodes: list[Node]) -> list[Item]:
        """Straight-line nodes as a graph of their data flow, between the index variables set before and after."""
        work = [position for position, node in enumerate(nodes) if not isinstance(node, Let)]
        if not work:
            return [self.alone(nodes)]
        groups: nx.DiGraph[Any] = nx.DiGraph()
        writers: dict[str, Any] = {}
        for node in nodes[work[0] : work[-1] + 1]:
            key = _sameness(node)
            groups.add_node(key)
            groups.nodes[key].setdefault("nodes", []).append(node)
            for writer in [writers.get(register.name) for register, _ in node.reads]:
                if writer and not groups.has_edge(writer, key) and not nx.has_path(groups, key, writer):
                    groups.add_edge(writer, key)
            writers.update((register.name, key) for register, _ in node.writes)
        _join_chains(groups)
        graph = nx.relabel_nodes(groups, {key: self.box(groups.nodes[key]["nodes"]) for key in groups})
        before, after = ([self.alone(lets)] if lets else [] for lets in (nodes[: work[0]], nodes[work[-1] + 1 :]))
        return [*before, graph, *after]

    def block(self, node: Node, body: str) -> Box:
        names = self.names
        match node:
            case control.Loop():
                span = f"from {names(node.start)} to {names(node.stop)}" + f" by {names(node.step)}" * (node.step != 1)
                return Box(f"Loop over {node.variable}", [span], "control", {"Range": [span]})
            case control.If():
                test = " < ".join(map(names, node.bound))
                return Box("If" if body == "body" else "Else", [test], "control", {"Condition": [test]})
            case control.Role():
                waves = f"waves {node.first_wave} to {node.first_wave + node.waves - 1}"
                return Box(f"Role: {node.name}", [waves], "control", identity="role")
        return Box(type(node).__name__, ["runs asynchronously"] * isinstance(node, control.Issue), "control")

    def box(self, nodes: list[Node]) -> Box:
        first, names, times = nodes[0], self.names, f"{len(nodes)} × " * (len(nodes) > 1)
        kind = type(first).__name__
        match first:
            case Copy():
                box = self.copy(first, times)
            case Multiply():
                sides = ("×".join(names(_name(x)) for x in pair if x) for pair in _operands(first))
                lines = [times + first.instruction.name] if first.instruction else []
                box = Box("Multiply", [f"{names(first.result)} += {' @ '.join(sides)}", *lines], "multiply")
                layouts = first.instruction.fragments.items() if first.instruction else ()
                box.facts["Lane layouts"] = [f"{role}: {fragment}" for role, fragment in layouts]
            case Compute():
                steps = list({node.result.name: node for node in nodes if isinstance(node, Compute)}.values())
                listed = [
                    names(f"{x.result}: {x.result.dtype} = {x.op}({', '.join(map(_name, x.arguments))})") for x in steps
                ]
                title = ", ".join(dict.fromkeys(map(_verb, steps)))
                box = Box("Compute", [title, f"→ {names(steps[-1].result)}"], "compute", {"Steps": listed})
            case Let():
                lets = [node for node in nodes if isinstance(node, Let)]
                listed = [
                    f"{let.variable} = {'its coordinate' if let.value is None else names(let.value)}" for let in lets
                ]
                box = Box(
                    "Set", [", ".join(dict.fromkeys(str(let.variable) for let in lets))], "compute", {"Values": listed}
                )
            case control.Combine():
                box = Box("Combine", [f"{first.op} of {first.block} along {first.axis}", f"→ {first.result}"], "scale")
            case _:
                shown = {
                    key: value for key, value in vars(first).items() if key in ("step", "pending") and value is not None
                }
                box = Box(kind, [_MEANINGS.get(kind, "")], "control")
                box.facts["Settings"] = [f"{key} = {names(value)}" for key, value in shown.items()]
        for view in (operand for operand in first.operands if isinstance(operand, View)):
            self.add_address(box, view)
        box.members, box.lines = nodes, list(filter(None, box.lines))
        box.identity = box.identity or (None if isinstance(first, Multiply) else _sameness(nodes[-1]))
        return box

    def copy(self, copy: Copy, times: str) -> Box:
        view = next((view for view in copy.views if view.is_global), copy.views[0])
        stores = isinstance(copy.source, Register) or (view.is_global and view is copy.destination)
        verb = ("Store" if stores else "Load") if view.is_global else "Write" if stores else "Read"
        size = len(copy.elements) * view.memory.dtype.bits // 8 if view.memory else 0
        how = (
            copy.instruction.label
            if copy.instruction
            else f"{max(size, 1)} byte{'s' * (size > 1)} a lane"
            if copy.elements
            else ""
        )
        route = f"{_place(copy.source)} → {_place(copy.destination)}"
        box = Box(f"{verb} {self.names(_name(view))}", [route, times + how], "memory" if view.is_global else "layout")
        box.identity = route
        if copy.frame in self.kernel.fragments:
            box.facts["Lane layout"] = [str(self.kernel.fragments[copy.frame])]
        return box

    def add_address(self, box: Box, view: View) -> None:
        names, which = self.names, self.names(_name(view))
        if view.offset != 0 or view.bounds:
            bounds = [f"where {names(x)} < {names(limit)}" for x, limit in view.bounds]
            box.facts[f"Address in {which}, in values"] = [names(view.offset), *bounds]
        if view.dimension in self.kernel.coordinates.graph:
            path = edges_towards(self.kernel, view.dimension)
            box.facts[f"Transforms to {which}"] = [describe_edge(edge, names) for edge in path]


def _verb(node: Compute) -> str:
    return "move" if node.op == "convert" and node.arguments[0].dtype is node.result.dtype else node.op


def _outline(item: Item) -> Any:
    """What is the same in the items of an unrolled loop."""
    if isinstance(item, Block):
        return item.box.title, item.box.lines, [_outline(inner) for inner in item.items]
    return [(box.title, box.lines) for box in item]


def _rolled_up(items: list[Item]) -> list[Item]:
    """Folds each run of items that repeats at once into one block."""
    found: list[Item] = []
    outlines, start = [_outline(item) for item in items], 0
    while start < len(items):
        length, times = 1, 1
        for period in range(1, min(_LONGEST_PERIOD, (len(items) - start) // 2) + 1):
            count = 1
            while outlines[start + count * period :][:period] == outlines[start:][:period]:
                count += 1
            if count > 1 and period * count > max(length * times, 2):
                length, times = period, count
        run = items[start : start + length]
        for offset in range(length, length * times, length):
            for kept, repeat in zip(boxes_of(run), boxes_of(items[start + offset :][:length]), strict=True):
                kept.members = kept.members + repeat.members
        found += [Block(Box("Unrolled", [f"{times} times"], "control"), run)] if times > 1 else run
        start += length * times
    return found


def _operands(node: Multiply) -> list[tuple[Any, Any]]:
    return [(node.a, node.scale_a), (node.b, node.scale_b)]


def _join_chains(groups: Any) -> None:
    """Merges each element-wise step into the step that alone uses it."""
    for key in list(nx.topological_sort(groups)):
        users = list(groups.succ[key])
        if key[0] == "Compute" and len(users) == 1 and users[0][0] == "Compute":
            groups.nodes[users[0]]["nodes"][:0] = groups.nodes[key]["nodes"]
            groups.add_edges_from((feeder, users[0]) for feeder in list(groups.pred[key]))
            groups.remove_node(key)


def fold(kernel: KernelGraph, names: Names) -> list[Item]:
    return _Folder(kernel, names).items(kernel.body)


def boxes_of(items: Iterable[Item]) -> list[Box]:
    return [box for item in items for box in ([item.box, *boxes_of(item.items)] if isinstance(item, Block) else item)]
