"""What lowering hands to a runtime: compiled kernels, and how to launch them for one call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from roller.ops.expr import Index

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    """How one tensor of a call lies in memory. Strides count values."""

    pitch: int = 0  # between the rows of a plain matrix as stored; unused under a tiled layout
    batch_stride: int = 0
    alignment: int = 16  # bytes that the base address is a multiple of, at most 16


@dataclass(frozen=True)
class Call:
    """All that lowering may know of a launch: no addresses and no values."""

    shapes: Mapping[int, Shape]  # of every tag, from `Command.infer`
    storage: Mapping[str, Storage]  # of every Tensor, by name
    units: int = 0  # the device's compute units; 0 takes the target's usual count


@dataclass(frozen=True)
class Pointer:
    """The address of a Tensor of the Command, or of a Temporary."""

    tensor: str


@dataclass(frozen=True)
class Integer:
    value: Index
    bits: int


@dataclass(frozen=True)
class ScalarBits:
    """A Scalar of the Command, encoded in its own type and zero-extended to 32 bits."""

    name: str


@dataclass(frozen=True)
class TensorMap:
    """A tiled CUtensorMap, passed by value. Axes run fastest first; reads out of range give zero."""

    tensor: str
    element_bytes: int
    extents: tuple[Index, ...]
    strides: tuple[Index, ...]  # in bytes, of every axis but the first
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
    start_bytes: Index = 0  # from the tensor's address to the map's


Argument = Pointer | Integer | ScalarBits | TensorMap


@dataclass(frozen=True)
class Binary:
    """One assembled kernel."""

    symbol: str
    llvm_ir: str
    assembly: str  # the AMD listing with its descriptor, or PTX
    make_code_object: Callable[[], bytes] = field(repr=False, compare=False)
    stats: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def code_object(self) -> bytes:
        """The .hsaco or cubin; empty for PTX when the `cuda` extra is missing."""
        return self.make_code_object()


@dataclass(frozen=True)
class Launch:
    """One kernel launch over a one-dimensional grid. Arguments are packed in order, naturally aligned."""

    symbol: str
    arguments: tuple[Argument, ...]
    workgroups: Index  # 0: skip the launch
    threads: int
    dynamic_shared_bytes: int = 0
    cluster: int = 1
    overlaps_previous: bool = False  # programmatic dependent launch: the kernel itself waits for its predecessor


@dataclass(frozen=True)
class Temporary:
    """Device memory that the runtime owns, aligned to 256 bytes."""

    name: str
    size_bytes: Index
    zeroed: bool = False  # zero before the first launch; the kernels leave it zero


@dataclass(frozen=True)
class Schedule:
    """The launches of one call in order. From `Variant.schedule`, every Index in it is an int."""

    launches: tuple[Launch, ...]
    temporaries: tuple[Temporary, ...]
