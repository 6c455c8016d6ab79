"""Loop vectorisation: a `For` becomes operations on tiles with an element for each iteration.

A test before the loop checks that it is long enough to gain, and settles the dependences that are
in doubt. If it fails, the original loop runs. That one's inner loops are vectorised in their turn.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from shark_tk.compiler.analysis import lane_costs, materialization
from shark_tk.compiler.analysis.lane_costs import LaneCosts
from shark_tk.compiler.analysis.loop_dependence import Doubts, LoopDependences, Separation
from shark_tk.compiler.analysis.recurrences import (
    RunningExtreme,
    RunningReduction,
    find_recurrences,
)
from shark_tk.compiler.analysis.uniformity import Uniformity, step_of
from shark_tk.compiler.dump import on_line
from shark_tk.compiler.passes.dead_code import remove_dead_code
from shark_tk.compiler.passes.licm import hoist_invariants
from shark_tk.compiler.passes.predication import LaneCopier, is_straight
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.compiler.passes.unswitching import unswitch_loops
from shark_tk.ir import dtypes, functions, ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Value
from shark_tk.ir.functions import REDUCTIONS
from shark_tk.ir.symbolic import Dim

_STRIP = 256  # the iterations that run at a time, if their tiles may have to be materialised
MAX_OPERATIONS, MAX_STORES = 400, 16  # each store becomes a nest, with its own copy of the code
_WIDE = 32  # a tile with an axis this long fills the lanes itself
_LONGEST = 1 << 40  # beyond this many iterations, the tests' arithmetic could wrap


class _LoopPlan(NamedTuple):
    uniformity: Uniformity
    recurrences: Sequence[RunningReduction | RunningExtreme]
    dependences: LoopDependences
    doubts: Doubts
    alone: Dim  # the cost of an iteration as it is
    in_lanes: Dim


class LoopPlanner:
    """Decides which loops are vectorised, and so what a region costs."""

    def __init__(self, costs: LaneCosts) -> None:
        self._costs = costs
        self.plan = functools.cache(self._plan)

    def cost_of_loop(self, loop: Op) -> Dim | None:
        if not (plan := self.plan(loop)):
            return None
        trips = lane_costs.expected_trips(loop)
        vectorized = lane_costs.loop_setup(loop) + trips * plan.in_lanes
        return symbolic.as_dim(symbolic.Least(trips * plan.alone, vectorized))

    def _plan(self, loop: Op) -> _LoopPlan | None:
        if not isinstance(loop.primitive, ops.For) or not step_of(loop):
            return None
        (body,), every = loop.regions, list(loop.regions[0].walk())
        stores = sum(bool(op.primitive.writes) for op in every)
        if len(every) > MAX_OPERATIONS or stores > MAX_STORES or not has_only_small_tiles(every):
            return None
        uniformity = Uniformity(body, {loop.primitive.counter(loop): step_of(loop)})
        # A sum of equal terms is left in its order, so that it rounds as it does in Python.
        if not uniformity.can_run_in_lanes() or not uniformity.varying.issuperset(body.yields):
            return None
        if (recurrences := find_recurrences(loop)) is None:
            return None
        dependences = LoopDependences(loop, uniformity)
        if (doubts := dependences.doubts()) is None:
            return None
        alone = self._costs.iteration_alone(loop, self.cost_of_loop)
        in_lanes = self._costs.in_lanes(body, uniformity, depth=1)
        count = lane_costs.trip_count(loop)
        trips = min(count, lane_costs.LONG) if isinstance(count, int) else lane_costs.LONG
        if not lane_costs.may_gain(trips * alone, lane_costs.loop_setup(loop) + trips * in_lanes):
            return None
        return _LoopPlan(uniformity, recurrences, dependences, doubts, alone, in_lanes)


def has_only_small_tiles(every: Sequence[Op]) -> bool:
    """Whether the tiles among these operations might be too small to fill the lanes themselves."""
    shapes = {x.shape for op in every for x in (*op.results, *op.operands)}
    has_product = any(isinstance(op.primitive, ops.Dot) for op in every)
    extents = (dim for shape in shapes for dim in shape if isinstance(dim, int))
    return (
        not has_product and max(extents, default=0) < _WIDE and max(map(len, shapes), default=0) < 3
    )


def vectorize_loops(program: Program, costs: LaneCosts, notes: list[str]) -> Program:
    """A copy, or the program itself if no loop suits. It adds a note for each loop that does."""
    if not any(isinstance(op.primitive, ops.For) for op in program.body.walk()):
        return program
    copy, planner = clone_program(program), LoopPlanner(costs)
    builder, made = OpBuilder(tag="n"), []
    # All are planned, and copied, before any inner loop is replaced.
    plans = {op: plan for op in copy.body.walk() if (plan := planner.plan(op))}
    replacements = {}
    for loop, plan in plans.items():
        builder.location = loop.location
        with builder.nested() as region:
            _version(builder, loop, plan)
        replacements[loop] = region.ops
        place = on_line(loop.location)
        made.append(f"loop{place}: vectorised, after {len(plan.doubts.tests)} tests of overlap")
    if not plans:
        return program
    copy.body.replace_ops(lambda op: replacements.get(op, [op]))
    hoist_invariants(copy)
    unswitch_loops(copy, {x[-1] for x in replacements.values()})
    remove_dead_code(copy)
    if not materialization.can_materialize(copy):
        return program
    notes += made
    return copy


def _version(builder: OpBuilder, loop: Op, plan: _LoopPlan) -> None:
    """Adds a branch between the loop's two forms, which takes over its results."""
    count = builder.trip_count(loop[ops.For.start], loop[ops.For.stop], step_of(loop))
    gain = builder.size(plan.alone - plan.in_lanes)
    gain = builder.apply("mul", builder.apply("minimum", count, lane_costs.LONG), gain)
    conditions = [
        builder.apply("gt", gain, lane_costs.loop_setup(loop)),
        builder.apply("lt", count, _LONGEST),
    ]
    for separations in plan.doubts.tests:
        tests = (_is_separate(builder, x, plan.dependences, count) for x in separations)
        conditions.append(functools.reduce(functools.partial(builder.apply, "or"), tests))
    results = loop.results

    def original() -> list[Value]:
        builder.region.ops.append(loop)
        loop.results = [Value(x.type, loop) for x in results]
        return loop.results

    condition = functools.reduce(functools.partial(builder.apply, "and"), conditions)
    builder.branch(condition, lambda: _in_strips(builder, loop, plan, count), original)
    for position, result in enumerate(results):
        builder.region.ops[-1].set_result(position, result)


def _value_of(builder: OpBuilder, distance: Dim, dependences: LoopDependences) -> Value:
    symbols = {}
    for symbol in symbolic.by_name(symbolic.symbols_in([distance]) & dependences.opaque.keys()):
        value = builder.value(ops.Cast(dtypes.index), dependences.opaque[symbol])
        symbols[symbol] = builder.define(value)
    return builder.size(symbolic.substitute(distance, symbols))


def _is_separate(
    builder: OpBuilder, separation: Separation, dependences: LoopDependences, count: Value
) -> Value:
    distance = _value_of(builder, separation.distance, dependences)
    (step, other), last = separation.steps, builder.apply("sub", count, 1)
    # The two meet only if the distance lies between these multiples of the last iteration's number.
    low, high = min(other, 0) - max(step, 0), max(other, 0) - min(step, 0)
    tests = [
        builder.apply("lt", distance, builder.apply("mul", last, low)),
        builder.apply("gt", distance, builder.apply("mul", last, high)),
    ]
    if step == other != 0:
        forward = "ge" if step > 0 else "le"
        tests.append(builder.apply(forward if separation.is_ordered else "eq", distance, 0))
    return functools.reduce(functools.partial(builder.apply, "or"), tests)


def _in_strips(builder: OpBuilder, loop: Op, plan: _LoopPlan, count: Value) -> list[Value]:
    start, initial = loop[ops.For.start], loop[ops.For.initial]
    every = list(loop.regions[0].walk())
    updates = {op.primitive.reads for op in every} & {op.primitive.writes for op in every} - {None}
    branches = [op for op in every if op.regions and op.results]
    is_lazy = all(
        isinstance(op.primitive, ops.If) and all(map(is_straight, op.regions))
        for op in every
        if op.regions
    )
    if is_lazy and not updates and all(map(plan.uniformity.is_divergent, branches)):
        lanes = lane_costs.trip_count(loop) or symbolic.as_extent(builder.define(count))
        return _iterations(builder, loop, plan, start, lanes, initial)

    cuts = [_value_of(builder, x, plan.dependences) for x in plan.doubts.cuts]

    def strip(done: Value, *carried: Value) -> list[Value]:
        size = builder.apply("minimum", builder.apply("sub", count, done), _STRIP)
        for cut in cuts:
            ahead = builder.apply("sub", cut, done)
            is_near = builder.apply("ge", ahead, 0), builder.apply("lt", ahead, size)
            size = builder.where(
                builder.apply("and", *is_near), builder.apply("add", ahead, 1), size
            )
        lanes = symbolic.Bounded(_STRIP, symbolic.as_extent(builder.define(size)))
        first = builder.apply("add", start, builder.apply("mul", done, step_of(loop)))
        following = _iterations(builder, loop, plan, first, lanes, carried)
        done = builder.apply("add", done, size)
        return [builder.apply("lt", done, count), done, *following]

    always = builder.constant(True, dtypes.bool)
    return builder.loop_while(always, [builder.constant(0), *initial], strip)[1:]


def _iterations(
    builder: OpBuilder, loop: Op, plan: _LoopPlan, first: Value, lanes: Dim, before: Sequence[Value]
) -> list[Value]:
    """Runs one or more iterations at once, and gives the carried values after them.

    Each iteration starts from a reduction's identity, or as if it had found a new extreme.
    """
    (body,), copier = loop.regions, LaneCopier(builder, plan.uniformity, lanes)
    totals = dict(zip(body.arguments[1:], before, strict=True))
    copier.start_counter(body.arguments[0], first)
    for found in plan.recurrences:
        if isinstance(found, RunningExtreme):
            always = builder.constant(True, dtypes.bool)
            copier.copies[found.condition] = builder.broadcast(always, (lanes,))
            copier.copies.update((x.argument, totals[x.argument]) for x in found.carried)
        else:
            argument = found.carried.argument
            neutral = functions.identity(found.reduction, argument.dtype)
            identity = builder.constant(neutral or -0.0, argument.dtype)  # -0.0 + x is x
            copier.copies[argument] = builder.broadcast(identity, argument.shape)
    copier.copy(body, None)
    for found in plan.recurrences:
        if isinstance(found, RunningExtreme):
            totals |= _extreme(builder, copier, found, totals)
        else:
            _, argument, yielded, _ = found.carried
            terms = copier.spread(yielded)
            if yielded.op and yielded.primitive == ops.Elementwise("multiply_add"):
                *factors, addend = yielded.op.operands
                if addend is argument:  # as a plain product, the sum can fuse it
                    product = builder.apply("mul", *map(copier.spread, factors))
                    terms = builder.broadcast(product, terms.shape)
            part = builder.reduce(found.reduction, terms, -1)
            combiner = REDUCTIONS[found.reduction].combiner
            totals[argument] = builder.apply(combiner, totals[argument], part)
    return list(totals.values())


def _extreme(
    builder: OpBuilder, copier: LaneCopier, found: RunningExtreme, before: dict[Value, Value]
) -> dict[Value, Value]:
    """The first extreme wins, and a NaN never does."""
    columns = [copier.spread(x.yielded) for x in found.carried]
    is_number = builder.apply("eq", columns[0], columns[0])
    position = builder.value(ops.ArgReduce(found.reduction, (0,)), columns[0], is_number)
    chosen = [builder.value(ops.Take((), (None,)), position, x) for x in columns]
    comparison = REDUCTIONS[found.reduction].comparison
    assert comparison
    is_better = builder.apply(comparison, chosen[0], before[found.carried[0].argument])
    wins = builder.apply("and", is_better, builder.apply("ge", position, 0))
    pairs = zip(found.carried, chosen, strict=True)
    return {x.argument: builder.where(wins, new, before[x.argument]) for x, new in pairs}
