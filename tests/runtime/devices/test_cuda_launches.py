"""What NVIDIA's driver is asked to do for a launch on tensors. A fake records it, and runs nothing.

tests/interop/test_cuda.py checks the values, on a card.
"""

import ctypes
import re
import struct
import types

import pytest
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.gen.kernels import launcher_of
from shark_tk.interop.torch import tensors
from shark_tk.runtime.devices.backends.cuda import Cuda
from shark_tk.runtime.launch.cuda import CudaCode
from shark_tk.targets import find_target
from tests.launching import M, N, copy, scaled

WORD, INT = ctypes.c_void_p, ctypes.c_uint32


class Driver:
    """Its functions are C's, so that native code can call them too."""

    def __init__(self):
        self.log, self.launches, self.status, self._sizes = [], [], 0, {}
        self.cuLaunchKernel = self._function("launch", WORD, *[INT] * 7, WORD, WORD, WORD)
        self.cuCtxPushCurrent_v2 = self._function("push", WORD)
        self.cuCtxPopCurrent_v2 = self._function("pop", WORD)

    def _function(self, name, *parameters):
        def call(*arguments):
            self.log.append(name)
            return self._launch(*arguments) if name == "launch" else 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(call)

    def _launch(self, function, x, y, z, threads, _y, _z, shared, stream, pointers, _):
        places = (WORD * len(self._sizes[function])).from_address(pointers)
        operands = list(map(ctypes.string_at, places, self._sizes[function]))
        addresses = [int.from_bytes(x, "little") for x in operands if len(x) == 8]
        constants = b"".join(x for x in operands if len(x) == 4)
        self.launches.append(((x, y, z), threads, stream, addresses, constants))
        return self.status

    def cuModuleLoadDataEx(self, module, ptx, *options):  # noqa: N802
        widths = re.findall(rb"^\s*\.param \.\w(\d+)", ptx, re.MULTILINE)
        module._obj.value = len(self._sizes) + 1
        self._sizes[module._obj.value] = [int(bits) // 8 for bits in widths]

    def cuModuleGetFunction(self, function, module, name):  # noqa: N802
        function._obj.value = module.value

    def __getattr__(self, name):
        return lambda *arguments: self.log.append(name)


@pytest.fixture
def card(install, monkeypatch):
    """Every tensor says that it is on cuda:0, whose current stream is `card.stream`."""

    class Fake(Cuda):
        driver, library = "local-sync", Driver()

    seen = types.SimpleNamespace(device=install(Fake()), driver=Fake.library, stream=0x70)
    allocate = tensors._allocate
    monkeypatch.setitem(vars(seen.device), "_target", find_target("cuda:sm_80"))
    monkeypatch.setattr(tensors, "raw_stream", lambda index: seen.stream)
    monkeypatch.setattr(tensors, "_allocate", lambda _, *x: allocate("cpu", *x))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "device", torch.device("cuda:0"), raising=False)
    return seen


def test_a_launch_and_its_repeats_join_the_current_stream_and_never_wait(card, monkeypatch):
    @tk.gen.thread(M)
    def times(x: tkl.InputBuffer[M, N, tkl.f32], y: tkl.OutputBuffer[M, N, tkl.f32], n: tkl.f32):
        y[tkl.program_id(0), :] = x[tkl.program_id(0), :] * n

    for step in range(4):
        x, y, card.stream = torch.ones(3, 8), torch.ones(3, 8), 0x100 + step
        if step == 2:
            monkeypatch.setattr(launcher_of(times), "launch", None)  # so native code must do it
        card.driver.log.clear()
        times(x, y, step)
        assert card.driver.launches[step:] == [
            (
                (3, 1, 1),
                256,
                card.stream,
                [x.data_ptr(), y.data_ptr()],
                struct.pack("2qf", 3, 8, step),
            )
        ]
        assert card.driver.log[-3:] == ["push", "launch", "pop"]
        assert not [name for name in card.driver.log if "Synchronize" in name]
        assert y._version == 1
    card.driver.log.clear()
    for _ in range(2):  # a graph may have replayed a launch in between
        card.device.sync()
    assert card.driver.log == ["push", "cuCtxSynchronize", "pop"] * 2


def test_a_repeat_that_the_driver_refuses_is_raised(card):
    kernel, x = copy.bind({}), torch.ones(2, 4)
    for _ in range(3):
        kernel(x, torch.ones(2, 4))
    card.driver.status = 700
    with pytest.raises(tk.DeviceError, match=r"cuda:0 could not queue the kernel.* error 700"):
        kernel(x, torch.ones(2, 4))
    assert card.driver.log.count("push") == card.driver.log.count("pop")


def test_no_pointer_is_misaligned_null_or_aliased(card):
    memory = torch.ones(40)
    for x, y in [(memory[1:9], memory[16:24]), (memory[:8], memory[4:12])]:
        copy(x.view(2, 4), y.view(2, 4))
        source, target = card.driver.launches[-1][3]
        assert target == y.data_ptr()
        assert source % 16 == 0
        assert not memory.data_ptr() <= source < memory.data_ptr() + memory.nbytes
    scaled(torch.ones(2, 0))
    assert all(card.driver.launches[-1][3])
    scaled(torch.ones(0, 2))
    assert len(card.driver.launches) == 3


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
    assert CudaCode("", 256, 0, coarsening, each).workgroups(grid) == workgroups
