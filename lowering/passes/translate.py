"""From a job to a kernel graph of whole-tensor nodes, with each tensor's layout spliced into the coordinate graph."""

from collections.abc import Sequence

from roller.lowering import job as values
from roller.lowering.control import Combine, Compute, Copy, Multiply, Node, Operand, Register, View
from roller.lowering.job import AXES, Job, Place, Value
from roller.lowering.kernel_graph import FACTOR, OUTPUT, KernelGraph
from roller.lowering.target import Target
from roller.ops.expr import Index, highest, is_looked_up, known_factor, round_up, variables
from roller.ops.transforms import Formula


def translate(job: Job, target: Target) -> KernelGraph:
    kernel = KernelGraph(job, target)
    translator = _Translator(kernel)
    stores = []
    for write in job.writes:
        source = translator.register(write.value, OUTPUT)
        when = translator.register(write.when, OUTPUT) if write.when else None
        stores.append(Copy(source, translator.view(write.place, OUTPUT, stored=True), OUTPUT, when))
    kernel.body = (*translator.nodes, *stores)
    return kernel


class _Translator:
    def __init__(self, kernel: KernelGraph) -> None:
        self.kernel = kernel
        self.nodes: list[Node] = []
        self.registers: dict[tuple[Value, str], Register] = {}
        self.places: dict[Place, str] = {}

    def operand(self, value: Value, frame: str) -> Operand:
        return value if isinstance(value, values.Constant | values.Argument) else self.register(value, frame)

    def register(self, value: Value, frame: str) -> Register:
        waiting = [value]  # not by recursion: one operation may be a chain of twenty primitives
        while waiting:
            last = waiting[-1]
            own = last.inputs if isinstance(last, values.Apply) else ()
            computed = (x for x in own if not isinstance(x, values.Constant | values.Argument))
            if first := next((x for x in computed if (x, frame) not in self.registers), None):
                waiting.append(first)
            elif (waiting.pop(), frame) not in self.registers:
                self.nodes.append(self.node(last, frame))
        return self.registers[value, frame]

    def node(self, value: Value, frame: str) -> Node:
        def result(stem: str) -> Register:
            self.registers[value, frame] = Register(f"{stem}_{len(self.registers)}", value.dtype, frame)
            return self.registers[value, frame]

        match value:
            case values.Read(place=place):
                when = self.register(value.when, frame) if value.when else None
                return Copy(self.view(place, frame), result(place.memory.label), frame, when)
            case values.Position(index=index):
                register = result("position")
                axes = tuple(axis for axis in AXES if axis in variables(index))
                self.kernel.coordinates.connect(Formula(str(index), axes, (index,)), axes, [register.name])
                return Copy(View(None, register.name, tuple(self.limits(axes).items())), register, frame)
            case values.Apply():
                arguments = tuple(self.operand(x, frame) for x in value.operands)
                return Compute(result(value.op), value.op, arguments)
            case values.Reduce():
                source = self.register(value.source, frame)
                return Combine(result(value.op), value.op, source, value.axis, value.block or 0)
            case values.Product():
                roles = {role: x for role in ("a", "b", "scale_a", "scale_b", FACTOR) if (x := getattr(value, role))}
                registers = {role: self.register(x, role) for role, x in roles.items()}
                return Multiply(result("sum"), **registers, overwrites=True)  # type: ignore[arg-type]
        assert isinstance(value, values.Constant | values.Argument)
        return Compute(result("constant"), "convert", (value,))

    def limits(self, axes: Sequence[str]) -> dict[str, Index]:
        """A tile holds one matrix, so it cannot run past the batch."""
        job = self.kernel.job
        limits = {axis: job.size(axis) for axis in axes if axis != "b"}
        if job.groups and "m" in limits:
            limits["m"] = self.kernel.declare("m.end", highest(job.size("m")) + 1)
        return limits

    def view(self, place: Place, frame: str, stored: bool = False) -> View:
        memory, coordinates = place.memory, self.kernel.coordinates
        if place not in self.places:
            earlier = sum(other.memory.label == memory.label for other in self.places)
            self.places[place] = prefix = memory.label + "'" * earlier
            indices = (place.batch, place.row, place.col)
            formula = Formula(f"({', '.join(map(str, indices))})", place.axes, indices)
            coordinates.connect(formula, place.axes, [f"{prefix}.{name}" for name in ("batch", "row", "col")])
            coordinates.splice(memory.edges(), prefix)
        prefix = self.places[place]
        limits = self.limits(place.axes) | dict(place.ends)
        for name, index, size in (("row", place.row, memory.rows), ("col", place.col, memory.cols)):
            if is_looked_up(index):
                limits[f"{prefix}.{name}"] = size  # looked up, so it may be anything
            axis = str(index)
            if limits.get(axis) != size or axis == "k":
                continue
            if frame != OUTPUT:  # what lies in the padding reaches only results that are never stored
                limits[axis] = max(size, memory.padded(name), key=known_factor)
            elif stored and known_factor(memory.padded(name)) % memory.dtype.group == 0:
                # A store of the last value takes the padding in its bytes along.
                limits[axis] = round_up(size, memory.dtype.group) if memory.packs_along(name) else size
        return View(memory, f"{prefix}.address", tuple(limits.items()))
