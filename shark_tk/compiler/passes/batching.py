"""Turns a program of scalars into one that does the work of many neighbours, as a tile.

Programs may run in any order, so running a stretch of them side by side changes nothing. Branches
become masks. A program with a loop is left alone: its neighbours may be needed for the threads.
"""

from __future__ import annotations

import dataclasses

from shark_tk.errors import Location
from shark_tk.ir import control_ops, dtypes, ops, symbolic
from shark_tk.ir.core import Kind, Op, Program, Region, Value
from shark_tk.ir.memory_ops import BufferAccess, Load, Store

_BATCH = 1024
_MAX_STORES = 16  # each becomes a loop nest
_LEAVES = ops.Constant, ops.Symbolic, ops.Argument, ops.ProgramId


def batch_scalar_programs(program: Program) -> Program:
    every = list(program.body.walk())
    stores = [op for op in every if isinstance(op.kind, Store)]
    kinds = *_LEAVES, ops.Pointwise, control_ops.If, Load, Store
    is_scalar = all(
        isinstance(op.kind, kinds) and not getattr(op.kind, "shape", ()) for op in every
    )
    if not is_scalar or not 0 < len(stores) <= _MAX_STORES:
        return program
    axis = _contiguous_axis(stores[0])
    if axis is None or program.grid[axis] == 1:
        return program
    grid = list(program.grid)
    grid[axis] = symbolic.as_dim(symbolic.CeilDiv(grid[axis], _BATCH))
    return dataclasses.replace(program, grid=tuple(grid), body=_Batcher(program, axis).body)


def _contiguous_axis(store: Op) -> int | None:
    """The grid axis that the store's last index follows."""
    pending, seen = store.operands[:-2][-1:], set()
    while pending:
        value = pending.pop()
        if isinstance(value.kind, ops.ProgramId):
            return value.kind.axis
        if value not in seen and value.op and isinstance(value.kind, ops.Pointwise):
            seen.add(value)
            pending += value.op.operands
    return None


class _Batcher:
    def __init__(self, program: Program, axis: int) -> None:
        self.body, self._axis, self._extent = Region(), axis, program.grid[axis]
        self._copies: dict[Value, Value] = {}
        self._location: Location | None = None
        size = self._add(ops.Constant(dtypes.index, _BATCH))
        first = self._apply("mul", self._add(ops.ProgramId(axis)), size)
        self._ids = self._apply("add", first, self._add(ops.Arange((_BATCH,))))
        self._in_grid = self._apply("lt", self._ids, self._add(ops.Symbolic(self._extent)))
        self._copy(program.body, [])

    def _copy(self, region: Region, conditions: list[Value]) -> list[Value]:
        for op in region.ops:
            kind, operands = op.kind, [self._copies[x] for x in op.operands]
            self._location = op.location
            if isinstance(kind, control_ops.If):
                (test,) = operands
                tests = test, self._apply("not", test)
                pairs = zip(op.regions, tests, strict=True)
                chosen, other = (self._copy(arm, [*conditions, x]) for arm, x in pairs)
                results = [
                    self._add(ops.Where(), test, *x) for x in zip(chosen, other, strict=True)
                ]
            elif kind == ops.ProgramId(self._axis):
                results = [self._ids]
            else:
                if isinstance(kind, Store):
                    operands[-2] = self._store_mask(kind, operands, conditions)
                if isinstance(kind, BufferAccess) and any(x.shape for x in operands):
                    kind = dataclasses.replace(kind, shape=(_BATCH,))
                self.body.ops.append(Op(kind, operands, op.location))
                results = self.body.ops[-1].results
            self._copies.update(zip(op.results, results, strict=True))
        return [self._copies[x] for x in region.yields]

    def _store_mask(self, store: Store, operands: list[Value], conditions: list[Value]) -> Value:
        # A dim that is as long as the grid's axis drops the writes from beyond it already.
        dims = zip(operands, store.buffer.shape, strict=False)
        is_bounded = any(start is self._ids and dim == self._extent for start, dim in dims)
        mask = operands[-2]
        for condition in conditions if is_bounded else [*conditions, self._in_grid]:
            mask = self._apply("and", mask, condition)
        return mask

    def _add(self, kind: Kind, *operands: Value) -> Value:
        self.body.ops.append(Op(kind, operands, self._location))
        return self.body.ops[-1].result

    def _apply(self, name: str, *operands: Value) -> Value:
        return self._add(ops.Elementwise(name), *operands)
