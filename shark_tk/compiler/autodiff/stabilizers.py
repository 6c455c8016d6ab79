"""Finds the maxima that only keep `exp` in range, as in a softmax or a log-sum-exp.

Such a value cancels out of every result. Its cotangent would take a pass over the row, and hold
nothing but rounding errors.
"""

from __future__ import annotations

from typing import NamedTuple

from shark_tk.ir import ops
from shark_tk.ir.core import Op, Program, Region, Value


class _Response(NamedTuple):
    """When the maximum grows by `d`, a value gains `rate * d`, or a factor of `exp(rate * d)`."""

    is_factor: bool
    rate: int
    axes: tuple[int, ...]  # where the maximum's own axes lie, counted from the value's last


_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "mul": (1, 1), "div": (1, -1)}


def find_stabilizers(program: Program) -> set[Op]:
    return {
        op
        for region in program.body.all_regions()
        for position, op in enumerate(region.ops)
        if isinstance(op.primitive, ops.Reduce) and op.primitive.reduction == "max"
        if op.result.dtype.is_float and _cancels(op.result, region, position + 1)
    }


def _cancels(top: Value, region: Region, start: int) -> bool:
    known = {top: _Response(False, 1, tuple(range(-len(top.shape), 0)))}
    for op in region.ops[start:]:
        if any(x in known for x in op.inputs()):
            if (response := _response(op, [known.get(x) for x in op.operands])) is None:
                return False
            if response.rate:
                known[op.result] = response
    return not any(x in known for x in region.yields)


def _response(op: Op, operands: list[_Response | None]) -> _Response | None:
    """None if the result depends on the maximum in any other way."""
    primitive, found = op.primitive, [x for x in operands if x]
    if op.regions or len({(x.is_factor, x.axes) for x in found}) != 1:
        return None
    first, rank = found[0], len(op.operands[0].shape)
    match primitive:
        case ops.Cast() if primitive.dtype.is_float:
            return first
        case ops.Rearrange():
            moved = (primitive.axes[axis] - len(primitive.shape) for axis in first.axes)
            return first._replace(axes=tuple(moved))
        case ops.Reduce(reduction="sum") if first.is_factor:
            kept = [axis - rank for axis in range(rank) if axis not in primitive.axes]
            if set(kept).issuperset(first.axes):
                return first._replace(axes=tuple(kept.index(x) - len(kept) for x in first.axes))
        case ops.Where() if first.is_factor and operands[1:] == [first, None]:
            return first if ops.constant_of(op[primitive.other].primitive) == 0 else None
        case ops.Elementwise(name="exp" | "log") if first.is_factor == (primitive.name == "log"):
            return first._replace(is_factor=not first.is_factor)
        case ops.Elementwise(name=name) if name in _SIGNS:
            if first.is_factor == (name in ("mul", "div")):
                pairs = zip(_SIGNS[name], operands, strict=True)
                return first._replace(rate=sum(sign * x.rate for sign, x in pairs if x))
    return None
