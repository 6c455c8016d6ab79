"""Emits the dispatch function from a schedule: the grid, and the loop nests of a program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from iree.compiler import ir

from shark_tk.compiler.codegen.common import control, mlir, scheduling, simd, statements
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.scheduling import Leaf, LoopRange, loop_order
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, iota, select
from shark_tk.compiler.codegen.gpu import dot, thread_layout
from shark_tk.compiler.codegen.gpu.accesses import ThreadAccesses, ThreadPosition
from shark_tk.compiler.codegen.gpu.async_pipelining import AsyncCopy, RingBuffer, StageChange
from shark_tk.compiler.codegen.gpu.convergence import keep_latches
from shark_tk.compiler.codegen.gpu.memory import finish_copies, lanes_for
from shark_tk.compiler.codegen.gpu.schedule import GpuSchedule
from shark_tk.compiler.codegen.gpu.thread_layout import AxisLayout, ThreadLayout
from shark_tk.compiler.codegen.gpu.workgroup import Workgroup
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Fold, Monoid, Node, Var
from shark_tk.compiler.loop_ir.statements import Nest, fastest_first
from shark_tk.compiler.passes.row_padding import Padding
from shark_tk.ir import dtypes
from shark_tk.ir.symbolic import Symbol
from shark_tk.targets.gpu import spread_workgroups

# A tile stays in real registers only if its loops are unrolled. Other loops are left to the driver.
_MOST_UNROLLED_ITERATIONS, _MOST_UNROLLED_NODES = 64, 2500
_SCAN_NODES = 120  # what the shuffles, barriers and selects of a scan's iteration count as

_Body = Callable[[], Values]


class GpuCodeGenerator:
    """The GPU's `CodeGenerator`. It flattens the grid, and runs a workgroup for each program."""

    scratch_bytes = 0  # shared memory is part of the executable

    def __init__(self, schedule: GpuSchedule, paddings: Mapping[Symbol, Padding]) -> None:
        self.schedule, self._threads, self._paddings = schedule, schedule.memory.threads, paddings
        self.target = self._threads.target
        self._programs = functools.reduce(indices.mul, schedule.loop_ir.grid)
        lanes = self.target.subgroup_size
        # Without this, IREE would run one thread on CUDA, and give wrong results on Vulkan.
        self.translation_info = (
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"workgroup_size = [{self._threads.thread_count}, 1, 1]"
            f"{f' subgroup_size = {lanes}' if lanes > 1 else ''}>"
        )

    def workgroups(self) -> Sequence[Node]:
        count = self._programs
        if self._threads.is_program_per_thread:
            count = indices.ceil_divide(count, self._threads.thread_count)
        return spread_workgroups(count, indices.ceil_divide, indices.mul)

    def emit(self, variables: dict[Node, SimdValue], memrefs: Mapping[ArrayBinding, Any]) -> None:
        loop_ir, memory, products, barriers = self.schedule
        workgroup = Workgroup(memory, [memrefs[x] for x in memrefs if x.buffer.is_written])
        for symbol, padding in self._paddings.items():
            if (var := loop_ir.symbols.get(symbol)) in variables:
                variables[var] = _with_known_bits(variables[var], padding)
        evaluator = Evaluator(variables)
        accesses = ThreadAccesses(ThreadPosition(evaluator, workgroup), memory, memrefs)
        nests = GpuNestEmitter(accesses)
        self._work_around_faults(workgroup.thread)

        order = fastest_first(loop_ir)
        while order[1:] and loop_ir.grid[order[-1]] is indices.ONE:  # it would cost a division
            evaluator.variables[loop_ir.program_ids[order.pop()]] = constant(0)
        with evaluator.scope():
            programs = evaluator.value(self._programs)
            sizes = evaluator.values(indices.maximum(loop_ir.grid[axis], 1) for axis in order)
        number = self._program_number(workgroup.thread)

        def emit_leaf(leaf: Leaf) -> None:
            if isinstance(leaf, StageChange):
                finish_copies(leaf.pending)
            if leaf in barriers:
                workgroup.barrier(barriers[leaf])
            accesses.mask_reads_in(leaf)
            if isinstance(leaf, Nest):
                nests.emit(leaf)
            else:
                with evaluator.scope():
                    dot.emit_product(accesses, leaf, products[leaf])

        def emit_program() -> None:
            ids = simd.unflatten(number.bitcast(dtypes.u64), sizes)
            for axis, program_id in zip(order, ids, strict=True):
                evaluator.variables[loop_ir.program_ids[axis]] = program_id.bitcast(dtypes.index)
            statements.BlockEmitter(evaluator, emit_leaf).emit(loop_ir.body)

        control.when(number < programs, emit_program)
        if not self.target.is_spirv:  # its loops are structured
            keep_latches(ir.InsertionPoint.current.block.owner.operation)

    def _program_number(self, thread: SimdValue) -> SimdValue:
        """The program's index in the flattened grid."""
        number = constant(0)
        for axis in (2, 1, 0):
            number *= simd.from_index(mlir.workgroup_query("count", axis))
            number += simd.from_index(mlir.workgroup_query("id", axis))
        if self._threads.is_program_per_thread:
            number = number * self._threads.thread_count + thread
        return number

    def _work_around_faults(self, thread: SimdValue) -> None:
        if self.target.spills_for_occupancy:
            function = ir.InsertionPoint.current.block.owner
            function.attributes["nvvm.minctasm"] = mlir.int32(1)
        if self.target.understates_spirv_version:  # a scalar that selects vectors needs 1.4
            control.keep_alive(select(thread == 0, iota(2, dtypes.i32), 0))


def _with_known_bits(length: SimdValue, padding: Padding) -> SimdValue:
    """The same length, in a form that lets LLVM drop the checks of its range and its alignment."""
    least = padding.least
    return ((length - least) & (padding.length - least)) + least


class _ThreadLoops(NamedTuple):
    """A thread's loops over one nest or fold."""

    roots: Sequence[Node]  # what the innermost loop evaluates
    layout: ThreadLayout
    is_unrolled: bool

    def ordered(self, axes: Sequence[Axis]) -> list[Axis]:
        """Other things being equal, the axis with the lowest thread bits goes innermost."""
        return loop_order(axes, self.roots, lambda axis: -min(self.layout[axis].bits, default=0))


class GpuNestEmitter:
    """Emits nests and folds: each thread runs its iterations, and then they combine their results.

    Every loop combines the values of its body by a monoid, which is empty for plain stores.
    """

    def __init__(self, accesses: ThreadAccesses) -> None:
        self._accesses, self._position, self._memory = accesses, accesses.position, accesses.layout
        self._evaluator, self._workgroup = self._position.evaluator, self._position.workgroup
        self._is_diverged = False  # whether we are in a loop that threads may leave separately
        self._evaluator.add_rule(Fold, self._fold)

    def emit(self, nest: Nest) -> None:
        evaluator, written = self._evaluator, scheduling.elements_written(nest)
        variables = [place for place in nest.targets() if isinstance(place, Var)]

        def emit_steps() -> Values:
            if isinstance(nest, AsyncCopy) and self._accesses.copy_async(*nest.ends()):
                return []
            return statements.emit_steps(self._accesses, nest)

        def reduce_and_store(loops: _ThreadLoops) -> Values:
            totals = self._reduce(nest.reduced, loops, scheduling.monoid_of(nest), emit_steps)
            return statements.assign_totals(self._accesses, nest, totals)

        def emit_version(loops: _ThreadLoops) -> Values:
            kept = loops.ordered([axis for axis in nest.axes if axis not in nest.reduced])
            self._loops(kept, loops, nodes.EMPTY_MONOID, 0, lambda: reduce_and_store(loops))
            return [evaluator.variables[var] for var in variables]

        layout = self._memory.threads.layouts[nest]
        like = [constant(0, var.dtype) for var in variables]
        results = self._version_by_alignment(nest.roots(), written, layout, like, emit_version)
        if nest in self._memory.broadcasts:
            results = list(map(self._workgroup.broadcast, results))
        evaluator.variables.update(zip(variables, results, strict=True))

    def _fold(self, fold: Fold) -> SimdValue:
        evaluator, position = self._evaluator, self._position
        outer = position.vector_axis, self._is_diverged
        self._is_diverged |= thread_layout.is_divergent(fold)
        layout, lanes = self._fold_layout(fold), position.lanes_of([fold])
        if not lanes:
            position.vector_axis = None

        def emit_version(loops: _ThreadLoops) -> Values:
            terms = functools.partial(evaluator.values, fold.values)
            return self._reduce(fold.over, loops, fold.monoid, terms)

        like = evaluator.identity(fold.monoid, lanes)
        results = self._version_by_alignment(fold.values, (), layout, like, emit_version)
        position.vector_axis, self._is_diverged = outer
        evaluator.components[fold] = results
        return results[0]

    def _fold_layout(self, fold: Fold) -> ThreadLayout:
        """Shares a fold among the threads that would otherwise each compute all of it.

        This is not in the schedule, because it depends on the loops that the fold is emitted in.
        """
        if self._is_diverged or not fold.monoid.commutes:
            return dict.fromkeys(fold.over, AxisLayout())
        threads = self._memory.threads
        taken = thread_layout.bits_of(self._position.along[axis].layout for axis in fold.axes)
        bits = [bit for bit in threads.bits if bit not in taken]
        layout = thread_layout.coalesced_layout(threads.target, bits, fold.over, fold.values)
        is_vector_already = self._position.lanes_of([fold])
        return thread_layout.without_vectors(layout) if is_vector_already else layout

    def _version_by_alignment(
        self,
        roots: Sequence[Node],
        written: Sequence[Element],
        layout: ThreadLayout,
        like: Values,
        emit_version: Callable[[_ThreadLoops], Values],
    ) -> Values:
        """Emits the loops twice, if only a run-time test can show that vectors are aligned."""
        evaluator, memory = self._evaluator, self._memory
        elements = [*written, *scheduling.elements_read(roots)]
        has_registers = any(x.memory.storage in memory.threads.registers for x in elements)
        is_copy = any(isinstance(x.memory, RingBuffer) for x in written)  # all its loads overlap
        needed = {
            condition: None
            for axis, along in layout.items()
            if along.vector_width > 1
            for element in elements
            for condition in memory.alignment_conditions(element, axis, along.vector_width) or ()
            if condition not in evaluator.assumed
        }

        def aligned() -> Values:
            with evaluator.assuming(needed):
                return emit_version(_thread_loops(roots, layout, has_registers or is_copy))

        def unaligned() -> Values:
            chosen = layout if has_registers else thread_layout.without_vectors(layout)
            return emit_version(_thread_loops(roots, chosen, has_registers))

        if not needed:
            return aligned()
        with evaluator.scope():
            evaluator.hoist(roots)
            return control.branch(evaluator.value(indices.all_of(needed)), like, aligned, unaligned)

    def _reduce(
        self, axes: Sequence[Axis], loops: _ThreadLoops, monoid: Monoid, body: _Body
    ) -> Values:
        """Combines the body's values over a thread's iterations, its lanes, and then threads."""
        width = math.prod(loops.layout[axis].vector_width for axis in axes)
        lanes = lanes_for(width) or self._position.lanes_of(self._evaluator.bound)
        order = loops.ordered(axes)
        totals = self._loops(order, loops, monoid, lanes, lambda: self._mask(body(), axes, monoid))
        combine = functools.partial(self._evaluator.combine, monoid)
        if totals and width > 1:
            by_lane = zip(*(total.each_lane() for total in totals), strict=True)
            totals = functools.reduce(combine, map(list, by_lane))
        if not totals:
            return []
        if loops.is_unrolled:  # a sum of negative zeros is positive
            totals = combine(self._evaluator.identity(monoid, totals[0].lanes), totals)
        bits = thread_layout.bits_of(loops.layout[axis] for axis in axes)
        return self._workgroup.reduce(totals, bits, combine)

    def _mask(self, terms: Values, axes: Sequence[Axis], monoid: Monoid) -> Values:
        """Gives a thread that is out of bounds the identity in place of its terms."""
        for in_bounds in self._position.in_bounds(axes):
            terms = self._evaluator.neutral_unless(in_bounds, terms, monoid)
        return terms

    def _loops(
        self, axes: Sequence[Axis], loops: _ThreadLoops, monoid: Monoid, lanes: int, body: _Body
    ) -> Values:
        """Combines the body's values over a thread's iterations, lane by lane."""
        evaluator = self._evaluator
        with evaluator.scope():
            if not axes:
                return body()
            axis, layout = axes[0], loops.layout[axes[0]]
            inner = functools.partial(self._loops, axes[1:], loops, monoid, lanes, body)
            evaluator.hoist(loops.roots)
            total = evaluator.identity(monoid, lanes)
            if scheduling.scans_along(axis, loops.roots):
                return self._scan_loop(axis, loops, monoid, total, inner)

            def iteration(number: SimdValue | int) -> Values:
                with self._position.at(axis, layout, number):
                    return inner()

            count = _iteration_count(axis, layout)
            known = nodes.static_value(count)
            if known is None or not loops.is_unrolled:
                bounds = LoopRange(indices.ZERO, count, 1).blocked_for(monoid)
                return statements.accumulate(evaluator, bounds, monoid, total, iteration)
            for number in range(known):
                terms = iteration(number)
                if number:
                    total = evaluator.combine(monoid, total, terms)
                else:  # `_reduce` adds the identity once, and not to each lane
                    total = [x.broadcast(lanes) for x in terms]
            return total

    def _scan_loop(
        self, axis: Axis, loops: _ThreadLoops, monoid: Monoid, total: Values, body: _Body
    ) -> Values:
        """A loop that goes in order, and carries each scan's value so far."""
        evaluator, layout = self._evaluator, loops.layout[axis]
        scans, count = scheduling.scans_along(axis, loops.roots), _iteration_count(axis, layout)
        stop, known = evaluator.value(count), nodes.static_value(count)

        def iteration(number: SimdValue | int, carried: Values) -> Values:
            states, following = iter(carried[len(total) :]), []
            with self._position.at(axis, layout, stop - 1 - number if scans[0].reverse else number):
                for scan in scans:
                    state = [next(states) for _ in scan.start]
                    following += self._advance_scan(scan, state, layout.bits)
                terms = body()
            return [*evaluator.combine(monoid, carried[: len(total)], terms), *following]

        carried = [*total, *(value for scan in scans for value in evaluator.values(scan.start))]
        if known is None or not loops.is_unrolled:
            return control.loop(0, stop, 1, carried, iteration)[: len(total)]
        for number in range(known):
            carried = iteration(number, carried)
        return carried[: len(total)]

    def _advance_scan(self, scan: nodes.InlineScan, state: Values, bits: Sequence[int]) -> Values:
        """Gives the scan its value in this iteration, and returns its state for the next."""
        values = self._mask(self._evaluator.values(scan.values), [scan.axis], scan.monoid)
        combine = functools.partial(self._evaluator.combine, scan.monoid)
        prefix, whole = self._workgroup.scan(values, bits, combine, reverse=scan.reverse)
        self._evaluator.bind_components(scan, combine(state, prefix))
        return combine(state, whole)


def _thread_loops(roots: Sequence[Node], layout: ThreadLayout, has_registers: bool) -> _ThreadLoops:
    parts = list(nodes.walk(roots))
    extents = {axis: nodes.static_value(axis.extent) for axis in layout}
    count = math.prod(layout[x].iterations(n) for x, n in extents.items() if n is not None)
    has_loops = None in extents.values() or any(isinstance(x, Fold) for x in parts)
    size = sum(_SCAN_NODES if isinstance(x, nodes.InlineScan) else 1 for x in parts)
    is_small = count <= _MOST_UNROLLED_ITERATIONS and count * size <= _MOST_UNROLLED_NODES
    return _ThreadLoops(roots, layout, count <= 1 or (has_registers and is_small and not has_loops))


def _iteration_count(axis: Axis, layout: AxisLayout) -> Node:
    known = nodes.static_value(axis.extent)
    if known is not None:
        return nodes.const(layout.iterations(known))
    # This shifts, because a GPU has no instruction for a 64-bit division.
    shift = nodes.const(layout.stride.bit_length() - 1)
    return indices.add(nodes.apply("shr", axis.dtype, indices.sub(axis.extent, 1), shift), 1)
