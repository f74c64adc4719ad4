"""The layouts of the field, by name.

Each acts on R x K data: R is the M or N extent and K runs along the sum. Extents along K count storage elements, so a
layout gives the same bytes from packed uint8 data as from the fp4 or fp6 values in it.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from roller.ops.errors import RollerError, unknown
from roller.ops.layout import Layout, integers
from roller.ops.layout_steps import Spread, Transpose, Unit
from roller.ops.types import BF8, BF8_FNUZ, BF16, FP4, FP8, FP8_FNUZ, FP16, FP32, DataType, data_type

_PLAIN = Layout()
_TRANSPOSE = Layout.of(Transpose())
_WORD_ORDER = (0, 3, 5, 2, 4, 1)  # four scales to a word, one word to each lane of a 64-lane wave
_ONE = 127  # the e8m0 code of 1

NAMED: dict[str, Callable[..., Layout]] = {}


def plain(order: str = "T") -> Layout:
    """Row-major ("T") or column-major ("N"), with no tiles."""
    if order not in ("T", "N"):
        raise unknown("order", order, ("T", "N"))
    return _PLAIN.in_order(order)


NAMED["plain"] = plain


def is_for_scales(layout: Layout) -> bool:
    """Whether a named layout is one that the field uses for block scales."""
    return bool(re.match(r"\w*(scales|e8m0|cublas)|preswizzle\(swizzle=\(\d", layout.name))


def _named[**P](build: Callable[P, Layout]) -> Callable[P, Layout]:
    """Registers a layout, and gives it its call as its name."""
    signature = inspect.signature(build)

    @functools.wraps(build)
    def named(*args: P.args, **kwargs: P.kwargs) -> Layout:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            raise RollerError(f"layouts.{build.__name__}: {error}; it takes {takes}") from None
        layout = build(*args, **kwargs)
        bound.apply_defaults()
        given = {key: tuple(value) if isinstance(value, list) else value for key, value in bound.arguments.items()}
        dtype = data_type(given["dtype"]) if "dtype" in given else None
        if dtype:
            given["dtype"] = dtype.name
        return layout.named(f"{build.__name__}({', '.join(f'{key}={value!r}' for key, value in given.items())})", dtype)

    NAMED[build.__name__] = named
    return named


def _tiles(rows: int, cols: int, unit: Unit = "storage", **options: Any) -> Layout:
    """Row-major tiles, each row-major inside."""
    return Layout((rows,), (cols,), (0, 2, 1, 3), unit=unit, **options)


def _transposed_if(wanted: bool, layout: Layout) -> Layout:
    return _TRANSPOSE.then(layout) if wanted else layout


def _require(holds: bool, rule: str, **given: object) -> None:
    if not holds:
        raise RollerError(f"{rule}; got {', '.join(f'{key}={value!r}' for key, value in given.items())}")


def _element(dtype: object, allowed: Sequence[DataType], who: str) -> DataType:
    element = data_type(dtype)
    _require(element in allowed, f"{who} is defined for {', '.join(map(str, allowed))}", dtype=element)
    return element


def _lane_exchange(triple: Sequence[int], exact: bool, unit: Unit) -> Layout:
    tile_mn, tile_k, sub_k = integers("a swizzle (tileMN, tileK, subK)", triple, 3)
    legal = sub_k in (2, 4) if tile_mn == 32 else tile_mn == 64 and sub_k != 3
    rule = "a swizzle (tileMN, tileK, subK) is (32, k, 2 or 4) or (64, k, 1, 2 or at least 4), with k a multiple of 4"
    _require(legal and tile_k % 4 == 0, rule, swizzle=triple)
    exchanged, waves = min(tile_mn // 16, sub_k), 64 // tile_mn
    rows, cols = (exchanged, tile_mn // (16 * exchanged), 16), (waves, tile_k // (waves * exchanged), exchanged)
    order = {(32, 4): (0, 7, 2, 3, 4, 6, 5, 1), (32, 2): (0, 1, 2, 3, 4, 7, 5, 6)}.get(
        (tile_mn, sub_k), (0, 7, 2, 3, 4, 5, 6, 1)
    )
    return Layout(rows, cols, order, needs=(tile_mn, tile_k) if exact else (1, 1), unit=unit)


def declared(order: str, stack: Sequence[tuple[Sequence[int] | Layout, bool]] = ()) -> Layout:
    """The logical layout of a Tensor of `order` under SubTileTransposes (x, transpose), nearest the Tensor first."""
    layout = plain(order)
    for x, transpose in reversed(stack):
        if isinstance(x, Layout):
            # One made by `.T` describes the logical matrix, and so already holds the tensor's transposition.
            layout = layout.then(x.T if x.flipped and order == "N" else x)
            continue
        x = integers("SubTileTranspose's tile", x)
        _require(len(x) in (2, 3), "SubTileTranspose takes 2 tile extents, 3 swizzle extents or a Layout", x=x)
        if len(x) == 3:
            layout = layout.then(_lane_exchange(x, False, "values").named(f"swizzled{x}"))
            continue
        rows, cols = integers("SubTileTranspose's tile", x if transpose else x[::-1], 2)
        tiles = _tiles(rows, cols, "values").named(f"tiled({rows}, {cols})")
        layout = layout.then(tiles if bool(transpose) == (order == "T") else tiles.T)
    return layout


@_named
def preswizzle(swizzle: Sequence[int] = (), tile: Sequence[int] = ()) -> Layout:
    """rocRoller's pre-swizzle (tileMN, tileK, subK), then its pre-tile (K extent, R extent). Either may be empty."""
    swizzle, tile = integers("swizzle", swizzle), integers("tile", tile)
    layout = _lane_exchange(swizzle, True, "storage") if swizzle else Layout()
    if not tile:
        return layout
    cols, rows = integers("tile (K extent, R extent)", tile, 2)
    whole = not swizzle or (rows % swizzle[0] == 0 and cols % swizzle[1] == 0)
    _require(whole, "the tile (K extent, R extent) must hold whole swizzle tiles", swizzle=swizzle, tile=tile)
    return layout.then(_tiles(rows, cols, needs=(rows, cols)))


@_named
def gfx950_scales() -> Layout:
    """Scales of hipBLASLt's gfx950 MX kernels."""
    return Layout((2, 16), (2, 4), _WORD_ORDER, unit="storage")


@_named
def gfx1250_scales(mx_block: int = 32) -> Layout:
    """Scales of hipBLASLt's gfx1250 kernels, for blocks of 16 or 32."""
    _require(mx_block in (16, 32), "gfx1250_scales needs an mx_block of 16 or 32", mx_block=mx_block)
    return Layout((), (128 // mx_block,), (1, 0, 2), unit="storage")


@_named
def te_gfx1250_scales(columnwise: bool = False) -> Layout:
    """TransformerEngine's MXFP8 scales on gfx1250. Column-wise scales come as K x M."""
    return _transposed_if(columnwise, Layout((), (4,), (1, 0, 2), _ONE, pad=(4, 1), unit="storage"))


@_named
def hipblaslt(dtype: object = "fp16", col_major: bool = False) -> Layout:
    """hipBLASLt's swizzleA and swizzleB. Column-major data comes as K x R."""
    element = _element(dtype, (FP32, FP16, BF16, FP8, BF8, FP8_FNUZ, BF8_FNUZ, FP4), "hipblaslt")
    run = 16 // element.code_dtype.itemsize
    return _transposed_if(col_major, _tiles(16, run, pad=(1, run * (2 if element is FP4 else 4))))


def _ck_element(dtype: object, who: str, *more: str) -> DataType:
    return _element(dtype, (FP8, BF8, FP8_FNUZ, BF8_FNUZ, FP4, *map(data_type, more)), who)


def _ck_permuted_rows(n_tile: int, n_warp: int) -> tuple[int, ...]:
    n_tile, n_warp = integers("n_tile and n_warp", (n_tile, n_warp), 2)
    _require(n_tile % (32 * n_warp) == 0, "n_tile must be a multiple of 32 * n_warp", n_tile=n_tile, n_warp=n_warp)
    return n_warp, 16, n_tile // (32 * n_warp), 2


@_named
def ck_weight(dtype: object = "fp4") -> Layout:
    """Composable Kernel's shuffle_b weights."""
    _ck_element(dtype, "ck_weight")
    return _tiles(16, 16)


@_named
def ck_weight_permute_n(dtype: object = "fp4", n_tile: int = 512, n_warp: int = 4) -> Layout:
    """Composable Kernel's shuffle_b_permuteN weights."""
    _ck_element(dtype, "ck_weight_permute_n")
    return Layout(_ck_permuted_rows(n_tile, n_warp), (16,), (0, 3, 1, 4, 5, 2, 6), unit="storage")


@_named
def ck_flatmm_weight(dtype: object = "fp4", n_lane: int = 16) -> Layout:
    """Weights of Composable Kernel's MX flat matmul."""
    run = 24 if _ck_element(dtype, "ck_flatmm_weight", "fp6", "bf6").bits == 6 else 16
    _require(n_lane in (16, 32), "ck_flatmm_weight needs an n_lane of 16 or 32", n_lane=n_lane)
    return _tiles(n_lane, run, needs=(1, run * 64 // n_lane))


@_named
def ck_gfx950_scales(mn_pack: int = 2, k_pack: int = 2, mn_lanes: int = 16, k_last: bool = True) -> Layout:
    """Composable Kernel's gfx950 scales. Without k_last they come as K x R."""
    legal = mn_pack in (1, 2) and k_pack in (1, 2) and mn_lanes in (16, 32)
    rule = "ck_gfx950_scales needs packs of 1 or 2, and 16 or 32 lanes"
    _require(legal, rule, mn_pack=mn_pack, k_pack=k_pack, mn_lanes=mn_lanes)
    rows, cols, spare = (mn_pack, mn_lanes), (k_pack, 64 // mn_lanes), 4 // (mn_pack * k_pack)
    if spare == 1:
        return _transposed_if(not k_last, Layout(rows, cols, _WORD_ORDER, unit="storage"))
    words = Layout(rows, (*cols, spare), (0, 3, 5, 2, 6, 4, 1))  # a short run still takes a whole word
    return _transposed_if(not k_last, Layout.of(Spread(spare)).then(words))


@_named
def ck_scales_permute_n(n_tile: int = 512, n_warp: int = 4) -> Layout:
    """The scales that go with ck_weight_permute_n."""
    return Layout(_ck_permuted_rows(n_tile, n_warp), (2, 4), (0, 3, 1, 5, 7, 2, 6, 4), needs=(1, 8), unit="storage")


@_named
def ck_gfx1250_scales(mn_lanes: int = 32, k_last: bool = True) -> Layout:
    """Composable Kernel's gfx1250 scales. Without k_last they come as K x R."""
    _require(mn_lanes in (16, 32), "ck_gfx1250_scales needs 16 or 32 mn_lanes", mn_lanes=mn_lanes)
    return _transposed_if(not k_last, _tiles(mn_lanes, 4, needs=(mn_lanes, 4)))


@_named
def aiter_weight(layout: Sequence[int] = (16, 16), pad_k_to: int = 0) -> Layout:
    """AITER's shuffle_weight."""
    rows, half_k = integers("aiter_weight's layout", layout, 2)
    padding = Layout(pad=(1, pad_k_to or 1), unit="storage")
    divisible = Layout(needs=(rows, 2 * half_k), unit="storage")
    return padding.then(divisible).then(_tiles(rows, 16, "bytes", needs=(1, 16)))


@_named
def aiter_e8m0() -> Layout:
    """AITER's e8m0_shuffle: gfx950_scales with rows padded to 256."""
    return Layout((2, 16), (2, 4), _WORD_ORDER, pad=(256, 1), unit="storage")


@_named
def aiter_gate_up_weight() -> Layout:
    """AITER's mixture-of-experts weights: the gate rows, then the up rows, interleaved by sixteens."""
    return Layout((2, -1, 16), (16,), (1, 0, 3, 2, 4), needs=(32, 64), unit="storage")


@_named
def aiter_gate_up_scales() -> Layout:
    """The scales that go with aiter_gate_up_weight."""
    return Layout((2, -1, 16), (2, 4), (1, 3, 5, 2, 4, 0), _ONE, needs=(32, 1), unit="storage")


@_named
def aiter_gfx1250_scales() -> Layout:
    """AITER's gfx1250 scales."""
    return _tiles(32, 4, fill=_ONE, needs=(1, 4))


@_named
def cublas_128x4() -> Layout:
    """cuBLASLt's block scales."""
    return Layout((4, 32), (4,), (0, 3, 2, 1, 4), unit="storage")
