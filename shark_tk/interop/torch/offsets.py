"""Finds where PyTorch keeps a tensor's fields. To ask it for them would double a small launch.

No offset is assumed: each must be the one place at which some tensors, made to differ, have the
expected words.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from shark_tk.native.repeat import INLINE_DIMS, TensorOffsets

# No release has smaller objects than these.
_TENSOR_IMPL_BYTES, _STORAGE_IMPL_BYTES, _VERSION_COUNTER_BYTES = 176, 64, 24
_DATA_POINTER_BYTES, _FLAG_BYTES = 40, 6  # a storage's pointer and size, and the flags after them


def tensor_offsets() -> TensorOffsets | None:
    """None if this PyTorch is laid out in some other way."""
    offsets = TensorOffsets()
    try:
        for find in _find_state, _find_dims, _find_type, _find_data:
            find(offsets)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return offsets


def _find_state(offsets: TensorOffsets) -> None:
    with torch.inference_mode():
        frozen = _empty(2)
    with torch.inference_mode(False), torch.enable_grad():
        plain, leaf = _empty(2), _empty(2, requires_grad=True)
        negated = torch._neg_view(plain)
        torch.autograd.graph.increment_version([plain] * 37)
    tensors = plain, leaf, negated, frozen
    insides = tuple(x._cdata for x in tensors)
    keys = tuple(torch._C._dispatch_keys(x).raw_repr() for x in tensors)
    size = torch.Tensor.__basicsize__
    offsets.implementation = _find(size, lambda *x: x == insides, *map(id, tensors))
    # The keys are the last field, which is a word further on in older releases.
    last = _TENSOR_IMPL_BYTES - 8
    at_end = (n for n in (last, last + 8) if tuple(_word(x + n) for x in insides) == keys)
    offsets.dispatch_keys = next(at_end, 0) or _in_tensors(lambda *x: x == keys, *tensors)
    offsets.autograd = _in_tensors(lambda a, b, c, d: b and c and not (a or d), *tensors)
    counter = _in_tensors(lambda a, b, c, d: a == c != b and a and b and not d, *tensors)
    versions = [_word(x + counter) for x in insides[:2]]
    offsets.version_counter, offsets.version = (
        counter,
        _find(_VERSION_COUNTER_BYTES, lambda *x: x == (37, 0), *versions, word=ctypes.c_uint32),
    )


def _find_dims(offsets: TensorOffsets) -> None:
    """The rank precedes the sizes and strides, or a pointer to them if they are many."""
    few, many = _empty(7, 11, 13).mT, _empty(2, 3, 4, 5, 8, 9).mT
    offsets.rank = _in_tensors(lambda *x: x == (3, 6), few, many)
    inline, pointer = (x._cdata + offsets.rank + 8 for x in (few, many))
    _require(_words(inline, 3) == few.shape and _words(inline + 8 * INLINE_DIMS, 3) == few.stride())
    _require(_words(_word(pointer), 12) == (*many.shape, *many.stride()))


def _find_type(offsets: TensorOffsets) -> None:
    """Four bytes hold the dtype's number in two, and then the device's type and its index."""
    tensors = _empty(1), _empty(1, dtype=torch.int32), _empty(1, device="meta")
    expected = 0xFF00_0006, 0xFF00_0003, 0xFF0E_0006
    offsets.type = _in_tensors(lambda *x: x == expected, *tensors, word=ctypes.c_uint32)


def _find_data(offsets: TensorOffsets) -> None:
    whole, shared = _empty(99), torch._lazy_clone(_empty(99))
    tensors = whole[41:43], whole[59:61]
    offsets.first_element = _in_tensors(lambda *x: x == (41, 59), *tensors)
    storages = whole.untyped_storage()._cdata, shared.untyped_storage()._cdata
    offsets.storage = _in_tensors(lambda *x: x == storages, whole, shared)
    places = range(0, _STORAGE_IMPL_BYTES, 8)
    offsets.data = min(n for n in places if _word(storages[0] + n) == whole.data_ptr())
    # One flag is set both for copy-on-write memory and for a pointer that must not be given out.
    forbidden = _empty(99)
    torch._C._set_throw_on_mutable_data_ptr(forbidden)
    flags = (x.untyped_storage()._cdata + offsets.data for x in (whole, shared, forbidden))
    bases = [start + _DATA_POINTER_BYTES for start in flags]
    found = _find(_FLAG_BYTES, lambda *x: x == (0, 1, 1), *bases, word=ctypes.c_uint8)
    offsets.is_guarded = offsets.data + _DATA_POINTER_BYTES + found


def _empty(*shape: int, **options: Any) -> torch.Tensor:
    return torch.empty(shape, **{"dtype": torch.float32, "device": "cpu", **options})


def _in_tensors(holds: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> int:
    return _find(_TENSOR_IMPL_BYTES, holds, *(x._cdata for x in tensors), **options)


def _find(size: int, holds: Callable[..., Any], *bases: int, word: Any = ctypes.c_uint64) -> int:
    places = range(0, size, ctypes.sizeof(word))
    (found,) = (n for n in places if holds(*(word.from_address(x + n).value for x in bases)))
    return found


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _words(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("PyTorch's tensors are laid out in an unknown way")
