"""Forward and backward of kernels with derived gradients, beside eager PyTorch."""

import torch
from torch.nn import functional

import shark_tk as tk
import shark_tk.lang as tkl
from benchmarks import timing
from examples import attention, layernorm, matmul, softmax
from shark_tk import kernels
from shark_tk.lang import InputBuffer, OutputBuffer, i64

M, N, K, H, L, BM, BN = (getattr(tkl.sym, x) for x in ("M", "N", "K", "H", "L", "BM", "BN"))

# These examples write to an argument, so their bodies are declared again.
row_softmax = tk.gen.kernel(M)(softmax.softmax.__wrapped__)
blocked_matmul = tk.gen.kernel(
    tkl.cdiv(M, BM), tkl.cdiv(N, BN), constants={BM: 256, BN: 256, tkl.sym.BK: 256}
)(matmul.matmul.__wrapped__)
fused_attention = tk.gen.kernel(tkl.cdiv(L, BM), H, constants={BM: 64, BN: 64})(
    attention.attention.__wrapped__
)


@tk.gen.kernel(M)
def swiglu(gate: InputBuffer[M, K], up: InputBuffer[M, K], y: OutputBuffer[M, K]):
    i = tkl.program_id(0)
    y[i, :] = gate[i, :] * tkl.sigmoid(gate[i, :]) * up[i, :]


@tk.gen.kernel(M)
def cross_entropy(logits: InputBuffer[M, K], labels: InputBuffer[M, i64], loss: OutputBuffer[M]):
    i = tkl.program_id(0)
    top = tkl.max(logits[i, :])
    loss[i] = tkl.log(tkl.sum(tkl.exp(logits[i, :] - top))) + top - logits[i, labels[i]]


def cases():
    """Each is a name, the inputs, and three functions: derived, PyTorch's and the library's."""
    for rows in (256, 1000), (2048, 1000):
        yield "Softmax", [rows], row_softmax, lambda x: x.softmax(-1), kernels.softmax
        yield (
            "Layernorm",
            [rows, rows[1:], rows[1:]],
            layernorm.layernorm,
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
            kernels.layernorm,
        )
    yield "SwiGLU", [rows] * 2, swiglu, lambda x, y: functional.silu(x) * y, kernels.swiglu
    yield (
        "Cross-entropy",
        [(256, 32_003), torch.randint(32_003, (256,))],
        cross_entropy,
        lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
        kernels.cross_entropy,
    )
    yield "Matmul", [(1024, 1024)] * 2, blocked_matmul, torch.mm, kernels.matmul
    yield (
        "Attention",
        [(8, 1024, 64)] * 3,
        lambda *xs: fused_attention(*xs, 0.125),
        lambda *xs: functional.scaled_dot_product_attention(*(x[None] for x in xs))[0],
        kernels.attention,
    )


def table(rounds):
    lines = [
        "| Kernel | Size | Derived | PyTorch | Ratio | The library's ratio |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for name, shapes, *functions in cases():
        inputs = [torch.randn(x, requires_grad=True) if type(x) is tuple else x for x in shapes]
        grad = torch.randn_like(functions[1](*inputs))
        wide = [x.double() if x.requires_grad else x for x in inputs]
        exact = _gradients(functions[1], wide, grad.double())
        for function in functions:
            for got, want in zip(_gradients(function, inputs, grad), exact, strict=True):
                tolerance = 2e-5 * float(want.abs().max())
                torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=tolerance)
        calls = [lambda f=f, x=inputs, g=grad: _gradients(f, x, g) for f in functions]
        ours, peer, written = timing.race(dict(enumerate(calls)), rounds).values()
        cells = (
            f"{1e3 * ours:.3g}",
            f"{1e3 * peer:.3g}",
            f"{peer / ours:.2f}",
            f"{peer / written:.2f}",
        )
        lines.append(f"| {' | '.join([name, 'x'.join(map(str, shapes[0])), *cells])} |")
    return "\n".join(lines)


def _gradients(function, inputs, grad):
    return torch.autograd.grad(function(*inputs), [x for x in inputs if x.requires_grad], grad)
