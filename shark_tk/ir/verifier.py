"""Checks that a program is well formed. A failure here is a fault in shark_tk, not in a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shark_tk.errors import CompileError, Error
from shark_tk.ir import control_ops, ops, reducing_ops
from shark_tk.ir.core import Op, Program, Region, TileType, Value
from shark_tk.ir.memory_ops import BufferAccess
from shark_tk.ir.symbolic import Symbol, symbols_in


def verify(program: Program) -> None:
    declared = [*program.grid, *(dim for buffer in program.buffers for dim in buffer.shape)]
    if missing := symbols_in(declared) - set(program.workload):
        raise CompileError(f"invalid tile IR: the workload lacks {missing}")
    _verify_region(program, program.body, set(program.workload))


def _verify_region(program: Program, region: Region, visible: set[Value | Symbol]) -> None:
    defined: list[Value | Symbol] = []

    def define(names: Iterable[Value | Symbol]) -> None:
        defined.extend(name for name in names if name not in visible)
        visible.update(names)

    define(region.arguments)
    for op in region.ops:
        if not visible.issuperset([*op.operands, *symbols_in(op.kind.dims())]):
            raise _invalid(op, "uses a value or symbol that is not defined before it")
        if isinstance(op.kind, BufferAccess) and op.kind.buffer not in program.buffers:
            raise _invalid(op, "uses a buffer that is not a parameter")
        for nested in op.regions:
            _verify_region(program, nested, visible)
        _verify_types(op)
        define([op.kind.symbol] if isinstance(op.kind, ops.Define) else op.results)
    if not visible.issuperset(region.yields):
        raise CompileError("invalid tile IR: a region yields a value that it cannot see")
    visible.difference_update(defined)


def _verify_types(op: Op) -> None:
    results = _types(op.results)
    try:
        inferred = list(op.infer())
    except (Error, ValueError, IndexError) as error:  # the latter from a wrong operand count
        raise _invalid(op, f"breaks its type rule: {error.args[0]}") from error
    if inferred != results:
        raise _invalid(op, "has results that its type rule does not give")
    found = [(_types(region.arguments), _types(region.yields)) for region in op.regions]
    if found != _region_signatures(op, results):
        raise _invalid(op, "has a region of the wrong type")


def _region_signatures(
    op: Op, results: list[TileType]
) -> list[tuple[list[TileType], list[TileType]]]:
    match op.kind:
        case control_ops.For():
            return [([ops.INDEX, *results], results)]
        case control_ops.While():
            return [(results, [ops.BOOL, *results])]
        case control_ops.If():
            return [([], results)] * 2
        case reducing_ops.Scan():
            scalars = [TileType((), result.dtype) for result in results]
            return [(scalars * 2, scalars)]
    return []


def _types(values: Sequence[Value]) -> list[TileType]:
    return [value.type for value in values]


def _invalid(op: Op, problem: str) -> CompileError:
    name = op.kind.mnemonic or op.kind.details()
    return CompileError(f"invalid tile IR: `{name}` {problem}", op.location)
