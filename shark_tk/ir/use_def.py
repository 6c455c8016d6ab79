"""Use-def chains: what each operation, value and symbol needs, by data or by control flow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from shark_tk.ir import ops, symbolic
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


def direct_uses(op: Op) -> list[Value | Symbol]:
    """The operands, and the symbols in the attributes. What the regions use is left out."""
    return [*op.operands, *symbolic.symbols_in(op.primitive.dims())]


def definitions(op: Op) -> Sequence[Value | Symbol]:
    """What an operation gives those that follow it: its results, or the symbol that it binds."""
    return [op.primitive.symbol] if isinstance(op.primitive, ops.Define) else op.results


def local_values(body: Region) -> set[Value]:
    """The arguments and results in a region, and in those nested in it."""
    arguments = (region.arguments for region in body.all_regions())
    return {x for op in body.walk() for x in op.results}.union(*arguments)


def used_values(body: Region) -> set[Value]:
    """The values that some operation reads, or some region yields."""
    return {value for op in body.ops for value in op.inputs()}


def backward_slice(body: Region, roots: Iterable[Item]) -> set[Item]:
    """The roots, and all that they need."""
    return reachable(roots, use_def_graph(body))


def use_def_graph(body: Region) -> dict[Item, list[Item]]:
    """What each item needs directly."""
    needs: dict[Item, list[Item]] = {}
    for item, needed in _edges(body, None):
        needs.setdefault(item, []).extend(needed)
    return needs


def _edges(region: Region, parent: Op | None) -> Iterator[tuple[Item, Sequence[Item]]]:
    for op in region.ops:
        primitive = op.primitive
        yield op, [*symbolic.symbols_in(primitive.dims()), *([parent] if parent else [])]
        for defined in definitions(op):
            yield defined, [op]
        for nested in op.regions:
            yield from _edges(nested, op)
        if isinstance(primitive, ops.Loop):
            yield op, primitive.controls(op)
            for initial, argument, yielded, result in primitive.carried(op):
                yield result, [argument]
                yield argument, [initial, yielded, result]
        elif isinstance(primitive, ops.If):
            yield op, [op[primitive.condition]]
            yield from primitive.choices(op).items()
        else:
            yield op, [*op.operands, *(value for nested in op.regions for value in nested.yields)]
