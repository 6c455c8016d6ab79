"""CUDA and HIP with no GPU: the real back ends, over a fake vendor library and local-sync.

This checks our side: what is copied, what is waited for, and how IREE's descriptions are read.
"""

import types

import numpy as np
import pytest
import torch

import shark_tk as tk
from shark_tk.interop.torch import tensors
from shark_tk.runtime.devices.backends.cuda import Cuda
from shark_tk.runtime.devices.backends.hip import Hip
from shark_tk.runtime.devices.backends.protocol import DriverDevice
from shark_tk.runtime.launch.executable import DeviceDispatch
from tests.launching import copy, ramp, scaled, two_outputs
from tests.runtime.capsules import Producer

# In the form that IREE's drivers print.
NVIDIA = """
- gpu-compute-capability: 8.6
- driver-max-cuda-version: 12.4
- launch-max-block-dims: (1024, 1024, 64)
- block-max-thread-count: 1024
- block-max-shared-memory: 49152 bytes
- multiprocessor-max-shared-memory: 102400 bytes
- memory-l2-cache-size: 6291456 bytes
- gpu-multiprocessor-count: 82
- gpu-clock-rate: 1695000 kHz
- gpu-warp-size: 32
"""
AMD = """
- gpu-compute-capability: 9.4
- gpu-arch-name: gfx942:sramecc+:xnack-
- launch-max-block-dims: (1024, 1024, 1024)
- block-max-thread-count: 1024
- block-max-shared-memory: 64 KB
- memory-l2-cache-size: 4194304 bytes
- gpu-compute-unit-count: 304
- gpu-compute-max-clock-rate: 2100 mHz
- gpu-warp-size: 64
"""


class Library:
    """Logs each call by name, and fills in the results that it has been given."""

    def __init__(self, **results):
        self.log, self.status, self._results = [], 0, results

    def __getattr__(self, name):
        def call(*arguments):
            self.log.append(name)
            for pointer, value in zip(arguments, self._results.get(name, ()), strict=False):
                pointer._obj.value = value
            return self.status

        return call


@pytest.mark.parametrize(
    ("backend", "description", "target", "expected"),
    [
        (Cuda(), NVIDIA, "cuda:sm_86", (32, 49152, "8.6", 1695000, 82, 6291456, "12.4")),
        (Hip(), AMD, "hip:gfx942", (64, 65536, "9.4", 2100000, 304, 4194304, "6.2.41133")),
    ],
)
def test_properties_and_targets(backend, description, target, expected):
    memory = 3 << 30, 5 << 30
    backend.library = Library(
        cuMemGetInfo_v2=memory, hipMemGetInfo=memory, hipRuntimeGetVersion=[60241133]
    )
    device = DriverDevice(0, 1, "A card", "", description)
    found = backend.properties(device)
    names = (
        "warp_size max_shared_memory_per_block compute_version max_clock_rate "
        "multi_processor_count l2_cache_size_bytes api_version"
    )
    assert tuple(found[name] for name in names.split()) == expected
    assert (found["available_global_memory"], found["total_global_memory"]) == memory
    assert found["max_thread_dimensions"][:2] == (1024, 1024)
    named = backend.target(device)
    assert getattr(named, "name", named) == target
    backend.library.status, backend.error_name = 700, str
    with pytest.raises(tk.DeviceError, match="error 700"):
        backend.synchronize(device)


@pytest.fixture(params=[Cuda, Hip])
def card(request, install, disguise, monkeypatch):
    """Every tensor says that it is on cuda:0. `log` gets "wait" for each wait for PyTorch's
    stream, and "run" for each dispatch."""

    class Fake(request.param):
        driver, library = "local-sync", Library()

        def target(self, device):
            return "cpu"

        def properties(self, device):
            return {}

        _prepare_driver, _wait = tk.Backend._prepare_driver, tk.Backend._wait

    def noting(self, arrays, scalars):
        Fake.library.log.append("run")
        seen.addresses = [array._layout.address for array in arrays]
        run(self, arrays, scalars)

    seen = types.SimpleNamespace(device=install(Fake()), log=Fake.library.log)
    stream = types.SimpleNamespace(synchronize=lambda: seen.log.append("wait"))
    run, allocate = DeviceDispatch.run, tensors._allocate
    monkeypatch.setattr(DeviceDispatch, "run", noting)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(tensors, "_GPU_TYPE", Fake.dlpack_types[0])
    monkeypatch.setattr(tensors, "_allocate", lambda _, *x: allocate("cpu", *x))
    disguise("cuda:0")
    return seen


def test_tensors_run_where_they_live_with_no_copy(card):
    x = torch.tensor(ramp(2, 3))
    y = scaled(x)
    assert (type(y), y.tolist()) == (torch.Tensor, [[0, 2, 4], [6, 8, 10]])
    assert card.addresses == [x.data_ptr(), y.data_ptr()]
    assert [event for event in card.log if event in ("wait", "run")][-2:] == ["wait", "run"]
    assert tk.asarray(x, copy=False).device is card.device
    copy(y, x)
    assert x._version == 1


def test_a_launch_on_irees_stream_is_kept_out_of_cuda_graphs(card, monkeypatch):
    x = torch.tensor(ramp(2, 3))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(tk.DeviceError, match="cannot be captured"):
        scaled(x)
    assert not {"wait", "run"} & set(card.log)


def test_a_vendors_tensor_is_on_its_plugins_device(toy, disguise):
    x, y = torch.tensor(ramp(2, 3)), torch.zeros(2, 3)
    disguise("privateuseone:0")
    copy(x, y)
    assert (y.tolist(), tk.asarray(y, copy=False).device) == (ramp(2, 3).tolist(), toy)


def test_the_current_device_is_left_as_it_was(card):
    scaled(torch.tensor(ramp(2, 3)))
    entered = [event in ("cuCtxPushCurrent_v2", "hipGetDevice") for event in card.log]
    pops, sets = card.log.count("cuCtxPopCurrent_v2"), card.log.count("hipSetDevice")
    assert sum(entered) == pops + sets // 2 > 0


def test_pointers_are_aligned_and_never_alias(card, monkeypatch):
    for transfer in "upload", "download":  # the copies are made on the device
        monkeypatch.delattr(f"shark_tk.runtime.devices.hal.DeviceConnection.{transfer}")
    memory, z = torch.tensor(ramp(8)), torch.tensor(np.zeros((3, 2), np.float32))
    x = memory[1:7].view(2, 3)
    two_outputs(x, x, z.T)
    assert (memory.tolist(), z.T.tolist()) == ([0, 4, 5, 6, 1, 2, 3, 7], [[1, 2, 3], [4, 5, 6]])
    assert all(address % 16 == 0 for address in card.addresses)
    assert card.log[-1] == "wait"
    copy(z, z)
    assert card.addresses[0] != card.addresses[1] == z.data_ptr()
    with pytest.raises(tk.Error, match="both written"):
        two_outputs(z, z, z)


def test_tensors_in_the_debugger_and_beside_host_arrays(card):
    x, y = torch.tensor(ramp(2, 3)), np.zeros((2, 3), np.float32)
    copy(x, y)
    with tk.gen.DebugLaunchContext():
        copy(2 * y.T, x.T)
    assert x.tolist() == (2 * ramp(2, 3)).tolist()
    with (
        tk.gen.LaunchContext(device="cpu"),
        pytest.raises(tk.DeviceError, match="launch is on cpu"),
    ):
        scaled(x)


def test_another_librarys_work_is_waited_for(card):
    backend = card.device._backend
    assert scaled(Producer(ramp(1, 2), device=backend.dlpack_types[-1])).device is card.device
    assert {"cuCtxSynchronize", "hipDeviceSynchronize"} & set(card.log[: card.log.index("run")])
    pinned = Producer(ramp(1, 2), device=backend.host_dlpack_types[0], capsule_device=1)
    assert type(scaled(pinned)) is np.ndarray
