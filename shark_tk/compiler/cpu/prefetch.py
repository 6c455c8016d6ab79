"""Decides what to fetch from memory before it is needed, where the hardware cannot guess it.

That is the next rows of a tile, each on a page of its own, and the row of the next program,
which can arrive while this one is busy computing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from shark_tk.compiler.cpu.vectorize import weight_of
from shark_tk.compiler.plan import indices, nodes
from shark_tk.compiler.plan.nodes import Array, Axis, Element, Node, Read, Var
from shark_tk.compiler.plan.statements import Nest, Statement, effects_of

_MAX_STREAMS = 4
_ROWS_AHEAD = 4


class Stream(NamedTuple):
    """The row of `element` along `run`, as it will be once `counter` has grown by `step`."""

    element: Element
    run: Axis
    counter: Var | Axis
    step: int


def for_next_rows(nest: Nest, run: Axis | None) -> list[Stream]:
    """In a tile of short rows, each row fetches one a little further down."""
    others = [axis for axis in nest.axes if axis is not run]
    if run is None or len(others) != 1 or nodes.static_value(run.extent) is None:
        return []
    elements = _reads(nest) + _writes(nest)
    return list(_streams(elements, run, others[0], _ROWS_AHEAD))[:_MAX_STREAMS]


def for_next_program(body: Sequence[Statement], program_id: Var) -> dict[Statement, list[Stream]]:
    """Of several passes along a row, the busiest fetches the next row, and this one's output."""
    passes = [x for x in body if isinstance(x, Nest) and len(x.axes) == 1]
    passes = [x for x in passes if x.axes == passes[0].axes]
    if len(passes) < 2:
        return {}
    changed = set(effects_of(*body).writes)
    host = max(passes[1:], key=_weight)
    position = passes.index(host)
    (run,) = host.axes
    reads = dict.fromkeys(x for nest in passes[:position] for x in _reads(nest))
    writes = [x for nest in passes[position + 1 :] for x in _writes(nest)]
    streams = [*_streams(reads, run, program_id, 1, changed)]
    streams += _streams(writes, run, program_id, 0, changed)
    return {host: streams[:_MAX_STREAMS]}


def _weight(nest: Nest) -> int:
    """What a cache holds counts as read, not as computed."""
    is_filling = any(isinstance(x.memory, nodes.Slot) for x in _writes(nest))

    def children(node: Node) -> Sequence[Node]:
        return () if isinstance(node, nodes.Cached) and not is_filling else node.args

    return sum(weight_of(node) for node in nodes.walk(nest.roots(), children) if node.axes)


def _reads(nest: Nest) -> list[Element]:
    return [node.element for node in nodes.walk(nest.roots()) if isinstance(node, Read)]


def _writes(nest: Nest) -> list[Element]:
    return [target for target in nest.targets() if isinstance(target, Element)]


def _streams(
    elements: Iterable[Element],
    run: Axis,
    counter: Var | Axis,
    step: int,
    changing: Collection[object] = (),
) -> Iterator[Stream]:
    """The accesses that move with the counter, and whose next place is known ahead of time."""
    for element in elements:
        if not isinstance(element.memory, Array) or not element.indices:
            continue
        *leading, last = (indices.terms(index)[0] for index in element.indices)
        terms = set(last).union(*leading)
        others = terms - {run, counter}
        is_known = all(isinstance(x, Var) and x not in changing for x in others)
        is_row = last.get(run) == 1 and not any(run in factors for factors in leading)
        if is_known and is_row and counter in terms:
            yield Stream(element, run, counter, step)
