"""The exact elementwise functions, and conversions. The others are in special.py.

To add one, define it here and list it in `__all__`. A primitive also needs its row of
`FUNCTIONS` in ir/functions.py, which `operate` applies with promotion and broadcasting.
"""

from __future__ import annotations

import math
from typing import Any

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, ops
from shark_tk.ir.dtypes import DType
from shark_tk.lang.ops import shapes
from shark_tk.lang.ops.arguments import DTypeLike, as_dtype
from shark_tk.lang.symbols import Expr, algebra, as_dim, is_integer
from shark_tk.lang.tile import (
    Operand,
    Tile,
    as_operand,
    as_tile,
    cast,
    emit,
    explicit,
    keep_weak,
    operate,
    result_dtype,
    value_of,
    widen,
)
from shark_tk.lang.tracing.builder import active_builder

__all__ = [
    "abs", "bitcast", "cdiv", "ceil", "clip", "copysign", "floor", "fma", "isfinite", "isinf",
    "isnan", "maximum", "minimum", "round", "sign", "stop_gradient", "to_dtype", "trunc", "where",
]  # fmt: skip


def abs(x: Operand) -> Tile:
    """The absolute value.

    Args:
        x: A tile or a number.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.abs(x[:])
        >>> f(np.float32([-2, 3])).tolist()
        [2.0, 3.0]
    """
    return operate("abs", x)


def floor(x: Operand) -> Tile:
    """Round down, keeping the dtype.

    Args:
        x: A tile or a number. Integers are unchanged.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.floor(x[:])
        >>> f(np.float32([-1.5, 1.5])).tolist()
        [-2.0, 1.0]
    """
    tile = as_tile(x)
    return operate("floor", tile) if tile.dtype.is_float else tile


def ceil(x: Operand) -> Tile:
    """Round up, keeping the dtype.

    Args:
        x: A tile or a number. Integers are unchanged.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.ceil(x[:])
        >>> f(np.float32([-1.5, 1.5])).tolist()
        [-1.0, 2.0]
    """
    tile = as_tile(x)
    return operate("ceil", tile) if tile.dtype.is_float else tile


def isnan(x: Operand) -> Tile:
    """True where x is NaN.

    Args:
        x: A tile or a number.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2, tkl.bool]):
        ...     y[:] = tkl.isnan(x[:])
        >>> f(np.float32([1, np.nan])).tolist()
        [False, True]
    """
    return operate("ne", x, x)


def round(x: Operand) -> Tile:
    """Round to the nearest whole number, with halves going to the even one. It keeps the dtype.

    Args:
        x: A tile or a number. Integers are unchanged.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.round(x[:])
        >>> f(np.float32([0.5, 1.5])).tolist()
        [0.0, 2.0]
    """
    tile = as_tile(x)
    return operate("round", tile) if tile.dtype.is_float else tile


def trunc(x: Operand) -> Tile:
    """Round toward zero, keeping the dtype.

    Args:
        x: A tile or a number. Integers are unchanged.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.trunc(x[:])
        >>> f(np.float32([-1.5, 1.5])).tolist()
        [-1.0, 1.0]
    """
    tile = as_tile(x)
    return operate("trunc", tile) if tile.dtype.is_float else tile


def sign(x: Operand) -> Tile:
    """-1, 0 or 1, in the dtype of x. NaN stays NaN.

    Args:
        x: A tile or a number.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.sign(x[:])
        >>> f(np.float32([-3, 0])).tolist()
        [-1.0, 0.0]
    """
    tile = as_tile(x)
    if tile.dtype.kind in ("bool", "unsigned"):
        return cast(tile != 0, tile.dtype)
    return where(tile > 0, 1, where(tile < 0, -1, abs(tile)))


def copysign(a: Operand, b: Operand) -> Tile:
    """The magnitude of a, with the sign of b.

    Args:
        a, b: Tiles or numbers, which broadcast together. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.copysign(2, x[:])
        >>> f(np.float32([-0.0, 3])).tolist()
        [-2.0, 2.0]
    """
    return operate("copysign", a, b)


def stop_gradient(x: Operand) -> Operand:
    """The same values, which a derived backward takes to be constants.

    Args:
        x: A tile or a number.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = x[:] * tkl.stop_gradient(x[:])
        >>> tk.vjp(f)(np.float32([2, 3]), np.float32([1, 1])).tolist()
        [2.0, 3.0]
    """
    operand = as_operand(x)
    is_float_tile = isinstance(operand, Tile) and operand.dtype.is_float
    return operate("stop_gradient", operand) if is_float_tile else x


def isinf(x: Operand) -> Tile:
    """True where x is infinite.

    Args:
        x: A tile or a number.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2, tkl.bool]):
        ...     y[:] = tkl.isinf(x[:])
        >>> f(np.float32([1, -np.inf])).tolist()
        [False, True]
    """
    return operate("eq", _magnitude(x), math.inf)


def isfinite(x: Operand) -> Tile:
    """True where x is neither infinite nor NaN.

    Args:
        x: A tile or a number.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2, tkl.bool]):
        ...     y[:] = tkl.isfinite(x[:])
        >>> f(np.float32([1, np.nan])).tolist()
        [True, False]
    """
    return operate("lt", _magnitude(x), math.inf)


def _magnitude(x: Operand) -> Tile:
    """In a dtype that has an infinity."""
    tile = as_tile(x)
    return abs(cast(tile, dtypes.f64 if tile.dtype is dtypes.f64 else dtypes.f32))


def minimum(a: Operand, b: Operand) -> Any:
    """The lesser of two values, or NaN if either is NaN.

    Args:
        a: A tile, an expression or a number.
        b: Another, which broadcasts with `a`.

    Returns:
        A tile. Expressions and ints give an expression, which can be an extent or a grid axis.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.minimum(x[:], 0)
        >>> f(np.float32([-1, 2])).tolist()
        [-1.0, 0.0]
    """
    return _symbolic_or_traced("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Any:
    """The greater of two values, or NaN if either is NaN.

    Args:
        a: A tile, an expression or a number.
        b: Another, which broadcasts with `a`.

    Returns:
        A tile. Expressions and ints give an expression, which can be an extent or a grid axis.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.maximum(x[:], 0)
        >>> f(np.float32([-1, 2])).tolist()
        [0.0, 2.0]
    """
    return _symbolic_or_traced("maximum", a, b)


def _symbolic_or_traced(name: str, a: Operand, b: Operand, tie: float | None = None) -> Any:
    is_symbolic = isinstance(a, Expr) or isinstance(b, Expr) or not active_builder()
    result = algebra(name, a, b) if is_symbolic else None
    return operate(name, a, b, tie=tie) if result is None else result


def clip(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Tile:
    """Limit x to the interval [low, high].

    Args:
        x: A tile or a number.
        low: The least result, or None for no lower bound.
        high: The greatest result, or None for no upper bound.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.clip(x[:], 0, 1)
        >>> f(np.float32([-3, 0.5])).tolist()
        [0.0, 0.5]
    """
    x = x if low is None else _symbolic_or_traced("maximum", x, low, tie=1)
    return as_tile(x if high is None else _symbolic_or_traced("minimum", x, high, tie=1))


def fma(a: Operand, b: Operand, c: Operand) -> Tile:
    """a * b + c, rounded once.

    Args:
        a: The first factor, a tile or a number.
        b: The second factor.
        c: The addend. All three broadcast together.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.fma(x[:], x[:], 1)
        >>> f(np.float32([2, 3])).tolist()
        [5.0, 10.0]
    """
    operands = [as_operand(x) for x in (a, b, c)]
    dtype = result_dtype(operands)
    if dtype.is_float:
        return operate("fma", *operands)
    left, right, addend = widen(operands, dtype)
    return cast(left * right + addend, dtype)


def where(condition: Operand, a: Operand, b: Operand) -> Tile:
    """Choose between two values, element by element. Both are evaluated.

    Args:
        condition: A mask. A number that is not zero counts as true.
        a: The result where the condition holds.
        b: The result elsewhere. All three broadcast together.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.where(x[:] > 0, x[:], x[:] / 2)
        >>> f(np.float32([-1, 2])).tolist()
        [-0.5, 2.0]
    """
    operands = [as_operand(a), as_operand(b)]
    dtype = result_dtype(operands)
    chosen, other = (cast(x, dtype) for x in operands)
    return keep_weak(emit(ops.Where(), cast(condition, dtypes.bool), chosen, other), operands)


def cdiv(a: Operand, b: Operand) -> Any:
    """a / b, rounded up. It works outside a kernel too, as for the number of blocks in a grid.

    Args:
        a: The dividend, an int, an expression or a tile.
        b: The divisor.

    Returns:
        An int for ints, an expression for expressions, and a tile for tiles.

    Example:
        >>> tkl.cdiv(10, 4)
        3
        >>> tkl.cdiv(tkl.sym.N, 64)
        cdiv(N, 64)
    """
    if is_integer(a) and is_integer(b):
        if b == 0 and not active_builder():
            raise BadValueError(f"tkl.cdiv({a}, 0) divides by zero")
        return -(-int(a) // int(b)) if b else 0
    if (result := algebra("cdiv", a, b)) is not None:
        return result
    if not active_builder():
        raise BadTypeError(f"tkl.cdiv takes ints and expressions, but got {a!r} and {b!r}")
    quotient = operate("floordiv", a, b)
    return quotient + cast(operate("mod", a, b) != 0, quotient.dtype)


def to_dtype(x: Operand, dtype: DTypeLike, *, saturate: bool = False) -> Tile:
    """Convert to another dtype.

    A conversion to a float rounds to nearest even. From a float to an integer, it truncates and
    saturates, and NaN gives 0.

    Args:
        x: A tile or a number.
        dtype: The dtype of the result.
        saturate: Whether to clamp to its finite range first, so that nothing overflows or wraps.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2, tkl.i8]):
        ...     y[:] = tkl.to_dtype(x[:], tkl.i8)
        >>> f(np.float32([-1.9, 300])).tolist()
        [-1, 127]
    """
    target = as_dtype(dtype)
    return explicit(cast(_clamped_to(target, as_tile(x)) if saturate else x, target))


def _clamped_to(target: DType, tile: Tile) -> Tile:
    if target.is_float and tile.dtype.is_float:
        limit = dtypes.FLOAT_FORMATS[target].largest
        wide = dtypes.f64 if dtypes.f64 in (target, tile.dtype) else dtypes.f32
        return clip(cast(tile, wide), -limit, limit)
    if not tile.dtype.is_integer or target is dtypes.bool:  # a float saturates as it is
        return tile
    largest = int(dtypes.FLOAT_FORMATS[target].largest) if target.is_float else 0
    low, high = (-largest, largest) if largest else dtypes.integer_range(target)
    least, greatest = dtypes.integer_range(tile.dtype)
    return clip(tile, max(low, least), min(high, greatest))


def bitcast(x: Operand, dtype: DTypeLike) -> Tile:
    """Reinterpret the bits as another dtype.

    Where the widths differ, the last extent scales, as in NumPy's `view` on a little-endian
    machine. So an i8 tile of n gives an i4 tile of 2n, low halves first.

    Args:
        x: A tile or a number. It cannot be a bool.
        dtype: The dtype of the result.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[1, tkl.i8], y: tkl.OutputBuffer[2, tkl.i8]):
        ...     y[:] = tkl.bitcast(x[:], tkl.i4)
        >>> f(np.int8([0x21])).tolist()
        [1, 2]
    """
    tile, target = as_tile(x), as_dtype(dtype)
    if tile.dtype is target:
        return explicit(tile)
    if dtypes.bool in (tile.dtype, target):
        raise BadTypeError(f"cannot bitcast {tile.dtype} to {target}. Use tkl.to_dtype for bools.")
    if tile.dtype.bits == target.bits == 4:  # each is held in a byte, extended by its own sign
        return to_dtype(tile, target)
    if tile.dtype.bits == target.bits:
        return emit(ops.Bitcast(target), tile)
    if not tile.ndim:
        raise BadValueError(f"cannot bitcast a scalar {tile.dtype} to {target}: the widths differ")
    bits = bitcast(tile, dtypes.SIGNED[tile.dtype.bits])
    if target.bits > tile.dtype.bits:
        return bitcast(_join(bits, dtypes.SIGNED[target.bits]), target)
    return bitcast(
        _split(bits, target if target.is_integer else dtypes.SIGNED[target.bits]), target
    )


def _split(wide: Tile, narrow: DType) -> Tile:
    """It shifts in 32 bits or more, since machines shift each lane by its own count only there."""
    parts, unsigned = wide.dtype.bits // narrow.bits, dtypes.UNSIGNED[max(wide.dtype.bits, 32)]
    words = cast(bitcast(wide, dtypes.UNSIGNED[wide.dtype.bits]), unsigned)
    pieces = cast(words[..., None] >> cast(shapes.arange(parts) * narrow.bits, unsigned), narrow)
    return shapes.reshape(pieces, (*wide.shape[:-1], wide.shape[-1] * parts))


def _join(narrow: Tile, wide: DType) -> Tile:
    width = narrow.dtype.bits
    parts = wide.bits // width
    *leading, last = narrow.shape
    if as_dim(last % parts) != 0:
        raise BadValueError(
            f"cannot bitcast {value_of(narrow).type} to {wide}: the last extent must be a "
            f"multiple of {parts}"
        )
    groups = cast(shapes.reshape(narrow, (*leading, last // parts, parts)), wide)
    result = cast(0, wide)
    for part in range(parts):
        result = result | (groups[..., part] & (1 << width) - 1) << part * width
    return result
