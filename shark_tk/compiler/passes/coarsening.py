"""Thread coarsening: one program does the work of many neighbouring scalar ones, as a tile.

Programs may run in any order, so running some side by side changes nothing. Branches become masks.
A program with a loop is left alone, since there may be too few of them to keep the threads busy.
"""

from __future__ import annotations

import dataclasses

from shark_tk.ir import ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Region, Value

FACTOR = 1024  # the scalar programs in each new one
_MAX_STORES = 16  # each becomes a loop nest
_LEAVES = ops.Constant, ops.Symbolic, ops.Argument, ops.ProgramId


def coarsen_scalar_programs(program: Program) -> Program:
    """A coarsened copy, or the program itself if it does not suit."""
    every = list(program.body.walk())
    stores = [op for op in every if isinstance(op.primitive, ops.Store)]
    allowed = *_LEAVES, ops.Pointwise, ops.If, ops.Load, ops.Store
    is_scalar = all(
        isinstance(op.primitive, allowed) and not getattr(op.primitive, "shape", ()) for op in every
    )
    if not is_scalar or not 0 < len(stores) <= _MAX_STORES:
        return program
    axis = _contiguous_axis(stores[0])
    if axis is None or program.grid[axis] == 1:
        return program
    grid = list(program.grid)
    grid[axis] = symbolic.as_dim(symbolic.CeilDiv(grid[axis], FACTOR))
    return dataclasses.replace(program, grid=tuple(grid), body=_Coarsener(program, axis).body)


def factors(program: Program, coarsened: Program) -> list[int]:
    """How many of the first's programs each of the second's does, along each axis of the grid."""
    axes = zip(program.grid, coarsened.grid, strict=True)
    return [1 if old == new else FACTOR for old, new in axes]


def _contiguous_axis(store: Op) -> int | None:
    """The grid axis that the store's last index follows."""
    pending, seen = store[ops.Store.starts][-1:], set()
    while pending:
        value = pending.pop()
        if isinstance(value.primitive, ops.ProgramId):
            return value.primitive.axis
        if value not in seen and value.op and isinstance(value.primitive, ops.Pointwise):
            seen.add(value)
            pending += value.op.operands
    return None


class _Coarsener:
    def __init__(self, program: Program, axis: int) -> None:
        self._axis, self._extent = axis, program.grid[axis]
        self._copies: dict[Value, Value] = {}
        builder = self._builder = OpBuilder()
        size = builder.constant(FACTOR)
        first = builder.apply("mul", builder.value(ops.ProgramId(axis)), size)
        self._ids = builder.apply("add", first, builder.value(ops.Arange((FACTOR,))))
        self._in_grid = builder.apply("lt", self._ids, builder.value(ops.Symbolic(self._extent)))
        self._flatten(program.body, [])
        self.body = builder.region

    def _flatten(self, region: Region, conditions: list[Value]) -> None:
        """Copies a region's operations, masking its stores with the enclosing `conditions`."""
        builder, copies = self._builder, self._copies
        for op in region.ops:
            primitive, builder.location = op.primitive, op.location
            if isinstance(primitive, ops.If):
                test = copies[op[primitive.condition]]
                for arm, holds in zip(op.regions, (test, builder.apply("not", test)), strict=True):
                    self._flatten(arm, [*conditions, holds])
                for result, choices in primitive.choices(op).items():
                    copies[result] = builder.value(ops.Where(), test, *(copies[x] for x in choices))
            elif primitive == ops.ProgramId(self._axis):
                copies[op.result] = self._ids
            elif isinstance(primitive, ops.Store):
                mask = self._store_mask(op, primitive, conditions)
                builder.clone(op, copies, primitive=_as_tile(primitive))[primitive.mask] = mask
            elif isinstance(primitive, ops.Load) and any(copies[x].shape for x in op.operands):
                builder.clone(op, copies, primitive=_as_tile(primitive))
            else:
                builder.clone(op, copies)

    def _store_mask(self, op: Op, store: ops.Store, conditions: list[Value]) -> Value:
        # If a dim is as long as the grid's axis, its bounds check drops the excess programs.
        dims = zip(op[store.starts], store.buffer.shape, strict=True)
        is_bounded = any(self._copies[x] is self._ids and dim == self._extent for x, dim in dims)
        mask = self._copies[op[store.mask]]
        for condition in conditions if is_bounded else [*conditions, self._in_grid]:
            mask = self._builder.apply("and", mask, condition)
        return mask


def _as_tile(access: ops.BufferAccess) -> ops.BufferAccess:
    return dataclasses.replace(access, shape=(FACTOR,))
