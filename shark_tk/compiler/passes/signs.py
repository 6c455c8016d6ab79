"""Marks the exponentials whose arguments cannot be positive, as in a softmax.

Those cannot overflow, so they take fewer instructions.
"""

from __future__ import annotations

from collections.abc import Sequence

from shark_tk.ir import ops
from shark_tk.ir.core import Program, Value

_MAX_DEPTH = 64  # of a search, which bounds the compile time. Each fork halves what is left.


def mark_nonpositive_exponents(program: Program) -> None:
    for op in program.body.walk():
        match op.primitive:
            case ops.Elementwise(name="exp" | "exp2" as name) if _is_nonpositive(op.operands[0]):
                op.primitive = ops.Elementwise(f"{name}_nonpositive")


def _is_nonpositive(value: Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether each element of a float tile is at most zero, or is NaN."""
    if not (value.op and value.dtype.is_float and depth):
        return False
    operands = value.op.operands
    match value.primitive:
        case ops.Cast():
            return _is_nonpositive(operands[0], depth - 1)
        case ops.Elementwise(name="sub"):
            tile, top = operands
            return _is_upper_bound(top, _last_axes(top), tile, depth - 1)
        case ops.Elementwise(name="neg"):
            return _is_nonnegative(operands[0])
        case ops.Elementwise(name="mul"):
            pairs = operands, operands[::-1]
            return any(_is_nonnegative(a) and _is_nonpositive(b, depth // 2) for a, b in pairs)
    return False


def _is_nonnegative(value: Value) -> bool:
    while value.op and isinstance(value.primitive, ops.Cast) and value.dtype.is_float:
        value = value.op[ops.Cast.source]
    if not value.dtype.is_float:  # the least integer is its own `abs`
        return False
    constant = ops.constant_of(value.primitive)
    return value.primitive == ops.Elementwise("abs") if constant is None else constant >= 0


def _is_upper_bound(top: Value, axes: Sequence[int], tile: Value, depth: int) -> bool:
    """Whether no element of `tile` exceeds its element of `top`.

    `axes` has the axis of the tile, counted from its end, along which each axis of `top` lies.
    """
    if top is tile:
        return list(axes) == _last_axes(tile)
    if not (top.op and depth):
        return False
    operands = top.op.operands
    match top.primitive:
        case ops.Reduce(reduction="max", axes=reduced) if operands[0] is tile:
            return list(axes) == [x for n, x in enumerate(_last_axes(tile)) if n not in reduced]
        case ops.Rearrange(axes=moved):
            return _is_upper_bound(operands[0], [axes[x] for x in moved], tile, depth - 1)
        case ops.Cast() if _holds_elements(top, tile):
            return _is_upper_bound(operands[0], axes, tile, depth - 1)
        case ops.Elementwise(name="maximum"):
            own = ((x, axes[len(axes) - len(x.shape) :]) for x in operands)
            return any(_is_upper_bound(*x, tile, depth // 2) for x in own)
    return False


def _holds_elements(cast: Value, tile: Value) -> bool:
    """Whether a cast keeps each of the tile's elements, and so keeps a bound on them."""
    sources = tile.op.operands if tile.op and isinstance(tile.primitive, ops.Cast) else []
    return cast.dtype.is_float and any(cast.dtype is x.dtype for x in (tile, *sources))


def _last_axes(value: Value) -> list[int]:
    return list(range(-len(value.shape), 0))
