"""Changes a program's buffers, together with every access to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from shark_tk.ir import ops
from shark_tk.ir.core import Buffer, Op, Program, Value


def buffer_accesses(program: Program) -> Iterator[tuple[Op, ops.BufferAccess]]:
    every = program.body.walk()
    return ((op, access) for op in every if isinstance(access := op.primitive, ops.BufferAccess))


def change_buffers(program: Program, changes: Mapping[str, Callable[[Buffer], Buffer]]) -> None:
    """Changes the named buffers in place. Those that become equal are merged."""
    new = {x.name: changes[x.name](x) if x.name in changes else x for x in program.buffers}
    for op, access in buffer_accesses(program):
        op.primitive = dataclasses.replace(access, buffer=new[access.buffer.name])
    program.buffers = tuple(dict.fromkeys(new.values()))


def prepend_indices(op: Op, access: ops.BufferAccess, *indices: Value) -> None:
    """Makes an access fit a buffer that is about to gain as many leading dims."""
    op.primitive = dataclasses.replace(access, ramps=(None,) * len(indices) + access.ramps)
    op.operands[:0] = indices
