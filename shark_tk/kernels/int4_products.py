"""The kernels that multiply by a matrix from `pack_int4`."""

from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.elementwise import gelu_of
from shark_tk.kernels.int4 import (
    GROUP,
    NIBBLES,
    PANEL,
    PANELS,
    SCALE_DIMS,
    STEP,
    WORD_DIMS,
    K,
    N,
    T,
    nibble_of,
    rows_of,
)
from shark_tk.kernels.operation import internal_kernel, operation, upcast

U, M, BM, BK = tkl.DTypeVar("U"), tkl.sym.M, tkl.sym.BM, tkl.sym.BK
_STEPS = tkl.cdiv(K, STEP)
_WORDS, _PAIRS = STEP // NIBBLES, STEP // 2  # in a step: of weights, and of quantised elements
_PER_HALF = NIBBLES // 2  # the weights in half a word
# A step's *unit* is the power of two of its greatest magnitude, so most bf16 numbers stay exact.
_LEVELS = 2.0**14  # in a unit
_EXPONENT = 0x7F800000  # its bits in an f32
_QUANTIZED_DIMS = ..., M, _STEPS, _PAIRS + 1, tkl.i32


def _store(total: Any, bias: Any, gelu: Any, out: Any, m: Any, n: Any) -> None:
    total = total if bias is None else total + bias[n : n + PANEL]
    tkl.store(out, (m, n), gelu_of(total) if gelu else total)


@operation("matmul_int4_rows", PANELS, M)
def by_rows(
    a: tkl.InputBuffer[..., M, K, T],
    words: tkl.InputBuffer[WORD_DIMS],
    scales: tkl.InputBuffer[SCALE_DIMS],
    bias: tkl.InputBuffer[N, U] | None,
    depth: K,
    columns: N,
    group_size: GROUP,
    gelu: tkl.Const,
    out: tkl.OutputBuffer[..., M, N, T],
) -> None:
    """It scales a step's sum and not each weight. Each word has a chain of its own, for speed."""
    panel, m = tkl.program_id(0), tkl.program_id(1)
    total: Any = 0.0
    for step in range(_STEPS):
        x, sums = upcast(tkl.load(a, (m, step * STEP), (STEP,))), []
        for w in range(_WORDS):
            word = words[panel, step * _WORDS + w, :]
            sums.append(x[w * NIBBLES] * nibble_of(word, 0))
            for j in range(1, NIBBLES):
                sums[w] = tkl.fma(x[w * NIBBLES + j], nibble_of(word, j), sums[w])
        scale = upcast(scales[panel, step * STEP // GROUP, :])
        total = tkl.fma((sums[0] + sums[1]) + (sums[2] + sums[3]), scale, total)
    _store(total, bias, gelu, out, m, panel * PANEL)


@internal_kernel("quantize_for_int4", M)
def quantize(
    a: tkl.InputBuffer[..., M, K, T], quantized: tkl.OutputBuffer[_QUANTIZED_DIMS]
) -> None:
    """A step becomes words of two i16, in the order of a weight word's halves, and its unit."""
    m = tkl.program_id(0)
    for step in range(_STEPS):
        x = upcast(tkl.load(a, (m, step * STEP), (STEP,)))
        quantized[m, step, _PAIRS] = unit = tkl.max(tkl.bitcast(x, tkl.i32) & _EXPONENT)
        rounded = tkl.round(x / tkl.bitcast(unit, tkl.f32) * _LEVELS)
        halves = tkl.to_dtype(tkl.to_dtype(rounded, tkl.i16), tkl.i32).reshape(-1, 2, _PER_HALF)
        quantized[m, step, :_PAIRS] = (halves[:, 0] & 0xFFFF | halves[:, 1] << 16).reshape(_PAIRS)


def _paired_products(pair: Any, word: Any, j: int) -> Any:
    """Each half of the pair times nibble `j` of that half of the word, in one x86 instruction."""
    low, high = tkl.to_dtype(tkl.to_dtype(pair, tkl.i16), tkl.i32), pair >> 16
    return low * nibble_of(word, j, tkl.i32) + high * nibble_of(word, j + _PER_HALF, tkl.i32)


@operation("matmul_int4_quantized", PANELS, M)
def by_quantized_rows(
    a: tkl.InputBuffer[..., M, K, T],
    quantized: tkl.InputBuffer[_QUANTIZED_DIMS],
    words: tkl.InputBuffer[WORD_DIMS],
    scales: tkl.InputBuffer[SCALE_DIMS],
    bias: tkl.InputBuffer[N, U] | None,
    depth: K,
    columns: N,
    group_size: GROUP,
    gelu: tkl.Const,
    out: tkl.OutputBuffer[..., M, N, T],
) -> None:
    """It sums each step in integers. Only autograd reads `a`."""
    panel, m = tkl.program_id(0), tkl.program_id(1)
    total: Any = 0.0
    for step in range(_STEPS):
        exact = tkl.constant((PANEL,), tkl.i32, 0)
        for first in tkl.range(0, _WORDS, 2):  # the pairs for more words would not fit in registers
            for w in first, first + 1:
                word = words[panel, step * _WORDS + w, :]
                for j in range(_PER_HALF):
                    # As a tile, a pair is split in the loop that multiplies it, where that is free.
                    pair = tkl.load(quantized, (m, step, w * _PER_HALF + j), (1,))
                    exact += _paired_products(pair, word, j)
        scale = upcast(scales[panel, step * STEP // GROUP, :])
        unit = tkl.bitcast(quantized[m, step, _PAIRS], tkl.f32)
        total = tkl.fma(tkl.to_dtype(exact, tkl.f32) * (1 / _LEVELS), scale * unit, total)
    _store(total, bias, gelu, out, m, panel * PANEL)


@operation("matmul_int4", tkl.cdiv(M, BM), PANELS, cpu={BM: 256, BK: 128}, gpu={BM: 64, BK: 32})
def by_blocks(
    a: tkl.InputBuffer[..., M, K, T],
    words: tkl.InputBuffer[WORD_DIMS],
    scales: tkl.InputBuffer[SCALE_DIMS],
    bias: tkl.InputBuffer[N, U] | None,
    depth: K,
    columns: N,
    group_size: GROUP,
    gelu: tkl.Const,
    out: tkl.OutputBuffer[..., M, N, T],
) -> None:
    m, panel = tkl.program_id(0) * BM, tkl.program_id(1)
    total: Any = 0.0
    for k in range(0, K, BK):
        left = upcast(a[m : m + BM, k : k + BK])
        total = tkl.dot(left, tkl.to_dtype(rows_of(words, scales, panel, k, BK), left.dtype), total)
    _store(total, bias, gelu, out, m, panel * PANEL)
