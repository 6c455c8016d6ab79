"""Checks of the Python-valued arguments that many operations take: dtypes, shapes and axes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from shark_tk.errors import BadIndexError, BadTypeError, BadValueError
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Dim, Shape
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.symbols import as_dim, is_integer
from shark_tk.lang.tile import Tile, as_index, as_tile, value_of
from shark_tk.lang.tracing.builder import current_builder

DTypeLike: TypeAlias = Any  # one of ours, NumPy's or PyTorch's, or a DTypeVar


def as_dtype(dtype: object) -> DType:
    if isinstance(dtype, DTypeVar):
        if dtype not in (bound := current_builder().dtypes):
            raise BadTypeError(f"the DTypeVar {dtype} is not the dtype of any buffer argument")
        return bound[dtype]
    is_builtin = any(dtype is x for x in (bool, int, float))
    if not (found := dtypes.find(np.dtype(dtype) if is_builtin else dtype)):  # type: ignore[call-overload]
        raise BadTypeError(f"expected a dtype such as tkl.f32, but got {dtype!r}")
    return found


def as_sequence(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def as_shape(shape: object) -> Shape:
    return tuple(map(as_extent, as_sequence(shape)))


def as_extent(size: object) -> Dim:
    if isinstance(size, Tile):
        advice = "Annotate the parameter with a symbol, or slice: `x[lo:hi]`."
        raise BadTypeError(
            "an extent must be an int or an expression over symbols, but this one is a traced "
            f"{value_of(size).type}. {'Use `//` to divide.' if size.dtype.is_float else advice}"
        )
    dim = current_builder().resolve(as_dim(size, "an extent"))
    if isinstance(dim, int) and not 0 <= dim < 1 << 63:
        raise BadValueError(f"an extent must be a non-negative 64-bit integer, but got {dim}")
    return symbolic.as_extent(dim)


def as_axis(axis: Any, rank: int, what: str) -> int:
    if not is_integer(axis):
        is_operand = isinstance(axis, Tile | float)
        advice = ". To compare two values, use tkl.maximum or tkl.minimum." if is_operand else ""
        raise BadTypeError(f"an axis must be a Python int, but got {axis!r}{advice}")
    if not -rank <= axis < rank:
        raise BadIndexError(f"axis {axis} is out of range for {what}, which has rank {rank}")
    return int(axis) % rank


def as_axes(axes: object, rank: int, what: str) -> tuple[int, ...]:
    checked = tuple(as_axis(axis, rank, what) for axis in as_sequence(axes))
    if len(set(checked)) != len(checked):
        raise BadValueError(f"the axes {axes} of {what} repeat one")
    return checked


def as_scalar_index(value: object, what: str, advice: str = "") -> Tile:
    tile = as_index(value, what)
    if tile.ndim:
        raise BadValueError(f"{what} must be a scalar, but got {value_of(tile).type}{advice}")
    return tile


def as_mask(where: object) -> Tile:
    mask = as_tile(True if where is None else where)
    if mask.dtype is not dtypes.bool:
        raise BadTypeError(f"`where=` must be boolean, but got {value_of(mask).type}")
    return mask
