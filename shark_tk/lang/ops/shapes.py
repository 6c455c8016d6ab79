"""Making tiles, and changing their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import sympy

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.lang.ops.arguments import (
    DTypeLike,
    as_axes,
    as_axis,
    as_dtype,
    as_extent,
    as_sequence,
    as_shape,
)
from shark_tk.lang.symbols import Expr, is_integer
from shark_tk.lang.tile import (
    Operand,
    Tile,
    as_operand,
    as_tile,
    broadcast_to,
    cast,
    cast_exactly,
    emit,
    explicit,
    permute,
    result_dtype,
    value_of,
)
from shark_tk.lang.tracing.builder import current_builder

__all__ = [
    "arange", "broadcast", "broadcast_in_dim", "concatenate", "constant", "num_programs",
    "program_id", "reshape", "transpose", "zeros",
]  # fmt: skip

ShapeLike: TypeAlias = int | Expr | Sequence[int | Expr]


def program_id(axis: int) -> Tile:
    """This program's position along an axis of the grid, as an `index` scalar.

    Args:
        axis: The axis of the grid.

    Example:
        >>> @tk.gen.kernel(3)
        ... def f(y: tkl.OutputBuffer[3, tkl.i64]):
        ...     i = tkl.program_id(0)
        ...     y[i] = 10 * i
        >>> f().tolist()
        [0, 10, 20]
    """
    return emit(ops.ProgramId(as_axis(axis, len(current_builder().grid), "the grid")))


def num_programs(axis: int) -> Expr:
    """The length of an axis of the grid, as an expression.

    Args:
        axis: The axis of the grid.

    Example:
        >>> @tk.gen.kernel(3)
        ... def f(y: tkl.OutputBuffer[3, tkl.i64]):
        ...     y[tkl.program_id(0)] = tkl.num_programs(0)
        >>> f().tolist()
        [3, 3, 3]
    """
    grid = current_builder().grid
    return Expr(grid[as_axis(axis, len(grid), "the grid")])


def constant(shape: ShapeLike, dtype: DTypeLike, value: Operand) -> Tile:
    """A tile filled with one value.

    Args:
        shape: The extents, each an int or an expression.
        dtype: The dtype of the result.
        value: A number that the dtype can hold, or a scalar tile.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.constant((2,), tkl.f32, 1.5)
        >>> f().tolist()
        [1.5, 1.5]
    """
    target, operand = as_dtype(dtype), as_operand(value)
    if isinstance(operand, Tile) and operand.ndim:
        raise BadValueError(f"the value must be a scalar, but got {value_of(operand).type}")
    return broadcast_to(explicit(cast_exactly(operand, target)), as_shape(shape))


def zeros(shape: ShapeLike, dtype: DTypeLike = dtypes.f32) -> Tile:
    """A tile of zeros.

    Args:
        shape: The extents, each an int or an expression.
        dtype: The dtype of the result.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.zeros(2) + 1
        >>> f().tolist()
        [1.0, 1.0]
    """
    return constant(shape, dtype, 0)


def arange(n: int | Expr, /, *more: object) -> Tile:
    """The `index` tile 0, 1, ..., n - 1. For another range, write `start + step * arange(n)`.

    Args:
        n: The extent, an int or an expression.
        *more: Refused with that advice. NumPy's `arange` would take a start and a step.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[3, tkl.i64]):
        ...     y[:] = 1 + 2 * tkl.arange(3)
        >>> f().tolist()
        [1, 3, 5]
    """
    if more:
        raise BadTypeError("tkl.arange takes one extent. Write `start + step * tkl.arange(n)`.")
    return emit(ops.Arange((as_extent(n),)))


def transpose(x: Operand, permutation: Sequence[int] | None = None) -> Tile:
    """Reorder the axes of a tile.

    Args:
        x: A tile.
        permutation: Axis `i` of the result is axis `permutation[i]` of x. By default the axes are
            reversed, as in `x.T`.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[1, 2], y: tkl.OutputBuffer[2, 1]):
        ...     y[:, :] = tkl.transpose(x[:, :])
        >>> f(np.float32([[1, 2]])).tolist()
        [[1.0], [2.0]]
    """
    tile = as_tile(x)
    type = value_of(tile).type
    reverse = tuple(reversed(range(tile.ndim)))
    order = reverse if permutation is None else as_axes(permutation, tile.ndim, str(type))
    if len(order) != tile.ndim:
        raise BadValueError(f"{permutation} is not a permutation of the axes of {type}")
    return permute(tile, order)


def broadcast(x: Operand, leading_sizes: ShapeLike) -> Tile:
    """Repeat x along new leading axes.

    Args:
        x: A tile or a number.
        leading_sizes: The extents of the new axes.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2, 2]):
        ...     y[:, :] = tkl.broadcast(x[:], (2,))
        >>> f(np.float32([1, 2])).tolist()
        [[1.0, 2.0], [1.0, 2.0]]
    """
    tile = as_tile(x)
    return broadcast_to(tile, as_shape(leading_sizes) + value_of(tile).shape)


def broadcast_in_dim(x: Operand, shape: ShapeLike, dims: Sequence[int]) -> Tile:
    """Broadcast x to a shape, saying where each of its axes goes.

    Args:
        x: A tile or a number.
        shape: The shape of the result.
        dims: Axis `i` of x runs along axis `dims[i]` of the result.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[2, 2]):
        ...     y[:, :] = tkl.broadcast_in_dim(x[:], (2, 2), (0,))
        >>> f(np.float32([1, 2])).tolist()
        [[1.0, 1.0], [2.0, 2.0]]
    """
    target = as_shape(shape)
    axes = as_axes(dims, len(target), f"the shape {symbolic.show_shape(target)}")
    return emit(ops.Rearrange(target, axes), as_tile(x))


def reshape(x: Operand, shape: ShapeLike) -> Tile:
    """The same elements, in row-major order, in another shape.

    Args:
        x: A tile.
        shape: The new extents. One may be -1, and is then inferred.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[2, 2, tkl.i64]):
        ...     y[:, :] = tkl.reshape(tkl.arange(4), (2, -1))
        >>> f().tolist()
        [[0, 1], [2, 3]]
    """
    tile, sizes = as_tile(x), as_sequence(shape)
    type = value_of(tile).type
    inferred = [axis for axis, size in enumerate(sizes) if is_integer(size) and size == -1]
    dims = [1 if axis in inferred[:1] else as_extent(size) for axis, size in enumerate(sizes)]
    if inferred:
        rest = sympy.cancel(sympy.S(math.prod(type.shape)) / math.prod(dims))
        if not rest.is_integer:
            raise ops.Reshape.misfit(type, str(sizes))
        dims[inferred[0]] = symbolic.as_dim(rest)
    return emit(ops.Reshape(tuple(dims)), tile)


def concatenate(tiles: Sequence[Operand], axis: int = 0) -> Tile:
    """Join tiles along an existing axis.

    Args:
        tiles: A list or tuple of tiles, whose extents agree on the other axes.
        axis: The axis to join along.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[4]):
        ...     y[:] = tkl.concatenate([x[:], -x[:]])
        >>> f(np.float32([1, 2])).tolist()
        [1.0, 2.0, -1.0, -2.0]
    """
    if not isinstance(tiles, tuple | list) or not tiles:
        raise BadTypeError("tkl.concatenate takes a list of one or more tiles, then an axis")
    pieces = [as_tile(tile) for tile in tiles]
    types = [value_of(piece).type for piece in pieces]
    if len({len(type.shape) for type in types}) > 1:
        raise BadValueError(f"cannot concatenate {', '.join(map(str, types))}: their ranks differ")
    axis = as_axis(axis, pieces[0].ndim, str(types[0]))
    shape = list(types[0].shape)
    shape[axis] = symbolic.as_dim(sum(type.shape[axis] for type in types))
    dtype = result_dtype(pieces)
    return emit(ops.Concatenate(tuple(shape), axis), *(cast(piece, dtype) for piece in pieces))
