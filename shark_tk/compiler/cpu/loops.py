"""Emits loop nests: an unmasked, unrolled interior and a masked edge along the vector axis."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shark_tk.compiler.cpu import scans
from shark_tk.compiler.cpu.elements import ElementEmitter, Lanes
from shark_tk.compiler.cpu.interior import find_interior
from shark_tk.compiler.cpu.layout import Layout
from shark_tk.compiler.cpu.memory import Memories
from shark_tk.compiler.cpu.vectorize import weight_of
from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.numbers import Num, iota, lesser, select
from shark_tk.compiler.plan import indices, monoids, nodes
from shark_tk.compiler.plan.nodes import (
    Apply,
    Axis,
    Cached,
    Element,
    Fold,
    Monoid,
    Node,
    Pick,
    Read,
    Running,
)
from shark_tk.compiler.plan.statements import Nest, Reduction, Write
from shark_tk.ir import dtypes

# Unrolling hides latency in a light body. A heavy one has enough to overlap already, and a huge
# one is emitted only once, with masks, to bound the compile time.
_UNROLL_BY_WEIGHT = ((64, 4), (160, 2), (600, 1))
_SUM_BLOCK = 128  # terms that one accumulator takes, so that long float sums stay accurate


@dataclass(frozen=True)
class _Work:
    """What the innermost loop of a nest does."""

    roots: Sequence[Node]
    targets: Sequence[Element]
    vector: Axis | None


class LoopEmitter(ElementEmitter):
    def __init__(self, layout: Layout, memories: Memories) -> None:
        super().__init__(layout, memories)
        self._vectorizer = layout.vectorizer()
        self._bound: list[Axis] = []
        self._parts: dict[Node, list[Num]] = {}

    def nest(self, nest: Nest) -> None:
        targets = [target for target in nest.targets() if isinstance(target, Element)]
        work = _Work(nest.roots(), targets, self._vectorizer.for_nest(nest).axis)
        reductions = [step for step in nest.steps if isinstance(step, Reduction)]
        monoid = monoids.product([step.monoid for step in reductions])

        def element() -> list[Num]:
            terms = []
            for step in nest.steps:
                if isinstance(step, Write):
                    self.write(step)
                else:
                    terms += self.values(step.values)
            return terms

        def line() -> list[Num]:
            results = iter(self._reduce(nest.reduced, work, monoid, element))
            for step in reductions:
                self.assign(step.target, [next(results) for _ in step.values][-1])
            return []

        kept = _ordered([axis for axis in nest.axes if axis not in nest.reduced], work)
        # A cache that does not fit is not filled.
        shared = set.intersection(*(set(x.guards) for x in targets)) if targets else set()
        needed = (
            [guard for guard in targets[0].guards if guard in shared and not guard.axes]
            if targets and nest.axes and not reductions and not nest.is_atomic
            else []
        )
        with self.scope():
            condition = self.value(indices.all_of(needed)) if needed else None
            with self._assuming(needed):
                control.when(condition, lambda: self._loops(kept, work, monoids.NOTHING, line))

    def inputs(self, node: Node) -> Sequence[Node]:
        return () if isinstance(node, Fold | Running) else super().inputs(node)

    def compute(self, node: Node) -> Num:
        if isinstance(node, Pick):
            return self._parts[node.args[0]][node.position]
        if not isinstance(node, Fold):
            return super().compute(node)
        # A fold that differs between the lanes in hand runs in them. Another picks its own.
        outer = self.lanes
        vector = None if self.width_of([node]) else self._vectorizer.for_fold(node).axis
        self.lanes = outer if self.width_of([node]) else None
        work = _Work(node.values, (), vector)
        results = self._reduce(node.over, work, node.monoid, lambda: self.values(node.values))
        self.lanes = outer
        self._parts[node] = results
        return results[0]

    def _reduce(
        self, axes: Sequence[Axis], work: _Work, monoid: Monoid, body: Callable[[], list[Num]]
    ) -> list[Num]:
        results = self._loops(_ordered(axes, work), work, monoid, body)
        if work.vector in axes:
            results = [x.lane(0) for x in self._narrow(monoid, results, 1)]
        return results

    def _loops(
        self, axes: Sequence[Axis], work: _Work, monoid: Monoid, body: Callable[[], list[Num]]
    ) -> list[Num]:
        """Combine what the body gives over the axes. With a vector axis, lane by lane."""
        if not axes:
            with self.scope():
                return body()
        axis, inner = axes[0], functools.partial(self._loops, axes[1:], work, monoid, body)
        with self.scope():
            self._hoist(work.roots)
            streams = [
                x for x in nodes.walk(work.roots) if isinstance(x, Running) and x.axis is axis
            ]
            if work.vector in axes:
                width = self._native_width(work)
            else:
                width = self.lanes.width if self.lanes else 0
            total = self._identity(monoid, width)
            if streams:
                return self._stream(
                    axis, streams, width if axis is work.vector else 0, monoid, total, inner
                )
            if axis is work.vector:
                return self._vector_loop(axis, work, monoid, total, inner)

            def step(counter: Num) -> list[Num]:
                with self.at(axis, counter):
                    return inner()

            return self._accumulate(indices.ZERO, axis.extent, 1, monoid, total, step)

    def _vector_loop(
        self,
        axis: Axis,
        work: _Work,
        monoid: Monoid,
        total: list[Num],
        body: Callable[[], list[Num]],
    ) -> list[Num]:
        width, extent = self._native_width(work), axis.extent
        varying = [node for node in nodes.walk(work.roots) if axis in node.axes]
        wide = width * self._unrolling(varying, width, extent)
        start = length = indices.add(0)
        if wide:
            elements = [node.element for node in varying if isinstance(node, Read)] + [
                *work.targets
            ]
            guards = [guard for x in elements for guard in x.guards if guard not in self.assumed]
            interior = find_interior(axis, guards, self._bound)
            start = _round_down(
                indices.add(indices.minimum(interior.start, extent), width - 1), width
            )
            length = _round_down(indices.maximum(indices.sub(interior.stop, start), 0), wide)

            def interior_step(counter: Num) -> list[Num]:
                with self._assuming(interior.guards), self.at(axis, counter, wide):
                    return body()

            if length is not indices.ZERO:
                empty = self._identity(monoid, wide)
                total = self._accumulate(
                    start, indices.add(start, length), wide, monoid, empty, interior_step
                )
                total = self._narrow(monoid, total, width)

        # One masked loop covers what lies before the interior and what lies after it.
        skipped = self.value(length)

        def edge_step(counter: Num) -> list[Num]:
            if start is indices.ZERO:
                position = counter + skipped
            else:
                position = select(counter < self.value(start), counter, counter + skipped)
            with self.at(axis, position, width, is_masked=True):
                return self._masked(body(), monoid)

        return self._accumulate(
            indices.ZERO,
            indices.sub(extent, length),
            width,
            monoid,
            total,
            edge_step,
            is_long=not wide or start is not indices.ZERO or bool(interior.guards),
        )

    def _stream(
        self,
        axis: Axis,
        streams: Sequence[Running],
        width: int,
        monoid: Monoid,
        total: list[Num],
        body: Callable[[], list[Num]],
    ) -> list[Num]:
        """A loop that goes in order, and carries each scan's value so far."""
        extent, step = self.value(axis.extent), max(width, 1)
        last = self.value(_round_down(indices.sub(axis.extent, 1), step))
        starts = [
            value.broadcast(self.width_of([stream]))
            for stream in streams
            for value in self.values(stream.start)
        ]

        def trip(counter: Num, carried: list[Num]) -> list[Num]:
            so_far, states, following = carried[: len(total)], iter(carried[len(total) :]), []
            with self.at(
                axis, last - counter if streams[0].reverse else counter, width, is_masked=True
            ):
                for stream in streams:
                    state, values = [next(states) for _ in stream.start], self.values(stream.values)
                    if width:
                        values = self._masked(values, stream.monoid)
                        results, state = scans.across_lanes(self, stream, state, values)
                    else:
                        results = state = self.combine(stream.monoid, state, values)
                    self.bind(stream, results[0])
                    self._parts[stream] = results
                    following += state
                terms = self._masked(body(), monoid) if width else body()
            return [*self.combine(monoid, so_far, terms), *following]

        return control.loop(0, extent, step, [*total, *starts], trip)[: len(total)]

    def _accumulate(
        self,
        start: Node,
        stop: Node,
        step: int,
        monoid: Monoid,
        total: list[Num],
        body: Callable[[Num], list[Num]],
        *,
        is_long: bool = True,
    ) -> list[Num]:
        length = nodes.static_value(indices.sub(stop, start))
        if length is not None and length <= 0:
            return total
        first, last = self.values((start, stop))

        def add(counter: Num, so_far: list[Num]) -> list[Num]:
            with self.scope():
                return self.combine(monoid, so_far, body(counter))

        block = step * _SUM_BLOCK
        if not (monoid.rounds and is_long) or (length is not None and length <= 2 * block):
            return control.loop(first, last, step, total, add)

        def add_block(counter: Num, so_far: list[Num]) -> list[Num]:
            with self.scope():
                empty = self._identity(monoid, total[0].lanes)
                part = control.loop(
                    counter, counter + lesser(last - counter, block), step, empty, add
                )
                return self.combine(monoid, so_far, part)

        return control.loop(first, last, block, total, add_block)

    @contextlib.contextmanager
    def at(
        self, axis: Axis, start: Num, width: int = 0, *, is_masked: bool = False
    ) -> Iterator[None]:
        """Inside one iteration: at one step of the axis, or with `width` at a vector of them."""
        outer = self.lanes
        with self.scope():
            if width:
                known = nodes.static_value(axis.extent)
                mask = None
                if is_masked and (known is None or known % width):
                    narrow = dtypes.i32 if width <= 16 else dtypes.i8
                    left = lesser(self.value(axis.extent) - start, width)
                    mask = iota(width, narrow) < left.to(narrow)
                self.lanes = Lanes(axis, width, start, mask)
            self.bind(axis, start + iota(width) if width else start)
            self._bound.append(axis)
            yield
            self._bound.pop()
        self.lanes = outer

    @contextlib.contextmanager
    def _assuming(self, guards: Sequence[Node] | frozenset[Node]) -> Iterator[None]:
        outer, self.assumed = self.assumed, self.assumed.union(guards)
        yield
        self.assumed = outer

    def _hoist(self, roots: Sequence[Node]) -> None:
        """Emit, ahead of a loop, all that does not depend on it."""
        bound = frozenset(self._bound)

        def is_ready(node: Node) -> bool:
            return node.axes <= bound

        def children(node: Node) -> Sequence[Node]:
            if is_ready(node):
                return ()
            return (node.args[0], node.args[2]) if isinstance(node, Cached) else node.args

        self.values(filter(is_ready, nodes.walk(roots, children)))

    def _identity(self, monoid: Monoid, width: int) -> list[Num]:
        return [value.broadcast(width) for value in self.values(monoid.identity)]

    def _masked(self, values: Sequence[Num], monoid: Monoid) -> list[Num]:
        assert self.lanes
        mask, width = self.lanes.mask, self.lanes.width
        if mask is None:
            return [value.broadcast(width) for value in values]
        return list(map(functools.partial(select, mask), values, self.values(monoid.identity)))

    def _narrow(self, monoid: Monoid, values: list[Num], width: int) -> list[Num]:
        """Combine the halves of the vectors until `width` lanes are left."""
        while values and (lanes := values[0].lanes) > width:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            low, high = ([value.shuffle(half) for value in values] for half in halves)
            values = self.combine(monoid, low, high)
        return values

    def _native_width(self, work: _Work) -> int:
        assert work.vector
        parts = [x for x in nodes.walk(work.roots) if work.vector in x.axes and _is_data(x)]
        sizes = [x.dtype.itemsize for x in parts] + [x.memory.dtype.itemsize for x in work.targets]
        width = self.layout.target.vector_bytes // min(max(sizes, default=4), 4)
        known = nodes.static_value(work.vector.extent)
        return width if known is None else min(width, 1 << max(known - 1, 1).bit_length())

    def _unrolling(self, varying: Sequence[Node], width: int, extent: Node) -> int:
        """How many native vectors the interior takes at once, or 0 for no interior."""
        data = list(filter(_is_data, varying))
        weight = sum(map(weight_of, data))
        factor = next((factor for limit, factor in _UNROLL_BY_WEIGHT if weight <= limit), 0)
        if factor > 1 and any(x.dtype.itemsize == 8 and x.dtype is not dtypes.index for x in data):
            factor //= 2
        known = nodes.static_value(extent)
        while factor and known is not None and known < width * factor:
            factor //= 2
        return factor


def _is_data(node: Node) -> bool:
    return isinstance(node, Read | Pick) or (isinstance(node, Apply) and node.name != "in_range")


def _round_down(value: Node, multiple: int) -> Node:
    """The multiple is a power of two."""
    if (known := nodes.static_value(value)) is not None:
        return nodes.const(known & -multiple)
    return nodes.apply("and", dtypes.index, value, nodes.const(-multiple))


def _ordered(axes: Sequence[Axis], work: _Work) -> list[Axis]:
    """Outermost the axes that inner folds depend on, so that those hoist. Innermost a scan's."""
    parts = list(nodes.walk(work.roots))
    folds = [node for node in parts if isinstance(node, Fold)]
    streamed = {node.axis for node in parts if isinstance(node, Running)}

    def depth(axis: Axis) -> tuple[bool, int, bool]:
        return axis in streamed, -sum(axis in fold.axes for fold in folds), axis is work.vector

    return sorted(axes, key=depth)
