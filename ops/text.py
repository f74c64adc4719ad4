"""Commands as short, stable text."""

from dataclasses import fields

from . import operations as ops
from .command import Command

_LEADING = ("name", "value", "type", "tile", "block")  # shown without their key


def settings(op: ops.Operation) -> list[str]:
    """An operation's fields other than operands, less the keywords that are at their defaults."""
    node = op.op if isinstance(op, ops.T_Execute) else op
    shown = []
    for field in fields(node):
        value = getattr(node, field.name)
        if field.name in node.operand_fields or value is None:
            continue
        if field.name == "settings":
            shown += [f"{key}={setting!r}" for key, setting in value]
        elif field.name in _LEADING:
            shown.append(f"{value:.9g}" if isinstance(value, float) else repr(value))
        elif str(value) != str(field.default):
            shown.append(f"{field.name}={value if isinstance(value, ops.Span) else repr(value)}")
    return shown


def listing(cmd: Command) -> str:
    lines = []
    for tag, op in enumerate(cmd.operations):
        named = op.named_operands.items()
        operands = [f"{field}=" * (field in ("rows", "groups")) + f"%{operand}" for field, operand in named]
        lines.append(f"%{tag} = {op.kind}({', '.join(operands + settings(op))})")
    return "\n".join(lines)
