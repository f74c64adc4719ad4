"""Steps through a control graph with a K loop of a chosen length, to see its tokens in the order they run."""

from collections.abc import Iterator

from roller.lowering.control import Body, If, Let, Loop, Node, Token, children, find
from roller.lowering.kernel_graph import is_k_loop
from roller.ops.expr import Index, evaluate, variables


class Trace:
    """`step(x)` is the value of a ring's step expression at the node that iteration has just given."""

    def __init__(self, body: Body, trips: int) -> None:
        self._body, self._trips = body, trips
        self._counter: dict[str, Index] = dict.fromkeys(("k.step", "k.step.slot", "k.step.lap"), 0)
        self._loop = next((loop for loop in find(body, Loop) if is_k_loop(loop)), None)
        self._trip = 0
        # A loop that starts at a number has had so many steps written out before it.
        start = self._loop.start if self._loop else 0
        self._peeled = start if isinstance(start, int) else 0
        self._start: Index = start - self._peeled

    def step(self, x: Index) -> int:
        return int(evaluate(x, self._counter))

    def __iter__(self) -> Iterator[Node]:
        return self._run(self._body)

    def _run(self, body: Body) -> Iterator[Node]:
        for node in body:
            if isinstance(node, Loop) and is_k_loop(node):
                for self._trip in range(self._peeled, self._trips):  # noqa: B020
                    yield from self._run(node.body)
            elif isinstance(node, Loop) and find(node.body, Token):
                yield from self._run(node.body * 2)  # the second tile finds the ring as the first left it
            elif isinstance(node, If):
                yield from self._run(node.body if self._holds(node) else node.otherwise)
            else:
                yield node
                if isinstance(node, Let) and str(node.variable).startswith("k.step") and node.value is not None:
                    self._counter[str(node.variable)] = self.step(node.value)
                elif isinstance(node, Let) and str(node.variable) == "k.tile" and isinstance(node.value, int):
                    self._trip = node.value
                yield from self._run(children(node))

    def _holds(self, branch: If) -> bool:
        """Decides a comparison among the K loop's counter and ends; takes any other branch."""
        loop = self._loop
        if loop is None:
            return True
        margin = branch.bound[1] - branch.bound[0]
        if "k.tile" in variables(margin):
            margin = evaluate(margin, {"k.tile": self._start + self._trip})
        for sign in (0, 1):
            rest = margin - (loop.stop - self._start) * sign
            if isinstance(rest, int):
                return rest + self._trips * sign > 0
        return True
