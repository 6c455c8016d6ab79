"""Each operation as a user of PyTorch, JAX, Numba or NumPy would write it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

_loop = numba.njit(parallel=True, fastmath=True)
f32 = np.float32


class Peers(NamedTuple):
    torch: Callable
    jax: Callable
    torch_out: Callable | None = None  # where eager PyTorch can write to an array that exists
    numba: Callable | None = None  # takes the outputs last
    numpy: Callable | None = None  # takes `out=`


@_loop
def _add_loop(a, b, out):
    for i in numba.prange(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] = a[i, j] + b[i, j]


@_loop
def _softmax_loop(x, out):
    for i in numba.prange(x.shape[0]):
        top, total = x[i].max(), f32(0)
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


@_loop
def _layernorm_loop(x, weight, bias, out):
    length = x.shape[1]
    for i in numba.prange(x.shape[0]):
        total, squares = f32(0), f32(0)
        for j in range(length):
            total += x[i, j]
        mean = total / f32(length)
        for j in range(length):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = f32(1) / np.sqrt(squares / f32(length) + f32(1e-5))
        for j in range(length):
            out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]


@_loop
def _add_rmsnorm_loop(x, residual, weight, out, total):
    length = x.shape[1]
    for i in numba.prange(x.shape[0]):
        squares = f32(0)
        for j in range(length):
            value = x[i, j] + residual[i, j]
            total[i, j] = value
            squares += value * value
        scale = f32(1) / np.sqrt(squares / f32(length) + f32(1e-6))
        for j in range(length):
            out[i, j] = total[i, j] * scale * weight[j]


@_loop
def _swiglu_loop(gate, up, out):
    for i in numba.prange(gate.shape[0]):
        for j in range(gate.shape[1]):
            out[i, j] = gate[i, j] * up[i, j] / (f32(1) + np.exp(-gate[i, j]))


@_loop
def _stencil_loop(x, out):
    rows, columns = x.shape
    zeros = np.zeros(columns, f32)
    for i in numba.prange(rows):
        above, here = x[i - 1] if i > 0 else zeros, x[i]
        below = x[i + 1] if i < rows - 1 else zeros
        for j in range(1, columns - 1):
            out[i, j] = above[j] + below[j] + here[j - 1] + here[j + 1] - f32(4) * here[j]
        out[i, 0] = above[0] + below[0] + here[1] - f32(4) * here[0]
        out[i, -1] = above[-1] + below[-1] + here[-2] - f32(4) * here[-1]


@_loop
def _sum_loop(x, out):
    total = 0.0
    for i in numba.prange(x.shape[0]):
        row = f32(0)
        for j in range(x.shape[1]):
            row += x[i, j]
        total += row
    out[()] = total


def _laplacian(padded):
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return around - 4 * padded[1:-1, 1:-1]


def _torch_add_rmsnorm(x, residual, weight):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-6), total


def _jax_add_rmsnorm(x, residual, weight):
    total = x + residual
    scale = jax.lax.rsqrt(jnp.mean(total * total, axis=-1, keepdims=True) + 1e-6)
    return total * scale * weight, total


def _jax_layernorm(x, weight, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.mean(centred * centred, axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * weight + bias


def _jax_cross_entropy(logits, labels):
    chosen = jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    return jax.nn.logsumexp(logits, axis=1) - chosen


def attention(causal):
    def with_torch(q, k, v):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]

    def with_jax(q, k, v):
        scores = q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5
        if causal:
            scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    return Peers(with_torch, with_jax)


ADD = Peers(lambda a, b: a + b, jnp.add, torch.add, _add_loop)
SOFTMAX = Peers(
    lambda x: torch.softmax(x, -1),
    jax.nn.softmax,
    lambda x, out: torch.softmax(x, -1, out=out),
    _softmax_loop,
)
LAYERNORM = Peers(
    lambda x, w, b: F.layer_norm(x, w.shape, w, b), _jax_layernorm, numba=_layernorm_loop
)
ADD_RMSNORM = Peers(_torch_add_rmsnorm, _jax_add_rmsnorm, numba=_add_rmsnorm_loop)
SWIGLU = Peers(lambda g, u: F.silu(g) * u, lambda g, u: jax.nn.silu(g) * u, numba=_swiglu_loop)
STENCIL = Peers(
    lambda x: _laplacian(F.pad(x, (1, 1, 1, 1))),
    lambda x: _laplacian(jnp.pad(x, 1)),
    numba=_stencil_loop,
)
CROSS_ENTROPY = Peers(lambda x, y: F.cross_entropy(x, y, reduction="none"), _jax_cross_entropy)
TRANSPOSE = Peers(lambda x: x.T.contiguous(), lambda x: x.T, lambda x, out: out.copy_(x.T))
SUM = Peers(lambda x: x.sum(), jnp.sum, numba=_sum_loop)
MATMUL = Peers(lambda a, b: a @ b, jnp.matmul, torch.matmul, numpy=np.matmul)
MATMUL_TRANSPOSED = Peers(
    lambda a, b: a @ b.T,
    lambda a, b: a @ b.T,
    lambda a, b, out: torch.matmul(a, b.T, out=out),
    numpy=lambda a, b, out: np.matmul(a, b.T, out=out),
)
MATMUL_GELU = Peers(
    lambda a, b, bias: F.gelu(torch.addmm(bias, a, b)),
    lambda a, b, bias: jax.nn.gelu(a @ b + bias, approximate=False),
)
MATMUL_INT8 = Peers(
    lambda a, b, scales: a @ b.to(a.dtype) * scales,
    lambda a, b, scales: a @ b.astype(a.dtype) * scales,
)
