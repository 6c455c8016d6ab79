"""Derived backwards under autograd, `torch.compile` and `torch.func`."""

import random

import pytest
import torch
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from tests.gradients.checking import (
    N,
    T,
    Vector,
    affine,
    affine_reference,
    batched,
    gradients,
    normal,
)
from tests.gradients.test_vjp import mixed


def loss(f):
    return lambda *xs: f(*xs).sin().sum()


def test_only_the_wanted_gradients_are_computed():
    x, w = normal((4, 3), 3, dtype=torch.float32)
    with tk.gen.TestLaunchContext(run=False) as context:
        affine(x, w.detach()).sum().backward()
    _, backward = context.launches
    assert "grad_w" not in backward.mlir


def test_a_registered_backward_wins_and_the_name_of_the_operator_stays():
    (x, w), own = normal((4, 3), 3), affine.bind({})
    name = own.torch_op(x, w)[0].name()
    with tk.gen.DebugLaunchContext():
        gradients(own, [x, w])
        assert own.torch_op(x, w)[0].name() == name
        own.register_backward(lambda inputs, outputs, grads: (inputs[0], inputs[1], None))
        assert_close(gradients(own, [x, w]), (x, w))


@pytest.mark.parametrize("kernel", [affine, batched])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(loss(f), (0, 1)),
        lambda f: torch.func.jacrev(f, (0, 1)),
        lambda f: torch.func.jacrev(torch.func.jacrev(loss(f), 1)),
        lambda f: lambda x, w: torch.vmap(torch.func.grad(loss(f), 1), (0, None))(x[:, None], w),
        lambda f: lambda x, w: gradients(torch.vmap(f, (None, 0)), [x, x * w]),
        lambda f: lambda *xs: torch.autograd.functional.jacobian(f, xs, vectorize=True),
    ],
    ids=["grad", "jacrev", "twice", "per sample", "of vmap", "batched"],
)
def test_transforms(transform, kernel):
    inputs = normal((4, 3), 3, dtype=torch.float32)
    with tk.gen.DebugLaunchContext():
        assert_close(transform(kernel)(*inputs), transform(affine_reference)(*inputs))


@pytest.mark.parametrize("kernel", [affine, batched])
def test_vmap_of_a_backward_is_one_launch(kernel):
    x, w = normal((4, 2, 3), 3, dtype=torch.float32)
    got, want = (
        torch.vmap(torch.func.grad(loss(f), 1), (0, None))(x, w) for f in (kernel, affine_reference)
    )
    assert_close(got, want)
    with tk.gen.TestLaunchContext(run=False) as context:
        torch.vmap(tk.vjp(kernel, "x"), (0, None, 0))(x.detach(), w.detach(), x.detach())
    assert len(context.launches) == 1


@pytest.mark.parametrize("kernel", [affine, batched])
def test_one_compiled_graph_serves_every_size(kernel):
    torch.compiler.reset()
    compiled = torch.compile(loss(kernel), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 4, 9:
        inputs = normal((rows, 3), 3, dtype=torch.float32)
        assert_close(gradients(compiled, inputs), gradients(loss(affine_reference), inputs))


def test_a_compiled_backward_with_an_absent_array():
    (x,), backward = normal(3, dtype=torch.float32), tk.vjp(mixed, ["bias", "x"])
    compiled = torch.compile(backward, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(x, x, x, x[0], scale=2.0), (None, 2 * x + x[0]))


def test_backward_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def step(x, w):
        loss(affine)(x, w).backward()

    inputs = normal((4, 3), 3, dtype=torch.float32)
    step(*inputs)
    expected = torch.autograd.grad(loss(affine_reference)(*inputs), inputs)
    assert_close([x.grad for x in inputs], list(expected))


def test_the_librarys_backwards_can_be_differentiated():
    with tk.gen.DebugLaunchContext():
        assert torch.autograd.gradgradcheck(kernels.softmax, normal((2, 3)))


def test_a_setting_that_changes_before_the_backward_is_refused():
    settings = {"factor": lambda: 2}

    @tk.gen.kernel(1)
    def scaled(x: Vector, y: tkl.OutputBuffer[N, T], is_scaled: tkl.Const = True):
        y[:] = x[:] * (settings["factor"]() if is_scaled else 1)

    (x,) = normal(3)
    with tk.gen.TestLaunchContext(run=False):
        y, unscaled = scaled(x), scaled(x, False)
        settings["factor"] = random.Random(0).random
        unscaled.sum().backward()
        for result in y, scaled(x):
            with pytest.raises(tk.Error, match="has changed since its launch"):
                result.sum().backward()
