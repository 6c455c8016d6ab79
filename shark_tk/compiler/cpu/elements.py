"""Emits reads and writes of elements: one at a time, or a vector of them along one axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shark_tk.compiler.cpu.layout import Layout
from shark_tk.compiler.cpu.memory import Memories
from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.evaluator import Evaluator
from shark_tk.compiler.emit.numbers import Num, constant
from shark_tk.compiler.plan import indices
from shark_tk.compiler.plan.nodes import Axis, Cached, Element, Node, Read, Var
from shark_tk.compiler.plan.statements import Place, Write


class Lanes(NamedTuple):
    """The vector in hand covers `width` steps of `axis` from `start`."""

    axis: Axis
    width: int
    start: Num
    mask: Num | None  # which lanes are within the axis's extent


class ElementEmitter(Evaluator):
    def __init__(self, layout: Layout, memories: Memories) -> None:
        super().__init__()
        self.layout, self.memories = layout, memories
        self.lanes: Lanes | None = None
        self.assumed: frozenset[Node] = frozenset()  # guards that are known to hold here

    def width_of(self, nodes: Iterable[Node]) -> int:
        """The lanes of anything that depends on these nodes."""
        lanes = self.lanes
        return lanes.width if lanes and any(lanes.axis in node.axes for node in nodes) else 0

    def inputs(self, node: Node) -> Sequence[Node]:
        if isinstance(node, Read):
            return (self._address(node.element)[0], *self._guards(node.element), node.pad)
        return () if isinstance(node, Cached) else node.args

    def compute(self, node: Node) -> Num:
        if isinstance(node, Read):
            return self._read(node.element, self.value(node.pad))
        return self._cached(node) if isinstance(node, Cached) else super().compute(node)

    def write(self, step: Write) -> None:
        if step.atomically is None:
            return self.assign(step.target, self.value(step.value))
        assert isinstance(step.target, Element)
        memory, combine, value = step.target.memory, step.atomically, self.value(step.value)
        address = self.value(self.layout.address(step.target))
        condition = _all(self.values(self._guards(step.target)))
        nothing = constant(0, memory.dtype)

        def update() -> list[Num]:
            return [self.memories.update(memory, address, combine, value)]

        (old,) = (
            update()
            if condition is None
            else control.branch(condition, [nothing], update, lambda: [nothing])
        )
        return self.assign(step.old, old) if step.old else None

    def assign(self, place: Place, value: Num) -> None:
        if isinstance(place, Var):
            self.variables[place] = value
            return
        width = self.lanes.width if self.lanes else 0
        guards = self.values(self._guards(place))
        mask = self._mask([guard for guard in guards if guard.lanes], width)
        address, stride = self._start(place, width)
        value = value.broadcast(width)
        if stride == 0:  # every lane writes the same element
            address = address.broadcast(width)
        elif stride == -1:
            value, mask = _reversed(value), None if mask is None else _reversed(mask)
        uniform = _all([guard for guard in guards if not guard.lanes])
        control.when(uniform, lambda: self.memories.store(place.memory, address, value, mask))

    def _read(self, element: Element, pad: Num) -> Num:
        guards = self.values(self._guards(element))
        width = self.width_of(element.indices)
        address, stride = self._start(element, width)
        if width and stride != 0:
            mask = self._mask(guards, width)
            if stride != -1:
                return self.memories.load(element.memory, address, width, mask, pad)
            backward = None if mask is None else _reversed(mask.broadcast(width))
            return _reversed(
                self.memories.load(element.memory, address, width, backward, _reversed(pad))
            )
        if width or any(guard.lanes for guard in guards):  # one element, which some lanes want
            width = self.lanes.width if self.lanes else 0
            mask = self._mask(guards, width)
            return self.memories.load(element.memory, address.broadcast(width), width, mask, pad)
        condition = _all(guards)
        if condition is None:
            return self.memories.load(element.memory, address, 0)
        (value,) = control.branch(
            condition,
            [pad],
            lambda: [self.memories.load(element.memory, address, 0)],
            lambda: [pad],
        )
        return value

    def _cached(self, node: Cached) -> Num:
        fits, stored, computed = node.args
        if self.has(computed):  # this loop is the one that fills the cache
            return self.value(computed)
        if fits in self.assumed:
            return self.value(stored)

        def arm(source: Node) -> list[Num]:
            with self.scope():
                return [self.value(source)]

        like = constant(0, node.dtype, self.width_of([node]))
        return control.branch(self.value(fits), [like], lambda: arm(stored), lambda: arm(computed))[
            0
        ]

    def _guards(self, element: Element) -> list[Node]:
        return [guard for guard in element.guards if guard not in self.assumed]

    def _mask(self, guards: Sequence[Num], width: int) -> Num | None:
        within = [self.lanes.mask] if width and self.lanes and self.lanes.mask is not None else []
        return _all([*within, *guards])

    def _address(self, element: Element) -> tuple[Node, int | None]:
        """The address less the lanes' part, and the stride. Or every lane's address, and None."""
        address = self.layout.address(element)
        if self.lanes is None:
            return address, 0
        stride, rest = indices.split_off(address, self.lanes.axis) or (None, address)
        return (rest, stride) if stride in (-1, 0, 1) else (address, None)

    def _start(self, element: Element, width: int) -> tuple[Num, int | None]:
        """The lowest address of a contiguous access, or all the addresses of another."""
        node, stride = self._address(element)
        address = self.value(node)
        if stride and self.lanes:
            start = self.lanes.start
            address = address + start if stride == 1 else address - start - (width - 1)
        return address, stride


def _all(conditions: Sequence[Num]) -> Num | None:
    return functools.reduce(operator.and_, conditions) if conditions else None


def _reversed(value: Num) -> Num:
    return value.shuffle(range(value.lanes - 1, -1, -1)) if value.lanes else value
