"""Which matrix instructions hold a product's operands exactly."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from roller.lowering.job import FACTOR_BLOCK, Job, Product, Value, reads_of
from roller.lowering.parameters import Parameters
from roller.lowering.target import MatrixInstruction, Target
from roller.ops.errors import RollerError
from roller.ops.expr import var, variables
from roller.ops.types import E8M0, FP32, DataType


class Side(NamedTuple):
    """One operand of a product, with its scales."""

    data: Value
    scale: Value | None


def sides(product: Product) -> tuple[Side, Side]:
    return Side(product.a, product.scale_a), Side(product.b, product.scale_b)


@lru_cache(4096)
def constant_in_blocks(value: Value, block: int, axis: str = "k") -> bool:
    """Whether a value changes along an axis only from one block to the next."""
    within = {axis: var("block", 2**31 // block) * block + var("within", block)}
    places = (x.place.given(within) for x in reads_of(value))
    return not any("within" in variables(place.row) | variables(place.col) for place in places)


def takes_as_is(instruction: MatrixInstruction, dtype: DataType, side: Side) -> bool:
    if side.data.dtype is not dtype or dtype.mantissa_bits >= instruction.significant_bits:
        return False
    return takes_scales(instruction, side)


def takes_scales(instruction: MatrixInstruction, side: Side) -> bool:
    data, scale = side
    return not scale or (
        (data.dtype, scale.dtype) in instruction.scale_types and constant_in_blocks(scale, instruction.block)
    )


def holds_widened(instruction: MatrixInstruction, dtype: DataType, side: Side) -> bool:
    """Whether `dtype` has every value of the data times the scales, of those that are zero or a normal fp32."""
    factors = [x.dtype for x in side if x]
    if dtype is FP32 and instruction.significant_bits > FP32.mantissa_bits:
        return True
    precision = sum(factor.mantissa_bits + 1 for factor in factors if factor is not E8M0)
    if precision > min(dtype.mantissa_bits + 1, instruction.significant_bits):
        return False
    if dtype.exponent_bits == FP32.exponent_bits:
        return True
    largest, least = 1.0, 0
    for factor in factors:
        largest, least = largest * factor.largest, least + factor.min_exponent - factor.mantissa_bits
    keeps_specials = all(f.nan == "none" for f in factors) or dtype.bits == 16  # narrower types saturate infinity
    return largest <= dtype.largest and least >= dtype.min_exponent - dtype.mantissa_bits and keeps_specials


def takes_all(instruction: MatrixInstruction, job: Job, swapped: bool) -> bool:
    """Whether it has the types and scales of the operands that give its rows and its columns, in every product."""
    pairs = (sides(product)[:: -1 if swapped else 1] for product in job.products)
    return all(
        x.data.dtype is dtype and takes_scales(instruction, x)
        for own in pairs
        for x, dtype in zip(own, instruction.types, strict=True)
    )


def shape_in(instruction: MatrixInstruction, swapped: bool) -> tuple[int, int, int]:
    """The instruction's extents along m, n and k."""
    rows, cols, depth = instruction.shape
    return (cols, rows, depth) if swapped else (rows, cols, depth)


def as_used_by(product: Product, instruction: MatrixInstruction) -> MatrixInstruction:
    """An asynchronous unit's sums get their factor as they are promoted."""
    promotes = product.factor and instruction.reads_shared
    return replace(instruction, promote_every=FACTOR_BLOCK) if promotes else instruction


def instruction_of(job: Job, target: Target) -> MatrixInstruction:
    """The one that a job's completed parameters name, once its operands are of types that the unit takes."""
    parameters, product = job.parameters, job.products[0]
    swapped = bool(parameters.swap_operands)
    for instruction in target.matrix:
        fits = shape_in(instruction, swapped) == (parameters.wave_m, parameters.wave_n, parameters.wave_k)
        if fits and takes_all(instruction, job, swapped):
            return as_used_by(product, instruction.summing_in(product.dtype))
    raise RollerError(
        f"{target.name} has no matrix instruction for {product.a.dtype} x {product.b.dtype} with {parameters}"
    )


def waves_along(parameters: Parameters, target: Target, instruction: MatrixInstruction) -> dict[str, float]:
    """How many instructions run side by side along m and n."""
    waves = {
        "m": parameters.number("workgroup_size_x") / target.wave_size,
        "n": float(parameters.number("workgroup_size_y")),
    }
    waves["n" if parameters.swap_operands else "m"] /= instruction.threads // target.wave_size
    return waves


def sums_held(job: Job, tile: Parameters) -> int:
    """The sums that each thread holds."""
    held = tile.number("mac_m") * tile.number("mac_n") * tile.number("workgroup_size_z") * len(job.products)
    return held // tile.threads


def sets_of_sums(job: Job, instruction: MatrixInstruction) -> int:
    """Where multiplies are not asynchronous, a factor keeps a whole set of partial sums beside the totals."""
    return 2 if job.products[0].factor and not instruction.reads_shared else 1
