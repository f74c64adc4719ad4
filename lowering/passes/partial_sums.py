"""Multiplies that sum into registers of their own, which are then added to the total."""

from collections.abc import Sequence
from dataclasses import replace

from roller.lowering.control import Body, Compute, Multiply, Node, Register, find

_SUFFIX = ".promoted"
_IN_FLIGHT = 2  # multiplies that are issued before an earlier one's sums can be read without a wait


def is_partial(register: Register) -> bool:
    return register.name.endswith(_SUFFIX)


def into_part(multiply: Multiply) -> Multiply:
    return replace(multiply, result=replace(multiply.result, name=f"{multiply.result}{_SUFFIX}"), factor=None)


def adding_part(multiply: Multiply) -> Body:
    """Adds the sums of `into_part(multiply)` to the multiply's own result, times its factor."""
    (total, some), part = multiply.writes[0], into_part(multiply).result
    scaling = [Compute(part, "mul", (part, multiply.factor), some)] if multiply.factor else []
    return *scaling, Compute(total, "add", (total, part), some)


def applying_factors(steps: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """For one trip of a K loop, in which each step ends in a multiply and each sum has one factor."""
    multiplies = [find(step, Multiply)[0] for step in steps]
    if not multiplies[0].factor:
        return list(map(list, steps))
    lasts = {multiply.writes[0]: time for time, multiply in enumerate(multiplies)}
    found: list[list[Node]] = []
    started = set()
    for step, multiply in zip(steps, multiplies, strict=True):
        part, some = use = into_part(multiply).writes[0]
        found.append([*step[:-1], *[Compute(part, "zero", (), some)] * (use not in started), into_part(multiply)])
        started.add(use)
    for time in lasts.values():
        found[min(time + _IN_FLIGHT, len(found) - 1)] += adding_part(multiplies[time])
    return found
