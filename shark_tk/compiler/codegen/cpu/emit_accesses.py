"""Emits the loop IR's reads and writes, for one element or for a vector of them along one axis."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shark_tk.compiler.analysis.lane_costs import SHORT_AXIS
from shark_tk.compiler.codegen.common import control, simd
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.simd import Mask, SimdValue, Values, constant, iota
from shark_tk.compiler.codegen.cpu import nibbles, paired_products, vectorization
from shark_tk.compiler.codegen.cpu.emit_private_copies import AtomicUpdater
from shark_tk.compiler.codegen.cpu.layout import Panels, ScratchLayout
from shark_tk.compiler.codegen.cpu.memory import FlatMemory, Pointer
from shark_tk.compiler.codegen.cpu.schedule import RowPrefetch
from shark_tk.compiler.codegen.cpu.streaming import PIECE_BYTES
from shark_tk.compiler.codegen.cpu.strided_accesses import StridedAccess
from shark_tk.compiler.codegen.cpu.vectorization import Repetition
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import Axis, Element, Memory, Monoid, Node, Read, Slot
from shark_tk.ir import dtypes
from shark_tk.targets.cpu import CpuTarget


class _CurrentVector(NamedTuple):
    """The code being emitted handles `lanes` steps of `axis` at once, from `start`."""

    axis: Axis
    lanes: int
    start: SimdValue
    mask: Mask  # which lanes are within the axis's extent, or None if all are


class VectorPosition:
    """Tracks which iteration is being emitted, and which axis runs along the lanes there."""

    def __init__(self, evaluator: Evaluator, target: CpuTarget) -> None:
        self.evaluator, self._register_lanes = evaluator, target.vector_bytes // 8
        self.vector: _CurrentVector | None = None

    @property
    def lanes(self) -> int:
        return self.vector.lanes if self.vector else 0

    @property
    def alignment(self) -> int:
        """What the current vector's start is always a multiple of."""
        return min(self.lanes, self._register_lanes)

    def lanes_of(self, node: Node) -> int:
        """The lanes of a node's value here, or 0 if it is a scalar."""
        return self.vector.lanes if self.vector and self.vector.axis in node.axes else 0

    @contextlib.contextmanager
    def at(
        self,
        axis: Axis,
        start: SimdValue,
        lanes: int = 0,
        *,
        is_masked: bool = False,
        is_aligned: bool = True,
    ) -> Iterator[None]:
        """Enters one iteration: a single step of the axis, or with `lanes` a vector of steps."""
        outer = self.vector
        with self.evaluator.scope():
            if lanes:
                known = nodes.static_value(axis.extent)
                is_whole = is_aligned and known is not None and known % lanes == 0
                mask = self._mask(axis, start, lanes) if is_masked and not is_whole else None
                self.vector = _CurrentVector(axis, lanes, start, mask)
            with self.evaluator.iteration(axis, start + iota(lanes) if lanes else start):
                yield
        self.vector = outer

    def apply(self, node: nodes.Apply) -> SimdValue:
        """The rule for arithmetic. A lane's place in its group is the same in every iteration."""
        vector = self.vector
        if vector and node.name == "mod":
            divisor = vectorization.divisor_along(node, vector.axis)
            if divisor and divisor <= self.alignment:
                return iota(vector.lanes) & divisor - 1
        if vector and (words := nibbles.source_of(node)) and self.lanes_of(node):
            return nibbles.convert(
                self.evaluator, words, node.args[0].dtype, vector.axis, vector.lanes
            )
        total = paired_products.emit(self.evaluator, node, self.lanes_of(node))
        return self.evaluator.apply(node) if total is None else total

    def pack(self, pack: nodes.Pack) -> SimdValue:
        """The rule for a word of narrow values."""
        evaluator, vector, part, (value,) = self.evaluator, self.vector, pack.part, pack.args
        group, bits = pack.dtype.bits // value.dtype.bits, dtypes.UNSIGNED[value.dtype.bits]
        if vector and vector.axis is part.word and _moves_as_one_index(pack):
            # The parts of all the lanes' words are one longer vector.
            lanes = vector.lanes * group
            with evaluator.rebinding(part.word, vector.start), self.at(part, constant(0), lanes):
                if vector.mask is not None:
                    mask = vector.mask.shuffle([lane // group for lane in range(lanes)])
                    self.vector = _CurrentVector(part, lanes, constant(0), mask)
                return evaluator.value(value).broadcast(lanes).regrouped(pack.dtype)
        word = constant(0, pack.dtype)
        for number in range(group):
            with self.at(part, constant(number)):
                piece = evaluator.value(value).bitcast(bits).to(pack.dtype)
                word |= piece << number * bits.bits
        return word

    def masked(self, values: Values, monoid: Monoid) -> Values:
        """The values as vectors, with the monoid's identity in the lanes beyond the extent."""
        assert self.vector
        if self.vector.mask is None:
            return [value.broadcast(self.lanes) for value in values]
        return self.evaluator.neutral_unless(self.vector.mask, values, monoid)

    def _mask(self, axis: Axis, start: SimdValue, lanes: int) -> Mask:
        dtype = dtypes.i32 if lanes <= 16 else dtypes.i8  # so that the comparison is one register
        numbers, left = iota(lanes, dtype), self.evaluator.value(axis.extent) - start
        return numbers < simd.lesser(left, lanes).to(dtype)


def _moves_as_one_index(pack: nodes.Pack) -> bool:
    """Whether the value depends on the word and the part only as `group * word + part`."""
    word, part = pack.part.word, pack.part
    group = nodes.static_value(part.extent) or 0
    for node in nodes.walk([pack]):
        if word in node.args or part in node.args:
            factors = indices.terms(node)[0]
            if not factors.get(word, 0) == group * factors.get(part, 0) != 0:
                return False
    return True


class _Segment(NamedTuple):
    """The lanes that one access moves. A vector of addresses makes it a gather or a scatter."""

    address: SimdValue
    lanes: range  # in the order in which they lie in memory

    def of(self, value: SimdValue) -> SimdValue:
        """This segment's lanes of a value."""
        is_whole = not value.lanes or self.lanes == range(value.lanes)
        return value if is_whole else value.shuffle(self.lanes)


class VectorAccesses:
    """Emits loads, stores and prefetches at the current position, with their guards.

    It gives the evaluator its rules for the nodes that read memory, and is a nest's `Writer`.
    """

    def __init__(
        self,
        position: VectorPosition,
        layout: ScratchLayout,
        memory: FlatMemory,
        atomics: AtomicUpdater,
        streamed: Mapping[Memory, Node],
    ) -> None:
        self.position, self.layout, self._memory, self._atomics = position, layout, memory, atomics
        self.evaluator, self._streamed = position.evaluator, streamed
        self.evaluator.add_rule(Read, self._read, inputs=self._read_inputs)
        self.evaluator.add_rule(nodes.ReadOrRecompute, self._read_or_recompute, inputs=lambda _: ())
        self.evaluator.add_rule(nodes.Pack, position.pack, inputs=lambda _: ())
        self.evaluator.add_rule(nodes.Apply, position.apply)

    def atomic_update(self, element: Element, combine: str, *operands: SimdValue) -> SimdValue:
        memory, address = element.memory, self._address(element)
        update = functools.partial(self._atomics.update, memory, address, combine, *operands)
        return control.choose(self._condition(element), update, constant(0, memory.dtype))

    def store(self, element: Element, value: SimdValue) -> None:
        condition, mask = self._condition_and_mask(element)
        vector = value.broadcast(self.position.lanes)
        if self.layout.target.has_avx512 and (strided := self._strided(element)):
            return control.when(condition, lambda: strided.store(vector, mask))
        segments = self._segments(element)

        def store() -> None:
            for segment in segments:
                part = None if mask is None else segment.of(mask)
                self._store_segment(element.memory, segment, segment.of(vector), part)

        control.when(condition, store)

    def _store_segment(
        self, memory: Memory, segment: _Segment, value: SimdValue, mask: Mask
    ) -> None:
        address, lanes = segment.address, PIECE_BYTES // memory.dtype.itemsize
        store = functools.partial(self._memory.store, memory)
        is_row = not address.lanes and segment.lanes.step > 0 and value.lanes >= lanes
        if not is_row or (is_streamed := self._is_streamed(memory)) is None:
            return store(address, value, mask)
        start = self._memory.at(memory, address)

        def stream() -> None:
            """A line that both kinds of store write is very slow, so whole pieces always stream."""
            for number, piece in enumerate(value.split(lanes)):
                whole = functools.partial(start.stream, piece, number * lanes)
                if mask is None:
                    whole()
                    continue
                live = mask.split(lanes)[number]
                partial = functools.partial(store, address + number * lanes, piece, live)
                some = functools.partial(control.when, simd.any_lane(live), partial)
                control.branch(simd.any_lane(~live), [], some, whole)

        is_streamed &= start.address() & PIECE_BYTES - 1 == 0
        control.branch(is_streamed, [], stream, lambda: store(address, value, mask))

    def _is_streamed(self, memory: Memory) -> SimdValue | None:
        """None if it is known not to be."""
        condition = self._streamed.get(memory)
        if condition is None or indices.negated(condition) in self.evaluator.assumed:
            return None
        return self.evaluator.value(condition)

    def prefetch(self, prefetches: Sequence[RowPrefetch], condition: Node) -> None:
        """Prefetches as much of each row as the current vector covers, unless that is masked."""
        vector, assumed = self.position.vector, self.evaluator.assumed
        if not prefetches or vector is None or vector.mask is not None:
            return
        if indices.negated(condition) in assumed:
            return

        def emit() -> None:
            with self.evaluator.scope():
                self._prefetch_rows(prefetches, vector)

        control.when(None if condition in assumed else self.evaluator.value(condition), emit)

    def _prefetch_rows(self, prefetches: Sequence[RowPrefetch], vector: _CurrentVector) -> None:
        bound = self.evaluator.bound
        for element, counter, distance in prefetches:
            if self._streamed.get(element.memory) in self.evaluator.assumed:
                continue
            later: dict[Node, SimdValue] = {}
            for term in dict.fromkeys([*bound, counter]):
                now = vector.start if term is vector.axis else self.evaluator.value(term)
                later[term] = now + distance if term is counter else now
            array, start = element.memory, self.pointer_at(element, later)
            if (is_streamed := self._is_streamed(array)) is not None:
                # A streamed row must stay uncached. The first stands in for it, to spare a branch.
                origin = {**later, vector.axis: constant(0)}
                row = self._value_at(self.layout.address(element), origin)
                start = self._memory.at(array, simd.select(is_streamed, 0, row))
                start = start.moved(later[vector.axis])
            if (
                counter is vector.axis
                and isinstance(array, nodes.ArrayBinding)
                and array.strides[1:]
            ):
                # Past the end of a view's row lies a gap that is never read, and then the next row.
                column = self._value_at(element.indices[-1], later)
                width, pitch = self.evaluator.values([array.extents[-1], array.strides[-2]])
                start = start.moved(simd.select(column < width, 0, pitch - width))
            for lane in range(0, vector.lanes, self.layout.cache_line(start.dtype)):
                start.moved(lane).prefetch(is_imminent=counter is vector.axis)

    def pointer(self, element: Element) -> Pointer:
        """Points to an element, whether or not its guards hold."""
        return self._memory.at(element.memory, self._address(element))

    def pointer_at(self, element: Element, values: Mapping[Node, SimdValue]) -> Pointer:
        """Points to where an element would be, if its axes and some variables had these values."""
        return self._memory.at(element.memory, self._value_at(self.layout.address(element), values))

    def _value_at(self, node: Node, values: Mapping[Node, SimdValue]) -> SimdValue:
        elsewhere = Evaluator(self.evaluator.variables)
        for term, value in values.items():
            elsewhere.bind(term, value)
        return elsewhere.value(node)

    def _read_inputs(self, read: Read) -> Sequence[Node]:
        return (self._base_and_stride(read.element)[0], *self._guards(read.element), read.pad)

    def _read(self, read: Read) -> SimdValue:
        element, pad = read.element, self.evaluator.value(read.pad)
        if not self.position.lanes_of(read):
            address = self._address(element)
            scalar = functools.partial(self._memory.load, element.memory, address, 0, None, pad)
            return control.choose(self._condition(element), scalar, pad)
        condition, mask = self._condition_and_mask(element)
        if repetition := self._repetition(read):
            repeated = functools.partial(self._read_repeated, element, repetition, mask, pad)
            return control.choose(condition, repeated, pad.broadcast(self.position.lanes))
        if strided := self._strided(element):
            shuffled = functools.partial(strided.load, mask, pad)
            return control.choose(condition, shuffled, pad.broadcast(self.position.lanes))
        segments = self._segments(element)
        if mask is None and segments[0].address.lanes and self._is_affine(element):
            scalars = functools.partial(self._read_scalars, element, segments[0].address)
            return control.choose(condition, scalars, pad.broadcast(self.position.lanes))

        def load() -> SimdValue:
            vectors = []
            for segment in segments:
                part = None if mask is None else segment.of(mask)
                loaded = self._memory.load(
                    element.memory, segment.address, len(segment.lanes), part, segment.of(pad)
                )
                vectors.append(segment.of(loaded) if segment.lanes.step < 0 else loaded)
            return simd.concatenate(vectors)

        return control.choose(condition, load, pad.broadcast(self.position.lanes))

    def _is_affine(self, element: Element) -> bool:
        vector = self.position.vector
        return bool(
            vector and vectorization.is_affine_in(self.layout.address(element), vector.axis)
        )

    def _read_scalars(self, element: Element, addresses: SimdValue) -> SimdValue:
        """Evenly spaced elements, one by one. On many CPUs a gather takes several times as long."""
        pointer = self._memory.at(element.memory, addresses.lane(0))
        step = addresses.lane(1) - addresses.lane(0)
        pointers = itertools.accumulate(
            [step] * (addresses.lanes - 1), Pointer.moved, initial=pointer
        )
        return simd.from_lanes([x.load() for x in pointers])

    def _strided(self, element: Element) -> StridedAccess | None:
        vector, address = self.position.vector, self.layout.address(element)
        stride, base = (vector and indices.split_off(address, vector.axis)) or (0, address)
        if not vector or not 1 < stride <= SHORT_AXIS:
            return None
        array, column = element.memory, None
        if isinstance(array, nodes.ArrayBinding) and not array.strides:
            is_row = array.extents[-1] is nodes.const(stride)
            column = nodes.static_value(element.indices[-1]) if is_row else None
        first = self.evaluator.value(base) + vector.start * stride
        return StridedAccess(self._memory, array, first, stride, vector.lanes, column)

    def _repetition(self, read: Read) -> Repetition | None:
        """How neighbouring lanes share an element, if they also share its guards and padding."""
        vector = self.position.vector
        assert vector
        found = vectorization.repetition_along(self.layout.address(read.element), vector.axis)
        if found is None:
            return None
        others = nodes.walk(read.element.guards, lambda x: () if x is found.quotient else x.args)
        return None if vector.axis in {*others, *read.pad.axes} else found

    def _read_repeated(
        self, element: Element, repetition: Repetition, mask: Mask, pad: SimdValue
    ) -> SimdValue:
        """Loads each element once, and spreads it over its lanes."""
        evaluator, lanes, memory = self.evaluator, self.position.lanes, element.memory
        dividend = evaluator.value(repetition.quotient.args[0]).lane(0)
        rest, shift = evaluator.value(repetition.rest), repetition.times.bit_length() - 1
        # A longer run may begin anywhere in the vector, so it is taken in parts that it must cover.
        run = min(repetition.times, self.position.alignment)
        mask = None if mask is None else mask.shuffle(range(0, lanes, run))
        if run == repetition.times:
            loaded = self._memory.load(memory, rest + (dividend >> shift), lanes // run, mask, pad)
            return loaded.shuffle([lane // run for lane in range(lanes)])
        pieces = []
        for number, lane in enumerate(range(0, lanes, run)):
            address = rest + (dividend + lane >> shift)
            load = functools.partial(self._memory.load, memory, address, 0, None, pad)
            is_inside = None if mask is None else mask.lane(number)
            pieces.append(control.choose(is_inside, load, pad).broadcast(run))
        return simd.concatenate(pieces)

    def _read_or_recompute(self, node: nodes.ReadOrRecompute) -> SimdValue:
        evaluator, stored, computed = self.evaluator, node.stored, node.computed
        if evaluator.has(computed):  # this loop is the one that stores it
            return evaluator.value(computed)
        if node.fits in evaluator.assumed:
            return evaluator.value(stored)

        def arm(source: Node) -> Values:
            with evaluator.scope():
                return [evaluator.value(source)]

        like = [constant(0, node.dtype, self.position.lanes_of(node))]
        condition = evaluator.value(node.fits)
        return control.branch(condition, like, lambda: arm(stored), lambda: arm(computed))[0]

    def _address(self, element: Element) -> SimdValue:
        return self.evaluator.value(self.layout.address(element))

    def _guards(self, element: Element) -> list[Node]:
        """This is where the bounds checks that loop partitioning has proved are dropped."""
        return [guard for guard in element.guards if guard not in self.evaluator.assumed]

    def _condition(self, element: Element) -> Mask:
        return simd.all_of(self.evaluator.values(self._guards(element)))

    def _condition_and_mask(self, element: Element) -> tuple[Mask, Mask]:
        """The guards that are the same in all lanes, to branch on, and a mask of the others.

        One mask would not do: with every lane off, an access to an absent page is very slow.
        """
        guards, vector = self.evaluator.values(self._guards(element)), self.position.vector
        within = [vector.mask] if vector and vector.mask is not None else []
        varying = [*within, *(guard for guard in guards if guard.lanes)]
        return simd.all_of([guard for guard in guards if not guard.lanes]), simd.all_of(varying)

    def _base_and_stride(self, element: Element) -> tuple[Node, int]:
        """For a contiguous vector, its address without the vector axis, and a stride of 1 or -1.

        For any other access, the whole address and 0.
        """
        address, vector = self.layout.address(element), self.position.vector
        if vector is None:
            return address, 0
        linear = self.layout.address_in_panel(element) if self._panels(element) else address
        stride, base = indices.split_off(linear, vector.axis) or (0, address)
        return (base, stride) if stride in (-1, 1) else (address, 0)

    def _panels(self, element: Element) -> Panels | None:
        """The element's panels, if the lanes run straight across them."""
        storage, vector = element.memory.storage, self.position.vector
        panels = self.layout.panels.get(storage) if isinstance(storage, Slot) else None
        if not (vector and panels) or element.indices[panels.axis] is not vector.axis:
            return None
        return None if vector.axis in element.indices[1 - panels.axis].axes else panels

    def _segments(self, element: Element) -> list[_Segment]:
        vector, lanes = self.position.vector, self.position.lanes
        base, stride = self._base_and_stride(element)
        address = self.evaluator.value(base)
        if not (stride and vector):
            return [_Segment(address.broadcast(lanes), range(lanes))]
        if stride < 0:
            return [_Segment(address - vector.start - (lanes - 1), range(lanes)[::-1])]
        if not (panels := self._panels(element)):
            return [_Segment(address + vector.start, range(lanes))]
        # An unrolled vector may span panels. A single register of it, being aligned, cannot.
        size, segments = min(lanes, self.layout.lanes(element.memory.dtype)), []
        for lane in range(0, lanes, size):
            column = vector.start + lane
            jumps = (column >> panels.width.bit_length() - 1) * (panels.size - panels.width)
            segments.append(_Segment(address + column + jumps, range(lane, lane + size)))
        return segments
