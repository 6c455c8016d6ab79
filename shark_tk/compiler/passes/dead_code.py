"""Removes what no write depends on, carried values and branch results included."""

from __future__ import annotations

from shark_tk.ir import control_ops
from shark_tk.ir.core import Program, Region, Value
from shark_tk.ir.dependence import Item, backward_slice
from shark_tk.ir.memory_ops import Write


def remove_dead_code(program: Program) -> None:
    writes = [op for op in program.body.walk() if isinstance(op.kind, Write)]
    _sweep(program.body, backward_slice(program.body, writes))


def _sweep(region: Region, live: set[Item]) -> None:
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
