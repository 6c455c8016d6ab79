"""Launches on PyTorch's tensors, which here only say that they are on the simulated device."""

import ctypes
import types

import pytest
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.gen.kernels import launcher_of
from shark_tk.interop.torch import tensors
from shark_tk.runtime.launch.vendor import VendorCode
from tests.devices import GPU
from tests.launching import M, N, copy, scaled

CREATE_STREAM = {"cuda": "cuStreamCreate", "hip": "hipStreamCreateWithFlags"}[GPU]
CHOOSING_THE_DEVICE = "cuCtxPush", "cuCtxPop", "cuCtxSet", "hipCtxSet"


@pytest.fixture
def card(simulator, disguise, monkeypatch):
    """Tensors that `on_card` or `torch.empty` make are on it, and `stream` is the current one."""
    disguise("cuda:0")
    device, kept = tk.Device(GPU), []
    driver, duplicate = device._backend, tensors.TORCH.duplicate

    def on_card(tensor):
        kept.append(storage := tensor.untyped_storage())
        span = storage.data_ptr(), storage.size()
        simulator.library.simulator_lend(*map(ctypes.c_void_p, span))
        return tensor

    def new_stream():
        with driver.activated(device._require()):
            driver.call(CREATE_STREAM, ctypes.byref(stream := ctypes.c_void_p()), 0)
        return stream.value

    seen = types.SimpleNamespace(on_card=on_card, new_stream=new_stream, stream=new_stream())
    for make in torch.empty, torch.zeros:
        monkeypatch.setattr(
            torch, make.__name__, lambda *x, device, make=make, **y: on_card(make(*x, **y))
        )
    monkeypatch.setattr(tensors.TORCH, "duplicate", lambda *x: on_card(duplicate(*x)))
    monkeypatch.setattr(tensors, "raw_stream", lambda index: seen.stream)
    monkeypatch.setattr(tensors, "_GPU_TYPE", driver.dlpack_types[0])
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    yield seen
    device.sync()
    for storage in kept:
        simulator.library.simulator_take_back(ctypes.c_void_p(storage.data_ptr()))


def test_a_launch_and_its_repeats_join_the_current_stream_and_never_wait(
    simulator, card, monkeypatch
):
    @tk.gen.kernel(M)
    def times(
        x: tkl.InputBuffer[M, N],
        factor: tkl.f32,
        spare: tkl.TemporaryBuffer[M, N],
        y: tkl.OutputBuffer[M, N],
    ):
        i = tkl.program_id(0)
        spare[i, :] = x[i, :] * factor
        y[i, :] = spare[i, ::-1]

    x, device, results = card.on_card(torch.arange(24.0).view(3, 8)), tk.Device(GPU), []
    times(x[:2], 0)
    with simulator.held():
        for step in range(4):
            card.stream = card.new_stream()
            if step == 2:
                monkeypatch.setattr(launcher_of(times), "launch", None)  # so native code must do it
            with simulator.tracing() as calls:
                results.append(times(x, step))
            calls = [call for call in calls if not call[0].startswith(CHOOSING_THE_DEVICE)]
            assert calls == [(device._backend.functions.launch, card.stream)]
    device.sync()
    assert [y.tolist() for y in results] == [(x.flip(1) * step).tolist() for step in range(4)]


def test_the_callers_device_stays_current(card):
    other = tk.Device(f"{GPU}:1")
    driver, x, found = other._backend, card.on_card(torch.ones(2, 4)), ctypes.c_int64()
    with driver.activated(other._require()):
        for _ in range(4):
            y = scaled(x)
            driver.call(driver.functions.get_current, ctypes.byref(found))
            assert found.value == driver.current_value(other._require())
    tk.Device(GPU).sync()
    assert y.tolist() == [[2] * 4] * 2


def test_a_repeat_that_the_driver_refuses_is_raised(card):
    kernel, (x, y) = copy.bind({}), card.on_card(torch.ones(2, 2, 4))
    for _ in range(3):
        kernel(x, y)
    other = tk.Device(f"{GPU}:1")
    with other._backend.activated(other._require()):
        other._backend.call(CREATE_STREAM, ctypes.byref(stream := ctypes.c_void_p()), 0)
    card.stream = stream.value
    with pytest.raises(tk.DeviceError, match=rf"{GPU}:0 could not queue the kernel.* error 400"):
        kernel(x, y)


def test_inputs_that_are_misaligned_overlapping_or_empty(card):
    for first, second in (1, 16), (0, 4):
        memory = card.on_card(torch.arange(40.0))
        copy(*(memory[start : start + 8].view(2, 4) for start in (first, second)))
        tk.Device(GPU).sync()
        assert memory[second : second + 8].tolist() == list(range(first, first + 8))
    assert [scaled(torch.ones(shape)).shape for shape in [(2, 0), (0, 2)]] == [(2, 0), (0, 2)]


@pytest.mark.parametrize(
    ("coarsening", "each", "grid", "workgroups"),
    [
        ([1, 1], 1, (5, 7, 1), (35, 1, 1)),
        ([1, 1024], 1, (3, 1025), (6, 1, 1)),
        ([1], 256, (257, 1), (2, 1, 1)),
        ([1, 1, 1], 1, (2, 65535), (65535, 2, 1)),
        ([1], 1, (65535**2 + 1, 1), (65535, 32768, 2)),
    ],
)
def test_the_workgroups_cover_the_grid(coarsening, each, grid, workgroups):
    assert VendorCode("", "", 256, 0, coarsening, each).workgroups(grid) == workgroups
