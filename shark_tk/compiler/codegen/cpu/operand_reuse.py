"""Chooses the packed operands that a thread keeps from one program to the next.

The programs of one column of a matrix product's grid all pack the same blocks of `b`. If they run
one after another, only the first has to.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from shark_tk.compiler.codegen.common.scheduling import Leaf, elements_read, find
from shark_tk.compiler.codegen.cpu import schedule as sch
from shark_tk.compiler.codegen.cpu.bounds_inference import InferredBounds
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Node, Slot, Var
from shark_tk.compiler.loop_ir.statements import ForLoop, LoopProgram

_CACHE_BYTES = 4 << 20  # for all of one thread's operands
_MAX_ENTRIES = 64  # of one operand. Each launch has to clear their tags.
_MIN_ELEMENTS = 4096


def reuse_operands(
    loop_ir: LoopProgram,
    layout: ScratchLayout,
    bounds: InferredBounds,
    grid: sch.GridSchedule,
    statements: Mapping[Leaf, sch.StatementSchedule],
) -> tuple[sch.GridSchedule, dict[Slot, sch.OperandCache]]:
    """The grid, with the axis along which operands repeat made the fastest, and their caches."""
    keys = {
        slot: (key, loop)
        for slot, source, loop in _packed_whole(layout, statements.values())
        if (key := _key(loop_ir, bounds, source, loop)) is not None
    }
    axes = [axis for axis in grid.order if loop_ir.grid[axis] is not indices.ONE]
    repeating = (x for key, _ in keys.values() for x in axes if loop_ir.program_ids[x] not in key)
    if (axis := next(repeating, None)) is None:
        return grid, {}
    keys = {
        slot: found for slot, found in keys.items() if loop_ir.program_ids[axis] not in found[0]
    }
    size = sum(layout.size(slot) * slot.dtype.itemsize for slot in keys)
    if (room := _CACHE_BYTES // size - 1) < 1:  # one more entry is the spare
        return grid, {}
    caches = {
        slot: sch.OperandCache(key, loop, min(room, _most_iterations(loop)), loop_ir.grid[axis])
        for slot, (key, loop) in keys.items()
    }
    return grid._replace(order=sorted(grid.order, key=lambda x: x != axis)), caches


def _packed_whole(
    layout: ScratchLayout, schedules: Iterable[sch.StatementSchedule]
) -> Iterator[tuple[Slot, sch.OperandSource, ForLoop | None]]:
    """The large operands that a register-blocked GEMM packs first, the one in panels ahead."""
    for schedule in schedules:
        if not isinstance(schedule, sch.ProductSchedule):
            continue
        if isinstance(form := schedule.forms[-1], sch.BlockedGemm):
            pairs = zip(layout.operands(schedule.product), schedule.sources, strict=True)
            for slot, source in reversed(list(pairs)):
                is_by_strips = form.strip and source is form.strip.source
                if source and not is_by_strips and layout.size(slot) >= _MIN_ELEMENTS:
                    yield slot, source, form.loop


def _key(
    loop_ir: LoopProgram, bounds: InferredBounds, source: sch.OperandSource, loop: ForLoop | None
) -> list[Var] | None:
    """The program ids and the counter that settle what is packed, if nothing else can change it."""
    nest = source.nest
    roots: list[Node] = [*nest.roots(), *bounds.limits(nest).values()]
    roots += [axis.extent for axis in nest.axes]
    arrays = [element.memory for element in elements_read(roots)]
    if not all(isinstance(x, ArrayBinding) and not x.buffer.is_written for x in arrays):
        return None
    if loop and not nodes.static_value(loop.bounds[2]):
        return None
    used = set(find(Var, roots))
    possible = [*loop_ir.program_ids, *([loop.counter] if loop else [])]
    return [x for x in possible if x in used] if used <= {*loop_ir.given, *possible} else None


def _most_iterations(loop: ForLoop | None) -> int:
    if loop is None:
        return 1
    start, stop, step = map(nodes.static_value, loop.bounds)
    if start is None or stop is None or not step:
        return _MAX_ENTRIES
    return max(len(range(start, stop, step)[:_MAX_ENTRIES]), 1)
