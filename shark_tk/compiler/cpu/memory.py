"""Loads and stores, of scalars and of vectors, on flat memrefs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

from shark_tk.compiler.cpu.layout import Layout
from shark_tk.compiler.emit import arithmetic, conversions, mlir
from shark_tk.compiler.emit.numbers import Num, constant, from_index
from shark_tk.compiler.plan.nodes import Array, Memory
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType

_ATOMIC_ADD_INTEGERS = 1  # arith::AtomicRMWKind::addi


class Memories:
    def __init__(self, layout: Layout, arrays: Mapping[Array, Any]) -> None:
        self._arrays = arrays
        # Worker stacks are only 128 KiB, and overflow with a segfault. This memory is not there.
        space = ir.Attribute.parse("#iree_codegen.workgroup_local")
        self._scratch = {
            dtype: mlir.value(
                "memref.alloc",
                [],
                ir.MemRefType.get([count], _stored_type(dtype), memory_space=space),
                alignment=mlir.integer(64),
                operandSegmentSizes=mlir.segments(0, 0),
            )
            for dtype, count in layout.arenas.items()
        }

    def load(
        self,
        memory: Memory,
        address: Num,
        lanes: int,
        mask: Num | None = None,
        pad: Num | None = None,
    ) -> Num:
        """Contiguous from a scalar address, or gathered from a vector of them."""
        type, memref = _stored_type(memory.dtype, lanes), self._memref(memory)
        if mask is None and not address.lanes:
            name = "vector.load" if lanes else "memref.load"
            return _loaded(
                mlir.value(name, [memref, address.as_index()], type), memory.dtype, lanes
            )
        fill = _stored(constant(0, memory.dtype) if pad is None else pad).broadcast(lanes).value
        if address.lanes:
            # Not vector.gather, which IREE turns into a branch for each lane.
            operands = [self._pointers(memory, address), _mask(mask, lanes), fill]
            value = mlir.value("llvm.intr.masked.gather", operands, type)
        else:
            operands = [memref, address.as_index(), _mask(mask, lanes), fill]
            value = mlir.value("vector.maskedload", operands, type)
        return _loaded(value, memory.dtype, lanes)

    def store(self, memory: Memory, address: Num, value: Num, mask: Num | None = None) -> None:
        memref, stored = self._memref(memory), _stored(value).value
        if address.lanes:
            operands = [memref, constant(0).as_index(), address.value, _mask(mask, value.lanes)]
            mlir.create("vector.scatter", [*operands, stored])
        elif mask is not None:
            operands = [memref, address.as_index(), _mask(mask, value.lanes), stored]
            mlir.create("vector.maskedstore", operands)
        else:
            name = "vector.store" if value.lanes else "memref.store"
            mlir.create(name, [stored, memref, address.as_index()])

    def update(self, memory: Memory, address: Num, combine: str, value: Num) -> Num:
        """Atomically combine one element with a value, and give what it was."""
        dtype, type = memory.dtype, _stored_type(memory.dtype)
        place = [self._memref(memory), address.as_index()]
        if combine == "add" and dtype.is_integer:
            kind = mlir.integer(_ATOMIC_ADD_INTEGERS)
            return Num(
                mlir.value("memref.atomic_rmw", [value.value, *place], type, kind=kind), dtype
            )
        op = mlir.create("memref.generic_atomic_rmw", place, [type], regions=1)
        with mlir.block(op.regions[0], [type]) as (current,):
            wide = dtypes.arithmetic_dtype(dtype)
            operands = [conversions.cast(x, wide) for x in (_loaded(current, dtype, 0), value)]
            result = conversions.cast(arithmetic.lower(combine, wide, operands), dtype)
            mlir.create("memref.atomic_yield", [_stored(result).value])
        return _loaded(op.result, dtype, 0)

    def _memref(self, memory: Memory) -> Any:
        return self._arrays[memory] if isinstance(memory, Array) else self._scratch[memory.dtype]

    def _pointers(self, memory: Memory, addresses: Num) -> Any:
        name = "memref.extract_aligned_pointer_as_index"
        base = from_index(mlir.value(name, [self._memref(memory)], mlir.index_type()))
        pointer = ir.Type.parse("!llvm.ptr")
        return mlir.value(
            "llvm.getelementptr",
            [mlir.value("llvm.inttoptr", [base.value], pointer), addresses.value],
            ir.VectorType.get([addresses.lanes], pointer),
            elem_type=ir.TypeAttr.get(_stored_type(memory.dtype)),
            rawConstantIndices=ir.DenseI32ArrayAttr.get([-(1 << 31)]),  # "the index is an operand"
        )


def _mask(mask: Num | None, lanes: int) -> Any:
    return (constant(True, dtypes.bool) if mask is None else mask).broadcast(lanes).value


def _stored_type(dtype: DType, lanes: int = 0) -> Any:
    return mlir.register_type(mlir.storage_dtype(dtype), lanes)


def _stored(value: Num) -> Num:
    return conversions.cast(value, mlir.storage_dtype(value.dtype))


def _loaded(value: Any, dtype: DType, lanes: int) -> Num:
    return conversions.cast(Num(value, mlir.storage_dtype(dtype), lanes), dtype)
