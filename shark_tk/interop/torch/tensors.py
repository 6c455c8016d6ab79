"""PyTorch tensors as kernel arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from shark_tk.errors import BadTypeError, BadValueError, DeviceError
from shark_tk.interop.torch.private import empty_strided_cpu, raw_stream, vendor_device_type
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import Array, DType
from shark_tk.runtime.arrays import device_arrays
from shark_tk.runtime.arrays.adapter import ArrayAdapter
from shark_tk.runtime.devices.device import Device, from_dlpack_device
from shark_tk.runtime.dlpack import DeviceType
from shark_tk.runtime.layouts import ArrayLayout, dense_strides

TO_TORCH = {x: getattr(torch, x.name) for x in dtypes.OF_NUMPY if hasattr(torch, x.name)}
TO_NUMPY = {dtype: numpy for numpy, dtype in TO_TORCH.items()}

# PyTorch calls AMD's GPUs "cuda" too.
_GPU_TYPE = DeviceType.ROCM if torch.version.hip else DeviceType.CUDA
_OTHER_TYPES = {
    "maia": DeviceType.MAIA,
    "mps": DeviceType.Metal,
    "vulkan": DeviceType.Vulkan,
    "xpu": DeviceType.OneAPI,
}


def _device_of(name: str, tensor: torch.Tensor) -> Device:
    where = tensor.device
    device_type = _GPU_TYPE if where.type == "cuda" else _OTHER_TYPES.get(where.type)
    if where.type == vendor_device_type():
        device_type = DeviceType.ExtDev
    if device_type is None:
        raise DeviceError(
            f"`{name}` is on the device {where}, which no back end handles. A plug-in can add a "
            "back end: see docs/plugins.md."
        )
    return from_dlpack_device(name, device_type, where.index or 0)


def _layout(tensor: torch.Tensor) -> ArrayLayout:
    """Avoids `Tensor.numpy()`, which would forbid ever resizing the tensor."""
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    return ArrayLayout(tensor.data_ptr(), tuple(tensor.shape), strides, size)


def _wait_for_pytorch(tensor: torch.Tensor) -> None:
    """IREE has a stream of its own, and cannot wait for an event of PyTorch's."""
    if tensor.device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise DeviceError(
                "this launch cannot be captured in a CUDA graph, since it does not run on "
                "PyTorch's stream, or is being autotuned. Launch it outside the capture."
            )
        torch.cuda.current_stream(tensor.device).synchronize()
    else:
        _device_of("tensor", tensor)._ask("synchronize")


class TorchAdapter(ArrayAdapter):
    def inspect(self, name: str, array: Any) -> tuple[tuple[Any, ...], int]:
        device = None if array.is_cpu else _device_of(name, array)
        if array.requires_grad and torch.is_grad_enabled():
            raise BadValueError(
                f"`{name}` requires grad, and a kernel would silently drop its gradient. Pass "
                f"tensors for all its arrays, or `{name}.detach()`, or launch under "
                "`torch.no_grad()`."
            )
        try:
            address, shape, dtype = array.data_ptr(), array.shape, array.dtype
            strides = None if array.is_contiguous() else array.stride()
            if not address and array.numel():
                raise RuntimeError("it has no storage")
        except RuntimeError as error:
            raise BadTypeError(f"`{name}` must be a plain dense tensor: {error}") from None
        is_plain = not array.is_neg()  # else its memory holds the negated values
        is_direct = is_plain and not address % dtype.itemsize
        return (TO_NUMPY.get(dtype, dtype), shape, is_direct, is_plain, device, strides), address

    def view(self, array: Any) -> Array:
        if (resident := self.resident(array)) is not None:
            return resident.numpy()
        plain = array.resolve_neg()
        return _layout(plain).words(plain).view(TO_NUMPY[array.dtype])

    def is_plain(self, array: Any) -> bool:
        return not array.is_neg()

    def allocator(
        self, like: Any, shape: tuple[int, ...], dtype: DType, zeroed: bool
    ) -> Callable[[], Any]:
        own = TO_TORCH[dtype.numpy]
        if zeroed or empty_strided_cpu is None or not like.is_cpu:
            make = torch.zeros if zeroed else torch.empty
            return functools.partial(make, shape, dtype=own, device=like.device)
        return functools.partial(empty_strided_cpu, shape, dense_strides(shape), own)

    def allocate_like(self, like: Any, shape: Sequence[int], dtype: DType, zeroed: bool) -> Any:
        return _allocate(like.device, shape, dtype, zeroed)

    def note_written(self, array: Any) -> None:
        # Autograd then refuses a saved tensor that a kernel has overwritten.
        increment_version(array)

    def keeper(self, array: Any) -> object:
        return array.untyped_storage()  # which `tensor.data = ...` would otherwise free

    def resident(self, array: Any) -> device_arrays.Array | None:
        if array.is_cpu:
            return None
        plain, device = array.resolve_neg(), _device_of("tensor", array)
        _wait_for_pytorch(plain)
        return device_arrays.borrowed(device, _layout(plain), TO_NUMPY[array.dtype], plain)

    def current_stream(self, array: Any) -> Callable[[], int] | None:
        return functools.partial(raw_stream, array.get_device()) if array.is_cuda else None

    def duplicate(self, array: Any, shape: Sequence[int]) -> Any:
        return array.detach().expand(shape).clone(memory_format=torch.contiguous_format)

    def restore(self, array: Any, duplicate: Any) -> None:
        array.detach().copy_(duplicate)


def _allocate(device: Any, shape: Sequence[int], dtype: DType, zeroed: bool) -> torch.Tensor:
    make = torch.zeros if zeroed else torch.empty
    try:
        return make(shape, dtype=TO_TORCH[dtype.numpy], device=device)
    except (RuntimeError, TypeError) as error:  # a size over 64 bits is a TypeError
        raise MemoryError(str(error)) from None


TORCH = TorchAdapter()
