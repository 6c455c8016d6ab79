"""The math functions, which are within 4 ulp and give floats."""

from __future__ import annotations

from shark_tk.ir import dtypes
from shark_tk.lang.tile import Operand, Tile, as_tile, cast, operate, widen

__all__ = [
    "acos",
    "asin",
    "atan",
    "atan2",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "hypot",
    "log",
    "log1p",
    "log2",
    "log10",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]  # fmt: skip


def exp(x: Operand) -> Tile:
    """e to the power x.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.exp(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [1.0, 2.718...]
    """
    return operate("exp", x)


def exp2(x: Operand) -> Tile:
    """2 to the power x. Exact on integers.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.exp2(x[:])
        >>> f(np.float32([-1, 3])).tolist()
        [0.5, 8.0]
    """
    return operate("exp2", x)


def log(x: Operand) -> Tile:
    """The natural logarithm.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.log(x[:])
        >>> f(np.float32([1, 2])).tolist()
        [0.0, 0.693...]
    """
    return operate("log", x)


def log2(x: Operand) -> Tile:
    """The logarithm to base 2.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.log2(x[:])
        >>> f(np.float32([1, 8])).tolist()
        [0.0, 3.0]
    """
    return operate("log2", x)


def log1p(x: Operand) -> Tile:
    """log(1 + x), accurate for small x.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.log1p(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 0.693...]
    """
    return operate("log1p", x)


def sqrt(x: Operand) -> Tile:
    """The square root.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.sqrt(x[:])
        >>> f(np.float32([4, 9])).tolist()
        [2.0, 3.0]
    """
    return operate("sqrt", x)


def rsqrt(x: Operand) -> Tile:
    """1 / sqrt(x).

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.rsqrt(x[:])
        >>> f(np.float32([1, 4])).tolist()
        [1.0, 0.5]
    """
    return operate("rsqrt", x)


def sin(x: Operand) -> Tile:
    """The sine. For |x| beyond 1e5, it promises only a result in [-1, 1].

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.sin(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 0.841...]
    """
    return operate("sin", x)


def cos(x: Operand) -> Tile:
    """The cosine. For |x| beyond 1e5, it promises only a result in [-1, 1].

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.cos(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [1.0, 0.540...]
    """
    return operate("cos", x)


def tanh(x: Operand) -> Tile:
    """The hyperbolic tangent.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.tanh(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 0.761...]
    """
    return operate("tanh", x)


def erf(x: Operand) -> Tile:
    """The error function.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.erf(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 0.842...]
    """
    return operate("erf", x)


def sigmoid(x: Operand) -> Tile:
    """1 / (1 + exp(-x)).

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.sigmoid(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.5, 0.731...]
    """
    tile = as_tile(x)
    dtype = tile.dtype if tile.dtype.is_float else dtypes.f32
    (wide,) = widen([tile], dtype)
    return cast(1 / (1 + exp(-wide)), dtype)


def expm1(x: Operand) -> Tile:
    """exp(x) - 1, accurate for small x.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.expm1(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 1.718...]
    """
    return operate("expm1", x)


def log10(x: Operand) -> Tile:
    """The logarithm to base 10.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.log10(x[:])
        >>> f(np.float32([1, 1000])).tolist()
        [0.0, 3.0]
    """
    return operate("log10", x)


def cbrt(x: Operand) -> Tile:
    """The cube root.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.cbrt(x[:])
        >>> f(np.float32([-8, 27])).tolist()
        [-2.0, 3.0]
    """
    return operate("cbrt", x)


def hypot(a: Operand, b: Operand) -> Tile:
    """The root of a * a + b * b, with no overflow on the way.

    Args:
        a, b: Tiles or numbers, which broadcast together. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.hypot(x[:], 4)
        >>> f(np.float32([0, 3])).tolist()
        [4.0, 5.0]
    """
    return operate("hypot", a, b)


def tan(x: Operand) -> Tile:
    """The tangent. It is accurate for |x| up to 1e5.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.tan(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 1.557...]
    """
    return operate("tan", x)


def asin(x: Operand) -> Tile:
    """The inverse sine, from -pi / 2 to pi / 2.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.asin(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 1.570...]
    """
    return operate("asin", x)


def acos(x: Operand) -> Tile:
    """The inverse cosine, from 0 to pi.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.acos(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [1.570..., 0.0]
    """
    return operate("acos", x)


def atan(x: Operand) -> Tile:
    """The inverse tangent, from -pi / 2 to pi / 2.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.atan(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 0.785...]
    """
    return operate("atan", x)


def atan2(y: Operand, x: Operand) -> Tile:
    """The angle of the point (x, y), from -pi to pi.

    Args:
        y, x: Tiles or numbers, which broadcast together. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.atan2(x[:], -1)
        >>> f(np.float32([0, 1])).tolist()
        [3.141..., 2.356...]
    """
    return operate("atan2", y, x)


def sinh(x: Operand) -> Tile:
    """The hyperbolic sine.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.sinh(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [0.0, 1.175...]
    """
    return operate("sinh", x)


def cosh(x: Operand) -> Tile:
    """The hyperbolic cosine.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.cosh(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [1.0, 1.543...]
    """
    return operate("cosh", x)


def erfc(x: Operand) -> Tile:
    """1 - erf(x), accurate for large x.

    Args:
        x: A tile or a number. Integers give f32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.erfc(x[:])
        >>> f(np.float32([0, 1])).tolist()
        [1.0, 0.157...]
    """
    return operate("erfc", x)
