"""Lays out the materialised tiles in scratch: their offsets, and which axis of each is contiguous.

That also settles whether products run transposed. Attention's do, so that its row maxima and sums
need no step across the lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from shark_tk import limits
from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import elements_read
from shark_tk.compiler.codegen.cpu.vectorization import Vectorizer
from shark_tk.compiler.loop_ir import indices
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Element, Node, Slot
from shark_tk.compiler.loop_ir.statements import Contraction, LoopProgram, Nest, Statement
from shark_tk.compiler.loop_ir.storage import lifetimes
from shark_tk.errors import LimitError
from shark_tk.ir.dtypes import DType
from shark_tk.targets.cpu import CpuTarget

_ASSUMED_ITERATIONS = 8  # of each loop, when costs are compared
_INTEGER_STEP_COST = 3  # of a multiply and an add

_Item = TypeVar("_Item")
_Weighted: TypeAlias = tuple[Statement, int]  # a nest or product, and a guess at how often it runs


class Panels(NamedTuple):
    """A matrix that is cut along its contiguous `axis` into panels, each one block of memory."""

    axis: int
    width: int
    size: int  # the elements from one panel to the next


class ScratchLayout:
    """The address of each element. With `is_transposed`, matrices are column-major by default."""

    def __init__(self, target: CpuTarget, products: list[Contraction], is_transposed: bool) -> None:
        self.target, self.products, self.is_transposed = target, products, is_transposed
        self.in_other_order: set[Slot] = set()  # the matrices that do not follow that default
        self.arenas: dict[DType, int] = {}  # the elements of scratch for each dtype
        self.panels: dict[Slot, Panels] = {}
        self.offsets: dict[Slot, int] = {}  # in elements, within the dtype's arena
        # Products read and write these slots in whole vectors, with no masks.
        self.unmasked = {x.result.memory.storage for x in products}
        self.unmasked.update(self.operands(x)[1].storage for x in products)

    @property
    def scratch_bytes(self) -> int:
        return sum(count * dtype.itemsize for dtype, count in self.arenas.items())

    def oriented(self, pair: Sequence[_Item]) -> tuple[_Item, _Item]:
        """Takes a pair for rows and columns from the loop IR's order to the micro-kernel's."""
        rows, columns = pair
        return (columns, rows) if self.is_transposed else (rows, columns)

    def operands(self, product: Contraction) -> tuple[Slot, Slot]:
        """The operand that is broadcast element by element, then the one loaded in vectors."""
        return self.oriented((product.left, product.right))

    def vectorizer(self) -> Vectorizer:
        return Vectorizer(self.target, self.address_in_panel)

    def lanes(self, dtype: DType) -> int:
        """The elements in one vector register."""
        return self.target.vector_bytes // dtype.itemsize

    def cache_line(self, dtype: DType) -> int:
        """The elements in one cache line."""
        return self.target.cache_line_bytes // dtype.itemsize

    def micro_tile_width(self, dtype: DType) -> int:
        """The most columns of a product that are in registers at once, and a panel's width."""
        return self.target.registers // 8 * self.lanes(dtype)

    def address(self, element: Element) -> Node:
        """In elements, from the start of the array or of the dtype's scratch."""
        address, storage = self.address_in_panel(element), element.memory.storage
        if not isinstance(storage, Slot) or not (panels := self.panels.get(storage)):
            return address
        panel, _ = indices.divide(element.indices[panels.axis], panels.width)
        return indices.add(address, indices.mul(panel, panels.size - panels.width))

    def address_in_panel(self, element: Element) -> Node:
        """The address without the jumps from one panel to the next."""
        memory = element.memory.storage
        if isinstance(memory, ArrayBinding):
            return indices.address_in(memory, element.indices)
        parts = zip(element.indices, self.strides(memory), strict=True)
        return indices.weighted_sum([*parts, (self.offsets.get(memory, 0), 1)])

    def strides(self, slot: Slot) -> list[int]:
        is_column_major = self.is_transposed != (slot in self.in_other_order)
        return scheduling.tile_strides(slot, is_column_major, lambda x: self._pitch(slot, x))

    def has_dense_rows(self, slot: Slot) -> bool:
        """Whether each row along the last dim starts where the one before it ends."""
        storage = slot.storage
        return storage not in self.panels and self.strides(storage)[-2:] == [slot.capacity[-1], 1]

    def _pitch(self, slot: Slot, length: int) -> int:
        """The distance from one row to the next, for rows of this length."""
        if slot in self.panels:
            return self.panels[slot].width
        if slot in self.unmasked:
            length = _round_up(length, self.lanes(slot.dtype))
        # Rows a power of two apart would all fall in the same few cache sets.
        would_conflict = length * slot.dtype.itemsize % 512 == 0
        return length + self.cache_line(slot.dtype) if would_conflict else length

    def allocate(self, loop_ir: LoopProgram) -> None:
        """Gives each slot its offset, in an arena for each dtype."""
        spans = lifetimes(loop_ir)
        for slot, place in scheduling.place_tiles(spans, self.size, lambda x: x.dtype):
            self.offsets[slot] = place.start
            end = place.stop + self.slack(slot.dtype)
            self.arenas[slot.dtype] = max(self.arenas.get(slot.dtype, 0), end)
            if self.scratch_bytes > limits.SCRATCH_BYTES:
                raise _too_large(slot, self.scratch_bytes)

    def reserve(self, slot: Slot) -> None:
        """Gives a slot room of its own, after the others."""
        self.offsets[slot] = start = self.arenas.get(slot.dtype, 0)
        self.arenas[slot.dtype] = start + self.size(slot) + self.slack(slot.dtype)

    def slack(self, dtype: DType) -> int:
        """An arena's two extra lines: to align its start, and for a vector in the last row."""
        return 2 * self.cache_line(dtype)

    def size(self, slot: Slot) -> int:
        """In elements, and in whole cache lines."""
        extent = max(map(math.prod, zip(self.strides(slot), slot.capacity, strict=True)))
        if panels := self.panels.get(slot):
            extent = panels.size * math.ceil(slot.capacity[panels.axis] / panels.width)
        return _round_up(max(extent, 1), self.cache_line(slot.dtype))


def choose_layout(loop_ir: LoopProgram, target: CpuTarget) -> ScratchLayout:
    """The cheaper of the plain and the transposed layout. Raises LimitError if it is too large."""
    weighted = list(_weighted(loop_ir.body, 1))
    products = [statement for statement, _ in weighted if isinstance(statement, Contraction)]
    layout = ScratchLayout(target, products, is_transposed=False)
    if products:
        options = layout, ScratchLayout(target, products, is_transposed=True)
        for option in options:
            _orient_broadcast_operands(option, weighted)
        layout = min(options, key=lambda option: _cost(option, weighted))
        _pack_in_panels(layout)
    layout.allocate(loop_ir)
    return layout


def estimated_cost(loop_ir: LoopProgram, layout: ScratchLayout) -> float:
    """A rough count of one program's instructions."""
    return _cost(layout, list(_weighted(loop_ir.body, 1)))


def _orient_broadcast_operands(layout: ScratchLayout, weighted: Sequence[_Weighted]) -> None:
    """An operand that is read one element at a time may lie whichever way suits its source."""
    users: dict[object, list[_Weighted]] = {}
    for statement, weight in weighted:
        effects = st.effects_of(statement)
        for memory in {*effects.reads, *effects.writes} if isinstance(statement, Nest) else ():
            users.setdefault(memory, []).append((statement, weight))
    for slot in dict.fromkeys(layout.operands(product)[0].storage for product in layout.products):
        if slot not in layout.unmasked:
            before = _cost(layout, users.get(slot, ()))
            layout.in_other_order.add(slot)
            if _cost(layout, users.get(slot, ())) >= before:
                layout.in_other_order.remove(slot)


def _pack_in_panels(layout: ScratchLayout) -> None:
    """Cuts up wide vector operands, so that the micro-kernel reads consecutive addresses."""
    # Products reach their other matrices by plain strides, which panels do not have.
    strided = {x.result.memory.storage for x in layout.products}
    strided.update(layout.operands(x)[0].storage for x in layout.products)
    strided.update(x.memory.storage for x in elements_read(p.start for p in layout.products))
    for product in layout.products:
        slot, axis = layout.operands(product)[1].storage, 0 if layout.is_transposed else 1
        width = layout.micro_tile_width(slot.dtype)
        if slot not in strided and slot.capacity[axis] > width:
            # Without the extra line, the pieces of a row would all be packed into one cache set.
            size = width * slot.capacity[1 - axis] + layout.cache_line(slot.dtype)
            layout.panels[slot] = Panels(axis, width, size)


def _weighted(block: Sequence[Statement], weight: int) -> Iterator[_Weighted]:
    for statement in block:
        if not statement.blocks():
            yield statement, weight
        repeats = _ASSUMED_ITERATIONS if isinstance(statement, st.LoopStatement) else 1
        for nested in statement.blocks():
            yield from _weighted(nested, weight * repeats)


def _cost(layout: ScratchLayout, weighted: Sequence[_Weighted]) -> float:
    vectorizer, total = layout.vectorizer(), 0.0
    for statement, weight in weighted:
        if isinstance(statement, Nest):
            total += weight * vectorizer.cost(statement)
        elif isinstance(statement, Contraction):
            (rows, depth), (_, columns) = statement.left.capacity, statement.right.capacity
            rows, columns = layout.oriented((rows, columns))
            steps = depth * rows * math.ceil(columns / layout.lanes(statement.left.dtype))
            is_fused = statement.packed or statement.left.dtype.is_float
            total += weight * steps * (1 if is_fused else _INTEGER_STEP_COST)
    return total


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _too_large(slot: Slot, total: int) -> LimitError:
    return LimitError(
        f"this tile, {slot.dtype}{list(slot.capacity)}, must be held in scratch, which brings the "
        f"kernel's to {total / 2**20:,.0f} MiB. The limit is {limits.SCRATCH_BYTES >> 20} MiB. Use "
        "smaller tiles, and loop over them.",
        slot.location,
    )
