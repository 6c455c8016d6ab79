"""Tapes: memory in which a program keeps what its reverse sweep needs. The launch provides it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shark_tk.compiler.autodiff.footprints import Footprints
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Buffer, BufferRole, Op, Program, TileType, Value
from shark_tk.ir.symbolic import Dim, Shape, Symbol


@dataclass(frozen=True)
class Tape(Buffer):
    """A program writes each element before it reads it, so the next one can use the same memory."""

    is_private = True


@dataclass(frozen=True)
class Gauge(Buffer):
    """Takes the greatest of a count that depends on data, which gives `symbol` its value."""

    @property
    def symbol(self) -> Symbol:
        return symbolic.symbol(f"{self.name}.value")


class Accumulate(ops.Atomic):
    """An addition to memory that accumulation.py is free to order. Its result is never used."""


class UniqueNames:
    """Gives names that are not yet taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def fresh(self, stem: str) -> str:
        name, number = stem, len(self._taken)
        while name in self._taken:
            name, number = f"{stem}_{number}", number + 1
        self._taken.add(name)
        return name


class TapeBuilder(OpBuilder):
    """Builds a derived program, and collects the buffers that it needs."""

    def __init__(self, forward: Program, names: UniqueNames) -> None:
        super().__init__(tag="g")
        self.footprints, self._names = Footprints(forward), names
        self.buffers: list[Buffer] = []
        self.gauges: dict[Op | Dim, Gauge] = {}  # for the forward's loops and extents
        self.originals: dict[Symbol, Dim] = {}  # the forward's symbol for each of ours

    def temporary(
        self, stem: str, dtype: dtypes.DType, shape: Shape, kind: type[Buffer] = Buffer
    ) -> Buffer:
        self.buffers.append(kind(self._names.fresh(stem), BufferRole.TEMPORARY, dtype, shape))
        return self.buffers[-1]

    def tape(self, type: TileType, loops: Sequence[Op] = ()) -> Buffer:
        """Room for one tile in each iteration of these loops of the forward."""
        extents = [symbolic.substitute(dim, self.originals) for dim in type.shape]
        shape = tuple(map(self._capacity, (*loops, *extents)))
        return self.temporary("tape", type.dtype, shape, Tape)

    def _capacity(self, subject: Op | Dim) -> Dim:
        if (bound := self.footprints.greatest(subject)) is not None:
            return bound
        if subject not in self.gauges:
            gauge = self.temporary("gauge", dtypes.i32, (), Gauge)
            assert isinstance(gauge, Gauge)
            self.gauges[subject] = gauge
        return self.gauges[subject].symbol

    def _place(self, shape: Shape, leading: Sequence[Value]) -> tuple[ops.Ramps, list[Value]]:
        ramps = (None,) * len(leading) + tuple(map(ops.Ramp, range(len(shape))))
        starts = [*leading, *[self.constant(0)] * len(shape)]
        return ramps, [*starts, self.constant(True, dtypes.bool)]

    def write(self, tape: Buffer, value: Value, iterations: Sequence[Value] = ()) -> None:
        ramps, operands = self._place(value.shape, iterations)
        self.add(ops.Store(value.shape, ramps, tape), *operands, value)

    def accumulate(self, buffer: Buffer, value: Value) -> None:
        ramps, operands = self._place(value.shape, ())
        self.add(Accumulate(value.shape, ramps, buffer, "add"), *operands, value)

    def read(self, tape: Buffer, shape: Shape, iterations: Sequence[Value] = ()) -> Value:
        ramps, operands = self._place(shape, iterations)
        return self.value(ops.Load(shape, ramps, tape), *operands, self.constant(0, tape.dtype))

    def spill(self, value: Value) -> Value:
        """The same tile, by way of a tape if it has a run-time extent.

        Scratch could hold such a tile only at the price of a compile for each size.
        """
        if symbolic.is_static(value.shape):
            return value
        self.write(tape := self.tape(value.type), value)
        return self.read(tape, value.shape)

    def measure(self, subject: Op | Dim, count: Value) -> None:
        """Notes a loop's iterations, or an extent, if a tape's size depends on it."""
        if gauge := self.gauges.get(subject):
            most = dtypes.integer_range(gauge.dtype)[1]
            narrow = self.value(ops.Cast(gauge.dtype), self.apply("minimum", count, most))
            self.add(ops.Atomic((), (), gauge, "maximum"), self.constant(True, dtypes.bool), narrow)
