"""Picks the fastest matrix instructions that hold both operands exactly, and widens what they cannot take as it is."""

from dataclasses import replace
from functools import lru_cache

from roller.lowering.job import Apply, Job, Product, Value, converted
from roller.lowering.matching import Side, holds_widened, shape_in, sides, takes_as_is
from roller.lowering.parameters import Parameters
from roller.lowering.target import MatrixInstruction, Target
from roller.ops.errors import RollerError


def _sums_in_fp32(parameters: Parameters) -> bool:
    return parameters.accumulate == "fp32" or bool(parameters.batch_invariant)


def allowed(instruction: MatrixInstruction, parameters: Parameters) -> bool:
    """Whether an instruction has the shape and the accuracy that were asked for, one way round or the other."""
    if instruction.unit != "fp32" and _sums_in_fp32(parameters):
        return False
    asked = (parameters.wave_m, parameters.wave_n, parameters.wave_k)
    ways = (False, True) if parameters.swap_operands is None else (parameters.swap_operands,)
    return any(
        all(x in (None, size) for x, size in zip(asked, shape_in(instruction, way), strict=True)) for way in ways
    )


@lru_cache(1024)
def widen(job: Job, target: Target) -> Job:
    pairs = list(zip(*map(sides, job.products), strict=True))  # every product's a, then every product's b

    def conversions(instruction: MatrixInstruction) -> int | None:
        total = 0
        for dtype, own in zip(instruction.types, pairs, strict=True):
            if not all(takes_as_is(instruction, dtype, side) for side in own):
                if not all(holds_widened(instruction, dtype, side) for side in own):
                    return None
                total += 1
        return total

    families: dict[object, MatrixInstruction] = {}
    for entry in target.matrix:
        if allowed(entry, job.parameters):
            families.setdefault((entry.types, entry.scale_types, entry.block, entry.significant_bits), entry)
    costs = {entry: cost for entry in families.values() if (cost := conversions(entry)) is not None}
    if not costs:
        shape = " x ".join(str(getattr(job.parameters, f"wave_{axis}") or "any") for axis in "mnk")
        raise RollerError(
            f"{target.name} has no matrix instruction of shape {shape} that holds {pairs[0][0].data.dtype} and "
            f"{pairs[1][0].data.dtype} exactly: change wave_m, wave_n and wave_k, or leave them out"
        )
    best = min(costs, key=lambda entry: (-entry.rate, costs[entry], sum(dtype.bits for dtype in entry.types)))
    may_narrow = all(product.least_sums is best.narrow_sums for product in job.products)
    sums = best.narrow_sums if may_narrow and not _sums_in_fp32(job.parameters) else None

    def widened(value: Value) -> Value:
        if not isinstance(value, Product):
            return value
        new = []
        for dtype, side, own in zip(best.types, sides(value), pairs, strict=True):
            if all(takes_as_is(best, dtype, other) for other in own):
                new.append(side)
            else:
                new.append(
                    Side(
                        Apply(dtype, "mul", (side.data, side.scale)) if side.scale else converted(side.data, dtype),
                        None,
                    )
                )
        operands = (new[0].data, new[1].data, new[0].scale, new[1].scale)
        return converted(Product(sums or value.dtype, *operands, factor=value.factor), value.dtype)

    depth = None if job.parameters.wave_k or best.name != "fma" else 1
    return replace(job.rewritten(widened), parameters=job.parameters.completed(wave_k=depth))
