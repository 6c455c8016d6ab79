"""IREE's CPU devices: one that runs on the calling thread, and pools of workers."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from typing import Any

import iree.runtime as rt
from iree.runtime import _binding

from shark_tk.runtime.threads import available_cpus

# Each worker's scratch is allocated and zeroed when its pool starts, so most kernels share one
# small pool, and one that needs more gets a larger.
_LEAST_WORKER_SCRATCH = 2 << 20
_REMEMBERED_BUFFERS = 1024

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
# One type for all sizes: ctypes would otherwise make, and keep, a class for each.
_Bytes = ctypes.c_char * (1 << 60)


class Device:
    def __init__(self, instance: Any, driver: str) -> None:
        self.instance = instance
        # Not get_driver, whose cache would hand a forked child its parent's dead workers.
        self._driver = _binding.create_hal_driver(driver)
        self.hal = self._driver.create_default_device()
        self.module = rt.create_hal_module(instance, self.hal)
        # A buffer is only an address and a size, so it is good again whenever those come back.
        self.buffer = functools.lru_cache(_REMEMBERED_BUFFERS)(self._import)

    def _import(self, address: int, size: int) -> Any:
        # Through ctypes, because IREE refuses an array that is read-only.
        memory = memoryview(_Bytes.from_address(address))[:size] if size else bytearray(0)
        return self.hal.allocator.import_host_allocation(memory, _MEMORY, _USAGE).ref


class _Devices:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.instance = rt.VmInstance()
        self.made: dict[tuple[str, ...], Device] = {}  # by their flags
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()


_devices = _Devices()


def device(scratch_bytes: int, threads: int) -> Device:
    flags = _pool_flags(scratch_bytes, threads) if threads > 1 else ()
    with _devices.lock:
        if flags not in _devices.made:
            rt.flags.parse_flags(*flags)
            _devices.made[flags] = Device(
                _devices.instance, "local-task" if flags else "local-sync"
            )
        return _devices.made[flags]


def _pool_flags(scratch_bytes: int, threads: int) -> tuple[str, ...]:
    # IREE's default is the L2 cache's size, which would make the limit vary by machine.
    scratch = _LEAST_WORKER_SCRATCH
    while scratch < scratch_bytes:
        scratch *= 2
    # 0 pins a worker to each physical core. A share of the machine is left unpinned, so that
    # processes that each take one do not crowd onto the same cores.
    workers = threads if threads < available_cpus() else 0
    return f"--task_worker_local_memory={scratch}", f"--task_topology_group_count={workers}"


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
