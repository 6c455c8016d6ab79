"""Every stage from a traced program to an IREE module, in order.

    simplify             The passes on the tile IR, once for each trace.
    apply_addressing     The batch dims and the strides, once for each kind of layout.
    Compilation(...)     Specialisation, on the constants that `analysis.materialization` asks for,
                         and the cache key. This is all that a launch from a warm cache runs.
    Compilation.lower    Tile IR to loop IR, and its schedule: `_lower_for_cpu` or `_lower_for_gpu`.
    Compilation.emit     The schedule to MLIR.
    Compilation.vmfb     MLIR to machine code, by IREE, as a module for its VM.
    Compilation.library  The dispatch function alone: on a CPU, an ELF library for the native path.
    Compilation.vendor_code  The image in that, for CUDA's or HIP's own driver.

The last five import their modules when they run, which keeps a warm start quick.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shark_tk.compiler.analysis.dispatch_limits import check_dispatch_limits, check_driver_limits
from shark_tk.compiler.analysis.lane_costs import LaneCosts
from shark_tk.compiler.analysis.materialization import MaterializationPolicy
from shark_tk.compiler.dump import Dump, on_line
from shark_tk.compiler.passes import coarsening
from shark_tk.compiler.passes.accumulate import fuse_accumulators
from shark_tk.compiler.passes.addressing import batch_symbol
from shark_tk.compiler.passes.branches import sink_branch_results
from shark_tk.compiler.passes.coarsening import coarsen_programs, coarsen_scalar_programs
from shark_tk.compiler.passes.cse import eliminate_common_subexpressions
from shark_tk.compiler.passes.dead_code import remove_dead_code
from shark_tk.compiler.passes.licm import hoist_invariants
from shark_tk.compiler.passes.loop_vectorization import vectorize_loops
from shark_tk.compiler.passes.row_padding import Padding, pad_rows
from shark_tk.compiler.passes.scalar_promotion import promote_accumulators
from shark_tk.compiler.passes.signs import mark_nonpositive_exponents
from shark_tk.compiler.passes.sorting import expand_sorts
from shark_tk.compiler.passes.specialize import clone_program, specialize
from shark_tk.compiler.toolchain import iree_compiler
from shark_tk.compiler.toolchain.concurrency import ProcessLock
from shark_tk.ir.core import Program
from shark_tk.ir.default_floats import widen_default_floats
from shark_tk.ir.printer import print_program
from shark_tk.ir.symbolic import Symbol
from shark_tk.ir.verifier import verify
from shark_tk.targets import Target
from shark_tk.targets.cpu import CpuTarget
from shark_tk.targets.gpu import GpuTarget

if TYPE_CHECKING:
    from shark_tk.compiler.codegen.host.module import CodeGenerator, EmitEntryPoints
    from shark_tk.compiler.loop_ir.statements import LoopProgram
    from shark_tk.compiler.toolchain.remote import RemoteCompiler
    from shark_tk.lang.symbols import Relation

_GENERATING = ProcessLock()  # the loop IR's interned nodes are shared by all threads

SIMPLIFICATIONS = (
    widen_default_floats,
    eliminate_common_subexpressions,
    remove_dead_code,
    sink_branch_results,
    fuse_accumulators,
    hoist_invariants,
    eliminate_common_subexpressions,
    remove_dead_code,
)


def simplify(program: Program) -> None:
    """Runs the passes that depend on no target and on no implicit constant, in place."""
    verify(program)
    for run_pass in SIMPLIFICATIONS:
        run_pass(program)


class ScheduledProgram(NamedTuple):
    """What a back end has made of a program, ready to emit."""

    loop_ir: LoopProgram
    generator: CodeGenerator
    print_schedule: Callable[[], str]


def _lower_for_cpu(program: Program, target: CpuTarget) -> ScheduledProgram:
    from shark_tk.compiler.codegen.cpu import narrow_products, schedule_loops, schedule_products
    from shark_tk.compiler.codegen.cpu.bounds_inference import InferredBounds
    from shark_tk.compiler.codegen.cpu.emit_program import CpuCodeGenerator
    from shark_tk.compiler.codegen.cpu.layout import ScratchLayout, choose_layout, estimated_cost
    from shark_tk.compiler.codegen.cpu.loop_versioning import version_loops
    from shark_tk.compiler.codegen.cpu.operand_reuse import reuse_operands
    from shark_tk.compiler.codegen.cpu.prefetch import Prefetcher
    from shark_tk.compiler.codegen.cpu.schedule import CpuSchedule, print_schedule
    from shark_tk.compiler.codegen.cpu.streaming import streamed_outputs
    from shark_tk.compiler.loop_ir import fusion, lowering, storage, unrolling, verifier

    def lay_out(loop_ir: LoopProgram) -> tuple[LoopProgram, ScratchLayout]:
        verifier.verify_loop_ir(loop_ir)
        storage.coalesce_branch_results(loop_ir)
        unrolling.unroll_short_axes(loop_ir, notes)
        fusion.fuse_nests(loop_ir)
        verifier.verify_loop_ir(loop_ir)
        return loop_ir, choose_layout(loop_ir, target)

    notes: list[str] = []
    costs, program = LaneCosts(target.vector_bytes), clone_program(program)
    promote_accumulators(program)
    program = vectorize_loops(coarsen_programs(program, costs, notes), costs, notes)
    if not target.has_avx512:  # AVX-512 scales a result with no clamps anyway
        mark_nonpositive_exponents(program)
    lower = functools.partial(lowering.lower_to_loops, program, MaterializationPolicy())
    versions = [lower()]
    if narrow_products.pack_narrow_operands(versions[0], target):
        versions.append(lower())  # words that must be gathered can cost more than they save
    loop_ir, layout = min(map(lay_out, versions), key=lambda x: estimated_cost(*x))
    narrow_products.flip_signs(loop_ir, layout)

    notes += sorted(f"scan{on_line(op.location)}: kept in scratch" for op in loop_ir.rescanned)
    copies = schedule_loops.place_private_copies(loop_ir, layout)
    grid = schedule_loops.chunk_grid(loop_ir, has_merges=bool(copies))
    bounds = InferredBounds(loop_ir)
    streamed = streamed_outputs(loop_ir, layout, grid.programs)
    prefetcher = Prefetcher(loop_ir, grid, target)
    scheduler = schedule_loops.NestScheduler(layout, bounds, prefetcher, streamed)
    # Products go first, because they take over the nests that load their operands.
    products = schedule_products.schedule_products(loop_ir, scheduler)
    nests = scheduler.schedule_rest(loop_ir, done=products)
    grid, caches = reuse_operands(loop_ir, layout, bounds, grid, products)
    schedule = CpuSchedule(
        loop_ir,
        layout,
        grid,
        products | nests,
        version_loops(loop_ir),
        copies,
        caches,
        streamed,
        notes,
    )
    return ScheduledProgram(loop_ir, CpuCodeGenerator(schedule), lambda: print_schedule(schedule))


def _lower_for_gpu(
    program: Program, target: GpuTarget, paddings: Mapping[Symbol, Padding]
) -> ScheduledProgram:
    from shark_tk.compiler.codegen.gpu import legalization, software_pipelining, thread_layout
    from shark_tk.compiler.codegen.gpu.async_pipelining import pipeline_async_copies
    from shark_tk.compiler.codegen.gpu.barriers import place_barriers
    from shark_tk.compiler.codegen.gpu.emitter import GpuCodeGenerator
    from shark_tk.compiler.codegen.gpu.epilogues import coalesce_result_stores
    from shark_tk.compiler.codegen.gpu.memory_budget import fit_memory_budget
    from shark_tk.compiler.codegen.gpu.memory_layout import MemoryLayout, lay_out_memory
    from shark_tk.compiler.codegen.gpu.schedule import (
        GpuSchedule,
        choose_product_forms,
        print_schedule,
    )
    from shark_tk.compiler.codegen.gpu.staging import stage_largest_tile
    from shark_tk.compiler.codegen.gpu.transposed_views import view_transposed_operands
    from shark_tk.compiler.loop_ir import fusion, lowering, verifier

    def lower(policy: MaterializationPolicy, spends_memory: bool) -> LoopProgram:
        loop_ir = lowering.lower_to_loops(program, policy)
        # Redundant threads read but do not write, so a nest's steps must not depend on each other.
        fusion.fuse_nests(loop_ir, only_independent=True)
        if spends_memory:
            view_transposed_operands(loop_ir, target)
            coalesce_result_stores(loop_ir, target)
        if spends_memory and target.has_async_copies:
            pipeline_async_copies(loop_ir, target)
        software_pipelining.pipeline_operand_loads(loop_ir, target)
        return loop_ir

    def lay_out(loop_ir: LoopProgram) -> MemoryLayout:
        threads = thread_layout.assign_threads(loop_ir, target)
        return lay_out_memory(loop_ir, threads)

    legalization.check_support(program, target)
    if program.grid[1:] == (batch_symbol(0),):  # a ufunc, whose threads can then move vectors
        program = coarsen_scalar_programs(program)
    # This repeats the two steps above under ever leaner policies, until the tiles fit.
    loop_ir, memory = fit_memory_budget(program, target, lower, lay_out, stage_largest_tile)
    verifier.verify_loop_ir(loop_ir)
    forms = choose_product_forms(memory.threads)
    barriers = place_barriers(loop_ir, memory)
    schedule = GpuSchedule(loop_ir, memory, forms, barriers)
    generator = GpuCodeGenerator(schedule, paddings)
    return ScheduledProgram(loop_ir, generator, lambda: print_schedule(schedule))


class Compilation:
    """One program for one target. Nothing costly happens until it is asked for."""

    def __init__(
        self,
        program: Program,
        constants: Mapping[Symbol, int],
        target: Target,
        traced_text: str = "",
        paddings: Mapping[Symbol, Padding] | None = None,
    ) -> None:
        """`program` is simplified already. `traced_text` shows it before that, for the dump."""
        self.program = specialize(program, constants)
        self.target, self._paddings = target, paddings or {}
        self._explicit = program.constants  # the constants that do not come from the arguments
        verify(self.program)
        check_dispatch_limits(self.program, target)
        facts = print_program(self.program), repr((target, paddings)), compiler_identity()
        self.key = hashlib.sha256("\n".join(facts).encode()).hexdigest()
        self._lowered: ScheduledProgram | None = None
        self._dump = Dump(self.program.name, self.key)
        self._dump.write("traced.tile", lambda: traced_text)
        self._dump.write("simplified.tile", lambda: print_program(self.program, locations=True))

    def with_padded_rows(self, paddings: Mapping[Symbol, Padding]) -> Compilation:
        padded = pad_rows(self.program, paddings)
        eliminate_common_subexpressions(padded)
        result = Compilation(padded, {}, self.target, paddings=paddings)
        result._explicit = self._explicit
        return result

    def lower(self) -> ScheduledProgram:
        """Lowers the program to the loop IR and schedules it, if that has not been done."""
        from shark_tk.compiler.loop_ir.printer import print_loop_ir

        with _GENERATING:
            if self._lowered is None:
                self._lowered = lowered = self._lower_for_target()
                self._dump.write("plan.txt", lambda: print_loop_ir(lowered.loop_ir))
                self._dump.write("schedule.txt", lowered.print_schedule)
            return self._lowered

    def _lower_for_target(self) -> ScheduledProgram:
        program = expand_sorts(self.program)
        if isinstance(self.target, CpuTarget):
            return _lower_for_cpu(program, self.target)
        assert isinstance(self.target, GpuTarget)
        # An error about memory advises a smaller constant, which must be one that the user sets.
        program = replace(program, constants=self._explicit)
        return _lower_for_gpu(program, self.target, self._paddings)

    def emit(self, emit_entry_points: EmitEntryPoints, stage: str, header: str = "") -> str:
        """A module with the executable, and the host functions that `emit_entry_points` adds."""
        from shark_tk.compiler.codegen.host.module import emit_module

        loop_ir, generator, _ = self.lower()
        return self._emit(
            stage, lambda: header + emit_module(loop_ir, generator, emit_entry_points)
        )

    def vmfb(self, remote: RemoteCompiler | None = None) -> bytes:
        """Compiles the module whose entry points a launch calls, here or on `remote`."""
        from shark_tk.compiler.codegen.host.entry_points import emit_launch

        check_driver_limits(self.program, self.target)
        return self._compile(lambda: self.emit(emit_launch, "launch"), self.target.flags, remote)

    def library(self, remote: RemoteCompiler | None = None) -> bytes:
        """Compiles the dispatch function alone, here or on `remote`."""
        flags = *self.target.flags, iree_compiler.LIBRARY_FLAG
        return self._compile(self._emit_library, flags, remote)

    def _emit_library(self) -> str:
        from shark_tk.compiler.codegen.cpu.emit_program import CpuCodeGenerator
        from shark_tk.compiler.codegen.host.library import emit_library

        loop_ir, generator, _ = self.lower()
        body = generator.emit_parts if isinstance(generator, CpuCodeGenerator) else generator.emit
        return self._emit("launch", lambda: emit_library(loop_ir, generator, body))

    def vendor_code(self, remote: RemoteCompiler | None = None) -> dict[str, Any]:
        """Compiles the dispatch function alone. Gives the fields of the runtime's `VendorCode`."""
        from shark_tk.compiler.codegen.gpu.emitter import GpuCodeGenerator

        image, entry = iree_compiler.device_code_in(self.program.name, self.library(remote))
        loop_ir, generator, _ = self.lower()
        assert isinstance(generator, GpuCodeGenerator)
        memory = generator.schedule.memory
        threads = memory.threads
        return {
            "image": image.decode("latin-1"),
            "entry": entry,
            "threads": threads.thread_count,
            "shared_bytes": memory.shared_bytes if threads.target.has_dynamic_shared_memory else 0,
            "coarsening": coarsening.factors(self.program, loop_ir.program),
            "programs_per_workgroup": threads.thread_count if threads.is_program_per_thread else 1,
        }

    def _emit(self, stage: str, emit: Callable[[], str]) -> str:
        from shark_tk.compiler.codegen.host.module import InvalidModuleError

        try:
            with _GENERATING:
                text = emit()
        except InvalidModuleError as error:
            raise iree_compiler.compiler_fault(self.program.name, str(error), self._dump) from None
        self._dump.write(f"{stage}.mlir", lambda: text)
        return text

    def _compile(
        self, emit: Callable[[], str], flags: tuple[str, ...], remote: RemoteCompiler | None
    ) -> bytes:
        name = self.program.name
        if remote:
            return remote.compile_module(name, lambda: emit().encode(), flags, self._dump)
        return iree_compiler.compile_module(name, emit().encode(), flags, self._dump)

    @property
    def scratch_bytes(self) -> int:
        """What a CPU worker must provide. A GPU's shared memory is part of the executable."""
        return self.lower().generator.scratch_bytes

    @property
    def shared_bytes(self) -> int:
        """What a GPU's workgroup uses."""
        from shark_tk.compiler.codegen.gpu.emitter import GpuCodeGenerator

        generator = self.lower().generator
        assert isinstance(generator, GpuCodeGenerator)
        return generator.schedule.memory.shared_bytes

    def test_dispatch_ir(self, requires: Sequence[Relation]) -> str:
        """A module for IREE's stock tools, below the commands that compile and run it."""
        from shark_tk.compiler.codegen.host import commands
        from shark_tk.compiler.codegen.host.entry_points import emit_benchmark

        header = commands.header(self.program, requires, self.target, self.scratch_bytes)
        emit_entry_points = functools.partial(emit_benchmark, self.program)
        return self.emit(emit_entry_points, "isolated_benchmark", header)


@functools.cache
def compiler_identity() -> str:
    """IREE's version, and a digest of the whole package, since any module may shape the code."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py"), key=str):
        digest.update(path.read_bytes())
    return f"{iree_compiler.version()} {digest.hexdigest()}"
