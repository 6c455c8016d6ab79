"""Batching: runs a program's whole grid once for each index of some new leading dims."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from shark_tk.compiler.passes.specialize import specialize
from shark_tk.ir import ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Program
from shark_tk.ir.symbolic import Symbol


def add_batch_dims(
    program: Program,
    names: Collection[str],
    sizes: Sequence[Symbol],
    broadcast: Mapping[str, Sequence[bool]] | None = None,
) -> Program:
    """A copy in which the named buffers have these leading dims, and the grid has them last.

    A buffer in `broadcast` has only the last dims, one for each flag, and 1 where that is set.
    """
    copy, builder = specialize(program, {}), OpBuilder()
    ids = [builder.value(ops.ProgramId(len(program.grid) + n)) for n in range(len(sizes))]
    buffers, indices = {x.name: x for x in program.buffers}, {}
    for name in (x for x in buffers if x in names):
        flags = (broadcast or {}).get(name, [False] * len(sizes))
        rows = list(enumerate(flags, -len(flags)))
        shape = *(1 if flag else sizes[n] for n, flag in rows), *buffers[name].shape
        buffers[name] = dataclasses.replace(buffers[name], shape=shape)
        indices[name] = [builder.constant(0) if flag else ids[n] for n, flag in rows]
    for op in copy.body.walk():
        access = op.primitive
        if isinstance(access, ops.BufferAccess) and (name := access.buffer.name) in names:
            ramps = (None,) * len(indices[name]) + access.ramps
            op.primitive = dataclasses.replace(access, buffer=buffers[name], ramps=ramps)
            op.operands = [*indices[name], *op.operands]
    copy.body.ops[:0] = builder.region.ops
    return dataclasses.replace(
        copy,
        grid=(*program.grid, *sizes),
        buffers=tuple(buffers.values()),
        workload=symbolic.by_name({*program.workload, *sizes}),
    )
