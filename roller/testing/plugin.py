"""The pytest plugin: the `target` fixture and `--roller-target`. Installing Roller turns it on.

pytest loads this in every project, so Roller's own modules load only when a test asks for a target.
"""

from collections.abc import Sequence
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("roller").addoption(
        "--roller-target",
        action="append",
        default=[],
        metavar="TARGET",
        help="run tests that use the `target` fixture on these targets only: names, `emulated` or `gpu`; "
        "repeat it or use commas",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a real GPU, and skips where there is none")
    config.addinivalue_line("markers", "targets(*names): gives the `target` fixture only these targets")
    _chosen(config)  # refuses a wrong name before any test runs


def _present() -> list[str]:
    from roller.runtime import gpus

    return [gpu.target for gpu in gpus()]


def _expand(names: Sequence[str]) -> list[str]:
    from roller.lowering.targets import TARGETS
    from roller.ops.errors import unknown

    present = _present()
    emulated = [name for name in TARGETS if name.startswith("gfx") and name not in present]
    groups = {"emulated": emulated, "gpu": [name for name in TARGETS if name in present]}
    groups |= {name: [name] for name in TARGETS}
    for name in names:
        if name not in groups:
            raise pytest.UsageError(str(unknown("target", name, groups)))
    return list(dict.fromkeys(target for name in names for target in groups[name]))


def _chosen(config: pytest.Config) -> list[str] | None:
    names = [name.strip() for option in config.getoption("roller_target") for name in option.split(",") if name.strip()]
    return _expand(names) if names else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_roller_target" not in metafunc.fixturenames:  # also when a test has a `target` of its own
        return
    marker, chosen = metafunc.definition.get_closest_marker("targets"), _chosen(metafunc.config)
    marked = [name for each in marker.args for name in ([each] if isinstance(each, str) else each)] if marker else []
    names = _expand(marked) if marker else _expand(["emulated", "gpu"]) if chosen is None else chosen
    emulated = _expand(["emulated"])
    cases = [
        pytest.param(name, marks=[] if name in emulated else [pytest.mark.gpu])
        for name in names
        if chosen is None or name in chosen
    ]
    metafunc.parametrize("_roller_target", cases, indirect=True, scope="session")


@pytest.fixture(scope="session")
def _roller_target(request: Any) -> str:
    name: str = request.param
    if name not in _expand(["emulated", "gpu"]):
        pytest.skip(f"needs a {name} GPU, and this machine has none")
    return name


@pytest.fixture(scope="session")
def target(_roller_target: str) -> str:
    """The name of each target that runs here: the emulated ones, and those of the GPUs present."""
    return _roller_target


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not _present():
        pytest.skip("needs a GPU, and this machine has none")
