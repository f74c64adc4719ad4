"""The tile of a job with no product: long enough along every tensor's memory for whole lines."""

from functools import lru_cache

from roller.lowering.defaults.idle import asks_nothing
from roller.lowering.fragments import Digits, count, digits, leading
from roller.lowering.job import Job, Place, Reduce
from roller.lowering.memory_order import order_of
from roller.lowering.parameters import Parameters
from roller.lowering.symbols import Symbols
from roller.lowering.target import Target
from roller.ops.errors import RollerError

THREADS = 256
_REACH = {"m": 1024, "n": 8192, "k": 8192}
_MOST_VALUES = 128  # for one thread
_TILING = ("mac_m", "mac_n", "workgroup_size_x", "workgroup_size_y", "store_path", "persistent", "workgroups_per_cu")


def refuse_idle(parameters: Parameters) -> None:
    """For a Command with no product, whose results are the same in any batch and need no accumulation."""
    for name, value in parameters.given.items():
        if name not in (*_TILING, "accumulate", "batch_invariant") and not asks_nothing(name, value):
            raise RollerError(f"{name} needs a product, and this Command has none: it takes only {', '.join(_TILING)}")


def elementwise_parameters(job: Job, target: Target, symbols: Symbols) -> Parameters:
    # Rows come and go with the batch, so only the length of a row may shape the tile.
    lengths = tuple(
        (axis, 1 << max(symbols.value(size) - 1, 0).bit_length()) for axis, size in job.sizes if axis in "nk"
    )
    given = Parameters(**{name: value for name, value in job.parameters.given.items() if name in _TILING})
    chosen = given.completed(workgroup_size_x=THREADS // given.number("workgroup_size_y"), workgroup_size_y=1)
    threads = chosen.number("workgroup_size_x") * chosen.number("workgroup_size_y")
    if threads % target.wave_size or not 0 < threads <= target.max_threads:
        raise RollerError(
            f"a workgroup of {threads} threads must be whole waves of {target.wave_size}, {target.max_threads} at most"
        )
    return chosen.completed(**_tile(job, lengths, threads, target.wave_size))


@lru_cache(1024)
def _tile(job: Job, lengths: tuple[tuple[str, int], ...], threads: int, lanes: int) -> dict[str, int]:
    reach = {axis: min(dict(lengths).get(axis, most), most) for axis, most in _REACH.items() if axis in dict(job.sizes)}
    extents = dict.fromkeys(reach, 1)
    whole_axis = any(isinstance(value, Reduce) and value.block is None for value in job.values)
    if whole_axis and _order(job.places[len(job.writes)], _REACH)[0].axis == "m":  # lines lie side by side
        depth = max(reach["k"], 2048)
        return {"mac_m": min(threads * 1024 // depth, 64), "mac_k": depth}  # up to 32 scales a thread
    if whole_axis:  # a wave for each line, and 4 to 16 scales a thread
        return {"mac_m": threads // lanes, "mac_k": min(max(reach["k"], 128 * lanes), 512 * lanes)}
    for value in job.values:
        if isinstance(value, Reduce) and value.block:
            extents[value.axis] = max(extents[value.axis], value.block)
    orders = [(_order(place, reach), place.memory.dtype) for place in job.places]
    orders.sort(key=lambda order: -count(order[0]) * order[1].bits)
    large = [(order, dtype) for order, dtype in orders if count(order) * 8 >= count(orders[0][0])]
    values = threads * min(max(128 // dtype.bits for _, dtype in large) * 2, 64)

    def cover(some: Digits, most: int) -> None:
        for digit in some:
            grown = extents | {digit.axis: max(extents[digit.axis], digit.weight * 2)}
            if count(d for axis, extent in grown.items() for d in digits(axis, extent)) <= most:
                extents.update(grown)

    for place in job.places:  # packed values share bytes even where the matrix is narrower than their group
        cover(leading(_order(place, dict.fromkeys(reach, 1024)), place.memory.dtype.group), 2**20)
    for size_bytes in (16, 32, 64, 128):
        for order, dtype in large:
            cover(
                leading(order, size_bytes * 8 // dtype.bits), threads * _MOST_VALUES if size_bytes <= 32 else 2 * values
            )
    for order, dtype in orders[len(large) :]:
        cover(leading(order, 32 * 8 // dtype.bits), values)
    cover(orders[0][0], values)
    cover(tuple(digit for axis in reversed(reach) for digit in digits(axis, reach[axis])), threads)
    return {f"mac_{axis}": extent for axis, extent in extents.items()}


def _order(place: Place, reach: dict[str, int]) -> Digits:
    tile = tuple(digit for axis, extent in reach.items() for digit in digits(axis, extent))
    coordinates = {axis: sum(d.variable * d.weight for d in tile if d.axis == axis) for axis in "bmnk"}
    return order_of(place.given(coordinates).address, tile)
