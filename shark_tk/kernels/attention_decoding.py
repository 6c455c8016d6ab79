"""Attention for a few queries, as in decoding. Blocks of queries would be nearly all padding.

The keys are cut into chunks, so that even one head has work for many threads. One launch attends
to each chunk by itself, and a second combines them.
"""

import math
from collections.abc import Sequence
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels import promotion
from shark_tk.kernels.attention_blocks import BN, D, E, L, R, S, T, U, V, X, gradients_of_heads
from shark_tk.kernels.online_softmax import (
    first_end,
    lowest,
    softmax_step,
    split_scale,
    under_mask,
    weights_of,
)
from shark_tk.kernels.operation import (
    MISS,
    Operation,
    Shape,
    internal_kernel,
    is_statically_true,
    operation,
    repeat,
    reshaped_out,
    upcast,
)
from shark_tk.kernels.promotion import operator_name, variant_dtypes

H, G, C, MASK_HEADS = tkl.sym.H, tkl.sym.G, tkl.sym.C, tkl.sym.MASK_HEADS
# The number of chunks sizes an output, so it is the same on every target. It stays above 1, since
# PyTorch would guard a dim that may be 1.
_CHUNKS = tkl.cdiv(S, 256) + 1
# The queries of the heads in one group are the *rows* that share its keys.
_ROWS, _BLOCK_ROWS = H // G * L, 4
_Size: Any = tkl.Const  # an int
_Queries, _Keys = tkl.InputBuffer[..., H, L, D, T], tkl.InputBuffer[..., G, S, D, U]
_Values, _Mask = tkl.InputBuffer[..., G, S, E, V], tkl.InputBuffer[..., MASK_HEADS, R, S, X]


def attend_by_chunks(variant: str | None, inputs: Sequence[Any], out: Any, shape: Shape) -> Any:
    """`inputs` are `q`, `k`, `v`, `scale`, `causal` and `mask`."""
    if len(shape) == 2:
        q, k, v, scale, causal, mask = inputs
        q, k, v, mask = (x if x is None else x.reshape(1, *x.shape) for x in (q, k, v, mask))
        inputs, view = (q, k, v, scale, causal, mask), (1, *shape)
        result = attend_by_chunks(variant, inputs, reshaped_out(out, shape, view), view)
        return result.reshape(shape) if out is None else out
    q, k, _, scale, causal, _ = inputs
    kernel = _PARTS["float64" if variant == "float64" else None]
    parts = kernel(*inputs, int(q.shape[-1]), _block_rows(q.shape, k.shape))
    if hasattr(parts, "detach"):
        return _COMBINE[variant](*inputs, parts.detach(), out=out, shape=shape)
    # Only autograd needs the keys here. Without them, a longer cache is no new shape to check.
    return _COMBINE[variant](q, None, None, scale, causal, None, parts, out=out, shape=shape)


def repeat_by_chunks(inputs: Sequence[Any], queries: Shape, keys: Shape, out: Any) -> Any:
    """Repeats a call on arrays of one dtype, or gives MISS. See `Operation.repeat`."""
    parts = repeat(_PARTS[None], *inputs, queries[-1], _block_rows(queries, keys))
    if parts is MISS:
        return MISS
    q, _, v, scale, causal, _ = inputs
    arguments, combine = (q, None, None, scale, causal, None, parts), _COMBINE[None]
    if (result := combine.repeat(arguments, out)) is not MISS:
        return result
    return combine(*arguments, out=out, shape=(*queries[:-1], v.shape[-1]))


def _block_rows(queries: Shape, keys: Shape) -> int:
    return 1 if is_statically_true(queries[-3] * queries[-2] == keys[-3]) else _BLOCK_ROWS


def _parts_kernel(variant: str | None) -> Any:
    (_, scalar), grid = variant_dtypes(variant), (tkl.cdiv(_ROWS, _BLOCK_ROWS), _CHUNKS, G)

    @internal_kernel(operator_name("attention_parts", variant), *grid, cpu={BN: 64}, gpu={BN: 8})
    def _attention_parts(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        mask: _Mask | None,
        size: _Size,  # it is D. As a constant, it spares each key a loop.
        rows: _Size,  # in a block: 1 if there is no other, or else `_BLOCK_ROWS`
        parts: tkl.OutputBuffer[..., G, _CHUNKS, _ROWS, E + 2, scalar],
    ) -> None:
        """A part is a weighted sum of values, and then its top score and its total weight."""
        first, chunk, group = tkl.program_id(0) * rows, tkl.program_id(1), tkl.program_id(2)
        row = first + tkl.arange(rows)[:, None]
        head, m = group * (H // G) + row // L, row % L
        shrink, gain = split_scale(scale)
        queries = upcast(q[head, m, tkl.arange(size)], parts) * shrink
        top, end = lowest(scalar, (rows, 1)), first_end(m, causal)
        total: Any = 0.0
        weighted: Any = tkl.constant((rows, E), scalar, 0.0)
        length = tkl.cdiv(S, _CHUNKS * BN) * BN
        for n in range(chunk * length, min(chunk * length + length, S), BN):
            keys = upcast(tkl.load(k, (group, n, 0), (BN, size)), parts)
            # For one row, sums cost less than a product's packing.
            scores = tkl.sum(keys * queries, axis=1)[None, :] if rows == 1 else queries @ keys.T
            if mask is not None:
                here = tkl.minimum(head, MASK_HEADS - 1)[:, 0], tkl.minimum(m, R - 1)[:, 0]
                scores = under_mask(scores, mask[*here, n : n + BN], gain)
            scores = tkl.where(n + tkl.arange(BN) < end, scores, -math.inf)
            weights, decay, top, total = softmax_step(scores, gain, top, total)
            values = upcast(tkl.load(v, (group, n, 0), (BN, E)), parts)
            if rows == 1:
                weighted = weighted * decay + tkl.sum(weights.T * values, axis=0)
            else:
                weighted = tkl.dot(weights, values, weighted * decay)
        for column, tile in (0, weighted), (E, top), (E + 1, total):
            tkl.store(parts, (group, chunk, first, column), tile)

    return _attention_parts


def _combining_kernel(variant: str | None) -> Operation:
    result, scalar = variant_dtypes(variant)

    @operation(operator_name("attention_combine", variant), _ROWS, G)
    def _attention_combine(
        q: _Queries,
        k: _Keys | None,
        v: _Values | None,
        scale: scalar,
        causal: tkl.Const,
        mask: _Mask | None,
        parts: tkl.InputBuffer[..., G, C, _ROWS, E + 2, scalar],
        out: tkl.OutputBuffer[..., H, L, E, result],
    ) -> None:
        """It takes the first launch's inputs too, so that its backward is that of both."""
        row, group, (_, gain) = tkl.program_id(0), tkl.program_id(1), split_scale(scale)
        tops = parts[group, :, row, E]
        factors = weights_of(tops, tkl.max(tops), gain)
        total = tkl.sum(factors * parts[group, :, row, E + 1])
        weighted = tkl.sum(factors[:, None] * parts[group, :, row, 0:E], axis=0)
        head = group * (H // G) + row // L
        out[head, row % L, :] = tkl.where(total == 0, 0, weighted * (1 / total))

    _attention_combine.backward(keep_outputs=True)(_gradient)
    return _attention_combine


def _gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    return *gradients_of_heads(inputs[:-1], *outputs, *grads), None, None


_PARTS = {x: _parts_kernel(x) for x in (None, "float64")}
_COMBINE = {x: _combining_kernel(x) for x in (None, *promotion.WIDE_FLOATS)}
