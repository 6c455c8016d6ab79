"""`register_backward`, and that no gradient is ever silently dropped."""

import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shark_tk as tk
import shark_tk.lang as tkl
from tests.interop.kernels import (
    B,
    N,
    affine,
    affine_reference,
    block_sums,
    exchange,
    loaded_pairs,
    normal,
    pairs,
)
from tests.launching import copy


def test_gradients_of_buffers_and_of_a_scalar(mode):
    inputs = normal(3, 5, grad=True), normal(5, grad=True), torch.tensor(1.5, requires_grad=True)
    got, want = (f(*inputs, squared=True) for f in (affine, affine_reference))
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y, inputs, normal(3, 5)) for y in (got, want)))


def test_a_backward_made_of_kernels_can_be_differentiated_again():
    x = normal(2, 3, grad=True, dtype=torch.float64)
    with tk.gen.DebugLaunchContext():
        assert torch.autograd.gradgradcheck(lambda x: affine(x, squared=True), x)


def test_what_a_backward_is_given():
    kernel, seen = pairs.bind({}), []

    @kernel.register_backward
    def backward(*given):
        seen.extend(given)
        return given[2][0].repeat(1, 2)  # one for each buffer will do

    x = normal(2, 4, grad=True)
    results = kernel(x, steps=3)
    results[0].sum().backward()
    assert [type(group) for group in seen] == [tuple] * 3
    assert_close(seen[:2], [(x, 3), results])
    assert_close((seen[2][0], x.grad), (torch.ones(2, 2), torch.ones(2, 4)))


def test_with_no_backward_the_forward_runs_and_the_backward_raises(tmp_path):
    x = normal(2, 4, grad=True)
    sums, _ = loaded_pairs(tmp_path)(x, 0)
    assert_close(sums, x[:, :2] + x[:, 2:])
    with pytest.raises(tk.Error, match=r"`pairs` has no backward, so `x`.*register_backward"):
        (sums.sum() + x.sum()).backward()


def test_a_kernel_that_writes_to_its_arguments_refuses_gradients():
    x, state = normal(4, grad=True), torch.zeros(4)
    op, encoded = exchange.torch_op(state, x)
    for call in lambda: exchange(state, x), lambda: op(*encoded):
        with pytest.raises(tk.Error, match="`x` requires grad"):
            call()
    assert not state.any()
    for kernel in exchange, copy:
        with pytest.raises(tk.Error, match="cannot have a backward"):
            kernel.register_backward(print)


def test_forward_mode_is_refused():
    x = normal(3, 5)
    with forward_ad.dual_level():
        assert_close(affine(x), 2 * x)
        op, (_, *rest) = affine.torch_op(x)
        for call in affine, lambda x: op(x, *rest), lambda x: copy(x, torch.empty(3, 5)):
            with pytest.raises(tk.Error, match="tangent"):
                call(forward_ad.make_dual(x, x))
    with pytest.raises(tk.Error, match="tangent"):
        torch.func.jvp(affine, (x,), (x,))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda g: (g, g, g), r"each input \(x, bias, factor, squared\), but returned 3"),
        (lambda g: (g[None], None), r"`x` must have shape \(3, 5\)"),
        (lambda g: (g.numpy(), None), "`x` must be a tensor"),
        (lambda g: (g, None), "the scalar `factor` requires grad"),
    ],
)
def test_a_wrong_backward_is_named(returned, message):
    kernel = affine.bind({})
    kernel.register_backward(lambda inputs, outputs, grads: returned(grads[0]))
    y = kernel(normal(3, 5, grad=True), None, torch.tensor(2.0, requires_grad=True))
    with pytest.raises(tk.Error, match=message):
        y.backward(torch.ones(3, 5))


def gradient_of(function, x):
    return torch.autograd.grad(function(x).sum(), x)[0]


def test_derived_kernels_follow_the_backward_until_they_get_their_own():
    base = block_sums.bind({})
    early, own = base.bind({B: 3}), base.bind({B: 3})
    own.register_backward(lambda inputs, outputs, grads: torch.full_like(inputs[0], 5))
    base.register_backward(lambda inputs, outputs, grads: torch.ones_like(inputs[0]))
    kernels = [early, own, tk.autotune({B: [3]})(base), pickle.loads(pickle.dumps(early))]
    x = normal(2, grad=True)
    assert [gradient_of(kernel, x)[0].item() for kernel in kernels] == [1, 5, 1, 1]


def test_a_backward_gets_the_constants_of_its_forward():
    @tk.gen.kernel(1, constants={B: 2})
    def times(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        y[:] = x[:] * B

    times.register_backward(lambda inputs, outputs, grads: times(*grads))
    x = normal(2, grad=True)
    with tk.gen.DebugLaunchContext():
        with tk.gen.DebugLaunchContext({B: 7}):
            y = times(x)
        y.sum().backward()
    assert x.grad.tolist() == [7, 7]


def test_an_output_can_change_in_place_only_if_it_is_not_kept():
    x, forgetful = normal(3, 5, grad=True), affine.bind({})
    forgetful.register_backward(lambda _, outputs, grads: (2 * grads[0], None), keep_outputs=False)
    assert_close(gradient_of(lambda x: forgetful(x).relu_(), x), 2.0 * (x > 0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient_of(lambda x: affine(x).relu_(), x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.vjp(f, x)[1](x),
        torch.func.jacrev,
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: lambda x: torch.vmap(f)(x[None][:0]),
        lambda f: lambda x: torch.vmap(f, in_dims=2)(torch.stack([x, -3 * x], 2)),
        lambda f: lambda x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x[:, None]),
        lambda f: (
            lambda x: gradient_of(
                lambda x: checkpoint(f, x, use_reentrant=False), x.requires_grad_()
            )
        ),
    ],
    ids=["grad", "vjp", "jacrev", "batched", "empty vmap", "vmap", "per sample", "checkpoint"],
)
def test_transforms(transform):
    got, want = (
        transform(lambda x, f=f: f(x, squared=True))(normal(2, 3))
        for f in (affine, affine_reference)
    )
    assert_close(got, want)


def test_on_a_stream_pytorch_never_reads_unfinished_work():
    x, shifted = normal(1500, 2000, grad=True), torch.zeros(1500, 2000)
    with tk.Device("cpu").create_stream():
        copy(x.detach() + 1, shifted)
        y = affine(shifted.requires_grad_(), squared=True).clone()
        gradient = gradient_of(affine, x).clone()
    assert_close((y, gradient), (2 * (x + 1) ** 2, torch.full_like(x, 2)))
