"""A K loop's nodes by when they are needed. Time is counted in multiplies: at time t, t of them have been issued."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from roller.lowering.control import Compute, Copy, Multiply, Node, Register, View
from roller.lowering.copies import TRADE, TradedLoad
from roller.lowering.demand import Demand
from roller.lowering.fragments import mask_of, without
from roller.lowering.kernel_graph import FACTOR, OUTPUT, KernelGraph
from roller.lowering.passes.partial_sums import applying_factors
from roller.lowering.passes.ring import fills
from roller.ops.types import SCALE_TYPES


@dataclass(eq=False)
class Load:
    """A Copy into registers, with the times of the first and the last node that read them."""

    copy: Copy
    register: Register
    first: int
    last: int

    @property
    def is_scale(self) -> bool:
        return self.register.dtype in SCALE_TYPES or self.register.frame == FACTOR

    @property
    def words(self) -> int:
        return self.register.words(self.copy.elements)


class Timetable:
    def __init__(self, kernel: KernelGraph, body: Iterable[Node]) -> None:
        work = [part for node in body if isinstance(node, Copy | Compute | Multiply) for part in _with_trade(node)]
        others = [node for node in work if not isinstance(node, Multiply)]
        multiplies = _in_order(kernel, [node for node in work if isinstance(node, Multiply)], others)
        self.fills = list(filter(fills, others))
        demand = Demand([*others, *multiplies])
        steps: list[list[Node]] = []  # each multiply, after the arithmetic that it is the first to need
        self.loads = _loads(demand, multiplies, steps)
        self.steps = applying_factors(steps)
        self.fetches = _loads(demand, self.fills, [])  # their times count fills


def _with_trade(node: Node) -> Iterator[Node]:
    """Parts a TradedLoad's trade from its load, so that the wait for one need not follow the other."""
    if isinstance(node, Copy) and isinstance(node.instruction, TradedLoad) and any(node.instruction.partners):
        assert isinstance(node.destination, Register)
        loaded = replace(node.destination, name=f"{node.destination}.untraded")
        yield replace(node, destination=loaded)
        yield Compute(
            node.destination, " ".join([TRADE, *map(str, node.instruction.partners)]), (loaded,), node.elements
        )
    else:
        yield node


def _in_order(kernel: KernelGraph, multiplies: list[Multiply], others: Sequence[Node]) -> list[Multiply]:
    """By the reads along k and then by quarters of the tile, so that each read's registers come free early."""
    instruction = multiplies[0].instruction
    assert instruction
    tiles = without(kernel.fragments[OUTPUT].registers, instruction.fragments["result"].registers)
    halves = mask_of(own[-1] for axis in "mn" if (own := [digit for digit in tiles if digit.axis == axis]))
    in_one_read = 0
    for node in others:
        if isinstance(node, Copy) and node.frame in ("a", "b") and node.writes[0][0].dtype not in SCALE_TYPES:
            in_one_read |= node.elements[0] ^ node.elements[-1]
    along_k = mask_of(kernel.tile_digits("k"))
    masks = [along_k & ~in_one_read, halves, -1]
    if 0 < kernel.target.operand_registers <= kernel.sums:
        # With no register of their kind to spare, LLVM keeps sums in place only if a trip visits each at most twice.
        visits = len({multiply.first & masks[0] for multiply in multiplies}) * kernel.parameters.number("unroll_k")
        masks = [*masks[visits > 2 : 2], ~along_k, -1]
    return sorted(multiplies, key=lambda multiply: [multiply.first & mask for mask in masks])


def _loads(demand: Demand, users: Sequence[Node], steps: list[list[Node]]) -> list[Load]:
    """What the users need from memory, in order. `steps` gets each user with its other inputs."""
    found: list[Load] = []
    holders: dict[tuple[str, int], Load] = {}
    for time, user in enumerate(users):
        steps.append([])
        for node in demand.take([user]):
            if isinstance(node, Copy) and isinstance(node.source, View) and node.source.memory and node.writes:
                found.append(Load(node, node.writes[0][0], time, time))
                holders.update(((found[-1].register.name, element), found[-1]) for element in node.elements)
                continue
            steps[-1].append(node)
            for load in {holders.get((register.name, element)) for register, some in node.reads for element in some}:
                if load:
                    load.last = time
    return found
