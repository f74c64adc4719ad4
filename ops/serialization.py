"""Commands as JSON."""

import json
import math
from collections import Counter
from dataclasses import MISSING, fields
from typing import Any

from . import operations as ops
from .command import Command
from .elementwise import XOPS
from .errors import RollerError, unknown
from .layout import Layout
from .node import Node
from .tags import Tag
from .types import DataType

FORMAT = "roller.command"
VERSION = 1
MAX_JSON_BYTES = 4 * 2**20

_KINDS: dict[str, type[Node]] = {kind.__name__: kind for kind in (*ops.OPERATIONS, *XOPS.values())}


def read_json(text: str | bytes, what: str) -> Any:
    """Parses JSON as people save it: with a byte-order mark, or in UTF-16. A repeated key is refused."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise RollerError(f"{what} gives the key {key!r} twice in one object; keep one")
        return dict(pairs)

    if not isinstance(text, str | bytes | bytearray):
        raise RollerError(f"{what} must be JSON text or bytes, such as a file's read_bytes(), not {text!r:.100}")
    if len(text) > MAX_JSON_BYTES:
        raise RollerError(f"{what} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 20]
        raise RollerError(
            f"{what} is not JSON: line {error.lineno}, column {error.colno}, at {found!r}: {error.msg}. "
            "JSON has straight double quotes, no comments and no comma after the last item"
        ) from None
    except UnicodeDecodeError as error:
        raise RollerError(f"{what} is not UTF-8 or UTF-16 (byte {error.start}); save it as UTF-8") from None
    except (RecursionError, ValueError):
        raise RollerError(f"{what} nests too deeply or holds too long a number") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Layout):
        return value.to_dict()
    if isinstance(value, DataType) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def _record(tag: int, op: ops.Operation) -> dict[str, Any]:
    node = op.op if isinstance(op, ops.T_Execute) else op
    record: dict[str, Any] = {"tag": f"%{tag}", "op": node.kind}
    for field in fields(node):
        value = getattr(node, field.name)
        if field.name == "settings":
            record |= {"parameters": dict(value)} if value else {}
        elif value is not None:
            record[field.name] = f"%{value}" if field.name in node.operand_fields else _plain(value)
    return record


def to_json(cmd: Command) -> str:
    """One operation to a line, so that versions of a file compare well."""
    lines = ",\n".join("  " + json.dumps(_record(tag, op)) for tag, op in enumerate(cmd.operations))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "operations": [\n{lines}\n]}}\n'


def from_json(text: str | bytes) -> Command:
    document = read_json(text, "the Command")
    if not isinstance(document, dict):
        raise RollerError('a Command is a JSON object with "version" and "operations"')
    if document.get("format", FORMAT) != FORMAT:
        raise RollerError(f"the file's format is {document['format']!r:.100}, not {FORMAT!r}")
    if "version" in document and document["version"] not in (VERSION, str(VERSION)):
        raise RollerError(f"the Command has version {document['version']!r:.100}; this Roller reads version {VERSION}")
    _check_keys(document, ["format", "version", "operations"], ["version", "operations"])
    if not isinstance(document["operations"], list):
        raise RollerError('"operations" must be a list')
    cmd = Command()
    tags: dict[str, Tag] = {}
    for position, record in enumerate(document["operations"]):
        try:
            _add(cmd, tags, position, record)
        except RollerError as error:
            raise RollerError(f"operations[{position}]: {error}") from None
    return cmd


def _check_keys(record: dict[str, Any], valid: list[str], required: list[str]) -> None:
    for key in record:
        if key not in valid:
            raise unknown("key", key, valid)
    for key in required:
        if key not in record:
            raise RollerError(f"the key {key!r} is missing")


def _add(cmd: Command, tags: dict[str, Tag], position: int, record: Any) -> None:
    if not isinstance(record, dict) or not isinstance(record.get("op"), str):
        raise RollerError('an operation is an object with the key "op", such as {"op": "Tensor", "name": "A"}')
    if record["op"] not in _KINDS:
        raise unknown("operation", record["op"], _KINDS)
    kind = _KINDS[record["op"]]
    valid = ["parameters" if field.name == "settings" else field.name for field in fields(kind)]
    _check_keys(record, ["op", "tag", *valid], [field.name for field in fields(kind) if field.default is MISSING])
    given = {key: _read(kind, key, record[key], tags) for key in valid if key in record}
    parameters = given.pop("parameters", {})
    if not isinstance(parameters, dict):
        raise RollerError('"parameters" must be an object, such as {"mac_m": 128}')
    op: Any = kind(**given, **({"settings": parameters} if parameters else {}))
    tag = cmd.add(op)
    label = str(record.get("tag", f"%{position}"))
    if label in tags:
        raise RollerError(f"the tag {label!r} is used twice")
    tags[label] = tag
    if isinstance(op, ops.Argument) and not op.name.startswith("%"):
        tags.setdefault(op.name, tag)


def _read(kind: type[Node], key: str, value: Any, tags: dict[str, Tag]) -> Any:
    if key in kind.operand_fields and isinstance(value, str):
        if value not in tags:
            raise unknown("tag", value, tags)
        return tags[value]
    if isinstance(value, list):
        return [int(item) if isinstance(item, float) and item.is_integer() else item for item in value]
    return Layout.from_dict(value) if key == "tile" and isinstance(value, dict) else value
