"""Finds a plan that fits the target's memory, by holding less and less."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shark_tk import limits
from shark_tk.compiler.gpu.layout import Layout
from shark_tk.compiler.gpu.placement import Placement
from shark_tk.compiler.gpu.prefetching import prefetch_operands
from shark_tk.compiler.gpu.staging import stage_a_tile
from shark_tk.compiler.plan.holding import Policy
from shark_tk.compiler.plan.merging import merge_nests
from shark_tk.compiler.plan.nodes import Slot
from shark_tk.compiler.plan.planner import make_plan
from shark_tk.compiler.plan.statements import Plan
from shark_tk.errors import LimitError
from shark_tk.ir import reducing_ops
from shark_tk.ir.core import Program
from shark_tk.targets.gpu import GpuTarget

_OPTIONAL_BYTES = 64 << 10  # 64 registers of each of 256 threads


def fit(program: Program, target: GpuTarget) -> tuple[Plan, Layout]:
    tried = []
    for policy in _policies(program, target):
        plan = make_plan(program, policy)
        # Replicas read without writing, so a nest's steps must not depend on each other.
        merge_nests(plan, only_independent=True)
        prefetch_operands(plan, Placement(plan, target).threads)
        layout = Layout(plan, Placement(plan, target))
        if _fits(layout):
            return plan, layout
        tried.append((plan, layout))
    for plan, whole in tried:
        staged = whole
        for _ in range(2 * len(whole.places)):  # staging one tile may displace another
            if not stage_a_tile(plan, staged):
                break
            staged = Layout(plan, Placement(plan, target))
            if _fits(staged):
                return plan, staged
    raise _too_large(program, layout)


def _fits(layout: Layout) -> bool:
    is_shared_enough = layout.shared_bytes <= layout.target.shared_bytes
    return is_shared_enough and layout.private_bytes <= limits.GPU_PRIVATE_BYTES


def _policies(program: Program, target: GpuTarget) -> Iterator[Policy]:
    has_product = any(isinstance(op.kind, reducing_ops.Dot) for op in program.body.walk())
    shares = (1, 2, 4, 16) if has_product else ()
    for optional_bytes in (_OPTIONAL_BYTES, 0):
        for operand_bytes in (math.inf, *(target.shared_bytes / n for n in shares)):
            yield Policy(
                optional_bytes=optional_bytes,
                run_time_bytes=0,  # reading again from the cache is as quick as shared memory
                operand_bytes=operand_bytes,
                skips_padding=False,
                folds_thin_products=False,
                keeps_halves=target.uses_tensor_cores,
            )


def _too_large(program: Program, layout: Layout) -> LimitError:
    target = layout.target
    if layout.shared_bytes > target.shared_bytes:
        slot = max(layout.places, key=lambda x: len(layout.places[x]) * x.dtype.itemsize)
        problem = "shared memory, because its elements pass between threads"
        needed, limit, scope = layout.shared_bytes, target.shared_bytes, "program"
    else:
        slot = max(layout.placement.registers, key=layout.bytes_per_thread)
        problem = "the threads' own memory"
        needed, limit, scope = layout.private_bytes, limits.GPU_PRIVATE_BYTES, "thread"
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
