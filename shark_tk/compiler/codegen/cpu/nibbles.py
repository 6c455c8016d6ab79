"""Converts 4-bit integers to f32 straight from the words that hold them."""

from __future__ import annotations

import numpy as np

from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.simd import SimdValue, iota
from shark_tk.compiler.codegen.cpu.vectorization import divisor_along
from shark_tk.compiler.codegen.math import intrinsics
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import Apply, Axis, Node
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType

_PER_WORD = 8


def source_of(node: Node) -> Node | None:
    """The 32-bit integer whose low four bits the node converts to f32, if that is what it does."""
    match node:
        case Apply(name="cast", args=(Apply(name="cast", args=(words,)) as narrow,)):
            is_nibble = narrow.dtype.bits == 4 and words.dtype in (dtypes.i32, dtypes.u32)
            return words if is_nibble and node.dtype is dtypes.f32 else None
    return None


def convert(evaluator: Evaluator, words: Node, dtype: DType, axis: Axis, lanes: int) -> SimdValue:
    """The f32 of each word's low four bits, as `dtype`, for a vector along the axis."""
    if lanes % _PER_WORD == 0 and (source := _bytes_in_order(words, axis)):
        return _bytes_to_f32(evaluator.value(source).broadcast(lanes), dtype)
    return _words_to_f32(evaluator.value(words), dtype)


def _bytes_in_order(words: Node, axis: Axis) -> Node | None:
    """The bytes, if `words` has the low and the high half of each in turn along the axis."""
    match words:
        case Apply(name="shr", args=(Apply(name="cast", args=(source,)), Apply(name="cast") as by)):
            factors, offset = indices.terms(by.args[0])
        case _:
            return None
    match list(factors.items()):
        case [(Apply(name="mod") as half, 4)] if not offset and divisor_along(half, axis) == 2:
            pair, _ = indices.divide(half.args[0], 2)
            others = nodes.walk([source], lambda x: () if x is pair else x.args)
            is_byte = source.dtype is dtypes.u8 and axis not in set(others)
            return source if is_byte else None
    return None


def _bytes_to_f32(repeated: SimdValue, dtype: DType) -> SimdValue:
    """`repeated` has each byte twice. Taken as words, they need only a broadcast to reach lanes."""
    lanes = repeated.lanes
    words = repeated.shuffle(range(0, lanes, 2)).regrouped(dtypes.u32)
    spread = words.shuffle([lane // _PER_WORD for lane in range(lanes)])
    first_bit = 4 * (iota(lanes, dtypes.u32) % _PER_WORD)
    if intrinsics.has_avx512(spread):
        return _words_to_f32(spread >> first_bit, dtype)
    # `_words_to_f32` would take one more shift to bring the nibble to the top.
    return _top_to_f32(spread << 28 - first_bit, dtype)


def _words_to_f32(words: SimdValue, dtype: DType) -> SimdValue:
    if intrinsics.has_avx512(words):
        return intrinsics.avx512_look_up(np.arange(16).astype(dtype.numpy).tolist(), words)
    return _top_to_f32(words << 28, dtype)


def _top_to_f32(words: SimdValue, dtype: DType) -> SimdValue:
    wide = dtypes.i32 if dtype.kind == "signed" else dtypes.u32
    return (words.bitcast(wide) >> 28).bitcast(dtypes.i32).to(dtypes.f32)
