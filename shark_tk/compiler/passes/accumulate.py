"""Turns `acc + dot(a, b)` into `dot(a, b, acc)`, which needs no tile for the product."""

from __future__ import annotations

import itertools
from collections import Counter

from shark_tk.ir import ops, reducing_ops
from shark_tk.ir.core import Program, Value


def fuse_accumulators(program: Program) -> None:
    regions = [program.body, *(nested for op in program.body.walk() for nested in op.regions)]
    uses = Counter(value for op in program.body.walk() for value in op.operands)
    uses.update(value for region in regions for value in region.yields)
    for region in regions:
        local = set(region.ops)
        for op in region.ops:
            if op.kind != ops.Elementwise("add"):
                continue
            for product, addend in itertools.permutations(op.operands):
                dot = product.op
                is_dot = dot in local and dot is not None and isinstance(dot.kind, reducing_ops.Dot)
                if not is_dot or uses[product] > 1 or product.type != op.result.type:
                    continue
                assert dot is not None
                if _is_zero(dot.operands[2]):
                    op.kind, op.operands = dot.kind, [*dot.operands[:2], addend]
                    break


def _is_zero(value: Value) -> bool:
    return ops.constant_of(value.kind) == 0
