"""Loop-carried dependences through memory, which decide if iterations may run side by side.

Side by side, each access is made for all the iterations before the next is made for any. That goes
wrong only if an access touches what a later one in the body touched in an earlier iteration.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import sympy

from shark_tk.compiler.analysis.uniformity import Uniformity
from shark_tk.ir import ops, symbolic, use_def
from shark_tk.ir.core import Op, Value
from shark_tk.ir.polynomials import Polynomials

_NEAR = 64  # accesses that are known to be closer than this would be apart only in short loops
_MAX_TESTS = 16
_MAX_ACCESSES = 64


class Separation(NamedTuple):
    """Two accesses' indices in one dim, which a test before the loop may show to be harmless."""

    distance: sympy.Expr  # the earlier access's index less the later one's, in the first iteration
    steps: tuple[int, int]  # of each, from one iteration to the next
    is_ordered: bool  # whether the earlier one is always made first within an iteration


class Doubts(NamedTuple):
    """What the analysis leaves to run time."""

    tests: list[tuple[Separation, ...]]  # for each pair of accesses, those of which one must hold
    # The iterations that may overwrite what all of them read, as `d[i, j]` may `d[i, k]`. Those
    # that follow such an iteration must not run beside it.
    cuts: list[sympy.Expr]


class LoopDependences:
    """The analysis of one `For`. The symbols in a distance stand for the values in `opaque`."""

    def __init__(self, loop: Op, uniformity: Uniformity) -> None:
        (self._body,), self._steps = loop.regions, uniformity.steps
        self._polynomials = polynomials = Polynomials("d", least_bits=64)
        self.opaque = polynomials.opaque
        counter = self._body.arguments[0]
        self._first = {polynomials.of(counter): polynomials.of(loop[ops.For.start])}
        self._counter, self._local = counter, use_def.local_values(self._body) - {counter}
        inner = (op.regions[0] for op in self._body.walk() if isinstance(op.primitive, ops.Loop))
        self._repeated = {op for region in inner for op in region.walk()}

    def doubts(self) -> Doubts | None:
        """None if the iterations can never run side by side."""
        every = [(op, op.primitive.reads or op.primitive.writes) for op in self._body.walk()]
        written = {buffer for op, buffer in every if op.primitive.writes}
        accesses = [(op, buffer) for op, buffer in every if buffer in written]
        if len(accesses) > _MAX_ACCESSES:
            return None
        tests, cuts = dict[tuple[Separation, ...], None](), dict[sympy.Expr, None]()
        for (a, mine), (b, other) in itertools.combinations_with_replacement(accesses, 2):
            if mine == other and (a.primitive.writes or b.primitive.writes):
                found = self._separations(a, b)
                if any(map(_always_holds, found)):
                    continue
                if cut := next((x for x in found if x.is_ordered and x.steps == (0, 1)), None):
                    cuts[cut.distance] = None
                else:
                    tests[tuple(filter(_may_hold, found))] = None
        is_possible = () not in tests and len(tests) + len(cuts) <= _MAX_TESTS
        return Doubts(list(tests), list(cuts)) if is_possible else None

    def _separations(self, a: Op, b: Op) -> list[Separation]:
        found, is_ordered = [], self._repeated.isdisjoint((a, b))
        for (one, step), (other, other_step) in zip(*map(self._indices, (a, b)), strict=True):
            if one is not None and other is not None:
                found.append(Separation(sympy.expand(one - other), (step, other_step), is_ordered))
        return found

    def _indices(self, op: Op) -> list[tuple[sympy.Expr | None, int]]:
        """Each dim's first index and its step, where those are the same throughout the loop."""
        assert isinstance(op.primitive, ops.BufferAccess)
        return [
            (None if ramp or start.shape else self._first_index(start), self._steps.get(start, 0))
            for start, ramp in zip(op[op.primitive.starts], op.primitive.ramps, strict=True)
        ]

    def _first_index(self, start: Value) -> sympy.Expr | None:
        index = self._polynomials.of(start)
        symbols = symbolic.value_symbols_in([index])
        values = [self.opaque.get(x) for x in symbols]
        if None in values or not self._local.isdisjoint(values):
            return None
        is_linear = start in self._steps or self._counter not in values
        return index.xreplace(self._first) if is_linear else None


def _known_distance(separation: Separation) -> int | None:
    distance = separation.distance
    return int(distance) if distance.is_Integer and abs(distance) < 1 << 62 else None


def _always_holds(separation: Separation) -> bool:
    distance, (step, other) = _known_distance(separation), separation.steps
    if distance is None or step != other:
        return False
    if not step:
        return distance != 0
    return not distance or distance % step != 0 or (separation.is_ordered and distance * step > 0)


def _may_hold(separation: Separation) -> bool:
    distance, (step, other) = _known_distance(separation), separation.steps
    return distance is None or abs(distance) >= _NEAR or (step != other and distance != 0)
