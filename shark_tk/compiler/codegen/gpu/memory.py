"""Loads, stores and atomics in the three address spaces: global, shared and registers.

A vector access starts at a multiple of its length. No access is masked, as SPIR-V has no masks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from iree.compiler import ir

from shark_tk.compiler.codegen.common import atomics, control, conversions, mlir, simd
from shark_tk.compiler.codegen.common.simd import (
    Mask,
    SimdValue,
    Values,
    constant,
    from_index,
    from_lanes,
)
from shark_tk.compiler.codegen.gpu.thread_layout import ACCESS_BYTES
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.targets.gpu import GpuTarget

_SHARED, _PRIVATE = "#gpu.address_space<workgroup>", "#gpu.address_space<private>"
_SPIRV_PRIVATE = "#spirv.storage_class<Function>"


def lanes_for(vector_width: int) -> int:
    """A layout's vector width as a `SimdValue`'s lanes, in which a scalar has 0."""
    return vector_width if vector_width > 1 else 0


class GlobalArray(NamedTuple):
    """One of the kernel's arrays."""

    memref: Any

    def load(self, address: SimdValue, dtype: DType, lanes: int = 0) -> SimdValue:
        def piece(at: SimdValue, width: int) -> SimdValue:
            view = self.view(mlir.storage_dtype(dtype), width)
            return _load(view, _in_vectors(at, width), dtype, width)

        return conversions.cast(_load_in_pieces(address, lanes, _widest(dtype), piece), dtype)

    def store(self, address: SimdValue, value: SimdValue) -> None:
        for at, piece in _pieces(address, conversions.to_storage(value), _widest(value.dtype)):
            place = [self.view(piece.dtype, piece.lanes), _in_vectors(at, piece.lanes)]
            mlir.create("memref.store", [piece.value, *place])

    def atomic_update(
        self, address: SimdValue, combine: str, value: SimdValue, *expected: SimdValue
    ) -> SimdValue:
        """Returns the old value. Legalisation has refused what the target cannot do."""
        if combine == "exchange":
            return atomics.exchange(self.memref, address, value, *expected)
        if value.dtype.bits < 32:
            return atomics.by_swapping(self.memref, address, combine, value)
        if value.dtype.is_float and combine != "add":
            return _atomic_float_extreme(self, address, combine, value)
        return atomics.by_instruction(self.memref, address, combine, value)

    def view(self, dtype: DType, lanes: int = 0) -> Any:
        """The binding as another type of the same width, or as vectors of it.

        On Vulkan, a vector load from a memref of scalars is invalid SPIR-V.
        """
        element = mlir.register_type(dtype, lanes)
        if element == self.memref.type.element_type:
            return self.memref
        subspan, old = self.memref.owner.operation, self.memref.type
        operands = list(subspan.operands)
        size = constant(old.shape[0]) if old.has_static_shape else from_index(operands.pop())
        attributes = {name: subspan.attributes[name] for name in subspan.attributes}
        if "operandSegmentSizes" in attributes:
            attributes["operandSegmentSizes"] = mlir.segments(1, 1)
        type = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], element)
        return mlir.value(subspan.name, [*operands, _in_vectors(size, lanes)], type, **attributes)


def _atomic_float_extreme(
    array: GlobalArray, address: SimdValue, combine: str, value: SimdValue
) -> SimdValue:
    """Uses integer atomics: positive floats are ordered as their bits, negative ones in reverse."""
    signed, unsigned = dtypes.SIGNED[value.dtype.bits], dtypes.UNSIGNED[value.dtype.bits]
    apply = functools.partial(atomics.by_instruction, array.view(signed), address)
    opposite = "minimum" if combine == "maximum" else "maximum"

    def send(bits: SimdValue) -> SimdValue:
        (old,) = control.branch(
            bits >= 0,
            [bits],
            lambda: [apply(combine, bits)],
            lambda: [apply(opposite, bits.bitcast(unsigned))],
        )
        return old.bitcast(value.dtype)

    def restore_nan() -> None:
        send(winner)

    # These bits are a NaN that beats every number. A NaN of the other sign that was already there
    # loses to a number, and so is put back as this one.
    winner = constant(dtypes.integer_range(signed)[1] if combine == "maximum" else -1, signed)
    old = send(simd.select(value != value, winner, value.bitcast(signed)))
    control.when(old != old, restore_nan)
    return old


class SharedArray:
    """An allocation of shared memory, which holds the bits of any dtype of one width."""

    def __init__(self, target: GpuTarget, dtype: DType, count: int) -> None:
        self._dtype = dtype
        # SPIR-V cannot cast a pointer. Its drivers join neighbouring accesses themselves.
        self._widest = 1 if target.is_spirv else _widest(dtype)
        element = mlir.register_type(dtype)
        self.memref = mlir.allocate("memref.alloc", count, element, _SHARED, ACCESS_BYTES)

    def load(self, address: SimdValue, dtype: DType, lanes: int = 0) -> SimdValue:
        def piece(at: SimdValue, width: int) -> SimdValue:
            name = "vector.load" if width else "memref.load"
            type = mlir.storage_type(self._dtype, width)
            value = mlir.value(name, [self.memref, at.as_index()], type, **self._alignment(width))
            return SimdValue(value, self._dtype, width)

        bits = _load_in_pieces(address, lanes, self._widest, piece)
        return conversions.cast(bits.bitcast(mlir.storage_dtype(dtype)), dtype)

    def store(self, address: SimdValue, value: SimdValue) -> None:
        bits = conversions.to_storage(value).bitcast(self._dtype)
        for at, piece in _pieces(address, bits, self._widest):
            name = "vector.store" if piece.lanes else "memref.store"
            operands = [piece.value, self.memref, at.as_index()]
            mlir.create(name, operands, **self._alignment(piece.lanes))

    def copy_async(
        self, address: SimdValue, array: GlobalArray, source: Values, size: int, mask: Mask
    ) -> None:
        """Starts a copy of this many bytes from an array, or of zeros where the mask is false.

        The parts of `source` are added in turn, so that LLVM can hoist those that a loop keeps.
        """
        to, start = (
            sum((x * self._dtype.itemsize for x in parts), simd.base_address(memref))
            for memref, parts in ((self.memref, [address]), (array.memref, source))
        )
        is_ignored = constant(False, dtypes.bool) if mask is None else ~mask
        cache = "cg" if size == ACCESS_BYTES else "ca"  # only the widest may skip the first level
        code = f"cp.async.{cache}.shared.global [$0], [$1], {size}, $2;"
        simd.assembly_statement(code, ["r", "l", "b"], [to.to(dtypes.u32), start, is_ignored])

    def _alignment(self, lanes: int) -> dict[str, Any]:
        return {"alignment": mlir.integer(lanes * self._dtype.itemsize)} if lanes else {}


def finish_copies(pending: int | None) -> None:
    """Ends the open group of asynchronous copies, or waits until only `pending` groups are left."""
    action = "commit_group" if pending is None else f"wait_group {pending}"
    simd.assembly_statement(f"cp.async.{action};", [], [])


class RegisterArray:
    """A thread's vectors of one tile. They are real registers if every index is a constant."""

    def __init__(self, target: GpuTarget, dtype: DType, count: int, width: int) -> None:
        self._dtype, self._lanes = dtype, lanes_for(width)
        element = mlir.storage_type(dtype, self._lanes)
        space = _SPIRV_PRIVATE if target.is_spirv else _PRIVATE
        self._memref = mlir.allocate("memref.alloca", max(count, 1), element, space)

    def load(self, index: SimdValue) -> SimdValue:
        stored = _load(self._memref, index.as_index(), self._dtype, self._lanes)
        return conversions.cast(stored, self._dtype)

    def store(self, index: SimdValue, value: SimdValue) -> None:
        stored = conversions.to_storage(value).broadcast(self._lanes)
        mlir.create("memref.store", [stored.value, self._memref, index.as_index()])


def _load(memref: Any, index: Any, dtype: DType, lanes: int) -> SimdValue:
    """One element of a memref, which may be a vector, in the dtype that it is stored as."""
    value = mlir.value("memref.load", [memref, index], mlir.storage_type(dtype, lanes))
    return SimdValue(value, mlir.storage_dtype(dtype), lanes)


def _widest(dtype: DType) -> int:
    return ACCESS_BYTES // dtype.itemsize


def _in_vectors(address: SimdValue, lanes: int) -> Any:
    """An address in elements, as an index into a memref of vectors."""
    if lanes:
        address = address.bitcast(dtypes.u64) >> lanes.bit_length() - 1
    return address.as_index()


def _load_in_pieces(
    address: SimdValue, lanes: int, widest: int, load: Callable[[SimdValue, int], SimdValue]
) -> SimdValue:
    if lanes <= widest:
        return load(address, lanes)
    pieces = [load(address + at, lanes_for(widest)) for at in range(0, lanes, widest)]
    return from_lanes([lane for piece in pieces for lane in piece.each_lane()])


def _pieces(address: SimdValue, value: SimdValue, widest: int) -> list[tuple[SimdValue, SimdValue]]:
    if value.lanes <= widest:
        return [(address, value)]
    lanes = value.each_lane()
    starts = range(0, value.lanes, widest)
    return [(address + at, from_lanes(lanes[at : at + widest])) for at in starts]
