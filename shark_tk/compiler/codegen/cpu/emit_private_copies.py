"""Emits atomics as plain updates of a thread's own copy of a buffer, which it merges at its end."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping

from shark_tk.compiler.codegen.common import arithmetic, control
from shark_tk.compiler.codegen.common.evaluator import SizeEvaluator
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, same_bits
from shark_tk.compiler.codegen.cpu.memory import FlatMemory
from shark_tk.compiler.codegen.cpu.schedule import PrivateCopy
from shark_tk.compiler.loop_ir import indices
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Memory
from shark_tk.ir import functions

_UPDATES_PER_ELEMENT = 2  # with fewer, filling and merging a copy costs more than it saves


class AtomicUpdater:
    def __init__(self, memory: FlatMemory, copies: Mapping[ArrayBinding, PrivateCopy]) -> None:
        self._memory, self._copies = memory, copies
        self._is_private: dict[Memory, SimdValue] = {}
        self._known_private: Collection[Memory] = ()

    @contextlib.contextmanager
    def privatized(self, sizer: SizeEvaluator, programs: SimdValue) -> Iterator[None]:
        """Surrounds the code that runs this many programs."""
        spans = {array: sizer.value(indices.span_of(array)) for array in self._copies}
        for array, (slot, _, updates) in self._copies.items():
            is_busy = programs > spans[array] * _UPDATES_PER_ELEMENT / updates
            self._is_private[array] = (spans[array] <= slot.capacity[0]) & is_busy
        for array, span in spans.items():
            self._each_element(array, span, functools.partial(self._clear, array))
        yield
        for array, span in spans.items():
            self._each_element(array, span, functools.partial(self._merge, array))

    def unswitched(self, arrays: Collection[Memory], emit: Callable[[], None]) -> None:
        """Emits a loop of updates twice, so that one version need not ask which kind to make."""
        if not all(array in self._copies for array in arrays):
            return emit()

        def private() -> None:
            self._known_private = arrays
            emit()
            self._known_private = ()

        condition = functools.reduce(operator.and_, (self._is_private[x] for x in arrays))
        control.branch(condition, [], private, emit)
        return None

    def update(
        self, memory: Memory, address: SimdValue, combine: str, *operands: SimdValue
    ) -> SimdValue:
        """Returns the element's old value, unless the buffer has private copies."""
        shared = functools.partial(self._memory.update, memory, address, combine, *operands)
        if not isinstance(memory, ArrayBinding) or memory not in self._copies:
            return shared()

        def private() -> Values:
            slot, old = self._copies[memory].slot, self._load(memory, address)
            new = arithmetic.lower(combine, memory.dtype, [old, *operands])
            self._memory.store(slot, self._place(memory, address), new, None)
            return [old]

        if memory in self._known_private:
            return private()[0]
        return control.branch(
            self._is_private[memory], list(operands), private, lambda: [shared()]
        )[0]

    def _each_element(
        self, array: ArrayBinding, span: SimdValue, action: Callable[[SimdValue], None]
    ) -> None:
        control.when(self._is_private[array], lambda: control.repeat(span, 1, action))

    def _identity(self, array: ArrayBinding) -> SimdValue:
        neutral = functions.identity(self._copies[array].reduction, array.dtype)
        return constant(neutral or (-0.0 if array.dtype.is_float else 0), array.dtype)

    def _place(self, array: ArrayBinding, address: SimdValue) -> SimdValue:
        return address + self._memory.offset_of(self._copies[array].slot)

    def _load(self, array: ArrayBinding, address: SimdValue) -> SimdValue:
        slot, place = self._copies[array].slot, self._place(array, address)
        return self._memory.load(slot, place, 0, None, constant(0, array.dtype))

    def _clear(self, array: ArrayBinding, address: SimdValue) -> None:
        slot = self._copies[array].slot
        self._memory.store(slot, self._place(array, address), self._identity(array), None)

    def _merge(self, array: ArrayBinding, address: SimdValue) -> None:
        """It skips what was never updated, and so the gaps in a view too."""
        value = self._load(array, address)
        combine = functions.REDUCTIONS[self._copies[array].reduction].combiner

        def merge() -> None:
            self._memory.update(array, address, combine, value)

        control.when(~same_bits(value, self._identity(array)), merge)
