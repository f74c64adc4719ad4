"""Multiplies an fp32 A as three bf16 matrices that add up to it exactly, since a 16-bit unit is many times faster."""

from dataclasses import replace
from functools import lru_cache
from math import inf

from roller.lowering.copies import vector_values
from roller.lowering.defaults.model import FEW_ROWS
from roller.lowering.job import Job, Product, Value
from roller.lowering.rewrites.operands import stored_first
from roller.lowering.target import Target
from roller.lowering.terms import Term
from roller.ops.layout import Layout
from roller.ops.types import BF16, FP32

BYTES_TO_CUT = 4 + 3 * 2  # that are read and written for each value
# Each rest is scaled up, so that even fp32's last bit fits bf16's subnormals, but never past the value itself.
_FIRST_GAIN, _SECOND_GAIN = 2.0**7, 2.0**9


@lru_cache(1024)
def in_thirds(job: Job, target: Target) -> tuple[tuple[Job, ...], Job] | None:
    """The jobs that store the thirds, and the job with three products for each; None unless A alone is plain fp32."""
    suits = all(x.a.dtype is FP32 and not x.scale_a and x.b.dtype is not FP32 for x in job.products)
    if not suits or job.parameters.rewrite_operands is False or job.parameters.load_path_a:
        return None
    operands = dict.fromkeys(product.a for product in job.products)
    tile = FEW_ROWS if target.producer_waves and job.size("b") == 1 else 0  # a batch would pad each of its matrices
    stored = {a: _stored(job, a, f"{job.name}_a{number}", tile) for number, a in enumerate(operands)}

    def by_thirds(value: Value) -> Value:
        if not isinstance(value, Product):
            return value
        high, middle, low = (Term(replace(value, a=third, least_sums=None)) for third in stored[value.a][1])
        total = (low * (1 / _SECOND_GAIN) + middle) * (1 / _FIRST_GAIN) + high
        return (abs(high) < inf).choose(total, high).value  # beside an infinity, the others may be NaN

    parameters = job.parameters.completed(accumulate="fp32")  # a unit that flushes would lose the last bits
    return tuple(maker for maker, _ in stored.values()), replace(job.rewritten(by_thirds), parameters=parameters)


def _thirds(x: Term) -> dict[str, Term]:
    high = (x.bits() & -(1 << 16)).bits(FP32)  # rounding could overflow
    rest = (x - high) * _FIRST_GAIN
    middle = rest.to(BF16)
    # Truncated, some NaNs would be infinite.
    return {"high": x.differs(x).choose(x, high), "middle": middle, "low": (rest - middle.to(FP32)) * _SECOND_GAIN}


def _stored(job: Job, operand: Value, name: str, tile: int) -> tuple[Job, tuple[Value, ...]]:
    """One job that stores all three, and a Read of each."""
    makers, reads = zip(
        *(
            stored_first(job, third.to(BF16).value, f"{name}_{which}", Layout(), vector_values(BF16), tile)
            for which, third in _thirds(Term(operand)).items()
        ),
        strict=True,
    )
    writes, workspaces = (tuple(x for maker in makers for x in getattr(maker, own)) for own in ("writes", "workspaces"))
    return replace(makers[0], name=f"{name}_thirds", writes=writes, workspaces=workspaces), reads
