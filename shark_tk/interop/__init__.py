"""Other libraries' arrays: `tk.asarray`, and a package for each library that needs one."""

from __future__ import annotations

from typing import Any

import numpy as np

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes
from shark_tk.jit.arguments import as_argument, has_dlpack
from shark_tk.runtime.arrays import device_arrays
from shark_tk.runtime.arrays.device_arrays import Array, ArraySpec
from shark_tk.runtime.devices.device import CPU, Device


def asarray(array: Any, device: Device | str | None = None, copy: bool | None = True) -> Array:
    """A `tk.Array` with these values.

    Args:
        array: An array with DLPack, such as NumPy's or PyTorch's, or a list or a number.
        device: Where to put it. By default, where the values are.
        copy: If False, it shares their memory or raises. If None, it shares it if it can.

    Example:
        >>> x = np.zeros(2)
        >>> shared = tk.asarray(x, copy=False)
        >>> x[0] = 5
        >>> shared.numpy()
        array([5., 0.])
    """
    if copy not in (True, False, None):
        raise BadTypeError(f"`copy` must be True, False or None, but got {copy!r}")
    copy = None if copy is None else bool(copy)
    if isinstance(array, list | tuple | range | int | float | complex | np.generic):
        if copy is False:
            raise BadValueError(f"a {type(array).__name__} has no memory to share")
        try:
            array = np.array(array)
        except ValueError as error:
            raise BadValueError(f"`array` is not an array: {error}") from None
    elif not (isinstance(array, np.ndarray) or has_dlpack(array)):
        raise BadTypeError(
            f"tk.asarray takes an array with DLPack, a list or a number, but got "
            f"{type(array).__name__}. Convert it with `np.asarray` first."
        )
    array, adapter = as_argument("array", array)
    spec = ArraySpec(*adapter.inspect("array", array)[0])
    if spec.dtype not in dtypes.OF_NUMPY:
        raise BadTypeError(f"`array` has dtype {spec.dtype}, which kernels do not support")
    home = spec.device or CPU
    device = home if device is None else Device(device)
    if not copy and device is home and adapter.is_plain(array):
        resident = adapter.resident(array)
        return device_arrays.shared(adapter.view(array)) if resident is None else resident
    if copy is False:
        if device is not CPU:
            device._require()
        why = f"it is on {home}, not {device}" if device is not home else "it is not stored plainly"
        raise BadValueError(f"`array` cannot be shared, because {why}. Pass `copy=True`.")
    return device_arrays.copied(adapter.view(array), device)
