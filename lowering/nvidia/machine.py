"""Hopper's instruction forms and synchronisation, as inline PTX."""

from collections.abc import Sequence

from roller.lowering.boxes import Box
from roller.lowering.control import Acquire, Await, Barrier, Commit, Copy, Multiply, Role, Token, View, find
from roller.lowering.copies import LaneExchange
from roller.lowering.emit.bits import Piece, pack
from roller.lowering.emit.builder import FLOAT, I32, I64, TRUE, Value, integer
from roller.lowering.emit.emitter import LOOP_METADATA
from roller.lowering.emit.machine import SHARED, Machine, Operands
from roller.lowering.fragments import Digit, count
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.nvidia.numbers import NvidiaNumbers
from roller.lowering.shared import Shared
from roller.lowering.variant import TensorMap
from roller.ops.expr import Index, constant_of

_MEMORY = "~{memory}"
_SWIZZLE_CODES = {1: 0, 8: 1, 4: 2, 2: 3}  # by modulus
_EVICT_FIRST = 0x12F0000000000000  # what createpolicy gives for it
_TURN_BARRIERS = 14  # and 15; those from 2 up join each group of threads
_CONSTRAINTS = {I32: "r", I64: "l", FLOAT: "f", "i16": "h", "i1": "b"}


class NvidiaMachine(Machine):
    numbers_class = NvidiaNumbers
    finds_maximum = True

    def module(self, symbol: str) -> str:
        by_value = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
        arguments = (
            f"{by_value} {x.name}" if isinstance(key, TensorMap) else str(x) for key, x in self.arguments.items()
        )
        attributes = f'"nvvm.maxntid"="{self.threads}"'
        if self.kernel.job.products:
            attributes += f' "nvvm.minctasm"="{self.kernel.parameters.number("workgroups_per_cu")}"'
        lines = [
            "@shared = external addrspace(3) global [0 x i8], align 1024",
            f"define ptx_kernel void @{symbol}({', '.join(arguments)}) {attributes} {{",
            "entry:",
            *self.code.lines,
            "}",
            *self.code.declarations.values(),
            LOOP_METADATA,
        ]
        return "\n".join(lines) + "\n"

    def ptx(self, text: str, *arguments: Value, results: Sequence[str] = (), memory: bool = True) -> list[Value]:
        constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [
            _CONSTRAINTS.get(x.type, "l") for x in arguments
        ]
        return self.code.asm(results, text, ",".join(constraints + [_MEMORY] * memory), *arguments)

    def ids(self) -> tuple[Value, Value, Value]:
        code = self.code
        thread = code.call(I32, "llvm.nvvm.read.ptx.sreg.tid.x")
        wave = self.uniform(code.op("udiv", thread, 32))
        return code.call(I32, "llvm.nvvm.read.ptx.sreg.ctaid.x"), wave, code.op("urem", thread, 32)

    def number_afresh(self, of: str) -> Value:
        register, mask = {"lane": ("laneid", 31), "workgroup": ("ctaid.x", 2**31 - 1)}[of]
        return self.code.op("and", self.ptx(f"mov.u32 $0, %{register};", results=[I32])[0], mask)

    def in_one_lane(self) -> Value:
        # Under a test of the lane's number, ptxas would put each box copy in a loop over the active lanes.
        return self.ptx("elect.sync _|$0, -1;", results=["i1"])[0]

    def uniform(self, value: Value) -> Value:
        return self._shuffle("idx", value, 0)

    def from_partner(self, value: Value, partner: int) -> Value:
        return self._shuffle("bfly", value, partner)

    def in_any_lane(self, condition: Value) -> Value:
        return self.code.call("i1", "llvm.nvvm.vote.any.sync", integer(-1), condition, pure=False)

    def wave_maximum(self, value: Value) -> Value:
        return self.code.call(I32, "llvm.nvvm.redux.sync.umax", value, integer(-1), pure=False)

    def _shuffle(self, mode: str, value: Value, lane: int) -> Value:
        function = f"llvm.nvvm.shfl.sync.{mode}.i32"
        return self.code.call(I32, function, integer(-1), value, integer(lane), integer(31), pure=False)

    def warm_up(self) -> None:
        copies = (copy for kernel in self.kernels for copy in find(kernel.body, Copy))
        boxes = (copy.instruction for copy in copies if isinstance(copy.instruction, Box))
        if maps := dict.fromkeys(box.tensor_map for box in boxes):
            with self.code.only_if(self.indices.holds([(self.kernel.thread(self.threads), 1)])):
                for tensor_map in maps:
                    self.ptx("prefetch.tensormap [$0];", self.argument(tensor_map, "ptr"))

    def enter(self, kernel: KernelGraph) -> None:
        super().enter(kernel)
        tokens = find(kernel.body, Token)
        if not tokens or not (ring := tokens[0].ring).signals:
            return
        with self.code.only_if(self.indices.holds([(kernel.thread(self.threads), 1)])):
            for number in range(2 * ring.stages):
                arrivals = ring.fillers if number < ring.stages else ring.emptiers
                self.ptx(f"mbarrier.init.shared.b64 [$0], {arrivals};", self._address(ring.signals, 8 * number))
            self.ptx("fence.mbarrier_init.release.cluster;" if ring.cluster > 1 else "fence.proxy.async.shared::cta;")
        self.ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" if ring.cluster > 1 else "bar.sync 0;")

    def follow_predecessor(self) -> None:
        if "followed" not in self.code.known:
            self.code.known["followed"] = True
            self.ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;")

    def leave(self) -> None:
        if any(copy.is_asynchronous and copy.views[0].is_shared for copy in find(self.kernel.body, Copy)):
            self.ptx("cp.async.bulk.wait_group.read 0;")
        if self.kernel.cluster() > 1:  # the others may still signal to this workgroup's memory
            self.ptx("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    def take_role(self, role: Role) -> None:
        if role.registers:
            even = self.target.registers // self.kernel.parameters.number("workgroups_per_cu") // self.threads
            self.ptx(f"setmaxnreg.{'inc' if role.registers > even else 'dec'}.sync.aligned.u32 {role.registers};")

    # Memory.

    def _address(self, buffer: Shared, size_bytes: Index) -> Value:
        """A byte of shared memory, as the 32 bits that PTX takes."""
        code = self.code
        start = code.cast("ptrtoint", Value(SHARED, "@shared"), I32)
        varying = code.op("add", start, self.indices.value(size_bytes - constant_of(size_bytes), I32))
        return code.op("add", varying, self.places[buffer.label] + constant_of(size_bytes))

    def _address_of(self, view: View) -> Value:
        assert isinstance(view.memory, Shared)
        return self._address(view.memory, view.offset * view.memory.dtype.bits // 8)

    def _access(self, copy: Copy, start: int, size: int, when: Value) -> tuple[Value, Value, str, list[str]]:
        """For a predicated access: the predicate, the address, the instruction's type and that of each register."""
        view = copy.views[0]
        wanted = self.code.both(self.indices.holds(view.bounds), when)
        kind = f"v{size // 4}.b32" if size > 4 else f"u{size * 8}"
        return wanted, self.pointer(view, start), kind, [I32] * max(size // 4, 1)

    def load_part(self, copy: Copy, start: int, size: int, when: Value) -> Value:
        if copy.views[0].is_shared:
            return super().load_part(copy, start, size, when)
        wanted, pointer, kind, results = self._access(copy, start, size, when)
        length = len(results)
        zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(length))
        text = f"{zeros}@${length} ld.global.{kind} {_braces(0, length)}, [${length + 1}];"
        value = self.code.vector(self.ptx(text, wanted, pointer, results=results, memory=False))
        return self.code.resize(value, self.access_type(size)) if size < 4 else value

    def store_part(self, copy: Copy, start: int, size: int, value: Value, when: Value) -> None:
        if copy.views[0].is_shared:
            super().store_part(copy, start, size, value, when)
            return
        wanted, pointer, kind, registers = self._access(copy, start, size, when)
        words = [self.code.resize(self.code.lane(value, i), I32) for i in range(len(registers))]
        self.ptx(f"@$0 st.global.{kind} [$1], {_braces(2, len(words))};", wanted, pointer, *words)

    def copy_between(self, copy: Copy) -> None:
        box = copy.instruction
        assert isinstance(box, Box)
        loads = copy.views[0].is_global
        tensor, tile = copy.views if loads else copy.views[::-1]
        coordinates = [self.indices.value(x, I32) for x, _ in tensor.bounds]
        arguments = [self._address_of(tile), self.argument(box.tensor_map, "ptr"), *coordinates]
        place = f"[$1, {{{', '.join(f'${2 + i}' for i in range(len(coordinates)))}}}]"
        name = f"cp.async.bulk.tensor.{len(coordinates)}d"
        if box.only_hints:
            self.ptx(f"{name.replace('bulk', 'bulk.prefetch')}.L2.global {place};", *arguments)
            return
        if not loads:
            self.ptx(f"{name}.global.shared::cta.bulk_group {place}, [$0]; cp.async.bulk.commit_group;", *arguments)
            return
        assert tile.step is not None
        ring = find(self.kernel.body, Token)[0].ring
        assert ring.signals
        multicast, receivers = (".multicast::cluster", f", {2**box.cluster - 1}") if box.cluster > 1 else ("", "")
        hint, policy = (".L2::cache_hint", f", {_EVICT_FIRST:#x}") if box.read_once else ("", "")
        self.ptx(
            f"{name}.shared::cluster.global.mbarrier::complete_tx::bytes{multicast}{hint} "
            f"[$0], {place}, [${len(arguments)}]{receivers}{policy};",
            *arguments,
            self._address(ring.signals, tile.step % ring.stages * 8),
        )

    def exchange(self, copy: Copy, words: Sequence[Value]) -> list[Value]:
        assert isinstance(copy.instruction, LaneExchange)
        name, address = copy.instruction.name, self._address_of(copy.views[0])
        if words:
            return self.ptx(f"{name} [$0], {_braces(1, len(words))};", address, *words)
        return self.ptx(f"{name} {_braces(0, 4)}, [$4];", address, results=[I32] * 4)

    # The matrix unit.

    def _descriptor(self, view: View) -> tuple[Value, bool]:
        """How wgmma finds a tile in shared memory, and whether its rows run across k."""
        shared = view.memory
        assert isinstance(shared, Shared)
        across_k = shared.order[0].axis != "k"
        rows = next(digit.axis for digit in shared.order if digit.axis != "k")

        def stride(digit: Digit) -> int:
            """In the descriptor's units of 16 bytes."""
            lower = next((i for i, d in enumerate(shared.order) if (d.axis, d.weight) == (digit.axis, digit.weight)), 0)
            return count(shared.order[:lower]) * shared.dtype.bits // 128

        leading = stride(Digit(rows, 64)) if across_k else 1
        between_eights = 8 * shared.swizzle.modulus
        high = between_eights | _SWIZZLE_CODES[shared.swizzle.modulus] << 30
        code, offset = self.code, view.offset * shared.dtype.bits // 128
        start = code.op("lshr", code.op("and", self._address(shared, 0), 0x3FFFF), 4)
        varying = code.op("add", start, self.indices.value(offset - constant_of(offset), I32))
        base = code.bitcast(code.vector([code.op("add", varying, leading << 16), integer(high)]), I64)
        # Added as 64 bits, it takes ptxas one instruction for each wgmma instead of three.
        return code.asm([I64], f"add.s64 $0, $1, {constant_of(offset)};", "=l,l", base, pure=True)[0], across_k

    def multiply(self, multiply: Multiply, operands: Operands) -> list[Piece]:
        code, instruction = self.code, multiply.instruction
        assert instruction and isinstance(multiply.b, View)
        length = instruction.shape[1] // 2
        b, b_across = self._descriptor(multiply.b)
        if isinstance(multiply.a, View):
            descriptor, a_across = self._descriptor(multiply.a)
            a, transposes = [descriptor], [a_across, b_across]
        else:
            a, transposes = pack(code, operands["a"], instruction.types[0].bits), [b_across]
        kind = FLOAT if multiply.result.dtype.is_float else I32
        totals = [code.bitcast(code.lane(x.holder, x.bit // 32), kind) for x in operands.get("result", ())]
        first = length + len(totals)
        flags = ", 1, 1" * (kind == FLOAT)  # the operands' signs
        flags += "".join(f", {int(flag)}" for flag in transposes) if instruction.types[0].bits == 16 else ""
        text = (
            f"{instruction.name.replace('wgmma', 'wgmma.mma_async.sync.aligned')} {_braces(0, length)}, "
            f"{_braces(first, len(a))}, ${first + len(a)}, {int(not multiply.overwrites)}{flags};"
        )
        constraints = [f"={_CONSTRAINTS[kind]}"] * length
        constraints += [*map(str, range(len(totals))), *(_CONSTRAINTS[x.type] for x in (*a, b))]
        return list(map(Piece, code.asm([kind] * length, text, ",".join(constraints), *totals, *a, b)))

    def begin_multiplies(self) -> None:
        self.ptx("wgmma.fence.sync.aligned;")

    def end_multiplies(self) -> None:
        self.ptx("wgmma.commit_group.sync.aligned;")

    def settle(self, pending: int) -> None:
        self.ptx(f"wgmma.wait_group.sync.aligned {pending};")

    def pinned(self, values: Sequence[Value]) -> list[Value]:
        constraints = [f"={_CONSTRAINTS[value.type]}" for value in values] + [str(i) for i in range(len(values))]
        return self.code.asm([value.type for value in values], "", ",".join(constraints), *values)

    # Synchronisation.

    def barrier(self, barrier: Barrier) -> None:
        if barrier.pending is not None:
            self.ptx(f"cp.async.bulk.wait_group.read {barrier.pending};")
        if barrier.publishes:
            self.ptx("fence.proxy.async.shared::cta;")
        working = self.kernel.threads
        group = 2 + self.kernel.thread(working) // barrier.threads if barrier.threads else 1
        self.ptx(f"bar.sync $0, {barrier.threads or working};", self.indices.value(group, I32))

    def turn(self, takes: bool) -> None:
        working = self.kernel.threads
        group = self.kernel.thread(working) // (working // 2)
        number = self.indices.value(_TURN_BARRIERS + (group if takes else 1 - group), I32)
        self.ptx(f"bar.{'sync' if takes else 'arrive'} $0, {working};", number)

    def count_in(self, counter: Value, amount: int) -> Value:
        # LLVM would drop the ordering of an atomicrmw.
        return self.ptx(f"atom.acq_rel.gpu.global.add.u32 $0, [$1], {amount};", counter, results=[I32])[0]

    def token(self, token: Token) -> None:
        code, indices, ring = self.code, self.indices, token.ring
        assert ring.signals
        is_full = isinstance(token, Commit | Await)
        signal = self._address(ring.signals, (token.step % ring.stages + (0 if is_full else ring.stages)) * 8)
        if isinstance(token, Acquire | Await):
            parity = indices.value((token.step // ring.stages + (not is_full)) % 2, I32)
            wait = "mbarrier.try_wait.parity.shared.b64 ready, [$0], $1;"
            self.ptx(f"{{ .reg .pred ready; again: {wait} @!ready bra again; }}", signal, parity)
        elif isinstance(token, Commit):
            leads = TRUE if ring.fillers == 1 else indices.holds([(self.kernel.thread(ring.fillers), 1)])
            if ring.fillers > 1:
                self.ptx("fence.proxy.async.shared::cta;")
            expected = code.select(leads, integer(ring.box_bytes), 0)
            self.ptx("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", signal, expected)
        else:  # to each workgroup that fills this one's stages
            remote = "mapa.shared::cluster.u32 there, $0, {}; @one mbarrier.arrive.shared::cluster.b64 _, [there];"
            arrivals = " ".join(map(remote.format, range(ring.cluster)))
            arrivals = arrivals if ring.cluster > 1 else "@one mbarrier.arrive.shared.b64 _, [$0];"
            self.ptx(f"{{ .reg .pred one; .reg .b32 there; elect.sync _|one, -1; {arrivals} }}", signal)


def _braces(first: int, length: int) -> str:
    registers = ", ".join(f"${first + i}" for i in range(length))
    return f"{{{registers}}}" if length > 1 else registers
