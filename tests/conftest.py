import os
import tempfile

# Set before any test module loads, and inherited by child processes: no test reads or fills the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="roller-tests-", ignore_cleanup_errors=True)
os.environ["ROLLER_CACHE_DIR"] = _cache.name
