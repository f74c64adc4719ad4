"""A kit for testing graphs: seeded inputs, a checked run, an element-wise bound and assertions on structure."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roller.testing.bounds import accumulation_error as accumulation_error
    from roller.testing.checking import check as check
    from roller.testing.compare import assert_close as assert_close
    from roller.testing.compare import assert_product_close as assert_product_close
    from roller.testing.inputs import make_inputs as make_inputs
    from roller.testing.probe import check_scales as check_scales
    from roller.testing.probe import scale_probe as scale_probe
    from roller.testing.random_graphs import random_command as random_command
    from roller.testing.structure import assert_feeds as assert_feeds
    from roller.testing.structure import assert_fused as assert_fused
    from roller.testing.structure import assert_no_bank_conflicts as assert_no_bank_conflicts
    from roller.testing.structure import assert_no_spills as assert_no_spills
    from roller.testing.structure import assert_uses as assert_uses
    from roller.testing.structure import instructions as instructions

# Loaded on first use, because pytest imports this package, for its plugin, in every project.
_MODULES = {
    "bounds": ["accumulation_error"],
    "checking": ["check"],
    "probe": ["check_scales", "scale_probe"],
    "compare": ["assert_close", "assert_product_close"],
    "inputs": ["make_inputs"],
    "random_graphs": ["random_command"],
    "structure": [
        "assert_feeds",
        "assert_fused",
        "assert_no_bank_conflicts",
        "assert_no_spills",
        "assert_uses",
        "instructions",
    ],
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
