"""NVIDIA's GPUs. IREE and PyTorch both use a device's primary context, so they share pointers."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from shark_tk.runtime.devices.backends.library_aliases import load_alias
from shark_tk.runtime.devices.backends.protocol import DriverDevice
from shark_tk.runtime.devices.backends.vendor import (
    DriverFunctions,
    VendorBackend,
    common_properties,
    handle_of,
    number,
)
from shark_tk.runtime.dlpack import DeviceType
from shark_tk.targets import Target, gpu

_MAXIMUM_TEXTURE2D_WIDTH, _MAX_SHARED_BYTES_ON_REQUEST = 22, 97  # each a CUdevice_attribute
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute


class Cuda(VendorBackend):
    protocol = 1
    kind = driver = "cuda"
    dlpack_types = (DeviceType.CUDA, DeviceType.CUDAManaged)
    host_dlpack_types = (DeviceType.CUDAHost,)
    library_names = ("nvcuda.dll",) if sys.platform == "win32" else ("libcuda.so", "libcuda.so.1")
    functions = DriverFunctions(
        "cuCtxGetCurrent",
        "cuCtxSetCurrent",
        "cuModuleLoadDataEx",
        "cuModuleGetFunction",
        "cuLaunchKernel",
        "cuStreamQuery",
        "cuStreamSynchronize",
        "cuCtxSynchronize",
    )

    def __init__(self) -> None:
        self._contexts: dict[int, int] = {}

    def _prepare_driver(self) -> None:
        if (name := self.library._name) != self.library_names[0]:
            load_alias(self.library_names[0], name)

    def target(self, device: DriverDevice) -> str | Target:
        version = (device.reading("gpu-compute-capability") or "").replace(".", "")
        shared_bytes = self._attribute(_MAX_SHARED_BYTES_ON_REQUEST, device)
        return gpu.cuda(f"sm_{version}", shared_bytes)

    def _attribute(self, attribute: int, device: DriverDevice) -> int:
        return self.integer("cuDeviceGetAttribute", attribute, handle_of(device))

    def properties(self, device: DriverDevice) -> Mapping[str, Any]:
        texture = self._attribute(_MAXIMUM_TEXTURE2D_WIDTH, device)
        return {
            **common_properties(device),
            **self.memory("cuMemGetInfo_v2", device),
            "max_shared_memory_per_block": number(device, "block-max-shared-memory"),
            "max_clock_rate": number(device, "gpu-clock-rate"),
            "multi_processor_count": number(device, "gpu-multiprocessor-count"),
            "api_version": device.reading("driver-max-cuda-version"),
            "texture_spatial_limit": texture,
        }

    def allow_shared_memory(self, function: ctypes.c_void_p, size: int) -> None:
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, size)

    def error_name(self, status: int) -> str:
        name = ctypes.c_char_p()
        self.library.cuGetErrorName(status, ctypes.byref(name))
        return (name.value or b"").decode()

    def current_value(self, device: DriverDevice) -> int:
        if device.id not in self._contexts:
            context = ctypes.c_void_p()
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle_of(device))
            self._contexts[device.id] = context.value or 0
        return self._contexts[device.id]

    @contextlib.contextmanager
    def activated(self, device: DriverDevice) -> Iterator[None]:
        """IREE needs its context to be current, and would leave it so, moving PyTorch's device."""
        self.call("cuCtxPushCurrent_v2", ctypes.c_void_p(self.current_value(device)))
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
