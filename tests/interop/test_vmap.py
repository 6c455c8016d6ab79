"""`torch.vmap` as one launch, and gradients of kernels with batch dims."""

import pytest
import torch
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from tests.launching import M, N, T, copy


@tk.gen.kernel(M)
def weighted(
    x: tkl.InputBuffer[M, N],
    w: tkl.InputBuffer[N],
    y: tkl.OutputBuffer[M, N],
    sums: tkl.OutputBuffer[M],
    *,
    factor: tkl.f32 = 1.0,
):
    i = tkl.program_id(0)
    y[i, :], sums[i] = x[i, :] * w[:] * factor, tkl.sum(x[i, :])


@weighted.register_backward
def _(inputs, outputs, grads):
    (x, w, factor), (dy, dsums) = inputs, grads
    dw = (dy * x).sum(0) * factor if w.requires_grad else None
    return dy * w * factor + dsums[:, None], dw


@tk.gen.kernel(1)
def product(a: tkl.InputBuffer[..., T], b: tkl.InputBuffer[..., T], c: tkl.OutputBuffer[..., T]):
    c[()] = a[()] * b[()]


product.register_backward(lambda inputs, _, grads: [product(*grads, x) for x in inputs[::-1]])


def reference(x, w, factor=1.0):
    return x * w * factor, x.sum(1)


def layernorm(x, w):
    return torch.layer_norm(x, w.shape, w)


def attention(q, k):
    return (q @ k.mT / 2).softmax(-1) @ k


CASES = {
    "rows": (weighted, reference, [(6, 3, 5), (5,)], (0, None)),
    "inner dims": (weighted, reference, [(3, 5, 6), (5, 6)], (2, 1)),
    "only the weight": (weighted, reference, [(3, 5), (6, 5)], (None, 0)),
    "a ufunc": (product, torch.mul, [(4, 6), (3, 1)], (1, None)),
    "ranks that differ": (product, torch.mul, [(6,), (6, 3, 2)], (0, 0)),
    "a shared buffer": (kernels.layernorm, layernorm, [(2, 3, 5), (6, 5)], (None, 0)),
    "layernorm": (kernels.layernorm, layernorm, [(6, 2, 5), (5,)], (0, None)),
    "matmul": (kernels.matmul, torch.matmul, [(6, 3, 5), (5, 4)], (0, None)),
    "attention": (
        lambda q, k: kernels.attention(q, k, k),
        attention,
        [(6, 9, 4), (5, 4)],  # fewer queries take two launches, with or without `vmap`
        (0, None),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_launch_and_the_right_gradients(name):
    ours, theirs, shapes, dims = CASES[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with tk.gen.TestLaunchContext(run=False) as context:
        torch.vmap(ours, dims)(*inputs)
        with torch.profiler.profile():  # which takes it through the operator
            torch.vmap(ours, dims)(*inputs)
    assert len(context.launches) == 2
    results = [torch.vmap(function, dims)(*inputs) for function in (ours, theirs)]
    assert_close(*results)
    losses = [sum(y.sin().sum() for y in (x if isinstance(x, tuple) else [x])) for x in results]
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses), rtol=1e-4, atol=1e-4)


def test_nested_maps_and_a_mapped_scalar_are_one_launch():
    def nested(function):
        inner = torch.vmap(lambda x, w, factor: function(x, w, factor=factor), (0, None, 0))
        return torch.vmap(inner, (None, 0, 1))(x, w, factors)

    x, w, factors = torch.randn(2, 3, 5), torch.randn(4, 5), torch.randn(2, 4)
    with tk.gen.TestLaunchContext() as context:
        assert_close(nested(weighted), nested(reference))
    assert len(context.launches) == 1


def test_a_kernel_that_writes_its_argument(mode):
    x, y = torch.randn(4, 2, 3), torch.zeros(2, 4, 3)
    torch.vmap(lambda x, y: copy(x, y) or y, (0, 1))(x, y)
    assert y.equal(x.transpose(0, 1))


def test_an_error_is_in_the_terms_of_an_item():
    with pytest.raises(tk.Error, match="dim 0 of `w` is 4"):
        torch.vmap(weighted)(torch.ones(6, 3, 5), torch.ones(6, 4))


def test_a_gradient_is_summed_over_the_dims_that_were_broadcast():
    a, b = (torch.randn(x, dtype=torch.float64, requires_grad=True) for x in [(3, 1), (4,)])
    assert torch.autograd.gradcheck(product, (a, b)) and torch.autograd.gradgradcheck(
        product, (a, b)
    )


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="`bind` breaks the graph")
def test_batch_dims_and_a_bound_dtype_in_a_graph():
    @tk.gen.kernel(1)
    def narrowed(x: tkl.InputBuffer[..., N], y: tkl.OutputBuffer[..., N, T]):
        y[:] = x[:]

    def function(a, b):
        return narrowed.bind(half)(product(a, b))

    half = {T: tkl.f16}
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for shapes in [(3, 1, 4), (5, 4)], [(2, 1, 6), (7, 6)]:
        a, b = map(torch.randn, shapes)
        assert compiled(a, b).equal((a * b).half())
    assert set(torch.library.opcheck(*product.torch_op(a, b)).values()) == {"SUCCESS"}
