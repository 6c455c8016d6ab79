"""Keeps a tile of run-time extent lazy when it comes out of an `if`.

Such a tile cannot be held. So the branch yields what the tile is computed from, both sides are
computed lazily after it, and a `where` chooses between them.
"""

from __future__ import annotations

from shark_tk.errors import Location
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.core import Op, Program, Region, TileType, Value
from shark_tk.ir.memory_ops import Load, Write


def sink_branch_results(program: Program) -> None:
    _visit(program.body)


def _visit(region: Region) -> None:
    result = []
    for op in region.ops:
        for nested in op.regions:
            _visit(nested)
        result.append(op)
        if isinstance(op.kind, ops.If):
            result += _sink(op)
    region.ops = result


def _sink(branch: Op) -> list[Op]:
    """The operations that must follow the branch."""
    positions = [n for n, x in enumerate(branch.results) if not symbolic.is_static(x.shape)]
    if not positions:
        return []
    cones = [_cone(arm, [arm.yields[n] for n in positions]) for arm in branch.regions]
    if not all(_can_move(op, branch) for cone in cones for op in cone):
        return []
    after: list[Op] = []
    sides = []
    for arm, other, cone in zip(branch.regions, branch.regions[::-1], cones, strict=True):
        inside, moved = {x for op in arm.ops for x in op.results}, dict[Value, Value]()
        for op in cone:
            for operand in op.operands:
                if operand in inside and operand not in moved:
                    moved[operand] = Value(operand.type, branch)
                    branch.results.append(moved[operand])
                    arm.yields.append(operand)
                    other.yields.append(_zeros(other, operand.type, branch.location))
            after.append(
                Op(op.kind, [moved.get(x, x) for x in op.operands], op.location, op.regions)
            )
            moved.update(zip(op.results, after[-1].results, strict=True))
        sides.append([moved.get(arm.yields[n], arm.yields[n]) for n in positions])
    for position, *choices in reversed(list(zip(positions, *sides, strict=True))):
        choice = Op(ops.Where(), [branch.operands[0], *choices], branch.location)
        choice.results = [branch.results.pop(position)]
        choice.result.op = choice
        for arm in branch.regions:
            del arm.yields[position]
        after.append(choice)
    return after


def _cone(arm: Region, roots: list[Value]) -> list[Op]:
    """The arm's operations of run-time extent that the roots are computed from, in order."""
    needed: set[object] = set(roots)
    cone = []
    for op in reversed(arm.ops):
        is_extent = isinstance(op.kind, ops.Define) and op.kind.symbol in needed
        if is_extent or any(x in needed and not symbolic.is_static(x.shape) for x in op.results):
            cone.append(op)
            needed.update(op.operands, symbolic.symbols_in(op.kind.dims()))
    return cone[::-1]


def _can_move(op: Op, branch: Op) -> bool:
    if isinstance(op.kind, Load):
        writes = (x.kind for arm in branch.regions for x in arm.walk() if isinstance(x.kind, Write))
        return all(write.buffer != op.kind.buffer for write in writes)
    return op.kind.is_pure and all(map(_is_closed, op.regions))


def _is_closed(region: Region) -> bool:
    """Whether a scan's region uses nothing from outside."""
    own = {*region.arguments, *(x for op in region.walk() for x in op.results)}
    used = [*region.yields, *(x for op in region.walk() for x in op.operands)]
    return own.issuperset(used) and not any(op.regions or op.kind.dims() for op in region.ops)


def _zeros(region: Region, type: TileType, location: Location | None) -> Value:
    region.ops.append(
        Op(ops.Constant(type.dtype, dtypes.round_number(0, type.dtype)), [], location)
    )
    if type.shape:
        region.ops.append(Op(ops.Rearrange(type.shape, ()), [region.ops[-1].result], location))
    return region.ops[-1].result
