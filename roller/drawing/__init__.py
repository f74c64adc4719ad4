"""Pictures of Commands, kernels and layouts."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roller.drawing.drawing import draw

__all__ = ["draw"]


def __getattr__(name: str) -> Any:
    """Graphviz and the compiler load with `draw`, so that a notebook can register its formatters without them."""
    if name != "draw":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from roller.drawing.drawing import draw

    return draw
