"""Emits matrix products: the micro-kernel of each form, and the loops around it.

Rows and columns here are the micro-kernel's, as in `ProductSchedule`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shark_tk.compiler.codegen.common import control, simd
from shark_tk.compiler.codegen.common.scheduling import elements_written, find
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, lesser, select
from shark_tk.compiler.codegen.cpu import dot_instructions
from shark_tk.compiler.codegen.cpu import schedule as sch
from shark_tk.compiler.codegen.cpu.emit_loops import CpuNestEmitter, MicroTileLoops
from shark_tk.compiler.codegen.cpu.emit_operand_caches import OperandCaches
from shark_tk.compiler.codegen.cpu.memory import Pointer
from shark_tk.compiler.codegen.cpu.narrow_products import SIGN_BITS, WORD
from shark_tk.compiler.codegen.cpu.vectorization import stride_along
from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir.nodes import Axis, Element, Memory, Node, Read, Slot
from shark_tk.ir import dtypes

_Steps = tuple[SimdValue, int]  # a loop's stop and step
_MAX_STREAMS = 3  # of one operand


class _PrefetchStream(NamedTuple):
    """A row that the micro-kernel prefetches as it goes. In a burst, prefetches would stall it."""

    start: Pointer
    lines: int
    is_write: bool


class _MatrixPointer(NamedTuple):
    """Points into a matrix. An access at a constant offset from it needs no further register."""

    corner: Pointer
    row_stride: SimdValue | int
    column_stride: int

    def moved(self, rows: SimdValue | int, columns: SimdValue | int) -> _MatrixPointer:
        corner = self.corner.moved(rows * self.row_stride + columns * self.column_stride)
        return self._replace(corner=corner)

    def load(self, row: int, column: int, lanes: int = 0) -> SimdValue:
        return self.moved(row, column).corner.load(lanes)

    def store(self, row: int, column: int, value: SimdValue) -> None:
        self.moved(row, column).corner.store(value)


class ProductEmitter:
    """Emits the choice among one product's forms, and gives each form access to the matrices."""

    def __init__(
        self, nests: CpuNestEmitter, caches: OperandCaches, schedule: sch.ProductSchedule
    ) -> None:
        self.caches = caches
        self.nests, self.schedule, self.layout = nests, schedule, nests.accesses.layout
        self.at, self.evaluator = nests.accesses.position.at, nests.accesses.position.evaluator
        product = schedule.product
        assert isinstance(product.result.memory, Slot)
        self.operands, self.result = self.layout.operands(product), product.result.memory
        self.lanes = self.layout.lanes(product.left.dtype)
        self.is_flipped = bool(schedule.dot and schedule.dot.is_flipped)

    def emit(self, first: int = 0) -> None:
        """Emits the forms from number `first` on."""
        form, *others = self.schedule.forms[first:]
        if not others:
            self._form(form)
            return
        assert isinstance(form, sch.SkinnyGemm)
        with self.evaluator.scope():
            fits = self.stops()[form.dim] <= form.limit
            control.branch(fits, [], lambda: self._form(form), lambda: self.emit(first + 1))

    def _form(self, form: sch.BlockedGemm | sch.SkinnyGemm) -> None:
        with self.evaluator.scope():
            if isinstance(form, sch.BlockedGemm):
                _BlockedGemmEmitter(self, form).emit()
            else:
                _SKINNY_EMITTERS[form.method](self, form)

    def runs_blocked(self) -> SimdValue:
        """Just before or after its loop: whether the product runs, as a register-blocked GEMM."""
        *skinny, blocked = self.schedule.forms
        assert isinstance(blocked, sch.BlockedGemm)
        with self.evaluator.scope():
            tests = [self.stops()[x.dim] > x.limit for x in skinny if isinstance(x, sch.SkinnyGemm)]
            if blocked.loop:
                start, stop, _ = self.evaluator.values(blocked.loop.bounds)
                tests.append(start < stop)
        return functools.reduce(operator.and_, tests, constant(True, dtypes.bool))

    def prologue(self, form: sch.SkinnyGemm) -> None:
        """Emits the nests that pack the operands and fill the result."""
        for nest in form.prologue:
            self.nests.emit(nest)

    def multiply_add(self, first: SimdValue, second: SimdValue, total: SimdValue) -> SimdValue:
        """One step on whole registers. If `is_flipped`, it adds the `flip_error` as well."""
        if dot := self.schedule.dot:
            return dot_instructions.add_products(dot, first, second, total)
        return simd.multiply_add(first, second, total)

    def flip_error(self, first: SimdValue, total: SimdValue | None = None) -> SimdValue:
        """What flipping the second operand adds to its products with these words of the first."""
        signs, zero = (constant(x, WORD, self.lanes) for x in (SIGN_BITS, 0))
        return self.multiply_add(first, signs, zero if total is None else total)

    def exact_multiply_add(
        self, first: SimdValue, second: SimdValue, total: SimdValue
    ) -> SimdValue:
        """For the skinny forms, which wait for memory and so have instructions to spare."""
        total = self.multiply_add(first, second, total)
        return total - self.flip_error(first) if self.is_flipped else total

    def stops(self) -> Values:
        """How many rows and columns of the result anything reads."""
        return self.evaluator.values(self.schedule.stops)

    def depth(self) -> SimdValue:
        """The depth beyond which every term is zero."""
        return self.evaluator.value(self.schedule.product.live[2])

    def matrix(self, slot: Slot, row: SimdValue, column: SimdValue) -> _MatrixPointer:
        rows, columns = self.schedule.axes
        with self.at(rows, row), self.at(columns, column):
            corner = self.nests.accesses.pointer(Element(slot, self.schedule.product.axes, ()))
        return _MatrixPointer(corner, *self.layout.oriented(self.layout.strides(slot.storage)))

    def read_in_place(
        self, source: sch.OperandSource, along: Axis, index: SimdValue, k: SimdValue
    ) -> SimdValue:
        """One register of an operand, straight from its arrays, along either of its axes."""
        places = [(source.axis, index), (source.depth, k)]
        fixed, moving = places if along is source.depth else places[::-1]
        with self.at(*fixed), self.at(*moving, self.lanes):
            return self.evaluator.value(source.value).broadcast(self.lanes)

    def prefetch_row(self, prefetch: sch.MatrixPrefetch, at: Mapping[Node, SimdValue]) -> None:
        for start in self.row_starts(prefetch, at):
            for offset in prefetch.offsets:
                start.moved(offset).prefetch(is_imminent=False, is_write=prefetch.is_write)

    def row_starts(
        self, prefetch: sch.MatrixPrefetch, at: Mapping[Node, SimdValue]
    ) -> Iterator[Pointer]:
        for number in prefetch.parts:
            part: dict[Node, SimdValue] = {prefetch.part: constant(number)} if prefetch.part else {}
            yield self.nests.accesses.pointer_at(prefetch.element, {**at, **part})


class _BlockedGemmEmitter:
    """A strip of rows stays in the first-level cache, while the other operand's panels pass it."""

    def __init__(self, product: ProductEmitter, form: sch.BlockedGemm) -> None:
        self._product, self._form, self._evaluator = product, form, product.evaluator
        self._live, self._depth = self._evaluator.values(form.live), product.depth()
        self._rows, self._columns = product.stops()
        self._shape = product.layout.oriented(product.result.capacity)
        self._is_first = self._is_last = constant(True, dtypes.bool)  # of its loop's products
        self._is_cached: dict[Memory, SimdValue | None] = {}  # None if it never is
        if form.loop:
            start, stop, step = self._evaluator.values(form.loop.bounds)
            counter = self._evaluator.variables[form.loop.counter]
            self._is_first = counter == start
            self._is_last = (stop - counter).to(dtypes.u64) <= step.to(dtypes.u64)

    def emit(self) -> None:
        height = self._form.rows

        def strip(row: SimdValue) -> None:
            run = functools.partial(self._strip, self._scalars(row), row)
            full = functools.partial(run, height)
            if rest := self._shape[0] % height:
                control.branch(self._rows - row > rest, [], full, lambda: run(rest))
            else:
                full()
            if self._form.epilogue:
                self._store_strip(self._form.epilogue, row, lesser(self._rows - row, height))

        with contextlib.ExitStack() as stack:
            for nest in self._form.prologue:
                slot = elements_written(nest.nest)[0].memory
                assert isinstance(slot, Slot)
                fill = functools.partial(self._product.nests.emit, nest)
                self._is_cached[slot] = stack.enter_context(self._product.caches.packed(slot, fill))
            control.repeat(self._rows, height, strip)

    def _scalars(self, row: SimdValue) -> _MatrixPointer:
        """The broadcast operand from this row on. A strip that needs packing is packed now."""
        product, strip, zero = self._product, self._form.strip, constant(0)
        packed = product.matrix(product.operands[0], zero if strip else row, zero)
        if not strip:
            return packed
        height = lesser(self._rows - row, self._form.rows)
        if not strip.in_place:
            self._pack_strip(strip, row, height)
            return packed
        fits, lying = self._in_place(strip.source, strip.in_place, row)
        self._pack_strip(strip, row, select(fits, 0, height))
        stride = select(fits, lying.row_stride, packed.row_stride)
        return _MatrixPointer(lying.corner.where(fits, packed.corner), stride, 1)

    def _in_place(
        self, source: sch.OperandSource, operand: sch.InPlaceOperand, row: SimdValue
    ) -> tuple[SimdValue, _MatrixPointer]:
        """Whether the array has all that a strip's micro-kernels read, and the strip in it."""
        product, (element, rows, depth), zero = self._product, operand, constant(0)
        dtype, at = product.operands[0].dtype, dict[Node, SimdValue]({source.depth: zero})
        if isinstance(source.value, nodes.Pack):
            at[source.value.part] = zero
        first, second = (
            product.nests.accesses.pointer_at(element, {**at, source.axis: row + n}) for n in (0, 1)
        )
        pitch = second.address() - first.address()
        bounds = rows.start, rows.stop, depth.start, depth.stop
        top, bottom, left, right = self._evaluator.values(bounds)
        step = product.lanes if product.is_flipped else self._form.unrolling
        fits = (top <= row) & (lesser(row + self._form.rows, self._shape[0]) <= bottom)
        fits &= (left <= 0) & (self._depth + (step - 1) & -step <= right)
        fits &= (first.address() | pitch) & (dtype.itemsize - 1) == 0  # words may be misaligned
        return fits, _MatrixPointer(first._replace(dtype=dtype), pitch / dtype.itemsize, 1)

    def _pack_strip(self, strip: sch.StripPacking, first: SimdValue, height: SimdValue) -> None:
        def pack_row(counter: SimdValue) -> None:
            self._evaluator.variables[strip.row] = counter
            with self._product.at(strip.source.axis, first + counter):
                self._product.nests.emit(strip.nest)

        control.repeat(height, 1, pack_row)

    def _store_strip(self, epilogue: sch.Epilogue, first: SimdValue, height: SimdValue) -> None:
        def store_row(counter: SimdValue) -> None:
            with self._product.at(self._product.schedule.axes[0], first + counter):
                self._product.nests.emit(epilogue.row)

        control.repeat(select(self._is_last, height, 0), 1, store_row)

    def _strip(self, scalars: _MatrixPointer, row: SimdValue, height: int) -> None:
        """The micro-tiles of one strip: one for each whole panel, and a narrower one at the end."""
        lanes, width = self._product.lanes, self._form.vectors
        whole, rest = divmod(-(-self._shape[1] // lanes), width)
        span = width * lanes
        panels = simd.greater((lesser(self._columns, whole * span) + (span - 1)) / span, 1)
        errors = self._flip_errors(scalars, height) if self._product.is_flipped else []
        micro_kernel = functools.partial(self._micro_kernel, scalars, row, height, errors)

        def panel(number: SimdValue) -> None:
            streams: list[_PrefetchStream] = []
            for prefetch in self._form.prefetches if height == self._form.rows else ():
                streams += self._prefetch(prefetch, row, panels - 1 - number, panels, whole)
            micro_kernel(number * span, width, streams)

        control.repeat(panels, 1, panel)
        if rest:
            last = functools.partial(micro_kernel, constant(whole * span), rest)
            control.when(self._columns > whole * span, last)

    def _flip_errors(self, words: _MatrixPointer, height: int) -> Values:
        """The error in every result of each of the strip's rows."""
        product, lanes = self._product, self._product.lanes
        none = constant(0, WORD, lanes)
        if words.column_stride != 1:  # the strip's rows lie along the lanes

            def down(k: SimdValue, sums: Values) -> Values:
                loaded = (words.moved(0, k).load(r, 0, lanes) for r in range(0, height, lanes))
                return list(map(product.flip_error, loaded, sums))

            sums = control.loop(0, self._depth, 1, [none] * -(-height // lanes), down)
            return [lane for total in sums for lane in total.each_lane()][:height]

        def along(k: SimdValue, sums: Values) -> Values:
            is_live = simd.iota(lanes, WORD) < (self._depth - k).to(WORD)
            loaded = (words.moved(0, k).load(r, 0, lanes) for r in range(height))
            return list(map(product.flip_error, (select(is_live, x, 0) for x in loaded), sums))

        summing = nodes.reduction_monoid("sum", WORD)
        sums = control.loop(0, self._depth, lanes, [none] * height, along)
        return [product.nests.reduce_lanes(summing, [total])[0] for total in sums]

    def _micro_kernel(
        self,
        scalars: _MatrixPointer,
        row: SimdValue,
        height: int,
        errors: Values,
        column: SimdValue,
        width: int,
        streams: Sequence[_PrefetchStream] = (),
    ) -> None:
        product, lanes, zero = self._product, self._product.lanes, constant(0)
        cells = list(itertools.product(range(height), range(0, width * lanes, lanes)))
        vectors = product.matrix(product.operands[1], zero, column)

        is_whole = (height, width) == (self._form.rows, self._form.vectors)
        unrolling = self._form.unrolling if is_whole else 1

        def step(k: SimdValue, sums: Values) -> Values:
            left, right = scalars.moved(0, k), vectors.moved(k, 0)
            for n in range(unrolling):
                loaded = [right.load(n, v * lanes, lanes) for v in range(width)]
                earlier, sums = sums, []
                for r in range(height):
                    scalar = [left.load(r, n).broadcast(lanes)] * width
                    sums += map(product.multiply_add, scalar, loaded, earlier[r * width :])
            return sums

        depth = select((row < self._live[0]) & (column < self._live[1]), self._depth, 0)

        def turn(k: SimdValue, sums: Values) -> Values:
            for stream in streams:
                self._advance(stream, k)
            if interval is None:
                return step(k, sums)
            return control.loop(k, lesser(k + interval, depth), unrolling, sums, step)

        interval = self._form.prefetch_interval
        steps, body = (interval or unrolling, turn) if streams else (unrolling, step)
        sums = control.loop(0, depth, steps, self._start_values(row, column, cells), body)
        results = product.matrix(product.result, row, column)
        for total, cell in zip(sums, cells, strict=True):
            results.store(*cell, total - errors[cell[0]] if errors else total)

    def _advance(self, stream: _PrefetchStream, k: SimdValue) -> None:
        """Prefetches the part of a row that is due at one step of the depth."""
        depth, form = self._product.schedule.product.left.capacity[1], self._form
        line_bytes = self._product.layout.target.cache_line_bytes
        turns = -(-depth // (form.prefetch_interval or form.unrolling))
        each = -(-stream.lines // turns)
        if form.prefetch_interval:
            offset = lesser(k / form.prefetch_interval * each, stream.lines - each) * line_bytes
        else:  # the inner loop has no instructions to spare for rounding to a line
            offset = k * -(-stream.lines * line_bytes // depth)
        first_byte = stream.start._replace(dtype=dtypes.u8).moved(offset)
        for number in range(each):
            line = first_byte.moved(number * line_bytes)
            line.prefetch(is_imminent=False, is_write=stream.is_write)

    def _start_values(
        self, row: SimdValue, column: SimdValue, cells: Sequence[tuple[int, int]]
    ) -> Values:
        computed = functools.partial(self._computed_start, row, column, cells)
        if not (fill := self._form.fill):
            return computed()
        with self._evaluator.scope():
            filled = [self._evaluator.value(fill.value).broadcast(self._product.lanes)] * len(cells)
        return control.branch(self._is_first, filled, lambda: filled, computed)

    def _computed_start(
        self, row: SimdValue, column: SimdValue, cells: Sequence[tuple[int, int]]
    ) -> Values:
        product, evaluator, axes = self._product, self._evaluator, self._product.schedule.axes
        matrices, values = {}, []
        with product.at(axes[0], row), product.at(axes[1], column):
            for read in find(Read, [self._form.start]):
                strides = (stride_along(product.layout.address(read.element), x) for x in axes)
                corner = product.nests.accesses.pointer(read.element)
                matrices[read] = _MatrixPointer(corner, *(x or 0 for x in strides))
        for cell in cells:
            with evaluator.scope():
                for read, matrix in matrices.items():
                    evaluator.bind(read, matrix.load(*cell, product.lanes * matrix.column_stride))
                values.append(evaluator.value(self._form.start).broadcast(product.lanes))
        return values

    def _prefetch(
        self,
        prefetch: sch.MatrixPrefetch,
        row: SimdValue,
        left: SimdValue,
        shares: SimdValue,
        most_shares: int,
    ) -> list[_PrefetchStream]:
        """Prefetches one micro-tile's share of a strip, or of the next whole operand.

        The current strip has `shares` micro-tiles, of which `left` are still to come. It returns
        the rows that are left to the micro-kernel: as many as a share of a whole block has.
        """
        source, height, strip = prefetch.source, self._form.rows, self._form.strip
        # The matrix is fetched from `first` on, as it will be after `iterations` more of the loop.
        if source is None:
            first, iterations = row, constant(0)
        elif strip and source is strip.source:
            is_last = row + height >= self._rows
            first, iterations = select(is_last, 0, row + height), is_last.to(dtypes.index)
        else:  # the micro-tiles of every strip share it
            first, iterations = constant(0), constant(1)
            strips = simd.greater(self._rows / height, 1)
            left, shares = (strips - 1 - row / height) * shares + left, strips * shares
            most_shares *= self._shape[0] // height
        exists = (iterations == 0) | ~self._is_last if source else self._is_last
        is_cached = self._is_cached.get(elements_written(source.nest)[0].memory) if source else None
        if is_cached is not None:  # the next is then likely to be cached too
            exists &= ~is_cached
        rows, later = len(prefetch.rows), dict[Node, SimdValue]()
        if loop := self._form.loop:
            step = self._evaluator.value(loop.bounds[2])
            later[loop.counter] = self._evaluator.variables[loop.counter] + iterations * step

        def position(row: SimdValue) -> dict[Node, SimdValue]:
            if source and prefetch.along is source.axis:
                return {**later, prefetch.across: row, prefetch.along: first}
            return {**later, prefetch.across: first + row, prefetch.along: constant(0)}

        def fetch(row: SimdValue, _: Values) -> None:
            self._product.prefetch_row(prefetch, position(row))

        each = (shares + (rows - 1)) / shares
        end = rows - left * each  # as late as possible, so that it is still cached when used
        begin, end = simd.greater(end - each, 0), select(exists, lesser(end, rows), 0)
        spread = min(-(-rows // max(most_shares, 1)), _MAX_STREAMS // len(prefetch.parts))
        control.loop(begin + spread, end, 1, [], fetch)
        # A row that is not wanted is replaced by scratch, which is in the first-level cache.
        cached = self._product.matrix(self._product.operands[0], constant(0), constant(0)).corner
        starts = [
            start.where(begin + n < end, cached)
            for n in range(spread)
            for start in self._product.row_starts(prefetch, position(begin + n))
        ]
        *lines, last = prefetch.offsets
        for start in starts:
            start.moved(last).prefetch(is_imminent=False, is_write=prefetch.is_write)
        return [_PrefetchStream(start, len(lines), prefetch.is_write) for start in starts]


def _emit_outer_products(product: ProductEmitter, form: sch.SkinnyGemm) -> None:
    """A micro-tile of the large operand stays in registers, and is added to each result row."""
    lanes, zero, offsets = product.lanes, constant(0), range(0, form.inner.step, product.lanes)
    product.prologue(form)
    rows, _ = product.stops()
    read = functools.partial(product.read_in_place, form.large, form.inner.axis)

    def micro_tile(k: SimdValue, column: SimdValue, is_in_bounds: bool) -> None:
        if is_in_bounds:
            _prefetch_micro_tile(product, form, k, column)
        vectors = [[read(column + x, k + n) for x in offsets] for n in range(form.outer.step)]
        scalars = product.matrix(product.operands[0], zero, k)
        results = product.matrix(product.result, zero, column)

        def update(row: SimdValue) -> None:
            left, result = scalars.moved(row, 0), results.moved(row, 0)
            sums = [result.load(0, offset, lanes) for offset in offsets]
            for step, loaded in enumerate(vectors):
                scalar = left.load(0, step).broadcast(lanes)
                sums = list(map(product.exact_multiply_add, [scalar] * len(sums), loaded, sums))
            for offset, total in zip(offsets, sums, strict=True):
                result.store(0, offset, total)

        control.repeat(rows, 1, update)

    product.evaluator.hoist([form.large.value])
    MicroTileLoops(product.evaluator, form.outer, form.inner).each(micro_tile)


def _emit_inner_products(product: ProductEmitter, form: sch.SkinnyGemm) -> None:
    """The lanes run along the depth, and each element of the result sums them at the end."""
    lanes, zero, small = product.lanes, constant(0), product.schedule.sources[form.dim]
    assert small
    order = slice(None, None, -1 if form.dim else 1)  # from (small, large) to (rows, columns)
    product.prologue(form)
    (small_stop, large_stop), depth = product.stops()[order], product.depth()
    product.evaluator.hoist([small.value, form.large.value])
    # The small operand is packed along the depth, whatever its slot's own layout.
    corner = product.matrix(product.operands[form.dim], zero, zero).corner
    packed = _MatrixPointer(corner, product.schedule.product.left.capacity[1], 1)

    def pack(row: SimdValue, k: SimdValue) -> None:
        packed.moved(row, k).store(0, 0, product.read_in_place(small, small.depth, row, k))

    rounded = small_stop + (form.rows - 1) & -form.rows
    _repeat_2d((rounded, 1), (depth, lanes), pack)
    loops, width = MicroTileLoops(product.evaluator, form.outer, form.inner), form.outer.step
    cells = list(itertools.product(range(form.rows), range(width)))
    summing = nodes.reduction_monoid("sum", product.result.dtype)
    read = functools.partial(product.read_in_place, form.large, form.inner.axis)

    def block(first: SimdValue, row: SimdValue) -> None:
        def step(k: SimdValue, is_in_bounds: bool, sums: Values) -> Values:
            if is_in_bounds:
                _prefetch_micro_tile(product, form, first, k)
            right = [read(first + j, k) for j in range(width)]
            left = [packed.moved(row, k).load(i, 0, lanes) for i in range(form.rows)]
            terms = zip(([left[i], right[j]][order] for i, j in cells), sums, strict=True)
            return [product.exact_multiply_add(a, b, total) for (a, b), total in terms]

        zeros = [constant(0, product.result.dtype, lanes)] * len(cells)
        results = product.matrix(product.result, *[row, first][order])
        for cell, total in zip(cells, loops.along_strip(first, zeros, step), strict=True):
            result = results.moved(*list(cell)[order])
            result.store(0, 0, result.load(0, 0) + product.nests.reduce_lanes(summing, [total])[0])

    _repeat_2d((large_stop, width), (small_stop, form.rows), block)


_SKINNY_EMITTERS = {"outer products": _emit_outer_products, "inner products": _emit_inner_products}


def _repeat_2d(outer: _Steps, inner: _Steps, body: Callable[[SimdValue, SimdValue], None]) -> None:
    control.repeat(*outer, lambda first: control.repeat(*inner, functools.partial(body, first)))


def _prefetch_micro_tile(
    product: ProductEmitter, form: sch.SkinnyGemm, row: SimdValue, start: SimdValue
) -> None:
    for prefetch in form.prefetches:
        for ahead in prefetch.rows:
            product.prefetch_row(prefetch, {form.outer.axis: row + ahead, form.inner.axis: start})
