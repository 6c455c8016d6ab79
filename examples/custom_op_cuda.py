"""A PyTorch operator with a gradient, on CUDA. Copy this file, and change the kernels.

A kernel runs where its tensors are, on their own memory.
"""

import torch

import shark_tk as tk
import shark_tk.lang as tkl

M, N, B = tkl.sym.M, tkl.sym.N, tkl.sym.B
Input, Output = tkl.InputBuffer[M, N, tkl.f32], tkl.OutputBuffer[M, N, tkl.f32]
# A GPU wants many programs, so each takes one block of a row.
in_blocks = tk.gen.kernel(tkl.cdiv(N, B), M, constants={B: 1024})


def block():
    n = tkl.program_id(0) * B
    return tkl.s_[tkl.program_id(1), n : n + B]


@in_blocks
def softcap(x: Input, cap: tkl.f32, y: Output):
    y[block()] = cap * tkl.tanh(x[block()] / cap)


@in_blocks
def softcap_backward(y: Input, dy: Input, cap: tkl.f32, dx: Output):
    dx[block()] = dy[block()] * (1 - (y[block()] / cap) ** 2)


# This is optional. It reuses the output, which the derived backward would compute again.
@softcap.register_backward
def softcap_gradients(inputs, outputs, grads):
    (_, cap), (y,), (dy,) = inputs, outputs, grads
    return softcap_backward(y, dy, cap), None


def check(device):
    x = torch.randn(37, 3000, device=device, requires_grad=True)
    dy = torch.randn_like(x)
    for function in softcap, torch.compile(softcap, fullgraph=True):
        ours, theirs = function(x, 2.0), 2 * torch.tanh(x / 2)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (ours, theirs)))
    print(f"softcap matches PyTorch on {device}")


if __name__ == "__main__":
    if not (torch.cuda.is_available() and tk.Device("cuda").exist):
        raise SystemExit("This example needs a CUDA device, and a build of PyTorch with CUDA.")
    check("cuda")
