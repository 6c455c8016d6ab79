"""What the threads of a workgroup do together: barriers, shuffles, reductions and scans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from iree.compiler import ir

from shark_tk.compiler.codegen.common import control, mlir, simd
from shark_tk.compiler.codegen.common.simd import Mask, SimdValue, Values, constant, select
from shark_tk.compiler.codegen.gpu.barriers import BarrierScope
from shark_tk.compiler.codegen.gpu.memory import SharedArray
from shark_tk.compiler.codegen.gpu.memory_layout import EXCHANGE_WORDS, MemoryLayout
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import u32, u64

# A monoid's operator, on the earlier values and the later.
Combine: TypeAlias = Callable[[Values, Values], Values]

_parse = ir.Attribute.parse

_BITS_PER_EXCHANGE = 3  # in one round through shared memory, a thread reads eight threads' values
_WORDS_PER_LOAD = 4


class Workgroup:
    """The thread id, and the collective operations, which every thread must reach together."""

    def __init__(self, layout: MemoryLayout, written: Sequence[Any]) -> None:
        self._written = written  # the memrefs of the arrays that the kernel writes
        self._target, self._threads = layout.threads.target, layout.threads.thread_count
        self._bits = layout.threads.bits
        self._lane_bits = self._target.subgroup_size.bit_length() - 1
        bound, x = mlir.integer(self._threads, mlir.index_type()), _parse("#gpu.dim<x>")
        number = mlir.value("gpu.thread_id", [], mlir.index_type(), dimension=x, upper_bound=bound)
        self.thread = simd.from_index(number)
        if layout.exchange_words:
            self._exchange = SharedArray(self._target, u32, layout.exchange_words)

    def coordinate(self, bits: Sequence[int]) -> SimdValue:
        """The number that these bits of the thread id make, lowest first."""
        total, done = constant(0), 0
        for _, group in itertools.groupby(enumerate(bits), key=lambda pair: pair[1] - pair[0]):
            adjacent = [bit for _, bit in group]
            total += (self.thread >> adjacent[0] & (1 << len(adjacent)) - 1) << done
            done += len(adjacent)
        return total

    def is_first_redundant(self, used: Sequence[int]) -> Mask:
        """Whether this is the first thread with its `used` bits, or None if it is the only one."""
        others = sum(1 << bit for bit in self._bits if bit not in used)
        return (self.thread & others) == 0 if others else None

    def barrier(self, scope: BarrierScope = BarrierScope.SHARED) -> None:
        if scope is BarrierScope.SHARED:
            mlir.create("gpu.barrier", address_spaces=_parse("[#gpu.address_space<workgroup>]"))
        elif not self._target.is_spirv:
            self._clobber_arrays()
            mlir.create("gpu.barrier")
            self._clobber_arrays()
        else:  # on SPIR-V, gpu.barrier orders only workgroup memory
            workgroup = _parse("#spirv.scope<Workgroup>")
            order = _parse("#spirv.memory_semantics<AcquireRelease|UniformMemory|WorkgroupMemory>")
            mlir.create(
                "spirv.ControlBarrier",
                execution_scope=workgroup,
                memory_scope=workgroup,
                memory_semantics=order,
            )

    def broadcast(self, value: SimdValue) -> SimdValue:
        """Gives every thread the first thread's scalar."""
        words = _to_words([value])
        self.barrier()
        control.when(self.thread == 0, lambda: self._publish(self.thread, words))
        self.barrier()
        return _from_words(self._fetch(constant(0), len(words)), [value])[0]

    def reduce(self, values: Values, bits: Sequence[int], combine: Combine) -> Values:
        """Reduces over the threads that differ in these bits. All use one order, and so agree."""
        has_every_lane = self._lane_bits > 0 and set(range(self._lane_bits)) <= set(bits)
        for group in self._rounds(bits):
            is_uniform = has_every_lane and group[0] >= self._lane_bits
            gather = self._gather_uniform if is_uniform else self._all_gather
            values = functools.reduce(combine, gather(values, group))
        return values

    def scan(
        self, values: Values, bits: Sequence[int], combine: Combine, *, reverse: bool
    ) -> tuple[Values, Values]:
        """The inclusive prefix up to this thread's coordinate, and the total of all."""
        prefix = total = values
        for group in self._rounds(bits):
            totals, position = self._all_gather(total, group), self.coordinate(group)
            if reverse:
                totals, position = totals[::-1], len(totals) - 1 - position
            *running, total = itertools.accumulate(totals, combine)
            before = running[0]
            for count, candidate in enumerate(running[1:], 2):
                before = _select(position == count, candidate, before)
            prefix = _select(position == 0, prefix, combine(before, prefix))
        return prefix, total

    def _clobber_arrays(self) -> None:
        """Emits empty inline assembly that, for all LLVM knows, reads and writes the arrays.

        IREE marks their pointers `noalias`, from which LLVM concludes that they cannot change at a
        barrier. It would then give a thread its own last store, and not another thread's.
        """
        pointers = [simd.base_address(memref) for memref in self._written]
        simd.assembly_statement("", [self._target.pointer_constraint] * len(pointers), pointers)

    def _rounds(self, bits: Sequence[int]) -> Iterator[Sequence[int]]:
        """Groups the bits: one for each shuffle, and then a few for each exchange."""
        yield from ([bit] for bit in bits if bit < self._lane_bits)
        beyond = [bit for bit in bits if bit >= self._lane_bits]
        for start in range(0, len(beyond), _BITS_PER_EXCHANGE):
            yield beyond[start : start + _BITS_PER_EXCHANGE]

    def _all_gather(self, values: Values, bits: Sequence[int]) -> list[Values]:
        """The values of each thread that differs from this one only in these bits, in order."""
        if bits[0] < self._lane_bits:
            words = _to_words(values)
            theirs = _from_words([self._shuffle(word, 1 << bits[0]) for word in words], values)
            is_later = (self.thread & 1 << bits[0]) != 0
            return [_select(is_later, theirs, values), _select(is_later, values, theirs)]
        first = self.thread & ~sum(1 << bit for bit in bits)
        offsets = [0]
        for bit in bits:
            offsets += [offset + (1 << bit) for offset in offsets]

        def fetch(count: int) -> list[Values]:
            return [self._fetch(first + offset, count) for offset in offsets]

        return self._exchanged(values, functools.partial(self._publish, self.thread), fetch)

    def _gather_uniform(self, values: Values, bits: Sequence[int]) -> list[Values]:
        """The same, if a subgroup's threads agree. Their words then lie together, as vectors."""
        order = [*bits, *(x for x in self._bits if x >= self._lane_bits and x not in bits)]
        place, size = self.coordinate(order), 1 << len(bits)
        is_first, lanes = self.is_first_redundant(order), min(size, _WORDS_PER_LOAD)

        def publish(words: Values) -> None:
            control.when(is_first, lambda: self._publish(place, words))

        def fetch(count: int) -> list[Values]:
            starts = ((place & -size) + offset for offset in range(0, size, lanes))
            vectors = [self._fetch(start, count, lanes) for start in starts]
            return [[x.lane(lane) for x in rows] for rows in vectors for lane in range(lanes)]

        return self._exchanged(values, publish, fetch)

    def _exchanged(
        self,
        values: Values,
        publish: Callable[[Values], None],
        fetch: Callable[[int], list[Values]],
    ) -> list[Values]:
        """Passes values through shared memory, a few words at a time."""
        words, batches = _to_words(values), []
        for start in range(0, len(words), EXCHANGE_WORDS):
            batch = words[start : start + EXCHANGE_WORDS]
            self.barrier()  # the last exchange may still be being read
            publish(batch)
            self.barrier()
            batches.append(fetch(len(batch)))
        each = zip(*batches, strict=True)
        return [_from_words([*itertools.chain(*theirs)], values) for theirs in each]

    def _shuffle(self, word: SimdValue, flipped: int) -> SimdValue:
        numbers = flipped, self._target.subgroup_size
        operands = [word.value, *(constant(x, u32).value for x in numbers)]
        types = [word.type, mlir.register_type(dtypes.bool)]
        op = mlir.create("gpu.shuffle", operands, types, mode=_parse("#gpu.shuffle_mode<xor>"))
        return SimdValue(op.results[0], u32)

    def _publish(self, place: SimdValue, words: Values) -> None:
        for row, word in enumerate(words):
            self._exchange.store(place + row * self._threads, word)

    def _fetch(self, place: SimdValue, count: int, lanes: int = 0) -> Values:
        rows = range(count)
        return [self._exchange.load(place + row * self._threads, u32, lanes) for row in rows]


def _select(condition: SimdValue, chosen: Values, other: Values) -> Values:
    return [select(condition, a, b) for a, b in zip(chosen, other, strict=True)]


def _to_words(values: Values) -> Values:
    """Splits values into the 32-bit words that threads can pass to each other."""
    words = []
    for scalar in (x for value in values for x in value.each_lane()):
        if scalar.dtype is not dtypes.bool:
            scalar = scalar.bitcast(dtypes.UNSIGNED[8 * scalar.dtype.itemsize])
        words += [scalar.to(u32), *([(scalar >> 32).to(u32)] if scalar.dtype is u64 else [])]
    return words


def _from_words(words: Values, like: Values) -> Values:
    rest = iter(words)

    def scalar(dtype: dtypes.DType) -> SimdValue:
        if dtype is dtypes.bool:
            return next(rest) != 0
        bits = next(rest).to(dtypes.UNSIGNED[8 * dtype.itemsize])
        if bits.dtype is u64:
            bits |= next(rest).to(u64) << 32
        return bits.bitcast(dtype)

    return [simd.from_lanes([scalar(x.dtype) for _ in range(x.lanes or 1)]) for x in like]
