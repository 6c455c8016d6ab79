"""Loop collapsing: two axes that walk through memory as one become one, as in H x W x 3 images."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Apply, ArrayBinding, Axis, Element, Node, Read, Slot

_LONG_AXIS = 64  # an inner axis this long fills its vectors well enough
_FAR = 1 << 62


class AxisPair(NamedTuple):
    outer: Axis
    inner: Axis


def collapsible_axes(nest: st.Nest, is_dense: Callable[[Slot], bool]) -> AxisPair | None:
    """A pair that appears only as the last two indices of accesses to whole, adjacent rows."""
    for pair in map(AxisPair._make, itertools.permutations(nest.axes, 2)):
        is_short = (nodes.static_value(pair.inner.extent) or 0) < _LONG_AXIS
        is_alike = (pair.outer in nest.reduced) == (pair.inner in nest.reduced)
        if is_short and is_alike and not nest.is_atomic and _fits(nest, pair, is_dense):
            return pair
    return None


def _fits(nest: st.Nest, pair: AxisPair, is_dense: Callable[[Slot], bool]) -> bool:
    def other_parts(element: Element) -> Sequence[Node]:
        if not _runs_along_rows(element, pair, is_dense):
            return element.nodes
        return [*element.indices[:-2], *(x for x in element.guards if not _row_check(x, pair))]

    def children(node: Node) -> Sequence[Node]:
        return (*other_parts(node.element), node.pad) if isinstance(node, Read) else node.args

    roots = [
        x for place in nest.targets() if isinstance(place, Element) for x in other_parts(place)
    ]
    roots += [value for step in nest.steps for value in step.values]
    return not any(node in pair for node in nodes.walk(roots, children))


def _runs_along_rows(element: Element, pair: AxisPair, is_dense: Callable[[Slot], bool]) -> bool:
    memory, width = element.memory, pair.inner.extent
    if element.indices[-1:] != (pair.inner,) or memory.extents[-1] is not width:
        return False
    if isinstance(memory, ArrayBinding):
        is_adjacent = memory.strides[-2:] in ((), (width, indices.ONE))
    else:
        is_adjacent = memory.capacity[-1] == nodes.static_value(width) and is_dense(memory)
    return is_adjacent and len(element.indices) > 1 and bool(_first_row(element.indices[-2], pair))


def _first_row(index: Node, pair: AxisPair) -> Node | None:
    factor, rest = indices.split_off(index, pair.outer) or (0, index)
    return rest if factor == 1 and pair.inner not in rest.axes else None


def _row_check(guard: Node, pair: AxisPair) -> tuple[Node, Node] | None:
    """The first row and the number of rows, if the guard is a bounds check of the outer axis."""
    if not (isinstance(guard, Apply) and guard.name == "in_range") or guard.args[1].axes:
        return None
    first = _first_row(guard.args[0], pair)
    return (first, guard.args[1]) if first and not first.axes else None


def collapsed(nest: st.Nest, pair: AxisPair) -> tuple[st.Nest, Axis]:
    """A copy with one axis for the two, and that axis. Its last indices run past their rows."""
    rows, width = pair.outer.extent, pair.inner.extent
    flat = Axis(pair.inner.dtype, (), indices.mul(rows, width))

    def flat_guard(guard: Node) -> Node:
        if not (check := _row_check(guard, pair)):
            return guard
        # The rows that pass are clamped before they are scaled, so that nothing wraps.
        first, size = indices.maximum(check[0], indices.sub(0, rows)), check[1]
        low = indices.clamp(indices.sub(0, first), rows)
        high = indices.clamp(indices.sub(indices.minimum(size, _FAR), first), rows)
        count = indices.mul(indices.maximum(0, indices.sub(high, low)), width)
        return indices.in_range(indices.sub(flat, indices.mul(low, width)), count)

    def flat_element(element: Element) -> Element:
        if element.indices[-1:] != (pair.inner,):
            return element
        row = indices.sub(element.indices[-2], pair.outer)
        at, guards = (*element.indices[:-2], row, flat), tuple(map(flat_guard, element.guards))
        return Element(element.memory, at, guards)

    def flat_read(node: Node) -> Node:
        return nodes.read(flat_element(node.element), node.pad) if isinstance(node, Read) else node

    def merged(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(flat if x is pair.inner else x for x in axes if x is not pair.outer)

    steps = [dataclasses.replace(step) for step in nest.steps]
    copy = st.Nest(nest.location, merged(nest.axes), steps, merged(nest.reduced))
    st.rewrite_nodes(copy, flat_read)
    for step in steps:
        if isinstance(step.target, Element):
            step.target = flat_element(step.target)
    return copy, flat
