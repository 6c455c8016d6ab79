"""What is timed: each kernel, its peers, and its inputs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import peers
from examples.attention import attention as tutorial_attention
from examples.matmul import matmul as tutorial_matmul
from examples.softmax import softmax as tutorial_softmax
from shark_tk import kernels

_FEW_ROWS = 4  # a product of so few is bound by memory


class Case(NamedTuple):
    name: str
    size: str
    ours: Callable  # takes the inputs, and `out=`
    peers: peers.Peers
    inputs: Callable
    flops: float = 0  # without it, the case is bound by memory
    is_headline: bool = False


def _normal(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


def _rows(name, ours, theirs, size, matrices=1, vectors=0):
    inputs = _normal(*[size] * matrices, *[size[1:]] * vectors)
    is_headline = size == (2048, 1000) and name not in ("transpose", "sum", "tutorial softmax")
    return Case(name, f"{size[0]}x{size[1]}", ours, theirs, inputs, is_headline=is_headline)


def _product(name, m, k, n, ours=kernels.matmul, theirs=peers.MATMUL, inputs=None, batch=()):
    size = "x".join(map(str, (*batch, m, k, n)))
    flops = 2 * m * k * n * (batch[0] if batch else 1) if m > _FEW_ROWS else 0
    inputs = inputs or _normal((*batch, m, k), (*batch, k, n))
    return Case(name, size, ours, theirs, inputs, flops, name == "matmul" and m >= 1000)


def _attention(name, ours, causal):
    flops = 4 * 8 * 1024 * 1024 * 64 / (2 if causal else 1)
    inputs = _normal(*[(8, 1024, 64)] * 3)
    return Case(name, "8x1024x64", ours, peers.attention(causal), inputs, flops, causal)


def _logits():
    return [torch.randn(256, 32003), torch.randint(32003, (256,))]


def _quantised(m, k, n):
    weights = torch.randint(-127, 128, (k, n), dtype=torch.int8)
    return [torch.randn(m, k), weights, torch.rand(n) / 127]


def _with_scales(a, b, scales, out):
    return kernels.matmul(a, b, scales=scales, out=out)


_BASE, _IN_CACHE, _LARGE, _RAGGED = (2048, 1000), (64, 1000), (20480, 1000), (2047, 1003)
_SMALL = 8, 1000
_transposed = functools.partial(kernels.matmul, transpose_b=True)

CASES = [
    *(_rows("add", kernels.add, peers.ADD, x, 2) for x in (_BASE, _SMALL, _IN_CACHE, _LARGE)),
    *(
        _rows("softmax", kernels.softmax, peers.SOFTMAX, size)
        for size in (_BASE, _RAGGED, _SMALL, _IN_CACHE, _LARGE)
    ),
    *(
        _rows("layernorm", kernels.layernorm, peers.LAYERNORM, size, vectors=2)
        for size in (_BASE, _SMALL, _IN_CACHE, _LARGE)
    ),
    _rows("add + RMSNorm", kernels.add_rmsnorm, peers.ADD_RMSNORM, _BASE, 2, 1),
    _rows("SwiGLU", kernels.swiglu, peers.SWIGLU, _BASE, 2),
    _rows("stencil", kernels.stencil, peers.STENCIL, _BASE),
    Case(
        "cross-entropy", "256x32003", kernels.cross_entropy, peers.CROSS_ENTROPY, _logits, 0, True
    ),
    _rows("transpose", kernels.transpose, peers.TRANSPOSE, _BASE),
    *(_rows("sum", kernels.sum, peers.SUM, size) for size in (_BASE, _SMALL, _IN_CACHE)),
    _product("matmul", 1024, 1024, 1024),
    _product("matmul", 1000, 1033, 1017),
    _product("ragged matmul", 2011, 1531, 1777),
    _product("matmul", 256, 256, 256),
    _product("batched matmul", 256, 256, 256, batch=(16,)),
    _product("matmul, b transposed", 1024, 1024, 1024, _transposed, peers.MATMUL_TRANSPOSED),
    _product(
        "matmul + bias + GELU",
        *(1024, 1024, 1024),
        functools.partial(kernels.matmul, gelu=True),
        peers.MATMUL_GELU,
        _normal((1024, 1024), (1024, 1024), (1024,)),
    ),
    _product("one-row matmul", 1, 2048, 2048),
    _product("matmul", _FEW_ROWS, 2048, 2048),
    _product("matmul, b transposed", _FEW_ROWS, 2048, 2048, _transposed, peers.MATMUL_TRANSPOSED),
    *(
        _product(
            "int8-weight matmul", *x, _with_scales, peers.MATMUL_INT8, lambda x=x: _quantised(*x)
        )
        for x in ((1, 2048, 2048), (1024, 1024, 1024))
    ),
    _attention("attention", kernels.attention, causal=False),
    _attention("causal attention", functools.partial(kernels.attention, causal=True), causal=True),
    # The tutorial's kernels, written plainly, show what a user gets without tuning.
    _rows("tutorial softmax", lambda x, out: tutorial_softmax(x, out), peers.SOFTMAX, _BASE),
    _product("tutorial matmul", 1024, 1024, 1024, lambda a, b, out: tutorial_matmul(a, b, out)),
    _attention(
        "tutorial attention",
        lambda q, k, v, out: tutorial_attention(q, k, v, out, 64**-0.5),
        causal=False,
    ),
]
