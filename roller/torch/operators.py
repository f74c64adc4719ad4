"""What the custom ops share. An op takes only tensors, numbers and text, so a Packed is its bytes and a description."""

import functools
import json
from typing import Any, NamedTuple

import torch

from roller.data import Packed
from roller.ops.layout import Layout
from roller.ops.types import storage_type


class Stored(NamedTuple):
    """What a Packed is besides its bytes."""

    shape: tuple[int, ...]
    dtype: str
    layout: Layout

    def around(self, data: torch.Tensor) -> Packed:
        return Packed(data, self.shape, self.dtype, self.layout)


def describe(packed: Packed) -> str:
    return description_of(Stored(packed.shape, packed.dtype.name, packed.layout))


@functools.lru_cache(4096)
def description_of(stored: Stored) -> str:
    return json.dumps([stored.shape, stored.dtype, stored.layout.to_dict()])


@functools.lru_cache(4096)
def described(description: str) -> Stored:
    shape, dtype, layout = json.loads(description)
    return Stored(tuple(shape), dtype, Layout.from_dict(layout))


def register(name: str, function: Any, fake: Any) -> Any:
    """Directly, since `custom_op` adds Python layers for autograd that cost several launches' time."""
    # Inductor must not change the inputs' strides: they decide which kernel runs, and whether one can.
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(f"roller::{name}", schema, tags=(torch.Tag.needs_exact_strides,))
    torch.library.impl(f"roller::{name}", "default", function)
    torch.library.register_fake(f"roller::{name}", fake)
    return getattr(torch.ops.roller, name).default


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def torch_type(name: Any) -> Any:
    return getattr(torch, storage_type(name or "fp32").numpy.name, None)
