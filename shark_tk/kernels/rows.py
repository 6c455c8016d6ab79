"""Kernels that reduce along the last dim."""

from typing import Any

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.kernels.operation import T, merged, operation, require_shape, reshaped, shape_of, wide

M, K, B = tkl.sym.M, tkl.sym.K, tkl.sym.B
Label = tkl.DTypeVar("Label")


def softmax(x: Any, *, out: Any = None) -> Any:
    """Softmax along the last dim."""
    shape = shape_of("x", x, 1)
    flat = merged(shape, 1)
    return _softmax(reshaped(x, flat), out=out, shape=shape, flat=flat)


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


def cross_entropy(logits: Any, labels: Any, *, out: Any = None) -> Any:
    """Each row's loss, in f32. A label that is out of range, such as -100, gives 0."""
    shape = shape_of("logits", logits, 1)
    require_shape("labels", labels, shape[:-1])
    flat = merged(shape, 1)
    inputs = reshaped(logits, flat), reshaped(labels, flat[:1])
    return _cross_entropy(*inputs, out=out, shape=shape[:-1], flat=flat[:1])


def sum(x: Any, *, out: Any = None) -> Any:
    """The sum of all elements, as an f32 array of rank 0. It is the same on every run."""
    parts = _sum_blocks(reshaped(x, merged(shape_of("x", x), 0)))
    return _sum_parts(parts, out=out, shape=(), flat=())


@operation(M)
def _softmax(x: tkl.InputBuffer[M, K, T], out: tkl.OutputBuffer[M, K, T]) -> None:
    i = tkl.program_id(0)
    row = wide(x[i, :])
    e = tkl.exp(row - tkl.max(row))
    out[i, :] = e * (1 / tkl.sum(e))


@operation(M)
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
    y = centred * tkl.rsqrt(tkl.mean(centred * centred) + eps)
    if weight is not None:
        y = y * weight[:]
    out[i, :] = y if bias is None else y + bias[:]


@operation(M)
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
    out[i, :] = row * tkl.rsqrt(tkl.mean(row * row) + eps) * weight[:]


@operation(M)
def _cross_entropy(
    logits: tkl.InputBuffer[M, K, T],
    labels: tkl.InputBuffer[M, Label],
    out: tkl.OutputBuffer[M, tkl.f32],
) -> None:
    i = tkl.program_id(0)
    row, label = wide(logits[i, :]), labels[i]
    top = tkl.max(row)
    loss = tkl.log(tkl.sum(tkl.exp(row - top))) + (top - logits[i, label])
    out[i] = tkl.where((label >= 0) & (label < K), loss, 0)


def _partial_sums(x: tkl.InputBuffer[K, T], out: tkl.OutputBuffer[tkl.cdiv(K, B), tkl.f64]) -> None:
    i = tkl.program_id(0)
    out[i] = tkl.sum(wide(x[i * B : i * B + B]))


_sum_blocks = tk.gen.kernel(tkl.cdiv(K, B))(_partial_sums).bind({B: 16384})


@operation(1)
def _sum_parts(parts: tkl.InputBuffer[K, tkl.f64], out: tkl.OutputBuffer[tkl.f32]) -> None:
    out[...] = tkl.sum(parts[:])
