"""Bounds inference: how far along each axis a tile matters to what is stored in arrays.

Loops stop at that limit, so a tile that hangs over the edge of the output costs only what is stored
of it. Beyond its limit a slot holds stale values, which are read only to compute other such values.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from shark_tk.compiler.codegen.common.scheduling import Leaf, elements_read, find
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Apply, Axis, Element, Node, Read, Slot, Var

# A product may round its depth up to a multiple of this, and so read some of the zero padding.
DEPTH_MULTIPLE = 16
_MAX_BOUNDS = 4  # for one axis, since every nest that contributes to it computes them all

# The part of an axis that is needed: up to the greatest of these bounds, or all of it if None.
_Need: TypeAlias = frozenset[Node] | None


class InferredBounds:
    """Propagates the bounds of the stores to arrays backwards, through the slots that they read."""

    def __init__(self, loop_ir: st.LoopProgram) -> None:
        self._reads: dict[Leaf, list[Element]] = {}  # of each statement, in program order
        self._whole: set[Leaf] = set()  # atomics and scans, which must run to their ends
        self._needs: dict[tuple[Slot, int], _Need] = {}
        self._in_scope: dict[Slot, frozenset[Node]] = {}  # the variables defined at all its uses
        self._assigning: dict[Node, st.Nest] = {}  # the nest that sets each variable
        # The nests that only check whether a product may skip the padding along one axis.
        self._padding_checks: dict[Leaf, tuple[st.Contraction, Axis]] = {}
        self._collect(loop_ir.body, frozenset(loop_ir.given))
        before = None
        while before != self._needs:  # to a fixed point, since loops carry tiles backwards
            before = dict(self._needs)
            for statement in filter(self.is_needed, reversed(self._reads)):
                self._propagate(statement)

    def is_needed(self, statement: Leaf) -> bool:
        """False for a padding check along an axis that has a limit, which takes its place."""
        check = self._padding_checks.get(statement)
        return check is None or self._need_along(*check) is None

    def limits(self, statement: Leaf) -> dict[Axis, Node]:
        """Where each axis may stop, for those that may stop short of their extent."""
        needs = {axis: self._need_along(statement, axis) for axis in statement.axes}
        return {
            axis: indices.minimum(_greatest(need), axis.extent)
            for axis, need in needs.items()
            if need is not None
        }

    def _collect(self, block: Sequence[st.Statement], scope: frozenset[Node]) -> None:
        for statement in block:
            if isinstance(statement, Leaf):
                self._record(statement, scope)
            after = scope.union(x for x in statement.targets() if isinstance(x, Var))
            inside = after if isinstance(statement, st.LoopStatement) else scope
            counter = [statement.counter] if isinstance(statement, st.ForLoop) else []
            for nested in statement.blocks():
                self._collect(nested, inside.union(counter))
            scope = after

    def _record(self, statement: Leaf, scope: frozenset[Node]) -> None:
        self._reads[statement] = elements_read(statement.roots())
        effects = st.effects_of(statement)
        for slot in (*effects.reads, *effects.writes):
            if isinstance(slot, Slot):
                self._in_scope[slot] = self._in_scope.get(slot, scope) & scope
        if isinstance(statement, st.Contraction):
            for axis, live in zip(statement.axes, statement.live, strict=False):
                if live in self._assigning:
                    self._padding_checks[self._assigning[live]] = statement, axis
        elif statement.is_atomic or find(nodes.InlineScan, statement.roots()):
            self._whole.add(statement)
        elif isinstance(target := statement.targets()[0], Var):
            self._assigning[target] = statement

    def _propagate(self, statement: Leaf) -> None:
        along: dict[Node, _Need] = {x: self._need_along(statement, x) for x in statement.axes}
        for element in self._reads[statement]:
            if isinstance(element.memory, Slot):
                self._require(element.memory, map(along.get, element.indices))
        if isinstance(statement, st.Contraction):
            rows, columns = along.values()
            depth = statement.live[2]
            rounded = indices.mul(indices.ceil_divide(depth, DEPTH_MULTIPLE), DEPTH_MULTIPLE)
            deep = None if depth is statement.left.extents[1] else frozenset([rounded])
            self._require(statement.left, (rows, deep))
            self._require(statement.right, (deep, columns))

    def _require(self, slot: Slot, needs: Iterable[_Need]) -> None:
        storage = slot.storage
        for dim, need in enumerate(needs):
            # A bound must mean the same where the slot is written as where it is read.
            usable = need if self._in_scope[storage].issuperset(find(Var, need or ())) else None
            self._needs[storage, dim] = _union([self._need_of(storage, dim), usable])

    def _need_of(self, slot: Slot, dim: int) -> _Need:
        return self._needs.get((slot.storage, dim), frozenset())

    def _need_along(self, statement: Leaf, axis: Axis) -> _Need:
        if statement in self._whole:
            return None
        return _union(self._target_need(target, axis) for target in statement.targets())

    def _target_need(self, target: st.Place, axis: Axis) -> _Need:
        if isinstance(target, Var):
            return None
        if isinstance(target.memory, Slot):
            is_along = axis in target.indices
            return self._need_of(target.memory, target.indices.index(axis)) if is_along else None
        for guard in target.guards:
            if isinstance(guard, Apply) and guard.name == "in_range":
                factor, rest = indices.split_off(guard.args[0], axis) or (0, axis)
                room = indices.sub(guard.args[1], rest)
                if factor == 1 and not any(isinstance(x, Read | Axis) for x in nodes.walk([room])):
                    return frozenset([room])
        return None


def _union(needs: Iterable[_Need]) -> _Need:
    total: frozenset[Node] = frozenset()
    for need in needs:
        if need is None:
            return None
        total |= need
    return total if len(total) <= _MAX_BOUNDS else None


def _greatest(bounds: frozenset[Node]) -> Node:
    ordered: list[Node] = [indices.ZERO, *sorted(bounds, key=lambda x: x.serial)]
    return functools.reduce(indices.maximum, ordered)
