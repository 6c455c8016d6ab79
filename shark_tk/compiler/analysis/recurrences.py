"""Recognises the carried values that a loop's iterations can contribute to in any order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shark_tk.ir import dtypes, ops
from shark_tk.ir.core import Op, Region, Value
from shark_tk.ir.ops import CarriedValue

# The reduction that each function is a step of. On bools, `|` is a maximum and `&` a minimum.
_REDUCTIONS = {
    "add": "sum", "sub": "sum", "multiply_add": "sum", "mul": "prod",
    "maximum": "max", "minimum": "min",
}  # fmt: skip
_BOOL_REDUCTIONS = {"or": "max", "and": "min"}
_RUNNING_OPERAND = {"sub": 0, "multiply_add": 2}  # the others commute


class RunningReduction(NamedTuple):
    """A value such as `total += x`, which nothing else in the loop reads."""

    carried: CarriedValue
    reduction: str


class RunningExtreme(NamedTuple):
    """`if x < least: least, where = x, i`. The first of `carried` is the extreme itself."""

    carried: list[CarriedValue]
    reduction: str
    condition: Value


def find_recurrences(loop: Op) -> list[RunningReduction | RunningExtreme] | None:
    """One for each carried value, or None if any is of another kind."""
    assert isinstance(loop.primitive, ops.For)
    (body,), pending = loop.regions, loop.primitive.carried(loop)
    found: list[RunningReduction | RunningExtreme] = []
    for row in list(pending):
        if reduction := reduction_between(body, row.argument, row.yielded):
            found.append(RunningReduction(row, reduction))
            pending.remove(row)
        elif row in pending and (extreme := _running_extreme(body, row, pending)):
            found.append(extreme)
            pending = [x for x in pending if x not in extreme.carried]
    return None if pending else found


def reduction_between(body: Region, first: Value, last: Value) -> str | None:
    """The reduction that takes `first` to `last`, if only its own steps read what lies between.

    One use of `last` is allowed, which the caller knows of.
    """
    chain, reductions = {first}, set[str | None]()

    def follow(region: Region) -> None:
        for op in region.ops:
            if isinstance(op.primitive, ops.If) and chain.isdisjoint(op.operands):
                for arm in op.regions:
                    follow(arm)
                for result, sides in op.primitive.choices(op).items():
                    join(result, sides)
            elif isinstance(op.primitive, ops.Where) and op[ops.Where.condition] not in chain:
                join(op.result, op.operands[1:])
            elif not chain.isdisjoint(op.inputs()) and not _stores(op, last, chain):
                reductions.add(_step_of_reduction(op, chain))
                chain.update(op.results)

    def join(result: Value, sides: Sequence[Value]) -> None:
        if not chain.isdisjoint(sides):
            chain.add(result)
            reductions.update([] if chain.issuperset(sides) else [None])

    follow(body)
    exits = [x for x in body.yields if x in chain]
    exits += [last for op in body.walk() if _stores(op, last, chain)]
    is_closed = exits == [last] and all(x.type == first.type for x in chain)
    return reductions.pop() if is_closed and len(reductions) == 1 else None


def _stores(op: Op, value: Value, chain: set[Value]) -> bool:
    """Whether it stores the value, and reads nothing else of the chain."""
    if not isinstance(op.primitive, ops.Store) or op[ops.Store.value] is not value:
        return False
    return [x for x in op.operands if x in chain] == [value]


def _step_of_reduction(op: Op, chain: set[Value]) -> str | None:
    if not isinstance(op.primitive, ops.Elementwise):
        return None
    name, (position, *others) = (
        op.primitive.name,
        (n for n, x in enumerate(op.operands) if x in chain),
    )
    if others or position != _RUNNING_OPERAND.get(name, position):
        return None
    # A float product would overflow at another point in another order.
    if name == "mul" and op.result.dtype.is_float:
        return None
    return (_BOOL_REDUCTIONS if op.result.dtype is dtypes.bool else _REDUCTIONS).get(name)


def _running_extreme(
    body: Region, extreme: CarriedValue, rows: Sequence[CarriedValue]
) -> RunningExtreme | None:
    if not (choice := _replacement(body, extreme)):
        return None
    condition, candidate = choice
    test = condition.op
    if test is None or test.primitive.mnemonic not in ("lt", "gt"):
        return None
    if set(test.operands) != {candidate, extreme.argument}:
        return None
    others = [
        x for x in rows if x is not extreme and condition in (_replacement(body, x) or ())[:1]
    ]
    group = [extreme, *others]
    reads = [x for op in body.ops for x in op.inputs()] + body.yields
    choosers = {x.yielded.op for x in group}
    # Each value must be read only as the pattern reads it, and a branch may do nothing else.
    counts = {condition: len(choosers)} | {x: 1 for row in group for x in row[1:3]}
    counts[extreme.argument] = 2
    inside = [x for op in choosers if op for arm in op.regions for x in arm.walk()]
    is_alone = sum(len(op.results) for op in choosers if op) == len(group)
    if not is_alone or any(x.primitive.writes or x.regions for x in inside):
        return None
    if any(reads.count(x) != count for x, count in counts.items()):
        return None
    is_less = (test.primitive.mnemonic == "lt") == (test.operands[0] is candidate)
    return RunningExtreme(group, "min" if is_less else "max", condition)


def _replacement(body: Region, row: CarriedValue) -> tuple[Value, Value] | None:
    """The condition and the new value, if a carried scalar is `new if condition else itself`."""
    op = row.yielded.op
    if op is None or op not in body.ops or row.argument.shape:
        return None
    if isinstance(op.primitive, ops.If):
        chosen, other = op.primitive.choices(op)[row.yielded]
    elif isinstance(op.primitive, ops.Where):
        chosen, other = op[ops.Where.chosen], op[ops.Where.other]
    else:
        return None
    return (op.operands[0], chosen) if other is row.argument else None
