"""rocRoller's description of a GEMM: D = alpha * A·B + beta * C, and how its kernel is to be built."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from roller.lowering import targets
from roller.lowering.parameters import Parameters
from roller.ops import (
    BlockScale,
    Command,
    E_StochasticRoundingCvt,
    Scalar,
    SubTileTranspose,
    T_Mul,
    T_Store_Tiled,
    Tensor,
    layouts,
    where,
)
from roller.ops.errors import RollerError, unknown
from roller.ops.layout import Layout
from roller.ops.tags import Tag
from roller.ops.types import BF8, BF8_FNUZ, E8M0, FP8, FP8_FNUZ, FP32, DataType, data_type

# rocRoller's settings that change nothing here, or that only describe a test.
ACCEPTED_ONLY = (
    "allow_ambiguous_memory_nodes",
    "beta_in_fma",
    "fuse_loops",
    "literal_strides",
    "pack_multiple_elements_into_1_vgpr",
    "tail_loops",
    *("group", "name", "note", "origin"),
)
# The values by which rocRoller says "not in use".
_UNSET: dict[str, tuple[Any, ...]] = {
    "num_wgs": (0,),
    "unroll_k": (0,),
    "workgroup_mapping_dim": (-1,),
    "workgroup_mapping_value": (-1,),
    "workgroup_cluster_size_x": (0,),
    "workgroup_cluster_size_y": (0,),
}
# Settings with only these values here, and why.
_FIXED: dict[str, tuple[tuple[int, ...], str]] = {
    "wave_b": ((1,), "matrix instructions of several blocks are not used"),
    "swizzle_b": ((1,), "matrix instructions of several blocks are not used"),
    "workgroup_cluster_size_z": ((0, 1), "clusters run along M and N"),
}
# Settings that act only under a switch, with rocRoller's defaults for them.
_SWITCHED: dict[str, dict[str, Any]] = {
    "prefetch": {
        "prefetch_in_flight": 1,
        "prefetch_lds_factor": 0,
        "prefetch_mix_mem_ops": False,
        "prefetch_scale": False,
    },
    "swizzle_scale": {"swizzle_m": 64, "swizzle_n": 64, "swizzle_k": 4},
}


def _spelling(name: object) -> str:
    return "".join(letter for letter in str(name).lower() if letter not in "_- ")


def read_value(value: Any) -> Any:
    """A setting as JSON or a command line gives it: "128" and 128.0 are 128, "true" is True, "32x8" is (32, 8)."""
    if isinstance(value, list | tuple):
        return tuple(item if isinstance(item, list | tuple) else read_value(item) for item in value)
    if isinstance(value, str):
        value = value.strip()
        parts = value.strip("[]()").replace("x", ",").split(",")
        if len(parts) > 1 and len(value) < 100 and all(part.strip().removeprefix("-").isdecimal() for part in parts):
            return tuple(map(int, parts))
        value = {"true": True, "false": False}.get(value.lower(), value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _whole(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**32:
        raise RollerError(f"must be a whole number from 0 to 2^32 - 1, not {value!r:.100}")
    return int(value)


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= FP32.largest:
        raise RollerError(f"must be a number that fp32 holds, such as 0.5, not {value!r:.100}")
    return float(value)


def _tile(value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple):
        raise RollerError(f"must be a list of whole numbers, such as [32, 8], not {value!r:.100}")
    return tuple(map(_whole, value))


def _one_of(*choices: Any) -> Callable[[Any], Any]:
    spellings = {_spelling(choice): choice for choice in choices}

    def read(value: Any) -> Any:
        if _spelling(value) not in spellings:
            raise unknown("value", value, map(str, choices))
        return spellings[_spelling(value)]

    return read


def _field(default: Any, read: Callable[[Any], Any]) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


_order, _scale_mode = _one_of("N", "T"), _one_of("None", "SingleScale", "Separate")


def _scale_type(value: Any) -> DataType:
    return E8M0 if _spelling(value) == "none" else data_type(value)


@dataclass(frozen=True, init=False)
class GEMMProblem:
    """Takes rocRoller's fields in its spelling (`typeA`, `macM`) or in snake_case, and any kernel parameter.

    The problem's defaults are rocRoller's. Parameters that are left out are the compiler's to choose.
    """

    m: int = _field(512, _whole)
    n: int = _field(512, _whole)
    k: int = _field(128, _whole)
    alpha: float = _field(2.0, _number)
    beta: float = _field(0.5, _number)
    type_a: DataType = _field(FP32, data_type)
    type_b: DataType = _field(FP32, data_type)
    type_c: DataType = _field(FP32, data_type)
    type_d: DataType = _field(FP32, data_type)
    type_acc: DataType = _field(FP32, data_type)
    trans_a: str = _field("N", _order)
    trans_b: str = _field("T", _order)
    trans_d: str = _field("N", _order)  # of C too; rocRoller has only "N"
    scale_a_mode: str = _field("None", _scale_mode)
    scale_b_mode: str = _field("None", _scale_mode)
    scale_type_a: DataType = _field(E8M0, _scale_type)
    scale_type_b: DataType = _field(E8M0, _scale_type)
    scale_block_size: int = _field(32, lambda value: 32 if value == -1 else _whole(value))
    pretile_a: tuple[int, ...] = _field((), _tile)
    pretile_b: tuple[int, ...] = _field((), _tile)
    scale_pretile_a: tuple[int, ...] = _field((), _tile)
    scale_pretile_b: tuple[int, ...] = _field((), _tile)
    scale_shuffle_tile_a: tuple[int, ...] = _field((), _tile)
    scale_shuffle_tile_b: tuple[int, ...] = _field((), _tile)
    scale_skip_permlane: str = _field("None", _one_of("None", "PreSwizzleScale", "PreSwizzleScaleGFX950"))
    epilogue: str = _field("None", _one_of("None", "LeakyReLU"))
    relu_alpha: float = _field(0.0, _number)
    sr_cvt_seed: int | None = _field(None, _whole)
    not_set_c: bool = _field(False, _one_of(False, True))
    num_iters: int = _field(1, _whole)
    arch: str | None = _field(None, lambda value: targets.target(str(value).lower()).name)
    wavefront_size: int | None = _field(None, _one_of(32, 64))
    settings: tuple[tuple[str, Any], ...] = ()  # the kernel parameters, as written

    def __init__(self, **given: Any) -> None:
        readers = {field.name: field.metadata["read"] for field in dataclasses.fields(self) if field.metadata}
        values: dict[str, Any] = {}
        settings = dict(given.pop("settings", ()))
        for name, value in self.spelled(given).items():
            if value is None or name in ACCEPTED_ONLY:
                continue
            try:
                (values if name in readers else settings)[name] = readers.get(name, lambda x: x)(read_value(value))
            except RollerError as error:
                raise RollerError(f"{name}: {error}") from None
        vars(self).update({field.name: field.default for field in dataclasses.fields(self)}, **values)
        vars(self).update(settings=tuple(settings.items()))
        if self.not_set_c and self.beta:
            raise RollerError(f"not_set_c leaves C out, so beta must be 0, not {self.beta}")

    @classmethod
    def spelled(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The same fields under their snake_case names."""
        names = [field.name for field in (*dataclasses.fields(cls), *dataclasses.fields(Parameters))]
        names.remove("settings")
        names += [*ACCEPTED_ONLY, *_FIXED, "preset"]
        known = {_spelling(name): name for name in names} | {"target": "arch"}
        renamed: dict[str, Any] = {}
        for written, value in given.items():
            if (name := known.get(_spelling(written))) is None:
                raise unknown("field", written, names)
            if name in renamed:
                raise RollerError(f"the field {name} is given twice, once as {written!r}: keep one")
            renamed[name] = value
        return renamed

    @property
    def sizes(self) -> dict[str, int]:
        return {"M": self.m, "N": self.n, "K": self.k}

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.sizes.values())

    def scalars(self) -> dict[str, float]:
        """The Command's Scalars that the problem fixes."""
        values = {"alpha": self.alpha, "beta": self.beta}
        values |= {"reluAlpha": self.relu_alpha} if self.epilogue == "LeakyReLU" else {}
        return values if self.sr_cvt_seed is None else values | {"seed": self.sr_cvt_seed}

    def command(self, *, lean: bool = False, stored: Mapping[str, Layout] | None = None) -> Command:
        """Its inputs are A, B, C, alpha and beta, and scaleA and scaleB if scaled. Its output is D.

        `lean` leaves out an alpha of 1, and C with a beta of 0. `stored` gives inputs other layouts, by name.
        """
        cmd = Command()
        d = cmd.add(T_Mul(self._operand(cmd, "a", stored or {}), self._operand(cmd, "b", stored or {}), self.type_acc))
        if self.alpha != 1 or not lean:
            d = cmd.add(Scalar("alpha", FP32)) * d
        if self.beta or not lean:
            d = d + cmd.add(Scalar("beta", FP32)) * cmd.add(Tensor("C", self._on_arch(self.type_c), self.trans_d))
        if self.epilogue == "LeakyReLU":
            d = where(d > 0.0, d, cmd.add(Scalar("reluAlpha", FP32)) * d)
        if self.sr_cvt_seed is not None:
            d = cmd.add(E_StochasticRoundingCvt(d, cmd.add(Scalar("seed", "uint32")), self._on_arch(self.type_d)))
        cmd.add(T_Store_Tiled(d, cmd.add(Tensor("D", self._on_arch(self.type_d), self.trans_d))))
        return cmd

    def parameters(self) -> dict[str, Any]:
        """For `roller.compile`."""
        if self.arch and self.wavefront_size not in (None, wave_size := targets.target(self.arch).wave_size):
            raise RollerError(f"wavefront_size is {self.wavefront_size}, but {self.arch} has waves of {wave_size}")
        given = dict(self.settings)
        for name, (values, why) in _FIXED.items():
            if (value := given.pop(name, values[0])) not in values:
                raise RollerError(f"{name} must be {' or '.join(map(str, values))}, not {value!r:.100}: {why}")
        used = {name: value for name, value in given.items() if value not in _UNSET.get(name, ())}
        idle = set(self._idle_upstream(used))
        return {name: value for name, value in Parameters.of(**used).given.items() if name not in idle}

    def _idle_upstream(self, given: Mapping[str, Any]) -> Iterator[str]:
        """The settings that rocRoller's cases carry although the rest of the case gives them nothing to act on."""
        for switch, defaults in _SWITCHED.items():
            if not given.get(switch):
                yield from (name for name, value in defaults.items() if switch in given or given.get(name) == value)
        modes = {side: getattr(self, f"scale_{side}_mode") for side in "ab"}
        for side, mode in modes.items():
            name = f"load_scale_path_{side}"
            if mode == "SingleScale" or (mode == "None" and given.get(name) == "BufferToVGPR"):
                yield name
        if "SingleScale" in modes.values() and "Separate" not in modes.values():
            yield from ("prefetch_scale", "swizzle_scale", *_SWITCHED["swizzle_scale"])

    def _on_arch(self, dtype: DataType) -> DataType:
        """rocRoller's FP8 and BF8 are the fnuz types on gfx942."""
        return {FP8: FP8_FNUZ, BF8: BF8_FNUZ}.get(dtype, dtype) if self.arch == "gfx942" else dtype

    def _operand(self, cmd: Command, side: str, stored: Mapping[str, Layout]) -> Tag:
        def own(field: str) -> Any:
            return getattr(self, field.replace("?", side))

        name, order, is_a = side.upper(), own("trans_?"), side == "a"
        data = cmd.add(Tensor(name, self._on_arch(own("type_?")), order))
        if name in stored:
            data = cmd.add(SubTileTranspose(data, stored[name]))
        elif own("pretile_?"):
            data = cmd.add(SubTileTranspose(data, own("pretile_?"), is_a))
        if own("scale_?_mode") != "Separate":
            if own("scale_pretile_?") or own("scale_shuffle_tile_?"):
                raise RollerError(f"{name}'s scales have a layout, but scale_{side}_mode is not Separate")
            if own("scale_?_mode") == "None":
                return data
            return cmd.add(BlockScale(data, cmd.add(Scalar(f"scale{name}", own("scale_type_?")))))
        scales = cmd.add(Tensor(f"scale{name}", own("scale_type_?"), order))
        if f"scale{name}" in stored:
            scales = cmd.add(SubTileTranspose(scales, stored[f"scale{name}"]))
        elif self.scale_skip_permlane == "PreSwizzleScaleGFX950":  # one layout, which holds its own tiles and shuffle
            scales = cmd.add(SubTileTranspose(scales, layouts.gfx950_scales()))
        else:
            if own("scale_pretile_?"):
                scales = cmd.add(SubTileTranspose(scales, own("scale_pretile_?"), is_a))
            if shuffle := own("scale_shuffle_tile_?") or self._usual_shuffle("swizzle_m" if is_a else "swizzle_n"):
                scales = cmd.add(SubTileTranspose(scales, shuffle))
        block = (1, self.scale_block_size)
        return cmd.add(BlockScale(data, scales, block if is_a else (block[1], block[0])))

    def _usual_shuffle(self, rows_setting: str) -> tuple[int, ...]:
        """The shuffle tile that rocRoller's client derives."""
        if self.scale_skip_permlane == "None":
            return ()
        settings = dict(self.settings)
        rows, wave_k = _whole(settings.get(rows_setting, 64)), _whole(settings.get("wave_k", 128))
        return rows, 256 // max(rows, 1), wave_k // max(self.scale_block_size, 1)
