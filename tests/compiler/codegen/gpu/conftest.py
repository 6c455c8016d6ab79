import dataclasses

import pytest

import shark_tk as tk
from shark_tk.compiler import dump
from shark_tk.targets import find_target
from tests.devices import gpu_device, vulkan_device


@pytest.fixture
def gpu():
    with tk.gen.LaunchContext(device=gpu_device()):
        yield


@pytest.fixture
def vulkan():
    with tk.gen.LaunchContext(device=vulkan_device()):
        yield


@pytest.fixture
def last_schedule():
    """Gives the schedule of the build that the test compiled last, so use it on new kernels."""
    with dump.capturing() as captured:
        yield lambda: [*captured.values()][-1]["schedule.txt"]


@pytest.fixture
def retarget(monkeypatch):
    """Changes the Vulkan device's target, for kernels that have not been launched on it yet."""
    device = vulkan_device()

    def change(name=None, **changes):
        base = find_target(name) if name else device._target
        monkeypatch.setitem(vars(device), "_target", dataclasses.replace(base, **changes))

    with tk.gen.LaunchContext(device=device):
        yield change
