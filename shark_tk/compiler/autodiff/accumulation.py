"""Turns each `Accumulate` into a plain store, an update or an atomic."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from shark_tk.compiler.analysis.dependence import wholly_written
from shark_tk.compiler.autodiff.footprints import Footprints
from shark_tk.compiler.autodiff.tapes import Accumulate
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Buffer, Op, Program, Region, Value


def additions_to(program: Program, name: str) -> list[Op]:
    pairs = ((op, op.primitive) for op in program.body.walk())
    return [op for op, x in pairs if isinstance(x, Accumulate) and x.buffer.name == name]


def store_first_terms(program: Program, footprints: Footprints, owned: Collection[str]) -> None:
    """Stores each term that is known to meet a zero. No two programs meet in the `owned` buffers.

    It also notes which of those then need no zero fill.
    """
    top = program.body.ops
    for name in owned:
        terms = additions_to(program, name)
        if not footprints.are_distinct(terms):
            terms = _moved_first(top, terms, footprints)
        for op in terms:
            add = op.primitive
            assert isinstance(add, Accumulate)
            op.primitive, op.results = ops.Store(add.shape, add.ramps, add.buffer), []
    stores = Region(ops=[op for op in top if isinstance(op.primitive, ops.Store)])
    covered = wholly_written(dataclasses.replace(program, body=stores))
    program.covered = covered.intersection(owned)


def _moved_first(top: list[Op], terms: list[Op], footprints: Footprints) -> list[Op]:
    """The largest term, if the others can all be made to follow it."""
    largest = max(terms, key=lambda op: len(op.result.shape))
    earlier = terms[: terms.index(largest)]
    if not (all(op in top for op in (largest, *earlier)) and footprints.are_distinct([largest])):
        return []
    for op in earlier:
        top.remove(op)
    position = top.index(largest) + 1
    top[position:position] = earlier
    return [largest]


def lower_additions(
    program: Program, footprints: Footprints, contended: Collection[str], prefers_atomics: bool
) -> None:
    """Programs meet only in the `contended` buffers.

    Lanes can meet too. They then go one at a time, unless data indexes them and atomics are faster.
    """

    def lowered(op: Op) -> list[Op]:
        if not isinstance(add := op.primitive, Accumulate):
            return [op]
        b, is_shared = OpBuilder(location=op.location), add.buffer.name in contended
        # A gather that is then overwritten is materialised, and so needs a static shape.
        fits = symbolic.is_static(add.shape) or not add.is_indirect(op)
        is_quicker = prefers_atomics and add.buffer.dtype is dtypes.f32
        if not is_shared and fits and footprints.has_distinct_lanes(op):
            _update(b, add, op[add.starts], op[add.mask], op[add.value])
        elif is_shared or (is_quicker and footprints.is_indexed_by_data(op)):
            b.add(ops.Atomic(add.shape, add.ramps, add.buffer, "add"), *op.operands)
        else:
            _update_each(b, op, add, [])
        return b.region.ops

    program.body.replace_ops(lowered)


def _update(
    b: OpBuilder, access: ops.BufferAccess, starts: Sequence[Value], mask: Value, term: Value
) -> None:
    place: tuple[symbolic.Shape, ops.Ramps, Buffer] = access.shape, access.ramps, access.buffer
    old = b.value(ops.Load(*place), *starts, mask, b.constant(0, term.dtype))
    b.add(ops.Store(*place), *starts, mask, b.apply("add", old, term))


def _update_each(b: OpBuilder, op: Op, add: Accumulate, point: list[Value]) -> None:
    """A loop over each axis that `point` has no index for yet."""
    zero = b.constant(0)
    if len(point) < len(add.shape):

        def body(counter: Value) -> list[Value]:
            _update_each(b, op, add, [*point, counter])
            return []

        b.loop([zero, b.size(add.shape[len(point)]), b.constant(1)], [], body)
        return

    def element(x: Value) -> Value:
        pairs = zip(point[len(point) - len(x.shape) :], x.shape, strict=True)
        at = [zero if dim == 1 else index for index, dim in pairs]
        return b.value(ops.Take((), (None,) * len(at)), *at, x) if at else x

    starts = [
        b.apply("add", start, b.apply("mul", point[ramp.axis], ramp.step)) if ramp else start
        for start, ramp in zip(map(element, op[add.starts]), add.ramps, strict=True)
    ]
    scalar = dataclasses.replace(add, shape=(), ramps=(None,) * len(starts))
    _update(b, scalar, starts, element(op[add.mask]), element(op[add.value]))
