"""What a launch needs from an array, whichever library it belongs to."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir.dtypes import Array, DType

_DLPACK_CPU = 1

# From NumPy's C ABI: its flag bits, and the data pointer, which follows the object's header.
# Reading that is ten times faster than `array.ctypes.data`.
_CONTIGUOUS_AND_ALIGNED, _WRITEABLE = 0x101, 0x400
_DATA_OFFSET, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


class Facts(NamedTuple):
    """All that the checks of a launch depend on. Equal facts need checking only once."""

    dtype: Any  # a NumPy dtype in native byte order, or the library's own where there is none
    shape: tuple[int, ...]
    is_direct: bool  # contiguous, aligned and native, so that a kernel can use it where it lies
    is_writable: bool


class Library:
    """NumPy, and the base of the others."""

    def inspect(self, name: str, array: Any) -> tuple[tuple[Any, ...], int]:
        """The fields of `Facts`, as a plain tuple because that is faster, and the address."""
        dtype, flags = array.dtype, array.flags.num
        if dtype.isnative:
            is_direct = flags & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED
        else:
            dtype, is_direct = dtype.newbyteorder("="), False
        address = _word_at(id(array) + _DATA_OFFSET).value
        return (dtype, array.shape, is_direct, flags & _WRITEABLE != 0), address

    def view(self, array: Any) -> Array:
        """The same memory, as a NumPy array."""
        return np.asarray(array)

    def allocate(self, shape: Sequence[int], dtype: DType, *, zeroed: bool) -> Any:
        return (np.zeros if zeroed else np.empty)(shape, dtype.numpy)

    def finish(self, output: Any, like: Any) -> Any:
        """An array from `allocate`, as the caller who passed `like` should get it."""
        return output

    def note_written(self, array: Any) -> None:
        """Tell the library that a kernel changed an array."""


class DLPackLibrary(Library):
    def inspect(self, name: str, array: Any) -> tuple[tuple[Any, ...], int]:
        device_type, _ = array.__dlpack_device__()
        if device_type != _DLPACK_CPU:
            raise BadValueError(
                f"`{name}` is on DLPack device type {int(device_type)}, but kernels run on the CPU"
            )
        try:
            view = self.view(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise BadTypeError(f"`{name}` cannot be read through DLPack: {error}") from error
        # Never direct: the address is good only for as long as a view is held.
        dtype, shape, _, is_writable = super().inspect(name, view)[0]
        return (dtype, shape, False, is_writable), 0

    def view(self, array: Any) -> Array:
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError):
            if not hasattr(array, "__array__"):
                raise
            return np.asarray(array)  # NumPy's DLPack knows no bf16 or fp8

    def finish(self, output: Any, like: Any) -> Any:
        has_namespace = hasattr(like, "__array_namespace__")
        return like.__array_namespace__().asarray(output) if has_namespace else output


NUMPY, DLPACK = Library(), DLPackLibrary()
