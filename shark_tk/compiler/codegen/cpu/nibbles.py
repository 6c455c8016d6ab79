"""Converts 4-bit integers to f32 straight from the words that hold them."""

from __future__ import annotations

import numpy as np

from shark_tk.compiler.codegen.common.simd import SimdValue
from shark_tk.compiler.codegen.math import intrinsics
from shark_tk.compiler.loop_ir.nodes import Apply, Node
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType


def source_of(node: Node) -> Node | None:
    """The 32-bit integer whose low four bits the node converts to f32, if that is what it does."""
    match node:
        case Apply(name="cast", args=(Apply(name="cast", args=(words,)) as narrow,)):
            is_nibble = narrow.dtype.bits == 4 and words.dtype in (dtypes.i32, dtypes.u32)
            return words if is_nibble and node.dtype is dtypes.f32 else None
    return None


def to_f32(words: SimdValue, dtype: DType) -> SimdValue:
    if intrinsics.has_avx512(words):
        return intrinsics.avx512_look_up(np.arange(16).astype(dtype.numpy).tolist(), words)
    wide = dtypes.i32 if dtype.kind == "signed" else dtypes.u32
    return (words.bitcast(wide) << 28 >> 28).bitcast(dtypes.i32).to(dtypes.f32)
