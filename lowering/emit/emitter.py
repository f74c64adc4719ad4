"""From kernel graphs to LLVM IR: one rule for each kind of control node."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import gcd
from typing import Any

from roller.lowering import control
from roller.lowering.control import Body, Node, Operand, Register, Use, View, every
from roller.lowering.copies import LaneExchange
from roller.lowering.emit.bits import Piece, any_set, code_of, float_of, pack, pack_vector, pieces_of
from roller.lowering.emit.builder import FLOAT, I32, TRUE, Value, integer, real, vector_of
from roller.lowering.emit.indices import HIDDEN_ZERO, width
from roller.lowering.emit.machine import Machine
from roller.lowering.job import Argument, Constant
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.lane_packing import LanePacking
from roller.lowering.variant import ScalarBits
from roller.ops.expr import Index
from roller.ops.types import FP32

_ZERO = Piece(real(0.0))
ROLLED = ", !llvm.loop !0"
LOOP_METADATA = '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}'


@dataclass(frozen=True)
class Part:
    """A kernel graph within a launch: the workgroups from `first` up to `last` run it, if its job's guard holds."""

    kernel: KernelGraph
    first: Index = 0
    last: Index | None = None  # None: all that follow


class Emitter:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.code, self.indices = machine, machine.code, machine.indices
        self.registers: dict[tuple[str, int], Piece] = {}

    def kernel(self, symbol: str, parts: Sequence[Part]) -> str:
        machine, code, indices = self.machine, self.code, self.indices
        workgroup, wave, lane = machine.ids()
        indices.restore(ids := {"lane": lane, "wave": wave})
        machine.warm_up()
        if any(part.kernel.job.guard != 1 for part in parts):
            machine.follow_predecessor()
        done = code.fresh("done")
        for part in parts:
            indices.restore(ids)
            own = code.op("sub", workgroup, indices.value(part.first, I32))
            indices.assign("workgroup", own)
            runs = TRUE if part.kernel.job.guard == 1 else indices.holds([(0, part.kernel.job.guard)])
            if part.last is not None:
                runs = code.both(runs, code.compare("ult", own, indices.value(part.last - part.first, I32)))
            taken, skipped = code.fresh("part"), code.fresh("skipped")
            code.branch(runs, taken, skipped)
            code.start(taken)
            with code.scope():
                self.registers = {}
                machine.enter(part.kernel)
                if not control.find(part.kernel.body, control.Follow):
                    machine.follow_predecessor()
                self.body(part.kernel.body)
                machine.leave()
            code.jump(done)
            code.start(skipped)
        code.jump(done)
        code.start(done)
        code.effect("void", "ret void")
        return machine.module(symbol)

    def body(self, body: Body) -> None:
        for node in body:
            _RULES[type(node)](self, node)

    # Registers.

    def get(self, register: Register, elements: Iterable[int]) -> list[Piece]:
        name, mask = register.name, register.mask
        return [self.registers[name, element & mask] for element in elements]

    def put(self, register: Register, elements: Iterable[int], pieces: Iterable[Piece]) -> None:
        self.registers.update(zip(((register.name, element) for element in elements), pieces, strict=True))

    def operand(self, operand: Operand, elements: Sequence[int]) -> list[Piece]:
        if isinstance(operand, Register):
            return self.get(operand, elements)
        if isinstance(operand, Argument):
            return [Piece(self.machine.argument(ScalarBits(operand.name), I32))] * len(elements)
        assert isinstance(operand, Constant)
        bits = real(operand.number) if operand.dtype is FP32 else integer(int(operand.dtype.encode(operand.number)))
        return [Piece(bits)] * len(elements)

    def _packed(self, use: Use) -> list[Value]:
        register, pieces = use[0], self.get(*use)
        if self.machine.carries_vectors or register.dtype.bits == 6:
            return [pack_vector(self.code, pieces, register.dtype.bits, FLOAT if register.dtype is FP32 else I32)]
        if register.dtype is FP32:
            return [float_of(self.code, piece) for piece in pieces]
        return pack(self.code, pieces, register.dtype.bits)

    def _unpack(self, use: Use, values: Sequence[Value]) -> None:
        self.put(*use, pieces_of(values, use[0].dtype.bits, len(use[1])))

    def _changed(self, body: Body, among: Callable[[tuple[str, int]], bool]) -> list[Use]:
        """The elements that a body writes and that are `among` the wanted, in the runs that first write them."""
        seen: set[tuple[str, int]] = set()
        found = []
        for register, elements in (use for node in every(body) for use in node.writes):
            fresh = tuple(e for e in elements if (register.name, e) not in seen and among((register.name, e)))
            seen.update((register.name, element) for element in fresh)
            if fresh:
                found.append((register, fresh))
        return found

    # Data.

    def copy(self, copy: control.Copy) -> None:
        machine, code = self.machine, self.code
        if copy.is_asynchronous:
            machine.copy_between(copy)
            return
        (view,) = copy.views
        register = copy.source if isinstance(copy.source, Register) else copy.destination
        assert isinstance(register, Register)
        dtype, length = register.dtype, len(copy.elements)
        when = code.compare("ne", code_of(code, self.get(copy.when, copy.elements)[0], 8), 0) if copy.when else TRUE
        size_bytes = max(length, dtype.group) * dtype.bits // 8
        if register is copy.source:
            pieces = self.get(register, copy.elements)
            if isinstance(copy.instruction, LanePacking):
                words = [self._collected(copy.instruction, pieces, dtype.bits)]
            else:
                words = pack(code, pieces, dtype.bits)
            if isinstance(copy.instruction, LaneExchange):
                machine.exchange(copy, words)
            else:
                machine.store(copy, words, size_bytes, when)
            return
        if view.memory is None:
            words = [code.select(self.indices.holds(view.bounds), self.indices.value(view.offset, I32), 0)]
        elif isinstance(copy.instruction, LaneExchange):
            words = machine.exchange(copy, ())
        else:
            words = machine.load(copy, size_bytes, when)
        if length < dtype.group:  # one value out of the bytes of its group
            words = [code.op("lshr", words[0], self.indices.value(view.offset % dtype.group * dtype.bits, I32))]
        self._unpack((register, copy.elements), words)

    def _collected(self, packing: LanePacking, pieces: Sequence[Piece], bits: int) -> Value:
        code, word = self.code, integer(0)
        for piece, place in zip(pieces, packing.places, strict=True):
            word = code.op("or", word, code.op("shl", code_of(code, piece, bits), place * bits))
        for partner, place in packing.partners:
            word = code.op("or", word, code.op("shl", self.machine.from_partner(word, partner), place * bits))
        return word

    def compute(self, node: control.Compute) -> None:
        if node.op == "zero":
            pieces = [_ZERO] * len(node.elements)
        else:
            operands = [self.operand(argument, node.elements) for argument in node.arguments]
            dtypes = [argument.dtype for argument in node.arguments]
            pieces = self.machine.numbers.compute(node.op, node.result.dtype, dtypes, operands)
        self.put(node.result, node.elements, pieces)

    def combine(self, node: control.Combine) -> None:
        machine, code, dtype = self.machine, self.code, node.source.dtype

        def merged(a: Value, b: Value) -> Value:
            if node.op == "add" and dtype.is_float:
                return code.bitcast(code.op("fadd", code.bitcast(a, FLOAT), code.bitcast(b, FLOAT)), I32)
            if node.op == "add":
                return code.op("add", a, b)
            return code.call(I32, "llvm.umax.i32", a, b)  # floats that are not negative order as their bits do

        values = []
        for element in node.elements:
            parts = self.get(node.source, [element + part for part in node.parts])
            codes = (code_of(code, part, dtype.bits) for part in parts)
            values.append(machine.numbers.any_not_zero(parts, dtype) if node.op == "any" else reduce(merged, codes))
        partners, lane_bits = node.partners, machine.target.wave_size.bit_length() - 1
        if node.op != "add" and machine.finds_maximum and partners[:lane_bits] == tuple(2**i for i in range(lane_bits)):
            values, partners = list(map(machine.wave_maximum, values)), partners[lane_bits:]
        for partner in (partner for partner in partners if partner < machine.target.wave_size):
            values = [merged(value, machine.from_partner(value, partner)) for value in values]
        if node.exchange:
            values = self._across_waves(node, values, merged)
        self.put(node.result, node.elements, map(Piece, values))

    def _across_waves(
        self, node: control.Combine, values: Sequence[Value], merged: Callable[[Value, Value], Value]
    ) -> list[Value]:
        """Every wave gets a maximum. Only the first gets a sum, added in the waves' order, since only it stores one."""
        machine, code, threads = self.machine, self.code, self.machine.kernel.threads
        thread = machine.kernel.thread(threads)
        steps = [partner for partner in node.partners if partner >= machine.target.wave_size]
        rank = sum(thread // step % 2 * step for step in steps)
        sharers = sorted(map(sum, product(*((0, step) for step in steps))))
        lone = node.op == "add"
        size = gcd(len(values), 4)

        def place(whose: Index, first: int) -> Value:
            return machine.pointer(View(node.exchange, "", offset=whose * size + first * threads))

        machine.barrier(control.Barrier())
        with code.only_if(self.indices.holds([(0, rank)] * lone)):
            for first in range(0, len(values), size):
                vector = code.vector(values[first : first + size])
                code.effect("void", f"store {vector}, {place(thread, first)}, align {4 * size}")
        machine.barrier(control.Barrier())
        totals, kind, skipping = list(values), vector_of(size, I32), code.block
        with code.only_if(self.indices.holds([(rank, 1)] * lone)):
            for sharer, first in product(sharers[lone:], range(0, len(values), size)):
                vector = code.effect(kind, f"load {kind}, {place(thread - rank + sharer, first)}, align {4 * size}")
                for i in range(size):
                    totals[first + i] = merged(totals[first + i], code.lane(vector, i))
            loading = code.block
        return self._joined([(totals, loading), (list(values), skipping)]) if lone else totals

    def recount(self, node: control.Recount) -> None:
        self.indices.assign("lane", lane := self.machine.number_afresh("lane"))
        if node.strides:
            self.indices.assign(HIDDEN_ZERO, self.machine.uniform(lane))  # the first lane's number

    def multiply(self, node: control.Multiply) -> None:
        assert node.instruction
        roles = [role for role in ("a", "b", "scale_a", "scale_b") if isinstance(getattr(node, role), Register)]
        operands = {role: self.get(*node.use(role)) for role in roles + ["result"] * (not node.overwrites)}
        if node.instruction.name == "fma":
            a, b, total = (float_of(self.code, operands[role][0]) for role in ("a", "b", "result"))
            pieces = [Piece(self.code.call(FLOAT, "llvm.fma.f32", a, b, total))]
        else:
            pieces = self.machine.multiply(node, operands)
        self.put(*node.use("result"), pieces)

    def issue(self, node: control.Issue) -> None:
        self.machine.begin_multiplies()
        self.body(node.body)
        self.machine.end_multiplies()

    def pin(self, node: control.Pin) -> None:
        for use in node.results:
            self._unpack(use, self.machine.pinned(self._packed(use)))

    def any_set(self, node: control.AnySet) -> None:
        pieces = [piece for use in node.codes for piece in self.get(*use)]
        found = self.machine.in_any_lane(any_set(self.code, pieces, node.bits))
        self.indices.assign(str(node.variable), self.code.resize(found, I32))

    def arrive(self, node: control.Arrive) -> None:
        machine, code, indices = self.machine, self.code, self.indices
        mailbox = machine.base(node.mailbox)
        machine.release_stores()
        machine.barrier(control.Barrier())
        with code.only_if(indices.holds([(machine.kernel.thread(machine.kernel.threads), 1)])):
            counter = machine.pointer(node.counter)
            before = machine.count_in(counter, int(not node.only_if_last))
            is_last = code.compare("eq", before, indices.value(node.expected - 1, I32))
            with code.only_if(is_last):
                code.effect("void", f"store i32 0, {counter}, align 4")
            code.effect("void", f"store {code.resize(is_last, I32)}, {mailbox}, align 4")
        machine.barrier(control.Barrier())
        indices.assign(str(node.variable), machine.uniform(code.effect(I32, f"load i32, {mailbox}, align 4")))
        machine.acquire_stores()

    # Control.

    def let(self, node: control.Let) -> None:
        assert node.value is not None
        self.indices.assign(str(node.variable), self.indices.value(node.value, width(node.variable)))

    def loop(self, node: control.Loop) -> None:
        code, indices = self.code, self.indices
        kind = width(node.start, node.stop + node.step)
        start, stop, step = (indices.value(x, kind) for x in (node.start, node.stop, node.step))
        uses = self._changed(node.body, self.registers.__contains__)
        names = [name for name in self._assigned(node.body) if name in indices.variables]
        first = self._state(uses, names)
        outside = dict(self.registers), dict(indices.variables)
        top, after = code.fresh("loop"), code.fresh("after")
        ends = [(first, code.branch(indices.holds([(node.start, node.stop)]), top, after))]
        code.start(top)
        carried = [Value(value.type, code.fresh()) for value in (start, *first)]
        phis, counter = len(code.lines), carried[0]
        with code.scope():
            self._set_state(uses, names, carried[1:])
            for following in (*(code.fresh("again") for _ in range(node.copies - 1)), top):
                indices.assign(str(node.variable), code.resize(counter, width(node.variable)))
                self.body(node.body)
                last, counter = self._state(uses, names), code.op("add", counter, step)
                goes_on = code.compare("slt", counter, stop)
                ends.append((last, code.branch(goes_on, following, after, ROLLED * (following == top))))
                if following != top:
                    code.start(following)
        code.lines[phis:phis] = [
            f"{phi.name} = phi {phi.type} [{before.name}, %{ends[0][1]}], [{later.name}, %{ends[-1][1]}]"
            for phi, before, later in zip(carried, (start, *first), (counter, *last), strict=True)
        ]
        code.start(after)
        self.registers = outside[0]
        indices.restore(outside[1])
        self._set_state(uses, names, self._joined(ends))

    def _joined(self, ends: Sequence[tuple[list[Value], str]]) -> list[Value]:
        """The state where blocks meet, from each one's state and name."""
        states, blocks = zip(*ends, strict=True)
        return [self.code.phi(list(zip(values, blocks, strict=True))) for values in zip(*states, strict=True)]

    def branch(self, node: control.If) -> None:
        code, indices = self.code, self.indices
        outside = dict(self.registers), dict(indices.variables)
        both = node.body + node.otherwise
        uses = self._changed(both, lambda _: True)
        everywhere = set(self._assigned(node.body)) & set(self._assigned(node.otherwise))
        names = [name for name in self._assigned(both) if name in indices.variables or name in everywhere]
        labels, after = (code.fresh("then"), code.fresh("else")), code.fresh("after")
        code.branch(indices.holds([node.bound]), *labels)
        ends = []
        for label, body in zip(labels, (node.body, node.otherwise), strict=True):
            code.start(label)
            with code.scope():
                self.registers = {(r.name, e): Piece(Value(I32, "undef")) for r, some in uses for e in some} | outside[
                    0
                ]
                indices.restore(outside[1])
                self.body(body)
                ends.append((self._state(uses, names), code.jump(after)))
        code.start(after)
        self.registers = outside[0]
        indices.restore(outside[1])
        self._set_state(uses, names, self._joined(ends))

    def role(self, node: control.Role) -> None:
        code, indices = self.code, self.indices
        outside = dict(self.registers), dict(indices.variables)
        wave = code.op("sub", indices.variables["wave"], node.first_wave)
        taken, other = code.fresh("role"), code.fresh("other")
        code.branch(code.compare("ult", wave, node.waves), taken, other)
        code.start(taken)
        with code.scope():
            self.machine.take_role(node)
            # A workgroup's number that roles shared would be spilled. Their kernels start at the launch's first.
            indices.restore(outside[1] | {"wave": wave, "workgroup": self.machine.number_afresh("workgroup")})
            works = code.both(code.compare("eq", wave, 0), self.machine.in_one_lane()) if node.is_lone else TRUE
            with code.only_if(works):
                self.body(node.body)
            self.machine.leave()
        code.effect("void", "ret void")  # roles never join again: each has its own number of registers
        code.start(other)
        self.registers = outside[0]
        indices.restore(outside[1])

    @staticmethod
    def _assigned(body: Body) -> list[str]:
        return list(dict.fromkeys(str(n.variable) for n in every(body) if isinstance(n, control.Let | control.Arrive)))

    def _state(self, uses: Sequence[Use], names: Sequence[str]) -> list[Value]:
        return [value for use in uses for value in self._packed(use)] + [self.indices.variables[name] for name in names]

    def _set_state(self, uses: Sequence[Use], names: Sequence[str], values: Sequence[Value]) -> None:
        rest = iter(values)
        for register, elements in uses:
            whole = self.machine.carries_vectors or register.dtype.bits == 6
            words = 1 if whole else register.words(elements)
            self._unpack((register, elements), [next(rest) for _ in range(words)])
        for name, value in zip(names, rest, strict=True):
            self.indices.assign(name, value)


_RULES: dict[type[Node], Callable[[Emitter, Any], None]] = {
    control.Copy: Emitter.copy,
    control.Compute: Emitter.compute,
    control.Combine: Emitter.combine,
    control.Multiply: Emitter.multiply,
    control.Issue: Emitter.issue,
    control.Settle: lambda emitter, node: emitter.machine.settle(node.pending),
    control.Pin: Emitter.pin,
    control.Arrive: Emitter.arrive,
    control.Let: Emitter.let,
    control.Loop: Emitter.loop,
    control.If: Emitter.branch,
    control.Role: Emitter.role,
    control.Barrier: lambda emitter, node: emitter.machine.barrier(node),
    control.AnySet: Emitter.any_set,
    control.Follow: lambda emitter, _: emitter.machine.follow_predecessor(),
    control.Turn: lambda emitter, node: emitter.machine.turn(node.takes),
    control.Recount: Emitter.recount,
    control.KeepOrder: lambda emitter, _: emitter.machine.keep_order(),
    **dict.fromkeys(control.Token.__subclasses__(), lambda emitter, node: emitter.machine.token(node)),
}
