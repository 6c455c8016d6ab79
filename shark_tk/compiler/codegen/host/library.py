"""Builds the module of a kernel that is launched without IREE's VM: a dispatch function alone.

Its constants are the workload and then the scalars, in 32-bit words with the low one first.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from iree.compiler import ir

from shark_tk.compiler.analysis.dispatch_limits import operand_words
from shark_tk.compiler.codegen.common import conversions, mlir
from shark_tk.compiler.codegen.common.evaluator import SizeEvaluator
from shark_tk.compiler.codegen.common.simd import SimdValue, constant
from shark_tk.compiler.codegen.host import module
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Node
from shark_tk.compiler.loop_ir.statements import LoopProgram
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType

_READ_ONLY = 1  # among IREE's DescriptorFlags

EmitBody = Callable[[dict[Node, SimdValue], Mapping[ArrayBinding, Any]], None]


def emit_library(loop_ir: LoopProgram, generator: module.CodeGenerator, emit_body: EmitBody) -> str:
    """The text of a verified module for one kernel."""
    words = operand_words(len(loop_ir.symbols), loop_ir.program.scalars)
    bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * len(loop_ir.arrays))

    def emit(name: str, function: str) -> None:
        layout = ir.Attribute.parse(
            f"#hal.pipeline.layout<constants = {words}, bindings = [{bindings}]>"
        )
        with mlir.symbol("hal.executable.source", name):
            export = {"sym_name": mlir.text(function), "ordinal": _index(0), "layout": layout}
            counting = mlir.create("hal.executable.export", regions=2, **export).regions[0]
            # The caller chooses the counts. Left unsaid, a GPU's would be taken for 1.
            types = [ir.Type.parse("!hal.device"), *[mlir.index_type()] * 3]
            with mlir.block(counting, types) as (_, *counts):
                mlir.create("hal.return", counts)
            inner = mlir.create("builtin.module", regions=1).regions[0]
            with mlir.block(inner), module.dispatch_function(generator, function, []):
                _body(loop_ir, layout, emit_body)
            mlir.create("hal.executable.source_end")

    return module.build_module(loop_ir, generator.target, emit)


def _body(loop_ir: LoopProgram, layout: Any, emit_body: EmitBody) -> None:
    ordinals = itertools.count()

    def operand(dtype: DType) -> SimdValue:
        attributes = {"layout": layout, "ordinal": _index(next(ordinals))}
        word = mlir.register_type(dtypes.u32)
        low = SimdValue(
            mlir.value("hal.interface.constant.load", [], word, **attributes), dtypes.u32
        )
        if dtype.bits == 32:
            return low.bitcast(dtype)
        high = operand(dtypes.u32).to(dtypes.u64)
        return (low.to(dtypes.u64) | high << 32).bitcast(dtype)

    evaluator = SizeEvaluator({var: operand(dtypes.index) for var in loop_ir.symbols.values()})
    for var in loop_ir.scalars.values():
        evaluator.variables[var] = conversions.cast(operand(dtypes.carrier(var.dtype)), var.dtype)
    memrefs = {}
    for number, array in enumerate(loop_ir.arrays.values()):
        type, dynamic = module.flat_memref(evaluator, array)
        # CUDA reads a binding that is marked read-only through a cache, and ahead of stores.
        flags = {} if array.buffer.is_written else {"descriptor_flags": mlir.int32(_READ_ONLY)}
        memrefs[array] = mlir.value(
            "hal.interface.binding.subspan",
            [constant(0).as_index(), *dynamic],
            type,
            layout=layout,
            binding=_index(number),
            alignment=_index(1),
            operandSegmentSizes=mlir.segments(1, len(dynamic)),
            **flags,
        )
    emit_body(evaluator.variables, memrefs)


def _index(number: int) -> Any:
    return mlir.integer(number, mlir.index_type())
