"""What a launch counts."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class RunStats:
    """Counts over all waves. Those by line are keyed by `Instruction.line`."""

    bank_conflicts: int = 0  # LDS cycles beyond those of conflict-free accesses
    lds_bytes_read: int = 0
    lds_bytes_written: int = 0
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    waves: int = 0
    opcodes: Counter[str] = field(default_factory=Counter)
    executed_by_line: Counter[int] = field(default_factory=Counter)
    bank_conflicts_by_line: Counter[int] = field(default_factory=Counter)
