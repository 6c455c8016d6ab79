"""What CUDA and HIP share: a C library of the same shape, and IREE's way of describing a device."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

from shark_tk.errors import DeviceError
from shark_tk.runtime.devices.backends.protocol import Backend, DriverDevice


class VendorBackend(Backend):
    alignment = 16  # IREE marks each pointer `align 16`, and `noalias`
    # Closing a device hangs after a fault or in a fork, and closing the driver unloads the library.
    _is_never_closed = True
    library_name: str  # the file that IREE's driver loads

    @functools.cached_property
    def library(self) -> Any:
        return ctypes.CDLL(self.library_name)

    def call(self, function: str, *arguments: Any) -> None:
        self.check(function, getattr(self.library, function)(*arguments))

    def check(self, function: str, status: int) -> None:
        if status:
            name = f" ({x})" if (x := self.error_name(status)) else ""
            raise DeviceError(f"{function} failed with the {self.kind} error {status}{name}")

    def error_name(self, status: int) -> str:
        return ""

    def integer(self, function: str, *arguments: Any) -> int:
        """Call a function whose first parameter receives its result."""
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def memory(self, function: str, device: DriverDevice) -> dict[str, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with self.activated(device):
            self.call(function, ctypes.byref(free), ctypes.byref(total))
        return {"available_global_memory": free.value, "total_global_memory": total.value}


def numbers(device: DriverDevice, label: str) -> tuple[int, ...] | None:
    return tuple(map(int, re.findall(r"\d+", device.reading(label) or ""))) or None


def number(device: DriverDevice, label: str, unit: int = 1) -> int | None:
    found = numbers(device, label)
    return found[0] * unit if found else None


def common_properties(device: DriverDevice) -> dict[str, Any]:
    return {
        "device_name": device.name,
        "max_threads_per_block": number(device, "block-max-thread-count"),
        "max_thread_dimensions": numbers(device, "launch-max-block-dims"),
        "warp_size": number(device, "gpu-warp-size"),
        "compute_version": device.reading("gpu-compute-capability"),
        "l2_cache_size_bytes": number(device, "memory-l2-cache-size"),
    }
