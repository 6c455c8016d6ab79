"""Covers a matrix with patches, of which only those at an edge check their bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shark_tk.compiler.cpu.interior import find_interior
from shark_tk.compiler.cpu.lanes import LaneEvaluator
from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.numbers import Num, constant, greater, lesser, select
from shark_tk.compiler.plan.nodes import Axis, Element

# Takes the corner along the strip, whether the patch is inside, and the carried values.
Patch = Callable[[Num, bool, list[Num]], list[Num]]


class Side(NamedTuple):
    axis: Axis
    end: Num
    step: int  # a power of two, which divides the extent


class Patches:
    """Strips lie one after another `across`, and the patches of each go `along`."""

    def __init__(
        self, emitter: LaneEvaluator, across: Side, along: Side, elements: Iterable[Element]
    ) -> None:
        self._emitter, self._across, self._along = emitter, across, along
        guards = [guard for element in elements for guard in element.guards]
        rows, columns = (
            find_interior(side.axis, [x for x in guards if x.axes <= {side.axis}], ())
            for side in (across, along)
        )
        self._bounds = emitter.values((rows.start, rows.stop, columns.start, columns.stop))
        self._proved = rows.guards | columns.guards

    def each(self, patch: Callable[[Num, Num, bool], None]) -> None:
        def strip(row: Num) -> None:
            def step(column: Num, is_inside: bool, _: list[Num]) -> list[Num]:
                patch(row, column, is_inside)
                return []

            self.along(row, [], step)

        count(self._across.end, self._across.step, strip)

    def along(self, row: Num, initial: Sequence[Num], patch: Patch) -> list[Num]:
        emitter, along, (top, bottom, left, right) = self._emitter, self._along, self._bounds

        def run(first: Num, last: Num, is_inside: bool, carried: Sequence[Num]) -> list[Num]:
            def step(column: Num, carried: list[Num]) -> list[Num]:
                with emitter.scope(), emitter.assuming(self._proved if is_inside else ()):
                    return patch(column, is_inside, carried)

            return control.loop(first, last, along.step, carried, step)

        is_clear = (row >= top) & (row + self._across.step <= bottom) & (left == 0)
        whole = select(is_clear, greater(right, 0) & -along.step, 0)
        carried = run(constant(0), lesser(whole, along.end), True, initial)
        return run(whole, along.end, False, carried) if self._proved else carried


def count(end: Num, step: int, body: Callable[[Num], object]) -> None:
    """A loop from 0 that carries nothing."""

    def trip(counter: Num, _: list[Num]) -> list[Num]:
        body(counter)
        return []

    control.loop(0, end, step, [], trip)
