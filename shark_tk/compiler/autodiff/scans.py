"""The rule of scans.

A scan gives `h[t] = combine(h[t - 1], x[t])`. The cotangents of `h` then obey a linear recurrence
in the other direction, whose coefficients are the Jacobian of `combine`. That is a scan too.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

from shark_tk.compiler.autodiff.activity import is_differentiable
from shark_tk.compiler.autodiff.cotangents import Cotangents
from shark_tk.compiler.autodiff.tapes import TapeBuilder
from shark_tk.compiler.autodiff.terms import Term, pull_back
from shark_tk.ir import dtypes, ops, use_def
from shark_tk.ir.core import Op, Region, TileType, Value
from shark_tk.ir.symbolic import Dim


def reverse_scan(op: Op, scan: ops.Scan, cotangents: Cotangents) -> None:
    b, frame, (combine,) = cotangents.builder, cotangents.frame, op.regions
    backward = dataclasses.replace(scan, reverse=not scan.reverse)
    if scan.is_sum:
        g = cotangents.total(op.result)
        with b.nested(*[TileType((), g.dtype)] * 2) as region:
            region.yields = [b.apply("add", *region.arguments)]
        cotangents.add(op.operands[0], b.spill(b.add(backward, g, regions=[region]).result))
        return

    # `combine` is applied to whole tiles. Equal arguments must still be separate values.
    direction, count = (scan.axis, scan.reverse), len(op.results)
    earlier = [Term(b, x).spilled().earlier(*direction).value for x in frame.of(op.results)]
    later = [b.value(ops.Reshape(x.shape), x) for x in frame.of(op.operands)]
    local = use_def.local_values(combine)
    captured = [x for x in dict.fromkeys(op.inputs()[count:]) if x not in local]
    copies = {x: b.value(ops.Reshape(()), frame.values[x]) for x in captured}
    copies |= dict(zip(combine.arguments, earlier + later, strict=True))
    first = len(b.region.ops)
    yields = _on_tiles(b, combine, copies, frame.dim)
    steps = b.region.ops[first:]

    active = [n for n, x in enumerate(op.results) if x in cotangents.activity]
    totals = [cotangents.total(op.results[n]) for n in active]
    wide = dtypes.f64 if any(x.dtype is dtypes.f64 for x in totals) else dtypes.f32
    matrix = []
    for n, total in zip(active, totals, strict=True):
        ones = b.broadcast(b.constant(1, total.dtype), total.shape)
        row = _sweep_steps(b, steps, [(yields[n], ones)])
        for m in active:
            slope = Term(b, row.get(earlier[m]) or cotangents.zeros(op.results[m])).to(wide)
            matrix.append(slope.earlier(scan.axis, backward.reverse))
    solved = _linear_recurrence(b, backward, matrix, [Term(b, x).to(wide) for x in totals])

    seeds = []
    for n, total, h in zip(active, totals, solved, strict=True):
        h, is_first = h.to(total.dtype).spilled(), h.is_first(*direction)
        cotangents.add(op.operands[n], is_first.where(h, 0).value)
        seeds.append((yields[n], is_first.where(0, h).value))
    found = _sweep_steps(b, steps, seeds)
    for value, copy in [*zip(op.operands, later, strict=True), *((x, copies[x]) for x in captured)]:
        cotangents.add(value, found.get(copy))


def _on_tiles(
    b: TapeBuilder, region: Region, copies: dict[Value, Value], map_dims: Callable[[Dim], Dim]
) -> list[Value]:
    for op in region.ops:
        if isinstance(op.primitive, ops.If):
            sides = zip(*(_on_tiles(b, arm, copies, map_dims) for arm in op.regions), strict=True)
            for result, (chosen, other) in zip(op.results, sides, strict=True):
                copies[result] = b.where(copies[op[ops.If.condition]], chosen, other)
        else:
            b.clone(op, copies, map_dims=map_dims)
    return [copies[x] for x in region.yields]


def _sweep_steps(
    b: TapeBuilder, steps: Sequence[Op], seeds: Sequence[tuple[Value, Value]]
) -> Mapping[Value, Value]:
    found: dict[Value, Value] = {}

    def add(value: Value, term: Value) -> None:
        found[value] = b.apply("add", found[value], term) if value in found else term

    for value, g in seeds:
        add(value, Term(b, g).sum_to(value.shape).value)
    for op in reversed(steps):
        if op.result in found and is_differentiable(op.primitive):
            terms = pull_back(b, op.primitive, found[op.result], op.result, op.operands)
            for operand, term in zip(op.operands, terms, strict=True):
                if term:
                    add(operand, term)
    return found


def _linear_recurrence(
    b: TapeBuilder, scan: ops.Scan, matrix: list[Term], vector: list[Term]
) -> list[Term]:
    """Solves `h[t] = vector[t] + h[t - 1] @ matrix[t]`. The matrix's entries come row by row."""
    size, sources = len(vector), [x.value for x in (*vector, *matrix)]
    with b.nested(*[TileType((), x.dtype) for x in sources] * 2) as region:
        # With the vector as one more row, each new row is an earlier one times the later matrix.
        terms = [Term(b, x, is_cotangent=True) for x in region.arguments]
        rows = [terms[n : n + size] for n in range(0, len(terms), size)]
        earlier, (offset, *later) = rows[: size + 1], rows[size + 1 :]
        for (number, row), column in itertools.product(enumerate(earlier), range(size)):
            parts = [x * y[column] for x, y in zip(row, later, strict=True)]
            parts += [offset[column]] * (number == 0)
            region.yields.append(functools.reduce(operator.add, parts).value)
    return [Term(b, x) for x in b.add(scan, *sources, regions=[region]).results[:size]]
