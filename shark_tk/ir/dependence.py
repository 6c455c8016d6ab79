"""What each operation, value and symbol needs, through data and through control flow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, TypeVar

from shark_tk.ir import control_ops, ops, symbolic
from shark_tk.ir.core import Op, Region, Value
from shark_tk.ir.symbolic import Symbol

Item: TypeAlias = Op | Value | Symbol
Vertex = TypeVar("Vertex")


def reachable(roots: Iterable[Vertex], edges: Mapping[Vertex, Iterable[Vertex]]) -> set[Vertex]:
    """The roots, and all that the edges lead to from them."""
    found: set[Vertex] = set()
    pending = list(roots)
    while pending:
        if (vertex := pending.pop()) not in found:
            found.add(vertex)
            pending += edges.get(vertex, ())
    return found


def backward_slice(body: Region, roots: Iterable[Item]) -> set[Item]:
    """The roots, and all that they need."""
    return reachable(roots, dependence_graph(body))


def dependence_graph(body: Region) -> dict[Item, list[Item]]:
    """What each item needs directly."""
    needs: dict[Item, list[Item]] = {}
    for item, needed in _dependences(body, None):
        needs.setdefault(item, []).extend(needed)
    return needs


def _dependences(region: Region, parent: Op | None) -> Iterator[tuple[Item, list[Item]]]:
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
