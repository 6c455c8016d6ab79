"""Emits the loops of nests, folds, scans and transposes, as their schedules say."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import assert_never

from shark_tk.compiler.codegen.common import control, simd
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.scheduling import monoid_of
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, select
from shark_tk.compiler.codegen.common.statements import accumulate, assign_totals, emit_steps
from shark_tk.compiler.codegen.cpu import schedule as sch
from shark_tk.compiler.codegen.cpu.emit_accesses import VectorAccesses
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import Fold, InlineScan, Monoid, Node
from shark_tk.ir import dtypes

_SHUFFLE_BYTES = 16  # the cheapest shuffles stay within parts of a register of this size

# Emits a loop's body, and returns its terms for the loop's monoid.
_EmitBody = Callable[[sch.LoopBody], Values]
# Emits `body(column, is_in_bounds, carried)`, and returns the next carried values if there are any.
_EmitMicroTile = Callable[[SimdValue, bool, Values], Values | None]


class CpuNestEmitter:
    """Emits nests, and gives the evaluator its rule for folds.

    Every loop combines the terms that its body returns by a monoid. A loop that only stores has the
    empty monoid, and no terms.
    """

    def __init__(self, accesses: VectorAccesses) -> None:
        self.accesses, self._position = accesses, accesses.position
        self._evaluator = accesses.position.evaluator
        self._evaluator.add_rule(Fold, self._fold)
        self._fold_loops: dict[Fold, sch.AxisLoop] = {}  # from the bodies that have been entered

    def emit(self, schedule: sch.NestSchedule | sch.TransposeSchedule) -> None:
        with self._evaluator.scope():
            if isinstance(schedule, sch.TransposeSchedule):
                self._transpose(schedule)
            else:
                self._nest(schedule)

    def reduce_lanes(self, monoid: Monoid, values: Values) -> Values:
        """Combines the lanes of each vector into a scalar."""
        if monoid.name == "max" and values[0].dtype is dtypes.bool:
            return [simd.any_lane(values[0])]
        return [x.lane(0) for x in self._halve_to(1, monoid, values)]

    def _nest(self, schedule: sch.NestSchedule) -> None:
        evaluator, nest = self._evaluator, schedule.nest
        variables = [place for place in nest.targets() if isinstance(place, nodes.Var)]

        def steps(_: sch.LoopBody) -> Values:
            self.accesses.prefetch(schedule.prefetches, schedule.prefetch_condition)
            return emit_steps(self.accesses, nest)

        def reduced_loops(body: sch.LoopBody) -> Values:
            totals = self._reduce(body, monoid_of(nest), steps)
            return assign_totals(self.accesses, nest, totals)

        def version(body: sch.LoopBody) -> Values:
            self._fold_loops = dict(body.folds)
            self._loops(nodes.EMPTY_MONOID, reduced_loops, nest.reduced, body)
            return [evaluator.variables[var] for var in variables]

        def kept_loops() -> None:
            with evaluator.assuming(schedule.preconditions):
                if not schedule.short_form:
                    version(schedule.body)
                    return
                (is_short, short), like = (
                    schedule.short_form,
                    [constant(0, x.dtype) for x in variables],
                )
                arms = (functools.partial(version, x) for x in (short, schedule.body))
                results = control.branch(evaluator.value(is_short), like, *arms)
                evaluator.variables.update(zip(variables, results, strict=True))

        unknown = [x for x in schedule.preconditions if x not in evaluator.assumed]
        control.when(evaluator.value(indices.all_of(unknown)) if unknown else None, kept_loops)

    def _fold(self, fold: Fold) -> SimdValue:
        position, outer = self._position, self._position.vector
        if not position.lanes_of(fold):  # it is a scalar, so the lanes are free for its loops
            position.vector = None
        body = sch.LoopBody(fold.values, {}, self._fold_loops[fold])
        values = self._evaluator.values
        results = self._reduce(body, fold.monoid, lambda _: values(fold.values))
        position.vector, self._evaluator.components[fold] = outer, results
        return results[0]

    def _reduce(self, body: sch.LoopBody, monoid: Monoid, terms: _EmitBody) -> Values:
        """Combines the terms over all the loops in a body, and over the lanes if they use any."""
        totals = self._loops(monoid, terms, (), body)
        has_own_lanes = body.loop and body.loop.lanes and not self._position.lanes
        return self.reduce_lanes(monoid, totals) if has_own_lanes else totals

    def _loops(
        self, monoid: Monoid, innermost: _EmitBody, excluded: Collection[Node], body: sch.LoopBody
    ) -> Values:
        """Emits a body's loops, down to the first over an `excluded` axis, around `innermost`."""
        loop, inner = body.loop, functools.partial(self._loops, monoid, innermost, excluded)
        self._fold_loops.update(body.folds)
        with self._evaluator.scope():
            if loop is None or loop.axis in excluded:
                return innermost(body)
            self._evaluator.hoist(body.roots)
            match loop:
                case sch.CountedLoop():
                    return self._scalar_loop(loop, monoid, inner)
                case sch.VectorLoop():
                    return self._vector_loop(loop, monoid, inner)
                case sch.ScanLoop():
                    return self._scan_loop(loop, monoid, inner)
            assert_never(loop)

    def _scalar_loop(self, loop: sch.CountedLoop, monoid: Monoid, inner: _EmitBody) -> Values:
        def iteration(counter: SimdValue) -> Values:
            with self._position.at(loop.axis, counter):
                return inner(loop.body)

        total = self._evaluator.identity(monoid, loop.lanes)
        return accumulate(self._evaluator, loop.bounds, monoid, total, iteration)

    def _vector_loop(self, loop: sch.VectorLoop, monoid: Monoid, inner: _EmitBody) -> Values:
        evaluator, position = self._evaluator, self._position
        total = evaluator.identity(monoid, loop.total_lanes)

        def remainder_iteration(counter: SimdValue) -> Values:
            index = counter + evaluator.value(loop.main_length)
            if loop.main_start is not indices.ZERO:
                index = select(counter < evaluator.value(loop.main_start), counter, index)
            with position.at(
                loop.axis, index, loop.lanes, is_masked=True, is_aligned=not loop.overlaps
            ):
                return position.masked(inner(loop.remainder.body), monoid)

        if loop.main:
            total = self._halve_to(loop.lanes, monoid, self._main_loop(loop, monoid, inner, total))
        return accumulate(evaluator, loop.remainder.bounds, monoid, total, remainder_iteration)

    def _main_loop(
        self, loop: sch.VectorLoop, monoid: Monoid, inner: _EmitBody, total: Values
    ) -> Values:
        """Emits each version of it, and the choice among them."""
        evaluator, position, main = self._evaluator, self._position, loop.main
        assert main

        def version(step: int, *known: Node) -> Values:
            def iteration(counter: SimdValue) -> Values:
                counter = counter if end is None else simd.lesser(counter, end - step)
                with evaluator.assuming(loop.proved), position.at(loop.axis, counter, step):
                    terms = inner(main.body)
                if loop.total_lanes == step:
                    return terms
                return self._halve_to(loop.total_lanes, monoid, [x.broadcast(step) for x in terms])

            bounds = main.bounds._replace(step=step)
            with evaluator.scope(), evaluator.assuming(known):
                return accumulate(evaluator, bounds, monoid, total, iteration)

        def through_the_cache() -> Values:
            known = list(map(indices.negated, loop.streams_if))
            if not (test := loop.versioned_on):
                return version(main.lanes, *known)
            prefetching = functools.partial(version, loop.prefetching_step, *known, test)
            plain = functools.partial(version, main.lanes, *known, indices.negated(test))
            with evaluator.scope():
                return control.branch(evaluator.value(test), total, prefetching, plain)

        stop = indices.add(loop.main_start, loop.main_length)
        end = evaluator.value(stop) if loop.overlaps else None
        if not (tests := evaluator.values(loop.streams_if)):
            return through_the_cache()
        certain = loop.streams_if if len(tests) == 1 else ()
        streaming = functools.partial(version, main.lanes, *certain)
        return control.branch(simd.any_of(tests), total, streaming, through_the_cache)

    def _halve_to(self, lanes: int, monoid: Monoid, values: Values) -> Values:
        """Combines the two halves of each vector, until `lanes` are left."""
        while values and (width := values[0].lanes) > lanes:
            halves = range(width // 2), range(width // 2, width)
            low, high = ([value.shuffle(half) for value in values] for half in halves)
            values = self._evaluator.combine(monoid, low, high)
        return values

    def _scan_loop(self, loop: sch.ScanLoop, monoid: Monoid, inner: _EmitBody) -> Values:
        """The loop carries the monoid's totals, followed by the state of each scan."""
        evaluator, position = self._evaluator, self._position
        self._fold_loops.update(loop.body.folds)  # the scans' own values may need them
        lanes, step = (loop.lanes, loop.lanes) if loop.is_vectorized else (0, 1)
        total, extent = evaluator.identity(monoid, loop.lanes), evaluator.value(loop.axis.extent)
        starts = [
            value.broadcast(position.lanes_of(scan))
            for scan in loop.scans
            for value in evaluator.values(scan.start)
        ]

        def iteration(counter: SimdValue, carried: Values) -> Values:
            states, following = iter(carried[len(total) :]), []
            index = (extent - 1 & -step) - counter if loop.scans[0].reverse else counter
            with position.at(loop.axis, index, lanes, is_masked=True):
                for scan in loop.scans:
                    state = [next(states) for _ in scan.start]
                    values = evaluator.values(scan.values)
                    if lanes:
                        values = position.masked(values, scan.monoid)
                        results, state = _scan_lanes(evaluator, scan, state, values)
                    else:
                        results = state = evaluator.combine(scan.monoid, state, values)
                    evaluator.bind_components(scan, results)
                    following += state
                terms = position.masked(inner(loop.body), monoid) if lanes else inner(loop.body)
            return [*evaluator.combine(monoid, carried[: len(total)], terms), *following]

        return control.loop(0, extent, step, [*total, *starts], iteration)[: len(total)]

    def _transpose(self, schedule: sch.TransposeSchedule) -> None:
        evaluator, at = self._evaluator, self._position.at
        (nest, reads, outer, inner), size = schedule, schedule.outer.step

        def load(read: Node, row: SimdValue, column: SimdValue) -> SimdValue:
            with at(inner.axis, column), at(outer.axis, row, size):
                return evaluator.value(read)

        def micro_tile(row: SimdValue, column: SimdValue, _: bool) -> None:
            squares = [_transposed([load(x, row, column + n) for n in range(size)]) for x in reads]
            for n, vectors in enumerate(zip(*squares, strict=True)):
                with at(outer.axis, row + n), at(inner.axis, column, size):
                    for read, vector in zip(reads, vectors, strict=True):
                        evaluator.bind(read, vector)
                    emit_steps(self.accesses, nest)

        evaluator.hoist(nest.roots())
        MicroTileLoops(evaluator, outer, inner).each(micro_tile)


class MicroTileLoops:
    """Loops over the micro-tiles of a matrix, with bounds checks only in those at an edge."""

    def __init__(self, evaluator: Evaluator, outer: sch.TiledAxis, inner: sch.TiledAxis) -> None:
        self._evaluator, self._height, self._width = evaluator, outer.step, inner.step
        self._rows, self._columns = evaluator.values((outer.stop, inner.stop))
        rows, columns = outer.in_bounds, inner.in_bounds
        self._in_bounds = evaluator.values((rows.start, rows.stop, columns.start, columns.stop))
        self._proved = rows.guards | columns.guards

    def each(self, body: Callable[[SimdValue, SimdValue, bool], None]) -> None:
        """Emits `body(row, column, is_in_bounds)` for every micro-tile."""

        def strip(row: SimdValue) -> None:
            self.along_strip(row, [], lambda column, in_bounds, _: body(row, column, in_bounds))

        control.repeat(self._rows, self._height, strip)

    def along_strip(self, row: SimdValue, initial: Values, body: _EmitMicroTile) -> Values:
        """Emits the body for the micro-tiles at one row."""
        evaluator, (top, bottom, left, right) = self._evaluator, self._in_bounds

        def run(first: SimdValue, last: SimdValue, is_in_bounds: bool, carried: Values) -> Values:
            def step(column: SimdValue, carried: Values) -> Values | None:
                with evaluator.scope(), evaluator.assuming(self._proved if is_in_bounds else ()):
                    return body(column, is_in_bounds, carried)

            return control.loop(first, last, self._width, carried, step)

        starts_in_bounds = (row >= top) & (row + self._height <= bottom) & (left == 0)
        edge = select(starts_in_bounds, simd.greater(right, 0) & -self._width, 0)
        carried = run(constant(0), simd.lesser(edge, self._columns), True, initial)
        return run(edge, self._columns, False, carried) if self._proved else carried


def _scan_lanes(
    evaluator: Evaluator, scan: InlineScan, state: Values, values: Values
) -> tuple[Values, Values]:
    """Scans one vector in log2(lanes) shifts. Returns the results, and the next vector's state."""
    monoid, lanes = scan.monoid, values[0].lanes
    neutral = evaluator.identity(monoid, lanes)
    for distance in (1 << power for power in range(lanes.bit_length() - 1)):
        sources = (lane + (distance if scan.reverse else -distance) for lane in range(lanes))
        positions = [source if 0 <= source < lanes else lanes for source in sources]
        earlier = [x.shuffle(positions, fill) for x, fill in zip(values, neutral, strict=True)]
        values = evaluator.combine(monoid, earlier, values)
    results = evaluator.combine(monoid, state, values)
    return results, [result.lane(0 if scan.reverse else lanes - 1) for result in results]


def _transposed(vectors: Values) -> Values:
    """Transposes a square: first within each 16-byte part of the registers, and then the parts."""
    size = len(vectors)
    part = min(size, _SHUFFLE_BYTES // vectors[0].dtype.itemsize)
    small = [_interleave(vectors[first : first + part], 1) for first in range(0, size, part)]
    large = [_interleave(list(group), part) for group in zip(*small, strict=True)]
    return [vector for group in zip(*large, strict=True) for vector in group]


def _interleave(vectors: Values, unit: int) -> Values:
    """Transposes each n by n square of `unit` lanes in n vectors, by zipping them log2(n) times."""
    size, span, half = vectors[0].lanes, len(vectors) * unit, len(vectors) // 2
    zips = [
        [
            source + base + start + lane
            for base in range(0, size, span)
            for start in range(first, first + span // 2, unit)
            for source in (0, size)
            for lane in range(unit)
        ]
        for first in (0, span // 2)
    ]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(order, b) for a, b in pairs for order in zips]
    return vectors
