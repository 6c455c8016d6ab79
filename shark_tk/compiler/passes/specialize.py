"""Folds more constants into a program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from shark_tk.ir import symbolic
from shark_tk.ir.core import Op, Program, Region, TileType, Value
from shark_tk.ir.symbolic import Symbol


def specialize(program: Program, constants: Mapping[Symbol, int]) -> Program:
    """A copy of the program, in which these symbols are no longer part of the workload."""
    fold = functools.cache(lambda dim: symbolic.substitute(dim, constants))
    copies: dict[Value, Value] = {}

    def copy(region: Region) -> Region:
        for argument in region.arguments:
            copies[argument] = Value(TileType(tuple(map(fold, argument.shape)), argument.dtype))
        ops = []
        for op in region.ops:
            regions = [copy(nested) for nested in op.regions]
            operands = [copies[operand] for operand in op.operands]
            ops.append(Op(op.kind.map_dims(fold), operands, op.location, regions))
            copies.update(zip(op.results, ops[-1].results, strict=True))
        return Region(
            [copies[x] for x in region.arguments], ops, [copies[x] for x in region.yields]
        )

    return dataclasses.replace(
        program,
        grid=tuple(map(fold, program.grid)),
        buffers=tuple(buffer.map_dims(fold) for buffer in program.buffers),
        body=copy(program.body),
        workload=tuple(sym for sym in program.workload if sym not in constants),
        constants={**program.constants, **constants},
    )
