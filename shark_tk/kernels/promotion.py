"""The dtype of a result whose operands have several: PyTorch's promotion, and its autocast.

A kernel reads each operand in its own dtype, but must declare those of its outputs and scalars. So
a function has a *variant* of its kernel for each dtype that it can give, under that dtype's name.
The variant under None gives the first operand's dtype, and its scalars are f32.

Dtypes go by their names, which NumPy and PyTorch share and `torch.compile` can trace.
"""

import functools
import sys
from typing import Any

import numpy as np

import shark_tk.lang as tkl
from shark_tk.kernels.operation import DTypeError, wait_for_stream

FLOATS = {"float16": tkl.f16, "bfloat16": tkl.bf16, "float32": tkl.f32, "float64": tkl.f64}
WIDE_FLOATS = "float32", "float64"
INTEGERS = {"uint8": tkl.u8, "int8": tkl.i8, "int16": tkl.i16, "int32": tkl.i32, "int64": tkl.i64}
_FIRST = tkl.DTypeVar("T")  # every kernel calls the dtype of its first operand T
_ORDER = ("bool", *INTEGERS, *FLOATS)


def variant_dtypes(variant: str | None) -> tuple[Any, Any]:
    """The dtypes of a variant's outputs, and of its scalars and statistics."""
    result = _FIRST if variant is None else (FLOATS | INTEGERS)[variant]
    return result, tkl.f64 if variant == "float64" else tkl.f32


def operator_name(stem: str, variant: str | None) -> str:
    return stem if variant is None else f"{stem}_{variant_dtypes(variant)[0]}"


def own_variant(array: Any) -> str | None:
    """The variant whose result has the dtype of `array`, its first operand."""
    # A size is quicker to read than a name. A kernel refuses the other dtypes of this size.
    return "float64" if getattr(getattr(array, "dtype", None), "itemsize", 0) == 8 else None


def variant_for(first: Any, dtype: str) -> str | None:
    """The variant that gives `dtype` from this first operand."""
    return None if dtype == dtype_name(first) and dtype != "float64" else dtype


def dtype_name(array: Any) -> str:
    """The name of an array's dtype, or "" for None and anything else that has no dtype."""
    dtype = getattr(array, "dtype", "")
    return _numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds over this


def dtypes_differ(first: Any, second: Any) -> bool:
    """Whether both are arrays, of different dtypes."""
    one, other = getattr(first, "dtype", None), getattr(second, "dtype", None)
    if one is other or one is None or other is None:
        return False
    return dtype_name(first) != dtype_name(second)


def promoted(*arrays: Any) -> str:
    """As `torch.promote_types`: any float outranks every integer, unlike in NumPy."""
    names = [name for name in map(dtype_name, arrays) if name]
    if any(name in FLOATS for name in names):
        names = [name for name in names if name in FLOATS]
    if not all(name in _ORDER for name in names):
        raise DTypeError(f"{' and '.join(names)} have no common dtype. Convert them to one.")
    widest = _ORDER[max(_ORDER.index(name) for name in names)]
    if widest == "bfloat16" and "float16" in names:
        return "float32"
    return "int16" if widest == "int8" and "uint8" in names else widest


def can_cast(source: str, target: str) -> bool:
    """As `torch.can_cast`, for the dtypes that a variant can give."""
    return target in FLOATS or (target in INTEGERS and source in ("bool", *INTEGERS))


def autocast(*arrays: Any, out: Any) -> tuple[Any, ...] | None:
    """The operands as autocast hands them to a product, or None if it does not apply.

    PyTorch ignores autocast for a call with `out=`. Here it holds if `out` has autocast's dtype.
    """
    device = _autocast_device(arrays[0])
    if device is None:
        return None
    torch = sys.modules["torch"]
    dtype = torch.get_autocast_dtype(device)
    if out is not None and getattr(out, "dtype", None) != dtype:
        return None
    wait_for_stream()
    return tuple(
        x.to(dtype) if isinstance(x, torch.Tensor) and dtype_name(x) in FLOATS else x
        for x in arrays
    )


def is_norm_widened(x: Any, dtype: str, out: Any) -> bool:
    """Whether autocast gives f32 for a norm of this dtype. It does on CUDA, but not on a CPU."""
    is_narrow = dtype in ("float16", "bfloat16")
    return is_narrow and _autocast_device(x) == "cuda" and dtype_name(out) in ("", "float32")


def _autocast_device(array: Any) -> str | None:
    """The kind of device that a tensor is on, if autocast is enabled there."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    device: str = array.device.type
    return device if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) else None
