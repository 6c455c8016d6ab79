"""Keeps a tile of run-time extent lazy when it comes out of an `if`.

Such a tile cannot be held. So the branch yields what the tile is computed from, both sides are
computed lazily after it, and a `where` chooses between them.
"""

from __future__ import annotations

from shark_tk.errors import Location
from shark_tk.ir import control_ops, dtypes, ops, symbolic
from shark_tk.ir.core import Op, Program, Region, TileType, Value, clone
from shark_tk.ir.memory_ops import Load, Write
from shark_tk.ir.symbolic import Symbol


def sink_branch_results(program: Program) -> None:
    program.body.replace_ops(
        lambda op: [op, *_sink(op)] if isinstance(op.kind, control_ops.If) else [op]
    )


def _sink(branch: Op) -> list[Op]:
    """The operations that must follow the branch."""
    positions = [n for n, x in enumerate(branch.results) if not symbolic.is_static(x.shape)]
    if not positions:
        return []
    cones = [_cone(arm, [arm.yields[n] for n in positions]) for arm in branch.regions]
    if not all(map(_can_move, cones, branch.regions)):
        return []
    after: list[Op] = []
    sides = []
    for arm, other, cone in zip(branch.regions, branch.regions[::-1], cones, strict=True):
        inside, moved = {x for op in arm.ops for x in op.results}, dict[Value, Value]()
        for op in cone:
            for operand in op.inputs():
                if operand in inside and operand not in moved:
                    moved[operand] = Value(operand.type, branch)
                    branch.results.append(moved[operand])
                    arm.yields.append(operand)
                    other.yields.append(_zeros(other, operand.type, branch.location))
            after.append(clone(op, moved))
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
            needed.update(op.operands, _symbols(op))
    return cone[::-1]


def _can_move(cone: list[Op], arm: Region) -> bool:
    """Only the arm's own later writes matter: after the other arm, the value is not chosen."""
    moving, written = set(cone), set[str]()
    for op in reversed(list(arm.walk())):
        if isinstance(op.kind, Write):
            written.add(op.kind.buffer.name)
        if op in moving:
            is_unchanged = isinstance(op.kind, Load) and op.kind.buffer.name not in written
            if not (op.kind.is_pure or is_unchanged):
                return False
    return True


def _symbols(op: Op) -> set[Symbol]:
    nested = (x for region in op.regions for x in region.walk())
    return symbolic.symbols_in(dim for x in (op, *nested) for dim in x.kind.dims())


def _zeros(region: Region, type: TileType, location: Location | None) -> Value:
    region.ops.append(
        Op(ops.Constant(type.dtype, dtypes.round_number(0, type.dtype)), [], location)
    )
    if type.shape:
        region.ops.append(Op(ops.Rearrange(type.shape, ()), [region.ops[-1].result], location))
    return region.ops[-1].result
