"""What each function of the library computes, written in PyTorch."""

import torch
import torch.nn.functional as F  # noqa: N812

add, sum = torch.add, torch.sum


def normal(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def swiglu(gate, up):
    return F.silu(gate) * up


def softmax(x):
    return x.softmax(-1)


def layernorm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rmsnorm(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def rope(x, cos, sin, *, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = a * cos - b * sin, a * sin + b * cos
    return torch.stack(turned, -1).reshape(x.shape) if interleaved else torch.cat(turned, -1)


def add_rmsnorm(x, residual, weight, eps=1e-6):
    return F.rms_norm(x + residual, x.shape[-1:], weight, eps), x + residual


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view_as(
        labels
    )


def stencil(x, centre=-4.0, neighbour=1.0):
    p = F.pad(x, (1, 1, 1, 1))
    return centre * x + neighbour * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])


def transpose(x):
    return x.T


def matmul(a, b, bias=None, *, scales=None, transpose_b=False, gelu=False):
    y = a @ (b.mT if transpose_b else b).to(a.dtype)
    y = y if scales is None else y * scales
    y = y if bias is None else y + bias
    return F.gelu(y) if gelu else y


def attention(q, k, v, *, causal=False, scale=None, mask=None):
    if q.shape[:-2] != k.shape[:-2]:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    length, keys = q.shape[-2], k.shape[-2]
    seen = torch.ones(length, keys, dtype=torch.bool).tril(keys - length if causal else keys)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        is_bool = mask.dtype == torch.bool
        seen, scores = (
            seen & (mask if is_bool else mask > -torch.inf),
            scores + mask * (not is_bool),
        )
    return (scores.masked_fill(~seen, -1e30).softmax(-1) * seen) @ v
