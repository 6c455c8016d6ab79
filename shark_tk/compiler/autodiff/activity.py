"""Activity analysis: what depends on a wanted input, and also affects an output."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TypeAlias

from shark_tk.compiler.autodiff.stabilizers import find_stabilizers
from shark_tk.errors import GradientError
from shark_tk.ir import dtypes, ops, use_def
from shark_tk.ir.core import Op, Primitive, Program, Value
from shark_tk.ir.functions import FUNCTIONS

_Holder: TypeAlias = Value | str  # a string is the name of a buffer or of a scalar parameter

ADVICE = "Write this kernel's gradient with `register_backward`."


class Activity:
    """`x in activity` says whether a value, or a parameter by its name, needs a cotangent."""

    def __init__(self, program: Program, inputs: Collection[str], outputs: Collection[str]) -> None:
        self._users: dict[_Holder, list[_Holder]] = {}
        sources: dict[_Holder, list[_Holder]] = {}
        skipped = find_stabilizers(program)
        for source, user in (
            x for op in program.body.walk() if op not in skipped for x in _edges(op)
        ):
            self._users.setdefault(source, []).append(user)
            sources.setdefault(user, []).append(source)
        self._active = use_def.reachable(inputs, self._users) & use_def.reachable(outputs, sources)
        for op in program.body.walk():
            self._check(op)

    def __contains__(self, holder: _Holder) -> bool:
        return holder in self._active

    def _check(self, op: Op) -> None:
        primitive = op.primitive
        if isinstance(primitive, ops.Bitcast) and op.result in self:
            raise GradientError(
                "an output depends on the bits of this float, so it cannot be differentiated. "
                + ADVICE,
                op.location,
            )
        if isinstance(primitive, ops.Atomic) and primitive.buffer.name in self:
            if primitive.combine != "add":
                problem = f"tkl.{primitive.spelling} cannot be differentiated"
                raise GradientError(f"{problem}. {ADVICE}", op.location)
            if op.result in self:
                raise old_value_error(op)

    def only_accumulates(self, loop: Op) -> bool:
        """Whether each active value that a loop carries is a sum that no other active one reads."""
        assert isinstance(loop.primitive, ops.Loop)
        nested = {
            x.argument: [x.initial, x.yielded]
            for op in loop.regions[0].walk()
            if isinstance(op.primitive, ops.Loop)
            for x in op.primitive.carried(op)
        }
        for _, argument, yielded, result in loop.primitive.carried(loop):
            if argument not in self:
                continue
            sums = self._reached(argument, result)
            parts = sums - {argument}
            if yielded not in sums or not all(_continues(x, argument, sums, nested) for x in parts):
                return False
        return True

    def _reached(self, start: Value, end: Value) -> set[_Holder]:
        found: set[_Holder] = set()
        pending: list[_Holder] = [start]
        while pending:
            if (holder := pending.pop()) not in found and holder is not end and holder in self:
                found.add(holder)
                pending += self._users.get(holder, ())
        return found


def old_value_error(atomic: Op) -> GradientError:
    return GradientError(
        "the gradient depends on the old values that this atomic returns, which can differ in "
        f"each run. {ADVICE}",
        atomic.location,
    )


def is_differentiable(primitive: Primitive) -> bool:
    """Whether a pure operation passes a cotangent on to its float operands."""
    if isinstance(primitive, ops.Elementwise):
        return FUNCTIONS[primitive.name].vjp is not None
    return type(primitive).vjp is not Primitive.vjp


def _continues(
    value: _Holder, first: Value, sums: set[_Holder], nested: dict[Value, list[Value]]
) -> bool:
    """Whether a value is one of the partial sums, plus something that is not."""
    if isinstance(value, str) or value.type != first.type:
        return False
    if (op := value.op) is None:
        return value in nested and sums.issuperset(nested[value])
    primitive, found = op.primitive, [x in sums for x in op.operands]
    if isinstance(primitive, ops.If):
        return sums.issuperset(primitive.choices(op)[value])
    patterns = {
        "add": [[True, False], [False, True]],
        "sub": [[True, False]],
        "multiply_add": [[False, False, True]],
        "fma": [[False, False, True]],
        "dot": [[False, False, True]],
        "where": [[False, True, True]],
    }
    return isinstance(primitive, ops.Loop) or found in patterns.get(primitive.mnemonic, ())


def _edges(op: Op) -> Iterator[tuple[_Holder, _Holder]]:
    """Where a small change can pass. Integers have edges only so that a float's bits are traced."""
    if isinstance(access := op.primitive, ops.Access):
        ends = [access.writes.name] if access.writes else op.results
        yield from ((start, end) for start in op[access.starts] for end in ends)
    match primitive := op.primitive:
        case ops.Argument():
            yield primitive.name, op.result
        case ops.Load():
            yield from ((x, op.result) for x in (primitive.buffer.name, op[primitive.pad]))
        case ops.BufferWrite():
            yield op[primitive.value], primitive.buffer.name
            yield from ((primitive.buffer.name, x) for x in op.results)
        case ops.Loop():
            for initial, argument, yielded, result in primitive.carried(op):
                yield from ((initial, argument), (yielded, argument), (argument, result))
        case ops.If():
            yield from (
                (x, result) for result, sides in primitive.choices(op).items() for x in sides
            )
        case ops.Scan():
            (combine,), count = op.regions, len(op.results)
            for n, (source, result) in enumerate(zip(op.operands, op.results, strict=True)):
                earlier, later = combine.arguments[n::count]
                yield from ((source, result), (source, later), (result, earlier))
                yield combine.yields[n], result
        case ops.Take():
            yield op[primitive.source], op.result
        case ops.Define() | ops.ArgReduce() | ops.ArgSort():
            pass
        case ops.Bitcast():
            yield op[primitive.source], op.result
        case _ if op.result.dtype is not dtypes.bool:
            is_smooth = op.result.dtype.is_float and is_differentiable(primitive)
            yield from ((x, op.result) for x in op.operands if is_smooth or not x.dtype.is_float)
