"""Block quantisation, defined in float64. The host's fast path and the kernels must give these bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from roller.ops.errors import RollerError, unknown
from roller.ops.expr import ceil_div
from roller.ops.types import E8M0, ELEMENT_TYPES, SCALE_TYPES, DataType

MODES = ("floor", "rceil", "even", "ceil")
BLOCKS = (16, 32)
_LONGEST_USUAL = 128  # side of a block
QUANTIZED_TYPES = tuple(dtype for dtype in ELEMENT_TYPES if dtype.bits <= 8)


def check_format(dtype: DataType, block: int, scale_type: DataType, mode: str | None) -> None:
    """Refuses a format that is not defined. A mode of None is "floor" for e8m0, and the only one for other scales."""
    if dtype not in QUANTIZED_TYPES:
        raise RollerError(f"cannot quantise to {dtype}: choose from {', '.join(map(str, QUANTIZED_TYPES))}")
    if not isinstance(block, int | np.integer) or block not in BLOCKS:
        raise RollerError(f"a block holds 16 or 32 values, not {block!r}")
    if scale_type not in SCALE_TYPES:
        raise RollerError(f"{scale_type} is no type of block scale: choose from {', '.join(map(str, SCALE_TYPES))}")
    if mode is not None and mode not in MODES:
        raise unknown("mode", mode, MODES)
    if mode is not None and scale_type is not E8M0:
        raise RollerError(f"mode {mode!r} is for e8m0 scales; {scale_type} scales round to nearest: leave mode out")


def scale_codes(amax: ArrayLike, dtype: DataType, scale_type: DataType, mode: str | None) -> NDArray[np.uint8]:
    """The scale of blocks whose largest magnitudes are `amax`: code 0 for zeros, and NaN for NaN or infinity."""
    amax = np.asarray(amax, np.float64)
    if scale_type is not E8M0:
        return scale_type.encode(np.where(np.isfinite(amax), amax / dtype.largest, np.nan))
    fraction, exponent = np.frexp(amax)  # the fraction is half the significand
    steps_up = {
        "floor": False,
        "rceil": fraction > np.frexp(dtype.largest)[0],
        "even": fraction >= 1 - 2.0 ** -(dtype.mantissa_bits + 2),
        "ceil": fraction > 0.5,
    }[mode or "floor"]
    codes = np.clip(exponent - 1 - dtype.max_exponent + steps_up + E8M0.bias, 0, 254) * (amax != 0)
    return np.asarray(np.where(np.isfinite(amax), codes, 255), np.uint8)


def divisors(scales: ArrayLike, scale_type: DataType) -> NDArray[np.float64]:
    """What a block's values are divided by. Under a scale of zero or NaN, finite values become zero."""
    values = scale_type.decode(scales)
    return np.where(values > 0, values, np.inf)


def quantize_codes(
    values: ArrayLike, dtype: DataType, axis: int, block: int, scale_type: DataType = E8M0, mode: str | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The codes of the elements and of the scales, for blocks along `axis`. The last block may be short."""
    with np.errstate(invalid="ignore", over="ignore"):
        wide = np.asarray(values, np.float64)
        length = wide.shape[axis]
        amax = np.maximum.reduceat(np.abs(wide), np.arange(0, length, block), axis)
        scales = scale_codes(amax, dtype, scale_type, mode)
        return dtype.encode(wide / spread(divisors(scales, scale_type), axis, block, length)), scales


def spread(per_block: NDArray[Any], axis: int, block: int, length: int) -> NDArray[Any]:
    """One entry for each block as one for each of the `length` values along `axis`."""
    return per_block.take(np.arange(length) // block, axis)


def scale_shape(shape: tuple[int, ...], axis: int, block: int) -> tuple[int, ...]:
    axis %= len(shape)
    return (*shape[:axis], ceil_div(shape[axis], block), *shape[axis + 1 :])


def check_block(block: object, values: str = "values") -> None:
    """Refuses a caller's `block=` that is neither None nor a length."""
    if block is not None and not (isinstance(block, int | np.integer) and block > 0):
        raise RollerError(f"block is how many {values} share a scale, such as 32, not {block!r:.100}")


def block_length(size: int, scales: int, first_choice: int) -> int | None:
    """How many of `size` values share each of `scales`. Two or more scales leave only one power of two from 8 up."""
    return next((x for x in (first_choice, *(1 << n for n in range(3, 31))) if ceil_div(size, x) == scales), None)


def refuse_odd_blocks(name: str, shape: Sequence[int], scales: Sequence[int]) -> None:
    """For where no block was stated: misplaced scales often fit blocks of some odd shape, and give a wrong result."""
    (rows, cols), counts = (sizes := shape[-2:]), tuple(scales[-2:])
    lengths = [block_length(size, count, 1) or 0 for size, count in zip(sizes, counts, strict=True)]
    cut = [(length, size) for length, size, count in zip(lengths, sizes, counts, strict=True) if count > 1]
    if not all(lengths) or not cut:
        return
    if 1 in lengths:
        is_usual = all(length <= _LONGEST_USUAL or size % length == 0 for length, size in cut)
    else:  # squares, of which the matrix may hold just one row or column
        is_usual = lengths[0] == lengths[1] if len(cut) == 2 else cut[0][0] <= _LONGEST_USUAL
        is_usual &= counts not in ((cols, 1), (1, rows))
    if not is_usual:
        raise RollerError(
            f"{name} is {counts[0]} x {counts[1]} for {rows} x {cols} values, so its blocks would be {lengths[0]} x "
            f"{lengths[1]}. If they are, pass block=; if not, is it transposed, or meant for another operand?"
        )


def block_shape(axis: int, block: int) -> tuple[int, int]:
    """Of blocks along the axis -1 or -2."""
    return (1, block) if axis == -1 else (block, 1)
