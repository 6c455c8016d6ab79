"""The table of element types, how they promote, and how values convert between them.

A new dtype is one row of the table, and its export from `shark_tk.lang`.
"""

from __future__ import annotations

import builtins
import enum
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shark_tk.errors import BadTypeError

Array: TypeAlias = NDArray[Any]
Number: TypeAlias = builtins.bool | int | float
Category: TypeAlias = Literal["bool", "signed", "unsigned", "float"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type, such as `tkl.f32`. There is one instance of each, so compare with `is`.

    Attributes:
        name: Its name in `shark_tk.lang`.
        kind: "bool", "signed", "unsigned" or "float".
        bits: The width of a value. A bool has 1.
        numpy: The NumPy dtype that holds the same values.

    Example:
        >>> tkl.bf16.kind, tkl.bf16.bits, tkl.f32.numpy
        ('float', 16, dtype('float32'))
    """

    name: str
    kind: Category
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # pickles and copies as the module-level singleton

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes in an array.

        Example:
            >>> tkl.f16.itemsize, tkl.bool.itemsize
            (2, 1)
        """
        return self.numpy.itemsize

    @property
    def is_float(self) -> builtins.bool:
        """Whether this is a floating-point type.

        Example:
            >>> tkl.bf16.is_float, tkl.i32.is_float
            (True, False)
        """
        return self.kind == "float"

    @property
    def is_integer(self) -> builtins.bool:
        """Whether this is a signed or unsigned integer type. A bool is neither.

        Example:
            >>> tkl.u8.is_integer, tkl.bool.is_integer
            (True, False)
        """
        return self.kind in ("signed", "unsigned")


class Encoding(enum.Enum):
    """How a float format encodes the values that are not finite."""

    IEEE = enum.auto()  # the highest exponent is for infinities and NaNs
    FN = enum.auto()  # there is no infinity, and the highest magnitude is NaN
    FNUZ = enum.auto()  # there is no infinity, and NaN takes the place of -0.0


class FloatFormat(NamedTuple):
    """The bits of a float: a sign, then the exponent, then the mantissa."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    encoding: Encoding
    nan: int  # the bits of the NaN that a conversion gives, apart from its sign

    @property
    def has_infinity(self) -> builtins.bool:
        return self.encoding is Encoding.IEEE

    @property
    def overflow(self) -> int:
        """The bits that follow the largest finite value: infinity, or NaN if there is none."""
        infinity = ((1 << self.exponent_bits) - 1) << self.mantissa_bits
        return infinity if self.has_infinity else self.nan

    @property
    def largest(self) -> float:
        """The largest finite value."""
        exponent, mantissa = divmod(self.overflow - 1, 1 << self.mantissa_bits)
        return (1 + mantissa / (1 << self.mantissa_bits)) * 2.0 ** (exponent - self.bias)


# The columns of the table. They are not fields of DType, because all of those are public.
MLIR_NAMES: dict[DType, str] = {}  # of an array's elements. MLIR's integers have no sign.
DLPACK_CODES: dict[DType, int] = {}  # DLDataTypeCode
FLOAT_FORMATS: dict[DType, FloatFormat] = {}


def _row(name: str, kind: Category, bits: int, numpy: Any, mlir: str, dlpack: int) -> DType:
    dtype = DType(name, kind, bits, np.dtype(numpy))
    MLIR_NAMES[dtype], DLPACK_CODES[dtype] = mlir, dlpack
    return dtype


def _float_row(name: str, numpy: Any, mlir: str, dlpack: int, format: FloatFormat) -> DType:
    bits = 1 + format.exponent_bits + format.mantissa_bits
    dtype = _row(name, "float", bits, numpy, mlir, dlpack)
    FLOAT_FORMATS[dtype] = format
    return dtype


bool = _row("bool", "bool", 1, np.bool_, "i1", 6)
i4 = _row("i4", "signed", 4, ml_dtypes.int4, "i8", 0)
i8 = _row("i8", "signed", 8, np.int8, "i8", 0)
i16 = _row("i16", "signed", 16, np.int16, "i16", 0)
i32 = _row("i32", "signed", 32, np.int32, "i32", 0)
i64 = _row("i64", "signed", 64, np.int64, "i64", 0)
index = _row("index", "signed", 64, np.int64, "i64", 0)
u4 = _row("u4", "unsigned", 4, ml_dtypes.uint4, "i8", 1)
u8 = _row("u8", "unsigned", 8, np.uint8, "i8", 1)
u16 = _row("u16", "unsigned", 16, np.uint16, "i16", 1)
u32 = _row("u32", "unsigned", 32, np.uint32, "i32", 1)
u64 = _row("u64", "unsigned", 64, np.uint64, "i64", 1)
f8e4m3fn = _float_row(
    "f8e4m3fn", ml_dtypes.float8_e4m3fn, "f8E4M3FN", 10, FloatFormat(4, 3, 7, Encoding.FN, nan=0x7F)
)
f8e5m2 = _float_row(
    "f8e5m2", ml_dtypes.float8_e5m2, "f8E5M2", 12, FloatFormat(5, 2, 15, Encoding.IEEE, nan=0x7F)
)
f16 = _float_row("f16", np.float16, "f16", 2, FloatFormat(5, 10, 15, Encoding.IEEE, nan=0x7E00))
bf16 = _float_row(
    "bf16", ml_dtypes.bfloat16, "bf16", 4, FloatFormat(8, 7, 127, Encoding.IEEE, nan=0x7FC0)
)
f32 = _float_row(
    "f32", np.float32, "f32", 2, FloatFormat(8, 23, 127, Encoding.IEEE, nan=0x7FC << 20)
)
f64 = _float_row(
    "f64", np.float64, "f64", 2, FloatFormat(11, 52, 1023, Encoding.IEEE, nan=0x7FF8 << 48)
)

ALL = tuple(MLIR_NAMES)
SIGNED = {x.bits: x for x in ALL if x.kind == "signed" and x is not index}
UNSIGNED = {x.bits: x for x in ALL if x.kind == "unsigned"}
TILE_ONLY = i4, u4  # no array or scalar has these
# The dtype of an array. int64 maps to i64, though `index` buffers take it too.
OF_NUMPY = {x.numpy: x for x in ALL if x not in (*TILE_ONLY, index)}


def find(dtype: object) -> DType | None:
    """Our dtype for one of ours, NumPy's or PyTorch's. None for anything else."""
    if isinstance(dtype, DType):
        return dtype
    name = None
    if (type(dtype).__module__, type(dtype).__name__) == ("torch", "dtype"):
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype):
        name = dtype.name
    elif isinstance(dtype, type):
        return next((x for x in ALL if x.numpy.type is dtype), None)
    return next((x for x in ALL if x.numpy.name == name), None)


def is_native_to_numpy(dtype: DType) -> builtins.bool:
    """False for the dtypes that come from ml_dtypes, which a .npy file cannot name."""
    return dtype.numpy.type.__module__ == "numpy"


def is_narrow_float(dtype: DType) -> builtins.bool:
    return dtype.is_float and dtype.bits < 32


def arithmetic_dtype(dtype: DType) -> DType:
    """The type that operations on `dtype` compute in, before rounding or wrapping back."""
    if is_narrow_float(dtype):
        return f32
    return i8 if dtype is i4 else u8 if dtype is u4 else dtype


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


def value_range(dtype: DType) -> tuple[Number, Number]:
    """The least and greatest values of any type, infinities included."""
    if not dtype.is_float:
        return integer_range(dtype)
    format = FLOAT_FORMATS[dtype]
    greatest = math.inf if format.has_infinity else format.largest
    return -greatest, greatest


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
        return f32 if a.is_float else index  # two floats of one width, or i64 and index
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
    source = OF_NUMPY.get(array.dtype) or next(x for x in TILE_ONLY if x.numpy == array.dtype)
    with np.errstate(all="ignore"):
        array = array.astype(arithmetic_dtype(source).numpy, copy=False)
        if dtype is bool:
            return np.asarray(array != 0)
        if source.is_float and dtype.is_integer:
            array = _saturate(array.astype(np.float64), dtype)
        if dtype in TILE_ONLY:
            array = np.asarray(array.astype(arithmetic_dtype(dtype).numpy) << 4 >> 4)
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
