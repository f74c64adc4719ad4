"""What a target's table holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from roller.lowering.fragments import REPLICA, Digit, Fragment, count, digits
from roller.ops.types import FP32, DataType

if TYPE_CHECKING:
    from roller.lowering.copies import CopyInstruction


@dataclass(frozen=True, eq=False)
class MatrixInstruction:
    """result[i, j] += a[i, k] * b[k, j], for one pair of types. Its fragments run along the axes i, j and k."""

    name: str
    shape: tuple[int, int, int]
    types: tuple[DataType, DataType]
    fragments: Mapping[str, Fragment] = field(
        repr=False
    )  # of "a", "b", "result" and, if it scales, "scale_a", "scale_b"
    clocks: float  # for which it keeps one of a compute unit's four matrix units busy
    scale_types: tuple[tuple[DataType, DataType], ...] = ()  # for a and for b: its own type, and that of its scales
    block: int = 0
    reads_shared: bool = False  # `b` must lie in shared memory and `a` may; it runs asynchronously
    unit: str = "fp32"  # a unit of another name rounds more than fp32 sums do
    promote_every: int = 0  # the length along k after which its sums must move to fp32
    significant_bits: int = 24  # of each operand that it uses
    narrow_sums: DataType | None = None  # a 16-bit type that another form of it sums in

    @property
    def threads(self) -> int:
        return count(self.fragments["result"].threads)

    @property
    def rate(self) -> float:
        """Multiply-adds for each clock of a compute unit."""
        waves = 1 if self.reads_shared else 4
        return waves * self.shape[0] * self.shape[1] * self.shape[2] / self.clocks

    def summing_in(self, dtype: DataType) -> "MatrixInstruction":
        return self if dtype.bits == 32 else replace(self, name=self.name.replace("f32", self.name.rpartition(".")[2]))

    def placed(self, axes: Mapping[str, str], names: Mapping[Digit, Digit]) -> "MatrixInstruction":
        """The same, along a kernel's axes and with its digits renamed."""
        return replace(self, fragments={role: f.on_axes(axes).renamed(names) for role, f in self.fragments.items()})


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    vendor: str
    wave_size: int
    units: int  # compute units of its usual card
    shared_bytes: int  # for one workgroup
    registers: int  # 32-bit ones in a compute unit
    max_registers: int  # for one thread
    matrix: tuple[MatrixInstruction, ...] = field(repr=False)  # the preferred first; plain FMA last
    copies: tuple["CopyInstruction", ...] = field(default=(), repr=False)
    operand_registers: int = 0  # for one thread, if some of its registers can hold only sums
    reserved_bytes: int = 0  # of a compute unit's shared memory, for each workgroup after the first
    banks: int = 32
    write_banks: int = 0  # if writes see fewer
    bank_groups: Mapping[int, tuple[tuple[int, ...], ...]] = field(default_factory=dict, repr=False)  # by bytes read
    lane_swaps: tuple[int, ...] = ()  # the bits of a lane's number across which one instruction swaps two registers
    producer_waves: int = 0  # that only copy, where waves take roles
    max_cluster: int = 1
    max_threads: int = 1024
    resident_threads: int = 2048  # that a compute unit holds
    chiplets: int = 1
    bytes_per_clock: float = 1500  # from memory, for the whole card
    experimental: bool = False
    longest_epilogue: int = 0  # a lane's results times the job's values, past which LLVM takes minutes; 0: no limit
    # Each (operation, result type, operand types) that has a shorter form for scales below 2.
    shortcuts: frozenset[tuple[object, ...]] = field(default=frozenset(), repr=False)

    def conflict_groups(self, size_bytes: int, writes: bool = False) -> tuple[tuple[int, ...], ...]:
        """The sets of lanes within which accesses of shared memory can conflict."""
        size = min(self.wave_size, self.banks_for(writes) * 4 // max(size_bytes, 4))
        in_a_row = tuple(tuple(range(first, first + size)) for first in range(0, self.wave_size, size))
        return in_a_row if writes else self.bank_groups.get(size_bytes, in_a_row)

    def holds_apart(self, sums: int, threads: int) -> bool:
        """Whether each thread's sums go to registers of their own, if a compute unit holds so many threads."""
        return 0 < self.operand_registers < min(4 * sums, self.registers // threads)

    def registers_beside(self, sums: int, threads: int) -> int:
        """What each of them has left for all else."""
        whole = min(self.max_registers, self.registers // threads)
        if self.holds_apart(sums, threads):
            return min(whole - sums, self.operand_registers)
        return min(whole, self.operand_registers or whole) - sums

    def banks_for(self, writes: bool) -> int:
        return (writes and self.write_banks) or self.banks


def plain_fma(wave_size: int) -> MatrixInstruction:
    """The entry that ends every table: each lane multiplies and adds one fp32 element, so it holds anything."""
    rows, cols = digits("i", wave_size // 8), digits("j", 8)
    spare = Digit(REPLICA, 1)
    fragments = {
        "a": Fragment((spare,) * len(cols) + rows, ()),
        "b": Fragment(cols + (spare,) * len(rows), ()),
        "result": Fragment(cols + rows, ()),
    }
    clocks = 4 if wave_size == 64 else 1  # waves of 64 run on units of 16 lanes
    return MatrixInstruction("fma", (wave_size // 8, 8, 1), (FP32, FP32), fragments, clocks=clocks)
