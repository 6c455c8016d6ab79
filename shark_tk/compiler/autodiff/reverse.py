"""The reverse sweep. Each region is replayed, and then its rules are applied from last to first."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from shark_tk.compiler.analysis.materialization import implicit_constants
from shark_tk.compiler.autodiff.accesses import AccessRules
from shark_tk.compiler.autodiff.activity import ADVICE, Activity, is_differentiable, old_value_error
from shark_tk.compiler.autodiff.cotangents import Cotangents
from shark_tk.compiler.autodiff.forward import Frame, Recording, Replay, as_temporary
from shark_tk.compiler.autodiff.scans import reverse_scan
from shark_tk.compiler.autodiff.slicing import sliced
from shark_tk.compiler.autodiff.tapes import Gauge, TapeBuilder, UniqueNames
from shark_tk.compiler.autodiff.terms import cotangent_type, pull_back
from shark_tk.compiler.passes.coarsening import coarsen_scalar_programs
from shark_tk.errors import GradientError
from shark_tk.ir import dtypes, ops, symbolic, use_def
from shark_tk.ir.core import Buffer, Op, Program, Region, Value


def differentiate(
    program: Program,
    gradients: Mapping[str, Buffer],
    given: Mapping[str, Buffer],
    names: UniqueNames,
) -> Program:
    """The backward of a simplified program that writes to no argument of its caller's.

    `gradients` has an output for each input or scalar whose gradient is wanted, and `given` an
    input with each output's cotangent. In the result, a narrow gradient is in f32.
    """
    reads = Counter(x.name for op in program.body.walk() if (x := op.primitive.reads))
    if any(reads[name] > 1 for name in gradients):
        # A stencil's programs add to each other's elements, so no later pass could vectorise them.
        program = coarsen_scalar_programs(program)
    wide = {
        name: dataclasses.replace(x, dtype=dtypes.arithmetic_dtype(x.dtype))
        for name, x in gradients.items()
    }
    activity, b = Activity(program, gradients, given), TapeBuilder(program, names)
    sweep = _Sweep(b, program, activity, AccessRules(b, program, activity, wide, given))
    with b.nested() as backward:
        sweep.replay.run(program.body, frame := Frame())
        sweep.reverse(program.body, Cotangents(b, activity, frame, {}))
    Recording(b, sweep.replay.loaded).run(program.body, Frame())
    b.region.ops += backward.ops
    own = [as_temporary(x) if x.is_written else x for x in program.buffers]
    whole = dataclasses.replace(
        program,
        buffers=(*own, *given.values(), *wide.values(), *b.buffers),
        body=b.region,
        workload=symbolic.by_name({*program.workload, *(x.symbol for x in b.gauges.values())}),
    )
    return _finished(sliced(whole, [x.name for x in wide.values()]))


def _finished(program: Program) -> Program:
    used = use_def.used_values(program.body)
    for op in program.body.walk():
        primitive = op.primitive
        if isinstance(primitive, ops.Atomic) and op.result in used:
            raise old_value_error(op)
        if isinstance(primitive, ops.Cast):  # default floats have been settled already
            op.primitive = ops.Cast(primitive.dtype, is_explicit=True)
        elif isinstance(primitive, ops.Load):  # the forward is where padding gets its warnings
            op.primitive = dataclasses.replace(primitive, has_default_pad=False)
    gauges = [x for x in program.buffers if isinstance(x, Gauge)]
    measured = {x.symbol for x in gauges}
    for op in sliced(program, [x.name for x in gauges]).body.walk() if gauges else ():
        if op.primitive.reads and measured & symbolic.symbols_in(op.primitive.reads.shape):
            raise GradientError(
                f"a loop whose length depends on data has only a first derivative. {ADVICE}",
                op.location,
            )
    return program


class _Sweep:
    def __init__(
        self, builder: TapeBuilder, program: Program, activity: Activity, accesses: AccessRules
    ) -> None:
        self._b, self._activity, self._accesses = builder, activity, accesses
        self.replay = Replay(builder, {})
        self._constants = implicit_constants(program).keys()

    def reverse(self, region: Region, cotangents: Cotangents) -> None:
        for op in filter(self._is_active, reversed(region.ops)):
            self._b.location, primitive = op.location, op.primitive
            if isinstance(primitive, ops.Control):
                self._control(op, cotangents)
            elif isinstance(primitive, ops.BufferWrite):
                self._accesses.write(op, primitive, cotangents)
            elif isinstance(primitive, ops.Scan):
                reverse_scan(op, primitive, cotangents)
            elif g := cotangents.get(op.result):
                self._operation(op, g, cotangents)

    def _is_active(self, op: Op) -> bool:
        written = (x.primitive.writes for x in Region(ops=[op]).walk())
        changes_active = any(x.name in self._activity for x in written if x)
        return changes_active or any(x in self._activity for x in op.results)

    def _operation(self, op: Op, g: Value, cotangents: Cotangents) -> None:
        primitive, frame = op.primitive, cotangents.frame
        if isinstance(primitive, ops.Argument):
            self._accesses.argument(primitive.name, g)
        elif isinstance(primitive, ops.Load):
            self._accesses.load(op, primitive, g, cotangents)
        elif isinstance(primitive, ops.Take) and (
            primitive.is_indirect(op) or op[primitive.source] in cotangents.tapes
        ):
            self._accesses.take(op, primitive, g, cotangents)
        elif is_differentiable(primitive):
            copy, (result, *operands) = (
                primitive.map_dims(frame.dim),
                frame.of([op.result, *op.operands]),
            )
            terms = pull_back(self._b, copy, g, result, operands)
            for operand, term in zip(op.operands, terms, strict=True):
                cotangents.add(operand, term)
        else:
            raise GradientError(f"`{primitive.mnemonic}` has no derivative. {ADVICE}", op.location)

    def _control(self, op: Op, outer: Cotangents) -> None:
        """The cotangents of what it reads from outside are carried, or else summed on tapes."""
        b, frame = self._b, outer.frame
        local = set().union(*map(use_def.local_values, op.regions))
        inner = dict.fromkeys(op.inputs()[len(op.operands) :])
        free = [x for x in inner if x in self._activity and x not in local and x not in outer.tapes]
        indexed = set(_indexed_tiles(op))
        taped = [x for x in free if x in indexed or not self._fits_scratch(x)]
        tapes = {x: b.tape(cotangent_type(x, frame.dim)) for x in taped}
        for value, tape in tapes.items():
            b.write(tape, outer.zeros(value))
        carried = [x for x in free if x not in tapes]
        nested = functools.partial(Cotangents, b, self._activity, tapes={**outer.tapes, **tapes})
        rule = self._branch if isinstance(op.primitive, ops.If) else self._loop
        for value, total in zip(carried, rule(op, outer, carried, nested), strict=True):
            outer.add(value, total)
        b.location = op.location
        for value, tape in tapes.items():
            outer.add(value, b.read(tape, frame.values[value].shape))

    def _fits_scratch(self, value: Value) -> bool:
        return symbolic.symbols_in(value.shape) <= self._constants

    def _branch(
        self, op: Op, outer: Cotangents, free: list[Value], nested: functools.partial[Cotangents]
    ) -> list[Value]:
        def arm(region: Region) -> list[Value]:
            self.replay.run(region, frame := outer.frame.child())
            cotangents = nested(frame)
            for yielded, result in zip(region.yields, op.results, strict=True):
                cotangents.add(yielded, outer.get(result))
            self.reverse(region, cotangents)
            return list(map(cotangents.total, free))

        condition = outer.frame.values[op[ops.If.condition]]
        return self._b.branch(condition, *(functools.partial(arm, x) for x in op.regions))

    def _loop(
        self, op: Op, outer: Cotangents, free: list[Value], nested: functools.partial[Cotangents]
    ) -> list[Value]:
        b, frame, loop, (body,) = self._b, outer.frame, op.primitive, op.regions
        assert isinstance(loop, ops.Loop)
        carried = [x for x in loop.carried(op) if x.argument in self._activity]
        last, zeros = [outer.total(x.result) for x in carried], list(map(outer.zeros, free))

        def reverse_body(inner: Frame, later: Sequence[Value], sums: Sequence[Value]) -> Cotangents:
            cotangents = nested(inner)
            for value, g in zip(
                [*free, *(x.yielded for x in carried)], [*sums, *later], strict=True
            ):
                cotangents.add(value, g)
            self.reverse(body, cotangents)
            return cotangents

        def forward_step(inner: Frame, sums: Sequence[Value]) -> list[Value]:
            return list(map(reverse_body(inner, last, sums).total, free))

        def backward_step(number: Value, *state: Value) -> list[Value]:
            inner = frame.child(number)
            if isinstance(loop, ops.For):
                start, _, step = frame.of(loop.controls(op))
                inner.values[loop.counter(op)] = b.apply("add", start, b.apply("mul", number, step))
            for x, tape in zip(loop.carried(op), frame.records[op].tapes, strict=True):
                inner.values[x.argument] = b.read(tape, frame.values[x.result].shape, [number])
            self.replay.run(body, inner)
            cotangents = reverse_body(inner, state[: len(carried)], state[len(carried) :])
            return list(map(cotangents.total, [*(x.argument for x in carried), *free]))

        if self._activity.only_accumulates(op) and not any(
            map(self._accesses.is_ordered, body.walk())
        ):
            # Every iteration has the same cotangents, so they need no tape and no reversal.
            first, sums = last, self.replay.iterate(op, frame, zeros, forward_step)[2]
        else:
            final, before = b.apply("sub", frame.records[op].iterations, 1), b.constant(-1)
            state = b.loop([final, before, before], [*last, *zeros], backward_step)
            first, sums = state[: len(carried)], state[len(carried) :]
        for x, g in zip(carried, first, strict=True):
            outer.add(x.initial, g)
        return sums


def _indexed_tiles(control: Op) -> Iterable[Value]:
    """The tiles from which a loop takes one element at a time. Memory updates just that one."""
    for op in control.regions[0].walk() if isinstance(control.primitive, ops.Loop) else ():
        is_element = isinstance(op.primitive, ops.Take) and not op.result.shape
        if is_element and None in (ops.constant_of(x.primitive) for x in op[ops.Take.starts]):
            yield op[ops.Take.source]
