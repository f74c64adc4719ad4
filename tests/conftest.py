import os
import tempfile

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its spinning threads starve the other test processes

os.environ.setdefault("ROLLER_VERIFY", "1")  # check the kernel graph after every pass

# Set before any test module loads, and inherited by child processes: no test reads or fills the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="roller-tests-", ignore_cleanup_errors=True)
os.environ["ROLLER_CACHE_DIR"] = _cache.name


@pytest.fixture(scope="session")
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU build of PyTorch")
    return torch
