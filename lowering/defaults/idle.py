"""Finds a parameter that would change nothing, given the target, the operands and the other parameters."""

from functools import lru_cache
from typing import Any

from roller.lowering.job import Job, reads_of
from roller.lowering.matching import sides
from roller.lowering.parameters import Parameters, is_direct
from roller.lowering.rewrites.operands import block_of
from roller.lowering.target import Target

_PIPELINE = ("prefetch_in_flight", "prefetch_lds_factor", "prefetch_mix_mem_ops", "prefetch_scale", "ping_pong")
_SWIZZLE_TILE = ("swizzle_m", "swizzle_n", "swizzle_k")
_AMD_ONLY = (
    *("split_store_tile_into_wave_blocks", "k_pack", "pad_a", "pad_b", "lds_swizzle_mode", "swizzle_scale", "unroll_k"),
    *("prefetch", *_PIPELINE, *_SWIZZLE_TILE),
)
# The values that ask for nothing, and so hold anywhere.
_OFF: dict[str, Any] = {"pad_a": (0, 0), "pad_b": (0, 0), "lds_swizzle_mode": "None", "stream_k": "none"}
_OFF |= dict.fromkeys(("unroll_k", "stages", "split_k", "workgroup_cluster_size_x", "workgroup_cluster_size_y"), 1)


def asks_nothing(name: str, value: object) -> bool:
    return bool(value == _OFF.get(name, False))


@lru_cache(1024)
def _block_scaled(job: Job) -> str:
    """The sides, of "a" and "b", that have scales along k."""
    loads = {name: reads_of(*side) for name, side in zip("ab", sides(job.products[0]), strict=True)}
    return "".join(name for name, own in loads.items() if any(block_of(x) > 1 and "k" in x.place.axes for x in own))


def idle_setting(job: Job, target: Target, parameters: Parameters) -> str | None:
    given, scaled = parameters.given, _block_scaled(job)
    on = [name for name, value in given.items() if not asks_nothing(name, value)]
    if target.vendor != "amd":  # its operands are always swizzled and prefetched
        on += [name for name in ("prefetch", "lds_swizzle_mode") if name in given]
    direct = [side for side in "ab" if is_direct(given.get(f"load_path_{side}"))]
    staged_scales = [side for side in scaled if not is_direct(given.get(f"load_scale_path_{side}"))]
    product, threads = job.products[0], parameters.threads
    rules: list[tuple[object, tuple[str, ...], str]] = [
        (target.vendor != "amd", _AMD_ONLY, "is a parameter of AMD's kernels alone"),
        (parameters.prefetch is False, (*_PIPELINE, "stages"), "needs prefetch"),
        (not parameters.swizzle_scale, _SWIZZLE_TILE, "needs swizzle_scale=True"),
        (not scaled, ("prefetch_scale",), "needs block scales"),
        (not (product.scale_a or product.scale_b), ("swizzle_scale",), "needs scales that the matrix unit applies"),
        *((side not in scaled, (f"load_scale_path_{side}",), f"needs block scales on {side.upper()}") for side in "ab"),
        *((True, (f"pad_{side}",), f"needs a load_path_{side} through LDS") for side in direct),
        (len(direct) == 2, ("lds_swizzle_mode", "k_pack"), "needs a load path through LDS"),
        (
            len(direct) == 2 and not staged_scales,
            ("stages", "prefetch_lds_factor", "ping_pong"),
            "needs a load path through LDS",
        ),
        (
            parameters.ping_pong,
            ("prefetch_lds_factor", "prefetch_mix_mem_ops"),
            "has no place in ping_pong's two phases",
        ),
        (parameters.stages == 1, ("ping_pong",), "needs two stages or more"),
        (threads % (2 * target.wave_size), ("ping_pong",), "needs an even number of waves"),
        (
            "ViaLDS" not in given.get("store_path", "ViaLDS"),
            ("split_store_tile_into_wave_blocks",),
            "needs a store_path through LDS",
        ),
    ]
    return next((f"{name} {why}" for applies, names, why in rules if applies for name in names if name in on), None)
