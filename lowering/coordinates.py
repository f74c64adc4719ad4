"""The coordinate graph: dimensions joined by transforms. Every address in a kernel comes from a walk of it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import networkx as nx

from roller.ops.expr import Index
from roller.ops.transforms import Edge, Transform


class CoordinateGraph:
    """`graph` is bipartite: a dimension is a str, and an Edge node leads from its inputs to its outputs."""

    def __init__(self, graph: "nx.DiGraph[str | Edge] | None" = None) -> None:
        self.graph: nx.DiGraph[str | Edge] = nx.DiGraph() if graph is None else graph

    def copy(self) -> "CoordinateGraph":
        return CoordinateGraph(self.graph.copy())

    @property
    def edges(self) -> list[Edge]:
        return [node for node in self.graph if isinstance(node, Edge)]

    def connect(self, transform: Transform, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        edge = Edge(transform, tuple(inputs), tuple(outputs))
        self.graph.add_edges_from([(name, edge) for name in edge.inputs] + [(edge, name) for name in edge.outputs])

    def splice(self, edges: Iterable[Edge], prefix: str, names: Mapping[str, str] | None = None) -> None:
        """Adds a chain of edges. Its dimensions are called as in `names`, or else get the prefix."""
        for edge in edges:
            inputs, outputs = (
                [(names or {}).get(name, f"{prefix}.{name}") for name in side] for side in (edge.inputs, edge.outputs)
            )
            self.connect(edge.transform, inputs, outputs)

    def producers(self, dimension: str) -> list[Edge]:
        return [edge for edge in self.graph.pred.get(dimension, ()) if isinstance(edge, Edge)]

    def edit(self, edge: Edge, transform: Transform) -> None:
        """Gives an edge another transform."""
        self.graph = nx.relabel_nodes(self.graph, {edge: replace(edge, transform=transform)})

    def sources(self, dimension: str, among: Iterable[str]) -> tuple[str, ...]:
        """Those of the dimensions `among` that `dimension` is derived from."""
        ancestors = nx.ancestors(self.graph, dimension)
        return tuple(name for name in among if name in ancestors)

    def walk(self, known: Mapping[str, Index]) -> "Walk":
        return Walk(self, known)


class Walk:
    """The coordinates that follow from some known ones, worked out as they are asked for."""

    def __init__(self, coordinates: CoordinateGraph, known: Mapping[str, Index]) -> None:
        self._coordinates = coordinates
        self._values: dict[str, Index | None] = dict(known)

    def __getitem__(self, dimension: str) -> Index:
        value = self._find(dimension)
        if value is None:
            raise LookupError(f"no path to the dimension {dimension!r}")
        return value

    def _find(self, dimension: str) -> Index | None:
        if dimension not in self._values:
            self._values[dimension] = None
            # A tile's dimension has one producer for each fragment; only one has its register number known.
            for edge in self._coordinates.producers(dimension):
                inputs = [self._find(name) for name in edge.inputs]
                if all(value is not None for value in inputs):
                    for name, value in zip(edge.outputs, edge.transform.apply(*inputs), strict=True):
                        if self._values.get(name) is None:
                            self._values[name] = value
                    break
        return self._values[dimension]
