"""The dispatch function: each workgroup runs a stretch of the flattened grid."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from shark_tk.compiler.cpu import dot, transpose
from shark_tk.compiler.cpu.layout import Layout
from shark_tk.compiler.cpu.loops import LoopEmitter
from shark_tk.compiler.cpu.memory import Memories
from shark_tk.compiler.cpu.prefetch import Prefetcher
from shark_tk.compiler.emit import control, mlir
from shark_tk.compiler.emit.numbers import Num, constant, from_index, lesser, select
from shark_tk.compiler.plan import indices, nodes
from shark_tk.compiler.plan import statements as st
from shark_tk.compiler.plan.nodes import Array, Element, Node, Var
from shark_tk.ir import dtypes

# Enough to balance many cores, and few enough that tiny programs stay cheap. One flat axis also
# avoids IREE's third, which has only 16 bits.
_MAX_WORKGROUPS = 256
# IREE's workers claim this many workgroups at a time. Long programs would then balance badly, so
# each stretch of them is followed by workgroups that do nothing.
_CLAIM = 8


class CpuBackend:
    # The code is already distributed and vectorised, so IREE must pass it through unchanged.
    translation_info = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"

    def __init__(self, plan: st.Plan, layout: Layout) -> None:
        self._plan, self._layout, self.target = plan, layout, layout.target
        self._programs = functools.reduce(indices.mul, plan.grid)
        self._stretch = indices.ceil_divide(self._programs, _MAX_WORKGROUPS)
        has_loop = any(isinstance(x, st.Loop | st.Contraction) for x in st.flattened(plan.body))
        self._spacing = _CLAIM if has_loop else 1

    def workgroups(self) -> Node:
        return indices.mul(indices.ceil_divide(self._programs, self._stretch), self._spacing)

    def emit(self, variables: dict[Node, Num], memrefs: Mapping[Array, Any]) -> None:
        order = self._fastest_first()
        prefetcher = Prefetcher(self._plan.body, self._plan.program_ids[order[0]])
        memories = Memories(self._layout, memrefs)
        emitter = self._emitter = LoopEmitter(self._layout, memories, prefetcher)
        emitter.variables.update(variables)
        dimension = mlir.integer(0, mlir.index_type())
        group = mlir.value(
            "stream.dispatch.workgroup.id", [], mlir.index_type(), dimension=dimension
        )
        with emitter.scope():
            programs, stretch = emitter.values((self._programs, self._stretch))
            sizes = emitter.values(indices.maximum(self._plan.grid[axis], 1) for axis in order)
        number = from_index(group)
        first = select(number % self._spacing == 0, number / self._spacing * stretch, programs)
        position, rest = [], first
        for size in sizes[:-1]:
            position.append(rest % size)
            rest = rest / size

        def program(_: Num, ids: list[Num]) -> list[Num]:
            emitter.variables.update(
                zip((self._plan.program_ids[x] for x in order), ids, strict=True)
            )
            self._block(self._plan.body)
            return _advance(ids, sizes)

        control.loop(first, lesser(first + stretch, programs), 1, [*position, rest], program)

    def _fastest_first(self) -> list[int]:
        """The grid's axes, so that consecutive programs write neighbouring memory."""
        dims: dict[Node, int] = {}
        for statement in st.flattened(self._plan.body):
            for target in statement.targets():
                if isinstance(target, Element) and isinstance(target.memory, Array):
                    for from_last, index in enumerate(reversed(target.indices)):
                        for node in nodes.walk([index]):
                            dims.setdefault(node, from_last)
        ids = self._plan.program_ids
        return sorted(range(len(ids)), key=lambda axis: dims.get(ids[axis], -1))

    def _block(self, block: Sequence[st.Statement]) -> None:
        for statement in block:
            with mlir.located(statement.location):
                match statement:
                    case st.Nest():
                        self._nest(statement)
                    case st.Contraction():
                        dot.emit_product(self._emitter, statement)
                    case st.For():
                        self._for(statement)
                    case st.While():
                        self._while(statement)
                    case st.Branch():
                        self._branch(statement)

    def _nest(self, nest: st.Nest) -> None:
        if squares := self._emitter.vectorizer.transposition(nest):
            transpose.emit_in_squares(self._emitter, nest, squares)
        else:
            self._emitter.nest(nest)

    def _scalars(self, roots: Sequence[Node]) -> list[Num]:
        with self._emitter.scope():
            return self._emitter.values(roots)

    def _set(self, variables: Sequence[Var], values: Sequence[Num]) -> None:
        self._emitter.variables.update(zip(variables, values, strict=True))

    def _trip(self, loop: st.Loop, carried: Sequence[Num]) -> list[Num]:
        self._set([carry.var for carry in loop.carried], carried)
        self._block(loop.body)
        return self._scalars([carry.following for carry in loop.carried])

    def _for(self, loop: st.For) -> None:
        start, stop, step = self._scalars(loop.bounds)
        is_unit = nodes.static_value(loop.bounds[2]) == 1  # any other step could wrap the counter
        first, last = (start, stop) if is_unit else (constant(0), _trips(start, stop, step))

        def trip(counter: Num, carried: list[Num]) -> list[Num]:
            self._set([loop.counter], [counter if is_unit else start + counter * step])
            return self._trip(loop, carried)

        initial = self._scalars([carry.initial for carry in loop.carried])
        results = control.loop(first, last, 1, initial, trip)
        self._set([carry.var for carry in loop.carried], results)

    def _while(self, loop: st.While) -> None:
        initial = self._scalars([carry.initial for carry in loop.carried])
        results = control.loop_while(initial, functools.partial(self._trip, loop))
        self._set([carry.var for carry in loop.carried], results)

    def _branch(self, branch: st.Branch) -> None:
        def arm(side: int) -> list[Num]:
            self._block(branch.arms[side])
            return self._scalars([sides[side] for _, *sides in branch.results])

        (condition,) = self._scalars([branch.condition])
        variables = [var for var, _, _ in branch.results]
        like = [constant(0, var.dtype) for var in variables]
        self._set(variables, control.branch(condition, like, lambda: arm(0), lambda: arm(1)))


def _trips(start: Num, stop: Num, step: Num) -> Num:
    """`len(range(start, stop, step))`, or 0 for a step of 0. Unsigned, as the span may be huge."""
    low, high = select(step > 0, start, stop), select(step > 0, stop, start)
    span, stride = (x.bitcast(dtypes.u64) for x in (high - low, select(step == 0, 1, abs(step))))
    count = lesser((span - 1) / stride + 1, (1 << 63) - 1).bitcast(dtypes.index)
    return select((low < high) & (step != 0), count, 0)


def _advance(ids: Sequence[Num], sizes: Sequence[Num]) -> list[Num]:
    """The next program's position, by counting: a division costs more than a tiny program."""
    following, carry = [], constant(1)
    for position, size in zip(ids[:-1], sizes, strict=False):
        wraps = position + carry == size
        following.append(select(wraps, 0, position + carry))
        carry = wraps.to(dtypes.index)
    return [*following, ids[-1] + carry]
