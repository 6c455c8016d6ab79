"""Matrix products."""

import functools
import math
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    Operation,
    ShapeError,
    T,
    merged,
    reshaped,
    shape_of,
    wide,
)

G, M, N, K = tkl.sym.G, tkl.sym.M, tkl.sym.N, tkl.sym.K
BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK
W = tkl.DTypeVar("W")


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    scales: Any = None,
    transpose_b: bool = False,
    gelu: bool = False,
    out: Any = None,
) -> Any:
    """`a @ b * scales + bias`, then GELU if asked for.

    `a` is (..., M, K). `b` is (K, N), or has `a`'s leading dims as well; with `transpose_b` its
    last two dims are (N, K). `b` may have a dtype of its own, such as int8 weights, whose
    columns the f32 `scales` then restore. `bias` and `scales` are (N,).
    """
    left, right = shape_of("a", a, 1), shape_of("b", b, 2)
    if len(right) > 2 and left[:-2] != right[:-2]:
        raise ShapeError(f"`a` is {left} and `b` is {right}, but their leading dims must match")
    flat = merged(left, 2) if len(right) > 2 else (1, *merged(left, 1))
    columns = right[-2 if transpose_b else -1]
    kernel = _kernel(bool(transpose_b), _blocks(flat[0], flat[1], columns, bool(transpose_b)))
    inputs = reshaped(a, flat), reshaped(b, merged(right, 2)), bias, scales, bool(gelu)
    return kernel(*inputs, out=out, shape=(*left[:-1], columns), flat=(*flat[:2], columns))


def _blocks(batch: int, rows: int, columns: int, is_transposed: bool) -> tuple[int, int, int]:
    if rows == 1:  # bound by reading `b`, so read long stretches of its rows
        return 1, 32 if is_transposed else 256 if columns < 2048 else 1024, 8
    # Large blocks pack each element less often, but there must be enough of them to share out.
    is_large = min(rows, columns) > 128 and batch * rows * columns >= 512 * 512
    return (256, 256, 128) if is_large else (64, 128, 128)


@functools.cache
def _kernel(is_transposed: bool, blocks: tuple[int, int, int]) -> Operation:
    def matmul(
        a: tkl.InputBuffer[G, M, K, T],
        b: tkl.InputBuffer[G, N, K, W] if is_transposed else tkl.InputBuffer[G, K, N, W],
        bias: tkl.InputBuffer[N, T] | None,
        scales: tkl.InputBuffer[N, tkl.f32] | None,
        gelu: tkl.Const,
        out: tkl.OutputBuffer[G, M, N, T],
    ) -> None:
        m, n, g = tkl.program_id(0) * BM, tkl.program_id(1) * BN, tkl.program_id(2)
        total: Any = 0.0
        if is_transposed and BM == 1:
            total = tkl.sum(wide(a[g, m, :]) * b[g, n : n + BN, :], axis=1)[None, :]
        else:
            for k in range(0, K, BK):
                right = (
                    b[g, n : n + BN, k : k + BK].T
                    if is_transposed
                    else b[g, k : k + BK, n : n + BN]
                )
                left = wide(a[g, m : m + BM, k : k + BK])
                total = tkl.dot(left, tkl.to_dtype(right, left.dtype), total)
        if scales is not None:
            total = total * scales[n : n + BN]
        if bias is not None:
            total = total + bias[n : n + BN]
        if gelu:
            total = 0.5 * total * (1 + tkl.erf(total * math.sqrt(0.5)))
        tkl.store(out, (g, m, n), total)

    grid = tkl.cdiv(M, BM), tkl.cdiv(N, BN), G
    return Operation(matmul, grid, dict(zip((BM, BN, BK), blocks, strict=True)))
