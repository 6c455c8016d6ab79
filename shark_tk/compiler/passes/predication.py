"""Copies a region so that it does the work of many lanes at once, with masks, as in ISPC.

A varying value gains a last axis, along the lanes. Both arms of a divergent branch run, and a
divergent loop runs until every lane has left it. A lane that is masked off still computes, which is
harmless since no operation can fault, but it stores nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

from shark_tk.compiler.analysis.uniformity import Uniformity, step_of
from shark_tk.ir import ops
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Region, TileType, Value
from shark_tk.ir.symbolic import Dim

_Mask: TypeAlias = Value | None  # a bool for each lane, or None if all are active


def is_straight(region: Region) -> bool:
    """Whether it has no loop and no tile, and so is cheap to run even for no lane.

    Any other arm is skipped if no lane takes it. Its loop might otherwise never end.
    """
    return not any(
        isinstance(op.primitive, ops.Loop)
        or any(x.shape for x in op.results + op.operands)
        or (isinstance(op.primitive, ops.Access) and op.primitive.shape)
        for op in region.walk()
    )


class LaneCopier:
    """`copies` maps each value to its copy. The caller gives it those of the region's arguments."""

    def __init__(self, builder: OpBuilder, uniformity: Uniformity, lanes: Dim) -> None:
        self._builder, self._uniformity, self._lanes = builder, uniformity, lanes
        self.copies: dict[Value, Value] = {}
        self.lane = builder.value(ops.Arange((lanes,)))
        self._firsts: dict[Value, Value] = {}  # the first lane of each linear index

    def start_counter(self, counter: Value, first: Value) -> None:
        offsets = self._builder.apply("mul", self.lane, self._uniformity.steps[counter])
        self.copies[counter] = self._builder.apply("add", first, offsets)
        self._firsts[counter] = first

    def copy(self, region: Region, mask: _Mask) -> None:
        """It skips each operation whose results already have copies."""
        builder, location = self._builder, self._builder.location
        for op in region.ops:
            builder.location = op.location
            if op.results and op.results[0] in self.copies:
                continue
            if isinstance(op.primitive, ops.If):
                results = self._branch(op, mask)
            elif isinstance(op.primitive, ops.Loop):
                results = self._loop(op, op.primitive, mask)
            elif self._uniformity.is_varying(op):
                results = self._varying(op, mask)
            else:
                results = builder.clone(op, self.copies).results
            self.copies.update(zip(op.results, results, strict=True))
        builder.location = location

    def spread(self, value: Value) -> Value:
        """A value's copy, with the axis of lanes even if it is uniform."""
        return self._builder.broadcast(self._operand(value), (*value.shape, self._lanes))

    def _copy_of(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def _operand(self, value: Value) -> Value:
        """A value's copy, in a shape that broadcasts with the varying ones."""
        copy, rank = self._copy_of(value), len(value.shape)
        if value in self._uniformity.varying or not rank:
            return copy
        return self._builder.value(ops.Rearrange((*value.shape, 1), tuple(range(rank))), copy)

    def _like(self, models: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        """The values' copies, each spread if its model varies."""
        pairs, varying = zip(models, values, strict=True), self._uniformity.varying
        return [self.spread(x) if model in varying else self._copy_of(x) for model, x in pairs]

    def _within(self, mask: _Mask, condition: Value) -> Value:
        return condition if mask is None else self._builder.apply("and", mask, condition)

    def _varying(self, op: Op, mask: _Mask) -> list[Value]:
        builder, primitive = self._builder, op.primitive
        if isinstance(primitive, ops.Access):
            return self._access(op, primitive, mask)
        if op.result in self._uniformity.steps:
            firsts = [self._firsts.get(x) or self._copy_of(x) for x in op.operands]
            self._firsts[op.result] = builder.value(primitive, *firsts)
        if isinstance(primitive, ops.Rearrange):
            primitive = dataclasses.replace(primitive, axes=(*primitive.axes, len(primitive.shape)))
        if isinstance(primitive, ops.ShapedPrimitive):
            primitive = dataclasses.replace(primitive, shape=(*primitive.shape, self._lanes))
        copy = self._operand if isinstance(primitive, ops.Pointwise) else self.spread
        return builder.add(primitive, *map(copy, op.operands)).results

    def _access(self, op: Op, access: ops.Access, mask: _Mask) -> list[Value]:
        """A linear index becomes a ramp, so that later passes see no gather."""
        builder, axis = self._builder, len(access.shape)
        starts, ramps = [], []
        for start, ramp in zip(op[access.starts], access.ramps, strict=True):
            is_linear = start in self._firsts and not ramp
            starts.append(self._firsts[start] if is_linear else self._operand(start))
            ramps.append(ops.Ramp(axis, self._uniformity.steps[start]) if is_linear else ramp)
        if isinstance(access, ops.BufferAccess):
            own_mask, value = rest = list(map(self._operand, op.operands[len(starts) :]))
            if access.writes:
                rest = [self._within(mask, own_mask), value]
        else:
            rest = [self._copy_of(op[ops.Take.source])]
            if op[ops.Take.source] in self._uniformity.varying:
                starts.append(builder.constant(0))
                ramps.append(ops.Ramp(axis))
        copy = dataclasses.replace(access, shape=(*access.shape, self._lanes), ramps=tuple(ramps))
        return builder.add(copy, *starts, *rest).results

    def _branch(self, op: Op, mask: _Mask) -> list[Value]:
        builder, condition = self._builder, self._copy_of(op[ops.If.condition])

        def run(arm: Region, active: _Mask) -> list[Value]:
            self.copy(arm, active)
            return self._like(op.results, arm.yields)

        def run_if_needed(arm: Region, holds: Value) -> list[Value]:
            active = self._within(mask, holds)
            if is_straight(arm):
                return run(arm, active)
            types = [TileType((*x.shape, self._lanes), x.dtype) for x in op.results]
            arms = lambda: run(arm, active), lambda: list(map(builder.zeros, types))
            return builder.branch(builder.reduce("max", active), *arms)

        if not self._uniformity.is_divergent(op):
            return builder.branch(condition, *(functools.partial(run, x, mask) for x in op.regions))
        sides = list(map(run_if_needed, op.regions, (condition, builder.apply("not", condition))))
        return [builder.where(condition, *pair) for pair in zip(*sides, strict=True)]

    def _loop(self, op: Op, loop: ops.Loop, mask: _Mask) -> list[Value]:
        builder, (body,), rows = self._builder, op.regions, loop.carried(op)
        is_divergent, arguments = self._uniformity.is_divergent(op), [x.argument for x in rows]
        initial = self._like(arguments, op[loop.initial])

        def iterate(active: _Mask, *carried: Value) -> list[Value]:
            self.copies.update(zip(arguments, carried, strict=True))
            self.copy(body, active)
            following = self._like(arguments, [x.yielded for x in rows])
            for n, row in enumerate(rows):
                if active and is_divergent and row.result in self._uniformity.used:
                    following[n] = builder.where(active, following[n], carried[n])
            return following

        def uniform_iteration(*values: Value) -> list[Value]:
            self.copies.update(zip(body.arguments[: loop.has_counter], values, strict=False))
            following = iterate(mask, *values[loop.has_counter :])
            return following if loop.has_counter else [self._copy_of(body.yields[0]), *following]

        def masked_while_iteration(active: Value, *carried: Value) -> list[Value]:
            following = iterate(active, *carried)
            active = self._within(active, self._copy_of(body.yields[0]))
            return [builder.reduce("max", active), active, *following]

        controls = loop.controls(op)
        if not is_divergent and isinstance(loop, ops.For):
            return builder.loop(list(map(self._copy_of, controls)), initial, uniform_iteration)
        if not is_divergent:
            return builder.loop_while(self._copy_of(controls[0]), initial, uniform_iteration)
        if isinstance(loop, ops.While):
            active = self._within(mask, self.spread(controls[0]))
            enters = builder.reduce("max", active)
            return builder.loop_while(enters, [active, *initial], masked_while_iteration)[1:]

        start, step = self._copy_of(controls[0]), step_of(op)
        counts = builder.trip_count(start, self._copy_of(controls[1]), step)
        counts = builder.where(mask, counts, 0) if mask else counts

        def masked_for_iteration(number: Value, *carried: Value) -> list[Value]:
            offset = builder.apply("mul", number, step)
            self.copies[body.arguments[0]] = builder.apply("add", start, offset)
            return iterate(builder.apply("lt", number, counts), *carried)

        bounds = builder.constant(0), builder.reduce("max", counts), builder.constant(1)
        return builder.loop(bounds, initial, masked_for_iteration)
