"""Emits one thread's reads and writes in an iteration of a nest: an element, or a vector of them.

Every thread evaluates everything, with indices past an edge clamped, so that shuffles and barriers
are safe anywhere. Only stores are masked, and the reads of a tile that is updated in place.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shark_tk.compiler.codegen.common import control, scheduling, simd
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.simd import Mask, SimdValue, constant, select
from shark_tk.compiler.codegen.gpu import memory_layout, thread_layout
from shark_tk.compiler.codegen.gpu.memory import GlobalArray, RegisterArray, SharedArray
from shark_tk.compiler.codegen.gpu.memory_layout import MemoryLayout
from shark_tk.compiler.codegen.gpu.thread_layout import AxisLayout
from shark_tk.compiler.codegen.gpu.workgroup import Workgroup
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import (
    ArrayBinding,
    Axis,
    Element,
    Fold,
    InlineScan,
    Node,
    Read,
    Slot,
)
from shark_tk.compiler.loop_ir.statements import Nest

_LEAST_ASYNC_BYTES = 4


class AxisPosition(NamedTuple):
    """Where a thread is along one axis."""

    layout: AxisLayout
    iteration: SimdValue
    in_bounds: Mask  # None if it always is. Out of bounds, it works on element 0.


class ThreadPosition:
    """Where a thread is in the loops that are being emitted."""

    def __init__(self, evaluator: Evaluator, workgroup: Workgroup) -> None:
        self.evaluator, self.workgroup = evaluator, workgroup
        self.along: dict[Axis, AxisPosition] = {}
        self.vector_axis: Axis | None = None  # the axis along which values are vectors

    @contextlib.contextmanager
    def at(self, axis: Axis, layout: AxisLayout, iteration: SimdValue | int) -> Iterator[None]:
        """Enters one of the thread's iterations along the axis."""
        evaluator, outer, width = self.evaluator, self.vector_axis, layout.vector_width
        extent = nodes.static_value(axis.extent)
        is_full = extent is not None and (
            extent % layout.stride == 0
            or (isinstance(iteration, int) and iteration < extent // layout.stride)
        )
        number = constant(iteration) if isinstance(iteration, int) else iteration
        with evaluator.scope():
            index = self.workgroup.coordinate(layout.bits) * width + number * layout.stride
            offsets, in_bounds = simd.iota(width) if width > 1 else constant(0), None
            if not self.is_assumed(memory_layout.multiple_conditions(axis.extent, width)):
                index, offsets = index + offsets, constant(0)  # the last vector may be cut short
            if not is_full and layout.stride > 1:
                in_bounds = index < evaluator.value(axis.extent)
                index = select(in_bounds, index, 0)
            self.along[axis] = AxisPosition(layout, number, in_bounds)
            self.vector_axis = axis if width > 1 else outer
            with evaluator.iteration(axis, index + offsets):
                yield
            del self.along[axis]
        self.vector_axis = outer

    def lanes_of(self, parts: Iterable[Node]) -> int:
        """The lanes of a value that depends on these nodes. A scalar has 0."""
        axis = self.vector_axis
        is_vector = any(axis in x.axes for x in parts)
        return self.along[axis].layout.vector_width if axis and is_vector else 0

    def in_bounds(self, axes: Iterable[Axis]) -> list[SimdValue]:
        return [mask for axis in axes if (mask := self.along[axis].in_bounds) is not None]

    def store_conditions(self) -> list[SimdValue]:
        """A thread stores only in bounds, and only if it is the first of its redundant threads."""
        used = thread_layout.bits_of(position.layout for position in self.along.values())
        is_first = self.workgroup.is_first_redundant(used)
        return self.in_bounds(self.evaluator.bound) + ([] if is_first is None else [is_first])

    def is_assumed(self, conditions: Sequence[Node] | None) -> bool:
        return conditions is not None and self.evaluator.assumed.issuperset(conditions)


class ThreadAccesses:
    """Owns the memories. It gives the evaluator its rule for reads, and is a nest's `Writer`."""

    def __init__(
        self, position: ThreadPosition, layout: MemoryLayout, memrefs: Mapping[ArrayBinding, Any]
    ) -> None:
        self.position, self.layout = position, layout
        self._arrays = {array: GlobalArray(memref) for array, memref in memrefs.items()}
        self.evaluator, target = position.evaluator, layout.threads.target
        self._arenas = {x: SharedArray(target, x, count) for x, count in layout.arenas.items()}
        self._registers: dict[nodes.Memory, RegisterArray] = {
            slot: RegisterArray(target, slot.dtype, *thread_layout.vectors_per_thread(slot, tile))
            for slot, tile in layout.threads.registers.items()
        }
        self._masked_reads: set[Read] = set()
        self.evaluator.add_rule(Read, self._read, self._read_inputs)

    def mask_reads_in(self, leaf: scheduling.Leaf) -> None:
        """Finds the leaf's reads of the shared memory that it writes, which idle threads must skip.

        They would read what another thread is storing. A value that goes to a register or into a
        fold is needed in every thread, so its read stays.
        """
        places, roots, written = self.layout.places, leaf.roots(), scheduling.elements_written(leaf)
        stored = [x for x in written if x.memory.storage not in self._registers]
        updated = {x.memory.storage for x in stored if x.memory.storage in places}
        is_reduction = isinstance(leaf, Nest) and leaf.reduced
        self._masked_reads = set()
        if not updated or is_reduction or len(stored) < len(leaf.targets()):
            return
        folds = (x for x in nodes.walk(roots) if isinstance(x, Fold | InlineScan))
        axes = set(leaf.axes)  # a read with fewer is hoisted, and serves the other threads too
        self._masked_reads = {
            x
            for x in scheduling.find(Read, roots)
            if x.element.memory.storage in updated and x.axes >= axes
        } - set(nodes.walk(folds))

    def arena(self, slot: Slot) -> SharedArray:
        return self._arenas[memory_layout.arena_of(slot)]

    def atomic_update(self, element: Element, combine: str, *values: SimdValue) -> SimdValue:
        assert isinstance(element.memory, ArrayBinding)
        evaluator, addresses, olds = self.evaluator, self._address(element), []
        conditions = [*self.position.store_conditions(), *evaluator.values(element.guards)]
        for lane in range(self.position.lanes_of(evaluator.bound) or 1):
            array, operands = self._arrays[element.memory], [x.lane(lane) for x in values]
            update = functools.partial(
                array.atomic_update, addresses.lane(lane), combine, *operands
            )
            olds.append(
                control.choose(_all_in(conditions, lane), update, constant(0, values[0].dtype))
            )
        return simd.from_lanes(olds)

    def store(self, element: Element, value: SimdValue) -> None:
        evaluator = self.evaluator
        if registers := self._registers.get(element.memory.storage):
            registers.store(self._register_index(element), value)
            return
        memory, lanes = self._memory(element.memory), self.position.lanes_of(evaluator.bound)
        addresses, conditions = self._address(element), self.position.store_conditions()
        uniform = self._uniform_guards(element)
        if uniform is not None and len(uniform) == len(element.guards):
            store = functools.partial(memory.store, addresses.lane(0), value.broadcast(lanes))
            control.when(_all_in([*conditions, *evaluator.values(uniform)], 0), store)
            return
        conditions += evaluator.values(element.guards)
        for lane in range(lanes or 1):
            store = functools.partial(memory.store, addresses.lane(lane), value.lane(lane))
            control.when(_all_in(conditions, lane), store)

    def copy_async(self, element: Element, source: Element) -> bool:
        """Starts a copy to shared memory. It returns False if its pieces are too small for one."""
        assert isinstance(element.memory, Slot) and isinstance(source.memory, ArrayBinding)
        lanes = self.position.lanes_of(self.evaluator.bound) or 1
        each = source.memory.dtype.itemsize
        is_aligned = self._uniform_guards(element) is not None
        is_whole = is_aligned and self._uniform_guards(source) == list(source.guards)
        count, size = (1, lanes * each) if is_whole else (lanes, each)
        if size < _LEAST_ASYNC_BYTES:
            return False
        arena, array = self.arena(element.memory), self._arrays[source.memory]
        guards, conditions = self.evaluator.values(source.guards), self.position.store_conditions()
        parts = self.evaluator.values(indices.address_parts(source.memory, source.indices))
        for lane in range(count):
            to, start = self._address(element).lane(lane), [x.lane(lane) for x in parts]
            mask = _all_in(guards, lane)
            copy = functools.partial(arena.copy_async, to, array, start, size, mask)
            control.when(_all_in(conditions, lane), copy)
        return True

    def registers(self, slot: Slot) -> RegisterArray | None:
        return self._registers.get(slot.storage)

    def _read_inputs(self, node: Read) -> Sequence[Node]:
        if node.element.memory.storage in self._registers:
            return (*node.element.guards, node.pad)
        return (self.layout.address(node.element), *node.element.guards, node.pad)

    def _read(self, node: Read) -> SimdValue:
        evaluator, element = self.evaluator, node.element
        pad, lanes = evaluator.value(node.pad), self.position.lanes_of([node])
        if registers := self._registers.get(element.memory.storage):
            loaded = registers.load(self._register_index(element))
            return _masked(evaluator.values(element.guards), loaded, pad)
        memory, addresses = self._memory(element.memory), self._address(element)
        conditions = self.position.store_conditions() if node in self._masked_reads else []
        if (uniform := self._uniform_guards(element)) is not None:
            load = functools.partial(memory.load, addresses.lane(0), node.dtype, lanes)
            condition = _all_in([*conditions, *evaluator.values(uniform)], 0)
            loaded = control.choose(condition, load, pad.broadcast(lanes))
            masks = evaluator.values(x for x in element.guards if x not in uniform)
            return _masked(masks, loaded, pad)
        guards, scalars = [*conditions, *evaluator.values(element.guards)], []
        for lane in range(lanes or 1):
            load = functools.partial(memory.load, addresses.lane(lane), node.dtype)
            scalars.append(control.choose(_all_in(guards, lane), load, pad.lane(lane)))
        return simd.from_lanes(scalars)

    def _memory(self, memory: nodes.Memory) -> GlobalArray | SharedArray:
        return self._arrays[memory] if isinstance(memory, ArrayBinding) else self.arena(memory)

    def _address(self, element: Element) -> SimdValue:
        return self.evaluator.value(self.layout.address(element))

    def _uniform_guards(self, element: Element) -> list[Node] | None:
        """The guards that are the same in all lanes, or None unless this is an aligned vector.

        They include the bounds checks, as an aligned vector is wholly in or wholly out of bounds.
        """
        position, axis = self.position, self.position.vector_axis
        if axis is None:
            return None
        width = position.along[axis].layout.vector_width
        if not position.is_assumed(self.layout.alignment_conditions(element, axis, width)):
            return None
        bounds = set(map(indices.in_range, element.indices, element.memory.extents))
        return [guard for guard in element.guards if guard in bounds or axis not in guard.axes]

    def _register_index(self, element: Element) -> SimdValue:
        assert isinstance(element.memory, Slot)
        index = constant(0)
        for axis, size in zip(element.indices, element.memory.capacity, strict=True):
            if size != 1:
                assert isinstance(axis, Axis)
                layout, iteration, _ = self.position.along[axis]
                index = index * layout.iterations(size) + iteration
        return index


def _all_in(conditions: Sequence[SimdValue], lane: int) -> Mask:
    return simd.all_of([condition.lane(lane) for condition in conditions])


def _masked(conditions: Sequence[SimdValue], value: SimdValue, otherwise: SimdValue) -> SimdValue:
    mask = simd.all_of(conditions)
    return value if mask is None else select(mask, value, otherwise)
