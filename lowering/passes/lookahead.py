"""Reading the next step's first operands during this step's last multiplies."""

from collections.abc import Sequence
from dataclasses import replace

from roller.lowering.control import Body, Compute, Loop, Node, Register, Token, find, substitute
from roller.ops.expr import Index


def one_step_on(loop: Loop, head: Sequence[Node], readers: Sequence[Node]) -> tuple[Body, Body]:
    """`head` for the next step, into registers of its own, and the moves that then give `readers` its results."""
    step = find(loop.body, Token)[0].step
    made = {(register.name, element) for node in head for register, some in node.writes for element in some}
    names = {name for name, _ in made}

    def ahead(register: Register) -> Register:
        return replace(register, name=f"{register}.next") if register.name in names else register

    shifted: dict[str, Index] = {"k.tile": loop.variable + 1, str(step): step + 1}
    early = substitute((node.with_operands(ahead, Register) for node in head), shifted)
    moves: list[Node] = []
    for register, some in (use for node in readers for use in node.reads):
        moved = tuple(element for element in dict.fromkeys(some) if (register.name, element) in made)
        made.difference_update((register.name, element) for element in moved)
        if moved:
            moves.append(Compute(register, "convert", (ahead(register),), moved))
    return early, tuple(moves)
