"""The random streams. They use only operators, so that arrays of uint32 and a kernel's values can both run them."""

from typing import Any


def _mix(x: Any) -> Any:
    """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def per_element(seed: Any, draw: int, batch: Any, row: Any, col: Any) -> Any:
    """The number for one element, which depends on its position and not on how a kernel is tiled."""
    stream = _mix(_mix(seed + (0x9E3779B9 * (draw + 1)) % 2**32) + batch)
    return _mix(_mix(stream + row) ^ (col * 0x9E3779B9))


def shared(seed: Any, draw: int) -> Any:
    """The number that all elements share: rocRoller's shift register, stepped once for each draw."""
    for _ in range(draw + 1):
        seed = (seed << 1) ^ ((seed >> 31) * 0xC5)
    return seed
