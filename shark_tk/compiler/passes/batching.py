"""Batching: runs a program's whole grid once for each index of some new leading dims."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import ops, symbolic
from shark_tk.ir.buffers import buffer_accesses, change_buffers, prepend_indices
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
    copy, builder = clone_program(program), OpBuilder()
    ids = [builder.value(ops.ProgramId(len(program.grid) + n)) for n in range(len(sizes))]
    dims, indices = {}, {}
    for name in (x.name for x in program.buffers if x.name in names):
        flags = (broadcast or {}).get(name, [False] * len(sizes))
        rows = list(enumerate(flags, -len(flags)))
        dims[name] = [1 if flag else sizes[n] for n, flag in rows]
        indices[name] = [builder.constant(0) if flag else ids[n] for n, flag in rows]
    for op, access in buffer_accesses(copy):
        prepend_indices(op, access, *indices.get(access.buffer.name, ()))
    change_buffers(
        copy, dict.fromkeys(dims, lambda x: dataclasses.replace(x, shape=(*dims[x.name], *x.shape)))
    )
    copy.body.ops[:0] = builder.region.ops
    return dataclasses.replace(
        copy,
        grid=(*program.grid, *sizes),
        workload=symbolic.by_name({*program.workload, *sizes}),
    )
