"""Specialisation: folds the values of some symbols into a program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from shark_tk.ir import symbolic
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Program, Value
from shark_tk.ir.symbolic import Symbol


def clone_program(program: Program) -> Program:
    return specialize(program, {})


def specialize(program: Program, constants: Mapping[Symbol, int]) -> Program:
    """A copy of the program, in which these symbols are constants and not part of the workload."""
    fold = functools.cache(lambda dim: symbolic.substitute(dim, constants))
    builder, copies = OpBuilder(), dict[Value, Value]()
    for op in program.body.ops:
        builder.clone(op, copies, map_dims=fold)
    return dataclasses.replace(
        program,
        grid=tuple(map(fold, program.grid)),
        buffers=tuple(buffer.map_dims(fold) for buffer in program.buffers),
        body=builder.region,
        workload=tuple(sym for sym in program.workload if sym not in constants),
        constants={**program.constants, **constants},
    )
