"""Applies the float scales of long blocks to each block's sums, since scaled elements would need an fp32 unit."""

from functools import lru_cache, reduce

from roller.lowering.job import FACTOR_BLOCK, Apply, Job, Product, Value
from roller.lowering.matching import Side, constant_in_blocks, sides
from roller.lowering.terms import Term
from roller.ops.types import FP32


def _moves(side: Side) -> bool:
    return side.scale is not None and side.data.dtype.bits <= 8 and constant_in_blocks(side.scale, FACTOR_BLOCK)


@lru_cache(1024)
def with_factors(job: Job) -> Job | None:
    """None unless that leaves both operands fit for a narrower unit."""
    own = [side for product in job.products for side in sides(product)]
    wide = [side for side in own if side.scale and side.scale.dtype.bits > 8]
    if not wide or not all(map(_moves, wide)) or any(side.data.dtype is FP32 for side in own):
        return None

    def factored(value: Value) -> Value:
        if not isinstance(value, Product):
            return value
        # Converted even from fp32, so that the factor outlives the registers that its scales are loaded to.
        moved = (Term(Apply(FP32, "convert", (side.scale,))) for side in sides(value) if side.scale and _moves(side))
        scale_a, scale_b = (None if _moves(side) else side.scale for side in sides(value))
        return Product(value.dtype, value.a, value.b, scale_a, scale_b, factor=reduce(Term.__mul__, moved).value)

    return job.rewritten(factored)
