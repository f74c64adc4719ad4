"""What the emitter asks of a vendor, with the answers that are plain LLVM."""

from collections.abc import Mapping, Sequence
from functools import reduce

from roller.lowering.control import Barrier, Copy, Multiply, Role, Token, View
from roller.lowering.copies import alignment, byte_offset
from roller.lowering.emit.bits import Piece
from roller.lowering.emit.builder import I32, I64, TRUE, Builder, Value, integer, vector_of
from roller.lowering.emit.indices import Indices, width
from roller.lowering.emit.numbers import Numbers
from roller.lowering.job import Memory
from roller.lowering.kernel_graph import KernelGraph
from roller.lowering.shared import Shared, places
from roller.lowering.variant import Argument, Integer, Pointer
from roller.ops.expr import Expr, Index, constant_of

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
Operands = Mapping[str, Sequence[Piece]]


class Machine:
    """Writes one kernel function, which may hold several kernel graphs."""

    numbers_class = Numbers
    finds_maximum = False  # across a wave, in one instruction
    carries_vectors = False  # a loop keeps what one node wrote in one vector, rather than word by word

    def __init__(self, kernels: Sequence[KernelGraph]) -> None:
        self.kernels, self.kernel, self.target = kernels, kernels[0], kernels[0].target
        self.code = Builder()
        self.numbers = self.numbers_class(self.code)
        self.indices = Indices(self.code, self._integer_argument, self._entry)
        self.arguments: dict[Argument, Value] = {}
        self.threads = self.kernel.threads + max(kernel.producer_waves for kernel in kernels) * self.target.wave_size
        self.shared_bytes = max(places(kernel.shared)[1] for kernel in kernels)
        self.places: dict[str, int] = {}
        self._tables = {table.label + "[]": table for kernel in kernels for table in kernel.job.tables}

    # The function around the kernel graphs.

    def module(self, symbol: str) -> str:
        raise NotImplementedError

    def ids(self) -> tuple[Value, Value, Value]:
        """The numbers of the workgroup, the wave within it and the lane."""
        raise NotImplementedError

    def warm_up(self) -> None:
        """Comes first, before any wait."""

    def enter(self, kernel: KernelGraph) -> None:
        self.kernel, self.places = kernel, places(kernel.shared)[0]

    def follow_predecessor(self) -> None:
        """Comes before the first access to global memory."""

    def leave(self) -> None:
        """Follows a kernel graph's last node."""

    def argument(self, argument: Argument, kind: str) -> Value:
        return self.arguments.setdefault(argument, Value(kind, f"%argument{len(self.arguments)}"))

    def _integer_argument(self, value: Expr) -> Value:
        return self.argument(Integer(value, int(width(value)[1:])), width(value))

    def _entry(self, table: str, position: Index) -> Value:
        pointer = self.pointer(View(self._tables[table], "", offset=position))
        return self.code.effect(I32, f"load i32, {pointer}, align 4")

    # Memory.

    def base(self, memory: Memory | Shared | None) -> Value:
        if isinstance(memory, Shared):
            return self.code.advance(Value(SHARED, "@shared"), integer(self.places[memory.label]))
        assert memory
        return self.argument(Pointer(memory.name), GLOBAL)

    def pointer(self, view: View, further_bytes: int = 0) -> Value:
        """The constant part comes last, so that it can become the instruction's own offset."""
        assert view.memory
        offset, kind = byte_offset(view.offset, view.memory.dtype) + further_bytes, I64 if view.is_global else I32
        varying = self.code.advance(self.base(view.memory), self.indices.value(offset - constant_of(offset), kind))
        return self.code.advance(varying, integer(constant_of(offset), kind))

    def load(self, copy: Copy, size_bytes: int, when: Value) -> list[Value]:
        """Words that hold `size_bytes` from a Copy's source; zeros where it is out of bounds or `when` is false."""
        code, view = self.code, copy.views[0]
        words: list[list[Value]] = [[] for _ in range(-(-size_bytes // 4))]
        parts = list(self._parts(view, size_bytes))
        for start, size in parts:
            value = self.load_part(copy, start, size, when)
            if len(parts) == 1 and size >= 4:
                return [value]
            if size < 4:
                words[start // 4].append(code.op("shl", code.resize(value, I32), start % 4 * 8))
            for word in range(size // 4):
                words[start // 4 + word].append(code.lane(value, word))
        return [code.vector([reduce(lambda a, b: code.op("or", a, b), parts) for parts in words])]

    def store(self, copy: Copy, words: Sequence[Value], size_bytes: int, when: Value) -> None:
        code = self.code
        for start, size in self._parts(copy.views[0], size_bytes):
            if size < 4:
                value = code.resize(code.op("lshr", words[start // 4], start % 4 * 8), f"i{size * 8}")
            else:
                value = code.vector(words[start // 4 : (start + size) // 4])
            self.store_part(copy, start, size, value, when)

    @staticmethod
    def _parts(view: View, size_bytes: int) -> list[tuple[int, int]]:
        """The start and size of each access: as wide as the alignment allows."""
        parts, start = [], 0
        while start < size_bytes:
            size = min(alignment(view), 1 << (size_bytes - start).bit_length() - 1)
            parts.append((start, size))
            start += size
        return parts

    @staticmethod
    def access_type(size_bytes: int) -> str:
        return vector_of(size_bytes // 4, I32) if size_bytes >= 4 else f"i{size_bytes * 8}"

    def access_metadata(self, view: View) -> str:
        return ""

    def load_part(self, copy: Copy, start: int, size: int, when: Value) -> Value:
        code, view, kind = self.code, copy.views[0], self.access_type(size)
        pointer, wanted = self.pointer(view, start), code.both(self.indices.holds(view.bounds), when)
        skipping = code.block
        with code.only_if(wanted):
            value = code.effect(kind, f"load {kind}, {pointer}, align {size}{self.access_metadata(view)}")
            loading = code.block
        return value if wanted == TRUE else code.phi([(value, loading), (Value(kind, "zeroinitializer"), skipping)])

    def store_part(self, copy: Copy, start: int, size: int, value: Value, when: Value) -> None:
        view = copy.views[0]
        pointer = self.pointer(view, start)
        with self.code.only_if(self.code.both(self.indices.holds(view.bounds), when)):
            self.code.effect("void", f"store {value}, {pointer}, align {size}{self.access_metadata(view)}")

    def copy_between(self, copy: Copy) -> None:
        """A Copy from memory to memory."""
        raise NotImplementedError

    def exchange(self, copy: Copy, words: Sequence[Value]) -> list[Value]:
        """A Copy by a LaneExchange: it stores `words`, or returns what it loads."""
        raise NotImplementedError

    # Arithmetic and synchronisation.

    def multiply(self, multiply: Multiply, operands: Operands) -> list[Piece]:
        raise NotImplementedError

    def in_any_lane(self, condition: Value) -> Value:
        raise NotImplementedError

    def wave_maximum(self, value: Value) -> Value:
        """Where `finds_maximum`: the largest unsigned i32 of all lanes."""
        raise NotImplementedError

    def from_partner(self, value: Value, partner: int) -> Value:
        """The i32 of the lane whose number differs from this one's in the bits `partner`."""
        raise NotImplementedError

    def barrier(self, barrier: Barrier) -> None:
        raise NotImplementedError

    def release_stores(self) -> None:
        """What each thread must do before a barrier, for a `count_in` after it to publish the thread's stores."""

    def count_in(self, counter: Value, amount: int) -> Value:
        """Adds, as a release and an acquire for the whole GPU, and gives the earlier count."""
        raise NotImplementedError

    def acquire_stores(self) -> None:
        """What each thread must do after a barrier, to see the stores that a `count_in` before it has seen."""

    def uniform(self, value: Value) -> Value:
        """Tells the compiler that all lanes hold the same i32."""
        raise NotImplementedError

    def in_one_lane(self) -> Value:
        raise NotImplementedError

    def number_afresh(self, of: str) -> Value:
        """That of the "lane" or the "workgroup", so that no register has to keep it."""
        raise NotImplementedError

    def turn(self, takes: bool) -> None:
        raise NotImplementedError

    def token(self, token: Token) -> None:
        raise NotImplementedError

    def take_role(self, role: Role) -> None:
        raise NotImplementedError

    def begin_multiplies(self) -> None:
        raise NotImplementedError

    def end_multiplies(self) -> None:
        raise NotImplementedError

    def settle(self, pending: int) -> None:
        raise NotImplementedError

    def pinned(self, values: Sequence[Value]) -> list[Value]:
        """The same values, which the compiler must neither compute later nor use earlier than here."""
        raise NotImplementedError

    def keep_order(self) -> None:
        """Stops the compiler's scheduler, where we order instructions ourselves."""
