"""Assertions on the structure of a Command and of its kernels."""

import re
from collections import Counter
from typing import SupportsIndex

import networkx as nx

from roller.inspection import fused_tags, shared_accesses
from roller.ops import Command
from roller.ops.errors import RollerError, unknown
from roller.program import Program

Which = SupportsIndex | str | type  # a tag, an argument's name, or every operation of a class


def _tags(cmd: Command, which: Which) -> list[int]:
    if not isinstance(which, type | str | SupportsIndex):
        raise RollerError(f"name a tag, an argument or a class such as E_Max, not {which!r:.100}")
    if not isinstance(which, type):
        return [cmd.tag(which).index]
    found = [
        tag
        for tag, op in enumerate(cmd.operations)
        if isinstance(getattr(op, "op", None), which) or isinstance(op, which)
    ]
    if not found:
        raise AssertionError(f"the Command has no {which.__name__}:\n{cmd}")
    return found


def _compiled(program: Program) -> Program:
    if not isinstance(program, Program):
        raise RollerError(
            f"this takes a program, as roller.compile(cmd) and check(cmd).program give, not {program!r:.100}"
        )
    return program


def assert_feeds(subject: Command | Program, source: Which, user: Which, *, directly: bool = False) -> None:
    """Some `source` flows into some `user`; `directly` allows only loads and layouts between them."""
    __tracebackhide__ = True
    cmd = subject.command if isinstance(subject, Program) else subject
    graph, sources = cmd.graph, _tags(cmd, source)
    users = [cmd.stores.get(cmd.name(tag), tag) for tag in _tags(cmd, user)]
    for tag in users:
        near = {feeder for operand in graph.pred[tag] for feeder in (operand, cmd.source(operand))}
        if (near if directly else nx.ancestors(graph, tag)).intersection(sources):
            return
    named = [" or ".join(map(cmd.describe, tags)) for tags in (sources, users)]
    raise AssertionError(f"{named[0]} does not {'directly ' * directly}feed {named[1]}:\n{cmd}")


def assert_fused(program: Program, *operations: Which) -> None:
    """One kernel computes all of `operations`; with none given, the whole Command. An output stands for its store."""
    __tracebackhide__ = True
    cmd, kernels = _compiled(program).command, fused_tags(program)
    wanted = {cmd.stores.get(cmd.name(tag), tag) for which in operations for tag in _tags(cmd, which)}
    if inputs := [cmd.describe(tag) for tag in wanted if cmd.name(tag)]:
        raise RollerError(f"{inputs[0]} is computed by no kernel; name the operation that reads it")
    if not any((wanted or set().union(*kernels)) <= tags for tags in kernels):
        listed = (
            f"kernel {number}: {', '.join(map(cmd.describe, sorted(tags)))}" for number, tags in enumerate(kernels)
        )
        raise AssertionError("\n  ".join(["no one kernel computes them all:", *listed]))


def instructions(program: Program) -> Counter[str]:
    """How often each mnemonic stands in the assembly of the program's kernels."""
    mnemonic = re.compile(r"^\s+[{\s]*(?:@!?%?\w+\s+)?([a-z]\w*[\w.:]*)(?=[\s;]|$)(?<!:)", re.MULTILINE)
    listings = (kernel.binary.assembly.partition(".amdhsa_kernel")[0] for kernel in _compiled(program).kernels)
    return Counter(name for listing in listings for name in mnemonic.findall(listing))


def assert_uses(program: Program, instruction: str) -> None:
    """Some mnemonic starts with `instruction`, such as "v_mfma_scale" or "wgmma"."""
    __tracebackhide__ = True
    used = instructions(program)
    if not any(name.startswith(instruction) for name in used):
        hint = str(unknown("instruction", instruction, used)).partition(": ")[2]
        raise AssertionError(f"no instruction on {program.target.name} starts with {instruction!r}; {hint}")


def assert_no_spills(program: Program) -> None:
    __tracebackhide__ = True
    for kernel in _compiled(program).kernels:
        stats = kernel.binary.stats
        if "spills" not in stats:
            raise RollerError("spills are known only to NVIDIA's assembler, which comes with Roller's `cuda` extra")
        if stats["spills"]:
            raise AssertionError(f"{kernel.binary.symbol} spills {stats['spills']} registers: {dict(stats)}")


def assert_no_bank_conflicts(program: Program) -> None:
    """No lane's read or write of shared memory conflicts, by the addresses in the kernel graphs."""
    __tracebackhide__ = True
    for kernel in _compiled(program).kernels:
        for access in (access for graph in kernel.graphs for access in shared_accesses(graph)):
            if access.conflicts:
                buffer = re.sub(r"^t(\d+)_\d+", lambda tag: program.command.name(int(tag[1])), access.buffer.label)
                raise AssertionError(
                    f"in {kernel.binary.symbol}, a {'write' if access.writes else 'read'} of {buffer} takes "
                    f"{access.conflicts} extra passes; roller.draw(program, 'banks.svg', view='banks') shows where"
                )
