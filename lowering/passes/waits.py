"""Turns a ring's tokens into barriers where every wave fills it, and counts the copies that each may leave pending."""

from collections import Counter
from dataclasses import replace

from roller.lowering.control import Acquire, Await, Barrier, Commit, Copy, Node, Release, Token, find, rewrite
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.tracing import Trace


def count_waits(kernel: KernelGraph) -> KernelGraph:
    tokens = find(kernel.body, Token)
    if not tokens or tokens[0].ring.signals:
        return kernel
    pending: dict[int, int] = {}  # by the id of an Await
    unguarded: set[int] = set()  # the Acquires that no barrier parts from the Release they wait for
    # A target may count each kind of copy apart, so the least of their counts is the one that is safe for all.
    issued = Counter({type(copy.instruction): 0 for copy in find(kernel.body, Copy) if copy.is_asynchronous})
    committed = {}
    released_since_barrier: set[int] = set()
    trace = Trace(kernel.body, trips=tokens[0].ring.stages + 1)
    for node in trace:
        match node:
            case Copy() if node.is_asynchronous:
                issued[type(node.instruction)] += 1
            case Commit():
                committed[trace.step(node.step)] = issued.copy()
            case Await():
                later = min(
                    (issued[kind] - before for kind, before in committed[trace.step(node.step)].items()), default=0
                )
                pending[id(node)] = min(later, pending.get(id(node), later))
                released_since_barrier.clear()
            case Barrier():
                released_since_barrier.clear()
            case Release():
                released_since_barrier.add(trace.step(node.step))
            case Acquire() if trace.step(node.step) - node.ring.stages in released_since_barrier:
                unguarded.add(id(node))

    def lowered(node: Node) -> list[Node] | None:
        if isinstance(node, Await):
            return [Barrier(pending=pending[id(node)] if issued else None)]
        if isinstance(node, Barrier) and not issued:
            return [replace(node, pending=None)]
        return [Barrier()] * (id(node) in unguarded) if isinstance(node, Token) else None

    return replace(kernel, body=rewrite(kernel.body, lowered))
