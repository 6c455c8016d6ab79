"""Passes a tile that is too large for shared memory between threads, a piece at a time.

The tile stays in registers. For each piece, its owners copy it to a window in shared memory, and
the readers pick what they need from there, into registers of their own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from shark_tk.compiler.gpu.layout import Layout
from shark_tk.compiler.gpu.placement import Placement, Spreads, Step
from shark_tk.compiler.plan import fusion, indices, nodes, substitution
from shark_tk.compiler.plan.nodes import Axis, Element, Node, Read, Slot, Var
from shark_tk.compiler.plan.statements import Contraction, For, Nest, Plan, Statement, Write
from shark_tk.errors import Location
from shark_tk.ir import dtypes

# The work grows with the square of the size. This is the accumulator of a 256 by 256 product.
_LARGEST_BYTES = 256 << 10
_WINDOW_SHARE = 4  # the rest of shared memory is for operands and smaller tiles


def stage_a_tile(plan: Plan, layout: Layout) -> bool:
    """Takes the largest tile that can be out of shared memory. False if there is none."""
    placement, window_bytes = layout.placement, layout.target.shared_bytes // _WINDOW_SHARE
    for slot in sorted(layout.places, key=_bytes, reverse=True):
        if window_bytes < _bytes(slot) <= _LARGEST_BYTES and slot not in placement.operands:
            stager = _Stager(placement, slot, window_bytes // slot.dtype.itemsize)
            stager.block(plan.body)
            if stager.has_changed:
                return True
    return False


class _Stager:
    def __init__(self, placement: Placement, slot: Slot, room: int) -> None:
        self._placement, self._slot, self._room = placement, slot, room
        self._home = _as_written(placement, slot)
        self.has_changed = False

    def block(self, block: list[Statement]) -> None:
        result: list[Statement] = []
        for statement in block:
            for nested in statement.blocks():
                self.block(nested)
            if isinstance(statement, Nest | Contraction):
                substitution.rewrite(statement, functools.partial(self._stage, statement, result))
            result.append(statement)
        block[:] = result

    def _stage(self, step: Step, before: list[Statement], node: Node) -> Node:
        """A read from another thread becomes one of a tile that is gathered beforehand."""
        if not isinstance(node, Read) or node.element.memory.storage is not self._slot:
            return node
        axes = tuple(axis for axis in step.axes if axis in node.axes)
        sizes = [nodes.static_value(axis.extent) or 0 for axis in axes]
        is_own = self._placement.spreads(node.element, step) == self._home
        if is_own or len(axes) < len(node.axes) or 0 in sizes:  # or there is no such tile
            return node
        extents = tuple(axis.extent for axis in axes)
        gathered = Element(Slot(node.dtype, extents, tuple(sizes), step.location), axes, ())
        before += self._gather(node, gathered, axes, step.location)
        self.has_changed = True
        return nodes.read(gathered)

    def _gather(
        self, read: Read, gathered: Element, axes: tuple[Axis, ...], location: Location | None
    ) -> list[Statement]:
        slot, wanted = self._slot, read.element.indices
        # The dim of which the least is read goes outermost, so that what is read lies together.
        order = sorted(
            range(len(wanted)),
            key=lambda dim: _reach(wanted[dim], slot.capacity[dim])[1] / slot.capacity[dim],
        )

        def flat(point: Sequence[Node]) -> Node:
            return indices.flatten([point[x] for x in order], [slot.capacity[x] for x in order])

        first, length = _reach(flat(wanted), math.prod(slot.capacity))
        size = min(max(length, 2), self._room)  # a lone element would be put in registers
        window = Slot(slot.dtype, (nodes.const(size),), (size,), slot.location)
        count = nodes.const(-(-length // size))
        counter = Var(dtypes.index, (), "i", True, count)
        start = indices.add(first, indices.mul(counter, size))

        own = tuple(map(fusion.new_axis, slot.extents))
        offered = indices.locate(window, [indices.sub(flat(own), start)])
        taken = indices.locate(window, [indices.sub(flat(wanted), start)], *read.element.guards)
        body: list[Statement] = [
            Nest(
                location, fusion.axes_of(own), [Write(offered, nodes.read(Element(slot, own, ())))]
            ),
            Nest(location, axes, [Write(gathered, nodes.read(taken, nodes.read(gathered)))]),
        ]
        return [
            Nest(location, axes, [Write(gathered, read.pad)]),
            For(location, body, [], counter, (indices.ZERO, count, indices.ONE)),
        ]


def _reach(index: Node, size: int) -> tuple[Node, int]:
    """The first and the number of the positions, out of `size`, that a nest's index may take."""
    first, length = index, 1
    for term, factor in indices.terms(index)[0].items():
        extent = nodes.static_value(term.extent) if isinstance(term, Axis) else None
        if extent is not None:
            first = indices.weighted_sum(
                [(first, 1), (term, -factor), (extent - 1, min(factor, 0))]
            )
            length += abs(factor) * (extent - 1)
    return (indices.ZERO, size) if first.axes or length >= size else (first, length)


def _as_written(placement: Placement, slot: Slot) -> Spreads | None:
    return next(
        placement.spreads(place, step)
        for step in placement.steps
        for place in step.targets()
        if isinstance(place, Element) and place.memory.storage is slot
    )


def _bytes(slot: Slot) -> int:
    return math.prod(slot.capacity) * slot.dtype.itemsize
