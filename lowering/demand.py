"""Orders straight-line nodes by need: each comes when the first node that reads its result does."""

from collections.abc import Iterable, Sequence

import networkx as nx

from roller.lowering.control import Node


class Demand:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self._numbers = {id(node): number for number, node in enumerate(nodes)}
        self._inputs: list[list[int]] = []
        self._taken: set[int] = set()
        writers: dict[tuple[str, int], int] = {}
        for number, node in enumerate(nodes):
            found = (writers.get((register.name, element)) for register, some in node.reads for element in some)
            self._inputs.append([writer for writer in dict.fromkeys(found) if writer is not None])
            writers.update({(register.name, element): number for register, some in node.writes for element in some})

    def sinks(self) -> list[Node]:
        """The nodes whose results no other of them reads."""
        read = {writer for inputs in self._inputs for writer in inputs}
        return [node for number, node in enumerate(self.nodes) if number not in read]

    def independent_runs(self) -> list[list[Node]]:
        """The nodes in as many groups as there can be, if none reads from another group."""
        graph = nx.from_dict_of_lists(dict(enumerate(self._inputs)))
        return [[self.nodes[number] for number in run] for run in sorted(map(sorted, nx.connected_components(graph)))]

    def take(self, wanted: Iterable[Node]) -> list[Node]:
        """These nodes, each after what it needs, leaving out all that were taken before."""
        found: list[Node] = []
        stack = [(self._numbers[id(node)], False) for node in reversed(list(wanted))]
        while stack:
            number, ready = stack.pop()
            if ready:
                found.append(self.nodes[number])
            elif number not in self._taken:
                self._taken.add(number)
                stack += [(number, True), *((writer, False) for writer in reversed(self._inputs[number]))]
        return found

    def take_inputs(self, wanted: Sequence[Node]) -> list[Node]:
        """As `take`, without the wanted nodes themselves."""
        own = {id(node) for node in wanted}
        return [node for node in self.take(wanted) if id(node) not in own]
