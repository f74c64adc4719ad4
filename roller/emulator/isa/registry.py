"""The two kinds of table: opcode patterns with a builder each, and arithmetic given by signature and function."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from roller.emulator.isa.operands import Decoder
from roller.emulator.steps import Run

Builder = Callable[..., Run]
_BUILDERS: list[tuple[str, Builder]] = []


def instruction(pattern: str) -> Callable[[Builder], Builder]:
    """Register `builder(decoder, *groups)` for the opcodes that match `pattern`."""

    def register(builder: Builder) -> Builder:
        _BUILDERS.append((pattern, builder))
        return builder

    return register


@cache
def find_builder(opcode: str) -> Callable[[Decoder], Run] | None:
    for pattern, builder in _BUILDERS:
        if pattern[0] in (opcode[0], "(") and (match := re.fullmatch(pattern, opcode)):
            groups = match.groups()
            return lambda decoder: builder(decoder, *groups)
    return None


class Definition(NamedTuple):
    results: tuple[str, ...]
    sources: tuple[str, ...]
    function: Callable[..., Any]


Row = tuple[str, str, str, Callable[..., Any]]


def table(prefix: str, *rows: Row) -> dict[str, Definition]:
    """Expand rows of (names, types, "results = sources", function), where T stands for each of the types.

    A source marked * is the old value of the result, and has no operand of its own.
    """
    definitions = {}
    for names, types, signature, function in rows:
        for kind in types.split() or [""]:
            results, sources = (tuple(side.split()) for side in signature.replace("T", kind).split("="))
            for name in names.replace("T", kind).split():
                definitions[prefix + name] = Definition(results, sources, function)
    return definitions
