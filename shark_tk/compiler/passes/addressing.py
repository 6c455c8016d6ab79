"""Adapts a program to how its arguments lie in memory: their batch dims, and their strides."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from shark_tk.compiler.passes.batching import add_batch_dims
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import symbolic
from shark_tk.ir.buffers import change_buffers
from shark_tk.ir.core import Buffer, Program
from shark_tk.ir.symbolic import Dim, Symbol


class Stride(enum.IntEnum):
    """What compiled code knows of one dim's stride."""

    DENSE = enum.auto()  # that of a row-major array, given the dims after it
    ZERO = enum.auto()
    UNIT = enum.auto()
    REVERSED = enum.auto()
    FORWARD = enum.auto()  # a symbol, which may be zero
    BACKWARD = enum.auto()  # minus a symbol


class Addressing(NamedTuple):
    """The kind of layout that a build is for. The default is for contiguous arrays."""

    batched: tuple[str, ...] = ()  # the buffers with batch dims
    batch_rank: int = 0
    strides: tuple[tuple[str, tuple[Stride, ...]], ...] = ()  # of each buffer that is not dense


@functools.cache
def batch_symbol(axis: int) -> Symbol:
    """The size of a batch dim. Exported files hold its name."""
    return symbolic.symbol(f"...{axis}")


@functools.lru_cache(maxsize=1024)
def stride_symbol(buffer: str, axis: int) -> Symbol:
    return symbolic.symbol(f"{buffer}.stride{axis}")


def apply_addressing(program: Program, addressing: Addressing) -> Program:
    """A copy, unless there is nothing to change."""
    if addressing.batch_rank:
        sizes = [batch_symbol(axis) for axis in range(addressing.batch_rank)]
        program = add_batch_dims(program, addressing.batched, sizes)
    if not (kinds := dict(addressing.strides)):
        return program
    copy = clone_program(program)
    change_buffers(copy, {name: functools.partial(_strided, kinds=x) for name, x in kinds.items()})
    added = symbolic.symbols_in(dim for x in copy.buffers for dim in x.strides or ())
    return dataclasses.replace(copy, workload=symbolic.by_name(added.union(program.workload)))


def _strided(buffer: Buffer, kinds: Sequence[Stride]) -> Buffer:
    strides: list[Dim] = []
    dense: Dim = 1
    for axis in reversed(range(len(kinds))):
        size = stride_symbol(buffer.name, axis)
        values = {
            Stride.DENSE: dense,
            Stride.ZERO: 0,
            Stride.UNIT: 1,
            Stride.REVERSED: -1,
            Stride.FORWARD: size,
            Stride.BACKWARD: -size,
        }
        strides.insert(0, symbolic.as_dim(values[kinds[axis]]))
        dense *= buffer.shape[axis]
    return dataclasses.replace(buffer, strides=tuple(strides))
