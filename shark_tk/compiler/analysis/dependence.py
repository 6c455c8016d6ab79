"""Memory dependence analysis: which accesses to a buffer can touch the same elements."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy

from shark_tk.ir import ops, symbolic
from shark_tk.ir.core import Op, Program, Region, Value
from shark_tk.ir.polynomials import Polynomials


def overwritten_loads(program: Program, is_eager: Callable[[Op], bool]) -> set[Op]:
    """The loads that cannot stay lazy, because a write may reach their elements first.

    A lazy load reads memory only when the eager operation that needs its value runs.
    """
    return _AntiDependences(program, is_eager).overwritten


def wholly_written(program: Program) -> frozenset[str]:
    """The buffers that are never read and, unless the grid is empty, have every element stored.

    Nothing depends on what they held before, so they need no zero fill.
    """
    read = {op.primitive.reads.name for op in program.body.walk() if op.primitive.reads}
    stores = [(op, op.primitive) for op in program.body.ops if isinstance(op.primitive, ops.Store)]
    covered = {store.buffer.name for op, store in stores if _covers(program, op, store)}
    return frozenset(covered - read) | program.covered


def _covers(program: Program, op: Op, store: ops.Store) -> bool:
    """Whether each dim is stored whole, or in blocks along a grid axis of its own."""
    if ops.constant_of(op[store.mask].primitive) is not True or store.is_indirect(op):
        return False
    polynomials, axes = Polynomials("c"), []
    for start, ramp, size in zip(op[store.starts], store.ramps, store.buffer.shape, strict=True):
        if ramp and ramp.step != 1:
            return False
        extent: symbolic.Dim = store.shape[ramp.axis] if ramp else 1
        first = polynomials.of(start)
        if first == 0 and extent == symbolic.as_extent(size):
            continue
        counter = first / extent if extent != 0 else None
        primitive = polynomials.opaque[counter].primitive if counter in polynomials.opaque else None
        if not isinstance(primitive, ops.ProgramId) or primitive.axis in axes:
            return False
        if program.grid[primitive.axis] != symbolic.CeilDiv(size, extent):
            return False
        axes.append(primitive.axis)
    return True


class _SplitIndex(NamedTuple):
    """An index, with its constant term apart so that most pairs compare without sympy."""

    varying: sympy.Expr
    offset: int


class _IndexRange(NamedTuple):
    first: _SplitIndex
    last: _SplitIndex


class _ProgramPoint(NamedTuple):
    """An operation's number in program order, and the loops around it."""

    number: int
    loops: tuple[Op, ...]


class _AntiDependences:
    """Looks for a write between each lazy load and each eager operation that reads through it."""

    def __init__(self, program: Program, is_eager: Callable[[Op], bool]) -> None:
        self._is_eager = is_eager
        self.overwritten: set[Op] = set()
        self._polynomials = Polynomials("h")
        self._points: dict[Op, _ProgramPoint] = {}
        self._ends: dict[Op, int] = {}  # the first number after each operation's regions
        self._writes: dict[str, list[Op]] = {}  # to each buffer, in order
        self._definitions: dict[symbolic.Symbol, Value] = {}  # the latest of each extent
        self._defined_at: dict[Op, dict[symbolic.Symbol, Value]] = {}
        self._ranges = functools.cache(self._find_ranges)
        # The loads behind each lazy value. One is *aligned* if element i reads only its element i.
        self._loads: dict[Value, dict[Op, bool]] = {}
        # Each place where lazy loads are evaluated, and the operation there. None for a yield.
        self._reads: list[tuple[dict[Op, bool], _ProgramPoint, Op | None]] = []
        scans = [op for op in program.body.walk() if isinstance(op.primitive, ops.Scan)]
        self._lazy_scans = [op for op in scans if not is_eager(op)]
        self._visit(program.body, ())
        for loads, point, reader in self._reads:
            for load, is_aligned in loads.items():
                if load not in self.overwritten and self._clashes(load, is_aligned, point, reader):
                    self.overwritten.add(load)

    def _visit(self, region: Region, loops: tuple[Op, ...]) -> None:
        for op in region.ops:
            point = self._points[op] = _ProgramPoint(len(self._points), loops)
            if isinstance(op.primitive, ops.Define):
                self._definitions[op.primitive.symbol] = op[ops.Define.value]
            if isinstance(op.primitive, ops.BufferAccess):
                used = symbolic.value_symbols_in(op.primitive.shape)
                self._defined_at[op] = {sym: self._definitions[sym] for sym in used}
            if op.primitive.writes:
                self._writes.setdefault(op.primitive.writes.name, []).append(op)
            loads = self._behind(op.operands, op)
            if self._is_eager(op):
                self._reads.append((loads, point, op))
            else:
                if isinstance(op.primitive, ops.Load) and op.primitive.buffer.is_written:
                    loads[op] = True
                self._loads.update(dict.fromkeys(op.results, loads))
            for nested in op.regions:
                self._visit(nested, (*loops, op) if isinstance(op.primitive, ops.Loop) else loops)
            self._ends[op] = len(self._points)
        end = _ProgramPoint(len(self._points), loops)
        self._reads.append((self._behind(region.yields), end, None))

    def _behind(self, values: Sequence[Value], user: Op | None = None) -> dict[Op, bool]:
        """The lazy loads behind these operands, and whether each is still aligned in `user`."""
        loads: dict[Op, bool] = {}
        for value in values:
            keeps_alignment = user is not None and self._keeps_alignment(user, value)
            for load, is_aligned in self._loads.get(value, {}).items():
                loads[load] = loads.get(load, True) and is_aligned and keeps_alignment
        return loads

    def _keeps_alignment(self, user: Op, operand: Value) -> bool:
        if isinstance(user.primitive, ops.BufferAccess):
            return operand.shape == user.primitive.shape
        if isinstance(user.primitive, ops.Scan):
            return self._lazy_scans == [user]  # a lone scan reads each element once, in order
        return isinstance(user.primitive, ops.Pointwise) and operand.shape == user.result.shape

    def _clashes(self, load: Op, is_aligned: bool, read: _ProgramPoint, reader: Op | None) -> bool:
        """Whether a write between the load and the point of its `read` may reach its elements."""
        loaded = self._points[load]
        # In a loop that the load precedes, the read also follows the writes of earlier iterations.
        later = [loop for loop in read.loops if loop not in loaded.loops]
        end = self._ends[later[0]] if later else read.number + (reader is not None)
        writes = self._writes.get(_access(load).buffer.name, [])
        first, last = (
            bisect.bisect_left(writes, number, key=lambda write: self._points[write].number)
            for number in (loaded.number, end)
        )
        for write in writes[first:last]:
            # An update in place reads each element just before it writes that same one.
            is_update = write is reader and is_aligned and not later and self._is_same(load, write)
            if not is_update and self._may_overlap(load, write):
                return True
        return False

    def _is_same(self, load: Op, write: Op) -> bool:
        """Whether they have the same elements in the same order, if they have any in common."""
        a, b = _access(load), _access(write)
        if (a.shape, a.ramps) != (b.shape, b.ramps):
            return False
        dims = zip(a.ramps, self._ranges(load), self._ranges(write), strict=True)
        return all(mine and other and (mine == other or not ramp) for ramp, mine, other in dims)

    def _may_overlap(self, load: Op, write: Op) -> bool:
        for a, b in zip(self._ranges(load), self._ranges(write), strict=True):
            if a and b and (_is_beyond(a.first, b.last) or _is_beyond(b.first, a.last)):
                return False
        return True

    def _find_ranges(self, op: Op) -> list[_IndexRange | None]:
        """The positions that an access covers in each dim, or None where it gathers."""
        primitive, ranges = _access(op), list[_IndexRange | None]()
        for start, ramp in zip(op[primitive.starts], primitive.ramps, strict=True):
            if start.shape:
                ranges.append(None)
                continue
            first = last = self._polynomials.of(start)
            if ramp:
                last = first + ramp.step * (self._length(op, primitive.shape[ramp.axis]) - 1)
            ends = (last, first) if ramp and ramp.step < 0 else (first, last)
            ranges.append(_IndexRange(*map(_split, ends)))
        return ranges

    def _length(self, op: Op, extent: symbolic.Dim) -> symbolic.Dim:
        """An extent, in the starts' symbols. It may be negative: an empty access meets nothing."""
        known = {sym: self._polynomials.of(x) for sym, x in self._defined_at[op].items()}
        return symbolic.substitute(symbolic.unclamped(extent), known)


def _split(position: sympy.Expr) -> _SplitIndex:
    offset, varying = position.as_coeff_Add()
    return _SplitIndex(varying, int(offset)) if offset.is_Integer else _SplitIndex(position, 0)


def _is_beyond(a: _SplitIndex, b: _SplitIndex) -> bool:
    # Indices wrap, so a gap with a huge constant in it proves nothing.
    return 0 < a.offset - b.offset < 1 << 31 and _is_at_least(a.varying, b.varying)


@functools.lru_cache(maxsize=1024)
def _is_at_least(a: sympy.Expr, b: sympy.Expr) -> bool:
    gap = a - b
    return bool(gap.is_nonnegative) and all(abs(n) < 1 << 31 for n in gap.atoms(sympy.Integer))


def _access(op: Op) -> ops.BufferAccess:
    assert isinstance(op.primitive, ops.BufferAccess)
    return op.primitive
