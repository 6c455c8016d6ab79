"""The devices that tests run on."""

import os

import pytest

import shark_tk as tk
from shark_tk.runtime.arrays import device_arrays
from shark_tk.runtime.layouts import ArrayLayout
from shark_tk.targets import cpu, find_target
from tests import simulator
from tests.simulator import building

VENDORS = "cuda", "hip"
GPUS = "vulkan", *VENDORS
# The kind of GPU that the value tests run on: a card, or one such as "simulated-cuda".
_NAMED = os.environ.get("SHARK_TK_TEST_GPU", "vulkan")
GPU = _NAMED.removeprefix("simulated-")
IS_SIMULATED = GPU != _NAMED
if IS_SIMULATED and not building.why_unavailable():
    simulator.install(GPU)


needs_avx2 = pytest.mark.skipif(not find_target("cpu:x86-64-v3").runs_here(), reason="needs AVX2")
unless_the_host_is_avx2 = pytest.mark.skipif(
    cpu.host().vector_bytes == 32, reason="the test of the host's target covers it"
)


def unavailable(why):
    """Fails the test in CI, which installs all that it needs, and skips it elsewhere."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def gpu_device():
    if GPU == "vulkan":
        return vulkan_device()
    if IS_SIMULATED and (why := building.why_unavailable()):
        unavailable(why)
    device = tk.Device(GPU)
    assert device.exist, f"SHARK_TK_TEST_GPU names {GPU}, but there is no such device"
    return device


def device_for(place):
    """The device of a test whose parameter is "cpu" or "gpu"."""
    return gpu_device() if place == "gpu" else tk.Device(place)


def vulkan_device():
    """Skips the test if there is none, or fails it where SHARK_TK_REQUIRE_VULKAN is 1."""
    device = tk.Device("vulkan")
    if not device.exist:
        message = "no Vulkan device: install Debian's mesa-vulkan-drivers and libvulkan1"
        if os.environ.get("SHARK_TK_REQUIRE_VULKAN") == "1":
            pytest.fail(message)
        pytest.skip(message)
    return device


class DeviceView:
    """A NumPy view's twin on a device, with the same strides and the same bytes in its gaps."""

    def __init__(self, view, device):
        start, size = (layout := ArrayLayout.of(view)).span()
        self._bytes = ArrayLayout.dense(start, (size,), 1).words(view)
        self._span = tk.asarray(self._bytes, device)
        moved = layout._replace(address=self._span._layout.address + layout.address - start)
        self.array = device_arrays._view_of(self._span._memory, moved, view.dtype, is_writable=True)

    def copy_back(self):
        self._bytes[...] = self._span.numpy()
