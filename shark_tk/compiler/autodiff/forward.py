"""Copies of the forward program.

Only the first, the *recording*, touches the buffers that the forward writes. It puts what it loads
from them on tapes, where every *replay* reads it. So a replay has no effect, and can be repeated.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from shark_tk.compiler.autodiff.tapes import TapeBuilder
from shark_tk.ir import ops, symbolic
from shark_tk.ir.core import Buffer, BufferRole, Op, Region, Value
from shark_tk.ir.symbolic import Dim, Symbol


class LoopRecord(NamedTuple):
    iterations: Value
    tapes: list[Buffer]  # of each carried value, as each iteration starts


@dataclass
class Frame:
    """One copy of a region: what stands in it for each of the forward's values and symbols."""

    values: ChainMap[Value, Value] = field(default_factory=ChainMap)
    symbols: ChainMap[Symbol, Dim] = field(default_factory=ChainMap)
    iterations: tuple[Value, ...] = ()  # the number of the current one, in each loop round it
    records: dict[Op, LoopRecord] = field(default_factory=dict)

    def child(self, *iteration: Value) -> Frame:
        return Frame(self.values.new_child(), self.symbols.new_child(), self.iterations + iteration)

    def of(self, values: Iterable[Value]) -> list[Value]:
        return [self.values[x] for x in values]

    def bind(self, originals: Iterable[Value], copies: Iterable[Value]) -> None:
        self.values.update(zip(originals, copies, strict=True))

    def dim(self, dim: Dim) -> Dim:
        return symbolic.substitute(dim, self.symbols)


# Ends a copied loop body: takes its frame and the extra carried values, and gives their next ones.
Epilogue = Callable[[Frame, Sequence[Value]], Sequence[Value]]


class _ForwardCopier:
    def __init__(self, builder: TapeBuilder, loaded: dict[Op, Buffer]) -> None:
        """`loaded` has the tape of each read of a written buffer."""
        self.b, self.loaded = builder, loaded

    def run(self, region: Region, frame: Frame) -> list[Value]:
        """Adds the region's operations, and gives what it yields."""
        for op in region.ops:
            self.b.location, primitive = op.location, op.primitive
            if isinstance(primitive, ops.Define):
                self._define(primitive.symbol, frame.values[op[primitive.value]], frame)
            elif isinstance(primitive, ops.If):
                arms = (functools.partial(self.run, arm, frame.child()) for arm in op.regions)
                frame.bind(op.results, self.b.branch(frame.values[op[primitive.condition]], *arms))
            elif isinstance(primitive, ops.Loop):
                self._loop(op, frame)
            elif isinstance(primitive, ops.BufferAccess) and primitive.buffer.is_written:
                self._access(op, primitive, frame)
            else:
                self._clone(op, frame)
        return frame.of(region.yields)

    def iterate(
        self, loop: Op, frame: Frame, extra: Sequence[Value], epilogue: Epilogue
    ) -> tuple[list[Value], Value, list[Value]]:
        """A copy of a loop that carries more. Gives its results, its iterations, and the extras."""
        b, (body,), count, primitive = self.b, loop.regions, len(loop.results), loop.primitive
        assert isinstance(primitive, ops.Loop)
        initial = [*frame.of(loop[primitive.initial]), *extra]

        def iteration(number: Value, arguments: Sequence[Value]) -> list[Value]:
            inner, own = frame.child(number), len(body.arguments)
            inner.bind(body.arguments, arguments[:own])
            found = [*self.run(body, inner), *epilogue(inner, arguments[own:])]
            b.location = loop.location
            return found

        if isinstance(primitive, ops.For):
            start, stop, step = bounds = frame.of(primitive.controls(loop))

            def number_of(counter: Value) -> Value:
                return b.apply("floordiv", b.apply("sub", counter, start), step)

            results = b.loop(bounds, initial, lambda *xs: iteration(number_of(xs[0]), xs))
            total = b.apply(
                "maximum", b.apply("neg", b.apply("floordiv", b.apply("sub", start, stop), step)), 0
            )
        else:
            *results, total = b.loop_while(
                frame.values[loop[ops.While.condition]],
                [*initial, b.constant(0)],
                lambda *xs: [*iteration(xs[-1], xs[:-1]), b.apply("add", xs[-1], 1)],
            )
        return results[:count], total, results[count:]

    def _define(self, symbol: Symbol, value: Value, frame: Frame) -> None:
        frame.symbols[symbol] = copy = self.b.define(value)
        self.b.originals[copy] = symbol

    def _clone(self, op: Op, frame: Frame, primitive: ops.BufferAccess | None = None) -> None:
        values = cast("dict[Value, Value]", frame.values)
        self.b.clone(op, values, primitive=primitive, map_dims=frame.dim)

    def _loop(self, op: Op, frame: Frame) -> None:
        raise NotImplementedError

    def _access(self, op: Op, access: ops.BufferAccess, frame: Frame) -> None:
        raise NotImplementedError


class Replay(_ForwardCopier):
    """A copy with no effects, which tapes what loops carry. Slicing removes the unread tapes."""

    def _loop(self, op: Op, frame: Frame) -> None:
        assert isinstance(op.primitive, ops.Loop)
        arguments = [x.argument for x in op.primitive.carried(op)]
        tapes = [self.b.tape(x.type, [op]) for x in arguments]

        def record(inner: Frame, _: Sequence[Value]) -> list[Value]:
            for tape, value in zip(tapes, inner.of(arguments), strict=True):
                self.b.write(tape, value, inner.iterations[-1:])
            return []

        results, iterations, _ = self.iterate(op, frame, [], record)
        frame.bind(op.results, results)
        frame.records[op] = LoopRecord(iterations, tapes)

    def _access(self, op: Op, access: ops.BufferAccess, frame: Frame) -> None:
        for result in op.results:
            type = result.type.map_dims(frame.dim)
            if op not in self.loaded:
                self.loaded[op] = self.b.tape(type, self.b.footprints.loops_around(op))
            frame.values[result] = self.b.read(self.loaded[op], type.shape, frame.iterations)


class Recording(_ForwardCopier):
    """The copy that does the forward's writes. It runs first, but is built when tapes are known."""

    def _define(self, symbol: Symbol, value: Value, frame: Frame) -> None:
        super()._define(symbol, value, frame)
        for extent in [x for x in self.b.gauges if not isinstance(x, Op)]:
            computed = symbolic.value_symbols_in([extent])
            if symbol in computed and computed <= frame.symbols.keys():
                self.b.measure(extent, self.b.size(frame.dim(extent)))

    def _loop(self, op: Op, frame: Frame) -> None:
        results, iterations, _ = self.iterate(op, frame, [], lambda *_: [])
        frame.bind(op.results, results)
        self.b.measure(op, iterations)

    def _access(self, op: Op, access: ops.BufferAccess, frame: Frame) -> None:
        self._clone(op, frame, dataclasses.replace(access, buffer=as_temporary(access.buffer)))
        if op in self.loaded:
            self.b.write(self.loaded[op], frame.values[op.result], frame.iterations)


def as_temporary(buffer: Buffer) -> Buffer:
    return dataclasses.replace(buffer, role=BufferRole.TEMPORARY)
