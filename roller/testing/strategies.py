"""Hypothesis strategies."""

from collections.abc import Collection, Sequence
from typing import Any

from hypothesis import strategies as st

from roller.ops import Command
from roller.ops.layout import Layout
from roller.ops.types import data_type
from roller.problem import GEMMProblem
from roller.testing.layouts import random_layout
from roller.testing.random_graphs import FEATURES, random_command

_SEEDS = st.integers(0, 2**32 - 1)


def layouts(dtype: object = "fp8", fill: int = 0xFF) -> st.SearchStrategy[Layout]:
    """Layouts with odd factors, any axis order and XORs, which keep the bytes of `dtype` whole."""
    return _SEEDS.map(lambda seed: random_layout(seed, data_type(dtype).group, fill))


def commands(features: Collection[str] = FEATURES) -> st.SearchStrategy[Command]:
    """As `random_command`. They take any sizes with an even N."""
    return _SEEDS.map(lambda seed: random_command(seed, features))


def extents(largest: int = 160, smallest: int = 0) -> st.SearchStrategy[int]:
    """Sizes of one axis, with many just beside a multiple of 32."""
    near_tiles = st.builds(lambda tiles, off: 32 * tiles + off, st.integers(0, largest // 32), st.integers(-1, 1))
    return st.integers(smallest, largest) | near_tiles.map(lambda size: min(max(size, smallest), largest))


def sizes(largest: int = 160, smallest: int = 0) -> st.SearchStrategy[dict[str, int]]:
    return st.fixed_dictionaries(dict.fromkeys("MNK", extents(largest, smallest)))


def gemm_problems(
    types: Sequence[str] = ("fp4", "fp8", "bf8", "fp6", "bf6", "fp16", "bf16", "fp32"), largest: int = 160, **fixed: Any
) -> st.SearchStrategy[GEMMProblem]:
    """Any pair of `types` in any orders, with narrow ones block-scaled or not. `fixed` sets fields of GEMMProblem."""

    @st.composite
    def problems(draw: st.DrawFn) -> GEMMProblem:
        fields: dict[str, Any] = {name.lower(): size for name, size in draw(sizes(largest)).items()}
        given = GEMMProblem.spelled(fixed)
        for side in "ab":
            fields[f"type_{side}"] = dtype = given.get(f"type_{side}") or draw(st.sampled_from(types))
            fields[f"trans_{side}"] = draw(st.sampled_from("TN"))
            if data_type(dtype).bits <= 8:
                fields[f"scale_{side}_mode"] = draw(st.sampled_from(["Separate", "None", "SingleScale"]))
        fields["type_c"] = fields["type_d"] = draw(st.sampled_from(["fp32", "fp16", "bf16"]))
        fields["alpha"], fields["beta"] = draw(st.sampled_from([(1, 0), (2, 0.5), (-0.75, 1)]))
        return GEMMProblem(**fields | given)

    return problems()
