"""Lowers the tile IR to the loop IR: a nest for each store, reduction and materialised tile.

analysis/materialization.py decides which tiles those are. The others are inlined into the nests.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from shark_tk.compiler.analysis import materialization
from shark_tk.compiler.analysis.materialization import MaterializationPolicy
from shark_tk.compiler.loop_ir import indices, inlining, nodes, storage
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.inlining import Inliner, Point, ValueMap, axes_of
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Node, Slot, Var
from shark_tk.compiler.loop_ir.statements import Carry, LoopProgram, Nest, Place, Statement
from shark_tk.errors import LimitError, Location
from shark_tk.ir import dtypes, ops, symbolic, use_def
from shark_tk.ir.core import Op, Program, Region, Value


def lower_to_loops(program: Program, policy: MaterializationPolicy) -> LoopProgram:
    """A scan that cannot run inside its reader's loop is found by trying, and given a slot."""
    scans: set[Op] = set()
    while True:
        loop_ir = _lower(program, policy, scans)
        if loop_ir.rescanned <= scans or not policy.scan_bytes:
            return loop_ir
        scans |= loop_ir.rescanned


def _lower(program: Program, policy: MaterializationPolicy, scans: set[Op]) -> LoopProgram:
    symbols = {sym: Var(dtypes.index, (), str(sym), True) for sym in program.workload}

    def as_nodes(dims: symbolic.Shape | None) -> tuple[Node, ...]:
        return tuple(indices.from_dim(dim, symbols) for dim in dims or ())

    grid = as_nodes(program.grid)
    loop_ir = LoopProgram(
        program=program,
        symbols=symbols,
        scalars={x.name: Var(x.dtype, (), x.name) for x in program.scalars if x.binds is None},
        arrays={
            x.name: ArrayBinding(x, as_nodes(x.shape), as_nodes(x.strides)) for x in program.buffers
        },
        grid=grid,
        program_ids=tuple(Var(dtypes.index, (), f"pid{n}", True, x) for n, x in enumerate(grid)),
    )
    loop_ir.body = _Lowering(loop_ir, policy, scans).block(program.body)
    return loop_ir


class _Lowering:
    def __init__(self, loop_ir: LoopProgram, policy: MaterializationPolicy, scans: set[Op]) -> None:
        self._policy, self._scans = policy, scans
        self._scan_room = materialization.scan_room(loop_ir.program, scans, policy)
        self._lowered_scans: set[Op] = set()
        self._values = ValueMap(loop_ir, dict(loop_ir.symbols), scans)
        self._materialized = materialization.choose_materialized(loop_ir.program, policy)
        self._used = use_def.used_values(loop_ir.program.body)
        self._materialized.update(x for op in scans for x in op.results)
        self._block: list[Statement] = []
        self._location: Location | None = None
        self._axes: dict[tuple[int, Node], Node] = {}
        self._sources: dict[Value, tuple[Node, Point]] = {}  # what filled each slot

    def block(
        self, region: Region, destinations: Sequence[tuple[Value, Slot]] = ()
    ) -> list[Statement]:
        """The region's statements, ending with the copies of its tiles to their destinations."""
        outer, location, self._block = self._block, self._location, []
        for op in region.ops:
            self._location = op.location
            self._operation(op)
        self._location = location
        self._move(destinations, {x for op in region.ops for x in op.results})
        block, self._block = self._block, outer
        return block

    def _operation(self, op: Op) -> None:
        primitive = op.primitive
        is_eager = materialization.is_eager(op)
        if isinstance(primitive, ops.Scan):
            self._lowered_scans.add(op)
        if isinstance(primitive, ops.Define):
            self._values.symbols[primitive.symbol] = self._values.scalars[op[primitive.value]]
        elif isinstance(primitive, ops.BufferWrite):
            self._write(op, primitive)
        elif isinstance(primitive, ops.Dot):
            self._dot(op)
        elif isinstance(primitive, ops.For | ops.While):
            self._loop(op, primitive)
        elif isinstance(primitive, ops.If):
            self._branch(op)
        elif isinstance(primitive, ops.Reducing) and is_eager:
            self._reduce(op, primitive)
        elif not op.results[0].shape:
            self._scalar(op.result)
        elif tiles := [
            x for x in op.results if x in self._used and (is_eager or x in self._materialized)
        ]:
            self._materialize(tiles)

    def _point(self, shape: symbolic.Shape) -> Point:
        """Nests over equal extents get the same axes, so that they can be fused."""
        keys = enumerate(self._values.sizes(shape))
        return tuple(self._axes.setdefault(key, inlining.new_axis(key[1])) for key in keys)

    def _add_nest(
        self, point: Point, *steps: st.Assign | st.Reduction, reduced: tuple[Axis, ...] = ()
    ) -> None:
        self._block.append(Nest(self._location, axes_of(point), list(steps), reduced))

    def _slot(self, value: Value) -> Slot:
        capacity = materialization.capacity(value, self._policy)
        if symbolic.is_static(bounds := symbolic.bounds_of(value.shape)):
            capacity = tuple(map(int, bounds))
        if capacity is None:
            raise LimitError(
                f"this {value.type} must be held in scratch, because the tile that is computed "
                "from it is too large to be. Work in smaller tiles.",
                self._location,
            )
        return Slot(value.dtype, self._values.sizes(value.shape), capacity, self._location)

    def _scan_slot(self, value: Value) -> Slot:
        """It is flat, so that any number of its extents may be known only at run time."""
        count = functools.reduce(indices.mul, self._values.sizes(value.shape))
        room = min(self._scan_room, nodes.static_value(count) or self._scan_room)
        return Slot(value.dtype, (count,), (room,), self._location)

    def _declare(self, value: Value) -> Slot | Var:
        """Give a value storage of its own."""
        if value.shape:
            return self._values.slots.setdefault(value, self._slot(value))
        var = self._values.scalars[value] = Var(value.dtype, (), "v")
        return var

    def _place(self, value: Value, point: Point) -> Place:
        place = self._declare(value)
        return indices.locate(place, point) if isinstance(place, Slot) else place

    def _scalar(self, value: Value) -> None:
        inliner = Inliner(self._values)
        node = inliner.run(inliner.compute(value, ()))
        # These have the same value wherever they are used, so they need no variable.
        is_linear = isinstance(node, nodes.Linear) and all(isinstance(x, Var) for x in node.args)
        if is_linear or isinstance(node, nodes.Immediate | Var):
            self._values.scalars[value] = node
        else:
            self._add_nest((), st.Assign(self._place(value, ()), node))

    def _materialize(self, tiles: Sequence[Value]) -> None:
        point = self._point(tiles[0].shape)
        inliner = Inliner(self._values, axes_of(point))
        slots = [self._scan_slot(x) if x.op in self._scans else self._slot(x) for x in tiles]
        steps = []
        for value, slot in zip(tiles, slots, strict=True):
            node = inliner.element(value, point)
            self._sources[value] = node, point
            place = self._values.element_of(slot, value, point, inlining.fits(slot))
            steps.append(st.Assign(place, node))
        self._values.slots.update(zip(tiles, slots, strict=True))
        self._add_nest(point, *steps)

    def _copy(self, value: Value, slot: Slot) -> None:
        point = self._point(value.shape)
        node = Inliner(self._values, axes_of(point)).element(value, point)
        self._add_nest(point, st.Assign(indices.locate(slot, point), node))

    def _move(self, destinations: Sequence[tuple[Value, Slot]], local: set[Value]) -> None:
        """Copy as if all at once: each tile gets its own slot before any destination changes."""
        sources: list[Slot] = []
        for value, _ in destinations:
            slot = self._values.slots.get(value)
            if slot is None or value not in local or slot in sources or value.op in self._scans:
                slot = self._slot(value)
                self._copy(value, slot)
            sources.append(slot)
        effects_of = functools.cache(st.effects_of)
        copies = [
            (source, value, target)
            for source, (value, target) in zip(sources, destinations, strict=True)
            if not storage.coalesce(self._block, source, target, effects_of)
        ]
        for source, value, target in copies:
            point = self._point(value.shape)
            there, here = indices.locate(target, point), indices.locate(source, point)
            self._add_nest(point, st.Assign(there, nodes.read(here)))

    def _write(self, op: Op, write: ops.BufferWrite) -> None:
        point = self._point(write.shape)
        inliner = Inliner(self._values, axes_of(point))
        target = inliner.run(inliner.locate(op, write, point))
        step = st.Assign(target, inliner.element(op[write.value], point))
        if isinstance(write, ops.Atomic):
            step.atomically = write.combine
            step.old = self._place(op.result, point) if op.result in self._used else None
        if isinstance(write, ops.CompareAndSwap):
            step.expected = inliner.element(op[write.expected], point)
        self._add_nest(point, step)

    def _reduce(self, op: Op, reduce: ops.Reducing) -> None:
        point = self._point(op[reduce.source].shape)
        reduced = axes_of([point[axis] for axis in reduce.axes])
        monoid, values = Inliner(self._values, reduced).terms(op, reduce, point)
        kept = tuple(index for axis, index in enumerate(point) if axis not in reduce.axes)
        step = st.Reduction(self._place(op.result, kept), monoid, values)
        self._add_nest(point, step, reduced=reduced)

    def _dot(self, op: Op) -> None:
        row, column = point = self._point(op.result.shape)
        start = Inliner(self._values).element(op[ops.Dot.acc], point)
        if materialization.is_thin(op):
            total = self._thin_product(op, row, column)
            result = self._place(op.result, point)
            self._add_nest(point, st.Assign(result, nodes.apply("add", start.dtype, start, total)))
            return
        operands, result = self._policy.operands(op), self._place(op.result, point)
        assert isinstance(row, Axis) and isinstance(column, Axis) and not isinstance(result, Var)
        axes = row, column
        if chunk := self._policy.depth_chunk(op):
            self._add_nest(point, st.Assign(result, start))
            self._dot_in_chunks(operands, result, axes, chunk)
            return
        left, right = (self._values.slots[x] for x in operands)
        live = row.extent, column.extent, left.extents[1]
        if self._policy.skips_padding:
            live = self._live_extents(operands)
        self._block.append(st.Contraction(self._location, result, left, right, start, axes, live))

    def _live_extents(self, operands: Sequence[Value]) -> tuple[Node, Node, Node]:
        """The rows, columns and depth beyond which a product has only padding, which it skips."""
        left, right = slots = [self._values.slots[x] for x in operands]
        sources = map(self._sources.get, operands)
        (rows, left_depth), (right_depth, columns) = map(_nonzero_extents, slots, sources)
        rows = self._if_finite(rows, left.extents[0], right)
        columns = self._if_finite(columns, right.extents[1], left)
        if left.extents[1] in (left_depth, right_depth):
            return rows, columns, left.extents[1]
        return rows, columns, indices.maximum(left_depth, right_depth)

    def _if_finite(self, live: Node, full: Node, other: Slot) -> Node:
        """Zero times infinity is NaN, so padding is skipped only if the other side is finite."""
        if live is full or not other.dtype.is_float:
            return live
        is_ragged = nodes.apply("lt", dtypes.bool, live, full)
        # A tile with no padding checks zero rows, so it pays nothing.
        extents = nodes.where(is_ragged, other.extents[0], indices.ZERO), other.extents[1]
        axes = tuple(Axis(dtypes.index, (), extent) for extent in extents)
        element = nodes.read(Element(other, axes, ()))
        zero_or_nan = nodes.apply("sub", other.dtype, element, element)
        (total,) = nodes.fold(nodes.reduction_monoid("sum", other.dtype), [zero_or_nan], axes)
        extent = nodes.where(nodes.apply("eq", dtypes.bool, total, total), live, full)
        var = Var(dtypes.index, (), "v")
        self._add_nest((), st.Assign(var, extent))
        return var

    def _thin_product(self, dot: Op, row: Node, column: Node) -> Node:
        left, right = dot[ops.Dot.left], dot[ops.Dot.right]
        inner, inliner = inlining.new_axis(self._values.size(left.shape[1])), Inliner(self._values)
        pair = inliner.element(left, (row, inner)), inliner.element(right, (inner, column))
        term = nodes.as_term(nodes.apply("mul", dot.result.dtype, *pair))
        monoid = nodes.reduction_monoid("sum", dot.result.dtype)
        if self._policy.folds_thin_products or not isinstance(inner, Axis):
            return nodes.fold(monoid, [term], axes_of([inner]))[0]
        total = indices.locate(self._slot(dot.result), (row, column))
        self._add_nest((row, inner, column), st.Reduction(total, monoid, (term,)), reduced=(inner,))
        return nodes.read(total)

    def _dot_in_chunks(
        self, operands: Sequence[Value], result: Element, axes: tuple[Axis, Axis], chunk: int
    ) -> None:
        """Adds to the result, and materialises only `chunk` of the operands' depth at a time."""
        (rows, depth), (_, columns) = (map(int, x.shape) for x in operands)
        count = nodes.const(-(-depth // chunk))
        counter = Var(dtypes.index, (), "i", True, count)
        body: list[Statement] = []
        slots = []
        shapes = (rows, chunk), (chunk, columns)
        for value, shape, inner in zip(operands, shapes, (1, 0), strict=True):
            point = self._point(shape)
            at = list(point)
            at[inner] = indices.add(indices.mul(counter, chunk), point[inner])
            element = Inliner(self._values, axes_of(point)).element(value, tuple(at))
            is_inside = indices.in_range(at[inner], nodes.const(depth))
            slots.append(Slot(value.dtype, self._values.sizes(shape), shape, self._location))
            element = nodes.where(is_inside, element, nodes.zero(value.dtype))
            step = st.Assign(indices.locate(slots[-1], point), element)
            body.append(Nest(self._location, axes_of(point), [step]))
        live = axes[0].extent, axes[1].extent, nodes.const(chunk)
        left, right = slots
        so_far = nodes.read(result)
        body.append(st.Contraction(self._location, result, left, right, so_far, axes, live))
        bounds = indices.ZERO, count, indices.ONE
        self._block.append(st.ForLoop(self._location, body, [], counter, bounds))

    def _loop(self, op: Op, loop: ops.For | ops.While) -> None:
        values, (body,) = self._values, op.regions
        scalars: list[tuple[Var, Value, Value]] = []
        tiles: list[tuple[Value, Slot]] = []
        for initial, argument, yielded, result in loop.carried(op):
            place = self._declare(argument)
            if isinstance(place, Slot):
                self._copy(initial, place)
                values.slots[result] = place
                tiles.append((yielded, place))
            else:
                values.scalars[result] = place
                scalars.append((place, initial, yielded))
        statement: st.LoopStatement
        if isinstance(loop, ops.While):
            statement = st.WhileLoop(op.location, [], [])
            conditions = op[loop.condition], loop.next_condition(op)
            scalars.insert(0, (Var(dtypes.bool, (), "v"), *conditions))
        else:
            start, stop, step = (values.scalars[x] for x in loop.controls(op))
            starts_nonnegative = isinstance(start, nodes.Immediate) and start.value >= 0
            is_upward = starts_nonnegative and isinstance(step, nodes.Immediate) and step.value > 0
            counter = Var(dtypes.index, (), "i", is_upward, stop if is_upward else None)
            values.scalars[loop.counter(op)] = counter
            statement = st.ForLoop(op.location, [], [], counter, (start, stop, step))
        outer, values.before_loop = values.before_loop, frozenset(self._lowered_scans)
        statement.body = self.block(body, tiles)
        values.before_loop = outer
        statement.carried = [Carry(x, values.scalars[a], values.scalars[b]) for x, a, b in scalars]
        self._block.append(statement)

    def _branch(self, op: Op) -> None:
        places = [self._declare(result) for result in op.results]
        arms, sides = [], []
        for arm in op.regions:
            pairs = list(zip(arm.yields, places, strict=True))
            tiles = [(x, place) for x, place in pairs if isinstance(place, Slot)]
            arms.append(self.block(arm, tiles))
            sides.append([self._values.scalars[x] for x, place in pairs if isinstance(place, Var)])
        results = list(zip([x for x in places if isinstance(x, Var)], *sides, strict=True))
        condition = self._values.scalars[op[ops.If.condition]]
        self._block.append(st.Branch(op.location, condition, (arms[0], arms[1]), results))


def _nonzero_extents(slot: Slot, source: tuple[Node, Point] | None) -> list[Node]:
    """How far along each axis a slot can be nonzero, given the expression that filled it."""
    extents = list(slot.extents)
    if source is None:
        return extents
    node, point = source
    while isinstance(node, nodes.Apply) and node.name == "cast":
        node = node.args[0]
    if not (isinstance(node, nodes.Read) and nodes.is_zero(node.pad)):
        return extents
    for guard in node.element.guards:
        if not (isinstance(guard, nodes.Apply) and guard.name == "in_range"):
            continue
        index, size = guard.args
        for position, axis in enumerate(point):
            parts = indices.split_off(index, axis) if isinstance(axis, Axis) else None
            if parts and parts[0] == 1 and not parts[1].axes and _is_invariant(parts[1]):
                extents[position] = indices.clamp(indices.sub(size, parts[1]), extents[position])
    return extents


def _is_invariant(node: Node) -> bool:
    """Whether it has the same value at the product as it had at the load."""
    return not any(isinstance(part, nodes.Read) for part in nodes.walk([node]))
