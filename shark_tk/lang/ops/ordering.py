"""Sorting, and the greatest few."""

from __future__ import annotations

from shark_tk.errors import BadValueError
from shark_tk.ir import dtypes, ops
from shark_tk.ir.symbolic import Dim
from shark_tk.lang.ops.arguments import as_axis, as_extent
from shark_tk.lang.symbols import Expr
from shark_tk.lang.tile import Operand, Tile, as_tile, cast, emit, permute, value_of

__all__ = ["argsort", "sort", "topk"]


def sort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tile:
    """The elements in order along an axis. The sort is stable, and NaN is the greatest.

    Args:
        x: The tile to sort. Each symbol in its shape becomes a constant.
        axis: The axis to sort along.
        descending: Whether the greatest comes first.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[3]):
        ...     y[:] = tkl.sort(x[:])
        >>> f(np.float32([3, 1, 2])).tolist()
        [1.0, 2.0, 3.0]
    """
    return ordered(x, axis, descending)[0]


def argsort(x: Operand, axis: int = -1, *, descending: bool = False) -> Tile:
    """The `index` positions from which `sort` takes its elements.

    Args:
        x: The tile to sort. Each symbol in its shape becomes a constant.
        axis: The axis to sort along.
        descending: Whether the greatest comes first. Equal elements keep their order either way.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[3, tkl.i64]):
        ...     y[:] = tkl.argsort(x[:])
        >>> f(np.float32([3, 1, 2])).tolist()
        [1, 2, 0]
    """
    return ordered(x, axis, descending)[1]


def topk(x: Operand, k: int | Expr, axis: int = -1) -> tuple[Tile, Tile]:
    """The greatest elements along an axis and their positions, with the greatest first.

    NaN is the greatest, and the earliest of equals comes first.

    Args:
        x: The tile to choose from.
        k: How many to choose. If a run-time extent is less, the rest are 0, at position -1.
        axis: The axis to choose along, whose extent need not be a constant.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[2], at: tkl.OutputBuffer[2, tkl.i64]):
        ...     y[:], at[:] = tkl.topk(x[:], 2)
        >>> [x.tolist() for x in f(np.float32([3, 1, 5]))]
        [[5.0, 3.0], [2, 0]]
    """
    return ordered(x, axis, True, as_extent(k))


def ordered(x: Operand, axis: int, descending: bool, count: Dim | None = None) -> tuple[Tile, Tile]:
    """The first `count` elements in order, or all of them, and their positions."""
    tile = as_tile(x)
    type = value_of(tile).type
    axis, last = as_axis(axis, tile.ndim, str(type)), tile.ndim - 1
    length = type.shape[axis]
    if isinstance(count, int) and isinstance(length, int) and count > length:
        raise BadValueError(f"cannot take the top {count} along an extent of {length} in {type}")
    swap = tuple({axis: last, last: axis}.get(n, n) for n in range(tile.ndim))
    rows = permute(tile, swap)
    shape = (*value_of(rows).shape[:-1], length if count is None else count)
    keys = cast(rows, dtypes.arithmetic_dtype(tile.dtype))
    order = emit(ops.ArgSort(shape, bool(descending)), keys)
    take = ops.Take(shape, (*map(ops.Ramp, range(last)), None))
    return permute(emit(take, *[as_tile(0)] * last, order, rows), swap), permute(order, swap)
