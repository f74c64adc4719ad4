"""Cuts a Command into jobs. Slices and gathers become addresses; what cannot be fused goes through a temporary."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from roller.lowering.fusing import Fusion, Output
from roller.lowering.job import Argument, Job, Memory, Value, Workspace
from roller.lowering.parameters import Parameters
from roller.lowering.symbols import Symbols
from roller.lowering.terms import Term
from roller.lowering.variant import Call
from roller.ops import Command
from roller.ops import elementwise as xops
from roller.ops import operations as ops
from roller.ops.expr import variables
from roller.ops.layout import Layout
from roller.ops.shapes import zero_factor, zero_tags


def cut(command: Command, call: Call, symbols: Symbols, parameters: Parameters) -> list[Job]:
    """The jobs, in the order in which they must run."""
    cutter = Cutter(command, call, symbols, parameters)
    for outputs in cutter.grouped_outputs():
        cutter.add_job(outputs)
    return cutter.jobs


class Cutter:
    def __init__(self, command: Command, call: Call, symbols: Symbols, parameters: Parameters) -> None:
        self.command, self.call, self.symbols, self.parameters = command, call, symbols, parameters
        self.jobs: list[Job] = []
        self.stored: dict[int, Memory] = {}  # tags whose values an earlier job has left in memory

    def tensor(self, tag: int) -> Memory:
        command, make = self.command, self.symbols.make
        name, dtype = command.name(tag), command.dtype(tag)
        layout, granule = command.layout(name), 128 // (2 if dtype.bits == 6 else dtype.bits)
        pitch = make("pitch", tag, granule) if layout.is_plain else None
        batch_stride = make("batch_stride", tag, granule) if command.values[tag].batched else 0
        sizes = make("rows", tag), make("cols", tag)
        return Memory(
            name, f"t{int(tag)}", dtype, layout, *sizes, pitch, batch_stride, self.call.storage[name].alignment
        )

    def grouped_outputs(self) -> list[list[Output]]:
        """Outputs of one shape share a job, unless each has products of its own and they read nothing in common."""
        groups: list[tuple[tuple[int, ...], set[int], list[Output]]] = []
        for tag in sorted(self.command.stores.values()):
            store = self.command.operations[tag]
            assert isinstance(store, ops.Store)
            value, target = self.command.source(store.value), self.command.source(store.tensor)
            op = self.command.operations[value]
            space = op.source if isinstance(op, ops.ScalesOf) else value if self.call.shapes[value] else target
            output, reach = Output(value, self.tensor(target), space, store.rows), self._fusable(value)
            for shape, reached, outputs in groups:
                separate = not reach & reached and all(map(self._has_product, (reach, reached)))
                if shape == self.call.shapes[space] and not separate:
                    reached |= reach
                    outputs.append(output)
                    break
            else:
                groups.append((self.call.shapes[space], reach, [output]))
        return [outputs for *_, outputs in groups]

    def _fusable(self, tag: int) -> set[int]:
        """The matrices that a value is made of, down to Tensors and products."""
        found, waiting = set(), [int(tag)]
        while waiting:
            tag = waiting.pop()
            if tag not in found and not self.command.values[tag].uniform:
                found.add(tag)
                op = self.command.operations[tag]
                waiting += [] if isinstance(op, ops.T_Mul) else map(int, op.operands)
        return found

    def _has_product(self, tags: set[int]) -> bool:
        return any(isinstance(self.command.operations[tag], ops.T_Mul) for tag in tags)

    def add_job(self, outputs: Sequence[Output], workspaces: tuple[Workspace, ...] = ()) -> None:
        # A variant that knew what divides M would hold for few calls, so it is told only where accesses run along M.
        job = Fusion(self, outputs, row_granule=1).job()
        if _runs_along_m(job):
            job = Fusion(self, outputs, row_granule=128).job()
        self.jobs.append(replace(job, name=f"{job.name}{len(self.jobs)}", workspaces=workspaces))
        for output in outputs:
            is_matrix = self.call.shapes[output.value]  # a single number may have gone to an empty Tensor
            if is_matrix and output.rows is None and output.memory.dtype is self.command.dtype(output.value):
                self.stored.setdefault(output.value, output.memory)

    def materialise(self, tag: int, by_columns: bool) -> Memory:
        """Adds a job that leaves a tag's value in memory. A quantiser's elements and scales are made together."""
        if tag not in self.stored:
            op = self.command.operations[tag]
            space = int(op.source) if isinstance(op, ops.ScalesOf) else tag
            quantizes = isinstance(self.command.operations[space], ops.BlockQuantize)
            workspaces, outputs = [], []
            for value in (space, space + 1) if quantizes else (tag,):
                rows, cols, batches = (self.symbols.make(kind, value) for kind in ("rows", "cols", "batch"))
                layout = Layout().T if by_columns else Layout()
                label = f"value{value}" + "_by_columns" * by_columns  # this job may first need the other order
                memory = Memory.temporary(label, self.command.dtype(value), layout, rows, cols)
                workspaces.append(Workspace(memory, batches))
                outputs.append(Output(value, memory, space))
            self.add_job(outputs, tuple(workspaces))
        return self.stored[tag]

    def zero_test(self, op: ops.Operation) -> dict[int, Term]:
        """For a product with Scalars: whether each of them, by its tag, is other than zero."""
        if not (isinstance(op, ops.T_Execute) and isinstance(op.op, xops.E_Mul)):
            return {}
        sources = {int(tag): self.command.operations[self.command.source(tag)] for tag in op.operands}
        return {
            tag: Term(Argument(x.dtype, x.name)).differs(0) for tag, x in sources.items() if isinstance(x, ops.Scalar)
        }

    @cached_property
    def needed_when(self) -> dict[int, Value | None]:
        """For each tag, a test of the Scalars that fails only if nothing needs it; None if something always does."""
        needs: dict[int, Term | None] = dict.fromkeys(self.command.stores.values())
        zeros = zero_tags(self.command, dict.fromkeys(self.command.scalars, 1))
        for tag in reversed(self.command.live()):
            op, need = self.command.operations[tag], needs.get(tag)
            if not isinstance(op, ops.T_Execute | ops.Load | ops.SubTileTranspose):
                need = None
            if tag not in needs or zero_factor(self.command, op, zeros) is not None:  # nothing is read through it
                continue
            for test in self.zero_test(op).values():
                need = test if need is None else need & test
            for operand in map(int, op.operands):
                earlier = needs.get(operand, need)
                needs[operand] = earlier and need and (need if earlier.value == need.value else earlier | need)
        return {tag: need.value if need else None for tag, need in needs.items()}


def _runs_along_m(job: Job) -> bool:
    """Whether a plain matrix has neighbours along m side by side, or an output is tiled."""
    matrices = [place for place in job.places if place.memory.layout.is_plain and len(set(place.axes) - {"b"}) > 1]
    fastest = (place.row if place.memory.layout.transposed else place.col for place in matrices)
    return any("m" in variables(x) for x in fastest) or not all(w.place.memory.layout.is_plain for w in job.writes)
