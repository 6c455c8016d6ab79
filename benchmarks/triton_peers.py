"""The Triton kernels that `make bench-gpu` times, with fixed blocks and no autotuning."""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x, out, length, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * length + columns, columns < length
    row = tl.load(x + at, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), mask=inside)


@triton.jit
def _layernorm(x, weight, bias, out, length, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * length + columns, columns < length
    row = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / length, 0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / length + 1e-5)
    result = normed * tl.load(weight + columns, mask=inside) + tl.load(bias + columns, mask=inside)
    tl.store(out + at, result, mask=inside)


@triton.jit
def _matmul(a, b, out, M, N, K, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    rows = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[:, None]
    columns = (tl.program_id(0) * SIDE + tl.arange(0, SIDE))[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, K, DEPTH):
        across, down = (
            (start + tl.arange(0, DEPTH))[None, :],
            (start + tl.arange(0, DEPTH))[:, None],
        )
        left = tl.load(a + rows * K + across, mask=(rows < M) & (across < K), other=0)
        right = tl.load(b + down * N + columns, mask=(down < K) & (columns < N), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * N + columns, total, mask=(rows < M) & (columns < N))


@triton.jit
def _attention(q, k, v, out, L, S, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    head, features = tl.program_id(1).to(tl.int64), tl.arange(0, D)[None, :]
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    queries = tl.load(q + (head * L + rows) * D + features, mask=rows < L, other=0)
    top, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    weighted = tl.zeros((BM, D), tl.float32)
    for start in range(0, S, BN):
        columns = start + tl.arange(0, BN)
        at, inside = (head * S + columns[:, None]) * D + features, columns < S
        keys = tl.load(k + at, mask=inside[:, None], other=0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * 1.44269504)
        scores = tl.where(inside[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        values = tl.load(v + at, mask=inside[:, None], other=0)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")
    tl.store(out + (head * L + rows) * D + features, weighted / total[:, None], mask=rows < L)


def attention(q, k, v):
    (*heads, queries, size), keys, out = q.shape, k.shape[-2], torch.empty_like(q)
    grid = triton.cdiv(queries, 64), math.prod(heads)
    _attention[grid](q, k, v, out, queries, keys, size**-0.5, BM=64, BN=64, D=size, num_warps=4)
    return out


def _by_rows(kernel, x, *others):
    out, (rows, length) = torch.empty_like(x), x.shape
    kernel[(rows,)](x, *others, out, length, BLOCK=triton.next_power_of_2(length), num_warps=8)
    return out


def softmax(x):
    return _by_rows(_softmax, x)


def layernorm(x, weight, bias):
    return _by_rows(_layernorm, x, weight, bias)


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    out, grid = a.new_empty(m, n), (triton.cdiv(n, 128), triton.cdiv(m, 128))
    depth = 16 if a.dtype == torch.float32 else 64
    _matmul[grid](a, b, out, m, n, k, SIDE=128, DEPTH=depth, num_warps=8, num_stages=3)
    return out
