import os
import tempfile

import pytest

import shark_tk as tk
from tests.devices import vulkan_device

# Tests start from a cold cache of their own, unless the caller names one.
_cache = tempfile.TemporaryDirectory(prefix="shark_tk-tests-")
os.environ.setdefault("SHARK_TK_CACHE_DIR", _cache.name)
os.environ.pop("SHARK_TK_DUMP_DIR", None)


@pytest.fixture(params=["compiled", "debugger", "vulkan"])
def mode(request):
    """Runs a test with its launches compiled for the CPU, in the debugger, and on Vulkan."""
    if request.param == "debugger":
        context = tk.gen.DebugLaunchContext()
    else:
        context = tk.gen.LaunchContext(
            device=vulkan_device() if request.param == "vulkan" else None
        )
    with context:
        yield request.param
