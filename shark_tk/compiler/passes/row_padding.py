"""Pads rows of run-time length to a power of two, so that a GPU can keep them in registers.

Each pass of a softmax or a norm would otherwise read its row again. The result serves only the
lengths up to that power.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shark_tk.compiler.passes.specialize import specialize
from shark_tk.ir import dtypes, functions, ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Value
from shark_tk.ir.dtypes import Number
from shark_tk.ir.symbolic import Shape, Symbol

_SHORTEST, _LONGEST = 128, 16384
_VECTOR = 8  # elements: 16 bytes of the narrowest float
_PADDABLE = ops.Pointwise, ops.Rearrange, ops.Arange, ops.Load, ops.Store, ops.Reduce


def row_lengths(program: Program) -> list[Symbol]:
    """The symbols that are the length of a row that is reduced, and that size no other tile."""
    every = list(program.body.walk())
    reduced = (op.operands[0].shape for op in every if isinstance(op.primitive, ops.Reduce))
    found = symbolic.symbols_in(dim for shape in reduced for dim in shape) & set(program.workload)
    for op in every:
        shapes = [x.shape for x in (*op.operands, *op.results)] + [_own_shape(op)]
        for shape in shapes:
            long = [dim for dim in shape if dim != 1]
            is_row = len(long) == 1 and long[0] in program.workload
            if not (is_row and isinstance(op.primitive, _PADDABLE)):
                found -= symbolic.symbols_in(shape)
    return list(symbolic.by_name(found))


class Padding(NamedTuple):
    """It serves the multiples of `step` from `least` to `length`."""

    length: int
    step: int

    @property
    def least(self) -> int:
        shorter = self.length // 2 if self.length > _SHORTEST else 0
        return self.length if self.is_exact else shorter + self.step

    @property
    def is_exact(self) -> bool:
        """Whether the row has just that length, and so needs no mask."""
        return self.step == self.length


def padding_for(length: int) -> Padding | None:
    """None if such a row is empty, or too long for registers."""
    padded = max(1 << (length - 1).bit_length(), _SHORTEST)
    step = 1 if length % _VECTOR else _VECTOR
    return Padding(padded, length if length == padded else step) if 0 < length <= _LONGEST else None


def pad_rows(program: Program, paddings: Mapping[Symbol, Padding]) -> Program:
    """A copy with the same workload, in which reductions and stores skip the padding."""
    exact = {symbol: x.length for symbol, x in paddings.items() if x.is_exact}
    lengths = {symbol: x.length for symbol, x in paddings.items() if not x.is_exact}
    copy, copies = specialize(program, exact), dict[Value, Value]()

    def padded(op: Op) -> Sequence[Op]:
        if op.regions:
            op.operands = [copies.get(x, x) for x in op.operands]
            for region in op.regions:
                region.yields = [copies.get(x, x) for x in region.yields]
            return [op]
        builder, primitive = OpBuilder(location=op.location), op.primitive
        if isinstance(primitive, ops.ShapedPrimitive):
            shape = tuple(lengths.get(dim, dim) for dim in primitive.shape)
            primitive = dataclasses.replace(primitive, shape=shape)
        if isinstance(primitive, ops.Store) and lengths.keys() & _own_shape(op):
            mask = op[ops.Store.mask]
            inside = _is_inside(builder, _own_shape(op), paddings, dtypes.index)
            op[ops.Store.mask] = builder.apply("and", inside, copies.get(mask, mask))
        elif isinstance(primitive, ops.Reduce):
            source = op[primitive.source]
            if any(source.shape[axis] in lengths for axis in primitive.axes):
                identity = functions.identity(primitive.reduction, source.dtype)
                inside = _is_inside(builder, source.shape, paddings, dtypes.i32)
                op[primitive.source] = _masked(builder, inside, copies[source], identity)
        builder.clone(op, copies, primitive=primitive)
        return builder.region.ops

    copy.body.replace_ops(padded)
    return dataclasses.replace(copy, workload=program.workload, constants=program.constants)


def _masked(builder: OpBuilder, inside: Value, terms: Value, identity: Number) -> Value:
    """A square's factor takes the mask, so that its product can still fuse with a sum."""
    factors = terms.op.operands if terms.op and terms.primitive == ops.Elementwise("mul") else []
    if len(set(factors)) == 1 and identity == 0:
        factor = builder.where(inside, factors[0], identity)
        return builder.apply("mul", factor, factor)
    return builder.where(inside, terms, identity)


def _own_shape(op: Op) -> Shape:
    return op.primitive.shape if isinstance(op.primitive, ops.ShapedPrimitive) else ()


def _is_inside(
    builder: OpBuilder, shape: Shape, paddings: Mapping[Symbol, Padding], dtype: dtypes.DType
) -> Value:
    """A comparison of indices can become a bounds check, and one of i32 is cheaper."""
    ((axis, length),) = ((axis, dim) for axis, dim in enumerate(shape) if dim != 1)
    padding = paddings[length]
    sides = [builder.value(ops.Arange((padding.length,))), builder.size(length)]
    if dtype is not dtypes.index:
        sides = [builder.value(ops.Cast(dtype), x) for x in sides]
        # A vector's lanes then share one comparison.
        sides[0] = builder.apply("and", sides[0], builder.constant(-padding.step, dtype))
    padded = tuple(1 if dim == 1 else padding.length for dim in shape)
    return builder.value(ops.Rearrange(padded, (axis,)), builder.apply("lt", *sides))
