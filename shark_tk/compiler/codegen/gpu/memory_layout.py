"""Lays out shared memory, and says when a vector access to it or to an array is aligned.

Shared memory holds each tile that cannot stay in registers. It also holds the *exchange buffer*,
through which reductions, scans and broadcasts pass values between subgroups.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import Leaf, elements_read, elements_written
from shark_tk.compiler.codegen.gpu import thread_layout
from shark_tk.compiler.codegen.gpu.async_pipelining import RingBuffer
from shark_tk.compiler.codegen.gpu.thread_layout import ACCESS_BYTES, ThreadAssignment
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Node, Slot
from shark_tk.compiler.loop_ir.statements import Contraction, LoopProgram, Nest
from shark_tk.compiler.loop_ir.storage import lifetimes
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType

EXCHANGE_WORDS = 2  # the 32-bit words that each thread can pass to others between two barriers
_REGISTER_BYTES = 512  # a driver moves a thread's larger tiles from registers to private memory


@dataclass
class MemoryLayout:
    """Where every tile is: in registers, as `threads` says, or else in shared memory."""

    threads: ThreadAssignment
    broadcasts: set[Nest]  # the nests whose scalar results all threads take from the first
    exchange_words: int
    # SPIR-V cannot view memory as another type, so each element width has an arena of its own.
    # These are their sizes, and each tile's strides and place in its arena, all in elements.
    arenas: dict[DType, int] = field(default_factory=dict)
    strides: dict[Slot, list[int]] = field(default_factory=dict)
    places: dict[Slot, range] = field(default_factory=dict)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.exchange_words + sum(n * x.itemsize for x, n in self.arenas.items())

    @property
    def private_bytes(self) -> int:
        """The memory that each thread needs beyond its registers."""
        sizes = map(self.bytes_per_thread, self.threads.registers)
        return sum(size for size in sizes if size > _REGISTER_BYTES)

    def bytes_per_thread(self, slot: Slot) -> int:
        count, width = thread_layout.vectors_per_thread(slot, self.threads.registers[slot])
        return count * width * slot.dtype.itemsize

    def address(self, element: Element) -> Node:
        """The element's offset in its array or arena."""
        memory = element.memory.storage
        if isinstance(memory, ArrayBinding):
            return indices.address_in(memory, element.indices)
        parts = zip(element.indices, self.strides[memory], strict=True)
        return indices.weighted_sum([*parts, (self.start(memory), 1)])

    def start(self, slot: Slot) -> Node:
        """Where a tile starts in its arena. For a ring, that is the current stage's start."""
        place = self.places[slot]
        if isinstance(slot, RingBuffer):
            stage = nodes.apply("cast", dtypes.index, slot.stage)
            return indices.add(indices.mul(stage, len(place) // slot.stages), place.start)
        return nodes.const(place.start)

    def overlap(self, a: Slot, b: Slot) -> bool:
        first, second = self.places[a], self.places[b]
        is_one_arena = arena_of(a) is arena_of(b)
        return is_one_arena and first.start < second.stop and second.start < first.stop

    def alignment_conditions(self, element: Element, axis: Axis, width: int) -> list[Node] | None:
        """What makes each vector along the axis aligned, and wholly in or wholly out of bounds.

        None means that no test before the loop can show that.
        """
        memory = element.memory.storage
        moving = [dim for dim, index in enumerate(element.indices) if axis in index.axes]
        if len(moving) != 1 or memory in self.threads.registers:
            return None
        (dim,) = moving
        factor, start = indices.split_off(element.indices[dim], axis) or (0, axis)
        aligned = [axis.extent, start, memory.extents[dim]]
        if isinstance(memory, ArrayBinding) and memory.strides:
            is_contiguous = memory.strides[dim] is indices.ONE
            aligned += [
                indices.origin_of(memory),
                *memory.strides[:dim],
                *memory.strides[dim + 1 :],
            ]
        elif isinstance(memory, ArrayBinding):
            is_contiguous = all(extent is indices.ONE for extent in memory.extents[dim + 1 :])
        else:
            strides = self.strides[memory]
            is_contiguous = strides[dim] == 1 and sum(stride % width for stride in strides) == 1
        if factor != 1 or not is_contiguous:
            return None
        needed = [multiple_conditions(x, width) for x in aligned]
        return None if None in needed else [x for part in needed for x in part or ()]


def multiple_conditions(value: Node, width: int) -> list[Node] | None:
    """What makes a value a multiple of `width`, or None if no test before the loop can show it."""
    factors, offset = indices.terms(value)
    parts = [(term, factor % width) for term, factor in factors.items()]
    rest = indices.weighted_sum([*parts, (offset % width, 1)])
    if rest is indices.ZERO:
        return []
    if rest.axes or isinstance(rest, nodes.Immediate):
        return None
    low_bits = nodes.apply("and", dtypes.index, rest, nodes.const(width - 1))
    return [nodes.apply("eq", dtypes.bool, low_bits, indices.ZERO)]


def arena_of(slot: Slot) -> DType:
    """An arena is known by the dtype of its elements."""
    return dtypes.UNSIGNED[8 * slot.dtype.itemsize]


def lay_out_memory(loop_ir: LoopProgram, threads: ThreadAssignment) -> MemoryLayout:
    """Pads rows against bank conflicts, unless the tiles would then exceed the target's memory."""
    broadcasts = _find_broadcasts(threads)
    has_exchange = bool(broadcasts) or _combines_across_subgroups(threads)
    exchange_words = EXCHANGE_WORDS * threads.thread_count * has_exchange
    spans = {x: span for x, span in lifetimes(loop_ir).items() if x not in threads.registers}
    column_major = _column_major_operands(threads)
    for is_padded in (True, False):
        memory = MemoryLayout(threads, broadcasts, exchange_words)
        memory.strides = {slot: _strides(slot, slot in column_major, is_padded) for slot in spans}
        _allocate(memory, spans)
        if memory.shared_bytes <= threads.target.shared_bytes:
            break
    return memory


def _strides(slot: Slot, is_column_major: bool, is_padded: bool) -> list[int]:
    def pitch(length: int) -> int:
        """Without padding, a column would lie in only a few of the 32 banks."""
        unit = ACCESS_BYTES // slot.dtype.itemsize
        return length + unit if is_padded and length % (2 * unit) == 0 else length

    return scheduling.tile_strides(slot, is_column_major, pitch)


def _allocate(memory: MemoryLayout, spans: Mapping[Slot, range]) -> None:
    def size(slot: Slot) -> int:
        unit = ACCESS_BYTES // slot.dtype.itemsize
        pairs = zip(memory.strides[slot], slot.capacity, strict=True)
        stages = slot.stages if isinstance(slot, RingBuffer) else 1
        return -(-max(1, *map(math.prod, pairs)) // unit) * unit * stages

    for slot, place in scheduling.place_tiles(spans, size, arena_of):
        memory.places[slot] = place
        memory.arenas[arena_of(slot)] = max(memory.arenas.get(arena_of(slot), 0), place.stop)


def _column_major_operands(threads: ThreadAssignment) -> set[Slot]:
    """Tensor cores read an operand in either order, so it lies in the order that it is written."""
    operands = {
        slot.storage
        for leaf in threads.layouts
        if isinstance(leaf, Contraction) and thread_layout.matrix_instruction(leaf, threads.target)
        for slot in (leaf.left, leaf.right)
    }
    found = set()
    for leaf, layout in threads.layouts.items():
        for place in elements_written(leaf):
            if (slot := place.memory.storage) in operands:
                down = [along for axis, along in layout.items() if axis is place.indices[0]]
                if isinstance(slot, Slot) and any(x.vector_width > 1 or 0 in x.bits for x in down):
                    found.add(slot)
    return found


def _find_broadcasts(threads: ThreadAssignment) -> set[Nest]:
    """The nests whose scalar results could differ among redundant threads.

    Other programs may be writing an array that those threads read. If they saw different values,
    they could take different branches, and wait at different barriers for ever.
    """
    redundant = list(filter(threads.has_redundant_threads, threads.layouts))
    tainted: set[object] = set()  # the register tiles whose copies may differ

    def may_disagree(leaf: Leaf) -> bool:
        read = {x.memory.storage for x in elements_read(leaf.roots())}
        is_changing = any(isinstance(x, ArrayBinding) and x.buffer.is_written for x in read)
        return is_changing or bool(read & tainted) or (isinstance(leaf, Nest) and leaf.is_atomic)

    found: set[Leaf] = set()
    while fresh := [leaf for leaf in redundant if leaf not in found and may_disagree(leaf)]:
        found.update(fresh)
        written = (x for leaf in fresh for x in elements_written(leaf))
        tainted |= {x.memory.storage for x in written} & threads.registers.keys()
    nests = (leaf for leaf in found if isinstance(leaf, Nest))
    return {nest for nest in nests if any(isinstance(place, nodes.Var) for place in nest.targets())}


def _combines_across_subgroups(threads: ThreadAssignment) -> bool:
    """Whether a reduction may need more than shuffles. Any fold or scan is assumed to."""
    if threads.is_program_per_thread:
        return False
    lane_bits = threads.target.subgroup_size.bit_length() - 1
    for leaf, layout in threads.layouts.items():
        reduced = leaf.reduced if isinstance(leaf, Nest) else ()
        bits = thread_layout.bits_of(layout[axis] for axis in reduced)
        if scheduling.has_inner_loop(leaf.roots()) or any(bit >= lane_bits for bit in bits):
            return True
    return False
