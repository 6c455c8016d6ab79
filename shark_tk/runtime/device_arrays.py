"""`tk.Array`, and other libraries' arrays that are reached through DLPack."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from shark_tk.errors import BadTypeError, BadValueError, DeviceError, Error, ExportError
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.runtime import dlpack
from shark_tk.runtime.arrays import Library
from shark_tk.runtime.devices import CPU, Device, from_dlpack_device
from shark_tk.runtime.layouts import Layout, address_of
from shark_tk.runtime.memory import DeviceMemory, Memory, host_array, native

# Their arrays must never be written, though a legacy capsule has no flag that says so.
_IMMUTABLE_LIBRARIES = "jax", "jaxlib", "tensorflow"


class Array:
    """An array that stays on a device between launches. `tk.asarray` makes one."""

    __slots__ = ("__weakref__", "_facts", "_layout", "_memory")

    def __init__(self, *arguments: object) -> None:
        raise BadTypeError("a tk.Array is made by `tk.asarray`")

    _facts: tuple[Any, ...]
    _layout: Layout
    _memory: Memory

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._facts[0]
        return dtype

    @property
    def device(self) -> Device:
        return self._memory.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        """Only an array that shares another library's memory can have other strides."""
        return self._layout.is_contiguous

    def numpy(self) -> dtypes.Array:
        """The values, once queued writes are done. On the CPU it is a view, and else a copy."""
        return self._memory.read(self._layout, is_writable=self._is_writable).view(self.dtype)

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.size != 1:
            raise BadValueError(f"`item` needs one element, but the shape is {self.shape}")
        return self.numpy().item()

    def reshape(self, *shape: Any) -> Array:
        """As in NumPy: it shares this array's memory, if that is contiguous."""
        try:
            extents = np.broadcast_to(False, self.size).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise BadValueError(f"an array of shape {self.shape} cannot take it: {error}") from None
        dense = self if self.is_contiguous() else copied(self.numpy(), self.device)
        layout = Layout.dense(dense._layout.address, extents, self.dtype.itemsize)
        return over(dense._memory, layout, self.dtype, is_writable=dense._is_writable)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> dtypes.Array:
        if self.device is CPU:
            return np.array(self.numpy(), dtype, copy=copy)
        if copy is False:
            raise BadValueError(f"NumPy cannot use an array on {self.device} without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device_type(), self.device.index

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Queued writes are complete when this returns, so any consumer's `stream` is safe."""
        device, source = self.device, self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.DeviceType.CPU, 0) or copy is False:
                raise ExportError(f"an array on {device} can only be copied, and only to the CPU")
            device, copy = CPU, True
        if not device._backend.has_addresses:
            raise ExportError(
                f"memory on {device} cannot be shared. Copy it, with `.numpy()` or with "
                "`np.from_dlpack(array, device='cpu')`."
            )
        if copy:
            source = copied(self.numpy(), device)
        is_writable = source._is_writable
        if not is_writable and (max_version is None or max_version[0] < 1):
            # What came without the flag, as from JAX, may go back without it.
            is_writable = getattr(source._memory.owner, "is_read_only", True) is None
            if not is_writable:
                raise ExportError("this array is read-only, which only DLPack 1.x can say")
        source._memory.wait(writing=False)
        where = source.__dlpack_device__()
        try:
            words = source._layout.words(source._memory, is_writable=is_writable)
            return dlpack.export(words, self.dtype, where, max_version, bool(copy))
        except BufferError as error:
            raise ExportError(str(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return copied, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<tk.Array of shape {self.shape} and dtype {self.dtype} on {self.device}>"

    @property
    def _is_writable(self) -> bool:
        return bool(self._facts[3])

    def _assign(self, values: dtypes.Array) -> None:
        self._memory.write(self._layout, values.view(f"u{self.dtype.itemsize}"))


def over(memory: Memory, layout: Layout, dtype: np.dtype[Any], *, is_writable: bool) -> Array:
    array, device = object.__new__(Array), memory.device
    alignment = math.lcm(dtype.itemsize, device._backend.alignment)
    is_direct = layout.is_contiguous and not layout.address % alignment
    array._memory, array._layout = memory, layout
    array._facts = dtype, layout.shape, is_direct, is_writable, device
    return array


def shared(values: dtypes.Array) -> Array:
    """On the CPU, in the same memory."""
    return over(Memory(values), Layout.of(values), values.dtype, is_writable=values.flags.writeable)


def borrowed(
    device: Device, layout: Layout, dtype: np.dtype[Any], owner: object, *, is_writable: bool = True
) -> Array:
    """In memory that `owner` keeps alive."""
    memory = Memory(owner) if device is CPU else DeviceMemory.borrow(device, layout, owner)
    return over(memory, layout, dtype, is_writable=is_writable)


def copied(values: dtypes.Array, device: Device) -> Array:
    if device is CPU:
        copy = host_array(values.shape, native(values.dtype), zeroed=False)
        copy[...] = values
        return shared(copy)
    return _dense(DeviceMemory.upload(device, values), values.shape, native(values.dtype))


def allocated(shape: Sequence[int], dtype: np.dtype[Any], device: Device, *, zeroed: bool) -> Array:
    if device is CPU:
        return shared(host_array(shape, dtype, zeroed=zeroed))
    size = math.prod(shape) * dtype.itemsize
    return _dense(DeviceMemory.allocate(device, size, zeroed=zeroed), tuple(shape), dtype)


def _dense(memory: DeviceMemory, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return over(
        memory, Layout.dense(memory.address, shape, dtype.itemsize), dtype, is_writable=True
    )


class ArrayLibrary(Library):
    """`tk.Array`."""

    def inspect(self, name: str, array: Array) -> tuple[tuple[Any, ...], int]:
        return array._facts, array._layout.address

    def view(self, array: Array) -> dtypes.Array:
        return array.numpy()

    def resident(self, array: Array) -> Array:
        return array

    def allocate_like(self, like: Array, shape: Sequence[int], dtype: DType, zeroed: bool) -> Any:
        return allocated(shape, dtype.numpy, like.device, zeroed=zeroed)


class Foreign:
    """Another library's array. Its capsule is taken once, and lasts as long as the launch does."""

    def __init__(self, name: str, producer: Any) -> None:
        self.producer = producer
        try:
            self.array = _from_dlpack(name, producer)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise BadTypeError(f"`{name}` cannot be read through DLPack: {error}") from error


def _from_dlpack(name: str, producer: Any) -> Array:
    if dlpack.is_capsule(producer):
        found = dlpack.consume(producer)
        device = from_dlpack_device(name, *found.device)
    else:
        # Asked first, so that an array that cannot be used is never exported.
        device = from_dlpack_device(name, *map(operator.index, producer.__dlpack_device__()))
        try:
            capsule = dlpack.capsule_from(producer)
        except (BufferError, RuntimeError):
            if device is CPU and hasattr(producer, "__array__"):  # it may not export bf16 or fp8
                values = np.asarray(producer)
                if values.dtype in dtypes.OF_NUMPY:
                    is_view = address_of(np.asarray(producer)) == address_of(values)
                    values.flags.writeable &= is_view  # a write to a copy would be lost
                    return shared(values)
            raise
        found = dlpack.consume(capsule)
        if from_dlpack_device(name, *found.device) is not device:
            raise DeviceError(
                f"`{name}` says that it is on {device}, but gave memory on "
                f"{dlpack.describe(found.device[0])}"
            )
    if device is not CPU:
        device._ask("synchronize")
    is_read_only = found.is_read_only
    if is_read_only is None:
        is_read_only = type(producer).__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES
    return borrowed(device, found.layout, found.dtype, found, is_writable=not is_read_only)


class ForeignLibrary(Library):
    def inspect(self, name: str, array: Foreign) -> tuple[tuple[Any, ...], int]:
        *facts, device = array.array._facts
        return (*facts, None if device is CPU else device), array.array._layout.address

    def view(self, array: Foreign) -> dtypes.Array:
        return array.array.numpy()

    def resident(self, array: Foreign) -> Array:
        return array.array

    def allocate_like(self, like: Foreign, shape: Sequence[int], dtype: DType, zeroed: bool) -> Any:
        if like.array.device is CPU:
            return self.allocate(shape, dtype, zeroed=zeroed)
        return allocated(shape, dtype.numpy, like.array.device, zeroed=zeroed)

    def finish(self, output: Any, like: Foreign, stream: Any) -> Any:
        if not hasattr(like.producer, "__array_namespace__"):
            return output
        if stream:
            stream._timeline().wait()  # the library may copy what it is given
        namespace = like.producer.__array_namespace__()
        return (namespace.from_dlpack if isinstance(output, Array) else namespace.asarray)(output)


ARRAYS, FOREIGN = ArrayLibrary(), ForeignLibrary()
