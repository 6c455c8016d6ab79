"""Element types, how they promote, and how values convert between them."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shark_tk.errors import BadTypeError

Array: TypeAlias = NDArray[Any]
Number: TypeAlias = builtins.bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each."""

    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # pickles and copies as the module-level singleton

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> builtins.bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> builtins.bool:
        return self.kind in ("signed", "unsigned")


bool = DType("bool", "bool", 1, np.dtype(np.bool_))
i4 = DType("i4", "signed", 4, np.dtype(ml_dtypes.int4))
i8 = DType("i8", "signed", 8, np.dtype(np.int8))
i16 = DType("i16", "signed", 16, np.dtype(np.int16))
i32 = DType("i32", "signed", 32, np.dtype(np.int32))
i64 = DType("i64", "signed", 64, np.dtype(np.int64))
index = DType("index", "signed", 64, np.dtype(np.int64))
u8 = DType("u8", "unsigned", 8, np.dtype(np.uint8))
u16 = DType("u16", "unsigned", 16, np.dtype(np.uint16))
u32 = DType("u32", "unsigned", 32, np.dtype(np.uint32))
u64 = DType("u64", "unsigned", 64, np.dtype(np.uint64))
f8e4m3fn = DType("f8e4m3fn", "float", 8, np.dtype(ml_dtypes.float8_e4m3fn))
f8e5m2 = DType("f8e5m2", "float", 8, np.dtype(ml_dtypes.float8_e5m2))
f16 = DType("f16", "float", 16, np.dtype(np.float16))
bf16 = DType("bf16", "float", 16, np.dtype(ml_dtypes.bfloat16))
f32 = DType("f32", "float", 32, np.dtype(np.float32))
f64 = DType("f64", "float", 64, np.dtype(np.float64))

SIGNED = {4: i4, 8: i8, 16: i16, 32: i32, 64: i64}
UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64}
FLOATS = (f8e4m3fn, f8e5m2, f16, bf16, f32, f64)

# The dtype of an array. int64 maps to i64, though `index` buffers take it too.
OF_NUMPY = {d.numpy: d for d in (bool, i8, i16, i32, i64, *UNSIGNED.values(), *FLOATS)}


def is_narrow_float(dtype: DType) -> builtins.bool:
    return dtype.is_float and dtype.bits < 32


def arithmetic_dtype(dtype: DType) -> DType:
    """The type that operations on `dtype` compute in, before rounding or wrapping back."""
    if is_narrow_float(dtype):
        return f32
    return i8 if dtype is i4 else dtype


def carrier(dtype: DType) -> DType:
    """The type in which a scalar argument reaches a dispatch. IREE mangles narrower ones."""
    if dtype.is_float:
        return arithmetic_dtype(dtype)
    return i32 if dtype.bits <= 32 else i64


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest values of an integer or bool type."""
    if dtype.kind == "signed":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, (1 << dtype.bits) - 1


def wrap_integer(value: int, dtype: DType) -> int:
    least, _ = integer_range(dtype)
    return (value - least) % (1 << dtype.bits) + least


def promote(a: DType, b: DType) -> DType:
    """The dtype of an operation on two typed operands."""
    if a is b or b is bool:
        return a
    if a is bool:
        return b
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.bits == b.bits and a.kind == b.kind:
        return f32 if a.is_float else index  # f16 with bf16, the two fp8s; i64 with index
    if a.kind == b.kind:
        return a if a.bits > b.bits else b
    signed, unsigned = (a, b) if a.kind == "signed" else (b, a)
    if unsigned is u64:
        raise BadTypeError(f"no dtype holds both {a} and {b}. Convert one with tkl.to_dtype.")
    return signed if signed.bits > unsigned.bits else SIGNED[2 * unsigned.bits]


def convert(array: Array, dtype: DType) -> Array:
    """Convert as kernels do: floats round once to nearest even, and saturate into integers."""
    if array.dtype == dtype.numpy:
        return array
    source = i4 if array.dtype == i4.numpy else OF_NUMPY[array.dtype]
    with np.errstate(all="ignore"):
        array = array.astype(arithmetic_dtype(source).numpy, copy=False)
        if dtype is bool:
            return np.asarray(array != 0)
        if source.is_float and dtype.is_integer:
            array = _saturate(array.astype(np.float64), dtype)
        if dtype is i4:
            array = np.asarray(array.astype(np.int8) << np.int8(4) >> np.int8(4))
        if is_narrow_float(dtype) and array.dtype != np.float32:
            array = _round_to_odd_f32(_round_to_odd_f64(array))
        return array.astype(dtype.numpy)


def round_number(value: Number, dtype: DType) -> Number:
    """A Python number as the nearest value of `dtype`. Integers wrap."""
    if dtype is bool:
        return value != 0
    if dtype.is_integer and isinstance(value, int):
        return wrap_integer(int(value), dtype)
    exact = isinstance(value, int) and -(1 << 63) <= value < 1 << 64
    rounded = convert(np.array(value, None if exact else np.float64), dtype)
    return float(rounded) if dtype.is_float else int(rounded)


def _saturate(array: Array, dtype: DType) -> Array:
    least, greatest = integer_range(dtype)
    wide = arithmetic_dtype(dtype).numpy
    too_high = array >= float(greatest + 1)
    inside = np.where(too_high | np.isnan(array), 0, np.maximum(array, float(least)))
    return np.where(too_high, np.array(greatest, wide), inside.astype(wide))


def _round_to_odd_f64(array: Array) -> Array:
    """Only 64-bit integers can be inexact. Their low 11 bits are folded into the next."""
    nearest = array.astype(np.float64)
    if array.dtype.kind not in "iu" or array.itemsize < 8:
        return nearest
    odd = (array | (array & 0x7FF) + 0x7FF) >> 11 << 11
    return np.where(np.abs(nearest) < 2.0**53, nearest, odd.astype(np.float64))


def _round_to_odd_f32(array: Array) -> Array:
    """Narrow to f32 so that a second rounding gives what a single one would."""
    nearest = array.astype(np.float32)
    inexact = (nearest != array) & ~np.isnan(array)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(array)).astype(np.uint32)
    return np.asarray(toward_zero | inexact.astype(np.uint32)).view(np.float32)
