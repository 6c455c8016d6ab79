"""NVIDIA's GPUs. IREE and PyTorch both use a device's primary context, so they share pointers."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator, Mapping
from typing import Any

from shark_tk.runtime.devices.backends.protocol import DriverDevice
from shark_tk.runtime.devices.backends.vendor import VendorBackend, common_properties, number
from shark_tk.runtime.dlpack import DeviceType

_MAXIMUM_TEXTURE2D_WIDTH = 22  # a CUdevice_attribute
_NOT_READY = 600  # a CUresult
_SPIN_SECONDS, _LONGEST_NAP_SECONDS = 200e-6, 1e-3
THREADS_STREAM = 2  # CU_STREAM_PER_THREAD


class Cuda(VendorBackend):
    protocol = 1
    kind = driver = "cuda"
    dlpack_types = (DeviceType.CUDA, DeviceType.CUDAManaged)
    host_dlpack_types = (DeviceType.CUDAHost,)
    library_name = "libcuda.so"

    def __init__(self) -> None:
        self._contexts: dict[int, ctypes.c_void_p] = {}

    def target(self, device: DriverDevice) -> str:
        return f"cuda:sm_{(device.reading('gpu-compute-capability') or '').replace('.', '')}"

    def properties(self, device: DriverDevice) -> Mapping[str, Any]:
        texture = self.integer("cuDeviceGetAttribute", _MAXIMUM_TEXTURE2D_WIDTH, _handle(device))
        return {
            **common_properties(device),
            **self.memory("cuMemGetInfo_v2", device),
            "max_shared_memory_per_block": number(device, "block-max-shared-memory"),
            "max_clock_rate": number(device, "gpu-clock-rate"),
            "multi_processor_count": number(device, "gpu-multiprocessor-count"),
            "api_version": device.reading("driver-max-cuda-version"),
            "texture_spatial_limit": texture,
        }

    def synchronize(self, device: DriverDevice) -> None:
        with self.activated(device):
            self.call("cuCtxSynchronize")

    def _wait(self, device: DriverDevice, semaphore: Any, value: int, seconds: float) -> None:
        """IREE's CUDA driver can crash if a host thread waits on a semaphore, so that is polled."""
        if self.driver != "cuda":
            return super()._wait(device, semaphore, value, seconds)
        start = time.monotonic()
        while semaphore.query() < value and (waited := time.monotonic() - start) < seconds:
            if waited > _SPIN_SECONDS:
                self._check_for_fault(device)  # which no semaphore reports
                time.sleep(min(waited / 16, _LONGEST_NAP_SECONDS))

    def _check_for_fault(self, device: DriverDevice) -> None:
        """Raises if a kernel has faulted, after which nothing more runs in this process."""
        with self.activated(device):
            status = self.library.cuStreamQuery(ctypes.c_void_p(THREADS_STREAM))
        self.check("cuStreamQuery", 0 if status == _NOT_READY else status)

    def error_name(self, status: int) -> str:
        name = ctypes.c_char_p()
        self.library.cuGetErrorName(status, ctypes.byref(name))
        return (name.value or b"").decode()

    def context(self, device: DriverDevice) -> ctypes.c_void_p:
        if device.id not in self._contexts:
            context = ctypes.c_void_p()
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _handle(device))
            self._contexts[device.id] = context
        return self._contexts[device.id]

    @contextlib.contextmanager
    def activated(self, device: DriverDevice) -> Iterator[None]:
        """IREE needs its context to be current, and would leave it so, moving PyTorch's device."""
        self.call("cuCtxPushCurrent_v2", self.context(device))
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _handle(device: DriverDevice) -> int:
    return device.id - 1  # IREE keeps 0 for "the default device"
