"""A user's module, which the files of release_0_1.py name.

Never edit a kernel here, or move the module: the files hold digests of this code, and its name.
"""

import enum

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels

M, N, B, STEPS = tkl.sym.M, tkl.sym.N, tkl.sym.B, tkl.sym.STEPS
T = tkl.DTypeVar("T")
Vector, Result = tkl.InputBuffer[N, tkl.f32], tkl.OutputBuffer[N, tkl.f32]


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@tk.gen.kernel(M)
def affine(
    x: tkl.InputBuffer[M, N, T],
    y: tkl.OutputBuffer[M, N, T],
    bias: tkl.InputBuffer[N, T] | None = None,
    *,
    factor: T = 2,
):
    i = tkl.program_id(0)
    y[i, :] = x[i, :] * factor if bias is None else x[i, :] * factor + bias[:]


@affine.register_backward
def affine_gradients(inputs, outputs, grads):
    return affine(grads[0], factor=inputs[2]), grads[0].sum(0)


@tk.gen.kernel(tkl.cdiv(N, B), constants={B: 4}, requires=[N % 2 == 0, B <= 64])
def block_sums(x: Vector, y: tkl.OutputBuffer[tkl.cdiv(N, B), tkl.f32]):
    i = tkl.program_id(0)
    y[i] = tkl.sum(x[i * B : i * B + B])


bound = block_sums.bind({B: 2}).bind({B: 64}, on="gpu")


@tk.autotune({B: [2, 4]}, key=[N])
@tk.gen.kernel(tkl.cdiv(N, B))
def tuned(x: Vector, y: Result):
    start = tkl.program_id(0) * B
    y[start : start + B] = 3 * x[start : start + B]


@tk.gen.thread(1)
def accumulate(
    x: tkl.InputBuffer[2 * N, tkl.f32],
    total: tkl.KernelBuffer[tkl.maximum(N // 2, 1) + tkl.minimum(N % 3, 0), tkl.f32],
    scratch: tkl.TemporaryBuffer[N, tkl.bf16],
    steps: STEPS,
):
    total[:] = total[:] + steps * tkl.sum(x[:]) + scratch[0]


def activation(function, dtype=tkl.f32, size=N):
    @tk.gen.kernel(1)
    def activated(x: Vector, y: Result, then: tkl.Const = tkl.sqrt):
        y[:] = then(function(tkl.to_dtype(x[:], dtype))) + size

    return activated


def through_the_library(kernel, product=kernels.matmul):
    kernel.register_backward(lambda inputs, outputs, grads: product(grads[0], inputs[0].diag()))
    return kernel


root_of_sigmoid = activation(tkl.sigmoid)
root_of_exp = through_the_library(activation(lambda tile, exp=tkl.exp: exp(tile)))


@tk.gen.kernel(1)
def applied(x: Vector, y: Result, function: tkl.Const, dtype: tkl.Const, sign: tkl.Const):
    y[:] = function(tkl.to_dtype(x[:], dtype)) * sign.value
