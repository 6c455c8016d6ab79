"""Array adapters, through which a launch reads and allocates each library's arrays.

NumPy's, `tk.Array`'s and DLPack's are here. PyTorch's is in `interop`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shark_tk.errors import BadTypeError, DeviceError, Error
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.runtime import dlpack
from shark_tk.runtime.arrays.device_arrays import Array, allocated, borrowed, shared
from shark_tk.runtime.devices.device import CPU, Stream, from_dlpack_device
from shark_tk.runtime.layouts import DATA_OFFSET, address_of, word_at

_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400  # NumPy's flag bits
# These libraries' arrays must never be written, though a legacy capsule has no flag that says so.
_IMMUTABLE_LIBRARIES = "jax", "jaxlib", "tensorflow"


class ArrayAdapter:
    """The adapter for NumPy, and the base of the others."""

    def inspect(self, name: str, array: Any) -> tuple[tuple[Any, ...], int]:
        """The fields of its ArraySpec, as a plain tuple for speed, and its address."""
        dtype, flags, strides = array.dtype, array.flags.num, None
        is_direct = flags & _ALIGNED != 0
        if not dtype.isnative:
            dtype, is_direct = dtype.newbyteorder("="), False
        elif not flags & _CONTIGUOUS:
            strides = tuple([stride // (dtype.itemsize or 1) for stride in array.strides])
        address = word_at(id(array) + DATA_OFFSET).value  # `address_of`, without the call
        return (dtype, array.shape, is_direct, flags & _WRITEABLE != 0, None, strides), address

    def view(self, array: Any) -> dtypes.Array:
        """The same memory as a NumPy array, or a copy of an array that is on a device."""
        return np.asarray(array)

    def is_plain(self, array: Any) -> bool:
        """Whether its memory holds its values as a kernel would read them."""
        return not isinstance(array, np.ndarray) or array.dtype.isnative

    def allocate(self, shape: Sequence[int], dtype: DType, *, zeroed: bool) -> Any:
        """A new array of this library's, on the host."""
        return (np.zeros if zeroed else np.empty)(shape, dtype.numpy)

    def allocator(
        self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool
    ) -> Callable[[], Any]:
        """The quickest way to do what `allocate_like` does, for the native launcher."""
        return functools.partial(np.zeros if zeroed else np.empty, shape, dtype.numpy)

    def allocate_like(self, like: Any, shape: Sequence[int], dtype: DType, zeroed: bool) -> Any:
        """An output, on the device that `like` is on."""
        return self.allocate(shape, dtype, zeroed=zeroed)

    def finish(self, output: Any, like: Any, stream: Stream | None) -> Any:
        """An array from `allocate_like`, as the caller who passed `like` should get it."""
        return output

    def note_written(self, array: Any) -> None:
        """Tell the library that a kernel changed an array."""

    def keeper(self, array: Any) -> object:
        """The object that owns its memory now, which a queued launch must keep alive."""
        return array

    def resident(self, array: Any) -> Array | None:
        """The same memory, ready for a launch to use. None for a plain host array."""
        return None

    def current_stream(self, array: Any) -> Callable[[], int] | None:
        """What gives the handle of its library's current stream, if a launch can join that."""
        return None

    def duplicate(self, array: Any, shape: Sequence[int]) -> Any:
        """Its library's direct copy, broadcast to `shape`. None if it needs the host."""
        return None

    def restore(self, array: Any, duplicate: Any) -> None:
        """Copies a duplicate back."""
        raise NotImplementedError


NUMPY = ArrayAdapter()

# An array and its adapter. A plain tuple, because every launch makes some.
Argument = tuple[Any, ArrayAdapter]


class DeviceArrayAdapter(ArrayAdapter):
    """The adapter for `tk.Array`."""

    def inspect(self, name: str, array: Array) -> tuple[tuple[Any, ...], int]:
        return array._spec, array._layout.address

    def view(self, array: Array) -> dtypes.Array:
        return array.numpy()

    def resident(self, array: Array) -> Array:
        return array

    def allocate_like(self, like: Array, shape: Sequence[int], dtype: DType, zeroed: bool) -> Any:
        return allocated(shape, dtype.numpy, like.device, zeroed=zeroed)


ARRAYS = DeviceArrayAdapter()


class DLPackArray:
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


class DLPackAdapter(ArrayAdapter):
    """The adapter for any other library, such as JAX or CuPy."""

    def inspect(self, name: str, array: DLPackArray) -> tuple[tuple[Any, ...], int]:
        spec, address = array.array._spec, array.array._layout.address
        return spec._replace(device=None) if spec.device is CPU else spec, address

    def view(self, array: DLPackArray) -> dtypes.Array:
        return array.array.numpy()

    def resident(self, array: DLPackArray) -> Array:
        return array.array

    def allocate_like(
        self, like: DLPackArray, shape: Sequence[int], dtype: DType, zeroed: bool
    ) -> Any:
        if like.array.device is CPU:
            return self.allocate(shape, dtype, zeroed=zeroed)
        return allocated(shape, dtype.numpy, like.array.device, zeroed=zeroed)

    def finish(self, output: Any, like: DLPackArray, stream: Any) -> Any:
        if not hasattr(like.producer, "__array_namespace__"):
            return output
        if stream:
            stream._timeline().wait()  # the library may copy what it is given
        namespace = like.producer.__array_namespace__()
        return (namespace.from_dlpack if isinstance(output, Array) else namespace.asarray)(output)


DLPACK = DLPackAdapter()
