"""A PyTorch operator with a gradient, on the CPU. Copy this file, and change the kernels."""

import torch

import shark_tk as tk
import shark_tk.lang as tkl

M, N = tkl.sym.M, tkl.sym.N
Input, Output = tkl.InputBuffer[M, N, tkl.f32], tkl.OutputBuffer[M, N, tkl.f32]


@tk.gen.kernel(M)
def softcap(x: Input, cap: tkl.f32, y: Output):
    i = tkl.program_id(0)
    y[i, :] = cap * tkl.tanh(x[i, :] / cap)


@tk.gen.kernel(M)
def softcap_backward(y: Input, dy: Input, cap: tkl.f32, dx: Output):
    i = tkl.program_id(0)
    dx[i, :] = dy[i, :] * (1 - (y[i, :] / cap) ** 2)


# This is optional. It reuses the output, which the derived backward would compute again.
@softcap.register_backward
def softcap_gradients(inputs, outputs, grads):
    (_, cap), (y,), (dy,) = inputs, outputs, grads
    return softcap_backward(y, dy, cap), None


if __name__ == "__main__":
    x, dy = torch.randn(37, 1000, requires_grad=True), torch.randn(37, 1000)
    torch.library.opcheck(*softcap.torch_op(x, 2.0))
    for function in softcap, torch.compile(softcap, fullgraph=True, dynamic=True):
        ours, theirs = function(x, 2.0), 2 * torch.tanh(x / 2)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (ours, theirs)))
    print("softcap matches PyTorch on the CPU")
