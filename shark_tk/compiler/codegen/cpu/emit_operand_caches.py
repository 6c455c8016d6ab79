"""Emits the look-up of a packed operand among those that a thread's earlier programs have left."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shark_tk.compiler.codegen.common import control
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.simd import SimdValue, constant, select
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.codegen.cpu.memory import Arena, FlatMemory, Pointer
from shark_tk.compiler.codegen.cpu.schedule import OperandCache
from shark_tk.compiler.loop_ir.nodes import Slot
from shark_tk.ir import dtypes

_EMPTY, _FULL = 0, 1  # a tag's first word, which the key follows
_MIN_PROGRAMS = 3  # for each thread


class Share(NamedTuple):
    """One thread's part in a launch."""

    programs: SimdValue  # about how many it runs in all
    is_resumed: SimdValue  # whether its scratch is as an earlier call of this launch left it


class _OpenCache(NamedTuple):
    schedule: OperandCache
    entries: Arena
    tags: Arena
    pays: SimdValue

    def tag(self, number: SimdValue) -> Pointer:
        return self.tags.at(number * (len(self.schedule.key) + 1))

    def empty(self, number: SimdValue) -> None:
        self.tag(number).store(constant(_EMPTY))


class OperandCaches:
    """A cache has tagged entries for its loop's first iterations, and a spare for the others."""

    def __init__(self, evaluator: Evaluator, layout: ScratchLayout, memory: FlatMemory) -> None:
        self._evaluator, self._layout, self._memory = evaluator, layout, memory
        self._caches: dict[Slot, _OpenCache] = {}

    def open(self, caches: Mapping[Slot, OperandCache], share: Share) -> None:
        """Allocates them, and empties them of what another launch may have left."""
        layout = self._layout
        for slot, cache in caches.items():
            count, words = cache.entries + 1, len(cache.key) + 1
            entries, tags = (
                Arena.allocate(layout, dtype, count * size + layout.slack(dtype))
                for dtype, size in [(slot.dtype, layout.size(slot)), (dtypes.index, words)]
            )
            # With little to reuse, the spare alone is faster, as it stays in a nearer cache.
            pays = (self._evaluator.value(cache.users) > 1) & (share.programs >= _MIN_PROGRAMS)
            self._caches[slot] = opened = _OpenCache(cache, entries, tags, pays)
            control.repeat(select(share.is_resumed, 0, constant(count)), 1, opened.empty)

    @contextlib.contextmanager
    def packed(self, slot: Slot, pack: Callable[[], None]) -> Iterator[SimdValue | None]:
        """Inside, the slot holds its operand. It yields whether that was cached, if it can be."""
        if (opened := self._caches.get(slot)) is None:
            pack()
            yield None
            return
        cache = opened.schedule
        number = self._iteration(cache)
        is_kept = opened.pays & (number.to(dtypes.u64) < cache.entries)
        number = select(is_kept, number, cache.entries)
        tag, words = opened.tag(number), [constant(_FULL), *self._evaluator.values(cache.key)]
        matches = (tag.moved(n).load() == word for n, word in enumerate(words))
        is_hit = functools.reduce(operator.and_, matches)

        def fill() -> None:
            pack()
            for n, word in enumerate(words):
                tag.moved(n).store(word)

        with self._memory.relocated(slot, opened.entries, number * self._layout.size(slot)):
            control.when(~is_hit, fill)
            yield is_hit

    def _iteration(self, cache: OperandCache) -> SimdValue:
        if cache.loop is None:
            return constant(0)
        start, _, step = self._evaluator.values(cache.loop.bounds)
        return (self._evaluator.variables[cache.loop.counter] - start) / step
