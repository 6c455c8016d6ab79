"""Finds the buffers that a thread may update in a copy of its own, and merge in at its end."""

from __future__ import annotations

import math
from typing import NamedTuple

from shark_tk.ir import dtypes, ops, use_def
from shark_tk.ir.core import Op, Program, Region

_ASSUMED_LENGTH = 256  # of a loop, or of an axis of run-time extent
_MOST_UPDATES = 1 << 20
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}


class Privatization(NamedTuple):
    reduction: str
    updates: int  # a guess at how many one program makes


def privatizable(program: Program) -> dict[str, Privatization]:
    """The buffers that only atomics of one kind touch, none of whose results is used."""
    used = use_def.used_values(program.body)
    accesses: dict[str, list[tuple[Op, int]]] = {}
    _collect(program.body, 1, accesses)
    found = {}
    for buffer in program.buffers:
        pairs = accesses.get(buffer.name, [])
        kinds = {
            _REDUCTIONS.get(op.primitive.combine)
            if isinstance(op.primitive, ops.Atomic) and op.result not in used
            else None
            for op, _ in pairs
        }
        # A narrow float would round, or overflow, at other points in a copy.
        is_wide = not dtypes.is_narrow_float(buffer.dtype)
        if len(kinds) == 1 and (reduction := kinds.pop()) and is_wide:
            updates = min(sum(count for _, count in pairs), _MOST_UPDATES)
            found[buffer.name] = Privatization(reduction, max(updates, 1))
    return found


def _collect(region: Region, repeats: int, accesses: dict[str, list[tuple[Op, int]]]) -> None:
    for op in region.ops:
        if isinstance(access := op.primitive, ops.BufferAccess):
            count = math.prod(x if isinstance(x, int) else _ASSUMED_LENGTH for x in access.shape)
            accesses.setdefault(access.buffer.name, []).append((op, repeats * count))
        for nested in op.regions:
            length = _ASSUMED_LENGTH if isinstance(op.primitive, ops.Loop) else 1
            _collect(nested, repeats * length, accesses)
