"""Thread coarsening: one program does the work of many neighbouring ones, each in a lane.

Programs may run in any order, so running some side by side changes nothing. Programs of scalars
with no loop always gain. Others keep their original form too, and a launch takes that if it is
expected to be faster, or if too few programs would be left to keep the threads busy.
"""

from __future__ import annotations

import dataclasses
import math

from shark_tk.compiler.analysis import lane_costs, materialization
from shark_tk.compiler.analysis.lane_costs import LaneCosts
from shark_tk.compiler.analysis.uniformity import Uniformity
from shark_tk.compiler.passes.dead_code import remove_dead_code
from shark_tk.compiler.passes.loop_vectorization import (
    MAX_OPERATIONS,
    MAX_STORES,
    LoopPlanner,
    has_only_small_tiles,
)
from shark_tk.compiler.passes.predication import LaneCopier
from shark_tk.compiler.passes.row_hoisting import hoist_rows
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Program, Value
from shark_tk.ir.symbolic import Dim

FACTOR = 1024  # the scalar programs in each new one
_TILE_FACTOR = 128  # the same for programs with tiles, which may be materialised
# The same for programs with loops, by a vector's bytes. More lanes diverge more, and spill.
_LOOP_FACTORS = {16: 16, 32: 16, 64: 32}
_FEWEST_PROGRAMS = 16  # coarsening must leave this many, to keep the threads busy
_LEAVES = ops.Constant, ops.Symbolic, ops.Argument, ops.ProgramId


def coarsen_scalar_programs(program: Program) -> Program:
    """A coarsened copy, or the program itself unless it has only scalars, and no loop."""
    every = list(program.body.walk())
    stores = [op for op in every if isinstance(op.primitive, ops.Store)]
    allowed = *_LEAVES, ops.Pointwise, ops.If, ops.Load, ops.Store
    is_scalar = all(
        isinstance(op.primitive, allowed) and not getattr(op.primitive, "shape", ()) for op in every
    )
    if not is_scalar or not 0 < len(stores) <= MAX_STORES:
        return program
    axis = _axis_followed(stores[0][ops.Store.starts][-1:])
    if axis is None or program.grid[axis] == 1:
        return program
    builder = OpBuilder()
    _copy_in_lanes(builder, program, axis, FACTOR)
    return _with_body(program, builder, axis, FACTOR)


def coarsen_programs(program: Program, costs: LaneCosts, notes: list[str]) -> Program:
    """A coarsened copy, or the program itself if it cannot gain. It notes what it has done."""
    if (coarsened := coarsen_scalar_programs(program)) is not program:
        notes.append(f"programs: {FACTOR} side by side")
        return coarsened
    every = list(program.body.walk())
    stores = [op for op in every if isinstance(op.primitive, ops.Store)]
    if (
        not 0 < len(stores) <= MAX_STORES
        or len(every) > MAX_OPERATIONS
        or not has_only_small_tiles(every)
    ):
        return program
    has_loop = any(isinstance(op.primitive, ops.Loop) for op in every)
    axis = _axis_followed(stores[0][ops.Store.starts])
    if axis is None or (not has_loop and _is_pass_over_rows(_uniformity(program, axis))):
        return program
    hoisted = clone_program(program)
    hoist_rows(hoisted, _uniformity(hoisted, axis).varying)
    if not (uniformity := _uniformity(hoisted, axis)).can_run_in_lanes():
        return program
    alone = costs.alone(program.body, LoopPlanner(costs).cost_of_loop)
    in_lanes = costs.in_lanes(hoisted.body, uniformity)
    if not lane_costs.may_gain(alone, in_lanes):
        return program
    factor = _LOOP_FACTORS[costs.vector_bytes] if has_loop else _TILE_FACTOR
    # Each of these is positive if it favours lanes. Most lanes are idle along a short axis.
    used = symbolic.Least(program.grid[axis], factor)
    gain = alone * used - in_lanes * (factor if has_loop else used)
    spare = math.prod(program.grid) - used * _FEWEST_PROGRAMS + 1
    is_chosen = symbolic.as_extent(symbolic.Least(1, symbolic.Least(gain, spare)))
    if is_chosen == 0:
        return program
    builder, copies = OpBuilder(), dict[Value, Value]()

    def side_by_side() -> list[Value]:
        _copy_in_lanes(builder, hoisted, axis, factor)
        return []

    def one_by_one() -> list[Value]:
        for op in program.body.ops:
            builder.clone(op, copies)
        return []

    builder.branch(builder.apply("gt", builder.size(is_chosen), 0), side_by_side, one_by_one)
    coarsened = _with_body(program, builder, axis, 1 + (factor - 1) * is_chosen)
    if not materialization.can_materialize(coarsened):
        return program
    notes.append(f"programs: {factor} side by side, at the sizes where that is faster")
    return coarsened


def factors(program: Program, coarsened: Program) -> list[int]:
    """How many scalar programs each coarsened one does, along each axis of the grid."""
    axes = zip(program.grid, coarsened.grid, strict=True)
    return [1 if old == new else FACTOR for old, new in axes]


def _is_pass_over_rows(uniformity: Uniformity) -> bool:
    """Whether its tiles are rows of run-time length, as a softmax's are.

    Those are seldom short enough to pay for compiling a second form. Rows that are reduced against
    one that the programs share are more often the coordinates of points.
    """
    every = list(uniformity.region.walk())
    shapes = [[dim for dim in x.shape if dim != 1] for op in every for x in op.results]
    if max(map(len, shapes)) != 1 or all(map(symbolic.is_static, shapes)):
        return False
    rows = [op for op in every if isinstance(op.primitive, ops.BufferAccess) and op.primitive.shape]
    return any(op.primitive.writes for op in rows) or all(map(uniformity.is_varying, rows))


def _axis_followed(starts: list[Value]) -> int | None:
    """The grid axis that the last of these indices follows, or failing that an earlier one."""
    pending, seen = list(starts), set()
    while pending:
        value = pending.pop()
        if isinstance(value.primitive, ops.ProgramId):
            return value.primitive.axis
        if value not in seen and value.op and isinstance(value.primitive, ops.Pointwise):
            seen.add(value)
            pending += value.op.operands
    return None


def _uniformity(program: Program, axis: int) -> Uniformity:
    ids = (op.result for op in program.body.walk() if op.primitive == ops.ProgramId(axis))
    return Uniformity(program.body, dict.fromkeys(ids, 1))


def _copy_in_lanes(builder: OpBuilder, program: Program, axis: int, factor: int) -> None:
    uniformity = _uniformity(program, axis)
    copier = LaneCopier(builder, uniformity, factor)
    first = builder.apply("mul", builder.value(ops.ProgramId(axis)), factor)
    for value in uniformity.steps:
        if isinstance(value.primitive, ops.ProgramId):
            copier.start_counter(value, first)
    rest = builder.apply("sub", builder.size(program.grid[axis]), first)
    copier.copy(program.body, builder.apply("lt", copier.lane, rest))


def _with_body(program: Program, builder: OpBuilder, axis: int, factor: Dim) -> Program:
    grid = list(program.grid)
    grid[axis] = symbolic.as_dim(symbolic.CeilDiv(grid[axis], factor))
    coarsened = dataclasses.replace(program, grid=tuple(grid), body=builder.region)
    remove_dead_code(coarsened)
    return coarsened
