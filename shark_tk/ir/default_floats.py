"""Finds the default floats, and computes in f64 those that reach f64.

A default float is f32 only because nothing said otherwise: it is made from Python numbers and
integers alone. Its *f64 version* is the same value computed in f64 from the start. The pass adds
that version beside every default float, and dead code removal keeps whichever is read.

This is part of the language's meaning, so constant folding and the debugger use it too.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator

from shark_tk.ir import ops, use_def
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Primitive, Program, Region, TileType, Value
from shark_tk.ir.dtypes import f32, f64


def _float_operands(op: Op) -> list[Value]:
    return [x for x in op.operands if x.dtype.is_float]


def f64_primitive(op: Op) -> Primitive | None:
    """What computes a result's f64 version from those of the operands. The op has no region.

    None if the result is not a default float, whatever the operands are.
    """
    primitive = op.primitive
    if [result.dtype for result in op.results] != [f32]:
        return None
    if isinstance(primitive, ops.Constant):
        return None if primitive.f64_value is None else ops.Constant(f64, primitive.f64_value)
    if isinstance(primitive, ops.Cast):
        return None if primitive.is_explicit else ops.Cast(f64)
    has_stated_dtype = isinstance(primitive, ops.BufferAccess | ops.Argument | ops.Bitcast)
    return None if has_stated_dtype else primitive


def is_widening(op: Op) -> bool:
    """Whether it converts f32 to f64, as every f64 operation does with an f32 operand."""
    return op.primitive == ops.Cast(f64) and op[ops.Cast.source].dtype is f32


def is_decision(op: Op) -> bool:
    """Whether it makes a bool or an integer from the values of f32 operands."""
    decides = isinstance(op.primitive, ops.ArgReduce | ops.ArgSort | ops.Cast | ops.Elementwise)
    return decides and not op.result.dtype.is_float and any(x.dtype is f32 for x in op.operands)


def is_f64_scan(op: Op) -> bool:
    return isinstance(op.primitive, ops.Scan) and any(x.dtype is f64 for x in op.results)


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
        explicit = use_def.reachable(self._users.keys() - self._sources.keys(), self._users)
        self.values = self._sources.keys() - explicit

    def wide_readers(self) -> set[Op]:
        """The operations that read f64 versions.

        Those that compute in f64 do. So does a decision, if it affects something in f64 and is
        made on a value that is computed in f64 anyway. Otherwise `while t < 1.0` would test the
        f32 `t` while its body used the f64 one, and an index `floor(t)` could disagree with the
        fraction `t - floor(t)`. Folding hides whether a constant is computed in f64, so it is
        taken to be.
        """
        every = list(_outside_scans(self._body))
        readers = {op for op in every if is_widening(op) and _reads_only(op, self.values)}
        readers.update(filter(is_f64_scan, every))
        uses_f64 = [op for op in every if any(x.dtype is f64 for x in _float_operands(op))]
        f64_values = [x for op in every for x in op.results if x.dtype is f64]
        affecting = use_def.backward_slice(self._body, [*uses_f64, *f64_values])
        derived = self._derived_from_f64(readers)

        def reads_f64(op: Op) -> bool:
            is_constant = all(isinstance(x.primitive, ops.Constant) for x in op.operands)
            return op in affecting and (is_constant or not derived.isdisjoint(op.operands))

        decisions = (op for op in every if is_decision(op) and _reads_only(op, self.values))
        return readers | set(filter(reads_f64, decisions))

    def _derived_from_f64(self, readers: Iterable[Op]) -> set[Value]:
        """The values whose f64 versions the readers need, and all that is computed from those."""
        read = [x for op in readers for x in op.inputs() if x in self.values]
        needed = use_def.reachable(read, self._sources)
        # Unrelated code shares constants and converted integers, which have no sources.
        return use_def.reachable((x for x in needed if self._sources[x]), self._users)


def _reads_only(op: Op, defaults: Container[Value]) -> bool:
    return all(x in defaults for x in _float_operands(op))


def _sources(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that the op defines, with those that must be default floats for it to be one."""
    pairs: list[tuple[Value, list[Value]]] = []
    if isinstance(op.primitive, ops.Loop):
        for initial, argument, yielded, result in op.primitive.carried(op):
            pairs += [(argument, [initial, yielded]), (result, [argument])]
    elif isinstance(op.primitive, ops.If):
        pairs += op.primitive.choices(op).items()
    elif isinstance(op.primitive, ops.Scan):
        (combine,), count = op.regions, len(op.results)
        for n, result in enumerate(op.results):
            pairs.append((result, [op[ops.Scan.sources][n], combine.yields[n]]))
            pairs += [(argument, [result]) for argument in combine.arguments[n::count]]
    elif f64_primitive(op):
        pairs.append((op.result, _float_operands(op)))
    return (pair for pair in pairs if pair[0].dtype is f32)


def _outside_scans(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        if isinstance(op.primitive, ops.Control):
            for nested in op.regions:
                yield from _outside_scans(nested)


def widen_default_floats(program: Program) -> None:
    """The pass: gives each default float an f64 version, and the readers in f64 that version."""
    if any(x.dtype is f64 for op in program.body.walk() for x in op.results):
        found = DefaultFloats(program.body)
        _Widener(found.values, found.wide_readers(), {}).rewrite(program.body)
    # `f64_value` and `is_explicit` have no more effect, and would keep CSE from merging equal ops.
    for op in program.body.walk():
        if isinstance(op.primitive, ops.Constant):
            op.primitive = ops.Constant(op.primitive.dtype, op.primitive.value)
        elif isinstance(op.primitive, ops.Cast):
            op.primitive = ops.Cast(op.primitive.dtype)


def widened_scan(scan: Op, wide: dict[Value, Value]) -> Op:
    """A second scan, with all its default floats in f64. `wide` has its inputs' f64 versions."""
    copy = OpBuilder().clone(scan, {})
    (combine,) = copy.regions
    outside = [x for x in copy.inputs() if x in wide]
    defaults = DefaultFloats(Region(ops=[copy]), outside).values
    candidates = [op for op in combine.walk() if is_widening(op) or is_decision(op)]
    readers = {op for op in candidates if _reads_only(op, defaults)}
    inner, narrowings = {x: wide[x] for x in outside}, []
    for position, argument in enumerate(combine.arguments):
        if argument in defaults:
            inner[argument] = combine.arguments[position] = _f64_like(argument, None)
            narrowings.append(Op(ops.Cast(f32), [inner[argument]], scan.location))
            narrowings[-1].set_result(0, argument)
    _Widener(defaults, readers, inner).rewrite(combine)
    combine.ops[:0] = narrowings
    for n, result in enumerate(copy.results):
        if result in defaults:
            copy.operands[n], combine.yields[n] = inner[copy.operands[n]], inner[combine.yields[n]]
    return Op(scan.primitive, copy.operands, scan.location, [combine])


class _Widener:
    """Rewrites regions in place. `wide` maps each default float to its f64 version."""

    def __init__(
        self, defaults: Collection[Value], readers: Collection[Op], wide: dict[Value, Value]
    ) -> None:
        self._defaults, self._readers, self._wide = defaults, readers, wide

    def rewrite(self, region: Region) -> None:
        region.ops = [new for op in region.ops for new in (op, *self._widen(op))]

    def _widen(self, op: Op) -> list[Op]:
        """The operations that must follow this one."""
        wide = self._wide
        if isinstance(op.primitive, ops.Control):
            self._carry_f64_versions(op)
        elif isinstance(op.primitive, ops.Scan):
            return [self._scan(op)]
        elif op in self._readers:
            op.operands = [wide.get(x, x) for x in op.operands]
        elif op.results and op.result in self._defaults:
            primitive = f64_primitive(op)
            assert primitive is not None
            copy = Op(primitive, [wide.get(x, x) for x in op.operands], op.location)
            wide[op.result] = copy.result
            return [copy]
        return []

    def _carry_f64_versions(self, op: Op) -> None:
        """Adds the f64 versions after the other carried values, or a branch's other results."""
        wide, count = self._wide, len(op.results)
        positions = [n - count for n, result in enumerate(op.results) if result in self._defaults]
        if isinstance(op.primitive, ops.Loop):
            arguments = op.regions[0].arguments
            wide.update((arguments[n], _f64_like(arguments[n], None)) for n in positions)
            arguments += [wide[arguments[n]] for n in positions]
            op.operands += [wide[op.operands[n]] for n in positions]
        for region in op.regions:
            self.rewrite(region)
            region.yields += [wide[region.yields[n]] for n in positions]
        wide.update((op.results[n], _f64_like(op.results[n], op)) for n in positions)
        op.results += [wide[op.results[n]] for n in positions]

    def _scan(self, op: Op) -> Op:
        """The second scan gives the f64 versions, and takes over the results that are f64."""
        second = widened_scan(op, self._wide)
        for position, (old, new) in enumerate(zip(op.results[:], second.results[:], strict=True)):
            if old in self._defaults:
                self._wide[old] = new
            elif old.dtype is f64:
                second.set_result(position, old)
                op.set_result(position, new)
        return second


def _f64_like(value: Value, op: Op | None) -> Value:
    return Value(TileType(value.shape, f64), op)
