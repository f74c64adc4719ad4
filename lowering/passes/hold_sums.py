"""Keeps sums in the registers that only they can use, up to the moment when other work needs each."""

from collections.abc import Iterator
from dataclasses import replace

from roller.lowering.control import Body, KeepOrder, Multiply, Node, Pin, Use, find, rewrite_bodies
from roller.lowering.kernel_graph import KernelGraph

_PINNED_TOGETHER = 32  # sums that LLVM may schedule as it likes


def holds_sums_apart(kernel: KernelGraph) -> bool:
    sums = kernel.sums
    return kernel.target.holds_apart(sums, kernel.threads * kernel.parameters.number("workgroups_per_cu"))


def hold_sums(kernel: KernelGraph) -> KernelGraph:
    """LLVM moves them all out at the loop's end, or within the loop if it sees that they start as one constant."""
    if not holds_sums_apart(kernel):
        return kernel
    runs = {(r.name, e): (r, some) for node in find(kernel.body, Multiply) for r, some in node.writes for e in some}

    def among(uses: list[Use]) -> list[Use]:
        return list(dict.fromkeys(runs[r.name, e] for r, some in uses for e in some if (r.name, e) in runs))

    def pinned(body: Body) -> Iterator[Node]:
        seen: set[Use] = set()
        written: set[tuple[str, int]] = set()
        for node in body:
            if isinstance(node, Multiply):
                yield node
                continue
            for run in (run for run in among(node.reads) if run not in seen):
                yield from [KeepOrder()] * (len(seen) * len(run[1]) % _PINNED_TOGETHER == 0)
                yield Pin((run,))
                seen.add(run)
            yield node
            written.update((register.name, element) for register, some in node.writes for element in some)
            yield from (Pin((run,)) for run in among(node.writes) if all((run[0].name, e) in written for e in run[1]))

    return replace(kernel, body=rewrite_bodies(kernel.body, pinned))
