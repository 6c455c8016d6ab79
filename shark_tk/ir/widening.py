"""Computes in f64 each default float that reaches f64. The debugger shares the part for scans.

Every default float gets a twin beside it. Dead code removal then keeps whichever is read.
"""

from __future__ import annotations

from collections.abc import Collection

from shark_tk.ir import control_ops, default_floats, ops, reducing_ops
from shark_tk.ir.core import Op, Program, Region, TileType, Value, clone
from shark_tk.ir.default_floats import DefaultFloats, reads_only
from shark_tk.ir.dtypes import f32, f64


def widen_default_floats(program: Program) -> None:
    if any(x.dtype is f64 for op in program.body.walk() for x in op.results):
        found = DefaultFloats(program.body)
        _Widener(found.values, found.wide_readers(), {}).rewrite(program.body)
    # The marks have no more effect, and would keep equal operations apart.
    for op in program.body.walk():
        if isinstance(op.kind, ops.Constant):
            op.kind = ops.Constant(op.kind.dtype, op.kind.value)
        elif isinstance(op.kind, ops.Cast):
            op.kind = ops.Cast(op.kind.dtype)


def widened_scan(scan: Op, twins: dict[Value, Value]) -> Op:
    """A second scan, with all its default floats in f64. `twins` has those of its inputs."""
    copy = clone(scan, {})
    (combine,) = copy.regions
    outside = [x for x in copy.inputs() if x in twins]
    defaults = DefaultFloats(Region(ops=[copy]), outside).values
    readers = [
        op
        for op in combine.walk()
        if (default_floats.is_widening(op) or default_floats.is_decision(op))
        and reads_only(op, defaults)
    ]
    inner, narrowings = {x: twins[x] for x in outside}, []
    for position, argument in enumerate(combine.arguments):
        if argument in defaults:
            inner[argument] = combine.arguments[position] = _twin(argument, None)
            narrowings.append(Op(ops.Cast(f32), [inner[argument]], scan.location))
            _set_result(narrowings[-1], 0, argument)
    _Widener(defaults, set(readers), inner).rewrite(combine)
    combine.ops[:0] = narrowings
    for n, result in enumerate(copy.results):
        if result in defaults:
            copy.operands[n], combine.yields[n] = inner[copy.operands[n]], inner[combine.yields[n]]
    return Op(scan.kind, copy.operands, scan.location, [combine])


class _Widener:
    def __init__(
        self, defaults: Collection[Value], readers: Collection[Op], twins: dict[Value, Value]
    ) -> None:
        self._defaults, self._readers, self._twins = defaults, readers, twins

    def rewrite(self, region: Region) -> None:
        region.ops = [new for op in region.ops for new in (op, *self._widen(op))]

    def _widen(self, op: Op) -> list[Op]:
        """The operations that must follow this one."""
        twins = self._twins
        if isinstance(op.kind, control_ops.Control):
            self._carry_twins(op)
        elif isinstance(op.kind, reducing_ops.Scan):
            return [self._scan(op)]
        elif op in self._readers:
            op.operands = [twins.get(x, x) for x in op.operands]
        elif op.results and op.result in self._defaults:
            kind = default_floats.twin_kind(op)
            assert kind is not None
            twin = Op(kind, [twins.get(x, x) for x in op.operands], op.location)
            twins[op.result] = twin.result
            return [twin]
        return []

    def _carry_twins(self, op: Op) -> None:
        """The twins follow the other carried values or results."""
        twins, count = self._twins, len(op.results)
        positions = [n - count for n, result in enumerate(op.results) if result in self._defaults]
        if isinstance(op.kind, control_ops.Loop):
            arguments = op.regions[0].arguments
            twins.update((arguments[n], _twin(arguments[n], None)) for n in positions)
            arguments += [twins[arguments[n]] for n in positions]
            op.operands += [twins[op.operands[n]] for n in positions]
        for region in op.regions:
            self.rewrite(region)
            region.yields += [twins[region.yields[n]] for n in positions]
        twins.update((op.results[n], _twin(op.results[n], op)) for n in positions)
        op.results += [twins[op.results[n]] for n in positions]

    def _scan(self, op: Op) -> Op:
        """The second scan gives the twins, and takes over the results that are f64."""
        wide = widened_scan(op, self._twins)
        for position, (old, new) in enumerate(zip(op.results[:], wide.results[:], strict=True)):
            if old in self._defaults:
                self._twins[old] = new
            elif old.dtype is f64:
                _set_result(wide, position, old)
                _set_result(op, position, new)
        return wide


def _twin(value: Value, op: Op | None) -> Value:
    return Value(TileType(value.shape, f64), op)


def _set_result(op: Op, position: int, value: Value) -> None:
    op.results[position], value.op = value, op
