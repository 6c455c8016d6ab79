"""IREE's CPU devices: one that runs on the calling thread, and pools of workers."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from typing import Any

import iree.runtime as rt
from iree.runtime import _binding

# Each worker's scratch is allocated and zeroed when its pool starts, so most kernels share one
# small pool, and one that needs more gets a larger.
_LEAST_WORKER_SCRATCH = 2 << 20


class Device:
    def __init__(self, instance: Any, driver: str) -> None:
        self.instance = instance
        # Not get_driver, whose cache would hand a forked child its parent's dead workers.
        self._driver = _binding.create_hal_driver(driver)
        self.hal = self._driver.create_default_device()
        self.module = rt.create_hal_module(instance, self.hal)


class _Devices:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.instance = rt.VmInstance()
        self.by_scratch: dict[int, Device] = {}  # 0 is the calling thread
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()


_devices = _Devices()


def device(scratch_bytes: int, *, is_threaded: bool) -> Device:
    size = 0
    if is_threaded:
        size = _LEAST_WORKER_SCRATCH
        while size < scratch_bytes:
            size *= 2
    with _devices.lock:
        if size not in _devices.by_scratch:
            if is_threaded:
                # The default is the L2 cache's size, which would make the limit vary by machine.
                rt.flags.parse_flags(f"--task_worker_local_memory={size}")
            driver = "local-task" if is_threaded else "local-sync"
            _devices.by_scratch[size] = Device(_devices.instance, driver)
        return _devices.by_scratch[size]


def register(user: Any) -> None:
    """`user.abandon()` is called in a forked child, and gives the IREE objects that it held."""
    _devices.users.add(user)


def _restart_after_fork() -> None:
    """A child has none of the workers, and hangs if it uses or frees anything that knew them."""
    global _devices
    inherited = [_devices, *(user.abandon() for user in _devices.users)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    _binding.disable_leak_checker()
    users, _devices = _devices.users, _Devices()
    _devices.users = users


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_after_fork)
