"""What the tests of derived gradients share."""

import numpy as np
import torch
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler import dump
from shark_tk.gen.kernels import launcher_of

M, N, K, B = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.B
T = tkl.DTypeVar("T")
Vector, Matrix = tkl.InputBuffer[N, T], tkl.InputBuffer[M, N, T]


@tk.gen.kernel(M)
def affine(x: Matrix, w: Vector, y: tkl.OutputBuffer[M, N, T], factor: T = 2):
    i = tkl.program_id(0)
    y[i, :] = x[i, :] * x[i, :] * w[:] * factor


def affine_reference(x, w, factor=2):
    return x * x * w * factor


@tk.gen.kernel(1)
def batched(x: tkl.InputBuffer[..., N], w: tkl.InputBuffer[..., N], y: tkl.OutputBuffer[..., N]):
    y[:] = x[:] * x[:] * w[:] * 2


def normal(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, generator=generator).to(dtype).requires_grad_() for x in shapes]


def arrays(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(x).astype(dtype) for x in shapes]


def gradients(function, inputs):
    """Of a random weighting of the output, which is the same for every dtype."""
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return torch.autograd.grad(output, wanted, weights.to(output.dtype))


def check_against(kernel, reference, inputs, tolerance=2e-5):
    """The reference runs in f64. The tolerance is a share of each gradient's greatest element."""
    wide = [x.double() if torch.is_tensor(x) and x.requires_grad else x for x in inputs]
    for got, want in zip(gradients(kernel, inputs), gradients(reference, wide), strict=True):
        greatest = float(want.abs().max()) if want.numel() else 0
        assert_close(got.double(), want, rtol=0, atol=tolerance * greatest)


def gradcheck(function, *inputs, twice=False):
    options = {"fast_mode": True, "atol": 1e-7, "rtol": 1e-6}
    with tk.gen.DebugLaunchContext():
        assert torch.autograd.gradcheck(function, inputs, **options)
        assert not twice or torch.autograd.gradgradcheck(function, inputs, **options)


def backward_ir(kernel, *args, **kwargs):
    """The tile IR of the first dispatch, and the launch records of them all."""
    launcher_of(kernel).definition.backwards.clear()  # a cached backward would dump nothing
    with dump.capturing() as captured, tk.gen.TestLaunchContext(run=False) as context:
        tk.vjp(kernel.bind({}))(*args, **kwargs)
    return next(iter(captured.values()))["simplified.tile"], context.launches
