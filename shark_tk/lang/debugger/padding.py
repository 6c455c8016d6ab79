"""Taint tracking: follows default padding through a kernel, to warn where it changes a result.

Padding is harmless in a lane that is never stored, such as a row past the end of a ragged tile.
So a reduction that it changes is only marked, and the warning comes when the mark is stored.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shark_tk.errors import Location
from shark_tk.ir import dtypes, functions, ops
from shark_tk.ir.core import Environment, Op
from shark_tk.ir.dtypes import Array

# An element's level: real data, computed from padding, or a result that padding has changed.
CLEAN, PADDING, SPOILED = np.uint8(0), np.uint8(1), np.uint8(2)
_ACCUMULATING = ("add", "sub", "maximum", "minimum", "and", "or", "xor")


class Taint(NamedTuple):
    levels: Array
    culprit: Location | None = None  # the reduction that spoiled some elements


def combine(taints: Sequence[Taint | None], levels: Array, here: Location | None) -> Taint | None:
    """A result's taint with these levels. It blames an operand's culprit, or else `here`."""
    if not levels.any():
        return None
    return Taint(levels, _culprit(taints, here) if (levels == SPOILED).any() else None)


def _levels_of(taint: Taint | None, like: Array) -> Array:
    return np.broadcast_to(taint.levels if taint else CLEAN, like.shape)


def of_load(op: Op, load: ops.Load, taints: Sequence[Taint | None], active: Array) -> Taint | None:
    """`active` says which elements come from memory, and are not padding."""
    levels = [_levels_of(taint, active) for taint in taints]
    pad = PADDING if load.has_default_pad else load.pad.of(levels)
    return combine(taints, np.where(active, _of_indices(load, levels), pad), op.location)


def write_warnings(
    op: Op, write: ops.BufferAccess, taints: Sequence[Taint | None], inside: Array, active: Array
) -> Iterator[tuple[str, Location | None]]:
    """`inside` says which elements are in range, and `active` which of those are written."""
    levels = [_levels_of(taint, active) for taint in taints]
    indices, values = _of_indices(write, levels)[active], ops.BufferWrite.value.of(levels)[active]
    if (indices == PADDING).any():
        yield (
            f"the default padding of a load, 0, is used as an index to write to "
            f"`{write.buffer.name}`. Load indices with `pad=-1`, or mask with `where=`.",
            op.location,
        )
    if any((x == SPOILED).any() for x in (indices, values, write.mask.of(levels)[inside])):
        yield (
            f"the default padding of a load, 0, changes this reduction, whose result is "
            f"written to `{write.buffer.name}`. Mask it with `where=`, or load with `pad=`.",
            _culprit(taints, op.location),
        )


def _of_indices(access: ops.BufferAccess, levels: list[Array]) -> Array:
    clean = np.zeros(access.mask.of(levels).shape, np.uint8)
    return functools.reduce(np.maximum, access.starts.of(levels), clean)


def _culprit(taints: Sequence[Taint | None], default: Location | None) -> Location | None:
    return next((taint.culprit for taint in taints if taint and taint.culprit), default)


def propagate(
    op: Op, env: Environment, arrays: list[Array], taints: Sequence[Taint | None], result: Array
) -> Taint | None:
    """The taint of a pure operation's result."""
    if not any(taints):
        return None
    primitive, levels = op.primitive, list(map(_levels_of, taints, arrays))
    if isinstance(primitive, ops.Where):
        condition, chosen, other = levels
        found = np.maximum(condition, np.where(primitive.condition.of(arrays), chosen, other))
    elif isinstance(primitive, ops.Pointwise):
        found = functools.reduce(np.maximum, levels)
        name = primitive.name if isinstance(primitive, ops.Elementwise) else None
        if name in ("and", "or") and result.dtype == np.bool_:
            for array, level in zip(arrays, levels, strict=True):  # a clean mask can decide alone
                found = np.where((array == (name == "or")) & (level == 0), 0, found)
        elif name in _ACCUMULATING:
            for array, level in zip(arrays, levels, strict=True):
                found = np.where(_absorbs(array, level, result) & (found == PADDING), 0, found)
    elif isinstance(primitive, ops.Reducing):
        found = _of_reduction(primitive, env, arrays, levels, result)
    elif isinstance(primitive, ops.Dot):
        found = _of_dot(primitive, arrays, levels, result)
    elif isinstance(primitive, ops.ArgSort):
        found = _of_sort(primitive.source.of(levels), result)
    elif isinstance(primitive, ops.Take):
        taken = primitive.evaluate(env, *primitive.starts.of(arrays), primitive.source.of(levels))
        found = functools.reduce(np.maximum, primitive.starts.of(levels), taken)
    else:
        found = primitive.evaluate(env, *levels)
    return combine(taints, np.broadcast_to(found, result.shape).astype(np.uint8), op.location)


def of_lines(levels: Array, axes: tuple[int, ...], is_changed: Array | bool) -> Array:
    """A line that is all padding stays padding. One that padding changed in part is spoiled."""
    is_all = (levels > 0).all(axes) & (levels > 0).any(axes)
    is_spoiled = (levels == SPOILED).any(axes) | (is_changed & (levels > 0).any(axes) & ~is_all)
    return np.where(is_spoiled, SPOILED, np.where(is_all, PADDING, CLEAN))


def of_scan(
    scan: ops.Scan, taints: Sequence[Taint | None], arrays: list[Array], here: Location | None
) -> Taint | None:
    """Padding spoils the real elements that come after it, unless it only adds zeros."""
    if not any(taints):
        return None
    levels = functools.reduce(np.maximum, map(_levels_of, taints, arrays))
    matters = levels > 0
    if scan.is_sum:
        (terms,) = arrays
        matters = (levels == SPOILED) | (matters & (terms != 0))
    flip = functools.partial(np.flip, axis=scan.axis if scan.reverse else ())
    reached = flip(np.logical_or.accumulate(flip(matters), scan.axis))
    return combine(taints, np.where(reached & (levels == 0), SPOILED, levels), here)


def _of_reduction(
    reduce: ops.Reducing, env: Environment, arrays: list[Array], levels: list[Array], result: Array
) -> Array:
    source, level = reduce.source.of(arrays), reduce.source.of(levels)
    if isinstance(reduce, ops.ArgReduce):
        level = np.where(reduce.mask.of(arrays), level, CLEAN)
        without = reduce.evaluate(env, source, reduce.mask.of(arrays) & (level == 0))
    else:
        neutral = functions.identity(reduce.reduction, dtypes.OF_NUMPY[source.dtype])
        without = reduce.evaluate(env, np.where(level > 0, np.array(neutral, source.dtype), source))
    is_changed = _differs(result, without)
    if reduce.reduction == "sum":  # a sum's last bits depend on the layout of its terms
        is_changed &= ((level > 0) & (source != 0)).any(reduce.axes)
    return of_lines(level, reduce.axes, is_changed)


def _of_sort(levels: Array, order: Array) -> Array:
    """Padding that sorts ahead of a real element spoils its own place, and all that follow."""
    if not levels.shape[-1]:
        return np.zeros(order.shape, np.uint8)
    taken = np.where(order < 0, CLEAN, np.take_along_axis(levels, order, -1))
    is_real_place = np.arange(order.shape[-1]) < (levels == CLEAN).sum(-1, keepdims=True)
    is_displaced = np.logical_or.accumulate((taken > 0) & is_real_place, -1)
    return np.where(is_displaced & is_real_place, SPOILED, taken)


def _of_dot(dot: ops.Dot, arrays: list[Array], levels: list[Array], result: Array) -> Array:
    a, b = (x.of(arrays).astype(np.float64) != 0 for x in (dot.left, dot.right))
    a_level, b_level, acc_level = (x.of(levels) for x in (dot.left, dot.right, dot.acc))
    whole = np.maximum(of_lines(a_level, (1,), False)[:, None], of_lines(b_level, (0,), False))
    count = functools.partial(np.matmul, dtype=np.float32)
    padded_terms = count(a & (a_level > 0), b) + count(a, b & (b_level > 0))
    product = np.where((whole == 0) & (padded_terms > 0), SPOILED, whole)
    found, acc = np.maximum(product, acc_level), dot.acc.of(arrays)
    is_harmless = _absorbs(acc, acc_level, result) | ((product == 0) & (acc == 0))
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
