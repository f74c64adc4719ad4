"""Kernel parameters, under rocRoller's names. One that is left as None is chosen for each launch's sizes."""

import numbers
from dataclasses import dataclass, field, fields
from typing import Any

from roller.lowering.presets import PRESETS
from roller.ops.errors import RollerError, unknown

LOAD_PATHS = ("BufferToVGPR", "BufferToLDSViaVGPR", "BufferToLDS", "GlobalToVGPR", "GlobalToLDSViaVGPR", "TDMToLDS")
STORE_PATHS = (
    "VGPRToGlobalMemoryWithBuffer",
    "VGPRToGlobalMemoryWithGlobal",
    "VGPRToGlobalMemoryViaLDSWithBuffer",
    "VGPRToGlobalMemoryViaLDSWithGlobal",
)
AUTOMATIC = -1  # for either number of a padding
_MOST_PADDING = 1 << 16


def is_direct(path: str | None) -> bool:
    """Whether a load path goes straight to registers."""
    return str(path).endswith("ToVGPR")


def _whole(least: int, most: int) -> Any:
    return field(default=None, metadata={"range": (least, most)})


def _one_of(*choices: Any) -> Any:
    return field(default=None, metadata={"choices": choices})


def _flag() -> Any:
    return _one_of(False, True)


def _padding() -> Any:
    return field(default=None, metadata={"pair": (AUTOMATIC, _MOST_PADDING)})


@dataclass(frozen=True, repr=False)
class Parameters:
    mac_m: int | None = _whole(1, 4096)
    mac_n: int | None = _whole(1, 16384)
    mac_k: int | None = _whole(1, 16384)
    wave_m: int | None = _whole(1, 256)
    wave_n: int | None = _whole(1, 256)
    wave_k: int | None = _whole(1, 128)
    workgroup_size_x: int | None = _whole(32, 1024)  # threads along M
    workgroup_size_y: int | None = _whole(1, 32)  # waves along N
    workgroup_size_z: int | None = _whole(1, 8)  # copies of those waves, which share each tile's K
    swap_operands: bool | None = _flag()  # B gives the matrix instruction's rows
    stages: int | None = _whole(1, 32)
    load_path_a: str | None = _one_of(*LOAD_PATHS)
    load_path_b: str | None = _one_of(*LOAD_PATHS)
    load_scale_path_a: str | None = _one_of(*LOAD_PATHS)
    load_scale_path_b: str | None = _one_of(*LOAD_PATHS)
    store_path: str | None = _one_of(*STORE_PATHS)
    split_store_tile_into_wave_blocks: bool | None = _flag()
    k_pack: int | None = _whole(1, 2)  # a read of LDS along K, in units of 64 bits
    pad_a: tuple[int, int] | None = _padding()  # after each run of so many bytes, so many more
    pad_b: tuple[int, int] | None = _padding()
    lds_swizzle_mode: str | None = _one_of("None", "Swizzle")
    swizzle_scale: bool | None = _flag()
    swizzle_m: int | None = _one_of(16, 32, 64, 128)
    swizzle_n: int | None = _one_of(16, 32, 64, 128)
    swizzle_k: int | None = _one_of(2, 4, 8, 16, 32)  # blocks of scales
    unroll_k: int | None = _whole(1, 16)
    prefetch: bool | None = _flag()
    prefetch_in_flight: int | None = _whole(1, 8)
    prefetch_lds_factor: int | None = _whole(0, 64)
    prefetch_mix_mem_ops: bool | None = _flag()
    prefetch_scale: bool | None = _flag()
    ping_pong: bool | None = _flag()
    rewrite_operands: bool | str | None = _one_of(False, True, "all")  # in earlier kernels: never, at need, always
    workgroup_mapping_dim: int | None = _whole(0, 1)
    workgroup_mapping_value: int | None = _whole(1, 1 << 16)
    workgroup_remap_xcc: bool | None = _flag()
    workgroup_cluster_size_x: int | None = _whole(1, 16)
    workgroup_cluster_size_y: int | None = _whole(1, 16)
    workgroups_per_cu: int | None = _whole(1, 8)
    persistent: bool | None = _flag()
    loop_over_tiles: int | None = field(default=None, metadata={"range": (1, 1024), "flag": (1, 2)})
    num_wgs: int | None = _whole(1, 1 << 20)
    stream_k: str | None = _one_of("none", "standard", "two_tile", "two_tile_dp_first", "last_wave")
    split_k: int | None = _whole(1, 1024)
    accumulate: str | None = _one_of("native", "fp32")
    batch_invariant: bool | None = _flag()

    @classmethod
    def of(cls, preset: object = None, **given: Any) -> "Parameters":
        """Parameters from what a user wrote, checked one by one. A preset supplies those that are not given."""
        if preset is not None:
            chosen = PRESETS[_checked("preset", preset, {"choices": PRESETS})]
            given = chosen | {name: value for name, value in given.items() if value is not None}
        rules = {f.name: f.metadata for f in fields(cls)}
        for name in given.keys() - rules.keys():
            raise unknown("parameter", name, rules)
        return cls(**{name: _checked(name, value, rules[name]) for name, value in given.items() if value is not None})

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def completed(self, **defaults: Any) -> "Parameters":
        """With these values for the ones that are not set."""
        return Parameters(**defaults | self.given)

    @property
    def threads(self) -> int:
        """That compute, in a workgroup."""
        return self.number("workgroup_size_x") * self.number("workgroup_size_y") * self.number("workgroup_size_z")

    @property
    def streams(self) -> bool:
        return self.stream_k not in (None, "none")

    def number(self, name: str) -> int:
        """A count, where leaving it out means 1."""
        return int(getattr(self, name) or 1)

    def __repr__(self) -> str:
        return f"Parameters({', '.join(f'{name}={value!r}' for name, value in self.given.items())})"


def _spelling(value: object) -> str:
    return str(value).lower().replace("_", "")


def _checked(name: str, value: Any, rule: Any) -> Any:
    if "pair" in rule:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise RollerError(f"{name} must be (run, pad) in bytes, such as (1024, 32), not {value!r:.100}")
        pair = tuple(_checked(f"each number of {name}", number, {"range": rule["pair"]}) for number in value)
        if any(pair) and not all(pair):
            raise RollerError(f"{name}={pair} pads nothing: give (0, 0) for no padding, or two numbers other than 0")
        return pair
    if "flag" in rule and isinstance(value, bool):
        return rule["flag"][value]
    if "range" in rule:
        least, most = rule["range"]
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            raise RollerError(f"{name} must be a whole number from {least} to {most}, not {value!r:.100}")
        return int(value)
    for choice in rule["choices"]:
        if _spelling(choice) == _spelling(value):
            return choice
    raise unknown(name, value, map(str, rule["choices"]))
