"""Runs a batch. Waves at the same instruction run as one; the earliest go first, so diverged waves meet again."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from roller.emulator.errors import EmulatorError, Fault
from roller.emulator.isa import decode
from roller.emulator.listing import Kernel
from roller.emulator.steps import Flow, Step
from roller.emulator.waves import Batch, Waves

TRIPS_PER_CHECK = 64


class Program:
    """A kernel's instructions, each decoded when first reached, and how many waves ran each."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines = [instruction.line for instruction in kernel.instructions]
        self.steps: list[Step | None] = [None] * len(self.lines)
        self.executed = [0] * len(self.lines)

    def position(self, target: str | int) -> int:
        if isinstance(target, str) and target not in self.kernel.labels:
            raise Fault(f"there is no label {target}")
        return bisect_left(self.lines, self.kernel.labels[target] if isinstance(target, str) else target)


class Scheduler:
    def __init__(self, program: Program, batch: Batch, step_limit: int, heartbeat: Callable[[], None]) -> None:
        self.program, self.batch, self.step_limit, self.heartbeat = program, batch, step_limit, heartbeat
        self.ready = {0: (1 << batch.size) - 1}  # position: waves
        self.blocked: dict[int, int] = {}
        self.steps = self.trips = 0
        self.watched: tuple[Any, ...] | None = None

    def run(self) -> None:
        events = -1
        while self.ready or self.blocked:
            if not self.ready:
                if events == self.batch.events:
                    raise self._deadlock()
                events, self.ready, self.blocked = self.batch.events, self.blocked, {}
            position = min(self.ready)
            waves = self.batch.view(self.ready.pop(position) | self.blocked.pop(position, 0))
            try:
                self._advance(waves, position)
            except Fault as fault:
                where = self._describe(int(waves.ids[fault.row]))
                raise EmulatorError(f"{self.batch.instruction} in {where}: {fault}") from None

    def _advance(self, waves: Waves, start: int) -> None:
        """Run waves until they branch, block, end or catch up with others."""
        batch, counters, program = self.batch, self.batch.counters, self.program
        instructions, steps, executed = program.kernel.instructions, program.steps, program.executed
        if start >= len(steps):
            raise Fault("the wave ran past the last instruction")
        stop = min((other for other in (*self.ready, *self.blocked) if other > start), default=len(steps))
        waves.refresh_exec()
        for position in range(start, stop):
            batch.instruction = instruction = instructions[position]
            if (step := steps[position]) is None:
                step = steps[position] = decode(instruction.text, program.kernel.architecture)
                if (step.uses | step.writes) & batch.missing_registers:
                    raise Fault("this needs more registers than the kernel's descriptor asks for")
            run, uses, writes, writes_exec = step
            if uses & counters.busy:
                counters.check(uses, waves.bits)
            flow = run(waves)
            executed[position] += waves.count
            if writes & batch.fragment_registers:
                batch.forget_fragments(writes)
            if writes_exec:
                waves.refresh_exec()
            if flow:
                self.steps += position - start + 1
                self._follow(flow, waves, position)
                return
        self.steps += stop - start
        _add(self.ready, stop, waves.bits)

    def _follow(self, flow: Flow, waves: Waves, position: int) -> None:
        self.program.executed[position] -= flow.blocked.bit_count()
        _add(self.blocked, position, flow.blocked)
        _add(self.ready, position + 1, waves.bits & ~(flow.jumping | flow.blocked | flow.ended))
        if flow.jumping:
            target = self.program.position(flow.target)
            yields = target <= position and self._should_yield(self.batch.view(flow.jumping), position)
            _add(self.blocked if yields else self.ready, target, flow.jumping)

    def _should_yield(self, waves: Waves, position: int) -> bool:
        """Called at each backward jump: whether these waves should now let the others run."""
        self.trips += 1
        if self.watched is not None and self.watched[:2] == (position, waves.bits):
            # A trip that changes nothing is a wait for another wave. Vector registers are compared only if need be.
            state = self._state(waves, position, with_vectors=len(self.watched) > 4)
            same, self.watched = state == self.watched, None
            if same and len(state) > 4:
                return True
            if same:
                self.watched = self._state(waves, position, with_vectors=True)
        elif self.trips % TRIPS_PER_CHECK == 0:
            self.heartbeat()
            if self.steps > self.step_limit:
                raise Fault(f"runaway loop: still running after {self.steps} instructions")
            self.watched = self._state(waves, position, with_vectors=False)
        if self.trips % (TRIPS_PER_CHECK**2) == TRIPS_PER_CHECK**2 - 1:
            self.batch.events += 1  # a wait that counts its trips never repeats a state, yet must not starve others
            return True
        return False

    def _state(self, waves: Waves, position: int, with_vectors: bool) -> tuple[Any, ...]:
        state = (position, waves.bits, self.batch.events, waves.scalars[:, waves.index].tobytes())
        return (*state, waves.vectors[:, waves.index].tobytes()) if with_vectors else state

    def _deadlock(self) -> EmulatorError:
        stuck = [
            f"{self._describe(int(self.batch.view(bits).ids[0]))} at {self.program.kernel.instructions[position]}"
            for position, bits in self.blocked.items()
        ]
        return EmulatorError(f"deadlock: no resident wave can release {'; '.join(stuck)}")

    def _describe(self, wave: int) -> str:
        group, member = divmod(wave, self.batch.shape.waves_per_group)
        return f"wave {member} of workgroup {tuple(self.batch.groups[group].tolist())}"


def _add(table: dict[int, int], position: int, bits: int) -> None:
    if bits:
        table[position] = table.get(position, 0) | bits
