"""Scalar promotion: a loop's `y[i] += x` keeps its total in a carried value, and stores it once."""

from __future__ import annotations

from shark_tk.compiler.analysis.recurrences import reduction_between
from shark_tk.compiler.analysis.uniformity import step_of
from shark_tk.ir import ops, use_def
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Value


def promote_accumulators(program: Program) -> None:
    program.body.replace_ops(_with_totals_carried)


def _with_totals_carried(loop: Op) -> list[Op]:
    if not isinstance(loop.primitive, ops.For) or not (step := step_of(loop)):
        return [loop]
    (body,), before, after = loop.regions, [], OpBuilder(location=loop.location)
    for store in list(body.ops):
        if load := _accumulated_load(loop, store):
            body.ops = [op for op in body.ops if op not in (load, store)]
            argument, total = load.result, Value(load.result.type, loop)
            argument.op, load.results = None, [Value(argument.type, load)]
            body.arguments.append(argument)
            body.yields.append(store[ops.Store.value])
            loop.operands.append(load.result)
            loop.results.append(total)
            # A loop that never runs must store nothing, since another program may own the element.
            ran = after.apply("lt" if step > 0 else "gt", loop[ops.For.start], loop[ops.For.stop])
            store[ops.Store.mask], store[ops.Store.value] = ran, total
            before.append(load)
            after.region.ops.append(store)
    return [*before, loop, *after.region.ops]


def _accumulated_load(loop: Op, store: Op) -> Op | None:
    """The load of the element that the store keeps a total in, if nothing else can touch that."""
    (body,), access = loop.regions, store.primitive
    if not isinstance(access, ops.Store) or access.shape:
        return None
    others = [
        op
        for op in body.walk()
        if access.buffer in (op.primitive.reads, op.primitive.writes)
        and op is not store
        and not _is_elsewhere(op, store)
    ]
    if len(others) != 1 or (load := others[0]) not in body.ops[: body.ops.index(store)]:
        return None
    if not isinstance(load.primitive, ops.Load) or load.primitive.shape:
        return None
    local = use_def.local_values(body)
    masks = load[ops.Load.mask], store[ops.Store.mask]
    is_fixed = load[ops.Load.starts] == store[access.starts] and local.isdisjoint(load.operands)
    if not is_fixed or not all(ops.constant_of(x.primitive) for x in masks):
        return None
    # Out of range, each load would give padding. Only the total, which is then dropped, may differ.
    return load if reduction_between(body, load.result, store[ops.Store.value]) else None


def _is_elsewhere(op: Op, store: Op) -> bool:
    """Whether an access has another constant index than the store in some dim."""
    assert isinstance(op.primitive, ops.BufferAccess)
    dims = zip(op[op.primitive.starts], op.primitive.ramps, store[ops.Store.starts], strict=True)
    for mine, ramp, other in dims:
        numbers = {ops.constant_of(mine.primitive), ops.constant_of(other.primitive)}
        if not ramp and len(numbers) == 2 and None not in numbers:
            return True
    return False
