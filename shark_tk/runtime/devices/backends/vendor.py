"""What CUDA and HIP share: a C library of the same shape, and IREE's way of describing a device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import time
from typing import Any, NamedTuple

from shark_tk.errors import DeviceError
from shark_tk.runtime.devices.backends.protocol import Backend, DriverDevice

THREADS_STREAM = 2  # the handle of each thread's own default stream
_NOT_READY = 600
_SPIN_SECONDS, _LONGEST_NAP_SECONDS = 200e-6, 1e-3


class DriverFunctions(NamedTuple):
    """The names of the functions that take the same arguments in both libraries."""

    get_current: str  # these two take a context, or else a device's number
    set_current: str
    load_module: str
    get_function: str
    launch: str
    query_stream: str
    synchronize_stream: str
    synchronize: str


class VendorBackend(Backend):
    alignment = 16  # IREE marks each pointer `align 16`, and `noalias`
    # Closing a device hangs after a fault or in a fork, and closing the driver unloads the library.
    _is_never_closed = True
    _pools_buffers = True
    library_names: tuple[str, ...]  # the first is the one that IREE's driver asks for
    functions: DriverFunctions

    @functools.cached_property
    def library(self) -> Any:
        """A copy that is loaded already comes first. It is PyTorch's, whose streams we join."""
        for mode in getattr(os, "RTLD_NOLOAD", 0), 0:
            for name in self.library_names:
                with contextlib.suppress(OSError):
                    return ctypes.CDLL(name, mode)
        raise DeviceError(f"none of {', '.join(self.library_names)} could be loaded")

    def current_value(self, device: DriverDevice) -> int:
        """What `set_current` takes to make the device current."""
        raise NotImplementedError

    def allow_shared_memory(self, function: ctypes.c_void_p, size: int) -> None:
        """Lets a kernel's launches ask for this many bytes."""

    def synchronize(self, device: DriverDevice) -> None:
        with self.activated(device):
            self.call(self.functions.synchronize)

    def _wait(self, device: DriverDevice, semaphore: Any, value: int, seconds: float) -> None:
        """It polls. IREE's own wait never hears of a fault, and on CUDA it can crash."""
        start = time.monotonic()
        while semaphore.query() < value and (waited := time.monotonic() - start) < seconds:
            if waited > _SPIN_SECONDS:
                self._check_for_fault(device)
                time.sleep(min(waited / 16, _LONGEST_NAP_SECONDS))

    def _check_for_fault(self, device: DriverDevice) -> None:
        query = self.functions.query_stream
        with self.activated(device):
            status = getattr(self.library, query)(ctypes.c_void_p(THREADS_STREAM))
        self.check(query, 0 if status == _NOT_READY else status)

    def call(self, function: str, *arguments: Any) -> None:
        self.check(function, getattr(self.library, function)(*arguments))

    def check(self, function: str, status: int) -> None:
        if status:
            name = f" ({x})" if (x := self.error_name(status)) else ""
            raise DeviceError(f"{function} failed with the {self.kind} error {status}{name}")

    def error_name(self, status: int) -> str:
        raise NotImplementedError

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


def handle_of(device: DriverDevice) -> int:
    return device.id - 1  # IREE keeps 0 for "the default device"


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
