"""Random sequences of LDS accesses, waits and barriers, judged by comparing every pair of accesses."""

import itertools
import random
from dataclasses import dataclass

import numpy as np

from roller.emulator import EmulatorError
from tests.emulator.harness import from_assembly, run

WAVES, SLOT = 2, 256  # a wave accesses one slot of 64 dwords, or their first bytes


@dataclass
class Access:
    wave: int
    slot: int
    writes: bool
    barriers_before: int
    barriers_when_waited: float = float("inf")


def random_kernel(seed):
    """Its text, and its accesses in program order. It starts by filling all slots in good order."""
    choose, lines, accesses, barriers = random.Random(seed), ["v_lshlrev_b32_e32 v1, 2, v0"], [], 0
    steps = [("write", 0, 0, "b32"), ("write", 1, 0, "b32"), ("wait", 0), ("barrier",)]
    for _ in range(choose.randrange(4, 14)):
        access = (
            choose.choice(("read", "write")),
            choose.randrange(2),
            choose.randrange(2),
            choose.choice(("b32", "8")),
        )
        steps += choose.choice(
            ([access], [access], [("wait", choose.randrange(2))], [("wait", 0), ("barrier",)], [("barrier",)])
        )
    for number, (kind, *details) in enumerate(steps):
        if kind == "barrier":
            lines.append("s_barrier")
            barriers += 1
        elif kind == "wait":
            lines.append(f"s_waitcnt lgkmcnt({details[0]})")
            for access in accesses[: len(accesses) - WAVES * details[0]]:
                access.barriers_when_waited = min(access.barriers_when_waited, barriers)
        else:
            pair, swapped, size = details
            lines.append(f"v_xor_b32_e32 v2, {SLOT * (2 * pair + swapped)}, v1")
            if kind == "write":  # no two writes agree on a value
                lines += [f"v_mov_b32_e32 v3, {number + 1}", f"ds_write_{size.replace('8', 'b8')} v2, v3"]
            else:
                lines.append(f"ds_read_{size.replace('8', 'u8')} v{10 + number}, v2")
            accesses += [Access(wave, 2 * pair + (wave ^ swapped), kind == "write", barriers) for wave in range(WAVES)]
    return "\n".join(lines), accesses


def has_race(accesses):
    return any(
        a.slot == b.slot and a.wave != b.wave and (a.writes or b.writes) and a.barriers_when_waited >= b.barriers_before
        for a, b in itertools.combinations(accesses, 2)
    )


def test_exactly_the_racy_kernels_are_reported():
    racy, data = 0, np.zeros(1, np.uint8)
    for seed in range(300):
        text, accesses = random_kernel(seed)
        try:
            run(from_assembly(text), data, data, groups=2, threads=64 * WAVES)
            report = ""
        except EmulatorError as error:
            report = str(error)
        assert ("LDS race" in report) == bool(report) == has_race(accesses), f"{report}\n{text}"
        racy += bool(report)
    assert 30 < racy < 270
