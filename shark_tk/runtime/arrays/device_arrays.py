"""`tk.Array`, and the ways to make one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shark_tk.errors import BadTypeError, BadValueError, ExportError
from shark_tk.ir import dtypes
from shark_tk.runtime import dlpack
from shark_tk.runtime.arrays.memory import Allocation, DeviceAllocation, host_array, native
from shark_tk.runtime.devices.device import CPU, Device
from shark_tk.runtime.layouts import ArrayLayout


class ArraySpec(NamedTuple):
    """All that the checks of a launch depend on. Equal specs need checking only once."""

    dtype: Any  # a NumPy dtype in native byte order, or the library's own where there is none
    shape: tuple[int, ...]
    is_direct: bool  # aligned and in native byte order, so that a kernel can use it where it lies
    is_writable: bool
    device: Device | None = None  # where it stays. A host array has none, and is copied to any.
    strides: tuple[int, ...] | None = None  # in elements, or None if it is contiguous


class Array:
    """An array that stays on a device between launches. `tk.asarray` makes one.

    Example:
        >>> x = tk.asarray(np.float32([1, 2]), "cpu")
        >>> kernels.add(x, x)
        <tk.Array of shape (2,) and dtype float32 on cpu>
    """

    __slots__ = ("__weakref__", "_layout", "_memory", "_spec")

    def __init__(self, *arguments: object) -> None:
        raise BadTypeError("a tk.Array is made by `tk.asarray`")

    _spec: ArraySpec
    _layout: ArrayLayout
    _memory: Allocation

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._spec.dtype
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
        """Whether it is dense and row-major. Only one that shares another library's memory is not.

        Example:
            >>> tk.asarray(np.zeros((2, 3)).T, copy=False).is_contiguous()
            False
        """
        return self._layout.is_contiguous

    def numpy(self) -> dtypes.Array:
        """The values, once queued writes are done. On the CPU it is a view, and else a copy.

        Example:
            >>> tk.asarray(np.int32([1, 2])).numpy()
            array([1, 2], dtype=int32)
        """
        return self._memory.read(self._layout, is_writable=self._spec.is_writable).view(self.dtype)

    def item(self) -> Any:
        """Its one element, as a Python number.

        Example:
            >>> tk.asarray(np.float32([2.5])).item()
            2.5
        """
        if self.size != 1:
            raise BadValueError(f"only one element makes a number, but the shape is {self.shape}")
        return self.numpy().item()

    def reshape(self, *shape: Any) -> Array:
        """The same elements in another shape. It shares this array's memory, if that is contiguous.

        Args:
            shape: A tuple, or each extent, as in NumPy. One may be -1.

        Example:
            >>> tk.asarray(np.zeros(6)).reshape(2, -1).shape
            (2, 3)
        """
        try:
            extents = np.broadcast_to(False, self.size).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise BadValueError(f"an array of shape {self.shape} cannot take it: {error}") from None
        dense = self if self.is_contiguous() else copied(self.numpy(), self.device)
        layout = ArrayLayout.dense(dense._layout.address, extents, self.dtype.itemsize)
        return _view_of(dense._memory, layout, self.dtype, is_writable=dense._spec.is_writable)

    def __len__(self) -> int:
        if not self.shape:
            raise BadTypeError("an array of rank 0 has no length")
        return self.shape[0]

    # Python's defaults would say that every array is true, and equal to no number.
    def __bool__(self) -> bool:
        return bool(self.item())

    def __eq__(self, other: object) -> Any:
        return self.numpy() == other

    def __ne__(self, other: object) -> Any:
        return self.numpy() != other

    __hash__ = object.__hash__

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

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
        is_writable = source._spec.is_writable
        if not is_writable and (max_version is None or max_version[0] < 1):
            # Memory that came in a legacy capsule, as from JAX, may leave in one.
            is_writable = getattr(source._memory.owner, "is_read_only", True) is None
            if not is_writable:
                raise ExportError("this array is read-only, which only DLPack 1.x can say")
        source._memory.wait(writing=False)
        where, source._memory.is_exported = source.__dlpack_device__(), True
        try:
            words = source._layout.words(source._memory, is_writable=is_writable)
            return dlpack.export(words, self.dtype, where, max_version, bool(copy))
        except BufferError as error:
            raise ExportError(str(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return copied, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<tk.Array of shape {self.shape} and dtype {self.dtype} on {self.device}>"

    def _assign(self, values: dtypes.Array) -> None:
        self._memory.write(self._layout, values.view(f"u{self.dtype.itemsize}"))


def _view_of(
    memory: Allocation, layout: ArrayLayout, dtype: np.dtype[Any], *, is_writable: bool
) -> Array:
    array, device = object.__new__(Array), memory.device
    alignment = math.lcm(dtype.itemsize, device._backend.alignment)
    strides = None if layout.is_contiguous else layout.element_strides()
    is_direct = (layout.is_contiguous or bool(strides)) and not layout.span()[0] % alignment
    array._memory, array._layout = memory, layout
    array._spec = ArraySpec(dtype, layout.shape, is_direct, is_writable, device, strides)
    return array


def shared(values: dtypes.Array) -> Array:
    """A `tk.Array` on the CPU that shares a NumPy array's memory."""
    return _view_of(
        Allocation(values), ArrayLayout.of(values), values.dtype, is_writable=values.flags.writeable
    )


def borrowed(
    device: Device,
    layout: ArrayLayout,
    dtype: np.dtype[Any],
    owner: object,
    *,
    is_writable: bool = True,
) -> Array:
    """A `tk.Array` over memory that `owner` keeps alive."""
    memory = Allocation(owner) if device is CPU else DeviceAllocation.borrow(device, layout, owner)
    return _view_of(memory, layout, dtype, is_writable=is_writable)


def copied(values: dtypes.Array, device: Device) -> Array:
    if device is CPU:
        copy = host_array(values.shape, native(values.dtype), zeroed=False)
        copy[...] = values
        return shared(copy)
    return _dense(DeviceAllocation.upload(device, values), values.shape, native(values.dtype))


def allocated(shape: Sequence[int], dtype: np.dtype[Any], device: Device, *, zeroed: bool) -> Array:
    if device is CPU:
        return shared(host_array(shape, dtype, zeroed=zeroed))
    size = math.prod(shape) * dtype.itemsize
    return _dense(DeviceAllocation.allocate(device, size, zeroed=zeroed), tuple(shape), dtype)


def _dense(memory: DeviceAllocation, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return _view_of(
        memory, ArrayLayout.dense(memory.address, shape, dtype.itemsize), dtype, is_writable=True
    )
