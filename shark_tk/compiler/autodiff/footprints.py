"""Which programs, iterations and lanes can touch the same elements of a buffer.

Each index is an expression in *variables*: program ids, loop counters, positions along a tile's
axes, and the values that are opaque to this analysis. Accesses *separate* a variable if two of its
values never lead them to the same element.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy

from shark_tk.ir import ops, symbolic, use_def
from shark_tk.ir.core import Op, Program, Region, Value
from shark_tk.ir.symbolic import ALGEBRA, Dim, Symbol

_Point: TypeAlias = tuple[sympy.Expr, ...]  # a position along each axis of a tile
_Variables: TypeAlias = frozenset[Symbol]

_MAX_DEPTH = 40  # a longer chain of arithmetic is opaque
_MAX_NODES = 40  # and so is a larger expression
_MAX_BOUNDS = 4
_MAX_COMPARED = 64  # more accesses than this are taken to overlap, since each pair costs time
_MAX_CONSTANT = 1 << 31  # indices wrap, so a huge constant proves nothing
_ZERO = sympy.S.Zero


class SlidingWindow(NamedTuple):
    """In some dim, each step of a variable moves a window of `width` elements by `stride`."""

    stride: Dim
    width: Dim

    @property
    def is_disjoint(self) -> bool:
        return symbolic.is_nonnegative(sympy.expand(self.stride - self.width))


class Footprints:
    """The analysis of one program, which must not change while this is in use."""

    def __init__(self, program: Program) -> None:
        self._numbers = itertools.count()
        self._ranges: dict[Symbol, tuple[sympy.Expr, sympy.Expr]] = {}  # the least and greatest
        self._spacings: dict[Symbol, int] = {}  # of a counter, if its start is the same throughout
        self._varies_with: dict[Symbol, _Variables] = {}  # for each opaque value
        self._sources: dict[Value, _Variables] = {}  # the ids and counters that a value depends on
        self._defined: dict[Symbol, Value] = {}
        self._counters: dict[Op, Symbol] = {}
        self._known: dict[tuple[Value, _Point], sympy.Expr] = {}
        self._parts: dict[tuple[str, object, sympy.Expr], Symbol] = {}  # of split ids
        self.parents: dict[Op, tuple[tuple[Op, Region], ...]] = {}  # from the outermost
        self.ids = [self._id_variables(program, axis) for axis in range(len(program.grid))]
        self._all_ids = frozenset(x for axis in self.ids for x in axis)
        self._id_values = [self._id_value(axis) for axis in range(len(program.grid))]
        self._visit(program.body, (), self._all_ids)
        self._from_data = _loaded_values(program.body)
        self._positions = functools.cache(self._find_positions)

    # Questions

    def greatest(self, subject: Op | Dim) -> Dim | None:
        """A bound that the launch knows on a loop's iterations or on an extent, if there is one."""
        if not isinstance(subject, Op):
            count = self._resolved(subject)
        elif isinstance(subject.primitive, ops.For):
            start, stop, step = (self._index(x) for x in subject.primitive.controls(subject))
            if _variables(step) or not (step.is_nonnegative or step.is_nonpositive):
                return None
            sign = 1 if step.is_nonnegative else -1
            count = symbolic.CeilDiv(sign * (stop - start), symbolic.Greatest(1, sign * step))
        else:
            return None
        return next(map(symbolic.as_extent, self._bounds(count, 1, frozenset())), None)

    def loops_around(self, op: Op) -> list[Op]:
        return [x for x, _ in self.parents[op] if isinstance(x.primitive, ops.Loop)]

    def is_indexed_by_data(self, op: Op) -> bool:
        return not self._from_data.isdisjoint(op[_access(op).starts])

    def repeating_axes(self, op: Op) -> list[int]:
        """The grid axes along which every program is sure to make just the same access."""
        parents = [x for x, _ in self.parents[op]]
        if any(isinstance(x.primitive, ops.While) for x in parents):
            return []
        inputs = [*op.operands[:-1], *(y for x in parents for y in x.operands)]
        inputs += [self._defined[x] for x in symbolic.value_symbols_in(_access(op).shape)]
        sources = frozenset().union(*map(self._sources.__getitem__, inputs))
        return [
            axis
            for axis, own in enumerate(self.ids)
            if sources.isdisjoint(own) and self._ranges[own[0]][1] != 0
        ]

    def sharing(self, accesses: Sequence[Op]) -> dict[int, SlidingWindow | None]:
        """The grid axes along which programs can meet, with how far they reach if that is known."""
        fixed = self._separated(accesses, [x for axis in self.ids for x in axis], frozenset())
        return {
            axis: None if len(own) > 1 else next(self._windows(accesses, own[0], fixed), None)
            for axis, own in enumerate(self.ids)
            if not fixed.issuperset(own)
        }

    def has_distinct_lanes(self, op: Op) -> bool:
        """Whether one run of an access names no element twice."""
        lanes = _variables(*self._positions(op)[0])
        outer = self._all_ids.union(map(self._counters.__getitem__, self.loops_around(op)))
        return self._separated([op], lanes, outer) >= lanes

    def are_distinct(self, accesses: Sequence[Op]) -> bool:
        """Whether they name no element twice in the whole of one program."""
        if len(accesses) > _MAX_COMPARED:
            return False
        for op in accesses:
            own = _variables(
                *self._positions(op)[0], *map(self._counters.get, self.loops_around(op))
            )
            if not self._separated([op], own, self._all_ids) >= own:
                return False
        return all(itertools.starmap(self._are_apart, itertools.combinations(accesses, 2)))

    def _are_apart(self, a: Op, b: Op) -> bool:
        for (mine, my_region), (_, region) in zip(self.parents[a], self.parents[b], strict=False):
            if my_region is not region:
                if region in mine.regions:  # the two arms of a branch that runs once
                    return True
                break
            if isinstance(mine.primitive, ops.Loop):
                break
        fixed = self._with_invariants(self._all_ids)
        for pair in zip(self._positions(a)[1], self._positions(b)[1], strict=True):
            for low, high in itertools.permutations(pair):
                ends = itertools.product(self._bounds(low, 1, fixed), self._bounds(high, -1, fixed))
                if any(symbolic.is_nonnegative(sympy.expand(y - x - 1)) for x, y in ends):
                    return True
        return False

    def _separated(
        self, accesses: Sequence[Op], wanted: Collection[Symbol], fixed: _Variables
    ) -> _Variables:
        """`fixed`, and each wanted variable that the element then determines."""
        pending = [x for x in symbolic.by_name(wanted) if x not in fixed]
        for variable in pending:
            least, greatest = self._ranges.get(variable, (_ZERO, sympy.S.One))
            is_single = least == greatest and fixed >= _variables(least)
            if is_single or any(x.is_disjoint for x in self._windows(accesses, variable, fixed)):
                return self._separated(accesses, pending, fixed | {variable})
        return fixed

    def _windows(
        self, accesses: Sequence[Op], variable: Symbol, fixed: _Variables
    ) -> Iterator[SlidingWindow]:
        """One for each dim in which all the accesses follow the variable alike."""
        kept = self._with_invariants(fixed)
        spacing = self._spacings.get(variable, 1)
        if spacing > 1 and not kept >= _variables(self._ranges[variable][0]):
            spacing = 1
        for dim in zip(*(self._positions(op)[1] for op in accesses), strict=True):
            lows, highs = (
                [dict(_lines(self._bounds(x, sign, kept | {variable}), variable)) for x in dim]
                for sign in (-1, 1)
            )
            for slope, base in lows[0].items():
                if not all(slope in x for x in (*lows, *highs)):
                    continue
                least, most = ([sympy.expand(x[slope] - base) for x in y] for y in (lows, highs))
                if not _variables(*least, *most):
                    first = functools.reduce(symbolic.Least, least)
                    width = functools.reduce(symbolic.Greatest, most) - first + 1
                    yield SlidingWindow(
                        symbolic.as_dim(abs(slope) * spacing), symbolic.as_dim(width)
                    )

    def _with_invariants(self, fixed: _Variables) -> _Variables:
        return fixed.union(x for x, sources in self._varies_with.items() if sources <= fixed)

    def _bounds(self, expr: sympy.Expr, sign: int, kept: _Variables) -> list[sympy.Expr]:
        """Upper bounds, or lower ones for a negative sign, that have only the kept variables."""

        def combined(function: Any, args: Sequence[sympy.Expr]) -> list[sympy.Expr]:
            choices = itertools.product(*(self._bounds(x, sign, kept) for x in args))
            return list(itertools.islice(itertools.starmap(function, choices), _MAX_BOUNDS))

        if kept >= _variables(expr) and not (
            _variables(expr) and expr.has(symbolic.IntegerFunction)
        ):
            return [expr]
        if expr.is_Symbol:
            ends = self._ranges.get(expr)
            return self._bounds(ends[sign > 0], sign, kept) if ends else []
        found: list[sympy.Expr] = []
        if expr.is_Add:
            found = combined(sympy.Add, expr.args)
        elif expr.is_Mul:
            factor, rest = expr.as_independent(*_variables(expr))
            if factor != 1 and (factor.is_nonnegative or factor.is_nonpositive):
                inner = sign if factor.is_nonnegative else -sign
                found = [factor * x for x in self._bounds(rest, inner, kept)]
        elif isinstance(expr, symbolic.Least | symbolic.Greatest):
            if isinstance(expr, symbolic.Least) == (sign > 0):
                found = [x for arg in expr.args for x in self._bounds(arg, sign, kept)]
            else:
                found = combined(type(expr), expr.args)
        elif isinstance(expr, symbolic.IntegerFunction):
            divisor = expr.args[1]
            if divisor.is_nonnegative and not _variables(divisor):
                safe = symbolic.Greatest(1, divisor)
                if isinstance(expr, symbolic.FloorMod):
                    found = [safe - 1 if sign > 0 else _ZERO]
                elif safe == divisor or isinstance(divisor, symbolic.Greatest):
                    found = combined(type(expr), expr.args)
        return [expr] * (kept >= _variables(expr)) + found[:_MAX_BOUNDS]

    # Indices as expressions

    def _variable(self, least: Dim | None = None, greatest: Dim | None = None) -> Symbol:
        variable = symbolic.value_symbol(f"f{next(self._numbers)}")
        if least is not None:
            self._ranges[variable] = sympy.S(least), sympy.S(greatest)
        return variable

    def _id_variables(self, program: Program, axis: int) -> list[Symbol]:
        """One variable, or two for an id that is split with `//` and `%`."""
        size, uses = program.grid[axis], set()
        for op in program.body.walk():
            if isinstance(op.primitive, ops.Elementwise) and len(op.operands) == 2:
                left, right = (x.primitive for x in op.operands)
                divisor = right.expr if isinstance(right, ops.Symbolic) else ops.constant_of(right)
                if left == ops.ProgramId(axis) and divisor is not None:
                    uses.add((op.primitive.name, sympy.S(divisor)))
        for name, divisor in sorted(uses, key=str):
            is_split = name == "mod" and ("floordiv", divisor) in uses
            if is_split and divisor.is_nonnegative and not _variables(divisor):
                parts = [self._variable(0, size - 1), self._variable(0, divisor - 1)]
                keys = [(x, ops.ProgramId(axis), divisor) for x in ("floordiv", "mod")]
                self._parts.update(zip(keys, parts, strict=True))
                return parts
        return [self._variable(0, size - 1)]

    def _id_value(self, axis: int) -> sympy.Expr:
        *quotient, rest = self.ids[axis]
        return rest + sum(x * (self._ranges[rest][1] + 1) for x in quotient)

    def _visit(
        self, region: Region, parents: tuple[tuple[Op, Region], ...], around: _Variables
    ) -> None:
        """`around` has the ids, and the counters of the loops round the region."""
        for op in region.ops:
            self.parents[op], primitive, inside = parents, op.primitive, around
            if isinstance(primitive, ops.Define):
                self._defined[primitive.symbol] = op[primitive.value]
            if isinstance(primitive, ops.Loop):
                inside = around | {self._add_counter(op)}
            for nested in op.regions:
                self._sources.update(dict.fromkeys(nested.arguments, inside))
                self._visit(nested, (*parents, (op, nested)), inside)
            sources = around
            if isinstance(primitive, ops.ProgramId):
                sources = frozenset(self.ids[primitive.axis])
            elif primitive.is_pure and not op.regions:
                used = [self._defined.get(x, x) for x in use_def.direct_uses(op)]
                sources = frozenset().union(*(self._sources.get(x, ()) for x in used))
            self._sources.update(dict.fromkeys(op.results, sources))

    def _add_counter(self, loop: Op) -> Symbol:
        counter = self._counters[loop] = self._variable()
        if isinstance(loop.primitive, ops.For):
            self._known[loop.primitive.counter(loop), ()] = counter
            start, stop, step = (self._index(x) for x in loop.primitive.controls(loop))
            if step.is_nonnegative and not _variables(step):
                self._ranges[counter] = start, stop - 1
                if step.is_Integer and step > 1:
                    self._spacings[counter] = int(step)
            elif step.is_negative:
                self._ranges[counter] = stop + 1, start
        return counter

    def _find_positions(self, op: Op) -> tuple[_Point, list[sympy.Expr]]:
        """A variable for each axis of the tile, and the index in each dim of the buffer."""
        access = _access(op)
        point = tuple(
            _ZERO if dim == 1 else self._variable(0, self._resolved(symbolic.unclamped(dim)) - 1)
            for dim in access.shape
        )
        return point, [
            self._index(start, point) + (ramp.step * point[ramp.axis] if ramp else 0)
            for start, ramp in zip(op[access.starts], access.ramps, strict=True)
        ]

    def _resolved(self, dim: Dim) -> sympy.Expr:
        computed = _variables(sympy.S(dim))
        return sympy.S(
            symbolic.substitute(dim, {x: self._index(self._defined[x]) for x in computed})
        )

    def _index(self, value: Value, point: _Point = (), depth: int = _MAX_DEPTH) -> sympy.Expr:
        """An integer's element at a point, which is broadcast to its shape."""
        pairs = zip(point[len(point) - len(value.shape) :], value.shape, strict=True)
        point = tuple(_ZERO if dim == 1 else at for at, dim in pairs)
        if (value, point) not in self._known:
            found = self._expanded(value.op, point, depth - 1) if value.op and depth else None
            if found is None or not _is_modest(found):
                found = self._variable()
                self._varies_with[found] = self._sources[value] | _variables(*point)
            self._known[value, point] = found
        return self._known[value, point]

    def _expanded(self, op: Op, point: _Point, depth: int) -> sympy.Expr | None:
        primitive = op.primitive
        if not all(x.dtype.kind == "signed" for x in (*op.operands, *op.results)):
            return None
        match primitive:
            case ops.Constant():
                return sympy.Integer(primitive.value)
            case ops.Symbolic():
                return self._resolved(primitive.expr)
            case ops.ProgramId():
                return self._id_values[primitive.axis]
            case ops.Arange():
                return point[0]
            case ops.Rearrange():
                at = tuple(point[axis] for axis in primitive.axes)
                return self._index(op[primitive.source], at, depth)
            case ops.Cast() if op[primitive.source].dtype.bits <= primitive.dtype.bits:
                return self._index(op[primitive.source], point, depth)
            case ops.Elementwise(name=name) if name in ALGEBRA and op.result.dtype.bits == 64:
                args = [self._index(x, point, depth) for x in op.operands]
                part = self._parts.get((name, op.operands[0].primitive, args[-1]))
                return sympy.expand(ALGEBRA[name](*args)) if part is None else part
        return None


def _access(op: Op) -> ops.Access:
    assert isinstance(op.primitive, ops.Access)
    return op.primitive


def _variables(*exprs: sympy.Expr) -> _Variables:
    return frozenset(symbolic.value_symbols_in(exprs))


def _is_modest(expr: sympy.Expr) -> bool:
    nodes = list(itertools.islice(sympy.preorder_traversal(expr), _MAX_NODES + 1))
    return len(nodes) <= _MAX_NODES and all(abs(x) < _MAX_CONSTANT for x in nodes if x.is_Integer)


def _lines(bounds: list[sympy.Expr], variable: Symbol) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """The slope and offset of each bound that is linear in the variable, with a known slope."""
    for bound in bounds:
        if parts := symbolic.linear_parts(bound, variable):
            slope, offset = map(sympy.S, parts)
            has_sign = slope.is_nonnegative or slope.is_nonpositive
            if slope != 0 and has_sign and not _variables(slope):
                yield slope, offset


def _loaded_values(body: Region) -> set[Any]:
    """The values that are computed from the contents of an argument."""
    users: dict[Any, list[Any]] = {}
    roots: list[Any] = []
    for op in body.walk():
        primitive = op.primitive
        pairs: list[tuple[Sequence[Any], Any]] = []
        if isinstance(primitive, ops.Loop):
            for initial, argument, yielded, result in primitive.carried(op):
                pairs += [([initial, yielded], argument), ([argument], result)]
            if isinstance(primitive, ops.For):
                pairs.append(([op[primitive.start], op[primitive.step]], primitive.counter(op)))
        elif isinstance(primitive, ops.If):
            pairs += [(sides, result) for result, sides in primitive.choices(op).items()]
        else:
            pairs += [(use_def.direct_uses(op), x) for x in use_def.definitions(op)]
        if written := primitive.writes:
            pairs.append(([op[ops.BufferWrite.value]], written))
        if read := primitive.reads:
            pairs.append(([read], op.result))
            roots += [read] * (not read.is_written)
        for sources, user in pairs:
            for source in sources:
                users.setdefault(source, []).append(user)
    return use_def.reachable(roots, users)
