"""An open device of IREE's: its memory, and copies to and from it."""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import iree.runtime as rt
import numpy as np
from iree.runtime import _binding

from shark_tk.errors import DeviceError
from shark_tk.ir.dtypes import Array
from shark_tk.runtime import forking
from shark_tk.runtime.devices.backends.protocol import (
    Backend,
    DriverDevice,
    check_answer,
    wait_for_semaphore,
)
from shark_tk.runtime.devices.foreign_streams import ForeignLaunches
from shark_tk.runtime.devices.pool import BufferPool
from shark_tk.runtime.devices.threads import confining_workers, demoting_spinners
from shark_tk.runtime.iree_runtime import IREE_ERRORS, ErrorTranslator, reason

# Whatever outlives the interpreter, such as PyTorch's dispatcher, can still hold a kernel.
_binding.disable_leak_checker()

_WORD, _WIDEST_ELEMENT = 4, 8  # a GPU binds whole words, and at least one element

_ON_DEVICE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_MAPPING = int(rt.BufferUsage.MAPPING_SCOPED)
_HOST_MAPPABLE = sum(int(rt.MemoryType[f"HOST_{x}"]) for x in ("VISIBLE", "COHERENT", "CACHED"))
# Unless it is cached, CUDA's is write-combined memory, which is very slow to read.
_STAGING = (
    int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE | rt.MemoryType.HOST_CACHED),
    int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED),
)


def padded(size: int) -> int:
    return max(-(-size // _WORD) * _WORD, _WIDEST_ELEMENT)


def list_devices(backend: Backend) -> list[DriverDevice]:
    """Raises DeviceError if the driver cannot start, as when its library is not installed."""
    backend._prepare_driver()
    try:
        driver = _binding.create_hal_driver(backend.driver)
        listed = [
            DriverDevice(0, x["device_id"], x["name"], x["path"], _description(driver, x))
            for x in driver.query_available_devices()
        ]
    except IREE_ERRORS as error:
        raise DeviceError(reason(error)) from None
    if backend._is_never_closed:
        _never_free(driver)
    return [x._replace(ordinal=n) for n, x in enumerate(filter(backend.accepts, listed))]


def _never_free(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _description(driver: Any, listed: dict[str, Any]) -> str:
    with contextlib.suppress(*IREE_ERRORS):
        return str(driver.dump_device_info(listed["device_id"]))
    return ""


class Connection:
    """An open HAL device, and the VM module through which kernels reach it."""

    idle_seconds: float | None = None  # the idle time after which it is closed, if unused

    def __init__(self, instance: Any, driver: str, id: int | None = None) -> None:
        self.instance = instance
        # Not get_driver, whose cache would hand a forked child its parent's dead workers.
        with confining_workers() if driver == "local-task" else contextlib.nullcontext():
            self._driver = made = _binding.create_hal_driver(driver)
            self.hal = made.create_default_device() if id is None else made.create_device(id)
        self.module = rt.create_hal_module(instance, self.hal)

    def calling(self, action: str) -> contextlib.AbstractContextManager[None]:
        """Surrounds calls into IREE, and turns their failures into our errors."""
        return ErrorTranslator(f"the CPU could not {action}")

    def wait(self, semaphore: Any, value: int, seconds: float = math.inf) -> None:
        """Waits for a semaphore to reach a value, or for this long."""
        wait_for_semaphore(semaphore, value, seconds)

    def explain(self, error: Exception) -> str:
        """Why a queued launch failed."""
        return reason(error)


_ConnectionType = TypeVar("_ConnectionType", bound=Connection)


class Connections(dict[Hashable, _ConnectionType]):
    """The open connections. Each is opened when first needed, and shared by all threads."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instance: Any = None
        self._used: set[Hashable] = set()
        forking.register(self)

    def open(self, key: Hashable, make: Callable[[Any], _ConnectionType]) -> _ConnectionType:
        with self._lock:
            if key not in self:
                self._instance = self._instance or rt.VmInstance()
                self[key] = make(self._instance)
                if seconds := self[key].idle_seconds:
                    threading.Thread(target=self._watch, args=(key, seconds), daemon=True).start()
            self._used.add(key)
            return self[key]

    def _watch(self, key: Hashable, seconds: float) -> None:
        while not (device := self._drop_if_idle(key)):
            time.sleep(seconds)
        # IREE's objects do not keep their device alive, and the last may still be on its way out.
        time.sleep(seconds / 10)
        del device

    def _drop_if_idle(self, key: Hashable) -> Any:
        """Returns IREE's device, if the connection is now gone."""
        with self._lock:
            if key in self._used:
                self._used.remove(key)
                return None
            device, reference = self[key].hal, weakref.ref(self.pop(key))
            if (in_use := reference()) is None:
                return device
            self[key] = in_use
            return None

    def abandon(self) -> object:
        inherited = dict(self), self._instance
        forking.has_inherited_driver |= any(isinstance(x, DeviceConnection) for x in self.values())
        self.clear()
        self._lock, self._instance = threading.Lock(), None
        return inherited


class DeviceConnection(Connection):
    """A connection to a device with memory of its own. Each copy is complete when it returns."""

    def __init__(
        self,
        instance: Any,
        name: str,
        backend: Backend,
        device: DriverDevice,
        foreign: ForeignLaunches,
    ) -> None:
        self._name, self._backend, self._device, self._foreign = name, backend, device, foreign
        self.pool = BufferPool()
        with self.calling("start"):
            self.idle_seconds = check_answer("idle_seconds", backend.idle_seconds(device))
            with demoting_spinners() if self.idle_seconds else contextlib.nullcontext():
                super().__init__(instance, backend.driver, device.id)
            self.is_mappable = self._shares_host_memory()
        if backend._is_never_closed:
            _never_free(self)

    @contextlib.contextmanager
    def calling(self, action: str) -> Iterator[None]:
        with (
            ErrorTranslator(f"{self._name} could not {action}"),
            self._backend.activated(self._device),
        ):
            self._foreign.wait()
            try:
                yield
            except IREE_ERRORS:
                self._backend._check_for_fault(self._device)  # IREE's message would not name it
                raise

    def wait(self, semaphore: Any, value: int, seconds: float = math.inf) -> None:
        self._backend._wait(self._device, semaphore, value, seconds)

    def explain(self, error: Exception) -> str:
        try:
            self._backend._check_for_fault(self._device)
        except DeviceError as fault:
            return str(fault)
        return super().explain(error)

    def allocate(self, size: int, *, zeroed: bool) -> Any:
        with self.calling(f"allocate {size} bytes"):
            if (buffer := self.pool.take(padded(size))) is None:
                buffer = self.hal.allocator.allocate_buffer(*self._memory_kind(), padded(size))
            if zeroed and self.is_mappable:
                buffer.fill_zero(0, padded(size))
            elif zeroed:
                commands = rt.HalCommandBuffer(self.hal)
                commands.fill(buffer, bytes(_WORD), end=True)
                self._run(self.hal.queue_execute, commands)
            return buffer

    def upload(self, content: Array, *, pad: bool = True) -> Any:
        """A new buffer with these bytes."""
        with self.calling(f"allocate {content.size} bytes"):
            if pad and (missing := padded(content.size) - content.size):
                content = np.concatenate([content, np.zeros(missing, np.uint8)])
            return self.hal.allocator.allocate_buffer_copy(*self._memory_kind(), self.hal, content)

    def download(self, buffer: Any, size: int) -> Array:
        """The buffer's bytes. IREE's own `to_host` fails on Vulkan."""
        with self.calling(f"copy {size} bytes to the host"):
            staging = buffer
            if not (self.is_mappable and buffer.allowed_usage() & _MAPPING):
                staging = self.hal.allocator.allocate_buffer(*_STAGING, buffer.byte_length())
                self._run(self.hal.queue_copy, buffer, staging)
            content = np.frombuffer(staging.map(), np.uint8, size).copy()
            del staging  # while its device is still current
            return content

    def copy(self, source: Any, target: Any) -> None:
        with self.calling("copy an array"):
            self._run(self.hal.queue_copy, source, target)

    def borrow(self, address: int, size: int) -> Any:
        with self.calling("use another library's array"):
            return self._backend.import_memory(self.hal, address, size)

    def address_of(self, buffer: Any) -> int:
        with self.calling("give an array's address"):
            return int(check_answer("address_of", self._backend.address_of(self.hal, buffer)))

    def _shares_host_memory(self) -> bool:
        """Whether the host can map its memory, as on an integrated GPU. That spares copies."""
        usual = self.hal.allocator.allocate_buffer(*_ON_DEVICE, _WORD)
        return bool(usual.memory_type() & _HOST_MAPPABLE == _HOST_MAPPABLE)

    def _memory_kind(self) -> tuple[int, int]:
        memory, usage = _ON_DEVICE
        return (memory | _HOST_MAPPABLE, usage | _MAPPING) if self.is_mappable else _ON_DEVICE

    def _run(self, enqueue: Callable[..., None], *arguments: Any) -> None:
        done = self.hal.create_semaphore(0)
        enqueue(*arguments, [], [(done, 1)])
        self.wait(done, 1)


DEVICES: Connections[DeviceConnection] = Connections()
