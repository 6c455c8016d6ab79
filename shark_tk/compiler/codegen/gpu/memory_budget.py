"""Makes a program's tiles fit the target's memory.

The program is lowered again and again, materialising less each time. The last resort is staging.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from shark_tk import limits
from shark_tk.compiler.analysis.materialization import MaterializationPolicy
from shark_tk.compiler.codegen.gpu.memory_layout import MemoryLayout
from shark_tk.compiler.loop_ir.nodes import Slot
from shark_tk.compiler.loop_ir.statements import LoopProgram
from shark_tk.errors import LimitError
from shark_tk.ir import ops
from shark_tk.ir.core import Program
from shark_tk.targets.gpu import GpuTarget

_OPTIONAL_BYTES = 64 << 10  # the most to materialise by choice: 64 registers of 256 threads


def fit_memory_budget(
    program: Program,
    target: GpuTarget,
    lower: Callable[[MaterializationPolicy, bool], LoopProgram],
    lay_out: Callable[[LoopProgram], MemoryLayout],
    stage: Callable[[LoopProgram, MemoryLayout], bool],
) -> tuple[LoopProgram, MemoryLayout]:
    """The most generous lowering that fits, and its layout.

    Args:
        program: The tile IR.
        target: The GPU whose limits are to be met.
        lower: The stages from the tile IR to loop IR. They run for each policy in turn, and are
            told whether they may spend shared memory on speed.
        lay_out: The stages that place the tiles. They run after every change to the loop IR.
        stage: Takes a tile out of shared memory, or returns False. It runs if no policy fits.

    Raises:
        LimitError: Nothing fits. The message names the largest tile, and how to shrink it.
    """
    tried = []
    has_product = any(isinstance(op.primitive, ops.Dot) for op in program.body.walk())
    policies = list(_policies(target, has_product))
    spending = [(policies[0], True)] * has_product  # only products have a use for spare memory
    for policy, spends_memory in [*spending, *((x, False) for x in policies)]:
        loop_ir = lower(policy, spends_memory)
        memory = lay_out(loop_ir)
        if _fits(memory):
            return loop_ir, memory
        tried += [] if spends_memory else [(loop_ir, memory)]
    leanest = memory
    for loop_ir, memory in tried:
        for _ in range(2 * len(memory.places)):  # staging one tile may displace another
            if not stage(loop_ir, memory):
                break
            memory = lay_out(loop_ir)
            if _fits(memory):
                return loop_ir, memory
    raise _too_large(program, leanest)


def _fits(memory: MemoryLayout) -> bool:
    fits_shared = memory.shared_bytes <= memory.threads.target.shared_bytes
    return fits_shared and memory.private_bytes <= limits.GPU_PRIVATE_BYTES


def _policies(target: GpuTarget, has_product: bool) -> Iterator[MaterializationPolicy]:
    """The policies to try, the most generous first."""
    shares = (1, 2, 4, 16) if has_product else ()
    narrow_operands = {dtype: x.depth for dtype, x in target.tensor_core_instructions.items()}
    for optional_bytes in (_OPTIONAL_BYTES, 0):
        for operand_bytes in (math.inf, *(target.shared_bytes / n for n in shares)):
            yield MaterializationPolicy(
                optional_bytes=optional_bytes,
                run_time_bytes=0,  # reading again from the cache is as quick as shared memory
                scan_bytes=0,
                operand_bytes=operand_bytes,
                skips_padding=False,
                folds_thin_products=False,
                vectorizes_scalar_reads=False,
                keeps_rows=not has_product,
                narrow_operands=narrow_operands,
            )


def _too_large(program: Program, memory: MemoryLayout) -> LimitError:
    target = memory.threads.target
    if memory.shared_bytes > target.shared_bytes:
        slot = max(memory.places, key=lambda x: len(memory.places[x]) * x.dtype.itemsize)
        problem = "shared memory, because its elements pass between threads"
        needed, limit, scope = memory.shared_bytes, target.shared_bytes, "program"
    else:
        slot = max(memory.threads.registers, key=memory.bytes_per_thread)
        problem = "the threads' own memory"
        needed, limit, scope = memory.private_bytes, limits.GPU_PRIVATE_BYTES, "thread"
    return LimitError(
        f"this tile, {slot.dtype}{list(slot.capacity)}, must be held in {problem}. That brings "
        f"`{program.name}` to {needed / 1024:,.1f} KiB for each {scope}, and the limit on "
        f"{target.name} is {limit / 1024:g} KiB. {_advice(program, slot)}",
        slot.location,
    )


def _advice(program: Program, slot: Slot) -> str:
    sizes = [size for size in slot.capacity if size > 1]
    constants = sorted((str(sym), n) for sym, n in program.constants.items() if n > 1)
    culprits = [(name, n) for name, n in constants if n in sizes]
    culprits = culprits or [(name, n) for name, n in constants if any(x % n == 0 for x in sizes)]
    if not culprits:
        return "Use smaller tiles, and loop over them."
    listed = " or ".join(f"{name} (now {n})" for name, n in culprits)
    return f'Lower {listed}: `kernel.bind({{...}}, on="gpu")` does so for GPUs alone.'
