"""A thin layer over MLIR's Python bindings: types, attributes and generic operations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from iree.compiler import ir

from shark_tk.compiler.toolchain.concurrency import check_cancelled
from shark_tk.errors import Location
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType, Number
from shark_tk.targets import Target

_target: ContextVar[Target] = ContextVar("shark_tk target")


@contextlib.contextmanager
def targeting(target: Target) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def current_target() -> Target:
    """The target of the module that is being emitted."""
    return _target.get()


def create(
    name: str, operands: Sequence[Any] = (), results: Sequence[Any] = (), /, **attributes: Any
) -> Any:
    """Creates an operation. `regions` is its number of regions, and no attribute."""
    regions = attributes.pop("regions", 0)
    return ir.Operation.create(name, list(results), list(operands), attributes, regions=regions)


def value(name: str, operands: Sequence[Any], type: Any, /, **attributes: Any) -> Any:
    """Creates an operation with one result, and returns that result."""
    return ir.Operation.create(name, [type], list(operands), attributes).result


@contextlib.contextmanager
def block(region: Any, types: Sequence[Any] = ()) -> Iterator[list[Any]]:
    """Appends a block to the region, emits into it, and yields its arguments."""
    check_cancelled()
    new = region.blocks.append(*types)
    with ir.InsertionPoint(new):
        yield list(new.arguments)


def symbol(name: str, symbol_name: str, types: Sequence[Any] = (), /, **attributes: Any) -> Any:
    """Creates an operation that defines a symbol, and returns the `block` of its one region."""
    op = create(name, sym_name=text(symbol_name), regions=1, **attributes)
    return block(op.regions[0], types)


def allocate(name: str, count: int, element: Any, space: str, alignment: int = 0) -> Any:
    """Creates an operation that allocates a flat memref in this memory space."""
    attributes = {"alignment": integer(alignment)} if alignment else {}
    type = ir.MemRefType.get([count], element, memory_space=ir.Attribute.parse(space))
    return value(name, [], type, operandSegmentSizes=segments(0, 0), **attributes)


_WORKGROUP_PREFIXES = {
    "stream.executable": "stream.dispatch",
    "hal.executable.source": "hal.interface",
}


def workgroup_query(fact: str, axis: int) -> Any:
    """This workgroup's "id", or the "count" of workgroups, along x, y or z, as an `index`."""
    holder = ir.InsertionPoint.current.block.owner.operation
    while holder.name not in _WORKGROUP_PREFIXES:
        holder = holder.parent
    name = f"{_WORKGROUP_PREFIXES[holder.name]}.workgroup.{fact}"
    return value(name, [], index_type(), dimension=integer(axis, index_type()))


def located(location: Location | None) -> Any:
    if location is None:
        return ir.Location.unknown()
    filename = location.filename.encode(errors="replace").decode()
    return ir.Location.file(filename, location.line, 0)


def register_type(dtype: DType, lanes: int = 0) -> Any:
    """The type that a dtype is computed in. Narrow floats are integers, and four bits a byte."""
    if dtype is dtypes.f32 or dtype is dtypes.f64:
        scalar = ir.F32Type.get() if dtype is dtypes.f32 else ir.F64Type.get()
    else:
        scalar = ir.IntegerType.get_signless(8 if dtype.bits == 4 else dtype.bits)
    return ir.VectorType.get([lanes], scalar) if lanes else scalar


def storage_dtype(dtype: DType) -> DType:
    """Masked access to a memref of i1 does not compile, so a bool is stored as a byte."""
    return dtypes.u8 if dtype is dtypes.bool else dtype


def storage_type(dtype: DType, lanes: int = 0) -> Any:
    return register_type(storage_dtype(dtype), lanes)


def index_type() -> Any:
    return ir.IndexType.get()


def integer(number: int, type: Any = None) -> Any:
    return ir.IntegerAttr.get(type or ir.IntegerType.get_signless(64), number)


def int32(number: int) -> Any:
    return integer(number, register_type(dtypes.i32))


def number(literal: Number, dtype: DType) -> Any:
    type = register_type(dtype)
    if dtype is dtypes.f32 or dtype is dtypes.f64:
        return ir.FloatAttr.get(type, float(literal))
    if dtype.is_float:
        bits = dtypes.SIGNED[dtype.bits].numpy
        return integer(int(dtype.numpy.type(literal).view(bits)), type)
    if dtype is dtypes.bool:
        return ir.BoolAttr.get(bool(literal))
    return integer(dtypes.wrap_integer(int(literal), dtypes.SIGNED[dtype.bits]), type)


def call_intrinsic(name: str, operands: Sequence[Any], type: Any) -> Any:
    """The result of one of LLVM's intrinsics."""
    sizes = {"operandSegmentSizes": segments(len(operands), 0), "op_bundle_sizes": segments()}
    return value("llvm.call_intrinsic", operands, type, intrin=text(name), **sizes)


def segments(*sizes: int) -> Any:
    return ir.DenseI32ArrayAttr.get(list(sizes))


def text(string: str) -> Any:
    return ir.StringAttr.get(string)
