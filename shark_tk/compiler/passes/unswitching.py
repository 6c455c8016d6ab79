"""Loop unswitching: a loop round an invariant branch becomes a branch between two loops.

LLVM otherwise updates the addresses of both arms at each iteration, which a short arm feels.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from shark_tk.ir import ops, use_def
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Region, Value

_MAX_COPIED = 30  # operations beside the branch, which both loops have


def unswitch_loops(program: Program, branches: Collection[Op]) -> None:
    """Takes each of these branches out of the innermost loop round it, where that is cheap."""
    program.body.replace_ops(lambda op: [_unswitched(op, branches) or op])


def _unswitched(loop: Op, branches: Collection[Op]) -> Op | None:
    if not isinstance(loop.primitive, ops.For):
        return None
    (body,) = loop.regions
    branch = next((op for op in body.ops if op in branches), None)
    others = [op for op in body.ops if op is not branch]
    if not branch or branch[ops.If.condition] in use_def.local_values(body):
        return None
    if len(others) > _MAX_COPIED or any(x.regions or x.primitive.dims() for x in others):
        return None
    builder = OpBuilder(location=loop.location)
    arms = (functools.partial(_with_arm, builder, loop, branch, arm) for arm in branch.regions)
    builder.branch(branch[ops.If.condition], *arms)
    (outer,) = builder.region.ops
    for position, result in enumerate(loop.results):
        outer.set_result(position, result)
    return outer


def _with_arm(builder: OpBuilder, loop: Op, branch: Op, arm: Region) -> list[Value]:
    """Adds a copy of the loop, with one arm in the branch's place."""
    (body,) = loop.regions

    def iteration(*arguments: Value) -> list[Value]:
        copies = dict(zip(body.arguments, arguments, strict=True))
        for op in body.ops:
            for kept in arm.ops if op is branch else [op]:
                builder.clone(kept, copies)
            if op is branch:
                copies.update(zip(op.results, [copies.get(x, x) for x in arm.yields], strict=True))
        return [copies.get(x, x) for x in body.yields]

    bounds = loop[ops.For.start], loop[ops.For.stop], loop[ops.For.step]
    return builder.loop(bounds, loop[ops.For.initial], iteration)
