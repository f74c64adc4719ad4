"""Memory operations in flight, and the waits that complete them.

Sets of waves and sets of registers are Python integers, one bit each: testing them costs far less than a NumPy call.
"""

from collections.abc import Callable
from dataclasses import dataclass

from roller.emulator.errors import Fault
from roller.emulator.listing import Instruction

QUEUES = ("load", "store", "lds", "scalar", "async", "tensor")
SCALAR_REGISTERS = 128  # their bits come first; then two for each vector register, one for each half


@dataclass(slots=True)
class Operation:
    instruction: Instruction
    waves: int  # those that have not waited for it yet
    registers: int
    on_completion: Callable[[int], None] | None


class Counters:
    def __init__(self) -> None:
        self.queues: dict[str, list[Operation]] = {name: [] for name in QUEUES}
        self.busy = 0  # registers that some wave is still loading

    def issue(self, queue: str, operation: Operation) -> None:
        if operation.registers & self.busy:
            # A queue completes in order, so a later load may overwrite an earlier one. Scalar loads do not.
            self.check(operation.registers, operation.waves, None if queue == "scalar" else queue)
        self.queues[queue].append(operation)
        self.busy |= operation.registers

    def check(self, registers: int, waves: int, except_queue: str | None = None) -> None:
        """Refuse to touch a register that one of `waves` is still loading."""
        for name, queue in self.queues.items():
            for operation in queue if name != except_queue else ():
                if (clash := operation.registers & registers) and (late := operation.waves & waves):
                    bit = clash.bit_length() - 1
                    register = (
                        f"s{bit}" if bit < SCALAR_REGISTERS else f"vector register {(bit - SCALAR_REGISTERS) // 2}"
                    )
                    row = (waves & ((late & -late) - 1)).bit_count()
                    raise Fault(f"missing wait: {register} is still being loaded by {operation.instruction}", row)

    def wait(self, name: str, allowed: int, waves: int) -> None:
        """Complete all but each wave's `allowed` newest operations."""
        queue = self.queues[name]
        if len(queue) <= allowed or (name == "scalar" and allowed):
            return
        # newer[n] holds the waves that have issued exactly n operations after the one at hand.
        newer, past = ({0: waves}, 0) if allowed else ({}, waves)
        for operation in reversed(queue):
            issued, done = operation.waves, operation.waves & past
            if done:
                operation.waves ^= done
                if operation.on_completion:
                    operation.on_completion(done)
            if newer:
                moved: dict[int, int] = {}
                for count, group in newer.items():
                    for new_count, part in ((count, group & ~issued), (count + 1, group & issued)):
                        if part:
                            moved[new_count] = moved.get(new_count, 0) | part
                past |= moved.pop(allowed, 0)
                newer = moved
        queue[:] = [operation for operation in queue if operation.waves]
        self.busy = 0
        for operations in self.queues.values():
            for operation in operations:
                self.busy |= operation.registers
