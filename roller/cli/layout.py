"""`roller layout`: lists the layouts, shows a safetensors file's tensors, or converts them."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from roller.data.files import Checkpoint, Description
    from roller.ops.layout import Layout

_RULE = "[PATTERN=]LAYOUT"
_SCALE_NAME = re.compile(r"scales?(_inv)?$", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"weight|blocks$", re.IGNORECASE)


def layout(
    source: Annotated[Path | None, typer.Argument(help="A safetensors file. Alone, its tensors are listed.")] = None,
    output: Annotated[Path | None, typer.Argument(help="The converted file. It may be the source.")] = None,
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar=_RULE,
            help="A new layout, such as aiter_weight or '*.weight=hipblaslt(fp4)'. With no pattern, a layout of scales "
            "takes the scales and any other the quantised weights. May be repeated; the last match wins.",
        ),
    ] = None,
    old: Annotated[
        list[str] | None,
        typer.Option("--from", metavar=_RULE, help="The layout that another tool left tensors in. May be repeated."),
    ] = None,
    shard: Annotated[
        bool, typer.Option("--shard", help="The file is part of a checkpoint, and may hold nothing that a rule picks.")
    ] = False,
) -> None:
    """List the named layouts, or convert the tensors of a safetensors file from one layout to another."""
    from roller.data.files import open_checkpoint
    from roller.ops.errors import RollerError

    if bool(to) != (output is not None) or ((old or shard) and not to):
        raise RollerError("a conversion needs both files and a layout: roller layout SOURCE OUTPUT --to LAYOUT")
    if source is None:
        _list_layouts()
        return
    with open_checkpoint(source) as checkpoint:
        if output is None:
            rows = [(name, str(t.dtype), str(t.shape), str(t.layout)) for name, t in checkpoint.tensors.items()]
            _print_table(("tensor", "type", "shape", "layout"), rows)
        else:
            _convert(checkpoint, output, old or [], to or [], shard)


def _print_table(headings: tuple[str, ...], rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if cell.isprintable() else repr(cell) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # one line a row, for grep
    with console.capture() as captured:
        console.print(table)
    typer.echo(re.sub(r" +\n", "\n", captured.get()), nl=False)


def _list_layouts() -> None:
    from roller.ops.layouts import NAMED

    rows: list[tuple[str, ...]] = []
    for name, build in NAMED.items():
        arguments = ", ".join(f"{p.name}={p.default!r}" for p in inspect.signature(build).parameters.values())
        rows.append((name, arguments, " ".join((build.__doc__ or "").split())))
    _print_table(("layout", "arguments", "what it is"), rows)


def _assign(rules: list[str], tensors: Mapping[str, "Description"], is_shard: bool) -> dict[str, "Layout"]:
    """The layout that the rules give to each tensor that they pick."""
    from roller.ops.errors import RollerError
    from roller.ops.layout_text import as_layout
    from roller.ops.layouts import is_for_scales
    from roller.ops.types import SCALE_TYPES

    matrices = [name for name, tensor in tensors.items() if len(tensor.shape) > 1]
    # Other tools store e4m3 scales as fp8, and often e8m0 ones as bytes.
    named = {name for name in matrices if _SCALE_NAME.search(name) and tensors[name].dtype.bits == 8}
    scales = [name for name in matrices if tensors[name].dtype in SCALE_TYPES or name in named]
    others = [name for name in matrices if name not in scales]
    narrow = [name for name in others if tensors[name].dtype.bits <= 8 and tensors[name].dtype != "bool"]
    unknown = [name for name in narrow if tensors[name].dtype == "uint8" and not _WEIGHT_NAME.search(name)]
    split = (rule.split("=", 1) if "=" in rule.partition("(")[0] else ("", rule) for rule in rules)
    parsed = [(pattern, as_layout(text)) for pattern, text in split]
    has_weights = any(not (pattern or chosen.is_plain or is_for_scales(chosen)) for pattern, chosen in parsed)
    assigned: dict[str, Layout] = {}
    for rule, (pattern, chosen) in zip(rules, parsed, strict=True):
        if pattern:
            picked = [name for name in matrices if fnmatchcase(name, pattern.strip())]
        elif chosen.is_plain:
            picked = matrices
        elif is_for_scales(chosen):
            picked = scales if scales or has_weights else unknown
        else:
            picked = narrow if narrow or is_shard else others
        if not picked and not is_shard:
            raise RollerError(f"{rule!r} picks no matrix: `roller layout FILE` lists the names for PATTERN=LAYOUT")
        assigned |= dict.fromkeys(picked, chosen)
    return assigned


def _with_layouts(tensors: Mapping[str, "Description"], layouts: Mapping[str, "Layout"]) -> dict[str, "Description"]:
    from roller.ops.errors import RollerError

    for name, chosen in layouts.items():
        try:
            chosen.resolve(tensors[name].dtype).check(tensors[name].shape, "it")
        except RollerError as error:
            raise RollerError(f"tensor {name!r}: {error}") from None
    return {name: replace(tensor, layout=layouts.get(name, tensor.layout)) for name, tensor in tensors.items()}


def _convert(
    checkpoint: "Checkpoint", output: Path, old_rules: list[str], new_rules: list[str], is_shard: bool
) -> None:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from roller.data import Packed, files, preSwizzle
    from roller.ops.errors import RollerError

    declared = _assign(old_rules, checkpoint.tensors, is_shard)
    old = _with_layouts(checkpoint.tensors, declared)
    for name, stated in declared.items():
        found = checkpoint.tensors[name]
        if not found.layout.is_plain and not found.layout.matches(stated, found.shape, found.dtype):
            raise RollerError(f"tensor {name!r} is recorded in layout {found.layout}, not {stated}: leave --from out")
        if not found.layout.is_plain:
            old[name] = found
        elif old[name].entry().nbytes != found.entry().nbytes:
            raise RollerError(f"tensor {name!r} of shape {found.shape} lacks the padding that layout {stated} has")
    assigned = _assign(new_rules, old, is_shard)
    new = _with_layouts(old, assigned)
    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as progress:
        task = progress.add_task("Converting", total=sum(tensor.entry().nbytes for tensor in new.values()))

        def converted(name: str) -> Packed:
            packed = Packed(checkpoint[name].data, old[name].shape, old[name].dtype, old[name].layout)
            packed = preSwizzle(packed, assigned[name]) if name in assigned else packed
            progress.advance(task, packed.nbytes)
            return packed

        kept = {name: checkpoint.entries[name] for name in new if new[name] == checkpoint.tensors[name] == old[name]}
        files.write(output, new, checkpoint.metadata, converted, kept)
    changed = [(name, str(old[name].layout), str(new[name].layout)) for name in new if old[name] != new[name]]
    if changed:
        _print_table(("tensor", "from", "to"), changed)
    orders = {name: (old[name].layout.tensor_order, x.tensor_order) for name, x in assigned.items() if not x.is_plain}
    if turned := [name for name in orders if orders[name] == ("N", "T")]:
        typer.echo(
            f"Note: {turned[0]!r} was stored by columns, as K x N weights are, and is now tiled by rows. "
            "Other libraries expect N x K: give such tensors the layout's transpose, as in 'aiter_weight().T'."
        )
    typer.echo(f"Wrote {output}: {len(changed)} of {len(new)} tensors converted.")
