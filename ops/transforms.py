"""Coordinate transforms: the pieces that layouts, fragments and workgroup orders are made of.

A transform maps input coordinates to output coordinates. They may be ints, NumPy arrays or index expressions.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from roller.ops.expr import Index, evaluate


@dataclass(frozen=True)
class Transform:
    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def inverse(self) -> "Transform":
        raise NotImplementedError(f"{self} has no inverse")


@dataclass(frozen=True)
class Split(Transform):
    """One coordinate into mixed-radix digits, slowest first. The first extent only describes: it never wraps."""

    extents: tuple[Index, ...]

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        (rest,) = coordinates
        digits = []
        for extent in self.extents[:0:-1]:
            digits.append(rest % extent)
            rest = rest // extent
        return (rest, *digits[::-1])

    def inverse(self) -> Transform:
        return Merge(self.extents)


@dataclass(frozen=True)
class Merge(Transform):
    """Mixed-radix digits, slowest first, into one coordinate. A permutation is the order of its inputs."""

    extents: tuple[Index, ...]

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        total = coordinates[0] if coordinates else 0
        for digit, extent in zip(coordinates[1:], self.extents[1:], strict=True):
            total = total * extent + digit
        return (total,)

    def inverse(self) -> Transform:
        return Split(self.extents)


@dataclass(frozen=True)
class Join(Transform):
    """`start` plus each coordinate times its stride."""

    strides: tuple[Index, ...]
    start: Index = 0

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        return (sum((c * stride for c, stride in zip(coordinates, self.strides, strict=True)), self.start),)


@dataclass(frozen=True)
class Xor(Transform):
    """(x, key) to (x ^ (key // period % modulus), key). `modulus` is a power of two that divides x's extent."""

    modulus: int
    period: int = 1

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        x, key = coordinates
        return x ^ (key // self.period % self.modulus), key

    def inverse(self) -> Transform:
        return self


@dataclass(frozen=True)
class Pad(Transform):
    """Lengthens an axis from `size` to `padded`. Coordinates keep their values."""

    size: Index
    padded: Index

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        return coordinates

    def inverse(self) -> Transform:
        return Pad(self.padded, self.size)


@dataclass(frozen=True)
class Formula(Transform):
    """Outputs as expressions of the inputs, which they call by the names in `inputs`."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[Index, ...]

    def apply(self, *coordinates: Any) -> tuple[Any, ...]:
        values = dict(zip(self.inputs, coordinates, strict=True))
        return tuple(evaluate(output, values) for output in self.outputs)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Edge:
    """A transform between named dimensions."""

    transform: Transform
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __hash__(self) -> int:
        return hash(self.outputs)  # graphs of edges are copied often, and hashing a transform is slow


def walk(edges: Iterable[Edge], known: Mapping[str, Any]) -> dict[str, Any]:
    """The coordinate in every dimension of a chain of edges, from those that it starts with."""
    values = dict(known)
    for edge in edges:
        values.update(zip(edge.outputs, edge.transform.apply(*(values[name] for name in edge.inputs)), strict=True))
    return values


def invert(edges: Iterable[Edge]) -> list[Edge]:
    """The chain that leads from the outputs of `edges` back to their inputs."""
    return [Edge(edge.transform.inverse(), edge.outputs, edge.inputs) for edge in reversed(list(edges))]
