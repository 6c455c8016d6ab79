"""Kernels under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shark_tk as tk
from shark_tk import kernels
from tests.gradients.checking import affine, affine_reference, arrays, batched
from tests.gradients.test_programs import run, through_bits
from tests.gradients.test_sharing import embed
from tests.launching import copy

X, W = map(jnp.asarray, arrays((4, 3), 3))


def loss(f):
    return lambda *xs: jnp.sin(f(*xs)).sum()


def assert_close(got, want):
    def compare(a, b):
        assert isinstance(a, jax.Array)
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)

    jax.tree.map(compare, got, want)


@pytest.mark.parametrize("kernel", [affine, batched])
@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda f: jax.grad(loss(f), (0, 1)),
        lambda f: jax.jit(jax.value_and_grad(loss(f), 1)),
        lambda f: lambda x, w: jax.vmap(f, (None, 1))(x, x.T),
        lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.zeros((0, 4, 3)), w),
        lambda f: lambda x, w: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x[:, None], x * w),
        lambda f: lambda x, w: jax.jit(jax.vmap(jax.grad(loss(f), 1), (0, None)))(x[:, None], w),
        lambda f: jax.grad(loss(lambda x, w: jax.vmap(f, (None, 0))(x, x * w)), (0, 1)),
        lambda f: jax.jacrev(jax.grad(loss(f), 1)),
        lambda f: jax.grad(
            loss(lambda x, w: jax.lax.scan(lambda c, _: (f(c, w) / 9, None), x, length=2)[0]), 1
        ),
    ],
    ids=[
        "jit",
        "grad",
        "jit of grad",
        "vmap",
        "empty",
        "nested",
        "per sample",
        "of vmap",
        "twice",
        "scan",
    ],
)
def test_transforms(transform, kernel):
    with tk.gen.DebugLaunchContext():
        assert_close(transform(kernel)(X, W), transform(affine_reference)(X, W))


@pytest.mark.thorough
def test_compiled_with_a_traced_scalar():
    def transform(f):
        return jax.jit(jax.vmap(jax.grad(loss(f), (0, 1, 2)), (None, None, 0)))(X, W, W)

    assert_close(transform(affine), transform(affine_reference))
    assert_close(
        jax.grad(loss(affine), 2)(X, W, 0.5), jax.grad(loss(affine_reference), 2)(X, W, 0.5)
    )


def test_64_bits_come_from_numpy_or_are_explained():
    table, ids = jnp.ones((2, 3)), np.array([1, 1, 0])
    with tk.gen.DebugLaunchContext():
        found = jax.jit(jax.grad(lambda table: embed(table, ids).sum()))(table)
    assert found[:, 0].tolist() == [1, 2]
    with pytest.raises(tk.Error, match="jax_enable_x64"):
        jax.jit(embed)(table, ids)


def test_the_library():
    with tk.gen.DebugLaunchContext():
        got = jax.jit(jax.grad(loss(kernels.softmax)))(X)
    assert_close(got, jax.grad(loss(jax.nn.softmax))(X))


def test_a_registered_backward_wins():
    own = affine.bind({})
    own.register_backward(lambda inputs, outputs, grads: (outputs[0], None))
    with tk.gen.DebugLaunchContext():
        assert_close(jax.grad(loss(own), (0, 1))(X, W), (affine_reference(X, W), 0 * W))
        with pytest.raises(tk.Error, match="the scalar `factor`"):
            jax.grad(loss(own), 2)(X, W, 2.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: affine(x, w[1:]), "dim 0 of `w` is 2"),
        (lambda x, w: affine(x, w, w), "`factor` is a scalar"),
        (lambda x, w: affine(x, [1, 2, 3]), "`w` takes an array"),
        (lambda x, w: run(x, w, w[0]), "`body` decides what is compiled"),
        (copy, "JAX cannot transform"),
        (jax.grad(loss(lambda x, w: run(x, w, through_bits))), "bits of this float"),
    ],
)
def test_mistakes_are_ours_and_are_raised_while_tracing(function, message):
    with pytest.raises(tk.Error, match=message):
        jax.eval_shape(function, X, W)
