"""Schedules the loops of the grid, of each nest, and of the folds inside nests.

`NestScheduler.schedule` chooses among the ways to run a nest, so a new vectorising transform of
one nest goes there. One that changes the loop IR itself is a pass, listed in pipeline.py.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shark_tk.compiler.analysis.privatization import privatizable
from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import Leaf, LoopRange
from shark_tk.compiler.codegen.cpu import schedule as sch
from shark_tk.compiler.codegen.cpu import vectorization
from shark_tk.compiler.codegen.cpu.bounds_inference import InferredBounds
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.codegen.cpu.prefetch import Prefetcher
from shark_tk.compiler.loop_ir import collapsing, indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.indices import ZERO
from shark_tk.compiler.loop_ir.nodes import (
    Apply,
    ArrayBinding,
    Axis,
    Element,
    Fold,
    Memory,
    Monoid,
    Node,
    Read,
    Slot,
)
from shark_tk.ir import dtypes

# Enough chunks to balance many cores, and few enough that tiny programs stay cheap. One flat axis
# of workgroups also avoids IREE's third, which has only 16 bits.
_MAX_CHUNKS = 256
_MAX_MERGING_CHUNKS = 16  # when each ends by merging a private copy
_PRIVATE_BYTES = 512 << 10  # the largest buffer to have such copies
# IREE's workers claim this many workgroups at a time. Long programs would then balance badly, so
# each chunk of them is followed by workgroups that do nothing.
_WORKGROUPS_PER_CLAIM = 8

# Within these limits, loop partitioning's arithmetic cannot wrap. Beyond them the guards stay.
_MAX_FACTOR = 1 << 18
_MAX_EXTENT = 1 << 40
_MAX_OFFSET = 1 << 61


def place_private_copies(
    loop_ir: st.LoopProgram, layout: ScratchLayout
) -> dict[ArrayBinding, sch.PrivateCopy]:
    copies = {}
    for name, (reduction, updates) in privatizable(loop_ir.program).items():
        array = loop_ir.arrays[name]
        room = _PRIVATE_BYTES // array.dtype.itemsize
        size = nodes.static_value(indices.span_of(array)) or room
        if size <= room:
            layout.reserve(slot := Slot(array.dtype, (nodes.const(size),), (size,), None))
            copies[array] = sch.PrivateCopy(slot, reduction, updates)
    return copies


def chunk_grid(loop_ir: st.LoopProgram, *, has_merges: bool) -> sch.GridSchedule:
    programs = functools.reduce(indices.mul, loop_ir.grid)
    chunks = _MAX_MERGING_CHUNKS if has_merges else _MAX_CHUNKS
    chunk = indices.ceil_divide(programs, chunks)
    statements = st.flattened(loop_ir.body)
    is_long = any(isinstance(x, st.LoopStatement | st.Contraction) for x in statements)
    spacing = _WORKGROUPS_PER_CLAIM if is_long or has_merges else 1
    return sch.GridSchedule(st.fastest_first(loop_ir), programs, chunk, chunks, spacing)


class _Computation(NamedTuple):
    """What the innermost loop of a nest or a fold does."""

    roots: Sequence[Node]
    written: Sequence[Element]
    reduced: Sequence[Axis]
    monoid: Monoid
    vector_axis: Axis | None
    nest: st.Nest | None = None  # a fold has none
    prefetch_condition: Node | None = None
    longest_step: int | None = None  # of the main loop
    longest_prefetching_step: int | None = None

    def ordered(self, axes: Sequence[Axis]) -> list[Axis]:
        return scheduling.loop_order(axes, self.roots, lambda axis: axis is self.vector_axis)

    def monoid_over(self, axis: Axis) -> Monoid:
        return self.monoid if axis in self.reduced else nodes.EMPTY_MONOID


class _Enclosing(NamedTuple):
    """What the loops around some point of a nest have established."""

    limits: Mapping[Axis, Node]
    axes: tuple[Axis, ...]  # outermost first
    assumed: frozenset[Node]  # the guards that are known to hold
    vector_axis: Axis | None = None
    lanes: int = 0

    def inside(self, axis: Axis, lanes: int = 0, proved: Iterable[Node] = ()) -> _Enclosing:
        inner = self._replace(axes=(*self.axes, axis), assumed=self.assumed.union(proved))
        return inner._replace(vector_axis=axis, lanes=lanes) if lanes else inner


class NestScheduler:
    """Schedules the loop IR's nests, and those that products add."""

    def __init__(
        self,
        layout: ScratchLayout,
        bounds: InferredBounds,
        prefetcher: Prefetcher,
        streamed: Mapping[Memory, Node],
    ) -> None:
        self.layout, self.bounds, self._prefetcher = layout, bounds, prefetcher
        self.vectorizer, self._streamed = layout.vectorizer(), streamed

    def schedule_rest(
        self, loop_ir: st.LoopProgram, done: Collection[Leaf]
    ) -> dict[Leaf, sch.StatementSchedule]:
        """A schedule for each nest that is not `done` already."""
        return {
            nest: self.schedule(nest) if self.bounds.is_needed(nest) else sch.Omitted.PADDING_CHECK
            for nest in st.flattened(loop_ir.body)
            if isinstance(nest, st.Nest) and nest not in done
        }

    def schedule(self, nest: st.Nest) -> sch.NestSchedule | sch.TransposeSchedule:
        """The best way to run one of the loop IR's nests."""
        limits = self.bounds.limits(nest)
        if found := self.vectorizer.transposition(nest):
            elements = scheduling.elements_read(nest.roots()) + scheduling.elements_written(nest)
            outer, inner = (
                tile_axis(axis, limits.get(axis, axis.extent), self.vectorizer.lanes, elements)
                for axis in (found.read_axis, found.write_axis)
            )
            return sch.TransposeSchedule(nest, found.reads, outer, inner)
        pair = collapsing.collapsible_axes(nest, self.layout.has_dense_rows)
        if pair and pair.inner not in limits:
            nest, flat = collapsing.collapsed(nest, pair)
            if rows := limits.pop(pair.outer, None):
                limits[flat] = indices.mul(rows, pair.inner.extent)
        return self.as_loops(nest, limits)

    def as_loops(
        self, nest: st.Nest, limits: Mapping[Axis, Node], outer_axes: tuple[Axis, ...] = ()
    ) -> sch.NestSchedule:
        """One loop for each axis, inside loops over `outer_axes` that the caller provides."""
        vector_axis = self.vectorizer.for_nest(nest).axis
        written, monoid = scheduling.elements_written(nest), scheduling.monoid_of(nest)
        roots = nest.roots()
        prefetches = self._prefetcher.for_nest(nest, vector_axis)
        condition = self._prefetcher.condition(nest, prefetches)
        work = _Computation(
            roots,
            written,
            nest.reduced,
            monoid,
            vector_axis,
            nest,
            condition if prefetches else None,
            self._prefetcher.longest_step(nest, vector_axis),
            self._prefetcher.longest_prefetching_step(nest, prefetches, vector_axis),
        )
        kept = [axis for axis in nest.axes if axis not in nest.reduced]
        preconditions = _preconditions(nest)
        enclosing = _Enclosing(limits, outer_axes, frozenset(preconditions))
        body = self._body(work.ordered(kept) + work.ordered(nest.reduced), work, enclosing)
        short_form = None
        if not self.layout.products and (form := self.vectorizer.short_form(nest)):
            work = _Computation(roots, written, nest.reduced, monoid, form.axis, nest)
            short = self._body(work.ordered(kept) + work.ordered(nest.reduced), work, enclosing)
            short_form = indices.in_range(form.extent, nodes.const(form.limit)), short
        return sch.NestSchedule(
            nest, limits, preconditions, prefetches, condition, body, short_form
        )

    def _body(self, axes: Sequence[Axis], work: _Computation, outer: _Enclosing) -> sch.LoopBody:
        """A fold is computed in the outermost body in which all its free axes are known."""
        known, newest = frozenset(outer.axes), frozenset(outer.axes[-1:])
        ready = (x for x in scheduling.find(Fold, work.roots) if newest <= x.axes <= known)
        folds = {fold: self._fold(fold, outer) for fold in ready}
        return sch.LoopBody(work.roots, folds, self._loop(axes, work, outer) if axes else None)

    def _fold(self, fold: Fold, outer: _Enclosing) -> sch.AxisLoop:
        """A fold that varies along the lanes runs in them. Any other has its own vector axis."""
        vector_axis = None
        if outer.vector_axis not in fold.axes:
            outer = outer._replace(vector_axis=None, lanes=0)
            vector_axis = self.vectorizer.for_fold(fold).axis
        work = _Computation(fold.values, (), fold.over, fold.monoid, vector_axis)
        return self._loop(work.ordered(fold.over), work, outer)

    def _loop(self, axes: Sequence[Axis], work: _Computation, outer: _Enclosing) -> sch.AxisLoop:
        """The loop over the first of the axes, with those over the others inside it."""
        axis, lanes, is_vectorized = axes[0], outer.lanes, axes[0] is work.vector_axis
        if work.vector_axis and work.vector_axis in axes:
            lanes = self.vectorizer.lanes_along(work.vector_axis, work.roots, work.written)
        scans = scheduling.scans_along(axis, work.roots)
        if is_vectorized and not scans:
            return self._vector_loop(axes, lanes, work, outer)
        body = self._body(axes[1:], work, outer.inside(axis, lanes if is_vectorized else 0))
        if scans:
            return sch.ScanLoop(axis, lanes, is_vectorized, scans, body)
        bounds = LoopRange(ZERO, outer.limits.get(axis, axis.extent), 1)
        return sch.CountedLoop(axis, lanes, bounds.blocked_for(work.monoid_over(axis)), body)

    def _vector_loop(
        self, axes: Sequence[Axis], lanes: int, work: _Computation, outer: _Enclosing
    ) -> sch.VectorLoop:
        """Loop partitioning: the main loop takes the whole vectors in which the guards hold."""
        axis, limit, monoid = axes[0], outer.limits.get(axes[0]), work.monoid_over(axes[0])
        varying, guards = vectorization.main_loop_body(axis, work.roots)
        elements = [*work.written, *(x.element for x in varying if isinstance(x, Read))]
        guards += [guard for element in elements for guard in element.guards]
        safe = _in_bounds_range(axis, [x for x in guards if x not in outer.assumed], outer.axes)
        step = lanes * vectorization.unroll_factor(varying, lanes, axis)
        step = min(step, max(work.longest_step or step, lanes))
        start = _round_down(indices.add(indices.minimum(safe.start, axis.extent), lanes - 1), lanes)
        room = indices.maximum(indices.sub(safe.stop, start), 0)
        length = _round_down(room, step)
        overlaps = bool(step) and length is not room and self._may_overlap(axes, work)
        if overlaps:
            length = nodes.where(indices.in_range(room, nodes.const(step)), ZERO, room)

        main = None
        if step:
            stop = indices.add(start, length)
            bounds = LoopRange(start, indices.minimum(stop, limit or stop), step)
            body = self._body(axes[1:], work, outer.inside(axis, step, safe.guards))
            main = sch.CountedLoop(axis, step, bounds.blocked_for(monoid), body)

        end = axis.extent if monoid.identity else _end_of_writes(axis, work.written, outer.axes)
        rest = indices.sub(end, length)
        if limit and rest is not ZERO:
            rest = indices.minimum(rest, indices.maximum(indices.sub(limit, length), start))
        bounds = LoopRange(ZERO, rest, lanes)
        if safe.guards or not main:  # or else the main loop leaves less than one of its steps
            bounds = bounds.blocked_for(monoid)
        body = self._body(axes[1:], work, outer.inside(axis, lanes))
        remainder = sch.CountedLoop(axis, lanes, bounds, body)
        total_lanes = step if step and self.vectorizer.needs_wide_totals(varying) else lanes
        # A branch round the prefetches slows a light body by up to a fifth, even if it skips them.
        is_light = len(axes) == 1 and vectorization.is_light_body(varying)
        versioned_on = work.prefetch_condition if is_light and not self.layout.products else None
        prefetching_step = step
        if versioned_on and not scheduling.has_inner_loop(work.roots):
            prefetching_step = min(step, max(work.longest_prefetching_step or step, lanes))
        streams_if = [self._streamed[x.memory] for x in work.written if x.memory in self._streamed]
        return sch.VectorLoop(
            axis,
            lanes,
            main,
            remainder,
            start,
            length,
            safe.guards,
            overlaps,
            total_lanes,
            versioned_on,
            prefetching_step,
            streams_if if is_light else [],
        )

    def _may_overlap(self, axes: Sequence[Axis], work: _Computation) -> bool:
        """Without AVX-512, a masked vector can cost as much as a whole step of the main loop."""
        if (
            self.layout.target.has_avx512
            or len(axes) > 1
            or not (work.nest and _is_idempotent(work.nest))
        ):
            return False
        # Products' panels, and elements that neighbouring lanes share, need aligned vectors.
        divisions = (vectorization.divisor_along(x, axes[0]) for x in nodes.walk(work.roots))
        return not (self.layout.products or any(divisions))


def _is_idempotent(nest: st.Nest) -> bool:
    """Whether each step only stores, to memory that nothing else in the nest touches."""
    if nest.reduced or nest.is_atomic or scheduling.has_inner_loop(nest.roots()):
        return False
    effects = st.effects_of(nest)
    is_apart = len(effects.writes) == len(nest.steps) and not effects.reads.keys() & effects.writes
    return is_apart and all(isinstance(x, Element) for x in nest.targets())


def tile_axis(axis: Axis, stop: Node, step: int, elements: Iterable[Element]) -> sch.TiledAxis:
    """Cuts an axis into steps, and finds where the elements need none of its guards."""
    every = (guard for element in elements for guard in element.guards)
    guards = [x for x in every if x.axes <= {axis, vectorization.part_axis(x, axis)}]
    return sch.TiledAxis(axis, stop, step, _in_bounds_range(axis, guards, ()))


def _preconditions(nest: st.Nest) -> list[Node]:
    """The loop-invariant guards that all the nest's stores share, such as that a tile fits."""
    guards = [getattr(target, "guards", ()) for target in nest.targets()]
    return [x for x in guards[0] if not x.axes and all(x in other for other in guards)]


def _end_of_writes(axis: Axis, written: Sequence[Element], outer: Collection[Axis]) -> Node:
    """Where a loop may stop, because all its later stores would be out of bounds."""
    known = frozenset([*outer, axis])
    guards = ([x for x in element.guards if x.axes <= known] for element in written)
    stops = [_in_bounds_range(axis, checks, outer).stop for checks in guards]
    if not stops or axis.extent in stops:
        return axis.extent
    return indices.maximum(functools.reduce(indices.maximum, stops), 0)


def _in_bounds_range(axis: Axis, guards: list[Node], outer: Collection[Axis]) -> sch.InBoundsRange:
    """Solves bounds checks for one axis. Any axis that is not in `outer` is an inner loop's."""
    start: Node = ZERO
    stop, conditions, proved = axis.extent, list[Node](), set[Node]()
    for guard in dict.fromkeys(guards):
        if not (isinstance(guard, Apply) and guard.name == "in_range"):
            continue
        if guard.axes.issubset(outer):
            conditions.append(guard)
        elif span := _index_span(*(linear := _undivided(guard, axis, outer))[:2], axis, outer):
            factor, least, greatest, checks = span
            conditions += [*checks, *linear[2]]
            room = indices.sub(indices.sub(linear[1], 1), greatest)
            if factor == 0:
                conditions += [nodes.apply("ge", dtypes.bool, x, ZERO) for x in (least, room)]
            else:
                # factor * axis must lie in [-least, room]
                before, after = (least, room) if factor > 0 else (room, least)
                first = indices.sub(0, indices.divide(before, abs(factor))[0])
                start = indices.maximum(start, first)
                stop = indices.minimum(stop, indices.add(indices.divide(after, abs(factor))[0], 1))
        else:
            continue
        proved.add(guard)
    stop = nodes.where(indices.all_of(dict.fromkeys(conditions)), stop, ZERO)
    return sch.InBoundsRange(start, stop, frozenset(proved))


def _undivided(guard: Apply, axis: Axis, outer: Collection[Axis]) -> tuple[Node, Node, list[Node]]:
    """A guard's index and size, with `i // n < size` put as `i < n * size`, and when that holds."""
    index, size = guard.args
    found = vectorization.repetition_along(index, vectorization.part_axis(index, axis) or axis)
    if not found or found.times > _MAX_FACTOR or not found.rest.axes.issubset(outer):
        return index, size, []
    is_small = indices.in_range(indices.add(found.rest, _MAX_EXTENT), nodes.const(2 * _MAX_EXTENT))
    index = indices.add(found.quotient.args[0], indices.mul(found.rest, found.times))
    return index, indices.mul(size, found.times), [is_small]


def _index_span(
    index: Node, size: Node, axis: Axis, outer: Collection[Axis]
) -> tuple[int, Node, Node, list[Node]] | None:
    """Splits a guard's index into `factor * axis + rest`, or gives None if it is not linear.

    Returns the factor, the least and greatest that the rest can be over the inner loops, and the
    conditions under which those do not wrap.
    """
    factors, _ = indices.terms(index)
    inner = {term: factor for term, factor in factors.items() if not term.axes.issubset(outer)}
    if not size.axes.issubset(outer) or any(abs(f) > _MAX_FACTOR for f in inner.values()):
        return None
    least = greatest = indices.weighted_sum([(index, 1), *((x, -f) for x, f in inner.items())])
    checks, offset = [], nodes.static_value(least)
    if offset is None or abs(offset) >= _MAX_OFFSET:
        shifted = indices.add(least, _MAX_OFFSET)
        checks.append(indices.in_range(shifted, nodes.const(2 * _MAX_OFFSET)))
    for term, factor in inner.items():
        if term is axis:
            continue
        if not (isinstance(term, Axis) and term.extent.axes.issubset(outer)):
            return None
        checks.append(indices.in_range(term.extent, nodes.const(_MAX_EXTENT)))
        reach = indices.mul(indices.sub(term.extent, 1), factor)
        if factor > 0:
            greatest = indices.add(greatest, reach)
        else:
            least = indices.add(least, reach)
    return inner.get(axis, 0), least, greatest, checks


def _round_down(value: Node, multiple: int) -> Node:
    """The multiple is a power of two, or 0, which gives 0."""
    known = nodes.static_value(value) if multiple else 0
    if known is not None:
        return nodes.const(known & -multiple)
    return nodes.apply("and", dtypes.index, value, nodes.const(-multiple))
