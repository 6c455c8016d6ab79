"""Fused attention, whose memory does not grow with the square of the length."""

import math
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import ShapeError, T, merged, operation, reshaped, shape_of, wide

H, L, S, D, E = tkl.sym.H, tkl.sym.L, tkl.sym.S, tkl.sym.D, tkl.sym.E
BM, BN = tkl.sym.BM, tkl.sym.BN


def attention(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, out: Any = None
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, for q (..., L, D), k (..., S, D) and v (..., S, E).

    `scale` is 1 / sqrt(D) by default. With `causal`, the queries are the last L positions, as
    with a cache of earlier keys: query i sees the keys up to i + S - L. One that sees none gets 0.
    It compiles once for each D and E.
    """
    shapes = shape_of("q", q, 2), shape_of("k", k, 2), shape_of("v", v, 2)
    if len({shape[:-2] for shape in shapes}) > 1:
        raise ShapeError(f"`q`, `k` and `v` must have the same leading dims, but are {shapes}")
    scale = max(shapes[0][-1], 1) ** -0.5 if scale is None else scale
    inputs = (reshaped(x, merged(shape, 2)) for x, shape in zip((q, k, v), shapes, strict=True))
    shape = (*shapes[0][:-1], shapes[2][-1])
    return _attention(*inputs, scale, bool(causal), out=out, shape=shape, flat=merged(shape, 2))


@operation(tkl.cdiv(L, BM), H, constants={BM: 64, BN: 64})
def _attention(
    q: tkl.InputBuffer[H, L, D, T],
    k: tkl.InputBuffer[H, S, D, T],
    v: tkl.InputBuffer[H, S, E, T],
    scale: tkl.f32,
    causal: tkl.Const,
    out: tkl.OutputBuffer[H, L, E, T],
) -> None:
    m, h = tkl.program_id(0) * BM, tkl.program_id(1)
    # In base 2, so that each weight costs an exp2 with no multiplication.
    queries = wide(tkl.load(q, (h, m, 0), (BM, D))) * (scale * math.log2(math.e))
    # Each query sees the keys before its `ends`. All see those before `first_end`.
    first_end = m + S - L + 1 if causal else S
    ends = tkl.minimum(first_end + tkl.arange(BM)[:, None], S) if causal else S
    # Not -inf: a query that has seen no key yet would then compute inf - inf.
    top: Any = tkl.constant((BM, 1), queries.dtype, -3e38)
    total: Any = 0.0
    weighted: Any = tkl.constant((BM, E), queries.dtype, 0.0)
    for n in range(0, min(first_end + BM - 1, S), BN):
        scores = queries @ wide(tkl.load(k, (h, n, 0), (BN, D))).T
        if n + BN > first_end:
            scores = tkl.where(n + tkl.arange(BN) < ends, scores, -math.inf)
        new_top = tkl.maximum(top, tkl.max(scores, axis=1, keepdims=True))
        weights, decay = tkl.exp2(scores - new_top), tkl.exp2(top - new_top)
        top, total = new_top, total * decay + tkl.sum(weights, axis=1, keepdims=True)
        weighted = tkl.dot(weights, wide(tkl.load(v, (h, n, 0), (BN, E))), weighted * decay)
    tkl.store(out, (h, m, 0), weighted * tkl.where(total == 0, 0, 1 / total))
