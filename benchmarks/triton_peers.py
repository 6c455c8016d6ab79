"""The Triton kernels that `make bench-gpu` times, written as a Triton user would write them."""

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
