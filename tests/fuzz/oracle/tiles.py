"""Tiles: their dtypes, conversions and operators."""

import functools

import ml_dtypes
import numpy as np

BOOL, INDEX, F32, F64 = map(np.dtype, (bool, np.int64, np.float32, np.float64))


def is_float(dtype):
    return "float" in dtype.name


def computed_in(dtype):
    return F32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def extremes(dtype):
    """The lowest and the highest value, infinities included."""
    if dtype == BOOL:
        return False, True
    if not is_float(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    highest = 448 if dtype == ml_dtypes.float8_e4m3fn else np.inf
    return -highest, highest


def promoted(a, b):
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    if not is_float(a):
        return np.promote_types(a, b)
    return F32 if a != b and a.itemsize == b.itemsize else max(a, b, key=lambda x: x.itemsize)


def result_dtype(*operands):
    typed = [x.dtype for x in operands if isinstance(x, Tile)]
    dtype = functools.reduce(promoted, typed, BOOL)
    if any(type(x) is float for x in operands) and not is_float(dtype):
        return F32
    return INDEX if any(type(x) is int for x in operands) and dtype == BOOL else dtype


def converted(x, dtype):
    """The elements of a tile or a literal, as an array of the dtype."""
    if not isinstance(x, Tile):
        return np.array(x).astype(dtype)
    if dtype == F64 and x.in_f64 is not None:
        return x.in_f64
    array = x.array.astype(computed_in(x.dtype))
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return array.astype(dtype)
    least, greatest = extremes(dtype)
    array = np.nan_to_num(array.astype(F64))
    result = np.clip(array, least, greatest).astype(dtype)
    return np.where(array >= greatest, dtype.type(greatest), result)


def compute(function, operands, dtype):
    """Calls a NumPy function on the operands, for a result of this dtype."""
    wide = computed_in(dtype)
    result = Tile(function(*(converted(x, wide) for x in operands)))
    if result.dtype == wide:
        result = Tile(converted(result, dtype))
    floats = [x for x in operands if isinstance(x, Tile) and is_float(x.dtype)]
    if result.dtype == F32 and all(x.in_f64 is not None for x in floats):
        result.in_f64 = np.asarray(function(*(converted(x, F64) for x in operands)))
    return result


def elementwise(function, *, gives_floats=False):
    def apply(*operands):
        dtype = result_dtype(*operands)
        return compute(function, operands, F32 if gives_floats and not is_float(dtype) else dtype)

    return apply


def moved(x, function):
    """Rearranges the elements of a tile."""
    x = as_tile(x)
    return Tile(function(x.array), None if x.in_f64 is None else function(x.in_f64))


def as_tile(x):
    return x if isinstance(x, Tile) else compute(np.asarray, [x], result_dtype(x))


def index(number):
    return Tile(np.int64(number))


def _binary(function, **options):
    forward = elementwise(function, **options)
    return forward, lambda self, other: forward(other, self)


class Tile:
    """A symbol is an `index` scalar here. A default float also has its value `in_f64`."""

    def __init__(self, array, in_f64=None):
        self.array = np.asarray(array)
        self.in_f64 = None if in_f64 is None else np.asarray(in_f64)
        self.dtype, self.ndim = self.array.dtype, self.array.ndim

    @property
    def shape(self):
        return tuple(map(index, self.array.shape))

    @property
    def T(self):  # noqa: N802
        return moved(self, np.transpose)

    def __getitem__(self, subscript):
        from tests.fuzz.oracle.memory import read, select

        return moved(self, lambda array: read(array, select(subscript, array.shape)))

    def __bool__(self):
        return bool(self.array.item())

    def __index__(self):
        return self.array.item()

    __add__, __radd__ = _binary(np.add)
    __sub__, __rsub__ = _binary(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide, gives_floats=True)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__ = _binary(np.mod)
    __pow__, __rpow__ = _binary(np.power)
    __and__, __rand__ = _binary(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift)
    __lt__, __gt__ = _binary(np.less)
    __le__, __ge__ = _binary(np.less_equal)
    __eq__, __ne__ = elementwise(np.equal), elementwise(np.not_equal)
    __neg__, __abs__, __invert__ = map(elementwise, (np.negative, np.abs, np.invert))
