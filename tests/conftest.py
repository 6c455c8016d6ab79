import os
import tempfile

import pytest

import shark_tk as tk

# Tests start from a cold cache of their own, unless the caller names one.
_cache = tempfile.TemporaryDirectory(prefix="shark_tk-tests-")
os.environ.setdefault("SHARK_TK_CACHE_DIR", _cache.name)
os.environ.pop("SHARK_TK_DUMP_DIR", None)


@pytest.fixture(params=["compiled", "debugger"])
def mode(request):
    """Runs a test twice: with its launches compiled, and with them in the debugger."""
    is_compiled = request.param == "compiled"
    with tk.gen.LaunchContext() if is_compiled else tk.gen.DebugLaunchContext():
        yield request.param
