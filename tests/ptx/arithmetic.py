"""The instructions that work on registers alone."""

import ml_dtypes
import numpy as np

from tests.ptx.warp import LANES, TYPES, bits_of, instruction, members, values_of

_PLAIN = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "rem": np.fmod},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"ex2": np.exp2, "rcp": np.reciprocal, "min": np.fmin, "max": np.fmax, "cvta": np.copy},
    **{"min.NaN": np.minimum, "max.NaN": np.maximum, "copysign": lambda sign, x: np.copysign(x, sign)},
    "div": lambda x, y: x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y,
    **{"mul": np.multiply, "mad": lambda x, y, z: x * y + z, "fma": lambda x, y, z: x.astype(float) * y + z},
}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_TO_WHOLE = {"rmi": np.floor, "rni": np.rint, "rzi": np.trunc}
_WORD = 2**32 - 1


def _width(kind):
    return 8 * TYPES[kind].itemsize


def _halves(bits, kind):
    return values_of(np.array([bits, bits >> _width(kind)]), kind)


def _paired(halves, kind):
    low, high = bits_of(halves, kind)
    return low | high << _width(kind)


@instruction(*(name for name in _PLAIN if "." not in name))
def _plain(warp, parts, result, *sources):
    function, kind = _PLAIN[parts[0] + ".NaN" * ("NaN" in parts)], parts[-1]
    if kind.endswith("x2"):
        halves = function(*(_halves(warp.bits[x], kind[:-2]).astype(float) for x in sources))
        warp.put(result, _paired(np.where(np.isnan(halves), np.uint64(2**63 - 1).view(float), halves), kind[:-2]))
    elif "hi" in parts:
        x, y = (warp.read(x, kind).astype(object) for x in sources)
        warp.write(result, kind, x * y >> _width(kind))
    elif "wide" in parts:
        wide = f"{kind[0]}{2 * _width(kind)}"
        factors = (warp.read(x, kind).astype(TYPES[wide]) for x in sources[:2])
        warp.write(result, wide, function(*factors, *(warp.read(x, wide) for x in sources[2:])))
    else:
        values = function(*(warp.read(x, kind) for x in sources))
        warp.write(result, kind, values & 1 if kind == "pred" else values)


@instruction("mov")
def _move(warp, parts, results, sources):
    """It also joins the members of a list, or splits a register into them."""
    results, sources, width = members(results), members(sources), 1 if parts[1] == "pred" else _width(parts[1])
    taken, given = width // len(sources), width // len(results)
    whole = sum((warp.bits[x] & 2**taken - 1) << taken * i for i, x in enumerate(sources))
    for i, result in enumerate(results):
        warp.put(result, whole >> given * i & 2**given - 1)


@instruction("shl", "shr")
def _shift(warp, parts, result, source, distance):
    shift = np.left_shift if parts[0] == "shl" else np.right_shift
    values, distances = warp.read(source, parts[1]), np.minimum(warp.read(distance, "u32"), 64)
    warp.write(result, parts[1], shift(values, distances.astype(values.dtype)))


@instruction("shf")
def _funnel_shift(warp, parts, result, low, high, distance):
    both, distances = warp.bits[high] << 32 | warp.bits[low] & _WORD, warp.bits[distance] & 31
    warp.write(result, "b32", both << distances >> 32 if parts[1] == "l" else both >> distances)


@instruction("bfe")
def _bit_field(warp, parts, result, source, start, length):
    length = warp.bits[length]
    field = warp.bits[source] >> warp.bits[start] & (1 << length) - 1
    warp.write(result, parts[1], field - (field >> length - 1 << length) * (parts[1][0] == "s"))


@instruction("prmt")
def _permute(warp, _, result, low, high, selector):
    starts = np.arange(0, 32, 8, dtype=np.uint64)[:, None]
    picks = warp.bits[selector] >> starts // 2
    picked = (warp.bits[high] << 32 | warp.bits[low] & _WORD) >> (picks & 7) * 8 & 255
    warp.put(result, (np.where(picks & 8, (picked >> 7) * 255, picked) << starts).sum(0))


@instruction("setp")
def _compare(warp, parts, result, *sources):
    _, how, kind = parts
    x, y = (warp.read(source, kind) for source in sources)
    unordered = (x != x) | (y != y)
    holds = how == "num" if how in ("nan", "num") else _COMPARISONS[how[:2]](x, y)
    warp.write(result, "pred", np.where(unordered, how == "nan" or how[2:] == "u", holds))


@instruction("selp")
def _select(warp, parts, result, first, second, condition):
    warp.write(result, f"b{_width(parts[1])}", np.where(warp.bits[condition], warp.bits[first], warp.bits[second]))


@instruction("cvt")
def _convert(warp, parts, result, *sources):
    to, of = (kind.removesuffix("x2") for kind in parts[-2:])
    values = (
        _halves(warp.bits[sources[0]], of) if of != parts[-1] else np.array([warp.read(x, of) for x in sources])[::-1]
    )
    if parts[1] in _TO_WHOLE:
        values = _TO_WHOLE[parts[1]](values)
        if to[0] in "su":
            values = np.nan_to_num(values.astype(float)).clip(np.iinfo(TYPES[to]).min, np.iinfo(TYPES[to]).max)
    if "satfinite" in parts:
        values = np.where(np.isnan(values), np.nan, values)  # of either sign
        values = values.clip(-(largest := float(ml_dtypes.finfo(TYPES[to]).max)), largest)
    warp.put(result, _paired(values, to) if len(values) == 2 else bits_of(values[0], to))


@instruction("shfl", whole_warp=True)
def _shuffle(warp, parts, result, source, lane, *_):
    warp.put(result, warp.bits[source][warp.read(lane, "s32") ^ LANES * (parts[2] == "bfly")])


@instruction("vote", "redux", whole_warp=True)
def _largest(warp, parts, result, source, _):
    assert parts[2] in ("any", "max")
    warp.put(result, np.full(32, warp.bits[source].max()))


@instruction("elect", whole_warp=True)
def _elect(warp, _, results, __):
    warp.write(results.removeprefix("_|"), "pred", LANES == 0)
