"""Common subexpression elimination: replaces each value that is known to equal an earlier one."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

from shark_tk.ir import ops
from shark_tk.ir.core import Op, Program, Region, Value


def eliminate_common_subexpressions(program: Program) -> None:
    _visit(program.body, {}, ChainMap())


def _visit(region: Region, same: dict[Value, Value], seen: ChainMap[Any, Op]) -> None:
    kept = []
    loads: dict[Any, Op] = {}  # the scalars that have been loaded since the last write or region
    for op in region.ops:
        op.operands = [same.get(operand, operand) for operand in op.operands]
        if isinstance(op.primitive, ops.Loop):
            for initial, argument, yielded, result in op.primitive.carried(op):
                if yielded is argument:  # the loop never changes it
                    same[argument] = same[result] = initial
        for nested in op.regions:
            _visit(nested, same, seen.new_child())
        if source := _unchanged_source(op):
            same[op.result] = source
            continue
        if op.primitive.writes or op.regions:
            loads.clear()
        elif op.primitive.is_pure or not op.result.shape:
            table = seen if op.primitive.is_pure else loads
            first = table.setdefault((op.primitive, *op.operands), op)
            if first is not op:
                same.update(zip(op.results, first.results, strict=True))
                continue
        kept.append(op)
    region.ops = kept
    region.yields = [same.get(value, value) for value in region.yields]


def _unchanged_source(op: Op) -> Value | None:
    """The operand of a cast or a change of shape that does nothing."""
    primitive = op.primitive
    if not isinstance(primitive, ops.Rearrange | ops.Reshape | ops.Cast):
        return None
    if isinstance(primitive, ops.Rearrange) and primitive.is_transpose:
        return None
    source = op[primitive.source]
    return source if source.type == op.result.type else None
