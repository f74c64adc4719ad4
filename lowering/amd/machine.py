"""AMD's instruction forms and synchronisation."""

from collections.abc import Sequence
from functools import lru_cache

from roller.lowering.amd import matrix, tensor_copy
from roller.lowering.amd.numbers import AmdNumbers
from roller.lowering.amd.tables import AmdTarget
from roller.lowering.boxes import Box
from roller.lowering.control import Barrier, Copy, Multiply, View, find
from roller.lowering.copies import LaneExchange, LoadToShared, byte_offset, uses_buffer
from roller.lowering.emit.bits import Piece
from roller.lowering.emit.builder import I32, I64, TRUE, Value, integer
from roller.lowering.emit.emitter import LOOP_METADATA
from roller.lowering.emit.machine import GLOBAL, SHARED, Machine, Operands
from roller.lowering.kernel_graph import OUTPUT, WORKGROUP, KernelGraph
from roller.lowering.passes.hold_sums import holds_sums_apart
from roller.lowering.shared import Shared
from roller.lowering.toolchain import FINAL
from roller.ops.expr import Index, constant_of, from_terms, highest, partition, terms_of, variables

_BUFFER = "ptr addrspace(8)"
_BUFFER_FLAGS = {True: 0x27000, False: 0x31027000}  # for CDNA, and for the others
_BUFFER_BYTES = 2**31 - 1  # so an offset with its top bit set is out of range
_OUT_OF_RANGE = 1 << 31
_IMMEDIATE = 4096
_LARGEST_CONSTANT = 2**27
_SHARED_IMMEDIATE = 1 << 16
_MOST_PENDING = 63
_UNUSED_INPUTS = (
    *("dispatch-ptr", "dispatch-id", "queue-ptr", "implicitarg-ptr", "lds-kernel-id", "flat-scratch-init"),
    *(f"{name}-id-{axis}" for name in ("workgroup", "workitem", "cluster") for axis in "yz"),
)
_ZEROS = "@zeros = internal addrspace(1) constant [16 x i8] zeroinitializer, align 16"

# LLVM would wait for all loads to LDS before any read of it. We count those waits, and say that the two never alias.
_SCOPES = '!2 = !{!"lds"}\n!3 = !{!"filled", !2}\n!4 = !{!"read", !2}\n!5 = !{!3}\n!6 = !{!4}'
_FILLS, _READS = ", !alias.scope !5, !noalias !6", ", !alias.scope !6, !noalias !5"


@lru_cache(1024)
def _parted(offset: Index) -> tuple[Index, Index, Index]:
    """Into a buffer instruction's vector offset, its scalar offset, and what moves its base."""
    by_lane, shared = partition(offset, ["lane"])
    steady = partition(shared, ["k.tile"])[1]  # the rest moves the base, once for all of a step's loads
    small = [(atom, c) for atom, c in terms_of(steady) if atom.low >= 0 and c > 0]
    while highest(from_terms(small)) >= 2**30 - _LARGEST_CONSTANT:
        small.remove(max(small, key=lambda term: term[0].high * term[1]))
    return by_lane, from_terms(small), shared - from_terms(small)


class AmdMachine(Machine):
    carries_vectors = True
    target: AmdTarget

    def __init__(self, kernels: Sequence[KernelGraph]) -> None:
        super().__init__(kernels)
        self.numbers = AmdNumbers(self.code, self.target)

    def module(self, symbol: str) -> str:
        arguments = ", ".join(map(str, self.arguments.values()))
        sharing = self.kernel.parameters.workgroups_per_cu
        waves = -(-self.threads // self.target.wave_size * (sharing or 1) // 4)
        occupancy = f"{waves},{waves}" if sharing else waves  # for each SIMD: at least, and at most
        attributes = (
            f'"amdgpu-flat-work-group-size"="{self.threads},{self.threads}" "amdgpu-waves-per-eu"="{occupancy}"'
        )
        attributes += "".join(f' "amdgpu-no-{name}"' for name in _UNUSED_INPUTS)
        if self.target.is_cdna and not any(map(holds_sums_apart, self.kernels)):
            attributes += ' "amdgpu-agpr-alloc"="0"'
        if self.target.max_cluster > 1:  # zeros: there are none
            cluster = self.kernel.cluster()
            attributes += f' "amdgpu-cluster-dims"="{f"{cluster},1,1" if cluster > 1 else "0,0,0"}"'
        if words := self.target.entry_words:
            attributes += f" prologue [{len(words)} x i32] [{', '.join(str(integer(word)) for word in words)}]"
        shared = f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align 1024"
        lines = [
            FINAL,
            *[shared] * bool(self.shared_bytes),
            f"define amdgpu_kernel void @{symbol}({arguments}) {attributes} {{",
            "entry:",
            *self.code.lines,
            "}",
            *self.code.declarations.values(),
            LOOP_METADATA,
            _SCOPES,
            "!7 = !{}",
        ]
        return "\n".join(lines) + "\n"

    def ids(self) -> tuple[Value, Value, Value]:
        code, lanes = self.code, self.target.wave_size
        thread = code.call(I32, "llvm.amdgcn.workitem.id.x")
        wave = self.uniform(code.op("udiv", thread, lanes))
        return code.call(I32, "llvm.amdgcn.workgroup.id.x"), wave, code.op("urem", thread, lanes)

    def uniform(self, value: Value) -> Value:
        return self.code.call(I32, "llvm.amdgcn.readfirstlane.i32", value, pure=False)

    # Memory.

    def _entry(self, table: str, position: Index) -> Value:
        pointer = self.pointer(View(self._tables[table], "", offset=position))
        return self.code.pure(I32, f"load i32, {pointer}, align 4, !invariant.load !7")

    def pointer(self, view: View, further_bytes: int = 0, is_fill: bool = False) -> Value:
        """In LDS: a register that the K loop never changes, plus its stage's start, plus the instruction's offset."""
        if not isinstance(view.memory, Shared):
            return super().pointer(view, further_bytes)
        code, value = self.code, self.indices.value
        stage, rest = partition(byte_offset(view.offset, view.memory.dtype) + further_bytes, ["k.step"])
        place = self.places[view.memory.label]
        near = constant_of(rest) % _SHARED_IMMEDIATE
        address = code.op("add", code.cast("ptrtoint", Value(SHARED, "@shared"), I32), value(rest + place - near, I32))
        if is_fill and stage == 0 and "k.tile" in self.indices.variables:
            # Or LLVM would keep each load's address in a scalar register of its own, and run out of them.
            (address,) = code.asm([I32], "", "=s,0,s", address, self.indices.variables["k.tile"], pure=True)
        if stage != 0:  # opaque, or LLVM would step each address through the stages by itself
            address = code.op("add", address, code.asm([I32], "", "=s,0", value(stage, I32), pure=True)[0])
        return code.cast("inttoptr", code.op("add", address, near), SHARED)

    def access_metadata(self, view: View) -> str:
        return _READS if view.is_shared else ""

    def _buffer(self, copy: Copy, start: int, when: Value, immediate: bool) -> tuple[Value, Value, Value]:
        """A resource and the vector and scalar offsets. Bounds that all lanes share cost no vector instruction."""
        code, indices, view = self.code, self.indices, copy.views[0]
        assert view.memory
        offset = byte_offset(view.offset, view.memory.dtype) + start
        by_lane, scalar, far = _parted(offset - constant_of(offset))
        constant = constant_of(offset) if 0 <= constant_of(offset) < _LARGEST_CONSTANT else 0
        folded = constant % _IMMEDIATE if immediate else 0
        # An operand's lines are tested once, ahead of the K loop, into a register that it needs anyway.
        apart = {"lane"} if copy.frame == OUTPUT else {"lane", "m.tile", "n.tile"}
        each = [bound for bound in view.bounds if apart & variables(bound[0])]
        alike = [bound for bound in view.bounds if bound not in each]
        base = code.advance(self.base(view.memory), indices.value(far + (constant_of(offset) - constant), I64))
        size = code.select(indices.holds(alike), integer(_BUFFER_BYTES, I64), 0)
        flags = integer(_BUFFER_FLAGS[self.target.is_cdna])
        resource = code.call(_BUFFER, "llvm.amdgcn.make.buffer.rsrc.p8.p1", base, integer(0, "i16"), size, flags)
        vector = code.select(code.both(indices.holds(each), when), indices.value(by_lane, I32), _OUT_OF_RANGE)
        return (
            resource,
            code.op("add nuw", vector, folded) if folded else vector,
            indices.value(scalar + (constant - folded), I32),
        )

    def load_part(self, copy: Copy, start: int, size: int, when: Value) -> Value:
        view, kind = copy.views[0], self.access_type(size)
        if view.is_shared and not view.bounds:  # volatile, or LLVM would join reads into forms with other conflicts
            return self.code.effect(kind, f"load volatile {kind}, {self.pointer(view, start)}, align {size}{_READS}")
        if not uses_buffer(copy):
            return super().load_part(copy, start, size, when)
        function = f"llvm.amdgcn.raw.ptr.buffer.load.{matrix.mangled(kind)}"
        return self.code.call(kind, function, *self._buffer(copy, start, when, immediate=True), integer(0), pure=False)

    def store(self, copy: Copy, words: Sequence[Value], size_bytes: int, when: Value) -> None:
        if copy.frame == OUTPUT and len(words) == len(copy.elements) > 1 and holds_sums_apart(self.kernel):
            # LLVM would gather several instructions' sums in registers of their own kind, and may have none to spare.
            gathers = copy.elements[1] - copy.elements[0] != self.kernel.fragments[OUTPUT].registers[0].step
            words = [self.code.asm([I32], "", "=v,0", word, pure=True)[0] if gathers else word for word in words]
        super().store(copy, words, size_bytes, when)

    def store_part(self, copy: Copy, start: int, size: int, value: Value, when: Value) -> None:
        if not uses_buffer(copy):
            super().store_part(copy, start, size, value, when)
            return
        address = self._buffer(copy, start, when, immediate=True)
        function = f"llvm.amdgcn.raw.ptr.buffer.store.{matrix.mangled(value.type)}"
        self.code.call("void", function, value, *address, integer(0))

    def copy_between(self, copy: Copy) -> None:
        code, instruction, (source, destination), zero = self.code, copy.instruction, copy.views, integer(0)
        if isinstance(instruction, Box):
            groups = tensor_copy.descriptor(self, copy, self._receivers(source) or zero)
            if len(source.bounds) <= 2:
                code.call("void", "llvm.amdgcn.tensor.load.to.lds.d2", *groups[:2], zero)
            else:
                code.call("void", "llvm.amdgcn.tensor.load.to.lds", *groups, zero)
            return
        assert isinstance(instruction, LoadToShared)
        if instruction.checks_bounds:
            resource, vector, scalar = self._buffer(copy, 0, TRUE, immediate=False)  # an immediate would move LDS too
            arguments = (
                resource,
                self.pointer(destination.given({"lane": 0}), is_fill=True),
                integer(instruction.size_bytes),
            )
            code.call(
                "void", "llvm.amdgcn.raw.ptr.buffer.load.lds", *arguments, vector, scalar, zero, zero, metadata=_FILLS
            )
            return
        code.declarations["zeros"] = _ZEROS
        pointer = code.select(self.indices.holds(source.bounds), self.pointer(source), Value(GLOBAL, "@zeros"))
        mask = [receivers] if (receivers := self._receivers(source)) else []
        function = f"llvm.amdgcn.{'cluster' if mask else 'global'}.load.async.to.lds.b{8 * instruction.size_bytes}"
        code.call("void", function, pointer, self.pointer(destination), zero, zero, *mask, metadata=_FILLS)

    def _receivers(self, source: View) -> Value | None:
        """A bit for each workgroup of the cluster that loads the same tile, if there are others."""
        kernel = self.kernel
        rank, along_m = WORKGROUP % kernel.cluster(), kernel.cluster("m")
        for axis, step, first in (("m", 1, rank // along_m * along_m), ("n", along_m, rank % along_m)):
            if kernel.cluster(axis) > 1 and not kernel.coordinates.sources(source.dimension, axis):
                pattern = sum(1 << step * i for i in range(kernel.cluster(axis)))
                return self.code.op("shl", integer(pattern), self.indices.value(first, I32))
        return None

    def exchange(self, copy: Copy, words: Sequence[Value]) -> list[Value]:
        entry = copy.instruction
        assert isinstance(entry, LaneExchange)
        whole = self.access_type(entry.run * entry.bits // 8)
        kind = f"<{entry.run} x i16>" if entry.bits == 16 else whole
        function = f"llvm.amdgcn.{entry.name}.{matrix.mangled(kind)}"
        value = self.code.call(kind, function, self.pointer(copy.views[0]), pure=False, metadata=_READS)
        return [self.code.bitcast(value, whole)]

    # Arithmetic and synchronisation.

    def multiply(self, multiply: Multiply, operands: Operands) -> list[Piece]:
        return matrix.multiply(self.code, self.kernel.job, multiply, operands)

    def in_any_lane(self, condition: Value) -> Value:
        kind = f"i{self.target.wave_size}"
        return self.code.compare("ne", self.code.call(kind, f"llvm.amdgcn.ballot.{kind}", condition, pure=False), 0)

    def pinned(self, values: Sequence[Value]) -> list[Value]:
        return [self.code.asm([value.type], "", "=a,0", value)[0] for value in values]

    def from_partner(self, value: Value, partner: int) -> Value:
        address = self.code.op("shl", self.code.op("xor", self.indices.variables["lane"], partner), 2)
        return self.code.call(I32, "llvm.amdgcn.ds.bpermute", address, value, pure=False)

    def _wait(self, pending: int | None) -> None:
        """Waits for all LDS accesses, and until at most so many asynchronous copies are under way."""
        loads = _MOST_PENDING if pending is None else min(pending, _MOST_PENDING)
        if self.target.is_cdna:
            self.code.call("void", "llvm.amdgcn.s.waitcnt", integer(loads & 15 | loads >> 4 << 14 | 7 << 4))
            return
        copies = [copy for copy in find(self.kernel.body, Copy) if copy.is_asynchronous and pending is not None]
        counters = {"tensorcnt" if isinstance(copy.instruction, Box) else "asynccnt": loads for copy in copies}
        for counter, most in (counters | {"dscnt": 0}).items():
            self.code.call("void", f"llvm.amdgcn.s.wait.{counter}", integer(most, "i16"))

    def barrier(self, barrier: Barrier) -> None:
        self.code.asm([], "", "~{memory}")
        self.keep_order()
        self._wait(barrier.pending)
        if barrier.threads != self.target.wave_size:
            self.code.call("void", "llvm.amdgcn.s.barrier")
        if barrier.priority is not None:
            self.code.call("void", "llvm.amdgcn.s.setprio", integer(barrier.priority, "i16"))
        self.keep_order()
        self.code.asm([], "", "~{memory}")

    def release_stores(self) -> None:
        self.code.effect("void", 'fence syncscope("agent") release')

    def count_in(self, counter: Value, amount: int) -> Value:
        return self.code.effect(I32, f'atomicrmw add {counter}, i32 {amount} syncscope("agent") acq_rel, align 4')

    def acquire_stores(self) -> None:
        self.code.effect("void", 'fence syncscope("agent") acquire')

    def keep_order(self) -> None:
        self.code.call("void", "llvm.amdgcn.sched.barrier", integer(0))
