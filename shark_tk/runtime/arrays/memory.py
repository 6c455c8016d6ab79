"""The memory under a `tk.Array`, and the queued launches that use it."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shark_tk.errors import DeviceError, Error, OutOfMemoryError
from shark_tk.ir.dtypes import Array
from shark_tk.runtime import forking
from shark_tk.runtime.devices import timelines
from shark_tk.runtime.devices.device import CPU, Device
from shark_tk.runtime.devices.timelines import Point, Timeline
from shark_tk.runtime.layouts import ArrayLayout, address_of

if TYPE_CHECKING:
    from shark_tk.runtime.devices.hal import DeviceConnection

_HOST_ALIGNMENT = 64  # JAX copies what is less aligned
_POOLED_FRACTION = 16  # of a device's memory, which other libraries cannot then have

# Memory with no pointer is still given an address, so that overlap is decided in one way.
_virtual_addresses = itertools.count(1 << 62, 1 << 62)


class Allocation:
    """Host memory, which `owner` keeps alive. The base of device memory."""

    def __init__(self, owner: object, device: Device = CPU) -> None:
        self.owner, self.device = owner, device
        self.is_exported = False  # if so, another library's queued work may still use it
        self._write: Point | None = None
        self._reads: dict[Timeline, int] = {}

    def conflicts(self, *, writing: bool) -> list[Point]:
        """The queued launches that a use must follow."""
        write, reads = self._write, list(self._reads.items()) if writing else []
        return [write, *reads] if write else reads

    def wait(self, *, writing: bool) -> None:
        for timeline, value in self.conflicts(writing=writing):
            timeline.wait(value)

    def note_use(self, point: Point, *, writing: bool) -> None:
        if writing:
            self._write, self._reads = point, {}
            return
        self._reads[point[0]] = point[1]
        for timeline, value in list(self._reads.items()):
            if timeline is not point[0] and timeline.has_reached(value):
                self._reads.pop(timeline, None)

    def read(self, layout: ArrayLayout, *, is_writable: bool) -> Array:
        """The elements as unsigned integers: on the host a view, and otherwise a copy."""
        self.wait(writing=False)
        return layout.words(self, is_writable=is_writable)

    def write(self, layout: ArrayLayout, words: Array) -> None:
        self.wait(writing=True)
        layout.words()[...] = words


class DeviceAllocation(Allocation):
    def __init__(self, device: Device, buffer: Any, address: int, size: int, owner: object) -> None:
        super().__init__(owner, device)
        self.address, self.size = address, size
        self._buffer = buffer  # padded to whole words, or None if the memory is borrowed
        self._is_inherited = False
        total = device.total_global_memory if device._backend._pools_buffers else None
        self._pooled_bytes = (total or 0) // _POOLED_FRACTION
        self.connection = device._connect()
        forking.register(self)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Frees it with its device made current, since any thread can drop it."""
        if self._buffer is not None and not is_exiting():
            with contextlib.suppress(Error), self.connection.calling("free an array"):
                if self._pooled_bytes and not self.is_exported:
                    self.connection.pool.give(self._buffer, self._pooled_bytes)
                self._buffer = None

    @staticmethod
    def allocate(device: Device, size: int, *, zeroed: bool) -> DeviceAllocation:
        return _allocate_on(
            device, size, lambda connection: connection.allocate(size, zeroed=zeroed)
        )

    @staticmethod
    def upload(device: Device, values: Array) -> DeviceAllocation:
        def copied(connection: DeviceConnection) -> Any:
            is_direct = values.flags.c_contiguous and values.dtype.isnative
            content = values if is_direct else direct_copy(values)
            return connection.upload(content.reshape(-1).view(np.uint8))

        return _allocate_on(device, values.nbytes, copied)

    @staticmethod
    def borrow(device: Device, layout: ArrayLayout, owner: object) -> DeviceAllocation:
        start, size = layout.span()
        if not size:
            return DeviceAllocation.allocate(device, 0, zeroed=False)
        return DeviceAllocation(device, None, start, size, owner)

    def buffer(self, *, whole_words: bool = False) -> Any:
        """Its HAL buffer. A launch binds `whole_words`, though it touches only the elements."""
        from shark_tk.runtime.devices.hal import padded

        self.require_own_process()
        if self._buffer is not None:
            return self._buffer
        size = padded(self.size) if whole_words else self.size
        return self.connection.borrow(self.address, size)

    def require_own_process(self) -> None:
        if self._is_inherited:
            raise DeviceError(f"an array on {self.device} cannot be used in a forked child")

    def read(self, layout: ArrayLayout, *, is_writable: bool) -> Array:
        self.wait(writing=False)
        return self._within(self._download(), layout)

    def write(self, layout: ArrayLayout, words: Array) -> None:
        self.wait(writing=True)
        if not self.size:
            return
        # The gaps of a strided array may be another's elements, so they keep their values.
        content = np.empty(self.size, np.uint8) if layout.is_contiguous else self._download()
        self._within(content, layout)[...] = words
        target, is_ours = self.buffer(), self._buffer is not None
        self.connection.copy(self.connection.upload(content, pad=is_ours), target)

    def abandon(self) -> object:
        inherited, self._buffer, self._is_inherited = self._buffer, None, True
        return inherited

    def _download(self) -> Array:
        return self.connection.download(self.buffer(), self.size)

    def _within(self, content: Array, layout: ArrayLayout) -> Array:
        moved = layout._replace(address=content.ctypes.data + layout.address - self.address)
        return moved.words(content)


def _allocate_on(
    device: Device, size: int, make_buffer: Callable[[DeviceConnection], Any]
) -> DeviceAllocation:
    connection = device._connect()
    total = device.total_global_memory
    if size > (total or 1 << 62):
        has = f", and it has {total}" if total else ""
        raise OutOfMemoryError(f"{device} is out of memory: the array needs {size} bytes{has}")
    try:
        buffer = make_buffer(connection)
    except OutOfMemoryError:
        timelines.release_all()
        gc.collect()
        with connection.calling("free an array"):
            connection.pool.clear()
        buffer = make_buffer(connection)
    if device._backend.has_addresses:
        address = connection.address_of(buffer)
    else:
        address = next(_virtual_addresses)
    return DeviceAllocation(device, buffer, address, size, None)


def host_array(shape: Sequence[int], dtype: np.dtype[Any], *, zeroed: bool) -> Array:
    size = math.prod(shape) * dtype.itemsize
    try:
        block = (np.zeros if zeroed else np.empty)(size + _HOST_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise _host_is_full(size) from None
    return np.ndarray(shape, dtype, block, -address_of(block) % _HOST_ALIGNMENT)


def direct_copy(values: Array) -> Array:
    """A copy that is contiguous, aligned, and in native byte order."""
    try:
        return np.array(values, native(values.dtype), order="C")
    except MemoryError:
        raise _host_is_full(values.nbytes) from None


def _host_is_full(size: int) -> OutOfMemoryError:
    return OutOfMemoryError(f"the host is out of memory: the array needs {size} bytes")


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
