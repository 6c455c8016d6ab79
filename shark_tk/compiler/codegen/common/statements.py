"""What both back ends share in emitting statements: control flow, reductions and stores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, TypeAlias

from shark_tk.compiler.codegen.common import control, mlir
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.scheduling import Leaf, LoopRange, LoopVersion
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, lesser, select
from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Element, Monoid, Node, Var
from shark_tk.ir import dtypes

# Emits a loop's body, given the counter, and returns its terms for the loop's monoid.
Iteration: TypeAlias = Callable[[SimdValue], Values]


class Writer(Protocol):
    """A back end's stores, for the current iteration of a nest."""

    evaluator: Evaluator

    def store(self, element: Element, value: SimdValue) -> None:
        """Stores a value where the element's guards hold."""

    def atomic_update(self, element: Element, combine: str, *operands: SimdValue) -> SimdValue:
        """Returns the element's old value. The operands are a value, and any that is expected."""


class BlockEmitter:
    """Emits the loops and branches of a block, and hands the other statements to `emit_leaf`."""

    def __init__(
        self,
        evaluator: Evaluator,
        emit_leaf: Callable[[Leaf], None],
        versions: Mapping[st.ForLoop, LoopVersion] | None = None,
    ) -> None:
        self._evaluator, self._emit_leaf, self._versions = evaluator, emit_leaf, versions or {}

    def emit(self, block: Sequence[st.Statement]) -> None:
        for statement in block:
            with mlir.located(statement.location):
                match statement:
                    case st.Nest() | st.Contraction():
                        self._emit_leaf(statement)
                    case st.ForLoop():
                        self._for(statement)
                    case st.WhileLoop():
                        self._while(statement)
                    case st.Branch():
                        self._branch(statement)
                    case _:
                        raise NotImplementedError(f"cannot emit a {type(statement).__name__}")

    def _scalars(self, roots: Sequence[Node]) -> Values:
        with self._evaluator.scope():
            return self._evaluator.values(roots)

    def _set(self, variables: Sequence[Var], values: Sequence[SimdValue]) -> None:
        self._evaluator.variables.update(zip(variables, values, strict=True))

    def _iteration(self, loop: st.LoopStatement, carried: Sequence[SimdValue]) -> Values:
        self._set([carry.var for carry in loop.carried], carried)
        self.emit(loop.body)
        return self._scalars([carry.yielded for carry in loop.carried])

    def _for(self, loop: st.ForLoop) -> None:
        start, stop, step = self._scalars(loop.bounds)
        is_unit = nodes.static_value(loop.bounds[2]) == 1  # any other step could wrap the counter
        first, last = (start, stop) if is_unit else (constant(0), _range_length(start, stop, step))

        def body(counter: SimdValue, carried: Values) -> Values:
            self._set([loop.counter], [counter if is_unit else start + counter * step])
            return self._iteration(loop, carried)

        initial = self._scalars([carry.initial for carry in loop.carried])

        def run(proved: Collection[Node] = ()) -> Values:
            with self._evaluator.assuming(proved):
                return control.loop(first, last, 1, initial, body)

        if version := self._versions.get(loop):
            (condition,) = self._scalars([version.condition])
            results = control.branch(condition, initial, lambda: run(version.proved), run)
        else:
            results = run()
        self._set([carry.var for carry in loop.carried], results)

    def _while(self, loop: st.WhileLoop) -> None:
        initial = self._scalars([carry.initial for carry in loop.carried])
        results = control.loop_while(initial, functools.partial(self._iteration, loop))
        self._set([carry.var for carry in loop.carried], results)

    def _branch(self, branch: st.Branch) -> None:
        def arm(side: int) -> Values:
            self.emit(branch.arms[side])
            return self._scalars([sides[side] for _, *sides in branch.results])

        (condition,) = self._scalars([branch.condition])
        variables = [var for var, _, _ in branch.results]
        like = [constant(0, var.dtype) for var in variables]
        self._set(variables, control.branch(condition, like, lambda: arm(0), lambda: arm(1)))


def _range_length(start: SimdValue, stop: SimdValue, step: SimdValue) -> SimdValue:
    """`len(range(start, stop, step))`, or 0 for a step of 0. Unsigned, as the span may be huge."""
    low, high = select(step > 0, start, stop), select(step > 0, stop, start)
    span, stride = (x.bitcast(dtypes.u64) for x in (high - low, select(step == 0, 1, abs(step))))
    count = lesser((span - 1) / stride + 1, (1 << 63) - 1).bitcast(dtypes.index)
    return select((low < high) & (step != 0), count, 0)


def emit_steps(writer: Writer, nest: st.Nest) -> Values:
    """Emits a nest's stores for the current iteration, and returns its reductions' terms."""
    evaluator, terms = writer.evaluator, []
    for step in nest.steps:
        if isinstance(step, st.Reduction):
            terms += evaluator.values(step.values)
        elif step.atomically is None:
            _assign(writer, step.target, evaluator.value(step.value))
        else:
            assert isinstance(step.target, Element)
            old = writer.atomic_update(step.target, step.atomically, *evaluator.values(step.values))
            if step.old:
                _assign(writer, step.old, old)
    return terms


def assign_totals(writer: Writer, nest: st.Nest, totals: Values) -> Values:
    """Stores each reduction's result, which is the last of its components in `totals`.

    Returns the terms for the enclosing loops, which are none.
    """
    rest = iter(totals)
    for step in nest.steps:
        if isinstance(step, st.Reduction):
            _assign(writer, step.target, [next(rest) for _ in step.values][-1])
    return []


def _assign(writer: Writer, place: st.Place, value: SimdValue) -> None:
    if isinstance(place, Var):
        writer.evaluator.variables[place] = value
    else:
        writer.store(place, value)


def accumulate(
    evaluator: Evaluator, bounds: LoopRange, monoid: Monoid, total: Values, body: Iteration
) -> Values:
    """Emits a loop that combines each `body(counter)` into `total`."""
    if bounds.is_known_at_most(0):
        return total
    start, stop, step, block = bounds
    first, last = evaluator.values((start, stop))

    def add(counter: SimdValue, so_far: Values) -> Values:
        with evaluator.scope():
            return evaluator.combine(monoid, so_far, body(counter))

    def add_block(counter: SimdValue, so_far: Values) -> Values:
        with evaluator.scope():
            end = counter + lesser(last - counter, block)
            part = control.loop(counter, end, step, evaluator.identity(monoid, total[0].lanes), add)
            return evaluator.combine(monoid, so_far, part)

    return control.loop(first, last, block or step, total, add_block if block else add)
