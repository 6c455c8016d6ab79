"""Inlines lazy tiles: gives the expression for one element of a tile, at an index."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast

from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.indices import ONE, TRUE, ZERO
from shark_tk.compiler.loop_ir.nodes import Axis, Element, Monoid, Node, Slot
from shark_tk.compiler.loop_ir.statements import LoopProgram, combined
from shark_tk.errors import CompileError
from shark_tk.ir import dtypes, ops
from shark_tk.ir.core import Op, Region, Value
from shark_tk.ir.symbolic import Dim, Shape, Symbol

Point: TypeAlias = tuple[Node, ...]  # an index on each axis of a tile
Result = TypeVar("Result")
# A coroutine that builds a result. It yields each element that it needs, and is sent that element's
# node. Plain recursion would overflow the stack on a long chain of operations.
Recipe: TypeAlias = Generator[tuple[Value, Point], Node, Result]

# The functions whose index results are kept in the linear normal form, unless that grows too long.
_LINEAR: dict[str, Callable[..., Node]] = {
    "add": indices.add,
    "sub": indices.sub,
    "mul": indices.mul,
    "neg": lambda x: indices.sub(0, x),
}
_MAX_LINEAR_TERMS = 16
_MAX_UNROLLED_SCANS = 16
_SHORT_SCAN = 32  # to scan this many again for each element costs only a constant factor


@dataclass
class ValueMap:
    """What stands in the loop IR for each symbol, scalar and materialised tile lowered so far."""

    loop_ir: LoopProgram
    symbols: dict[Symbol, Node]
    kept_scans: Collection[Op]  # those that have slots because they would be rescanned
    scalars: dict[Value, Node] = field(default_factory=dict)
    slots: dict[Value, Slot] = field(default_factory=dict)
    # The scans that were lowered before the innermost loop that is open.
    before_loop: frozenset[Op] = frozenset()

    def size(self, dim: Dim) -> Node:
        return indices.from_dim(dim, self.symbols)

    def sizes(self, shape: Shape) -> Point:
        return tuple(map(self.size, shape))

    def element_of(self, slot: Slot, value: Value, point: Point, *conditions: Node) -> Element:
        """Where a slot has a tile's element. A slot of lower rank has them in row-major order."""
        if len(slot.extents) < len(point):
            sizes = self.sizes(value.shape)
            conditions += tuple(map(indices.in_range, point, sizes))
            point = (indices.flatten(point, sizes),)
        return indices.locate(slot, point, *conditions)


def fits(slot: Slot) -> Node:
    """Whether a slot has room for its tile."""
    pairs = zip(slot.extents, slot.capacity, strict=True)
    return indices.all_of(indices.in_range(extent, nodes.const(room + 1)) for extent, room in pairs)


def new_axis(extent: Node) -> Node:
    """An index that runs over the extent. An extent of 1 needs no loop."""
    return ZERO if extent is ONE else Axis(dtypes.index, (), extent)


def axes_of(point: Sequence[Node]) -> tuple[Axis, ...]:
    return tuple(index for index in point if isinstance(index, Axis))


def broadcast(point: Point, shape: Shape) -> Point:
    """Where an operand of `shape` is read for this element of a broadcast result."""
    trailing = point[len(point) - len(shape) :]
    return tuple(ZERO if dim == 1 else index for index, dim in zip(trailing, shape, strict=True))


class Inliner:
    """Builds the expressions of one loop nest, whose innermost loops run over `axes`."""

    def __init__(
        self, values: ValueMap, axes: Sequence[Axis] = (), *, reads_if_fits: bool = True
    ) -> None:
        self._values, self._axes, self._reads_if_fits = values, axes, reads_if_fits
        self._elements: dict[tuple[Value, Point], Node] = {}
        self._scans: dict[tuple[Op, Point], Sequence[Node]] = {}
        # The one axis that inline scans run along, once claimed, and whether it runs backwards.
        self._scan_loop: list[tuple[Axis, bool]] = []
        self._recomputing: Inliner | None = None  # for where a tile does not fit its slot
        # Shared with the inliners of inner loops, so that each row is reduced only once.
        self._folds: dict[tuple[Op, Point, bool], Node] = {}

    def element(self, value: Value, point: Point) -> Node:
        """The value's element, with `point` broadcast to its shape."""
        return self.run(self._elements_of([value], point))[0]

    def run(self, recipe: Recipe[Result]) -> Result:
        """Drives a recipe, and one more for each element that it asks for and is not yet known."""
        stack: list[tuple[tuple[Value, Point] | None, Recipe[Any]]] = [(None, recipe)]
        answer: Node | None = None
        while True:
            key, top = stack[-1]
            try:
                request = next(top) if answer is None else top.send(answer)
            except StopIteration as stop:
                if key is None:
                    return cast(Result, stop.value)
                answer = self._elements[key] = stop.value
                stack.pop()
                continue
            answer = self._elements.get(request) or self._stored(*request)
            if answer is None:
                stack.append((request, self.compute(*request)))

    def _stored(self, value: Value, point: Point) -> Node | None:
        """The element from where it is kept, or None if the value is lazy."""
        if value in self._values.scalars:
            return self._values.scalars[value]
        slot = self._values.slots.get(value)
        if slot is None:
            return None
        stored = nodes.read(self._values.element_of(slot, value, point))
        if fits(slot) is TRUE:
            return stored
        if not self._reads_if_fits:
            return None
        if self._recomputing is None:
            self._recomputing = Inliner(self._values, self._axes, reads_if_fits=False)
            self._recomputing._scan_loop, self._recomputing._folds = self._scan_loop, self._folds
        args = fits(slot), stored, self._recomputing.element(value, point)
        node = nodes.ReadOrRecompute(value.dtype, args, *args)
        return self._elements.setdefault((value, point), node)

    def compute(self, value: Value, point: Point) -> Recipe[Node]:
        """The element by its defining operation, even if the tile is materialised."""
        op = value.op
        assert op is not None
        primitive = op.primitive
        match primitive:
            case ops.Pointwise():
                args = yield from self._elements_of(op.operands, point)
                return _pointwise(primitive, value.dtype, args)
            case ops.Load():
                element = yield from self.locate(op, primitive, point)
                (pad,) = yield from self._elements_of([op[primitive.pad]], point)
                return nodes.read(element, pad)
            case ops.Take():
                source = op[primitive.source]
                at = yield from self._positions(op, primitive, point)
                inside = indices.all_of(map(indices.in_range, at, self._values.sizes(source.shape)))
                taken = yield source, broadcast(at, source.shape)
                return nodes.where(inside, taken, nodes.zero(value.dtype))
            case ops.Rearrange():
                source, at = op[primitive.source], tuple(point[axis] for axis in primitive.axes)
                return (yield source, broadcast(at, source.shape))
            case ops.Reshape():
                source = op[primitive.source]
                return (yield source, self._reshaped(point, primitive.shape, source.shape))
            case ops.Concatenate():
                return (yield from self._concatenated(op, primitive.axis, point))
            case ops.Reducing():
                key = op, point, self._reads_if_fits
                if key not in self._folds:
                    self._folds[key] = self._folded(op, primitive, point)
                return self._folds[key]
            case ops.Scan():
                if (op, point) not in self._scans:
                    self._scans[op, point] = self._scanned(op, primitive, point)
                return self._scans[op, point][op.results.index(value)]
            case ops.If():  # only in the region of a scan
                inputs = [op[primitive.condition], *primitive.choices(op)[value]]
                return nodes.where(*(yield from self._elements_of(inputs, ())))
            case ops.Constant():
                return nodes.const(primitive.value, primitive.dtype)
            case ops.Symbolic():
                return self._values.size(primitive.expr)
            case ops.Argument():
                return self._values.loop_ir.scalars[primitive.name]
            case ops.ProgramId():
                return self._values.loop_ir.program_ids[primitive.axis]
            case ops.Arange():
                return point[0]
        raise CompileError(f"`{primitive.mnemonic}` has no lowering to the loop IR", op.location)

    def _elements_of(self, values: Sequence[Value], point: Point) -> Recipe[list[Node]]:
        found = []
        for value in values:
            found.append((yield value, broadcast(point, value.shape)))
        return found

    def _positions(self, op: Op, access: ops.Access, point: Point) -> Recipe[Point]:
        starts = yield from self._elements_of(op[access.starts], point)
        return tuple(
            indices.add(start, indices.mul(point[ramp.axis], ramp.step)) if ramp else start
            for start, ramp in zip(starts, access.ramps, strict=True)
        )

    def locate(self, op: Op, access: ops.BufferAccess, point: Point) -> Recipe[Element]:
        at = yield from self._positions(op, access, point)
        (mask,) = yield from self._elements_of([op[access.mask]], point)
        array = self._values.loop_ir.arrays[access.buffer.name]
        return indices.locate(array, at, *indices.as_guards(mask))

    def _reshaped(self, point: Point, shape: Shape, source: Shape) -> Point:
        # Dims that the two shapes share keep their indices, and so need no division.
        head: Point = ()
        tail: Point = ()
        while shape and source and shape[0] == source[0]:
            head, point, shape, source = (*head, point[0]), point[1:], shape[1:], source[1:]
        while shape and source and shape[-1] == source[-1]:
            tail, point, shape, source = (point[-1], *tail), point[:-1], shape[:-1], source[:-1]
        position = indices.flatten(point, self._values.sizes(shape))
        for size in reversed(self._values.sizes(source[1:])):
            position, remainder = indices.divide(position, size)
            tail = (remainder, *tail)
        first = (ZERO if source[0] == 1 else position,) if source else ()
        return (*head, *first, *tail)

    def _concatenated(self, op: Op, axis: int, point: Point) -> Recipe[Node]:
        result: Node | None = None
        start: Node = ZERO
        for piece in op[ops.Concatenate.pieces]:
            at = (*point[:axis], indices.sub(point[axis], start), *point[axis + 1 :])
            element = yield piece, broadcast(at, piece.shape)
            has_begun = nodes.apply("ge", dtypes.bool, point[axis], start)
            result = element if result is None else nodes.where(has_begun, element, result)
            start = indices.add(start, self._values.size(piece.shape[axis]))
        assert result is not None
        return result

    def _nested(self, axes: Sequence[Axis]) -> Inliner:
        nested = Inliner(self._values, axes, reads_if_fits=self._reads_if_fits)
        nested._folds = self._folds
        return nested

    def _folded(self, op: Op, reduce: ops.Reducing, point: Point) -> Node:
        kept, sizes = iter(point), self._values.sizes(op[reduce.source].shape)
        full = tuple(
            new_axis(n) if axis in reduce.axes else next(kept) for axis, n in enumerate(sizes)
        )
        over = axes_of([full[axis] for axis in reduce.axes])
        count = nodes.static_value(over[0].extent) if len(over) == 1 else None
        if count and count <= _MAX_UNROLLED_SCANS and self._reads_lazy_scan(op[reduce.source]):
            # Written out, each row's scan can run in the reader's own loop.
            rows = (tuple(nodes.const(n) if x in over else x for x in full) for n in range(count))
            monoids, terms = zip(*(self.terms(op, reduce, row) for row in rows), strict=True)
            return combined(monoids[0], terms)[-1]
        monoid, values = self._nested(over).terms(op, reduce, full)
        return nodes.fold(monoid, values, over)[-1]

    def _reads_lazy_scan(self, value: Value) -> bool:
        pending, seen = [value], set()
        while pending:
            if (top := pending.pop()) in seen or top in self._values.slots or not top.shape:
                continue
            seen.add(top)
            if isinstance(top.primitive, ops.Scan):
                return True
            if top.op and isinstance(top.primitive, ops.Pointwise | ops.Rearrange):
                pending += top.op.operands
        return False

    def terms(self, op: Op, reduce: ops.Reducing, point: Point) -> tuple[Monoid, Point]:
        """What one element of a reduction's operand contributes."""
        source = op[reduce.source]
        term = self.element(source, point)
        if isinstance(reduce, ops.Reduce):
            if reduce.reduction == "sum" and axes_of([point[axis] for axis in reduce.axes]):
                term = nodes.as_term(term)
            return nodes.reduction_monoid(reduce.reduction, source.dtype), (term,)
        monoid = nodes.arg_reduction_monoid(reduce.reduction, source.dtype)
        sizes = self._values.sizes(tuple(source.shape[axis] for axis in reduce.axes))
        position = indices.flatten([point[axis] for axis in reduce.axes], sizes)
        mask = self.element(op[ops.ArgReduce.mask], point)
        return monoid, _masked(mask, (term, position), monoid)

    def _scanned(self, op: Op, scan: ops.Scan, point: Point) -> Sequence[Node]:
        """An inline scan if the reader has a loop that suits, else a fold of the whole prefix."""
        monoid = self._scan_monoid(op, scan)
        length, here = self._values.size(op.results[0].shape[scan.axis]), point[scan.axis]

        def terms_at(inliner: Inliner, position: Node) -> Point:
            at = (*point[: scan.axis], position, *point[scan.axis + 1 :])
            elements = tuple(inliner.element(x, at) for x in op[scan.sources])
            return elements if scan.is_sum else (*elements, TRUE)  # see `nodes.custom_monoid`

        def prefix(end: Node, *, inclusive: bool) -> Sequence[Node]:
            """Everything that the scan has passed when it gets to `end`."""
            distance = indices.sub(indices.sub(length, 1), end) if scan.reverse else end
            count = indices.clamp(indices.add(distance, int(inclusive)), length)
            if count is ZERO:
                return monoid.identity
            is_long = (nodes.static_value(length) or _SHORT_SCAN + 1) > _SHORT_SCAN
            if is_long and (count.axes or op in self._values.before_loop):
                self._values.loop_ir.rescanned.add(op)
            step = Axis(dtypes.index, (), count)
            inliner = self._nested([step])
            inliner._scan_loop.append((step, False))
            position = indices.sub(indices.sub(length, 1), step) if scan.reverse else step
            return nodes.fold(monoid, terms_at(inliner, position), [step])

        # A loop that ran a kept scan would find its start even where the slot is read instead.
        is_kept = not self._reads_if_fits and op in self._values.kept_scans
        claimed = None if is_kept else self._claim_scan_loop(point, scan)
        if claimed is None:
            return prefix(here, inclusive=True)
        axis, reverse, first = claimed
        values = _masked(indices.in_range(here, length), terms_at(self, here), monoid)
        start = tuple(prefix(first, inclusive=False))
        args = (*values, *start, axis)
        node = nodes.InlineScan(values[0].dtype, args, monoid, values, start, axis, reverse)
        return [nodes.project(node, position) for position in range(len(op.results))]

    def _claim_scan_loop(self, point: Point, scan: ops.Scan) -> tuple[Axis, bool, Node] | None:
        """A loop that visits the scan's elements in order: its direction and first position."""
        others = (*point[: scan.axis], *point[scan.axis + 1 :])
        for axis in self._axes:
            factor, rest = indices.split_off(point[scan.axis], axis) or (0, ZERO)
            loop = axis, scan.reverse != (factor < 0)
            is_free = self._scan_loop in ([], [loop])
            if abs(factor) == 1 and is_free and not any(axis in x.axes for x in others):
                self._scan_loop[:] = [loop]
                begin = indices.sub(axis.extent, 1) if loop[1] else ZERO
                return (*loop, indices.add(rest, indices.mul(begin, factor)))
        return None

    def _scan_monoid(self, op: Op, scan: ops.Scan) -> Monoid:
        dtype = op.results[0].dtype
        if scan.is_sum:
            zero = nodes.const(-0.0 if dtype.is_float else 0, dtype)  # 0.0 + -0.0 would be 0.0
            return nodes.reduction_monoid("sum", dtype, zero)
        combine: Region = op.regions[0]
        earlier, later = nodes.monoid_parameters([result.dtype for result in op.results])
        inliner = Inliner(self._values)
        pairs = zip(combine.arguments, (*earlier, *later), strict=True)
        inliner._elements.update(((argument, ()), var) for argument, var in pairs)
        return nodes.custom_monoid(earlier, later, [inliner.element(x, ()) for x in combine.yields])


def _masked(condition: Node, values: Sequence[Node], monoid: Monoid) -> Point:
    pairs = zip(values, monoid.identity, strict=True)
    return tuple(nodes.where(condition, value, neutral) for value, neutral in pairs)


def _pointwise(primitive: ops.Pointwise, dtype: dtypes.DType, args: Sequence[Node]) -> Node:
    if not isinstance(primitive, ops.Elementwise):
        return nodes.apply(primitive.mnemonic, dtype, *args)
    if primitive.name == "multiply_add":
        product = nodes.apply("mul", dtype, *args[:2])
        return nodes.apply("add", dtype, args[2], nodes.as_term(product))
    terms = sum(len(arg.args) for arg in args if isinstance(arg, nodes.Linear))
    if dtype is dtypes.index and primitive.name in _LINEAR and terms < _MAX_LINEAR_TERMS:
        return _LINEAR[primitive.name](*args)
    return nodes.apply(primitive.name, dtype, *args)
