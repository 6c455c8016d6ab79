"""Removes what no write depends on, carried values and branch results included."""

from __future__ import annotations

from collections.abc import Iterator

from shark_tk.ir import control_ops, ops, symbolic
from shark_tk.ir.core import Op, Program, Region, Value
from shark_tk.ir.memory_ops import Write
from shark_tk.ir.symbolic import Symbol

_Item = Op | Value | Symbol


def remove_dead_code(program: Program) -> None:
    needs: dict[_Item, list[_Item]] = {}
    for item, needed in _dependences(program.body, None):
        needs.setdefault(item, []).extend(needed)
    live: set[_Item] = set()
    pending: list[_Item] = [op for op in program.body.walk() if isinstance(op.kind, Write)]
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += needs.get(item, ())
    _sweep(program.body, live)


def _dependences(region: Region, parent: Op | None) -> Iterator[tuple[_Item, list[_Item]]]:
    for op in region.ops:
        kind = op.kind
        yield op, [*symbolic.symbols_in(kind.dims()), *([parent] if parent else [])]
        for result in op.results:
            yield result, [op]
        for nested in op.regions:
            yield from _dependences(nested, op)
        if isinstance(kind, control_ops.Loop):
            operands, _, yields = kind.leading()
            yield op, [*op.operands[:operands], *op.regions[0].yields[:yields]]
            for initial, argument, following, result in kind.carried(op):
                yield result, [argument]
                yield argument, [initial, following, result]
        elif isinstance(kind, control_ops.If):
            yield op, [*op.operands]
            for result, *sides in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
                yield result, [*sides]
        else:
            yield op, [*op.operands, *(value for nested in op.regions for value in nested.yields)]
            if isinstance(kind, ops.Define):
                yield kind.symbol, [op]


def _sweep(region: Region, live: set[_Item]) -> None:
    region.ops = [op for op in region.ops if op in live]
    for op in region.ops:
        if isinstance(op.kind, control_ops.Control):
            kept = [result in live for result in op.results]
            op.results = _trailing(op.results, kept)
            for nested in op.regions:
                nested.yields = _trailing(nested.yields, kept)
            if isinstance(op.kind, control_ops.Loop):
                op.operands = _trailing(op.operands, kept)
                op.regions[0].arguments = _trailing(op.regions[0].arguments, kept)
        for nested in op.regions:
            _sweep(nested, live)


def _trailing(values: list[Value], kept: list[bool]) -> list[Value]:
    """Filter the last `len(kept)` values."""
    first = len(values) - len(kept)
    return values[:first] + [x for x, keep in zip(values[first:], kept, strict=True) if keep]
