"""Chooses what nests and products prefetch.

The hardware's prefetcher stops at each page, and knows nothing of what the next loop will read.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import elements_read, elements_written
from shark_tk.compiler.codegen.cpu import schedule as sch
from shark_tk.compiler.codegen.cpu import vectorization
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Node, Var
from shark_tk.compiler.loop_ir.statements import (
    Branch,
    ForLoop,
    LoopProgram,
    Nest,
    Statement,
    effects_of,
    flattened,
    innermost_loops,
)
from shark_tk.ir import dtypes
from shark_tk.targets.cpu import CpuTarget

# For nests.
_MAX_PREFETCHES = 6
_BYTES_AHEAD = 2048
_FAR_BYTES_AHEAD = 6 << 10  # to be ahead of a strong prefetcher
_MAX_FAR_ROWS = 3  # more would crowd the first-level cache
_ROWS_AHEAD = 4
_CACHED_BYTES = 256 << 10  # a few such arrays fit in a second-level cache
_LONG_ROW = 512  # elements
_SHORT_ROW_BYTES = 8 << 10
_HEAVY_WEIGHT = 12  # a loop that computes this much leaves the memory system idle

# For products.
_MAX_LINES = 24  # of one row. The hardware's prefetcher follows a longer row.
_OPERAND_BYTES_AHEAD = 4096

_Matrix = tuple[Element, Axis, Axis]  # with the axis that counts its rows, and the contiguous one


class Prefetcher:
    """Chooses each nest's prefetches. A nest does not prefetch what an earlier one has read."""

    def __init__(self, loop_ir: LoopProgram, grid: sch.GridSchedule, target: CpuTarget) -> None:
        self._has_narrow_loads, self._program_ids = not target.has_avx512, loop_ir.program_ids
        self._has_only_avx2, self._line_bytes = target.has_only_avx2, target.cache_line_bytes
        self._is_strong = target.has_strong_prefetcher
        self._program_id = loop_ir.program_ids[grid.order[0]]
        # With narrow loads even a light pass is bound by its instructions, prefetches included.
        least_weight = 0 if self._has_narrow_loads else _HEAVY_WEIGHT
        self._while_busy = _while_busy(loop_ir.body, self._program_id, least_weight)
        self._first_reader: dict[Element, Nest] = {}
        self._loops = innermost_loops(loop_ir.body)
        for statement in flattened(loop_ir.body):
            if isinstance(statement, ForLoop) and statement.bounds[2] is indices.ONE:
                self._while_busy |= _while_busy(statement.body, statement.counter, least_weight)
            if isinstance(statement, Nest):
                for element in elements_read(statement.roots()):
                    self._first_reader.setdefault(element, statement)

    def for_nest(self, nest: Nest, vector_axis: Axis | None) -> list[sch.RowPrefetch]:
        """Further along the row if rows are long, and else a later row of the tile or the loop."""
        if vector_axis is None:
            return []
        rows = _rows(self._fresh(nest) + elements_written(nest), vector_axis, nest.axes)
        others = [axis for axis in nest.axes if axis is not vector_axis]
        # With narrow loads a stencil is bound by those, and prefetches slow it by a tenth.
        if self._has_narrow_loads and self._is_stencil(rows):
            return []
        rows = [x for x in rows if not any(_trails(x, y, self._program_id) for y in rows)]
        if self._has_narrow_loads:
            rows = [x for x in rows if x not in self._fetched(is_heavy=True)]
        if self._is_left_to_hardware(nest, vector_axis):
            found = []
        elif _is_long(vector_axis):
            rows = [x for x in rows if len(_terms(x)) > 1]  # one that all programs share is cached
            ahead = self._bytes_ahead(nest, rows)
            found = [
                sch.RowPrefetch(x, vector_axis, ahead // x.memory.dtype.itemsize) for x in rows
            ]
        elif not others and nest in self._loops:
            found = list(_later_iteration(rows, self._loops[nest]))
        else:
            tiles = [x for x in rows if len(others) == 1 and others[0] in _terms(x)]
            found = [sch.RowPrefetch(x, others[0], _rows_ahead(x, vector_axis)) for x in tiles]
        return [*found, *self._while_busy.get(nest, ())][:_MAX_PREFETCHES]

    def condition(self, nest: Nest, prefetches: Sequence[sch.RowPrefetch]) -> Node:
        """When a nest's prefetches run.

        A light pass fetches for the others only if the row is short. A long one would push the
        current row out of the first-level cache, so each pass then fetches along its own.
        """
        is_large = _has_large_array(nest, prefetches)
        if not (prefetches and self._fetched(is_heavy=False) >= {x.element for x in prefetches}):
            return is_large
        size = indices.mul(nest.axes[0].extent, prefetches[0].element.memory.dtype.itemsize)
        test = "le" if nest in self._while_busy else "gt"
        suits = nodes.apply(test, dtypes.bool, size, nodes.const(_SHORT_ROW_BYTES))
        return indices.all_of([is_large, suits])

    def longest_step(self, nest: Nest, vector_axis: Axis | None) -> int | None:
        """A cache line, for a nest left to the hardware. Four are slower from memory."""
        if not (vector_axis and self._is_left_to_hardware(nest, vector_axis)):
            return None
        return self._line_bytes // min(x.memory.dtype.itemsize for x in elements_written(nest))

    def longest_prefetching_step(
        self, nest: Nest, prefetches: Sequence[sch.RowPrefetch], vector_axis: Axis | None
    ) -> int | None:
        """A cache line, for a nest that maps rows to rows and prefetches along its inputs.

        On Zen 3, two lines in a step make it up to 1.7 times as slow once they come from memory.
        """
        along = [x.element for x in prefetches if x.counter is vector_axis]
        if not self._has_only_avx2 or nest.reduced or set(along) <= set(elements_written(nest)):
            return None
        return self._line_bytes // max(x.memory.dtype.itemsize for x in along)

    def _fresh(self, nest: Nest) -> list[Element]:
        """What the nest is the first to read."""
        return [x for x in elements_read(nest.roots()) if self._first_reader.get(x, nest) is nest]

    def _bytes_ahead(self, nest: Nest, rows: Sequence[Element]) -> int:
        """A nest that only reads shares the distance among its rows. More is a tenth slower."""
        if not (self._is_strong and 0 < len(rows) <= _MAX_FAR_ROWS):
            return _BYTES_AHEAD
        is_storing = not set(rows).isdisjoint(elements_written(nest))
        return _FAR_BYTES_AHEAD if is_storing else _FAR_BYTES_AHEAD // len(rows)

    def _is_left_to_hardware(self, nest: Nest, along: Axis) -> bool:
        """Prefetches slow a light map of long rows by a tenth, where the hardware keeps up.

        It does not keep up with a stencil, and cannot know of a gap between an input's rows.
        """
        if not (self._is_strong and _is_long(along)) or nest.reduced:
            return False
        inputs = _rows(self._fresh(nest), along, nest.axes)
        is_light = _weight(nest) < _HEAVY_WEIGHT and not scheduling.has_inner_loop(nest.roots())
        has_gaps = any(isinstance(x.memory, ArrayBinding) and x.memory.strides for x in inputs)
        is_plain = not (has_gaps or self._is_stencil(inputs))
        return is_light and is_plain and bool(_rows(elements_written(nest), along, nest.axes))

    def _is_stencil(self, rows: Sequence[Element]) -> bool:
        return any(itertools.starmap(_trails, itertools.product(rows, rows, self._program_ids)))

    def _fetched(self, *, is_heavy: bool) -> set[Element]:
        """The rows that heavy passes fetch for others, or those that light ones do."""
        passes = (x for x in self._while_busy if (_weight(x) >= _HEAVY_WEIGHT) == is_heavy)
        return {x.element for nest in passes for x in self._while_busy[nest]}


def _has_large_array(nest: Nest, prefetches: Iterable[sch.RowPrefetch]) -> Node:
    """Small arrays tend to be cached, and prefetches then cost a tenth.

    A nest that stores no row also prefetches from smaller ones, such as a model's cold weights.
    """
    arrays = dict.fromkeys(x.element.memory for x in prefetches)
    sizes = [
        functools.reduce(indices.mul, x.extents, indices.add(x.dtype.itemsize))
        for x in arrays
        if isinstance(x, ArrayBinding)
    ]
    stores = (x for x in elements_written(nest) if isinstance(x.memory, ArrayBinding))
    limit = _CACHED_BYTES if any(stores) and not nest.reduced else _CACHED_BYTES // 8
    largest = functools.reduce(indices.maximum, sizes, indices.add(0))
    return nodes.apply("gt", dtypes.bool, largest, nodes.const(limit))


def _is_long(axis: Axis) -> bool:
    return (nodes.static_value(axis.extent) or _LONG_ROW) >= _LONG_ROW


def _rows_ahead(row: Element, along: Axis) -> int:
    return max(_ROWS_AHEAD, _BYTES_AHEAD // (extent_of(along) * row.memory.dtype.itemsize))


def _later_iteration(rows: Iterable[Element], loop: ForLoop) -> Iterator[sch.RowPrefetch]:
    """The rows that a loop's counter chooses, some iterations on."""
    if step := nodes.static_value(loop.bounds[2]):
        for row in rows:
            if any(loop.counter in indices.terms(x)[0] for x in row.indices[:-1]):
                yield sch.RowPrefetch(row, loop.counter, _ROWS_AHEAD * step)


def _while_busy(
    body: Sequence[Statement], row: Var, least_weight: int
) -> dict[Nest, list[sch.RowPrefetch]]:
    """Extra prefetches for the costliest of several passes along one row, as in a softmax.

    That pass fetches the next row's input, and what later passes will be the first to touch.
    The rows are those of consecutive programs, or of a loop's iterations.
    """
    passes = [x for x in _with_arms(body) if isinstance(x, Nest) and len(x.axes) == 1]
    passes = [x for x in passes if x.axes == passes[0].axes]
    busiest = max((x for x in passes[1:] if x in body), key=_weight, default=None)
    if busiest is None or _weight(busiest) < least_weight:
        return {}
    position, computed = passes.index(busiest), effects_of(*body).writes
    reads = [x for nest in passes[:position] for x in elements_read(nest.roots())]
    later = [x for nest in passes[position + 1 :] for x in elements_read(nest.roots())]
    later = [x for x in later if x not in reads + elements_read(busiest.roots())]
    later += [x for nest in passes[position + 1 :] for x in elements_written(nest)]
    return {
        busiest: [
            sch.RowPrefetch(element, row, distance)
            for elements, distance in ((reads, 1), (later, 0))
            for element in _rows(elements, busiest.axes[0], ())
            if row in _terms(element) and _terms(element).isdisjoint(computed)
        ]
    }


def _with_arms(body: Sequence[Statement]) -> Iterator[Statement]:
    """The statements, each branch followed by those in its arms."""
    for statement in body:
        yield statement
        if isinstance(statement, Branch):
            yield from _with_arms([*itertools.chain(*statement.arms)])


def _rows(elements: Iterable[Element], along: Axis, axes: Collection[Axis]) -> list[Element]:
    """One access for each row of an array that is contiguous along an axis, and not gathered."""
    rows: dict[object, Element] = {}
    for element in elements:
        if isinstance(element.memory, ArrayBinding) and element.indices:
            (*leading, last), terms = element.indices, _terms(element)
            packed = vectorization.repetition_along(last, along)  # as two nibbles are in a byte
            step = packed.quotient if packed and packed.times == 2 else along
            is_row = indices.terms(last)[0].get(step) == 1
            is_row &= element.memory.strides[-1:] in ((), (indices.ONE,))
            is_row &= not any(along in x.axes for x in leading)
            if is_row and all(x is step or x in axes or isinstance(x, Var) for x in terms):
                rows.setdefault((element.memory, *leading, frozenset(terms)), element)
    return list(rows.values())


def _trails(row: Element, other: Element, program_id: Var) -> bool:
    """Whether an earlier program has just touched the row as its `other`, as in a stencil."""
    if row.memory is not other.memory:
        return False
    pairs = [
        (indices.terms(mine)[0].get(program_id, 0), nodes.static_value(indices.sub(theirs, mine)))
        for mine, theirs in zip(row.indices[:-1], other.indices[:-1], strict=True)
    ]
    return any(
        all(gap == factor * programs for factor, gap in pairs) and any(gap for _, gap in pairs)
        for programs in range(1, _ROWS_AHEAD + 1)
    )


def _terms(element: Element) -> set[Node]:
    return {term for index in element.indices for term in indices.terms(index)[0]}


def _weight(nest: Nest) -> int:
    """The arithmetic for one element. A materialised value counts only where it is stored."""
    is_storing = any(isinstance(x.memory, nodes.Slot) for x in elements_written(nest))

    def children(node: Node) -> Sequence[Node]:
        return () if isinstance(node, nodes.ReadOrRecompute) and not is_storing else node.args

    return scheduling.arithmetic_weight(nodes.walk(nest.roots(), children))


def next_operand(
    layout: ScratchLayout, source: sch.OperandSource, count: int
) -> list[sch.MatrixPrefetch]:
    """For a register-blocked GEMM: the whole depth of `count` rows or columns of an operand."""
    found, depth = [], extent_of(source.depth)
    for element, across, along in _operand_matrices(layout, source):
        rows, length = (count, depth) if along is source.depth else (depth, count)
        part, parts, spread = _parts(source, element, along)
        offsets = _row_offsets(layout, element, length * spread)
        found.append(
            sch.MatrixPrefetch(source, element, across, along, range(rows), offsets, part, parts)
        )
    return found


def destination(
    layout: ScratchLayout, store: Nest, axes: Sequence[Axis], rows: int
) -> list[sch.MatrixPrefetch]:
    """For a register-blocked GEMM: a strip of each array that is stored to along its rows."""
    found = []
    for element, across, along in _matrices(layout, elements_written(store), axes):
        if along is axes[1]:
            offsets = _row_offsets(layout, element, extent_of(along))
            found.append(sch.MatrixPrefetch(None, element, across, along, range(rows), offsets))
    return found


def _row_offsets(layout: ScratchLayout, element: Element, length: int) -> list[int]:
    """A row seldom starts where a cache line does, so its last element is in one more."""
    return [*range(0, length, layout.cache_line(element.memory.dtype))[:_MAX_LINES], length - 1]


def later_micro_tile(
    layout: ScratchLayout, source: sch.OperandSource, outer: sch.TiledAxis, inner: sch.TiledAxis
) -> list[sch.MatrixPrefetch]:
    """For a skinny GEMM: the micro-tile that lies some rows beyond the current one."""
    found, axes = [], (outer.axis, inner.axis)
    for element, _, _ in _operand_matrices(layout, source):
        dtype, (part, parts, spread) = element.memory.dtype, _parts(source, element, inner.axis)
        row_bytes = extent_of(inner.axis) * dtype.itemsize * len(parts) * spread
        first = max(outer.step, _OPERAND_BYTES_AHEAD // row_bytes)
        rows = range(first, first + outer.step)
        lines = range(0, inner.step * spread, layout.cache_line(dtype))
        found.append(sch.MatrixPrefetch(source, element, *axes, rows, lines, part, parts))
    return found


def _parts(
    source: sch.OperandSource, element: Element, along: Axis
) -> tuple[Axis | None, range, int]:
    """For an operand of words: their parts' axis, and the rows and the columns that each spans."""
    part = vectorization.part_axis(indices.add(*element.indices), source.depth)
    group = extent_of(part) if part else 1
    return (part, range(1), group) if along is source.depth else (part, range(group), 1)


def _operand_matrices(layout: ScratchLayout, source: sch.OperandSource) -> Iterator[_Matrix]:
    return _matrices(layout, elements_read([source.value]), (source.axis, source.depth))


def _matrices(
    layout: ScratchLayout, elements: Iterable[Element], axes: Sequence[Axis]
) -> Iterator[_Matrix]:
    """The accesses that move along both axes, and are contiguous along one."""
    for element in elements:
        address = layout.address(element)
        strides = [vectorization.stride_along(address, x) for x in axes]
        if 1 in strides and 0 not in strides and not elements_read([address]):
            across, along = axes if strides[1] == 1 else axes[::-1]
            yield element, across, along


def extent_of(axis: Axis) -> int:
    """The length of one of a product's axes, which is always a constant."""
    return nodes.static_value(axis.extent) or 1
