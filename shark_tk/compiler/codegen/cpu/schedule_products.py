"""Schedules matrix products: the forms that each may take, their micro-tiles, and their packing.

Every form is built on one multiply-add of whole registers, or on the dot-product instruction that
narrow_products.py has chosen in its place.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import Leaf, elements_read, elements_written
from shark_tk.compiler.codegen.cpu import prefetch
from shark_tk.compiler.codegen.cpu import schedule as sch
from shark_tk.compiler.codegen.cpu.bounds_inference import DEPTH_MULTIPLE, InferredBounds
from shark_tk.compiler.codegen.cpu.narrow_products import dot_form
from shark_tk.compiler.codegen.cpu.schedule_loops import NestScheduler, tile_axis
from shark_tk.compiler.codegen.cpu.vectorization import is_affine_in, stride_along
from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Immediate, Node, Read, Slot
from shark_tk.ir import dtypes

_LOOK_BACK = 8  # statements, which keeps the search for an operand's source linear

# The register-blocked GEMM.
_MAX_TILE_ROWS = 12
_MAX_IN_PLACE_ROWS = 6  # each takes a register, and all may fall in one cache set
_SMALL_TILE = 12  # registers. Without more unrolling, its loop's own instructions cost a tenth.
_SMALL_TILE_UNROLLING = 4
_PREFETCH_INTERVAL = 32  # steps of the depth
_MAX_START_NODES = 10
_LARGE_OPERAND = 8192  # elements. For fewer, strips and prefetches only lengthen the compile.

# The skinny GEMM by outer products.
_MAX_OUTER_ROWS = 24  # with more rows than this, packing pays
_MAX_OUTER_WORD_ROWS = 8  # of a product of words, which are cheaper to pack
_MIN_OUTER_DEPTH = 4

# The skinny GEMM by inner products, which takes this many rows of each operand at a time. Any more
# of the large operand's might share one cache set.
_SMALL_ROWS, _LARGE_ROWS = 2, 4
_MIN_INNER_VECTORS = 4  # in the depth, to pay for the sum across the lanes

_Sources = dict[Slot, sch.OperandSource]  # by the operand that each fills


def schedule_products(
    loop_ir: st.LoopProgram, nests: NestScheduler
) -> dict[Leaf, sch.StatementSchedule]:
    """A schedule for each product, and for each nest that a product takes over."""
    sources, loops = _operand_sources(loop_ir, nests.bounds), st.innermost_loops(loop_ir.body)
    products: dict[Leaf, sch.StatementSchedule] = {
        x: _ProductScheduler(loop_ir, x, loops.get(x), sources, nests).schedule()
        for x in st.flattened(loop_ir.body)
        if isinstance(x, st.Contraction)
    }
    return products | {source.nest: sch.Omitted.OPERAND_SOURCE for source in sources.values()}


class _ProductScheduler:
    """Rows and columns here are the micro-kernel's, as in `ProductSchedule`."""

    def __init__(
        self,
        loop_ir: st.LoopProgram,
        product: st.Contraction,
        loop: st.ForLoop | None,
        sources: _Sources,
        nests: NestScheduler,
    ) -> None:
        """`loop` is the innermost one round the product."""
        self._loop_ir, self._loop = loop_ir, loop
        self._product, self._nests, self._layout = product, nests, nests.layout
        self._axes, self._limits = self._layout.oriented(product.axes), nests.bounds.limits(product)
        self._shape = [nodes.static_value(axis.extent) or 0 for axis in self._axes]
        self._stops = [self._limits.get(axis, axis.extent) for axis in self._axes]
        self._sources = [sources.get(slot) for slot in self._layout.operands(product)]
        self._lanes, self._depth = self._layout.lanes(product.left.dtype), product.left.capacity[1]

    def schedule(self) -> sch.ProductSchedule:
        forms = list(self._forms())
        dot = dot_form(self._product, self._layout)
        return sch.ProductSchedule(
            self._product, self._axes, self._stops, self._sources, forms, dot
        )

    def _forms(self) -> Iterator[sch.SkinnyGemm | sch.BlockedGemm]:
        """The forms in order of preference, as far as the first that always applies."""
        vectorizer = self._nests.vectorizer
        for dim in (0, 1):
            large = self._sources[1 - dim]
            if large is None or not vectorizer.is_light(large.value):
                continue
            if dim == 0 and vectorizer.needs_no_gather(large.value, large.axis):
                form = self._outer_products(large)
            else:
                form = self._inner_products(dim, large)
            if form:
                yield form
                if self._shape[dim] <= form.limit:
                    return
        yield self._blocked()

    def _may_be_skinny(self, dim: int, limit: int) -> bool:
        """A tall tile is skinny too at run time, if it hangs over the edge of the output."""
        return self._shape[dim] <= limit or self._axes[dim] in self._limits

    def _outer_products(self, large: sch.OperandSource) -> sch.SkinnyGemm | None:
        """The skinny form for a large operand whose array is contiguous along the columns."""
        depth = math.gcd(self._depth, self._layout.target.registers // 4, DEPTH_MULTIPLE)
        columns = math.gcd(self._shape[1], 2 * self._lanes)
        is_tileable = depth >= _MIN_OUTER_DEPTH and columns >= self._lanes
        limit = _MAX_OUTER_WORD_ROWS if self._product.packed else _MAX_OUTER_ROWS
        if not (is_tileable and self._may_be_skinny(0, limit)):
            return None
        packing = [self._nests.schedule(small.nest)] if (small := self._sources[0]) else []
        prologue = [*packing, *self._initialization()]
        elements = elements_read([large.value])
        outer = tile_axis(large.depth, self._product.live[2], depth, elements)
        inner = tile_axis(large.axis, self._stops[1], columns, elements)
        ahead = prefetch.later_micro_tile(self._layout, large, outer, inner)
        return sch.SkinnyGemm("outer products", 0, limit, 1, prologue, large, outer, inner, ahead)

    def _inner_products(self, dim: int, large: sch.OperandSource) -> sch.SkinnyGemm | None:
        """The skinny form for a large operand whose array is contiguous along the depth."""
        lanes, depth = self._lanes, self._depth
        is_ragged = self._shape[dim] % _SMALL_ROWS or self._shape[1 - dim] % _LARGE_ROWS
        is_tileable = not (is_ragged or depth % lanes) and depth >= _MIN_INNER_VECTORS * lanes
        if not (self._sources[dim] and is_tileable and self._may_be_skinny(dim, lanes)):
            return None
        if not self._nests.vectorizer.needs_no_gather(large.value, large.depth):
            return None
        prologue, elements = self._initialization(), elements_read([large.value])
        outer = tile_axis(large.axis, self._stops[1 - dim], _LARGE_ROWS, elements)
        inner = tile_axis(large.depth, self._product.live[2], lanes, elements)
        ahead = prefetch.later_micro_tile(self._layout, large, outer, inner)
        return sch.SkinnyGemm(
            "inner products", dim, lanes, _SMALL_ROWS, prologue, large, outer, inner, ahead
        )

    def _blocked(self) -> sch.BlockedGemm:
        layout, product = self._layout, self._product
        widest = layout.micro_tile_width(product.result.memory.dtype)
        vectors = math.ceil(min(self._shape[1], widest) / self._lanes)
        # The registers hold the micro-tile, one row of the vector operand, and a broadcast scalar.
        room = (layout.target.registers - vectors - 1) // vectors
        rows = min(room, _MAX_TILE_ROWS, self._shape[0])
        # LLVM reorders longer sums of integers, and then spills them.
        is_small = rows * vectors <= _SMALL_TILE and product.left.dtype.is_float
        wanted = _SMALL_TILE_UNROLLING if is_small else 2
        unrolling = math.gcd(wanted, nodes.static_value(product.left.extents[1]) or 1)

        strip = self._strip_packing(rows)
        whole = [x for x in self._sources if x and not (strip and x is strip.source)]
        prologue, start = [self._nests.schedule(x.nest) for x in whole], product.start
        if not self._starts_in_registers():
            prologue, start = [*prologue, *self._initialization()], nodes.read(product.result)

        loop = self._loop
        ahead = prefetch.next_operand(layout, strip.source, rows) if strip else []
        for source in whole:
            # With a single strip, the product does too little to hide any wait for memory.
            if loop and (_is_large(source) or self._shape[0] <= rows):
                ahead += prefetch.next_operand(layout, source, prefetch.extent_of(source.axis))
        epilogue = self._epilogue(loop)
        ahead += prefetch.destination(layout, epilogue.nest, self._axes, rows) if epilogue else []
        # Along an axis that has a limit, all is computed up to the limit, whether padding or not.
        live = list(map(self._limits.get, self._axes, layout.oriented(product.live[:2])))
        # On AVX2, prefetching each line several times costs less than a second loop does.
        has_one_loop = layout.target.has_only_avx2 and unrolling == _SMALL_TILE_UNROLLING
        interval = None if has_one_loop else _PREFETCH_INTERVAL
        fill = _constant_fill(product, loop, self._loop_ir.body) if loop else None
        return sch.BlockedGemm(
            rows,
            vectors,
            unrolling,
            prologue,
            strip,
            start,
            live,
            ahead,
            interval,
            loop,
            fill,
            epilogue,
        )

    def _epilogue(self, loop: st.ForLoop | None) -> sch.Epilogue | None:
        """Stores a large result while it is in the first-level cache, and overlaps the misses."""
        nests, (rows, columns) = self._nests, self._axes
        store = _movable_store(self._product, loop, self._loop_ir.body)
        if not store or math.prod(self._shape) < _LARGE_OPERAND:
            return None
        if not nests.vectorizer.is_light(*store.roots()):  # it is emitted twice
            return None
        whole = nests.schedule(store)
        if not isinstance(whole, sch.NestSchedule):
            return None
        if nests.vectorizer.for_nest(store).axis is not columns:
            return None
        row = nests.as_loops(
            st.Nest(store.location, (columns,), store.steps), whole.limits, (rows,)
        )
        row = row._replace(prefetches=whole.prefetches, prefetch_condition=whole.prefetch_condition)
        return sch.Epilogue(store, row)

    def _strip_packing(self, rows: int) -> sch.StripPacking | None:
        """Keeps a large broadcast operand in the first-level cache, if its rows are contiguous."""
        layout, source = self._layout, self._sources[0]
        slot = layout.operands(self._product)[0]
        if not (source and _is_large(source) and layout.oriented(layout.strides(slot))[1] == 1):
            return None
        if not self._nests.vectorizer.needs_no_gather(source.value, source.depth):
            return None
        row = nodes.Var(dtypes.index, (), "row")
        target = Element(slot, layout.oriented((row, source.depth)), ())
        nest = st.Nest(source.nest.location, (source.depth,), [st.Assign(target, source.value)])
        limits = self._nests.bounds.limits(source.nest)
        packing = self._nests.as_loops(nest, limits, (source.axis,))
        # A smaller micro-tile than AVX-512's has no instructions to spare for the rows' addresses.
        may_stay = layout.target.has_avx512 and rows <= _MAX_IN_PLACE_ROWS
        in_place = self._in_place(source) if may_stay else None
        return sch.StripPacking(source, row, packing, in_place)

    def _in_place(self, source: sch.OperandSource) -> sch.InPlaceOperand | None:
        """The operand where it lies, if packing it only copies evenly spaced rows."""
        value, along = source.value, source.depth
        if isinstance(value, nodes.Pack):
            along, value = value.part, value.args[0]
        if not isinstance(value, Read):
            return None
        element, address = value.element, self._layout.address(value.element)
        is_row = stride_along(address, source.depth) == stride_along(address, along) == 1
        if not (is_row and is_affine_in(address, source.axis)):
            return None
        rows, depth = (
            tile_axis(axis, axis.extent, 1, [element]).in_bounds
            for axis in (source.axis, source.depth)
        )
        is_plain = set(element.guards) <= rows.guards | depth.guards
        is_plain &= not elements_read([address])
        return sch.InPlaceOperand(element, rows, depth) if is_plain else None

    def _initialization(self) -> list[sch.NestSchedule]:
        """The nest that copies the start value to the result's slot, unless it is there already."""
        product = self._product
        if _accumulates_in_place(product):
            return []
        nest = st.Nest(product.location, product.axes, [st.Assign(product.result, product.start)])
        return [self._nests.as_loops(nest, self._limits)]

    def _starts_in_registers(self) -> bool:
        """Whether the start value is cheap to compute for each register of a micro-tile."""
        start = self._product.start
        parts = list(nodes.walk([start], lambda node: () if isinstance(node, Read) else node.args))
        return len(parts) <= _MAX_START_NODES and all(map(self._is_safe_past_the_end, parts))

    def _is_safe_past_the_end(self, node: Node) -> bool:
        """Whether a node can be computed with no mask, in lanes beyond the last column."""
        if not isinstance(node, Read):
            is_arithmetic = isinstance(node, nodes.Apply) and node.name in ("add", "sub", "mul")
            return is_arithmetic or isinstance(node, Immediate | nodes.Var)
        element = node.element
        is_in_scratch = isinstance(element.memory, Slot) and not element.guards
        is_direct = all(isinstance(index, Axis | Immediate) for index in element.indices)
        stride = stride_along(self._layout.address(element), self._axes[1])
        return is_in_scratch and is_direct and stride in (0, 1)


def _is_large(source: sch.OperandSource) -> bool:
    return math.prod(map(prefetch.extent_of, source.nest.axes)) >= _LARGE_OPERAND


def _operand_sources(loop_ir: st.LoopProgram, bounds: InferredBounds) -> _Sources:
    """The nests that products can take over."""
    needed = filter(bounds.is_needed, scheduling.leaves_of(loop_ir))
    uses = Counter(memory for x in map(st.effects_of, needed) for memory in (*x.reads, *x.writes))
    sources: _Sources = {}

    def search(block: Sequence[st.Statement]) -> None:
        for position, product in enumerate(block):
            for nested in product.blocks():
                search(nested)
            if not isinstance(product, st.Contraction) or product.left is product.right:
                continue
            before = block[max(0, position - _LOOK_BACK) : position]
            in_start = {element.memory.storage for element in elements_read([product.start])}
            for slot, order in ((product.left, 1), (product.right, -1)):
                is_private = uses[slot] == 2 and slot not in in_start
                if is_private and (found := _movable_fill(slot, before)):
                    nest, value = found
                    axis, depth = nest.axes[::order]
                    sources[slot] = sch.OperandSource(nest, value, axis, depth)

    search(loop_ir.body)
    return sources


def _movable_fill(slot: Slot, before: Sequence[st.Statement]) -> tuple[st.Nest, Node] | None:
    """The nest in `before` that fills a slot, and its value, if it may move to the end of those."""
    for nest in reversed(before):
        if not isinstance(nest, Leaf):
            return None
        written = [element.memory for element in elements_written(nest)]
        match nest:
            case st.Nest(steps=[st.Assign(target, value, None)]) if slot in written:
                is_plain = target == Element(slot, nest.axes, ()) and _reads_only_arrays(value)
                return (nest, value) if is_plain else None
        if any(memory is slot or isinstance(memory, ArrayBinding) for memory in written):
            return None
    return None


def _is_result(product: st.Contraction, element: Element) -> bool:
    """Whether the element lies where the product's result does, under any alias."""
    is_in_place = element.memory.storage is product.result.memory.storage
    return is_in_place and element.indices == product.axes and not element.guards


def _accumulates_in_place(product: st.Contraction) -> bool:
    return isinstance(product.start, Read) and _is_result(product, product.start.element)


def _constant_fill(
    product: st.Contraction, loop: st.ForLoop, body: Sequence[st.Statement]
) -> sch.Fill | None:
    """The nest before the loop, if it sets the result to a constant that only the product reads."""
    if loop not in body[1:] or product not in loop.body or not _accumulates_in_place(product):
        return None
    if (nodes.static_value(loop.bounds[2]) or 0) <= 0:
        return None
    result = product.result.memory.storage
    rest = st.effects_of(dataclasses.replace(loop, body=[x for x in loop.body if x is not product]))
    if result in {*rest.reads, *rest.writes, product.left.storage, product.right.storage}:
        return None
    match nest := body[body.index(loop) - 1]:
        case st.Nest(steps=[st.Assign(Element() as target, Immediate() as value, None)]):
            return sch.Fill(nest, value) if _is_result(product, target) else None
    return None


def _movable_store(
    product: st.Contraction, loop: st.ForLoop | None, body: Sequence[st.Statement]
) -> st.Nest | None:
    """The nest that stores the result next, if it may run on each row as soon as that is done."""
    if loop and (loop.body[-1] is not product or (nodes.static_value(loop.bounds[2]) or 0) <= 0):
        return None
    last = loop or product
    end = body.index(last) + 1 if last in body else len(body)
    nest = body[end] if end < len(body) else None
    if not isinstance(nest, st.Nest) or nest.axes != product.axes or nest.is_atomic or nest.reduced:
        return None
    # The product may take over earlier loads, which must not see the store.
    effects, loaded = st.effects_of(nest), st.effects_of(*body[:end]).reads
    if not all(isinstance(x, ArrayBinding) and x not in loaded for x in effects.writes):
        return None
    changing = effects.reads.keys() & st.effects_of(last).writes
    result = product.result.memory.storage
    return nest if changing == {result} and effects.reads[result] == {product.axes} else None


def _reads_only_arrays(value: Node) -> bool:
    """A slot will not do, since its scratch may have been reused by the time of the product."""
    reads_slot = any(isinstance(element.memory, Slot) for element in elements_read([value]))
    return not reads_slot and not scheduling.has_inner_loop([value])
