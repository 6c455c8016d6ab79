"""Derives a kernel that maps another over one more dim, in one launch, as `vmap` needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from shark_tk.compiler.passes.batching import add_batch_dims
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Buffer, BufferRole, Op, Program
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit.definition import Definition
from shark_tk.lang.buffer_types import BufferType, InputBuffer
from shark_tk.lang.grid import unlimited_grid
from shark_tk.lang.signature import (
    BufferParameter,
    Parameter,
    ScalarParameter,
    Specialization,
)
from shark_tk.lang.state.guards import Guards
from shark_tk.lang.symbols import Expr


def mapped_definition(definition: Definition, passed: Collection[str]) -> Definition:
    """The named parameters, and all that a launch allocates, gain a dim after any batch dims.

    A scalar becomes a vector.
    """
    original = definition.signature
    size = symbolic.symbol(f"vmap.{len(original.grid_dims)}")
    names = {*passed, *(x.name for x in original.allocated)}
    parameters = [_with_dim(x, size) if x.name in names else x for x in original.parameters]
    grid = unlimited_grid((*original.grid_dims, size))

    def source(given: Specialization) -> tuple[Program, Guards]:
        workload = [sym for sym in given.workload if sym != size]
        item = Specialization(original, given.constants, workload, given.dtypes, given.fixed)
        program, guards = definition.source(item)
        temporaries = (x for x in program.buffers if x.role is BufferRole.TEMPORARY)
        program = add_batch_dims(
            program, names | {x.name for x in temporaries if not x.is_private}, [size]
        )
        # A backward has buffers that its signature lacks, and others in a wider dtype.
        buffers = {x.name: x for x in (*given.buffers, *program.buffers)}
        _load_scalars(program, buffers)
        program.buffers, program.scalars = tuple(buffers.values()), given.scalars
        return program, guards

    signature = dataclasses.replace(original, parameters=parameters, grid=grid)
    return Definition(signature, source, parent=definition)


def _with_dim(parameter: Parameter, size: Symbol) -> BufferParameter:
    if isinstance(parameter, ScalarParameter):
        vector = BufferType.__getitem__(InputBuffer, (Expr(size), parameter.dtype))
        return BufferParameter(parameter.declaration, vector)
    assert isinstance(parameter, BufferParameter)
    dims = *[...] * parameter.is_batched, Expr(size), *parameter.type.symbolic_shape
    return dataclasses.replace(parameter, type=parameter.type[(*dims, parameter.dtype)])


def _load_scalars(program: Program, buffers: dict[str, Buffer]) -> None:
    """Reads each scalar that has become a buffer, at the grid's last axis."""

    def replaced(op: Op) -> list[Op]:
        if not (isinstance(op.primitive, ops.Argument) and op.primitive.name in buffers):
            return [op]
        buffer, builder = buffers[op.primitive.name], OpBuilder(location=op.location)
        item = builder.value(ops.ProgramId(len(program.grid) - 1))
        operands = item, builder.constant(True, dtypes.bool), builder.constant(0, buffer.dtype)
        builder.add(ops.Load((), (None,), buffer), *operands).set_result(0, op.result)
        return builder.region.ops

    program.body.replace_ops(replaced)
