"""Chooses the outputs that are written with streaming (non-temporal) stores.

An ordinary store first reads its line from memory, and then takes room in the cache. For an output
that the cache cannot keep, both are wasted.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from shark_tk.compiler.codegen.common.scheduling import (
    elements_read,
    elements_written,
    leaves_of,
)
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.codegen.cpu.vectorization import Vectorizer, stride_along
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import Apply, ArrayBinding, Element, Memory, Node, Read, Var
from shark_tk.compiler.loop_ir.statements import LoopProgram, Nest, effects_of
from shark_tk.ir import dtypes

PIECE_BYTES = 16  # of one streaming store, and its alignment. NumPy aligns arrays no further.
_MIN_ROW_BYTES = 2048  # the lines at a row's ends are written in parts, which is slow
_CACHE_SHARE = 2 / 3  # other data needs the rest
_SMALL_SHARE = 1 / 8  # an output of less than this gains too little to be worth its reader's misses


def streamed_outputs(
    loop_ir: LoopProgram, layout: ScratchLayout, programs: Node
) -> dict[Memory, Node]:
    """The arrays that may be streamed, each with the condition under which it is.

    The inputs have the first claim on the cache. The outputs follow from last to first, as the last
    to be stored is the likeliest to be read next. One is streamed if those ahead fill the cache.
    """
    cache = layout.target.last_level_cache_bytes
    if not cache or layout.products:
        return {}
    nests = [x for x in leaves_of(loop_ir) if isinstance(x, Nest)]
    reads = _by_array([x for nest in nests for x in elements_read(nest.roots())])
    writes = _by_array([x for nest in reversed(nests) for x in elements_written(nest)])
    traffic = functools.partial(_traffic, loop_ir, programs)
    ahead, streamed = indices.add(*map(traffic, reads.values())), dict[Memory, Node]()
    vectorizer, read = layout.vectorizer(), effects_of(*loop_ir.body).reads
    for array, elements in writes.items():
        if array in read:
            continue
        own = traffic(elements)
        stores = [(nest, x) for nest in nests for x in elements_written(nest) if x.memory is array]
        rows = [_row_bytes(nest, x, layout, vectorizer) for nest, x in stores]
        least = [(own, cache * _SMALL_SHARE), *((x, _MIN_ROW_BYTES) for x in rows)]
        if all(_is_known_at_launch(x, loop_ir) and not _is_below(x, limit) for x, limit in least):
            least.append((indices.maximum(own, ahead), cache * _CACHE_SHARE))
            tests = [*itertools.starmap(_at_least, least), *map(_has_whole_pieces, rows)]
            streamed[array] = indices.all_of(dict.fromkeys(tests))
        ahead = indices.add(ahead, own)
    return streamed


def _by_array(elements: Sequence[Element]) -> dict[ArrayBinding, list[Element]]:
    found: dict[ArrayBinding, list[Element]] = {}
    for element in elements:
        if isinstance(element.memory, ArrayBinding):
            found.setdefault(element.memory, []).append(element)
    return found


def _traffic(loop_ir: LoopProgram, programs: Node, elements: Sequence[Element]) -> Node:
    """Roughly how many of an array's bytes the grid touches. A loop counts as one iteration."""
    array, tile = elements[0].memory, indices.add(0)
    assert isinstance(array, ArrayBinding)
    for axes in dict.fromkeys(indices.add(*x.indices).axes for x in elements):
        extents = [axis.extent for axis in sorted(axes, key=lambda axis: axis.serial)]
        known = (x for x in extents if _is_known_at_launch(x, loop_ir))
        tile = indices.maximum(tile, functools.reduce(indices.mul, known, indices.add(1)))
    size = functools.reduce(indices.mul, array.extents, indices.add(1))
    return indices.mul(indices.minimum(size, indices.mul(tile, programs)), array.dtype.itemsize)


def _row_bytes(nest: Nest, element: Element, layout: ScratchLayout, vectorizer: Vectorizer) -> Node:
    """How many consecutive bytes a store covers with whole pieces, or 0 if it leaves gaps."""
    axis, size = vectorizer.for_nest(nest).axis, element.memory.dtype.itemsize
    if axis is None or vectorizer.transposition(nest):
        return indices.ZERO
    column = element.indices[-1]
    is_row = stride_along(layout.address(element), axis) == 1
    is_aligned = indices.terms(column)[1] * size % PIECE_BYTES == 0
    # Any other guard, such as a stencil's or a mask, would split the row at some other column.
    accesses = [element, *elements_read(nest.roots())]
    guards = (guard for x in accesses for guard in x.guards if axis in guard.axes)
    is_whole = all(_is_bounds_check(x, (axis, column)) for x in guards)
    return indices.mul(axis.extent, size * (is_row and is_aligned and is_whole))


def _is_bounds_check(guard: Node, of: Sequence[Node]) -> bool:
    return isinstance(guard, Apply) and guard.name == "in_range" and guard.args[0] in of


def _is_known_at_launch(node: Node, loop_ir: LoopProgram) -> bool:
    leaves = (x for x in nodes.walk([node]) if isinstance(x, Var | Read))
    return not node.axes and all(x in loop_ir.symbols.values() for x in leaves)


def _is_below(size: Node, limit: float) -> bool:
    known = nodes.static_value(size)
    return known is not None and known < limit


def _at_least(size: Node, limit: float) -> Node:
    return nodes.apply("ge", dtypes.bool, size, nodes.const(int(limit)))


def _has_whole_pieces(size: Node) -> Node:
    return nodes.apply("eq", dtypes.bool, indices.divide(size, PIECE_BYTES)[1], indices.ZERO)
