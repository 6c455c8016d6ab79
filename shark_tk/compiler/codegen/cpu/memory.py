"""The MLIR operations that load and store scalars and vectors, given their addresses."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from iree.compiler import ir

from shark_tk.compiler.codegen.common import atomics, control, conversions, mlir
from shark_tk.compiler.codegen.common.simd import (
    Mask,
    SimdValue,
    assembly_statement,
    base_address,
    constant,
)
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Memory, Slot
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType


class Pointer(NamedTuple):
    """A raw pointer. LLVM folds a constant offset into an access through it, unlike a memref's."""

    value: Any
    dtype: DType

    def moved(self, elements: SimdValue | int) -> Pointer:
        """A vector of offsets gives a vector of pointers."""
        if isinstance(elements, int):
            return self.moved(constant(elements)) if elements else self
        type = self.value.type
        moved = mlir.value(
            "llvm.getelementptr",
            [self.value, elements.value],
            ir.VectorType.get([elements.lanes], type) if elements.lanes else type,
            elem_type=ir.TypeAttr.get(mlir.storage_type(self.dtype)),
            rawConstantIndices=ir.DenseI32ArrayAttr.get([-(1 << 31)]),  # "the index is an operand"
        )
        return Pointer(moved, self.dtype)

    def where(self, condition: SimdValue, other: Pointer) -> Pointer:
        """This pointer if the condition holds, and else the other's address."""
        operands = [condition.value, self.value, other.value]
        return Pointer(mlir.value("llvm.select", operands, self.value.type), self.dtype)

    def load(self, lanes: int = 0) -> SimdValue:
        type, alignment = mlir.storage_type(self.dtype, lanes), mlir.integer(self.dtype.itemsize)
        value = mlir.value("llvm.load", [self.value], type, alignment=alignment)
        return _loaded(value, self.dtype, lanes)

    def store(self, value: SimdValue) -> None:
        operands = [conversions.to_storage(value).value, self.value]
        mlir.create("llvm.store", operands, alignment=mlir.integer(self.dtype.itemsize))

    def stream(self, piece: SimdValue, offset: int) -> None:
        """Stores 16 bytes past the caches, at an aligned address that is `offset` elements on.

        Given `!nontemporal`, LLVM would put an `sfence` at each arithmetic fence in the loop.
        """
        code = f"vmovntps $1, {offset * self.dtype.itemsize}($0)"
        words = conversions.to_storage(piece).regrouped(dtypes.i32)
        assembly_statement(code, ["r", "x"], [self.address(), words])

    def address(self) -> SimdValue:
        address = mlir.value("llvm.ptrtoint", [self.value], mlir.register_type(dtypes.index))
        return SimdValue(address, dtypes.index)

    def prefetch(self, *, is_imminent: bool, is_write: bool = False) -> None:
        """Into the first-level cache if its use is imminent, else the second. It cannot fault."""
        rw, locality, data = map(mlir.int32, (int(is_write), 3 if is_imminent else 2, 1))
        mlir.create("llvm.intr.prefetch", [self.value], rw=rw, hint=locality, cache=data)


class Arena(NamedTuple):
    """A piece of scratch, which starts on a cache line `padding` elements into its memref."""

    memref: Any
    dtype: DType
    padding: SimdValue

    @classmethod
    def allocate(cls, layout: ScratchLayout, dtype: DType, count: int) -> Arena:
        # Scratch is not on the stack: a worker's has only 128 KiB, and overflows with a segfault.
        space, alignment = "#iree_codegen.workgroup_local", 16
        memref = mlir.allocate("memref.alloc", count, mlir.storage_type(dtype), space, alignment)
        # On the calling thread IREE aligns scratch to only 16 bytes, so vectors would span lines.
        padding = (-base_address(memref) & layout.target.cache_line_bytes - 1) / dtype.itemsize
        return cls(memref, dtype, padding)

    def at(self, address: SimdValue) -> Pointer:
        return _base_pointer(self.memref, self.dtype).moved(address + self.padding)


class FlatMemory:
    """The arrays and the scratch, each as a one-dimensional memref. It allocates the scratch."""

    def __init__(self, layout: ScratchLayout, arrays: Mapping[ArrayBinding, Any]) -> None:
        self._arrays, self.offset_of = arrays, layout.offsets.__getitem__
        self._scratch = {x: Arena.allocate(layout, x, count) for x, count in layout.arenas.items()}
        self._relocated: dict[Memory, Arena] = {}

    @contextlib.contextmanager
    def relocated(self, slot: Slot, arena: Arena, start: SimdValue) -> Iterator[None]:
        """Inside, the slot lies at `start` in another arena."""
        self._relocated[slot] = arena._replace(padding=arena.padding + start - self.offset_of(slot))
        yield
        del self._relocated[slot]

    def load(
        self, memory: Memory, address: SimdValue, lanes: int, mask: Mask, pad: SimdValue
    ) -> SimdValue:
        """Contiguous from a scalar address, or gathered from a vector of them."""
        dtype, type = memory.dtype, mlir.storage_type(memory.dtype, lanes)
        memref, address = self._locate(memory, address)
        if mask is None and not address.lanes:
            name = "vector.load" if lanes else "memref.load"
            return _loaded(mlir.value(name, [memref, address.as_index()], type), dtype, lanes)
        fill = conversions.to_storage(pad).broadcast(lanes)
        if address.lanes:
            # Not vector.gather, which IREE turns into a branch for each lane.
            name = "llvm.intr.masked.gather"
            place = [_base_pointer(memref, dtype).moved(address).value]
        else:
            name, place = "vector.maskedload", [memref, address.as_index()]
        value = mlir.value(name, [*place, _mask(mask, lanes), fill.value], type)
        return _loaded(value, dtype, lanes)

    def store(self, memory: Memory, address: SimdValue, value: SimdValue, mask: Mask) -> None:
        """Contiguous at a scalar address, or scattered to a vector of them."""
        memref, address = self._locate(memory, address)
        stored = conversions.to_storage(value).value
        if address.lanes:
            operands = [memref, constant(0).as_index(), address.value, _mask(mask, value.lanes)]
            mlir.create("vector.scatter", [*operands, stored])
        elif mask is not None:
            operands = [memref, address.as_index(), _mask(mask, value.lanes), stored]
            mlir.create("vector.maskedstore", operands)
        else:
            name = "vector.store" if value.lanes else "memref.store"
            mlir.create(name, [stored, memref, address.as_index()])

    def update(
        self,
        memory: Memory,
        address: SimdValue,
        combine: str,
        value: SimdValue,
        *expected: SimdValue,
    ) -> SimdValue:
        """Atomically combines one element with a value, and returns its old value."""
        is_plain = combine == "add" and memory.dtype.is_integer
        method = atomics.by_instruction if is_plain else atomics.by_swapping
        if combine == "exchange":
            return atomics.exchange(*self._locate(memory, address), value, *expected)
        update = functools.partial(method, *self._locate(memory, address), combine, value)
        if combine not in ("maximum", "minimum"):
            return update()
        # Most updates of an extreme change nothing, and so need not lock the line.
        old = self.load(memory, address, 0, None, value)
        found, new = (conversions.cast(x, dtypes.arithmetic_dtype(x.dtype)) for x in (old, value))
        return control.choose(~(new < found if combine == "maximum" else new > found), update, old)

    def at(self, memory: Memory, address: SimdValue) -> Pointer:
        memref, address = self._locate(memory, address)
        return _base_pointer(memref, memory.dtype).moved(address)

    def _locate(self, memory: Memory, address: SimdValue) -> tuple[Any, SimdValue]:
        if isinstance(memory, ArrayBinding):
            return self._arrays[memory], address
        arena = self._relocated.get(memory.storage) or self._scratch[memory.dtype]
        return arena.memref, address + arena.padding


def order_streaming_stores() -> None:
    """Without this, another thread could see the work reported done before it sees the stores."""
    assembly_statement("sfence", [], [])


def _base_pointer(memref: Any, dtype: DType) -> Pointer:
    type = ir.Type.parse("!llvm.ptr")
    return Pointer(mlir.value("llvm.inttoptr", [base_address(memref).value], type), dtype)


def _mask(mask: Mask, lanes: int) -> Any:
    return (constant(True, dtypes.bool) if mask is None else mask).broadcast(lanes).value


def _loaded(value: Any, dtype: DType, lanes: int) -> SimdValue:
    return conversions.cast(SimdValue(value, mlir.storage_dtype(dtype), lanes), dtype)
