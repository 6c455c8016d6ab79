"""The devices that tests run on."""

import os

import pytest

import shark_tk as tk


def vulkan_device():
    """Skips the test if there is none, or fails it where SHARK_TK_REQUIRE_VULKAN is 1."""
    device = tk.Device("vulkan")
    if not device.exist:
        message = "no Vulkan device: install Debian's mesa-vulkan-drivers and libvulkan1"
        if os.environ.get("SHARK_TK_REQUIRE_VULKAN") == "1":
            pytest.fail(message)
        pytest.skip(message)
    return device
