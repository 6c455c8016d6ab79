import pytest

import shark_tk as tk
from examples.plugin.shark_tk_toy import Toy
from shark_tk.runtime.devices.backends.registry import REGISTRY
from tests.devices import gpu_device, vulkan_device

_TOY = Toy()


@pytest.fixture
def install(monkeypatch):
    """Adds a back end for one test, in place of any of its kind, and gives its first device."""
    monkeypatch.setattr(REGISTRY, "_known", REGISTRY.all())
    monkeypatch.setattr(REGISTRY, "_problems", {})

    def add(backend):
        REGISTRY._known[backend.kind] = backend
        return tk.Device(backend.kind)

    return add


@pytest.fixture
def toy(install):
    """The example plug-in's device: its memory is separate, and has addresses."""
    return install(_TOY)


@pytest.fixture
def vulkan():
    return vulkan_device()


@pytest.fixture
def gpu():
    return gpu_device()


@pytest.fixture
def cpu():
    return tk.Device("cpu")


@pytest.fixture(params=["cpu", "gpu", "toy"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["gpu", "toy"])
def accelerator(request):
    return request.getfixturevalue(request.param)
