"""A warp that steps through PTX. Instructions register themselves by name, and one that waits is a generator."""

import functools
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.ptx.errors import PtxError
from tests.ptx.ordering import Agent, Clock

LANES = np.arange(32)
ALL = np.ones(32, bool)
TYPES = {
    **{f"{kind}{bits}": f"{'i' if kind == 's' else 'u'}{bits // 8}" for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"pred": "u1", "f16": "f2", "f32": "f4", "tf32": "f4", "bf16": ml_dtypes.bfloat16},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
TYPES = {name: np.dtype(kind) for name, kind in TYPES.items()}
_UNWRITTEN = 0xDEADBEEF_DEADBEEF
_handlers, _of_whole_warps = {}, set()


class Instruction(NamedTuple):
    guard: str
    parts: list[str]  # of its name
    operands: list[str]
    text: str


def instruction(*names, whole_warp=False):
    """The handler takes the warp, the parts of the name and the operands."""

    def register(handler):
        _handlers.update(dict.fromkeys(names, handler))
        _of_whole_warps.update(names * whole_warp)
        return handler

    return register


def values_of(bits, kind):
    return bits.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])


def bits_of(values, kind):
    return np.asarray(values).astype(TYPES[kind]).view(f"u{TYPES[kind].itemsize}").astype(np.uint64)


def members(operand):
    """Of a list in braces or brackets."""
    return _operands(operand[1:-1]) if operand[0] in "{[" else [operand]


def _operands(text):
    return re.findall(r"\[[^]]*]|\{[^}]*}|[^,\s]+", text)


@functools.lru_cache(64)
def parse(ptx):
    """A kernel's instructions, and the place of each label."""
    code, labels = [], {}
    for statement in re.sub(r"//.*", "", ptx).partition(".entry")[2].partition("{")[2].split(";"):
        before, text = re.fullmatch(r"((?:[{} ]|[\w$]+:)*)(.*)", " ".join(statement.split())).groups()
        labels |= dict.fromkeys(re.findall(r"([\w$]+):", before), len(code))
        if text and text[0] != ".":
            guard, name, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups("")
            code.append(Instruction(guard, name.split("."), _operands(rest), text))
    return code, labels


class _Registers(dict):
    """The bits of each lane, for registers and constants alike. A parameter's name stands for its number."""

    def __missing__(self, name):
        number = re.fullmatch(r"(-?(?:0x[\da-fA-F]+|\d+))U?|0f(\w+)|\w+_param_(\d+)", name.replace("shared", "0"))
        value = _UNWRITTEN if not number else int(number[2], 16) if number[2] else int(number[1] or number[3], 0)
        self[name] = np.full(32, value % 2**64, np.uint64)
        return self[name]


class Warp:
    def __init__(self, workgroup, number):
        self.workgroup, self.number, self.active, self.steps = workgroup, number, ALL, 0
        ids = {"%tid.x": 32 * number + LANES, "%laneid": LANES, "%ctaid.x": 0 * LANES + workgroup.number}
        self.bits = _Registers({name: lanes.astype(np.uint64) for name, lanes in ids.items()})
        self.agent, self.multiplies, self.stores = (
            Agent(workgroup.agents, f"{whose}warp {number}") for whose in ("", "a multiply of ", "a box copy of ")
        )
        self.clock = Clock()
        self.clock.times[0, self.agent.number] = self.agent.time

    def signal(self, clock):
        """Whoever follows that clock comes after all that this warp has done so far."""
        clock.follow(self.clock)
        self.agent.time += 1
        self.clock.times[0, self.agent.number] = self.agent.time

    def reach_global_memory(self):
        if not self.clock.times[0, self.workgroup.predecessor.number]:
            raise PtxError("a race: the previous kernel may still be running")
        return self.workgroup.memory

    def read(self, name, kind):
        return values_of(self.bits[name], kind)

    def put(self, name, bits):
        self.bits[name] = bits if self.active is ALL else np.where(self.active, bits, self.bits[name])

    def write(self, name, kind, values):
        self.put(name, bits_of(values, kind))

    def address(self, operand):
        """Of each active lane."""
        base, _, offset = operand[1:-1].partition("+")
        return self.bits[base][self.active].astype(np.int64) + int(offset or 0)

    def run(self, code, labels):
        """Yields while it waits. Lanes that have parted go on from the earliest place, and so meet again."""
        lanes_at = {0: ALL}
        while lanes_at:
            ready = [at for at in lanes_at if len(lanes_at) == 1 or code[at].parts[0] not in _of_whole_warps]
            if not ready:
                raise PtxError(f"only some lanes reach {code[min(lanes_at)].text}")
            at = min(ready, key=lambda at: ("try_wait" in code[at].parts, at))  # it may wait for the other lanes
            lanes = self.active = lanes_at.pop(at)
            guard, parts, operands, text = code[at]
            if guard:
                self.active = lanes & (self.bits[guard.lstrip("!")].astype(bool) ^ (guard[0] == "!"))
            self.steps += 1
            onward = [(at + 1, lanes)]
            if parts[0] in ("bra", "ret"):
                onward = [(at + 1, lanes & ~self.active), *((labels[label], self.active) for label in operands)]
            elif self.active is ALL or self.active.any():
                try:
                    yield from _handlers[parts[0]](self, parts, *operands) or ()
                except PtxError as error:
                    raise PtxError(f"{error}: {text}") from None
            for place, some in onward:
                some = some | lanes_at[place] if place in lanes_at else some
                if some is ALL or some.any():
                    lanes_at[place] = ALL if some is ALL or some.all() else some
