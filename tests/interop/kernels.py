"""Kernels that the tests of operators share, so that each compiles once."""

import torch

import shark_tk as tk
import shark_tk.lang as tkl

M, N, B, STEPS = tkl.sym.M, tkl.sym.N, tkl.sym.B, tkl.sym.STEPS
T = tkl.DTypeVar("T")


def normal(*shape, grad=False, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_(grad)


@tk.gen.kernel(M)
def affine(
    x: tkl.InputBuffer[M, N, T],
    y: tkl.OutputBuffer[M, N, T],
    bias: tkl.InputBuffer[N, T] | None = None,
    factor: T = 2,
    *,
    squared: tkl.Const = False,
):
    i = tkl.program_id(0)
    row = (x[i, :] * x[i, :] if squared else x[i, :]) * factor
    y[i, :] = row if bias is None else row + bias[:]


@affine.register_backward
def affine_backward(inputs, outputs, grads):
    (x, _, factor, squared), (grad,) = inputs, grads
    for_x = affine(grad * 2 * x if squared else grad, None, factor)
    return for_x, grad.sum(0), (grad * (x * x if squared else x)).sum(), None


def affine_reference(x, bias=None, factor=2, *, squared=False):
    return (x * x if squared else x) * factor + (0 if bias is None else bias)


@tk.gen.kernel(M)
def pairs(
    x: tkl.InputBuffer[M, 2 * N, tkl.f32],
    steps: STEPS,
    sums: tkl.OutputBuffer[M, N, tkl.f32],
    counted: tkl.OutputBuffer[M, tkl.cdiv(N, 3) + STEPS, tkl.i64],
    scratch: tkl.TemporaryBuffer[M, tkl.f32],
):
    """Its outputs' shapes have to be solved for, and its backward is derived."""
    i = tkl.program_id(0)
    sums[i, :] = x[i, :N] + x[i, N : 2 * N] + scratch[i]
    counted[i, :] = steps


def loaded_pairs(folder):
    """It has no backward, since there is no IR to derive one from."""
    pairs.export(folder / "pairs.vmfb")
    return tk.load(folder / "pairs.vmfb")


def pairs_reference(x, steps):
    half = x.shape[1] // 2
    return x[:, :half] + x[:, half:], torch.full((x.shape[0], (half + 2) // 3 + steps), steps)


@tk.gen.kernel(tkl.cdiv(N, B), constants={B: 4})
def block_sums(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[tkl.cdiv(N, B), tkl.f32]):
    i = tkl.program_id(0)
    y[i] = tkl.sum(x[i * B : i * B + B])


@tk.gen.kernel(1)
def applied(x: tkl.InputBuffer[N, tkl.f32], functions: tkl.Const, y: tkl.OutputBuffer[N, tkl.f32]):
    function, shift = functions
    y[:] = function(x[:]) + shift


@tk.gen.kernel(1)
def exchange(
    state: tkl.KernelBuffer[N, tkl.f32],
    x: tkl.InputBuffer[N, tkl.f32],
    old: tkl.OutputBuffer[N, tkl.f32],
):
    old[:] = state[:]
    state[:] = x[:]
