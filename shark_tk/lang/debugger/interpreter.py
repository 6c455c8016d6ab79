"""Runs tile IR in the debugger, for a kernel that has no Python function."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from shark_tk.ir import ops
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Region, Value
from shark_tk.lang.debugger.executor import Executor
from shark_tk.lang.signature import Specialization
from shark_tk.lang.tracing.builder import TraceBuilder


class IrInterpreter:
    """It stands in for a `Tracer`. The program's default floats must be settled already."""

    def __init__(self, program: Program, specialization: Specialization) -> None:
        self._program, self.specialization = program, specialization

    def run(self, executor: Executor) -> None:
        _run(executor, self._program.body, {}, [])

    def dry_run(self, builder: TraceBuilder) -> None:
        """There is no Python to trace."""

    def audit(self) -> Collection[Hashable]:
        return ()


def _run(
    executor: Executor, region: Region, known: dict[Value, Value], arguments: Sequence[Value]
) -> list[Value]:
    """`known` has the executor's latest value for each of the program's."""

    def number(value: Value) -> int:
        array = executor.array_of(value)
        assert array is not None
        return int(array)

    known.update(zip(region.arguments, arguments, strict=True))
    for op in region.ops:
        operands, primitive = [known[x] for x in op.operands], op.primitive
        if isinstance(primitive, ops.If):
            results = _run(executor, op.regions[not number(operands[0])], known, [])
        elif isinstance(primitive, ops.For):
            (start, stop, step), results = map(number, operands[:3]), operands[3:]
            for counter in range(start, stop, step) if step else ():
                results = _run(
                    executor, op.regions[0], known, [executor.index_value(counter), *results]
                )
        elif isinstance(primitive, ops.While):
            condition, *results = operands
            while number(condition):
                condition, *results = _run(executor, op.regions[0], known, results)
        else:
            results = executor.execute(_copy(op, known))
        known.update(zip(op.results, results, strict=True))
    return [known[x] for x in region.yields]


def _copy(op: Op, known: dict[Value, Value]) -> Op:
    return OpBuilder().clone(op, {x: known[x] for x in op.inputs() if x in known})
