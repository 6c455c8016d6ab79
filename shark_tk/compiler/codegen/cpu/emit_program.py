"""Emits the dispatch function, in which each call runs a range of the flattened grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from shark_tk.compiler.codegen.common import control, mlir, simd
from shark_tk.compiler.codegen.common.evaluator import Evaluator, SizeEvaluator
from shark_tk.compiler.codegen.common.scheduling import Leaf, elements_written
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, lesser, select
from shark_tk.compiler.codegen.common.statements import BlockEmitter
from shark_tk.compiler.codegen.cpu.emit_accesses import VectorAccesses, VectorPosition
from shark_tk.compiler.codegen.cpu.emit_loops import CpuNestEmitter
from shark_tk.compiler.codegen.cpu.emit_operand_caches import OperandCaches, Share
from shark_tk.compiler.codegen.cpu.emit_private_copies import AtomicUpdater
from shark_tk.compiler.codegen.cpu.emit_products import ProductEmitter
from shark_tk.compiler.codegen.cpu.memory import FlatMemory, order_streaming_stores
from shark_tk.compiler.codegen.cpu.schedule import (
    CpuSchedule,
    NestSchedule,
    Omitted,
    ProductSchedule,
)
from shark_tk.compiler.loop_ir import indices
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Node
from shark_tk.ir import dtypes


class CpuCodeGenerator:
    """The `CodeGenerator` that follows a CPU's schedule."""

    # The code is already distributed and vectorised, so IREE must pass it through unchanged.
    translation_info = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"

    def __init__(self, schedule: CpuSchedule) -> None:
        self._schedule = schedule
        self.target, self.scratch_bytes = schedule.layout.target, schedule.layout.scratch_bytes

    def workgroups(self) -> Sequence[Node]:
        grid = self._schedule.grid
        count = indices.mul(indices.ceil_divide(grid.programs, grid.chunk), grid.spacing)
        return count, indices.ONE, indices.ONE

    def emit(self, variables: dict[Node, SimdValue], memrefs: Mapping[ArrayBinding, Any]) -> None:
        grid, number = self._schedule.grid, simd.from_index(mlir.workgroup_query("id", 0))
        programs, chunk = SizeEvaluator(variables).values((grid.programs, grid.chunk))
        first = select(number % grid.spacing == 0, number / grid.spacing * chunk, programs)
        self._emit_programs(variables, memrefs, first, lesser(first + chunk, programs))

    def emit_parts(
        self, variables: dict[Node, SimdValue], memrefs: Mapping[ArrayBinding, Any]
    ) -> None:
        """Emits the body for the native path, which cuts the grid into equal parts.

        There are `workgroup.count[0]` of them, for `count[1]` threads. A call runs from `id[0]` up
        to `id[1]`. `id[2]` is 1 if the scratch is as an earlier call of this launch left it.
        """
        queries = ("id", 0), ("id", 1), ("id", 2), ("count", 0), ("count", 1)
        first, end, resumes, parts, threads = (
            simd.from_index(mlir.workgroup_query(*x)) for x in queries
        )
        programs = SizeEvaluator(variables).value(self._schedule.grid.programs)
        each, rest = programs / parts, programs % parts  # `part * programs` could overflow
        first, end = (x * each + x * rest / parts for x in (first, end))
        self._emit_programs(variables, memrefs, first, end, Share(programs / threads, resumes != 0))

    def _emit_programs(
        self,
        variables: dict[Node, SimdValue],
        memrefs: Mapping[ArrayBinding, Any],
        first: SimdValue,
        end: SimdValue,
        share: Share | None = None,
    ) -> None:
        """Without a `share` no operand is cached, as IREE's calls seldom run two programs."""
        loop_ir, layout, grid, statements, versions, private_copies, operand_caches, streamed, _ = (
            self._schedule
        )
        evaluator = Evaluator(variables)
        memory = FlatMemory(layout, memrefs)
        atomics = AtomicUpdater(memory, private_copies)
        accesses = VectorAccesses(
            VectorPosition(evaluator, self.target), layout, memory, atomics, streamed
        )
        nests = CpuNestEmitter(accesses)
        caches = OperandCaches(evaluator, layout, memory)
        if share:
            caches.open(operand_caches, share)
        products = (x for x in statements.values() if isinstance(x, ProductSchedule))
        fused = {nest: x for x in products for nest in x.fused_nests}

        def emit_leaf(statement: Leaf) -> None:
            schedule = statements[statement]
            if isinstance(schedule, ProductSchedule):
                ProductEmitter(nests, caches, schedule).emit()
            elif isinstance(schedule, NestSchedule) and statement in fused:
                is_done = ProductEmitter(nests, caches, fused[statement]).runs_blocked()
                control.when(~is_done, lambda: nests.emit(schedule))
            elif isinstance(schedule, NestSchedule) and schedule.nest.is_atomic and statement.axes:
                arrays = [x.memory for x in elements_written(statement)]
                atomics.unswitched(arrays, lambda: nests.emit(schedule))
            elif not isinstance(schedule, Omitted):
                nests.emit(schedule)

        sizer = SizeEvaluator(variables)
        sizes = sizer.values(indices.maximum(loop_ir.grid[axis], 1) for axis in grid.order)
        position = simd.unflatten(first, sizes)
        for condition in dict.fromkeys(streamed.values()):
            evaluator.bind(condition, sizer.value(condition))

        def program(_: SimdValue, ids: Values) -> Values:
            for axis, value in zip(grid.order, ids, strict=True):
                evaluator.variables[loop_ir.program_ids[axis]] = value
            BlockEmitter(evaluator, emit_leaf, versions).emit(loop_ir.body)
            return _advance(ids, sizes)

        with atomics.privatized(sizer, end - first):
            control.loop(first, end, 1, position, program)
        if tests := evaluator.values(streamed.values()):
            control.when(simd.any_of(tests), order_streaming_stores)


def _advance(ids: Values, sizes: Values) -> Values:
    """The next program's ids, found by counting: a division costs more than a tiny program."""
    following, carry = [], constant(1)
    for position, size in zip(ids[:-1], sizes, strict=False):
        wraps = position + carry == size
        following.append(select(wraps, 0, position + carry))
        carry = wraps.to(dtypes.index)
    return [*following, ids[-1] + carry]
