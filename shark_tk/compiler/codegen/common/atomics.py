"""Atomic updates of one element of a memref."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shark_tk.compiler.codegen.common import arithmetic, conversions, mlir
from shark_tk.compiler.codegen.common.simd import SimdValue, same_bits, select
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType

# arith::AtomicRMWKind for floats, signed and unsigned integers.
_ATOMIC_KINDS = {
    "add": (0, 1, 1),
    "maximum": (None, 6, 7),
    "minimum": (None, 10, 11),
    "exchange": (3, 3, 3),
}


def by_instruction(memref: Any, address: SimdValue, combine: str, value: SimdValue) -> SimdValue:
    """Updates an element by the machine's atomic instruction, and returns its old value."""
    kind = _ATOMIC_KINDS[combine][value.family]
    assert kind is not None
    operands = [value.value, memref, address.as_index()]
    old = mlir.value("memref.atomic_rmw", operands, value.type, kind=mlir.integer(kind))
    return SimdValue(old, value.dtype)


def by_swapping(memref: Any, address: SimdValue, combine: str, value: SimdValue) -> SimdValue:
    """Updates an element of any dtype by a compare-and-swap loop, and returns its old value."""
    wide = dtypes.arithmetic_dtype(value.dtype)

    def combined(found: SimdValue) -> SimdValue:
        operands = [conversions.cast(x, wide) for x in (found, value)]
        return conversions.cast(arithmetic.lower(combine, wide, operands), value.dtype)

    return _swap_loop(memref, address, value.dtype, combined)


def exchange(
    memref: Any, address: SimdValue, value: SimdValue, expected: SimdValue | None = None
) -> SimdValue:
    """Replaces an element, or only one with the expected bits, and returns its old value."""
    if expected is None:
        old = by_instruction(memref, address, "exchange", conversions.to_storage(value))
        return conversions.cast(old, value.dtype)

    def replaced(found: SimdValue) -> SimdValue:
        return select(same_bits(found, expected), value, found)

    return _swap_loop(memref, address, value.dtype, replaced)


def _swap_loop(
    memref: Any, address: SimdValue, dtype: DType, update: Callable[[SimdValue], SimdValue]
) -> SimdValue:
    stored = mlir.storage_dtype(dtype)
    type = mlir.register_type(stored)
    op = mlir.create("memref.generic_atomic_rmw", [memref, address.as_index()], [type], regions=1)
    with mlir.block(op.regions[0], [type]) as (current,):
        result = update(conversions.cast(SimdValue(current, stored), dtype))
        mlir.create("memref.atomic_yield", [_pinned(conversions.cast(result, stored)).value])
    return conversions.cast(SimdValue(op.result, stored), dtype)


def _pinned(x: SimdValue) -> SimdValue:
    """A copy that never folds. MLIR cannot lower a swap loop that yields a value from outside."""
    bits = x.bitcast(dtypes.SIGNED[x.dtype.bits])
    frozen = mlir.value("llvm.freeze", [bits.value], bits.type)
    return SimdValue(frozen, bits.dtype).bitcast(x.dtype)
