"""Follows default padding through a kernel, to warn where it changes a result.

Padding is harmless in a lane that is never stored, such as a row past the end of a ragged tile.
So a reduction that it changes is only marked, and the warning comes when the mark is stored.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shark_tk.errors import Location
from shark_tk.ir import dtypes, ops, reducing_ops
from shark_tk.ir.core import Environment, Op
from shark_tk.ir.dtypes import Array
from shark_tk.ir.memory_ops import Take

CLEAN, PADDING, SPOILED = np.uint8(0), np.uint8(1), np.uint8(2)
_ACCUMULATING = ("add", "sub", "maximum", "minimum", "and", "or", "xor")


class Taint(NamedTuple):
    levels: Array
    culprit: Location | None = None  # the reduction that spoiled some elements


def combine(taints: Sequence[Taint | None], levels: Array, here: Location | None) -> Taint | None:
    if not levels.any():
        return None
    culprit = next((taint.culprit for taint in taints if taint and taint.culprit), here)
    return Taint(levels, culprit if (levels == SPOILED).any() else None)


def levels_of(taint: Taint | None, array: Array) -> Array:
    return np.broadcast_to(taint.levels if taint else CLEAN, array.shape)


def propagate(
    op: Op, env: Environment, arrays: Sequence[Array], taints: Sequence[Taint | None], result: Array
) -> Taint | None:
    """The taint of a pure operation's result."""
    if not any(taints):
        return None
    kind, levels = op.kind, list(map(levels_of, taints, arrays))
    if isinstance(kind, ops.Where):
        found = np.maximum(levels[0], np.where(arrays[0], levels[1], levels[2]))
    elif isinstance(kind, ops.Pointwise):
        found = functools.reduce(np.maximum, levels)
        if kind in (ops.Elementwise("and"), ops.Elementwise("or")) and result.dtype == np.bool_:
            for array, level in zip(arrays, levels, strict=True):  # a clean mask can decide alone
                found = np.where(
                    (array == (kind == ops.Elementwise("or"))) & (level == 0), 0, found
                )
        elif isinstance(kind, ops.Elementwise) and kind.name in _ACCUMULATING:
            for array, level in zip(arrays, levels, strict=True):
                found = np.where(_absorbs(array, level, result) & (found == PADDING), 0, found)
    elif isinstance(kind, reducing_ops.Reducing):
        found = _of_reduction(kind, env, arrays, levels, result)
    elif isinstance(kind, reducing_ops.Dot):
        found = _of_dot(arrays, levels, result)
    elif isinstance(kind, Take):
        found = functools.reduce(
            np.maximum, levels[:-1], kind.evaluate(env, *arrays[:-1], levels[-1])
        )
    else:
        found = kind.evaluate(env, *levels)
    return combine(taints, np.broadcast_to(found, result.shape).astype(np.uint8), op.location)


def of_lines(levels: Array, axes: tuple[int, ...], is_changed: Array | bool) -> Array:
    """A line that is all padding stays padding. One that padding changed in part is spoiled."""
    is_all = (levels > 0).all(axes) & (levels > 0).any(axes)
    is_spoiled = (levels == SPOILED).any(axes) | (is_changed & (levels > 0).any(axes) & ~is_all)
    return np.where(is_spoiled, SPOILED, np.where(is_all, PADDING, CLEAN))


def of_scan(
    kind: reducing_ops.Scan,
    taints: Sequence[Taint | None],
    arrays: Sequence[Array],
    here: Location | None,
) -> Taint | None:
    """Padding spoils the real elements that come after it, unless it only adds zeros."""
    if not any(taints):
        return None
    levels = functools.reduce(np.maximum, map(levels_of, taints, arrays))
    matters = (levels == SPOILED) | ((levels > 0) & (arrays[0] != 0 if kind.is_sum else True))
    flip = functools.partial(np.flip, axis=kind.axis if kind.reverse else ())
    reached = flip(np.logical_or.accumulate(flip(matters), kind.axis))
    return combine(taints, np.where(reached & (levels == 0), SPOILED, levels), here)


def _of_reduction(
    kind: reducing_ops.Reducing,
    env: Environment,
    arrays: Sequence[Array],
    levels: Sequence[Array],
    result: Array,
) -> Array:
    source, level = arrays[0], levels[0]
    if isinstance(kind, reducing_ops.ArgReduce):
        level = np.where(arrays[1], level, CLEAN)
        without = kind.evaluate(env, source, arrays[1] & (level == 0))
    else:
        neutral = reducing_ops.identity(kind.reduction, dtypes.OF_NUMPY[source.dtype])
        without = kind.evaluate(env, np.where(level > 0, np.array(neutral, source.dtype), source))
    is_changed = _differs(result, without)
    if kind.reduction == "sum":  # a sum's last bits depend on the layout of its terms
        is_changed &= ((level > 0) & (source != 0)).any(kind.axes)
    return of_lines(level, kind.axes, is_changed)


def _of_dot(arrays: Sequence[Array], levels: Sequence[Array], result: Array) -> Array:
    a, b = (x.astype(np.float64) != 0 for x in arrays[:2])
    rows, columns = of_lines(levels[0], (1,), False), of_lines(levels[1], (0,), False)
    whole = np.maximum(rows[:, None], columns)
    count = functools.partial(np.matmul, dtype=np.float32)
    padded_terms = count(a & (levels[0] > 0), b) + count(a, b & (levels[1] > 0))
    product = np.where((whole == 0) & (padded_terms > 0), SPOILED, whole)
    found = np.maximum(product, levels[2])
    is_harmless = _absorbs(arrays[2], levels[2], result) | ((product == 0) & (arrays[2] == 0))
    return np.where(is_harmless & (found == PADDING), CLEAN, found)


def _absorbs(array: Array, level: Array, result: Array) -> Array:
    """Where real data came through unchanged, as in `total += tile` on the last, ragged tile.

    A broadcast operand, such as a mean, is not the data of any one lane.
    """
    pairs = zip(array.shape, array.strides, strict=True)
    is_full = array.shape == result.shape and all(stride or size == 1 for size, stride in pairs)
    return np.asarray((array == result) & (level == CLEAN) & (is_full and result.size > 1))


def _differs(a: Array, b: Array) -> Array:
    return np.asarray((a != b) & ((a == a) | (b == b)))
