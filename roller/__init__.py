"""Roller turns a graph of tensor operations into GPU kernels."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roller.data import Packed, dequantize, load, preSwizzle, quantize, save
    from roller.drawing import draw
    from roller.matmul import matmul
    from roller.ops import layouts
    from roller.ops.errors import RollerError
    from roller.ops.layout import Layout
    from roller.prepare import prepare
    from roller.problem import GEMMProblem
    from roller.program import Program, compile
    from roller.runtime import gpus
    from roller.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "GEMMProblem",
    "Layout",
    "Packed",
    "Program",
    "RollerError",
    "compile",
    "dequantize",
    "draw",
    "gpus",
    "layouts",
    "load",
    "matmul",
    "preSwizzle",
    "prepare",
    "quantize",
    "save",
    "tune",
]

# Everything loads on first use, so that `import roller` is quick.
_HOMES = {
    **dict.fromkeys(("Packed", "dequantize", "load", "preSwizzle", "quantize", "save"), "data"),
    "GEMMProblem": "problem",
    "Layout": "ops.layout",
    "Program": "program",
    "RollerError": "ops.errors",
    "compile": "program",
    "draw": "drawing",
    "gpus": "runtime",
    "matmul": "matmul",
    "prepare": "prepare",
    "tune": "tuning",
}
_MODULES = {"layouts": "ops.layouts", **{name: name for name in ("cache", "emulator", "ops", "testing", "torch")}}


def __getattr__(name: str) -> Any:
    if name not in _HOMES | _MODULES:
        raise AttributeError(f"module 'roller' has no attribute {name!r}")
    module = importlib.import_module(f"roller.{(_HOMES | _MODULES)[name]}")
    globals()[name] = module if name in _MODULES else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES, "__version__"})


class _Package(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the module roller.matmul must not hide the function roller.matmul."""
        shadows = isinstance(value, types.ModuleType) and _HOMES.get(name) == name
        super().__setattr__(name, getattr(value, name) if shadows else value)


sys.modules[__name__].__class__ = _Package
if "IPython" in sys.modules:
    importlib.import_module("roller.drawing.notebook").register()
