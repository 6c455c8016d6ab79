"""Fuses each product into the running sum that it is added to.

`acc + dot(a, b)` becomes `dot(a, b, acc)`, which needs no tile for the product. A loop's
`acc += a * b` becomes one `multiply_add`. Every other `+` rounds by itself.
"""

from __future__ import annotations

import itertools
from collections import Counter

from shark_tk.ir import ops, use_def
from shark_tk.ir.core import Op, Program, Region, Value

_ADD, _SUB, _MUL = map(ops.Elementwise, ("add", "sub", "mul"))


def fuse_accumulators(program: Program) -> None:
    every = list(program.body.walk())
    uses = Counter(value for op in program.body.ops for value in op.inputs())
    parents = {op: region for region in program.body.all_regions() for op in region.ops}

    def is_only_read_by(op: Op, product: Value) -> bool:
        is_local = product.op is not None and parents.get(product.op) is parents[op]
        return is_local and uses[product] == 1 and product.type == op.result.type

    steps = {op: term for loop in every for op, term in _running_sum_steps(loop).items()}
    for op, term in steps.items():
        if term.primitive == _MUL and term.dtype.is_float and is_only_read_by(op, term):
            _fuse_product(op, term, parents[op])
    totals = _matrix_totals(every)
    for op in (op for op in every if op.primitive == _ADD):
        for product, addend in itertools.permutations(op.operands):
            if not (isinstance(product.primitive, ops.Dot) and is_only_read_by(op, product)):
                continue
            assert product.op is not None
            # Integers do not round, so they fuse with any addend.
            is_total = addend in totals or _is_zero(addend) or not addend.dtype.is_float
            if is_total and _is_zero(product.op[ops.Dot.acc]):
                op.primitive, op.operands = product.primitive, list(product.op.operands)
                op[ops.Dot.acc] = addend
                break


def _is_zero(value: Value) -> bool:
    while value.op and isinstance(value.primitive, ops.Rearrange):
        value = value.op[ops.Rearrange.source]
    return ops.constant_of(value.primitive) == 0


def _matrix_totals(every: list[Op]) -> set[Value]:
    """The tiles that count as accumulators: carried ones, and the results of earlier products.

    The latter are for unrolled loops. Arithmetic on an accumulator gives another, as when attention
    rescales its own.
    """
    totals: set[Value] = set()
    for op in every:
        is_derived = isinstance(op.primitive, ops.Pointwise) and not totals.isdisjoint(op.operands)
        if is_derived or isinstance(op.primitive, ops.Dot | ops.Control):
            totals.update(x for x in op.results if x.shape)
        totals.update(x for region in op.regions for x in region.arguments if x.shape)
    return totals


def _running_sum_steps(loop: Op) -> dict[Op, Value]:
    """The additions by which an iteration changes each carried sum, with the term of each.

    A value whose terms depend on it, as in `x += dt * x`, is a recurrence, not a sum.
    """
    steps: dict[Op, Value] = {}
    if not isinstance(loop.primitive, ops.Loop):
        return steps
    needs = use_def.use_def_graph(Region(ops=[loop]))
    for carried in loop.primitive.carried(loop):
        found = _additions(loop.regions[0], carried.argument, carried.yielded)
        if carried.argument not in use_def.reachable(found.values(), needs):
            steps |= found
    return steps


def _additions(body: Region, argument: Value, yielded: Value) -> dict[Op, Value]:
    """The chain of additions from a carried value to its next, with the term of each."""
    # Each partial sum, and the ones that it continues.
    partial: dict[Value, list[Value]] = {argument: []}
    _find_partial_sums(body, partial)
    additions, pending = {}, [yielded]
    while pending:
        earlier = partial.pop(value := pending.pop(), [])
        pending += earlier
        if earlier and value.op and value.primitive in (_ADD, _SUB):
            additions[value.op] = next(x for x in value.op.operands if x is not earlier[0])
    return additions


def _find_partial_sums(region: Region, partial: dict[Value, list[Value]]) -> None:
    for op in region.ops:
        found = [x for x in op.operands if x in partial]
        if len(found) == 1 and op.primitive in (_ADD, _SUB):
            left, _ = op[ops.Elementwise.args]
            if op.primitive == _ADD or found == [left]:
                partial[op.result] = found
        elif isinstance(op.primitive, ops.If):
            for arm in op.regions:
                _find_partial_sums(arm, partial)
            for result, sides in op.primitive.choices(op).items():
                if all(side in partial for side in sides):
                    partial[result] = sides


def _fuse_product(step: Op, product: Value, region: Region) -> None:
    assert product.op is not None
    left, right = product.op[ops.Elementwise.args]
    total = next(x for x in step.operands if x is not product)
    if step.primitive == _SUB:
        negation = Op(ops.Elementwise("neg"), [left], step.location)
        region.ops.insert(region.ops.index(step), negation)
        left = negation.result
    step.primitive, step.operands = ops.Elementwise("multiply_add"), [left, right, total]
