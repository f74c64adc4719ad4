"""`check`: seeded inputs, a guarded run, and a comparison with the reference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roller.data import Packed, as_packed, in_layout, preSwizzle
from roller.ops import BlockScale, Command, Tensor
from roller.ops.dimensions import Sizes, named_sizes
from roller.ops.errors import RollerError, unknown
from roller.ops.reference import Array, Reference, logical_values
from roller.program import Program, compile
from roller.testing.bounds import Bounds
from roller.testing.compare import mismatches, warn_if_lax
from roller.testing.guards import Guarded, run_guarded
from roller.testing.inputs import make_inputs, shapes_of, typed

DEFAULT_SIZES = {"M": 45, "N": 70, "K": 288}  # no multiple of a tile, and past one 32 x 8 tile of scales
Preparer = Callable[[NDArray[Any]], Any]


@dataclass(frozen=True)
class Checked:
    program: Program
    inputs: dict[str, Any]  # logical values
    outputs: dict[str, Array]


def check(
    subject: Command | Program,
    target: str | None = None,
    *,
    sizes: Sizes | None = None,
    seed: int = 0,
    inputs: Mapping[str, Any] | None = None,
    prepare: Mapping[str, Preparer] | None = None,
    **parameters: Any,
) -> Checked:
    """Runs a Command or a program on seeded inputs, and fails unless every output is right and no other byte changed.

    `sizes` is (M, N, K), or a dict as for `Command.example_shapes`; a program's default is the sizes that it was
    compiled for. `inputs` fixes some inputs' logical values.
    `prepare` maps a Tensor's name to your own host code, which takes its logical values and returns a Packed or the
    stored bytes; other Tensors go through `preSwizzle`. Other keywords go to `roller.compile`.
    """
    __tracebackhide__ = True
    if isinstance(subject, Program) and (target or parameters):
        raise RollerError("a program has its target and parameters already; pass its Command to choose others")
    pinned = subject.pinned_sizes if isinstance(subject, Program) else None
    sizes = (DEFAULT_SIZES if pinned is None else pinned) | named_sizes(sizes or {})
    cmd = subject.command if isinstance(subject, Program) else subject
    if not isinstance(cmd, Command):
        raise RollerError(f"check takes a Command or a program, not {subject!r:.100}")
    for name in prepare or {}:
        if name not in cmd.inputs:
            raise unknown("input to prepare", name, cmd.inputs)
    values = make_inputs(cmd, sizes, seed, inputs)
    shapes = cmd.output_shapes(cmd.example_shapes(sizes | shapes_of(cmd, values)))
    with_given = sizes | shapes_of(cmd, inputs or {})
    program = subject if isinstance(subject, Program) else compile(cmd, target, sizes=with_given, **parameters)
    run = _Run(program, values, shapes, prepare or {})
    if run.faults:
        words = ["program"] if subject is program else ["cmd", repr(program.target.name)]
        words += [f"{key}={value!r}" for key, value in {"sizes": sizes, "seed": seed, **parameters}.items()]
        words += [f"{key}={key}" for key, value in {"inputs": inputs, "prepare": prepare}.items() if value]
        again = f"check({', '.join(words)})"
        again = f"on {program.device}; repeat it with {again}"
        raise AssertionError("\n".join([*(run.misplaced() or run.sensitive_scales()), *run.faults, again]))
    warn_if_lax(run.bounds)
    return Checked(program, values, run.outputs)


class _Run:
    def __init__(
        self,
        program: Program,
        values: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        prepare: Mapping[str, Preparer],
    ) -> None:
        self.program, self.cmd, self.values, self.shapes, self.prepare = (
            program,
            program.command,
            values,
            shapes,
            prepare,
        )
        cmd = self.cmd
        self.tensors = {name: self._input(name) for name in cmd.inputs if name in values}
        self.tensors |= {name: Guarded(shape, cmd.dtype(name), cmd.layout(name)) for name, shape in shapes.items()}
        poisoned = {name: self.tensors[name].packed for name in shapes}
        scalars = {name: values[name] for name in cmd.scalars}
        reference = Reference(cmd, {**values, **poisoned})
        self.bounds = Bounds(reference, run_guarded(program, self.tensors, scalars))
        self.outputs = {name: packed.values() for name, packed in poisoned.items()}
        self.faults = mismatches(self.bounds, self.outputs)
        for name, guarded in self.tensors.items():
            if damage := guarded.damage():
                self.faults.append(f"the kernel wrote outside its outputs: at {name}, {damage}")

    def _input(self, name: str) -> Guarded:
        tensor, layout = self.cmd.argument(name, Tensor), self.cmd.layout(name)
        numbers = logical_values(self.values[name], tensor.dtype, tensor.order, name)
        logical = typed(numbers, tensor.dtype)
        if not np.array_equal(tensor.dtype.decode(logical.view(tensor.dtype.code_dtype)), numbers, equal_nan=True):
            raise RollerError(f"the values given for {name} do not fit {tensor.dtype}; round them to it first")
        if name not in self.prepare:
            data = preSwizzle(np.atleast_2d(logical), layout, tensor.dtype).data
        elif isinstance(made := self.prepare[name](logical), Packed):
            data = preSwizzle(in_layout(as_packed(made, tensor.dtype, what=name), layout, name), layout).data
        else:
            try:
                data = Packed(made, logical.shape, tensor.dtype, layout).data
            except RollerError as error:
                raise AssertionError(f"prepare[{name!r}] does not give the declared layout: {error}") from None
        return Guarded(logical.shape, tensor.dtype, layout, data)

    def _scales(self) -> list[str]:
        names = (self.cmd.name(op.scale) for op in self.cmd.operations if isinstance(op, BlockScale) and op.block)
        return list(dict.fromkeys(filter(None, names)))

    def misplaced(self) -> list[str]:
        """The prepared inputs that hold other values than they were made from."""
        found = []
        for name in self.prepare:
            read, meant = self.tensors[name].packed.values(), self.bounds.reference.given[name]
            differ = np.argwhere((read != meant) & ~(np.isnan(read) & np.isnan(meant)))
            if len(differ):
                kind = "scales" if name in self._scales() else "values"
                found.append(
                    f"the {kind} in {name} are not in their declared layout, "
                    f"{self.cmd.layout(name)}: read in it, {len(differ)} of {read.size} are wrong, the first at "
                    f"{differ[0].tolist()}"
                )
        return found

    def sensitive_scales(self) -> list[str]:
        """The scales whose places matter to the fault: with all of them equal, it goes away."""
        found = []
        for name in self._scales():
            given = self.bounds.reference.given[name]
            if len(np.unique(given)) > 1:
                equal = {**self.values, name: np.full(given.shape, given.flat[0])}
                if not _Run(self.program, equal, self.shapes, self.prepare).faults:
                    found.append(f"the scales in {name} are misread: with all of them equal, the result is right")
        return found
