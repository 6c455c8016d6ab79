"""Normalisations of the last dim, with a program for each row."""

from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    T,
    helper,
    merged,
    needs_gradient,
    operation,
    require_shape,
    reshaped,
    shape_of,
    wide,
)
from shark_tk.kernels.sums import ROWS, column_sums, sum_column_parts

M, K, BK = tkl.sym.M, tkl.sym.K, tkl.sym.BK


def layernorm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """Normalise the last dim to mean 0 and variance 1, then scale and shift it."""
    shape = shape_of("x", x, 1)
    flat = merged(shape, 1)
    return _layernorm(reshaped(x, flat), weight, bias, eps, out=out, shape=shape, flat=flat)


def add_rmsnorm(
    x: Any, residual: Any, weight: Any, eps: float = 1e-6, *, out: tuple[Any, Any] | None = None
) -> Any:
    """The RMSNorm of `x + residual` along the last dim, and that sum for the next layer."""
    shape = shape_of("x", x, 1)
    require_shape("residual", residual, shape)
    flat = merged(shape, 1)
    inputs = reshaped(x, flat), reshaped(residual, flat), weight, eps
    return _add_rmsnorm(*inputs, out=out, shape=shape, flat=flat)


def _inverse_rms(row: Any, eps: Any) -> Any:
    return tkl.rsqrt(tkl.mean(row * row) + eps)


@operation("layernorm", M)
def _layernorm(
    x: tkl.InputBuffer[M, K, T],
    weight: tkl.InputBuffer[K, T] | None,
    bias: tkl.InputBuffer[K, T] | None,
    eps: tkl.f32,
    out: tkl.OutputBuffer[M, K, T],
) -> None:
    i = tkl.program_id(0)
    row = wide(x[i, :])
    centred = row - tkl.mean(row)
    y = centred * _inverse_rms(centred, eps)
    if weight is not None:
        y = y * weight[:]
    out[i, :] = y if bias is None else y + bias[:]


@operation("add_rmsnorm", M)
def _add_rmsnorm(
    x: tkl.InputBuffer[M, K, T],
    residual: tkl.InputBuffer[M, K, T],
    weight: tkl.InputBuffer[K, T],
    eps: tkl.f32,
    out: tkl.OutputBuffer[M, K, T],
    total: tkl.OutputBuffer[M, K, T],
) -> None:
    i = tkl.program_id(0)
    row = wide(x[i, :] + residual[i, :])
    total[i, :] = row
    out[i, :] = row * _inverse_rms(row, eps) * weight[:]


@helper("norm_backward", M)
def _norm_backward(
    x: tkl.InputBuffer[M, K, T],
    weight: tkl.InputBuffer[K, T] | None,
    dy: tkl.InputBuffer[M, K, T],
    bypass: tkl.InputBuffer[M, K, T] | None,  # a gradient that reaches `x` by another way
    eps: tkl.f32,
    is_centred: tkl.Const,
    dx: tkl.OutputBuffer[M, K, T],
    means: tkl.OutputBuffer[M, tkl.f32],
    scales: tkl.OutputBuffer[M, tkl.f32],
) -> None:
    """It works out each row's mean and scale again, so that the forward need not store them."""
    i = tkl.program_id(0)
    row, grad = wide(x[i, :]), wide(dy[i, :])
    if weight is not None:
        grad = grad * weight[:]
    mean, drift = (tkl.mean(row), tkl.mean(grad)) if is_centred else (0.0, 0.0)
    centred = row - mean
    scale, overlap = _inverse_rms(centred, eps), tkl.mean(grad * centred)
    result = (grad - drift - centred * scale * (overlap * scale)) * scale
    dx[i, :] = result if bypass is None else result + bypass[i, :]
    means[i], scales[i] = mean, scale


@helper("weight_parts", tkl.cdiv(K, BK), tkl.cdiv(M, ROWS), cpu={BK: 128}, gpu={BK: 256})
def _weight_parts(
    x: tkl.InputBuffer[M, K, T],
    dy: tkl.InputBuffer[M, K, T],
    means: tkl.InputBuffer[M, tkl.f32],
    scales: tkl.InputBuffer[M, tkl.f32],
    parts: tkl.OutputBuffer[tkl.cdiv(M, ROWS), K, tkl.f32],
) -> None:
    k, part = tkl.program_id(0) * BK, tkl.program_id(1)
    rows, columns = tkl.s_[part * ROWS : part * ROWS + ROWS], tkl.s_[k : k + BK]
    normed = (wide(x[rows, columns]) - means[rows][:, None]) * scales[rows][:, None]
    parts[part, columns] = tkl.sum(normed * dy[rows, columns], axis=0)


def _norm_gradients(x: Any, weight: Any, dy: Any, *rest: Any) -> tuple[Any, Any]:
    dx, means, scales = _norm_backward(x, weight, dy, *rest)
    if not needs_gradient(weight):
        return dx, None
    return dx, sum_column_parts(_weight_parts(x, dy, means, scales))


@_layernorm.backward()
def _layernorm_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    (x, weight, bias, eps), dy = inputs, grads[0].contiguous()
    dbias = column_sums(dy) if needs_gradient(bias) else None
    return *_norm_gradients(x, weight, dy, None, eps, True), dbias, None


@_add_rmsnorm.backward(keep_outputs=True)
def _add_rmsnorm_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    _, _, weight, eps = inputs
    dx, dweight = _norm_gradients(outputs[1], weight, grads[0].contiguous(), grads[1], eps, False)
    return dx, dx, dweight, None
