"""Block quantisation and stochastic rounding, in primitives. They give the bits of `ops`' definitions."""

from roller.lowering.job import Reduce
from roller.lowering.terms import Term, float_bits, power_of_two
from roller.ops.operations import BlockQuantize
from roller.ops.types import E8M0, FP32, INT32, UINT32, DataType

_FRACTION = (1 << 23) - 1
_INFINITY = 0xFF << 23


def quantized(x: Term, op: BlockQuantize, axis: str) -> tuple[Term, Term]:
    """The elements and the scales."""
    dtype, x = op.type, x.to(FP32)
    largest = Term(Reduce(FP32, "max", abs(x).value, axis, max(op.block)))
    is_finite = largest.bits() < _INFINITY
    if op.scale_type is not E8M0:
        scale = is_finite.choose(largest / dtype.largest, float("nan")).to(op.scale_type)
        return (x / (scale > 0).choose(scale.to(FP32), float("inf"))).to(dtype), scale
    # Added to the largest magnitude, this carries into its exponent exactly when the mode steps up.
    bump = {
        "floor": 0,
        "ceil": _FRACTION,
        "rceil": _FRACTION - (float_bits(dtype.largest) & _FRACTION),
        "even": 1 << 22 - dtype.mantissa_bits,
    }[op.mode or "floor"]
    code = (((largest.bits() + bump) >> 23) - dtype.max_exponent).at_least(0)
    inverse = is_finite.choose(power_of_two(254 - code), 0)
    return (x * inverse).to(dtype), is_finite.choose(code, 255).bits(E8M0)


def rounded_stochastically(x: Term, seed: Term, dtype: DataType) -> Term:
    x, dropped = x.to(FP32), 23 - dtype.mantissa_bits
    magnitude = abs(x).at_most(dtype.largest)
    exponent = (magnitude.bits() >> 23).at_least(127 + dtype.min_exponent)
    fixed_point = (magnitude * power_of_two((254 + 23) - exponent)).apply("floor").to(INT32)
    steps = (fixed_point + (seed.to(UINT32) >> 32 - dropped).to(INT32)) >> dropped
    result = (steps.to(FP32) * power_of_two(exponent - dtype.mantissa_bits)).apply("copy_sign", x)
    return x.differs(x).choose(x, result).to(dtype)
