"""Finds the default floats, and the operations that read them in f64.

A default float is f32 only because nothing said otherwise: it is made from Python numbers and
integers alone. Its *twin* is the same value computed in f64 from the start.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from shark_tk.ir import control_ops, dependence, ops, reducing_ops
from shark_tk.ir.core import Kind, Op, Region, Value
from shark_tk.ir.dtypes import f32, f64
from shark_tk.ir.elementwise import FUNCTIONS
from shark_tk.ir.memory_ops import BufferAccess


def float_operands(op: Op) -> list[Value]:
    return [x for x in op.operands if x.dtype.is_float]


def twin_kind(op: Op) -> Kind | None:
    """What computes the twin of an operation with no region, from its float operands' twins.

    None if the result is not a default float, whatever the operands are.
    """
    kind = op.kind
    if [result.dtype for result in op.results] != [f32]:
        return None
    if isinstance(kind, ops.Constant):
        return None if kind.twin is None else ops.Constant(f64, kind.twin)
    if isinstance(kind, ops.Cast):
        return None if kind.is_explicit else ops.Cast(f64)
    return None if isinstance(kind, BufferAccess | ops.Argument | ops.Bitcast) else kind


def is_widening(op: Op) -> bool:
    """Whether it converts f32 to f64, as every f64 operation does with an f32 operand."""
    return op.kind == ops.Cast(f64) and op.operands[0].dtype is f32


def is_decision(op: Op) -> bool:
    """Whether it makes a bool or an integer from the values of f32 operands."""
    kind = op.kind
    decides = (
        isinstance(kind, reducing_ops.ArgReduce)
        or (isinstance(kind, ops.Cast) and not kind.dtype.is_float)
        or (isinstance(kind, ops.Elementwise) and FUNCTIONS[kind.name].is_predicate)
    )
    return decides and op.operands[0].dtype is f32


def is_f64_scan(op: Op) -> bool:
    return isinstance(op.kind, reducing_ops.Scan) and any(x.dtype is f64 for x in op.results)


class DefaultFloats:
    """The analysis of one region. `outside` are the default floats that are made before it."""

    def __init__(self, body: Region, outside: Iterable[Value] = ()) -> None:
        self._body = body
        self._sources: dict[Value, list[Value]] = {value: [] for value in outside}
        self._sources.update(pair for op in body.walk() for pair in _sources(op))
        self._users: dict[Value, list[Value]] = {}
        for value, sources in self._sources.items():
            for source in sources:
                self._users.setdefault(source, []).append(value)
        explicit = dependence.reachable(self._users.keys() - self._sources.keys(), self._users)
        self.values = self._sources.keys() - explicit

    def wide_readers(self) -> set[Op]:
        """The operations that read twins.

        Those that compute in f64 do. So does a decision, if it affects something in f64 and is
        made on a value that is computed in f64 anyway. Otherwise the trips of `while t < 1.0`
        would not suit the twin of `t`, and `t - floor(t)` would not suit the index `floor(t)`.
        Folding hides whether a constant is computed in f64, so it is taken to be.
        """
        every = list(_outside_scans(self._body))
        readers = {op for op in every if is_widening(op) and reads_only(op, self.values)}
        readers.update(filter(is_f64_scan, every))
        uses_f64 = [op for op in every if any(x.dtype is f64 for x in float_operands(op))]
        f64_values = [x for op in every for x in op.results if x.dtype is f64]
        affecting = dependence.backward_slice(self._body, [*uses_f64, *f64_values])
        derived = self._derived_from_twins(readers)

        def reads_twins(op: Op) -> bool:
            is_constant = all(isinstance(x.kind, ops.Constant) for x in op.operands)
            return op in affecting and (is_constant or not derived.isdisjoint(op.operands))

        decisions = (op for op in every if is_decision(op) and reads_only(op, self.values))
        return readers | set(filter(reads_twins, decisions))

    def _derived_from_twins(self, readers: Iterable[Op]) -> set[Value]:
        """The values whose twins these operations need, and all that is computed from those."""
        read = [x for op in readers for x in op.inputs() if x in self.values]
        needed = dependence.reachable(read, self._sources)
        # Unrelated code shares constants and converted integers, which have no sources.
        return dependence.reachable((x for x in needed if self._sources[x]), self._users)


def reads_only(op: Op, defaults: Container[Value]) -> bool:
    return all(x in defaults for x in float_operands(op))


def _sources(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Each value here that is a default float if all its sources are."""
    pairs: list[tuple[Value, list[Value]]] = []
    if isinstance(op.kind, control_ops.Loop):
        for initial, argument, following, result in op.kind.carried(op):
            pairs += [(argument, [initial, following]), (result, [argument])]
    elif isinstance(op.kind, control_ops.If):
        for result, *sides in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
            pairs.append((result, sides))
    elif isinstance(op.kind, reducing_ops.Scan):
        (combine,), count = op.regions, len(op.results)
        for n, result in enumerate(op.results):
            pairs.append((result, [op.operands[n], combine.yields[n]]))
            pairs += [(argument, [result]) for argument in combine.arguments[n::count]]
    elif twin_kind(op):
        pairs.append((op.result, float_operands(op)))
    return (pair for pair in pairs if pair[0].dtype is f32)


def _outside_scans(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        if isinstance(op.kind, control_ops.Control):
            for nested in op.regions:
                yield from _outside_scans(nested)
