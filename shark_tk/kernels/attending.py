"""Fused attention and its backward, whose memory does not grow with the square of the length."""

import math
from typing import Any

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    ShapeError,
    T,
    merged,
    named,
    needs_gradient,
    operation,
    reshaped,
    shape_of,
    sized,
    wide,
)

H, L, S, D, E = tkl.sym.H, tkl.sym.L, tkl.sym.S, tkl.sym.D, tkl.sym.E
BM, BN = tkl.sym.BM, tkl.sym.BN
_LOG2_E = math.log2(math.e)  # scores are in base 2, so that a weight costs just an exp2
_LOWEST = -3e38  # not -inf: a query that has seen no key yet would then compute inf - inf

# By the largest head size that they suit, a GPU's (BM, BN) in the forward and in the backward.
# A block of each operand has to fit in 32 KiB of shared memory.
_GPU_BLOCKS = {
    32: ((64, 32), (32, 32)),
    64: ((32, 32), (16, 16)),
    128: ((16, 16), (8, 8)),
    256: ((8, 8), (4, 4)),
}


def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, for q (..., L, D), k (..., S, D) and v (..., S, E).

    `scale` is 1 / sqrt(D) by default. With `causal`, the queries are the last L positions, as
    with a cache of earlier keys: query i sees the keys up to i + S - L. One that sees none gets 0.
    It compiles once for each D and E.
    """
    shapes = shape_of("q", q, 2), shape_of("k", k, 2), shape_of("v", v, 2)
    if not shapes[0][:-2] == shapes[1][:-2] == shapes[2][:-2]:
        raise ShapeError(f"`q`, `k` and `v` must have the same leading dims, but are {shapes}")
    scale = max(shapes[0][-1], 1) ** -0.5 if scale is None else scale
    inputs = (reshaped(x, merged(shape, 2)) for x, shape in zip((q, k, v), shapes, strict=True))
    shape = (*shapes[0][:-1], shapes[2][-1])
    kernel = _KERNELS[_head_class(q, v)][0]
    return kernel(*inputs, scale, bool(causal), out=out, shape=shape, flat=merged(shape, 2))


def _head_class(q: Any, v: Any) -> int:
    for size in _GPU_BLOCKS:
        if q.shape[-1] <= size and v.shape[-1] <= size:
            break
    return size


def _first_end(m: Any, causal: Any) -> Any:
    """Query `m` sees the keys before this one."""
    return m + S - L + 1 if causal else S


def _masked_scores(queries: Any, keys: Any, m: Any, n: Any, causal: Any) -> Any:
    scores, first_end = queries @ keys.T, _first_end(m, causal)
    if n + BN > first_end:
        ends = tkl.minimum(first_end + tkl.arange(BM)[:, None], S) if causal else S
        scores = tkl.where(n + tkl.arange(BN) < ends, scores, -math.inf)
    return scores


def _softmax_step(scores: Any, top: Any, total: Any) -> tuple[Any, ...]:
    """A block's weights, the factor for what earlier blocks gave, and the new `top` and `total`."""
    new_top = tkl.maximum(top, tkl.max(scores, axis=1, keepdims=True))
    weights, decay = tkl.exp2(scores - new_top), tkl.exp2(top - new_top)
    return weights, decay, new_top, total * decay + tkl.sum(weights, axis=1, keepdims=True)


@operation(None, tkl.cdiv(L, BM), H)
def _attention(
    q: tkl.InputBuffer[H, L, D, T],
    k: tkl.InputBuffer[H, S, D, T],
    v: tkl.InputBuffer[H, S, E, T],
    scale: tkl.f32,
    causal: tkl.Const,
    out: tkl.OutputBuffer[H, L, E, T],
) -> None:
    m, h = tkl.program_id(0) * BM, tkl.program_id(1)
    queries = wide(tkl.load(q, (h, m, 0), (BM, D))) * (scale * _LOG2_E)
    top: Any = tkl.constant((BM, 1), queries.dtype, _LOWEST)
    total: Any = 0.0
    weighted: Any = tkl.constant((BM, E), queries.dtype, 0.0)
    for n in range(0, min(_first_end(m, causal) + BM - 1, S), BN):
        scores = _masked_scores(queries, wide(tkl.load(k, (h, n, 0), (BN, D))), m, n, causal)
        weights, decay, top, total = _softmax_step(scores, top, total)
        weighted = tkl.dot(weights, wide(tkl.load(v, (h, n, 0), (BN, E))), weighted * decay)
    tkl.store(out, (h, m, 0), weighted * tkl.where(total == 0, 0, 1 / total))


@tk.gen.kernel(tkl.cdiv(L, BM), H)
def _attention_backward_queries(
    q: tkl.InputBuffer[H, L, D, T],
    k: tkl.InputBuffer[H, S, D, T],
    v: tkl.InputBuffer[H, S, E, T],
    scale: tkl.f32,
    causal: tkl.Const,
    out: tkl.InputBuffer[H, L, E, T],
    dout: tkl.InputBuffer[H, L, E, T],
    dq: tkl.OutputBuffer[H, L, D, T],
    statistics: tkl.OutputBuffer[H, 3, L, tkl.f32],
) -> None:
    """It runs the softmax again as it goes, and leaves each query's statistics for the keys."""
    m, h = tkl.program_id(0) * BM, tkl.program_id(1)
    queries = wide(tkl.load(q, (h, m, 0), (BM, D))) * (scale * _LOG2_E)
    grads = wide(tkl.load(dout, (h, m, 0), (BM, E)))
    mean = tkl.sum(grads * tkl.load(out, (h, m, 0), (BM, E)), axis=1, keepdims=True)
    top: Any = tkl.constant((BM, 1), queries.dtype, _LOWEST)
    total: Any = 0.0
    result: Any = tkl.constant((BM, D), queries.dtype, 0.0)
    for n in range(0, min(_first_end(m, causal) + BM - 1, S), BN):
        dweights = grads @ wide(tkl.load(v, (h, n, 0), (BN, E))).T
        keys = wide(tkl.load(k, (h, n, 0), (BN, D)))
        scores = _masked_scores(queries, keys, m, n, causal)
        weights, decay, top, total = _softmax_step(scores, top, total)
        result = tkl.dot(weights * (dweights - mean), keys, result * decay)
    inverse = tkl.where(total == 0, 0, 1 / total)
    tkl.store(dq, (h, m, 0), result * (inverse * scale))
    for row, values in enumerate([top, inverse, mean]):
        statistics[h, row, m : m + BM] = values[:, 0]


@tk.gen.kernel(tkl.cdiv(S, BN), H)
def _attention_backward_keys(
    q: tkl.InputBuffer[H, L, D, T],
    k: tkl.InputBuffer[H, S, D, T],
    v: tkl.InputBuffer[H, S, E, T],
    scale: tkl.f32,
    causal: tkl.Const,
    dout: tkl.InputBuffer[H, L, E, T],
    statistics: tkl.InputBuffer[H, 3, L, tkl.f32],
    dk: tkl.OutputBuffer[H, S, D, T],
    dv: tkl.OutputBuffer[H, S, E, T],
) -> None:
    """A program owns a block of keys, so no sum needs an atomic. Its tiles are keys by queries."""
    n, h = tkl.program_id(0) * BN, tkl.program_id(1)
    keys = wide(tkl.load(k, (h, n, 0), (BN, D)))
    values = wide(tkl.load(v, (h, n, 0), (BN, E)))
    dkeys: Any = tkl.constant((BN, D), keys.dtype, 0.0)
    dvalues: Any = tkl.constant((BN, E), keys.dtype, 0.0)
    for m in range(max(n + L - S, 0) if causal else 0, L, BM):
        top, inverse, mean = (statistics[h, row, m : m + BM] for row in range(3))
        # Scaled as in the other kernel, so that the scores round as they did there.
        queries = wide(tkl.load(q, (h, m, 0), (BM, D))) * (scale * _LOG2_E)
        weights = tkl.exp2(keys @ queries.T - top) * inverse
        if causal:
            ends = _first_end(m, causal) + tkl.arange(BM)
            weights = tkl.where(n + tkl.arange(BN)[:, None] < ends, weights, 0)
        grads = wide(tkl.load(dout, (h, m, 0), (BM, E)))
        dvalues = tkl.dot(weights, grads, dvalues)
        dkeys = tkl.dot(weights * (values @ grads.T - mean), queries, dkeys)
    tkl.store(dk, (h, n, 0), dkeys * (1 / _LOG2_E))
    tkl.store(dv, (h, n, 0), dvalues)


@_attention.backward(keep_outputs=True)
def _attention_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    (q, k, v, _, _), dout = inputs, grads[0].contiguous()
    inputs = q.contiguous(), k.contiguous(), v.contiguous(), *inputs[3:]  # once, for both kernels
    _, for_queries, for_keys = _KERNELS[_head_class(q, v)]
    dq, statistics = for_queries(*inputs, *outputs, dout)
    if not (needs_gradient(k) or needs_gradient(v)):
        return dq, None, None
    return dq, *for_keys(*inputs, dout, statistics)


def _kernels(size: int, forward: tuple[int, int], backward: tuple[int, int]) -> tuple[Any, ...]:
    cpu, gpu = {BM: 64, BN: 64}, {BM: backward[0], BN: backward[1]}
    return (
        _attention.sized(cpu, {BM: forward[0], BN: forward[1]}).named(f"attention_{size}"),
        named(sized(_attention_backward_queries, cpu, gpu), f"attention_backward_queries_{size}"),
        named(sized(_attention_backward_keys, cpu, gpu), f"attention_backward_keys_{size}"),
    )


_KERNELS = {size: _kernels(size, *blocks) for size, blocks in _GPU_BLOCKS.items()}
