"""Puts a barrier before each statement that conflicts with an access since the last barrier."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shark_tk.compiler.codegen.gpu.async_pipelining import AsyncCopy, StageChange
from shark_tk.compiler.codegen.gpu.memory_layout import MemoryLayout
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Memory, Slot
from shark_tk.compiler.loop_ir.statements import LoopStatement, Statement


class BarrierScope(enum.IntEnum):
    """What a barrier makes visible to the other threads."""

    SHARED = 1
    GLOBAL = 2  # the arrays, and shared memory too


class _Unsynchronized(NamedTuple):
    """The memory that has been accessed since the last barrier that covers it."""

    reads: frozenset[Memory] = frozenset()
    writes: frozenset[Memory] = frozenset()

    def joined(self, other: _Unsynchronized) -> _Unsynchronized:
        return _Unsynchronized(self.reads | other.reads, self.writes | other.writes)

    def after(self, scope: BarrierScope) -> _Unsynchronized:
        """What a barrier of this scope does not cover."""
        return _Unsynchronized(*(frozenset(x for x in xs if _scope(x) > scope) for xs in self))


def place_barriers(loop_ir: st.LoopProgram, layout: MemoryLayout) -> dict[Statement, BarrierScope]:
    """The barrier before each statement that needs one."""
    placer = _BarrierPlacer(layout)
    if not layout.threads.is_program_per_thread:
        placer.block(loop_ir.body, _Unsynchronized())
    return placer.barriers


def _scope(memory: Memory) -> BarrierScope:
    """The narrowest barrier that covers this memory."""
    return BarrierScope.GLOBAL if isinstance(memory, ArrayBinding) else BarrierScope.SHARED


class _BarrierPlacer:
    def __init__(self, layout: MemoryLayout) -> None:
        self.barriers: dict[Statement, BarrierScope] = {}
        self._layout = layout
        self._touched: dict[Statement, _Unsynchronized] = {}
        self._entries: dict[LoopStatement, _Unsynchronized] = {}

    def block(self, block: Sequence[Statement], pending: _Unsynchronized) -> _Unsynchronized:
        for statement in block:
            if isinstance(statement, st.Branch):
                first, second = (self.block(arm, pending) for arm in statement.arms)
                pending = first.joined(second)
            elif isinstance(statement, LoopStatement):
                pending = self._loop(statement, pending)
            else:
                pending = self._leaf(statement, pending)
        return pending

    def _loop(self, loop: LoopStatement, pending: _Unsynchronized) -> _Unsynchronized:
        """Finds a fixed point, as an iteration and the exit may each follow another iteration."""
        while True:
            entry = self._entries[loop] = pending.joined(self._entries.get(loop, pending))
            pending = entry.joined(self.block(loop.body, entry))
            if pending == entry:
                return pending

    def _leaf(self, leaf: Statement, pending: _Unsynchronized) -> _Unsynchronized:
        if leaf not in self._touched:
            effects = st.effects_of(leaf)
            reads, writes = self._visible(effects.reads), self._visible(effects.writes)
            self._touched[leaf] = _Unsynchronized(reads, writes)
        touched = self._touched[leaf]
        pairs = list(itertools.product(touched.reads | touched.writes, pending.writes))
        pairs += itertools.product(touched.writes, pending.reads)
        conflicts = [_scope(a) for a, b in pairs if self._overlap(a, b)]
        if conflicts:  # an earlier pass over an enclosing loop may have needed a wider one
            self.barriers[leaf] = max(*conflicts, self.barriers.get(leaf, BarrierScope.SHARED))
        if isinstance(leaf, StageChange) and leaf.pending is not None:
            self.barriers.setdefault(leaf, BarrierScope.SHARED)
        if leaf in self.barriers:
            pending = pending.after(self.barriers[leaf])
        if isinstance(leaf, AsyncCopy):  # nothing reads its stage until after such a wait
            touched = touched._replace(writes=frozenset())
        return pending.joined(touched)

    def _visible(self, places: Iterable[object]) -> frozenset[Memory]:
        """The places through which one thread can see what another wrote."""
        return frozenset(
            x
            for x in places
            if (isinstance(x, ArrayBinding) and x.buffer.is_written)
            or (isinstance(x, Slot) and x in self._layout.places)
        )

    def _overlap(self, a: Memory, b: Memory) -> bool:
        return self._layout.overlap(a, b) if isinstance(a, Slot) and isinstance(b, Slot) else a is b
