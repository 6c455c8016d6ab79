"""Emits the look-up of a packed operand among those that a thread's earlier programs have left."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping

from shark_tk.compiler.codegen.common import control
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.simd import SimdValue, constant, select
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.codegen.cpu.memory import Arena, FlatMemory, Pointer
from shark_tk.compiler.codegen.cpu.schedule import OperandCache
from shark_tk.compiler.loop_ir.nodes import Slot
from shark_tk.ir import dtypes

_EMPTY, _FULL = 0, 1  # a tag's first word, which the key follows


class OperandCaches:
    """A cache has tagged entries for its loop's first iterations, and a spare for the others."""

    def __init__(
        self,
        evaluator: Evaluator,
        layout: ScratchLayout,
        memory: FlatMemory,
        caches: Mapping[Slot, OperandCache],
    ) -> None:
        self._evaluator, self._layout, self._memory, self._caches = (
            evaluator,
            layout,
            memory,
            caches,
        )
        self._entries: dict[Slot, Arena] = {}
        self._tags: dict[Slot, Arena] = {}
        for slot, cache in caches.items():
            count = cache.entries + 1
            size = count * layout.size(slot) + layout.slack(slot.dtype)
            self._entries[slot] = Arena.allocate(layout, slot.dtype, size)
            size = count * (len(cache.key) + 1) + layout.slack(dtypes.index)
            self._tags[slot] = Arena.allocate(layout, dtypes.index, size)

    def clear(self) -> None:
        """Empties them, as they may hold what another launch has left."""
        for slot, cache in self._caches.items():
            control.repeat(cache.entries + 1, 1, functools.partial(self._empty, slot))

    @contextlib.contextmanager
    def packed(self, slot: Slot, pack: Callable[[], None]) -> Iterator[SimdValue | None]:
        """Inside, the slot holds its operand. It yields whether that was cached, if it can be."""
        if (cache := self._caches.get(slot)) is None:
            pack()
            yield None
            return
        number = self._iteration(cache)
        # With a single user nothing is reused, and the spare stays in a nearer cache.
        is_kept = (number.to(dtypes.u64) < cache.entries) & (self._evaluator.value(cache.users) > 1)
        number = select(is_kept, number, cache.entries)
        tag, words = self._tag(slot, number), [constant(_FULL), *self._evaluator.values(cache.key)]
        matches = (tag.moved(n).load() == word for n, word in enumerate(words))
        is_hit = functools.reduce(operator.and_, matches)

        def fill() -> None:
            pack()
            for n, word in enumerate(words):
                tag.moved(n).store(word)

        with self._memory.relocated(slot, self._entries[slot], number * self._layout.size(slot)):
            control.when(~is_hit, fill)
            yield is_hit

    def _iteration(self, cache: OperandCache) -> SimdValue:
        if cache.loop is None:
            return constant(0)
        start, _, step = self._evaluator.values(cache.loop.bounds)
        return (self._evaluator.variables[cache.loop.counter] - start) / step

    def _tag(self, slot: Slot, number: SimdValue) -> Pointer:
        return self._tags[slot].at(number * (len(self._caches[slot].key) + 1))

    def _empty(self, slot: Slot, number: SimdValue) -> None:
        self._tag(slot, number).store(constant(_EMPTY))
