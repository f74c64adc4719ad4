"""Reads a layout from the text that it prints as."""

import ast
import functools
from typing import Any

from roller.ops.errors import RollerError, unknown
from roller.ops.layout import Layout
from roller.ops.layouts import NAMED

_LONGEST_TEXT = 1000


def as_layout(x: object) -> Layout:
    """A Layout, from itself or from a name with literal arguments, such as "hipblaslt('fp4')" or "aiter_e8m0"."""
    if isinstance(x, Layout):
        return x
    if any(x is build for build in NAMED.values()):
        x = x.__name__  # type: ignore[attr-defined]
    if not isinstance(x, str):
        raise RollerError(f"a layout is a roller.Layout, one of roller.layouts or cmd.layout(name), not {x!r}")
    return _parse(x.strip())


@functools.lru_cache(64)
def _parse(text: str) -> Layout:
    if len(text) > _LONGEST_TEXT:
        raise RollerError(f"a layout's name and arguments may take {_LONGEST_TEXT} characters, not {len(text)}")
    try:
        return _build(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        example = "aiter_weight(layout=(32, 16))"
        raise RollerError(f"cannot read the layout {text!r}: write a name, or a call such as {example!r}") from error


def _build(node: ast.expr) -> Layout:
    """What the printed form of a layout describes. Nothing in it is executed."""
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    match call.func:
        case ast.Attribute(value=layout, attr="T"):
            return _build(layout).T
        case ast.Attribute(value=layout, attr="then"):
            return _build(layout).then(*map(_build, call.args))
        case ast.Attribute(value=layout, attr="xor" | "padded" as method):
            build = getattr(_build(layout), method)
        case ast.Name(id=name):
            build = {"Layout": Layout, **NAMED}.get(name)
            if build is None:
                raise unknown("layout", name, NAMED)
        case _:
            raise ValueError("not a layout")
    keywords = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
    result: Layout = build(*map(_literal, call.args), **keywords)
    return result


def _literal(node: ast.expr) -> Any:
    """A literal. A bare word is a string, as a shell leaves it once it has taken the quotes."""
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)
