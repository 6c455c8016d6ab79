"""PyTorch tensors as kernel arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import Array, DType
from shark_tk.runtime.arrays import Library

_TO_TORCH = {numpy: getattr(torch, numpy.name) for numpy in dtypes.OF_NUMPY}
_TO_NUMPY = {dtype: numpy for numpy, dtype in _TO_TORCH.items()}


class _Memory:
    """Shows NumPy a tensor's bytes. `Tensor.numpy()` would forbid ever resizing the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, size = tensor, tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "typestr": np.dtype(f"u{size}").str,
            "data": (tensor.data_ptr(), False),
            "strides": tuple(stride * size for stride in tensor.stride()),
        }


class TorchLibrary(Library):
    def inspect(self, name: str, array: Any) -> tuple[tuple[Any, ...], int]:
        if not array.is_cpu:
            raise BadValueError(
                f"`{name}` is on the device {array.device}, but kernels run on the CPU"
            )
        if array.requires_grad and torch.is_grad_enabled():
            raise BadValueError(
                f"`{name}` requires grad, and a kernel would silently drop its gradient. Pass "
                f"`{name}.detach()`, or launch under `torch.no_grad()`."
            )
        try:
            address, shape, dtype = array.data_ptr(), array.shape, array.dtype
            is_direct = array.is_contiguous() and not address % dtype.itemsize
            if not address and array.numel():
                raise RuntimeError("it has no storage")
        except RuntimeError as error:
            raise BadTypeError(f"`{name}` must be a plain dense tensor: {error}") from None
        is_plain = not array.is_neg()  # else its memory holds the negated values
        return (_TO_NUMPY.get(dtype, dtype), shape, is_direct and is_plain, is_plain), address

    def view(self, array: Any) -> Array:
        dtype = _TO_NUMPY[array.dtype]
        if not array.numel():
            return np.empty(array.shape, dtype)
        return np.asarray(_Memory(array.resolve_neg())).view(dtype)

    def allocate(self, shape: Sequence[int], dtype: DType, *, zeroed: bool) -> Any:
        make = torch.zeros if zeroed else torch.empty
        try:
            return make(shape, dtype=_TO_TORCH[dtype.numpy], device="cpu")
        except (RuntimeError, TypeError) as error:  # a size over 64 bits is a TypeError
            raise MemoryError(str(error)) from None

    def note_written(self, array: Any) -> None:
        # Autograd then refuses a saved tensor that a kernel has overwritten.
        increment_version(array)


TORCH = TorchLibrary()
