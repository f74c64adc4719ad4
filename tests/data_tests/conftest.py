import pytest

from roller.data import native


@pytest.fixture(params=["numpy", "compiled"])
def host_path(request, monkeypatch):
    """Runs a test on each of the host's two paths, which size alone normally chooses between."""
    monkeypatch.setattr(native, "COMPILED_FROM", 0 if request.param == "compiled" else 1 << 62)
