"""A sample call for every kernel in the library, forward and backward.

`CASES[name].launch(dtype)` runs both. In a `TestLaunchContext(run=False)` that records each
kernel's IR, for any target.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shark_tk import kernels
from tests.kernels.references import normal


@dataclass(frozen=True)
class Case:
    call: Callable  # of the library, or of its reference, and then the tensors
    shapes: tuple

    def inputs(self, dtype=torch.float32):
        return [x.requires_grad_() for x in normal(dtype, *self.shapes)]

    def evaluate(self, library, inputs):
        """The outputs, and the gradients of the inputs."""
        return with_gradients(self.call(library, *inputs), inputs)

    def launch(self, dtype=torch.float32):
        return self.evaluate(kernels, self.inputs(dtype))


def with_gradients(result, inputs):
    outputs = result if isinstance(result, tuple) else (result,)
    generator = torch.Generator().manual_seed(1)
    # Rounded so that the reference gets the same values.
    grads = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    return outputs, torch.autograd.grad(outputs, inputs, grads)


def plain(name, *shapes, **options):
    return Case(lambda library, *inputs: getattr(library, name)(*inputs, **options), shapes)


def attention(size, length=70, keys=90, **options):
    return plain("attention", (2, length, size), (2, keys, size), (2, keys, size), **options)


def _cross_entropy(library, logits):
    labels = torch.arange(logits.shape[0]) * 7 % logits.shape[1]
    return library.cross_entropy(logits, torch.where(labels == 14, -100, labels).to(logits.device))


def _quantised(library, a, bias, scales):
    weights = (normal(torch.float32, (a.shape[1], 45))[0] * 40).clamp(-127, 127).to(torch.int8)
    return library.matmul(a, weights.to(a.device), bias, scales=scales.float() / 512, gelu=True)


def _packed(library, a, bias):
    b = kernels.pack_int4(normal(torch.float32, (a.shape[1], len(bias)))[0].to(a.device) / 8)
    return library.matmul(a, b if library is kernels else b.unpack(), bias)


def _packed_quantized(library, a, bias):
    b = kernels.pack_int4(normal(torch.float32, (a.shape[1], len(bias)))[0].to(a.device) / 8)
    a = a + (a.bfloat16().to(a.dtype).mul(64).round() / 64 - a).detach()  # 16 bits hold these
    if library is kernels:
        return kernels.matmul(a, b, bias, quantize_a=True)
    return library.matmul(a, b.unpack(), bias)


def _masked(library, q, k, v):
    (noise,) = normal(torch.float32, (q.shape[-2], k.shape[-2]))
    return library.attention(q, k, v, mask=noise.to(q.device) > 0)


FUNCTIONS = set(kernels.__all__) - {"Int4Matrix"}
CASES = {
    "add": plain("add", (37, 333), (37, 333)),
    "swiglu": plain("swiglu", (3, 4500), (3, 4500)),
    "sum": plain("sum", (3, 11000)),
    "stencil": plain("stencil", (37, 333), centre=0.5, neighbour=0.125),
    "transpose": plain("transpose", (70, 130)),
    "softmax": plain("softmax", (2, 19, 333)),
    "cross_entropy": Case(_cross_entropy, ((37, 333),)),
    "layernorm": plain("layernorm", (2, 75, 333), (333,), (333,)),
    "add_rmsnorm": plain("add_rmsnorm", (70, 333), (70, 333), (333,)),
    "rmsnorm": plain("rmsnorm", (2, 35, 333), (333,)),
    "rope": plain("rope", (2, 3, 7, 42), (7, 21), (7, 21)),
    "rope interleaved": plain("rope", (7, 3, 42), (7, 1, 21), (7, 1, 21), interleaved=True),
    "matmul": plain("matmul", (2, 70, 131), (2, 131, 150)),
    "matmul large": plain("matmul", (515, 520), (520, 530)),
    "matmul transposed": plain("matmul", (2, 35, 131), (150, 131), (150,), transpose_b=True),
    "matmul short row": plain("matmul", (100,), (100, 300)),
    "matmul long row": plain("matmul", (1, 100), (100, 2100)),
    "matmul quantised": Case(_quantised, ((70, 131), (45,), (45,))),
    "pack_int4 blocks": Case(_packed, ((70, 131), (77,))),
    "pack_int4 rows": Case(_packed, ((2, 131), (77,))),
    "pack_int4 quantized": Case(_packed_quantized, ((2, 131), (77,))),
    "attention masked": Case(_masked, ((4, 20, 24), (2, 35, 24), (2, 35, 24))),
    "attention decoding": plain("attention", (4, 2, 24), (2, 300, 24), (2, 300, 24), causal=True),
    "attention 24": attention(24, scale=0.3),
    "attention 64": attention(64, causal=True),
    "attention 128": attention(128, 20, 35),
    "attention 256": attention(256, 20, 11, causal=True),
}
