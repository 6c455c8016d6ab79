"""Products of matrices, of vectors, and of stacks of matrices."""

from __future__ import annotations

import itertools
import math

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.symbolic import Shape, show, show_shape
from shark_tk.lang.tile import (
    Operand,
    Tile,
    as_operand,
    as_tile,
    broadcast_to,
    cast,
    emit,
    result_dtype,
    value_of,
)

__all__ = ["dot"]

_MOST_UNROLLED = 8  # a taller stack is summed, since each product is a good deal of code


def dot(a: Operand, b: Operand, acc: Operand | None = None) -> Tile:
    """The matrix product `acc + a @ b`, with vectors and leading batch axes as in `np.matmul`.

    Args:
        a: A tile of shape (..., M, K), or a vector.
        b: A tile of shape (..., K, N), or a vector.
        acc: What to add the product to.

    Returns:
        A tile of `acc`'s dtype. Without `acc`, narrow floats give f32 and narrow integers i32.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2, 2], y: tkl.OutputBuffer[2, 2]):
        ...     y[:, :] = tkl.dot(x[:, :], x[:, :])
        >>> f(np.float32([[1, 2], [3, 4]])).tolist()
        [[7.0, 10.0], [15.0, 22.0]]
    """
    left, right = as_tile(a), as_tile(b)
    shape = _result_shape(left, right)
    product = dtypes.promote(left.dtype, right.dtype)
    if product.bits < 32:
        product = dtypes.f32 if product.is_float else dtypes.i32
    start = as_operand(0 if acc is None else acc)
    if not isinstance(start, Tile) or start._is_weak:
        dtype = result_dtype([cast(0, product), start])
    else:
        dtype = start.dtype
    if dtype is dtypes.bool or (product.is_float and not dtype.is_float):
        raise BadTypeError(
            f"tkl.dot of {left.dtype} and {right.dtype} cannot accumulate in {dtype}"
        )
    is_acc_enough = dtype.bits >= product.bits or dtype.is_float != product.is_float
    wide = dtypes.arithmetic_dtype(dtype) if is_acc_enough else product
    left, right, start = (cast(x, wide) for x in (left, right, start))
    if left.ndim == right.ndim == 2:
        return cast(emit(ops.Dot(), left, right, start), dtype)
    if not ops.broadcasts_to(value_of(start).shape, shape):
        raise BadValueError(
            f"this tkl.dot has shape {show_shape(shape)}, but `acc` is {value_of(start).type}"
        )
    total = _product(left, right, shape)
    return cast(total if acc is None else start + total, dtype)


def _result_shape(left: Tile, right: Tile) -> Shape:
    a, b = value_of(left).type, value_of(right).type
    if not a.shape or not b.shape:
        raise BadValueError(f"tkl.dot takes no scalar, but got {a} and {b}. Use `*`.")
    if a.shape[-1] != (depth := b.shape[-2:][0]):
        raise BadValueError(
            f"tkl.dot cannot multiply {a} by {b}: the inner extents {show(a.shape[-1])} and "
            f"{show(depth)} differ. Does one operand need `.T`?"
        )
    batch = ops.broadcast_shapes([a.shape[:-2], b.shape[:-2]], "tkl.dot's leading axes")
    return *batch, *a.shape[-2:-1], *b.shape[-2:][1:]


def _product(left: Tile, right: Tile, shape: Shape) -> Tile:
    """A product with a vector is a plain sum, so its extents need not be constants."""
    if right.ndim == 1:
        return _summed(left * right, -1)
    if left.ndim == 1:
        return _summed(left[:, None] * right, -2)
    zero, depth = cast(0, left.dtype), value_of(left).shape[-1]
    if right.ndim == 2:
        tall = emit(ops.Reshape((symbolic.as_dim(math.prod(shape[:-1])), depth)), left)
        return emit(ops.Reshape(shape), emit(ops.Dot(), tall, right, zero))
    batch = shape[:-2]
    if not symbolic.is_static(shape) or not 0 < math.prod(batch) <= _MOST_UNROLLED:
        return _summed(left[..., None] * right[..., None, :, :], -2)
    left, right = (broadcast_to(x, batch + value_of(x).shape[-2:]) for x in (left, right))
    places = itertools.product(*map(range, batch))
    pieces = [emit(ops.Dot(), left[at], right[at], zero) for at in places]
    joined = emit(ops.Concatenate((len(pieces) * shape[-2], shape[-1]), 0), *pieces)
    return emit(ops.Reshape(shape), joined)


def _summed(terms: Tile, axis: int) -> Tile:
    """Unlike `tkl.sum`, it keeps an integer dtype."""
    return emit(ops.Reduce("sum", (axis % terms.ndim,)), terms)
