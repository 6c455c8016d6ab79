"""Chooses a workgroup's size, each statement's thread layout, and the tiles that stay in registers.

A thread layout gives each axis of a statement some bits of the thread id, and at most one axis a
vector width too. Threads that differ only in bits that no axis has are *redundant*: they compute
the same values, and only the first of them stores.

A tile stays in registers if every access finds each element in the thread that wrote it. So
layouts are propagated from statements to tiles and on to other statements, starting at products.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import Leaf, elements_read, elements_written, find
from shark_tk.compiler.codegen.gpu.epilogues import CoalescingBuffer
from shark_tk.compiler.codegen.gpu.transposed_views import TransposedView
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Fold, Node, Slot
from shark_tk.compiler.loop_ir.statements import Assign, Contraction, LoopProgram, Nest, flattened
from shark_tk.targets.gpu import MMA_SYNC, GpuTarget, MatrixInstruction

ACCESS_BYTES = 16  # the widest load or store
MOST_RESULTS = 128  # the elements of a product's result that fit in a thread's registers

_MOST_THREADS, _FEWEST_THREADS = 256, 32
_ELEMENTS_PER_THREAD, _RESULTS_PER_THREAD = 4, 16  # what to aim for, in a nest and in a product
_COALESCED_BITS = 5  # 32 adjacent threads coalesce fully. More do better on other rows.
_SECTOR_BITS = 3  # 8 adjacent threads fill a sector, on the side of a transpose that has no vectors
_COLUMN_BITS = 4  # with vectors of 4, a warp then reads two rows of the left and 64 columns
# A body that costs more additions than this gains nothing from vectors, and its code would grow.
_MOST_VECTORIZED_WEIGHT = 300
# To save a barrier, redundant threads each keep a copy of a small tile, if their part is this few.
_SMALL_TILE, _MOST_COPIED = 1024, 16


class AxisLayout(NamedTuple):
    """How the threads share one axis.

    In iteration k, a thread takes `vector_width` elements from
    `k * stride + vector_width * coordinate`.
    """

    bits: tuple[int, ...] = ()  # the bits of the thread id that make its coordinate, lowest first
    vector_width: int = 1

    @property
    def stride(self) -> int:
        return self.vector_width << len(self.bits)

    def iterations(self, extent: int) -> int:
        return -(-extent // self.stride)


ThreadLayout: TypeAlias = dict[Axis, AxisLayout]  # of a statement or a fold
TileLayout: TypeAlias = tuple[AxisLayout, ...]  # one for each of a tile's dims


@dataclass
class ThreadAssignment:
    """Which thread computes each element, and which tiles therefore never leave registers."""

    target: GpuTarget
    thread_count: int
    is_program_per_thread: bool  # with no tile to share, each thread runs a program of its own
    layouts: dict[Leaf, ThreadLayout] = field(default_factory=dict)
    # The layout that each tile passes on: that of the first statement to give it one.
    preferred: dict[Slot, TileLayout] = field(default_factory=dict)
    registers: dict[Slot, TileLayout] = field(default_factory=dict)

    @property
    def bits(self) -> range:
        """The bits of the thread id that tell a program's threads apart."""
        return range(0 if self.is_program_per_thread else self.thread_count.bit_length() - 1)

    def tile_layout(self, element: Element, leaf: Leaf) -> TileLayout | None:
        """The layout in which a statement accesses a tile, or None unless it is elementwise."""
        axes = _own_axes(element, leaf)
        if axes is None:
            return None
        return tuple(self.layouts[leaf][axis] if axis else AxisLayout() for axis in axes)

    def has_redundant_threads(self, leaf: Leaf) -> bool:
        return bits_of(self.layouts[leaf].values()) != list(self.bits)


def bits_of(layouts: Iterable[AxisLayout]) -> list[int]:
    return sorted(bit for layout in layouts for bit in layout.bits)


def vectors_per_thread(slot: Slot, layout: TileLayout) -> tuple[int, int]:
    """How many vectors of a tile each thread has, and their width."""
    count = math.prod(x.iterations(size) for x, size in zip(layout, slot.capacity, strict=True))
    return count, math.prod(x.vector_width for x in layout)


def without_vectors(layout: ThreadLayout) -> ThreadLayout:
    return {axis: AxisLayout(along.bits) for axis, along in layout.items()}


def is_divergent(fold: Fold) -> bool:
    """Whether threads may differ in how many terms they fold."""
    return any(axis.extent.axes for axis in fold.over)


def matrix_instruction(product: Contraction, target: GpuTarget) -> MatrixInstruction | None:
    """The product's tensor-core instruction. Lowering has widened operands that cannot use one."""
    return target.tensor_core_instructions.get(product.left.dtype.name)


def assign_threads(loop_ir: LoopProgram, target: GpuTarget) -> ThreadAssignment:
    """Makes all of this module's choices for a program."""
    threads = ThreadAssignment(target, choose_thread_count(loop_ir, target), not _extents(loop_ir))
    propagation = _LayoutPropagation(threads, scheduling.leaves_of(loop_ir))
    propagation.choose_layouts()
    threads.registers = propagation.register_tiles()
    return threads


# The workgroup's size.


def choose_thread_count(loop_ir: LoopProgram, target: GpuTarget) -> int:
    """A power of two that suits the largest product, or else the largest nest."""
    leaves, extents = scheduling.leaves_of(loop_ir), _extents(loop_ir)
    products = [leaf for leaf in leaves if isinstance(leaf, Contraction)]
    wanted: float = _MOST_THREADS
    if products:
        wanted = max(_threads_for_product(product, target) for product in products)
    elif extents and None not in map(nodes.static_value, extents):
        spaces = [x.axes for x in leaves] + [(*x.axes, *x.over) for x in _folds(loop_ir)]
        sizes = [math.prod(nodes.static_value(x.extent) or 0 for x in axes) for axes in spaces]
        wanted = max(sizes) / _ELEMENTS_PER_THREAD
    count = min(max(math.ceil(wanted), _FEWEST_THREADS, target.subgroup_size), _MOST_THREADS)
    return min(1 << (count - 1).bit_length(), 1 << target.max_threads.bit_length() - 1)


def _threads_for_product(product: Contraction, target: GpuTarget) -> float:
    """The larger a thread's block, the fewer operands it reads for each multiplication."""
    results = product.left.capacity[0] * product.right.capacity[1]
    if not (instruction := matrix_instruction(product, target)):
        return results / _RESULTS_PER_THREAD
    lanes = 1 << len(bits_of(fragment_layout(instruction)))
    # Four subgroups, or more once a thread's registers are full.
    return max(lanes, min(results / (2 * _RESULTS_PER_THREAD), 4 * lanes), results / MOST_RESULTS)


def _folds(loop_ir: LoopProgram) -> list[Fold]:
    return find(Fold, (root for statement in flattened(loop_ir.body) for root in statement.roots()))


def _extents(loop_ir: LoopProgram) -> list[Node]:
    """The extent of every axis that threads could share."""
    spaces = [x.axes for x in scheduling.leaves_of(loop_ir)] + [x.over for x in _folds(loop_ir)]
    return [axis.extent for axes in spaces for axis in axes]


# The layout of one product.


def fragment_layout(instruction: MatrixInstruction) -> tuple[AxisLayout, AxisLayout]:
    """How one subgroup holds the rows and columns of the instruction's result."""
    columns = AxisLayout(instruction.column_bits, instruction.vector_width)
    return AxisLayout(instruction.row_bits), columns


def _product_layout(
    product: Contraction, target: GpuTarget, bits: Sequence[int], *, keeps_rows_whole: bool
) -> TileLayout:
    """With `keeps_rows_whole`, a row stays in one subgroup if it can, where it reduces cheaply."""
    rows, columns = product.left.capacity[0], product.right.capacity[1]
    if not (instruction := matrix_instruction(product, target)):
        width = math.gcd(columns, 4)
        across = (columns // width - 1).bit_length()
        down = min((rows - 1).bit_length(), len(bits) - min(across, _COLUMN_BITS))
        across = min(across, len(bits) - down)
        row_bits, column_bits = tuple(bits[across : across + down]), tuple(bits[:across])
        return AxisLayout(row_bits), AxisLayout(column_bits, width)
    layout = list(fragment_layout(instruction))
    fragments = [rows // instruction.size, columns // instruction.size]
    for bit in bits[len(bits_of(layout)) :]:
        # Halving the longer side leaves each subgroup the fewest operands to read.
        sides = [side for side in (0, 1) if fragments[side] % 2 == 0]
        if sides:
            side = sides[0] if keeps_rows_whole else max(sides, key=fragments.__getitem__)
            fragments[side] //= 2
            layout[side] = layout[side]._replace(bits=(*layout[side].bits, bit))
    return tuple(layout)


# The layout of one nest or fold.


def coalesced_layout(
    target: GpuTarget,
    bits: Sequence[int],
    axes: Sequence[Axis],
    roots: Sequence[Node],
    written: Sequence[Element] = (),
) -> ThreadLayout:
    """A layout in which adjacent threads take adjacent elements of the arrays that are accessed."""
    folds = (x for x in find(Fold, roots) if x.monoid.commutes and not is_divergent(x))
    fold_axes = [axis for fold in folds for axis in fold.over]
    scores: Counter[Axis] = Counter()
    itemsizes: dict[Axis, int] = {}
    for element in (*written, *elements_read(roots)):
        along = _contiguous_axis(element)
        if along is not None and along in (*axes, *fold_axes):
            varying = frozenset().union(*(index.axes for index in element.indices))
            scores[along] += 4 ** len(varying) * (1 + (element in written))
            itemsizes[along] = max(itemsizes.get(along, 1), element.memory.dtype.itemsize)
    order = sorted(axes, key=lambda axis: (-scores[axis], -axes.index(axis)))
    fastest = max([*order, *fold_axes], key=scores.__getitem__, default=None)
    if fastest is None:
        return {}
    if fastest not in axes:  # an inner fold reads along it, so the lowest bits are left for that
        layout = _share_bits(bits, [fastest, *order], 1, is_transpose=False)
        return {axis: layout[axis] for axis in axes}
    width, weight = 1, scheduling.arithmetic_weight(nodes.walk(roots))
    if fastest in itemsizes and _can_vectorize(roots) and weight <= _MOST_VECTORIZED_WEIGHT:
        width = min(ACCESS_BYTES // itemsizes[fastest], target.max_vector_width)
        width = math.gcd(width, nodes.static_value(fastest.extent) or 0)
        other_bits = sum(_bits_needed(axis, 1) for axis in axes if axis is not fastest)
        while width > 1 and other_bits + _bits_needed(fastest, width) < len(bits):
            width //= 2  # or some threads would have nothing to do
    is_transpose = len(order) > 1 and scores[order[1]] >= 4 ** len(axes)
    return _share_bits(bits, order, width, is_transpose=is_transpose)


def _across_banks(layout: ThreadLayout, elements: Sequence[Element]) -> ThreadLayout:
    """Spreads short rows of a padded tile, so that the eight threads of one pass share no bank.

    Rows lie an odd number of vectors apart. If each has n threads, a pass must take every nth row.
    """
    size = max(x.memory.dtype.itemsize for x in elements if isinstance(x.memory, Slot))
    wide = [axis for axis, along in layout.items() if along.vector_width * size == ACCESS_BYTES]
    if len(layout) != 2 or not wide:
        return layout
    (rows,) = layout.keys() - wide
    bits, near = layout[rows].bits, sum(bit < _SECTOR_BITS for bit in layout[rows].bits)
    return layout | {
        rows: AxisLayout((*bits[near:_SECTOR_BITS], *bits[:near], *bits[_SECTOR_BITS:]))
    }


def _contiguous_axis(element: Element) -> Axis | None:
    """The axis along which an access steps through an array's adjacent elements."""
    if not isinstance(element.memory, ArrayBinding):
        return None
    dim = indices.unit_dim(element.memory)
    factors = {} if dim is None else indices.terms(element.indices[dim])[0]
    strides = {term: abs(factor) for term, factor in factors.items() if isinstance(term, Axis)}
    return min(strides, key=strides.__getitem__, default=None)


def _share_bits(
    bits: Sequence[int], order: Sequence[Axis], width: int, *, is_transpose: bool
) -> ThreadLayout:
    """Gives the first axis enough bits to coalesce, then the others theirs, then it the rest.

    In a transpose, the second axis is contiguous in another array, and takes the lowest bits.
    """
    needs = {axis: _bits_needed(axis, width if axis is order[0] else 1) for axis in order}
    reserved = min(needs[order[1]], _SECTOR_BITS, len(bits)) if is_transpose else 0
    counts = dict.fromkeys(order, 0)
    left = len(bits) - reserved
    for position, axis in enumerate([*order, order[0]]):
        have = counts[axis] + reserved * (position == 1)
        extra = min(needs[axis] - have, left, _COALESCED_BITS if position == 0 else left)
        counts[axis] += extra
        left -= extra
    rest = iter(bits[reserved:])
    given = {axis: tuple(next(rest) for _ in range(counts[axis])) for axis in order}
    if reserved:
        given[order[1]] = (*bits[:reserved], *given[order[1]])
    return {axis: AxisLayout(given[axis], width if axis is order[0] else 1) for axis in order}


def _bits_needed(axis: Axis, width: int) -> int:
    """How many bits would cover the axis in one iteration."""
    extent = nodes.static_value(axis.extent)
    return 64 if extent is None else max(-(-extent // width) - 1, 0).bit_length()


def _can_vectorize(roots: Sequence[Node]) -> bool:
    """A vector's lanes move together, so they cannot scan, or run loops of different lengths."""
    return not find(nodes.InlineScan, roots) and not any(map(is_divergent, find(Fold, roots)))


# Propagation among statements.


class _LayoutPropagation:
    """Fills in an assignment's layouts, so that the users of a tile agree where they can."""

    def __init__(self, threads: ThreadAssignment, leaves: Sequence[Leaf]) -> None:
        self._threads = threads
        self._accesses = {x: elements_written(x) + elements_read(x.roots()) for x in leaves}
        self._nests = [leaf for leaf in leaves if isinstance(leaf, Nest)]
        self._products = [leaf for leaf in leaves if isinstance(leaf, Contraction)]
        # These pass between threads, so they hand on no layout.
        self._exchanged = {slot.storage for x in self._products for slot in (x.left, x.right)}
        written = (x.memory for nest in self._nests for x in elements_written(nest))
        self._exchanged.update(x for x in written if isinstance(x, CoalescingBuffer))
        self._users: dict[object, list[Nest]] = {}
        for nest in self._nests:
            for storage in {element.memory.storage for element in self._accesses[nest]}:
                self._users.setdefault(storage, []).append(nest)

    def choose_layouts(self) -> None:
        threads, target, bits = self._threads, self._threads.target, self._threads.bits
        # Rows stay whole for reductions, and so that one result can be the next left operand.
        is_chained = len(self._products) > 1 or any(nest.reduced for nest in self._nests)
        for product in self._products:
            result = _product_layout(product, target, bits, keeps_rows_whole=is_chained)
            self._set_layout(product, dict(zip(product.axes, result, strict=True)))
        self._propagate(list(threads.preferred))
        for nest in sorted(self._nests, key=self._freedom):
            if nest not in threads.layouts:
                written = elements_written(nest)
                layout = coalesced_layout(target, bits, nest.axes, nest.roots(), written)
                if any(x.memory.storage in self._exchanged for x in self._accesses[nest]):
                    layout = _across_banks(layout, self._accesses[nest])
                self._propagate(self._set_layout(nest, layout))

    def register_tiles(self) -> dict[Slot, TileLayout]:
        """The tiles that are accessed in one layout only."""
        found: dict[Slot, set[TileLayout | None]] = {}
        for leaf, elements in self._accesses.items():
            for element in elements:
                if isinstance(slot := element.memory.storage, Slot):
                    found.setdefault(slot, set()).add(self._threads.tile_layout(element, leaf))
            if isinstance(leaf, Nest) and self._threads.has_redundant_threads(leaf):
                # Only the first of them performs an atomic, and so only it sees the old value.
                for step in leaf.steps:
                    if isinstance(step, Assign) and isinstance(step.old, Element):
                        assert isinstance(step.old.memory, Slot)
                        found[step.old.memory.storage].add(None)
        for product in self._products:
            found[product.left.storage].add(self._left_fragments(product))
            found[product.right.storage].add(None)
        return {slot: x for slot, (x, *others) in found.items() if x is not None and not others}

    def _left_fragments(self, product: Contraction) -> TileLayout | None:
        """The layout in which `mma.sync` takes its left operand. It is that of a result, too."""
        is_mma = matrix_instruction(product, self._threads.target) == MMA_SYNC
        if not is_mma or isinstance(product.left, TransposedView):
            return None
        return self._threads.layouts[product][product.axes[0]], fragment_layout(MMA_SYNC)[1]

    def _freedom(self, nest: Nest) -> tuple[bool, int, bool]:
        """The least free choose first: scans, then nests of many axes, then nests on arrays."""
        touches_array = any(isinstance(x.memory, ArrayBinding) for x in self._accesses[nest])
        return _can_vectorize(nest.roots()), -len(nest.axes), not touches_array

    def _propagate(self, slots: list[Slot]) -> None:
        while slots:
            slot = slots.pop(0)
            for nest in self._users.get(slot, ()):
                if nest not in self._threads.layouts and (layout := self._inherit(nest, slot)):
                    slots += self._set_layout(nest, layout)

    def _inherit(self, nest: Nest, slot: Slot) -> ThreadLayout | None:
        """The layout in which the nest would access the tile as the tile prefers, if any."""
        for element in self._accesses[nest]:
            axes = _own_axes(element, nest) if element.memory.storage is slot else None
            if axes is not None and set(nest.axes) <= set(axes):
                pairs = zip(axes, self._threads.preferred[slot], strict=True)
                layout = {axis: along for axis, along in pairs if axis}
                has_vectors = any(along.vector_width > 1 for along in layout.values())
                return None if has_vectors and not _can_vectorize(nest.roots()) else layout
        return None

    def _set_layout(self, leaf: Leaf, layout: ThreadLayout) -> list[Slot]:
        """Returns the tiles that get their preferred layout from this."""
        threads, new = self._threads, []
        threads.layouts[leaf] = layout
        for element in self._accesses[leaf]:
            slot, tile = element.memory.storage, threads.tile_layout(element, leaf)
            if not isinstance(slot, Slot) or tile is None:
                continue
            if slot in threads.preferred or slot in self._exchanged:
                continue
            has_no_copies = len(bits_of(tile)) == len(threads.bits)
            is_few = math.prod(vectors_per_thread(slot, tile)) <= _MOST_COPIED
            if has_no_copies or is_few or math.prod(slot.capacity) > _SMALL_TILE:
                threads.preferred[slot] = tile
                new.append(slot)
        return new


def _own_axes(element: Element, leaf: Leaf) -> list[Axis | None] | None:
    """The axis that indexes each dim of a tile, if each has one to itself. Unit dims have None."""
    if not isinstance(element.memory, Slot):
        return None
    axes: list[Axis | None] = []
    for index, extent in zip(element.indices, element.memory.extents, strict=True):
        if nodes.static_value(extent) == 1:
            axes.append(None)
        elif isinstance(index, Axis) and index in leaf.axes and index.extent is extent:
            axes.append(index)
        else:
            return None
    used = [axis for axis in axes if axis]
    return axes if len(set(used)) == len(used) else None
