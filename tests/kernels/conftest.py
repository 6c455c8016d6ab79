import pytest

import shark_tk as tk
from tests.devices import vulkan_device


@pytest.fixture(params=["cpu", "vulkan"])
def device(request):
    """Runs a test with its launches on the CPU, and on Vulkan."""
    with tk.gen.LaunchContext(device=vulkan_device() if request.param == "vulkan" else "cpu"):
        yield request.param
