"""The rules of loads, stores, atomics and gathers from tiles.

The cotangent of an element of a written buffer changes as the sweep goes back. It is the one that
the caller gave, unless a later store has *overwritten* the element, plus the *shadow* that later
loads have added. A buffer has each of those two only if it needs it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from shark_tk.compiler.autodiff.activity import Activity
from shark_tk.compiler.autodiff.cotangents import Cotangents
from shark_tk.compiler.autodiff.tapes import Accumulate, Tape, TapeBuilder
from shark_tk.compiler.autodiff.terms import Term, cotangent_type
from shark_tk.ir import dtypes, ops
from shark_tk.ir.core import Buffer, Op, Program, Region, TileType, Value


@dataclasses.dataclass
class _Elements:
    """The elements that an access names, in any buffer of the same shape."""

    b: TapeBuilder
    access: ops.Access
    operands: Sequence[Value]  # its starts, and its mask

    def load(self, buffer: Buffer) -> Value:
        load = ops.Load(self.access.shape, self.access.ramps, buffer)
        return self.b.value(load, *self.operands, self.b.constant(0, buffer.dtype))

    def store(self, buffer: Buffer, value: Value) -> None:
        self.b.add(ops.Store(self.access.shape, self.access.ramps, buffer), *self.operands, value)

    def accumulate(self, buffer: Buffer, value: Value) -> None:
        add = Accumulate(self.access.shape, self.access.ramps, buffer, "add")
        self.b.add(add, *self.operands, value)

    def are_inside(self, buffer: Buffer) -> Value:
        b, (*starts, inside) = self.b, self.operands
        for start, ramp, size in zip(starts, self.access.ramps, buffer.shape, strict=True):
            at = start
            if ramp:
                offsets = b.apply("mul", b.positions(self.access.shape, ramp.axis), ramp.step)
                at = b.apply("add", start, offsets)
            fits = b.apply("and", b.apply("ge", at, 0), b.apply("lt", at, b.size(size)))
            inside = b.apply("and", inside, fits)
        return inside


class AccessRules:
    """`gradients` has a buffer for each wanted input, and `given` the cotangent of each output."""

    def __init__(
        self,
        builder: TapeBuilder,
        program: Program,
        activity: Activity,
        gradients: Mapping[str, Buffer],
        given: Mapping[str, Buffer],
    ) -> None:
        self._b, self._given, self._sums = builder, given, dict(gradients)
        self._overwritten: dict[str, Buffer] = {}
        self._repeating: set[Op] = set()  # the stores that may name an element twice at once
        every, footprints = list(program.body.walk()), builder.footprints
        for buffer in (x for x in program.buffers if x.is_written and x.name in activity):
            name, dtype = buffer.name, dtypes.arithmetic_dtype(buffer.dtype)
            kind = Tape if buffer.is_private else Buffer
            if any(op.primitive.reads == buffer and op.result in activity for op in every):
                self._sums[name] = builder.temporary(f"{name}_shadow", dtype, buffer.shape, kind)
            writes = _writes_from_first_active(program, buffer, activity)
            stores = [op for op in writes if isinstance(op.primitive, ops.Store)]
            repeating = [op for op in stores if not footprints.has_distinct_lanes(op)]
            self._repeating.update(repeating)
            is_given = stores and name in given
            if repeating or (is_given and not footprints.are_distinct(writes)):
                flags = builder.temporary(f"{name}_overwritten", dtypes.i32, buffer.shape, kind)
                self._overwritten[name] = flags

    def is_ordered(self, op: Op) -> bool:
        """Whether an operation's rule must run in reverse order with the others on its buffer."""
        access = op.primitive
        if not (isinstance(access, ops.BufferAccess) and access.buffer.is_written):
            return False
        return access.buffer.name in self._sums or access.buffer.name in self._overwritten

    def argument(self, name: str, g: Value) -> None:
        self._b.accumulate(self._sums[name], g)

    def load(self, op: Op, load: ops.Load, g: Value, cotangents: Cotangents) -> None:
        elements, pad = self._elements(op, load, cotangents), op[load.pad]
        if load.buffer.name in cotangents.activity:
            elements.accumulate(self._sums[load.buffer.name], g)
        if pad in cotangents.activity:
            self._pass(self._b.where(elements.are_inside(load.buffer), 0, g), pad, cotangents)

    def write(self, op: Op, write: ops.BufferWrite, cotangents: Cotangents) -> None:
        b, name, elements = self._b, write.buffer.name, self._elements(op, write, cotangents)
        shadow, flags = self._sums.get(name), self._overwritten.get(name)
        parts = [elements.load(shadow)] if shadow else []
        if name in self._given:
            wide = ops.Cast(dtypes.arithmetic_dtype(write.buffer.dtype))
            given = b.value(wide, elements.load(self._given[name]))
            # Many programs may store one value. That is a race, but its cotangent must count once.
            for axis in b.footprints.repeating_axes(op) if isinstance(write, ops.Store) else ():
                given = b.where(b.apply("eq", b.value(ops.ProgramId(axis)), 0), given, 0)
            parts.append(
                b.where(b.apply("eq", elements.load(flags), 0), given, 0) if flags else given
            )
        g = functools.reduce(functools.partial(b.apply, "add"), parts)
        if shadow or flags:
            g = b.spill(g)
        if isinstance(write, ops.Store):
            if shadow:
                elements.store(shadow, b.constant(0, shadow.dtype))
            if flags and op in self._repeating:
                g = b.where(self._is_kept(elements, flags), g, 0)
            elif flags:
                elements.store(flags, b.constant(1, flags.dtype))
        self._pass(g, op[write.value], cotangents)

    def _is_kept(self, elements: _Elements, flags: Buffer) -> Value:
        """Of the lanes that name one element, this picks one by scattering their numbers."""
        b, shape = self._b, elements.access.shape
        number = b.constant(0)
        for axis, dim in enumerate(shape):
            number = b.apply("add", b.apply("mul", number, b.size(dim)), b.positions(shape, axis))
        number = b.value(ops.Cast(flags.dtype), b.apply("add", number, 1))
        elements.store(flags, number)
        return b.spill(b.apply("eq", elements.load(flags), number))

    def take(self, op: Op, take: ops.Take, g: Value, cotangents: Cotangents) -> None:
        """A gather from a tile, or any index into one whose cotangent is summed in memory."""
        b, frame, source = self._b, cotangents.frame, op[take.source]
        operands = [*frame.of(op[take.starts]), b.constant(True, dtypes.bool)]
        elements = _Elements(b, take.map_dims(frame.dim), operands)
        if source in cotangents.tapes:
            elements.accumulate(cotangents.tapes[source], g)
            return
        type: TileType = cotangent_type(source, frame.dim)
        b.write(tape := b.tape(type), b.zeros(type))
        (elements.store if _follows_a_sort(op, take) else elements.accumulate)(tape, g)
        cotangents.add(source, b.read(tape, type.shape))

    def _elements(self, op: Op, access: ops.BufferAccess, cotangents: Cotangents) -> _Elements:
        frame = cotangents.frame
        operands = frame.of([*op[access.starts], op[access.mask]])
        return _Elements(self._b, access.map_dims(frame.dim), operands)

    def _pass(self, g: Value, operand: Value, cotangents: Cotangents) -> None:
        shape = cotangents.frame.values[operand].shape
        cotangents.add(operand, Term(self._b, g).sum_to(shape).value)


def _writes_from_first_active(program: Program, buffer: Buffer, activity: Activity) -> list[Op]:
    """A buffer's writes from the first active one on. Earlier ones overwrite no cotangent."""
    writes: list[Op] = []
    for top in program.body.ops:
        found = [op for op in Region(ops=[top]).walk() if op.primitive.writes == buffer]
        if writes or any(op[ops.BufferWrite.value] in activity for op in found):
            writes += found
    return writes


def _follows_a_sort(op: Op, take: ops.Take) -> bool:
    """Whether each row is gathered in the order that a sort gave, and so has no index twice."""
    *leading, order = op[take.starts]
    is_by_rows = take.ramps == (*map(ops.Ramp, range(len(leading))), None)
    is_sorted = isinstance(order.primitive, ops.ArgSort) and order.shape == take.shape
    is_whole = len(take.shape) == len(take.ramps) and not any(x.shape for x in leading)
    return is_sorted and is_by_rows and is_whole
