import gc
import os
import tempfile

import pytest

import shark_tk as tk
from tests import devices, launching, simulator
from tests.devices import gpu_device
from tests.simulator import building

# Tests start from a cold cache of their own, unless the caller names one.
_cache = tempfile.TemporaryDirectory(prefix="shark_tk-tests-")
os.environ.setdefault("SHARK_TK_CACHE_DIR", _cache.name)
os.environ.pop("SHARK_TK_DUMP_DIR", None)


@pytest.fixture(params=["compiled", "debugger", "gpu"])
def mode(request):
    """Runs a test with its launches compiled for the CPU, in the debugger, and on a GPU."""
    if request.param == "debugger":
        context = tk.gen.DebugLaunchContext()
    else:
        context = tk.gen.LaunchContext(device=gpu_device() if request.param == "gpu" else None)
    with context:
        yield request.param


@pytest.fixture
def disguise(monkeypatch):
    """Gives a function after which every tensor says that it is on the named device.

    The native launcher sees through that, so the shared kernels forget their launches at each end.
    """
    import torch

    from shark_tk.interop.torch import native

    def put_on(device):
        native.connect()  # it studies real tensors
        launching.forget_launches()
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.Tensor, "device", torch.device(device), raising=False)

    yield put_on
    launching.forget_launches()


@pytest.fixture(autouse=devices.IS_SIMULATED)
def _recovered():
    """A fault is sticky, and so would fail every later test too."""
    yield
    if not building.why_unavailable():
        simulator.install(devices.GPU).library.simulator_recover()


def pytest_collection_finish():
    """The garbage collector would otherwise walk all of PyTorch and JAX again and again."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that run on a GPU.

    lavapipe takes seconds over each kernel, so `make test` repeats only the edge cases on it.
    """
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        places = [name for name, x in chosen.items() if isinstance(x, str) and x == "gpu"]
        if places or {"gpu", "simulator"} & set(item.fixturenames):
            item.add_marker(pytest.mark.gpu)
        if item.path.parent.name == "simulator":
            item.add_marker(pytest.mark.simulator)
        is_repeat = {"mode", "path", "device"} & set(places)
        if is_repeat and item.path.name != "test_edge_values.py":
            item.add_marker(pytest.mark.thorough)
