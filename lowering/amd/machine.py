"""AMD's instruction forms and synchronisation."""

from roller.lowering.amd.tables import F8F6F4
from roller.lowering.control import Barrier, Copy, Multiply, View
from roller.lowering.copies import FlatAccess, LoadToShared, byte_offset, fits_buffer
from roller.lowering.emit.bits import Piece, pack_vector, pieces_of, word_at, word_count
from roller.lowering.emit.builder import FLOAT, I32, I64, TRUE, Value, integer
from roller.lowering.emit.emitter import LOOP_METADATA
from roller.lowering.emit.machine import Machine, Operands
from roller.lowering.fragments import count
from roller.lowering.kernel_graph import OUTPUT
from roller.ops.expr import Index, constant_of, from_terms, partition, terms_of, variables
from roller.ops.types import BF16, FP16, FP32

_BUFFER = "ptr addrspace(8)"
_BUFFER_FLAGS = 0x27000
_BUFFER_BYTES = 2**31 - 1  # so an offset with its top bit set is out of range
_OUT_OF_RANGE = 1 << 31
_IMMEDIATE = 4096
_ARCHITECTURAL_SUMS = 128  # more sums than this stay in the accumulation registers

# LLVM would wait for all loads to LDS before any read of it. We count those waits, and say that the two never alias.
_SCOPES = '!2 = !{!"lds"}\n!3 = !{!"filled", !2}\n!4 = !{!"read", !2}\n!5 = !{!3}\n!6 = !{!4}'
_FILLS, _READS = ", !alias.scope !5, !noalias !6", ", !alias.scope !6, !noalias !5"

_MNEMONICS = {BF16: "bfloat", FP16: "half"}


class AmdMachine(Machine):
    device_scope = "agent"
    carries_vectors = True

    def module(self, symbol: str) -> str:
        arguments = ", ".join(map(str, self.arguments.values()))
        waves = -(-self.threads // self.target.wave_size * self.kernel.parameters.number("workgroups_per_cu") // 4)
        attributes = f'"amdgpu-flat-work-group-size"="{self.threads},{self.threads}" "amdgpu-waves-per-eu"="{waves}"'
        shared = f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align 1024"
        lines = [
            *[shared] * bool(self.shared_bytes),
            f"define amdgpu_kernel void @{symbol}({arguments}) {attributes} {{",
            "entry:",
            *self.code.lines,
            "}",
            *self.code.declarations.values(),
            LOOP_METADATA,
            _SCOPES,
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

    def access_metadata(self, view: View) -> str:
        return _READS if view.is_shared else ""

    def _uses_buffer(self, copy: Copy) -> bool:
        view = copy.views[0]
        return view.is_global and not isinstance(copy.instruction, FlatAccess) and fits_buffer(view)

    def _buffer(self, view: View, start: int, when: Value, immediate: bool) -> tuple[Value, Value, Value]:
        """A resource and the vector and scalar offsets. Bounds that all lanes share cost no vector instruction."""
        code, indices = self.code, self.indices
        assert view.memory
        by_lane, shared = partition(byte_offset(view.offset, view.memory.dtype) + start, ["lane"])
        small = [(atom, c) for atom, c in terms_of(shared) if atom.low >= 0 and 0 <= atom.high * c < 2**27]
        constant = constant_of(shared) if 0 <= constant_of(shared) < 2**27 else 0
        scalar: Index = from_terms(small[:6], constant)
        folded = constant % _IMMEDIATE if immediate else 0
        each = [bound for bound in view.bounds if "lane" in variables(bound[0])]
        alike = [bound for bound in view.bounds if bound not in each]
        base = code.advance(self.base(view.memory), indices.value(shared - scalar, I64))
        size = code.select(indices.holds(alike), integer(_BUFFER_BYTES, I64), 0)
        resource = code.call(
            _BUFFER, "llvm.amdgcn.make.buffer.rsrc.p8.p1", base, integer(0, "i16"), size, integer(_BUFFER_FLAGS)
        )
        vector = code.select(code.both(indices.holds(each), when), indices.value(by_lane, I32), _OUT_OF_RANGE)
        return resource, code.op("add nuw", vector, folded) if folded else vector, indices.value(scalar - folded, I32)

    def load_part(self, copy: Copy, start: int, size: int, when: Value) -> Value:
        if not self._uses_buffer(copy):
            return super().load_part(copy, start, size, when)
        kind = self.access_type(size)
        address = self._buffer(copy.views[0], start, when, immediate=True)
        return self.code.call(
            kind, f"llvm.amdgcn.raw.ptr.buffer.load.{_suffix(kind)}", *address, integer(0), pure=False
        )

    def store_part(self, copy: Copy, start: int, size: int, value: Value, when: Value) -> None:
        if not self._uses_buffer(copy):
            super().store_part(copy, start, size, value, when)
            return
        address = self._buffer(copy.views[0], start, when, immediate=True)
        self.code.call("void", f"llvm.amdgcn.raw.ptr.buffer.store.{_suffix(value.type)}", value, *address, integer(0))

    def copy_between(self, copy: Copy) -> None:
        source, destination = copy.views
        assert isinstance(copy.instruction, LoadToShared)
        resource, vector, scalar = self._buffer(source, 0, TRUE, immediate=False)  # an immediate would move LDS too
        first_lane = self.pointer(destination.given({"lane": 0}))
        size, zero = integer(copy.instruction.size_bytes), integer(0)
        function = "llvm.amdgcn.raw.ptr.buffer.load.lds"
        self.code.call("void", function, resource, first_lane, size, vector, scalar, zero, zero, metadata=_FILLS)

    # Arithmetic and synchronisation.

    def multiply(self, multiply: Multiply, operands: Operands) -> list[Piece]:
        code, instruction = self.code, multiply.instruction
        assert instruction
        total = pack_vector(code, operands["result"], 32, FLOAT)
        pairs = list(zip("ab", instruction.types, strict=True))
        a, b = (pack_vector(code, operands[role], dtype.bits, FLOAT if dtype is FP32 else I32) for role, dtype in pairs)
        function = f"llvm.amdgcn.{instruction.name}"
        if instruction.block:
            formats = [integer(F8F6F4.index(dtype)) for dtype in instruction.types]
            scaled = "scale_a" in operands or "scale_b" in operands
            scales = [x for role in "ab" for x in self._scale(operands.get(f"scale_{role}"), scaled)]
            result = code.call(
                total.type, f"{function}.{_suffix(a.type)}.{_suffix(b.type)}", a, b, total, *formats, *scales
            )
        else:
            if lane := _MNEMONICS.get(instruction.types[0]):
                a, b = (code.bitcast(x, f"<{word_count(x) * 2} x {lane}>") for x in (a, b))
            result = code.call(total.type, function, a, b, total, *[integer(0)] * 3)
        return pieces_of([result], 32, word_count(result))

    def _scale(self, pieces: list[Piece] | None, scaled: bool) -> tuple[Value, Value]:
        """Which byte of which register holds a lane's scale. Zeros on both sides select the unscaled instruction."""
        if pieces:
            word, bit = word_at(self.code, pieces[0])
            return integer(bit // 8), word
        # Hardware reads a constant's exponent field, so the scale of 1 must sit in a register.
        return integer(0), self.code.asm([I32], "", "=v,0", integer(127), pure=True)[0] if scaled else integer(0)

    def first_of_loop(self, value: Value, is_zero_sum: bool) -> Value:
        """LLVM keeps sums in the accumulation registers only if it cannot see that they all start as one constant."""
        sums = count(self.kernel.fragments[OUTPUT].registers) * len(self.kernel.job.products)
        if is_zero_sum and sums > _ARCHITECTURAL_SUMS:
            return self.code.asm([value.type], "", "=a,0", value)[0]
        return value

    def from_partner(self, value: Value, partner: int) -> Value:
        address = self.code.op("shl", self.code.op("xor", self.indices.variables["lane"], partner), 2)
        return self.code.call(I32, "llvm.amdgcn.ds.bpermute", address, value, pure=False)

    def _wait(self, loads: int | None) -> None:
        """Waits for all LDS accesses, and until at most so many vector memory accesses are under way."""
        loads = 63 if loads is None else min(loads, 63)
        self.code.call("void", "llvm.amdgcn.s.waitcnt", integer(loads & 15 | loads >> 4 << 14 | 7 << 4))

    def barrier(self, barrier: Barrier) -> None:
        self.code.asm([], "", "~{memory}")
        self.keep_order()
        self._wait(barrier.pending)
        self.code.call("void", "llvm.amdgcn.s.barrier")
        self.keep_order()
        self.code.asm([], "", "~{memory}")

    def release_stores(self) -> None:
        self.code.effect("void", 'fence syncscope("agent") release')

    def acquire_stores(self) -> None:
        self.code.effect("void", 'fence syncscope("agent") acquire')

    def keep_order(self) -> None:
        self.code.call("void", "llvm.amdgcn.sched.barrier", integer(0))


def _suffix(kind: str) -> str:
    """A type as the name of an overloaded intrinsic spells it."""
    return "v" + kind[1:-1].replace(" x ", "") if kind.startswith("<") else kind
