"""Emits the CPU's dot-product instructions, each of which adds a word's products to every lane."""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from shark_tk.compiler.codegen.common import mlir
from shark_tk.compiler.codegen.common.simd import SimdValue
from shark_tk.compiler.codegen.cpu.narrow_products import DotForm, operand_dtypes
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.targets.cpu import DotInstruction


def add_products(form: DotForm, first: SimdValue, second: SimdValue, total: SimdValue) -> SimdValue:
    """`first` and `second` are whole registers of words, in the micro-kernel's order."""
    is_in_order = form.dtypes == operand_dtypes(form.instruction)
    return emit(form.instruction, *((first, second) if is_in_order else (second, first)), total)


def emit(instruction: DotInstruction, a: SimdValue, b: SimdValue, total: SimdValue) -> SimdValue:
    parts = [
        _as_parts(x, dtype) for x, dtype in zip((a, b), operand_dtypes(instruction), strict=True)
    ]
    operands = [total.value, *parts] if instruction.accumulates else parts
    result = mlir.call_intrinsic(instruction.intrinsic, operands, total.type)
    products = SimdValue(result, total.dtype, total.lanes)
    return products if instruction.accumulates else total + products


def _as_parts(words: SimdValue, dtype: DType) -> Any:
    count = words.lanes * words.dtype.bits // dtype.bits
    type = ir.VectorType.get([count], ir.Type.parse(dtypes.MLIR_NAMES[dtype]))
    return mlir.value("llvm.bitcast", [words.value], type)
