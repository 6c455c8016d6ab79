"""Uniformity analysis: which values differ among programs or iterations that run side by side.

Those each take a *lane*. A value that is the same in every lane is *uniform*, and stays a scalar.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shark_tk.ir import dtypes, ops, use_def
from shark_tk.ir.core import Op, Region, Value

MAX_STEP = 1 << 18  # with steps up to this, no loop that ends in a lifetime can wrap an index
_RESHAPING = ops.Rearrange, ops.Reshape, ops.Concatenate, ops.Reducing, ops.Take
_HAS_LANE_RULE = *_RESHAPING, ops.Pointwise, ops.Load, ops.Store, ops.Control


class Uniformity:
    """The analysis of a region, in which each of `counters` grows by its step from lane to lane."""

    def __init__(self, region: Region, counters: Mapping[Value, int]) -> None:
        self.region, self.used = region, use_def.used_values(region).union(region.yields)
        users: dict[Value, list[Value]] = {}
        for op in region.walk():
            for value, sources in self._sources(op):
                for source in sources:
                    users.setdefault(source, []).append(value)
        self.varying = use_def.reachable(counters, users)
        self.steps = dict(counters)  # of the varying indices that are linear in the lane
        for op in region.walk():
            if step := self._step(op):
                self.steps[op.result] = step

    def is_divergent(self, op: Op) -> bool:
        """Whether lanes may take different ways through a loop or a branch."""
        primitive = op.primitive
        controls = primitive.controls(op) if isinstance(primitive, ops.Loop) else op.operands
        return not self.varying.isdisjoint(controls)

    def is_varying(self, op: Op) -> bool:
        return bool(op.primitive.writes) or not self.varying.isdisjoint(op.inputs())

    def can_run_in_lanes(self) -> bool:
        for op in self.region.walk():
            if not isinstance(op.primitive, _HAS_LANE_RULE) and self.is_varying(op):
                return False
            if isinstance(op.primitive, ops.For) and self.is_divergent(op) and not step_of(op):
                return False
        return True

    def _sources(self, op: Op) -> Iterator[tuple[Value, Sequence[Value]]]:
        """Each value that the operation defines, with those that make it vary."""
        primitive = op.primitive
        if isinstance(primitive, ops.Loop):
            for initial, argument, yielded, result in primitive.carried(op):
                # A lane that has left the loop must keep only what is read after it.
                controls = primitive.controls(op) if result in self.used else []
                yield argument, [initial, yielded, *controls]
                yield result, [argument]
            if isinstance(primitive, ops.For):
                yield primitive.counter(op), [op[primitive.start]]
        elif isinstance(primitive, ops.If):
            for result, choices in primitive.choices(op).items():
                yield result, [*op.operands, *choices]
        else:
            yield from ((result, op.inputs()) for result in op.results)

    def _step(self, op: Op) -> int:
        if not isinstance(op.primitive, ops.Pointwise) or op.result.shape:
            return 0
        if any(x.dtype not in (dtypes.index, dtypes.i64) for x in (op.result, *op.operands)):
            return 0
        if any(x in self.varying and x not in self.steps for x in op.operands):
            return 0
        steps = [self.steps.get(x, 0) for x in op.operands]
        numbers = [int(ops.constant_of(x.primitive) or 0) for x in op.operands]
        match op.primitive.mnemonic:
            case "add" | "cast":
                step = sum(steps)
            case "sub":
                step = steps[0] - steps[1]
            case "neg":
                step = -steps[0]
            case "mul":
                step = steps[0] * numbers[1] + steps[1] * numbers[0]
            case _:
                step = 0
        return step if abs(step) <= MAX_STEP else 0


def step_of(loop: Op) -> int:
    """A `For`'s step if it is a small constant, and otherwise 0."""
    step = int(ops.constant_of(loop[ops.For.step].primitive) or 0)
    return step if abs(step) <= MAX_STEP else 0
