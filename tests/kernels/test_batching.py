"""Each function under `vmap`, and each backward on a batch of gradients, against f64."""

import functools

import pytest
import torch

import shark_tk as tk
from shark_tk import kernels
from tests.kernels import references
from tests.kernels.comparing import SMALL, assert_agree, compare, leaves, operands

every_function = pytest.mark.parametrize("name", SMALL)


def batches(inputs, dims):
    return [
        x if dim is None else torch.stack([x, 1 - x / 2], dim)
        for x, dim in zip(inputs, dims, strict=True)
    ]


def choices_of_dims(count):
    """Each operand alone is batched, and then all are, along their last dims."""
    alone = [tuple(0 if n == chosen else None for n in range(count)) for chosen in range(count)]
    return [*alone, (-1,) * count]


def check(transform, name, inputs):
    """`transform` takes a function and its inputs, and gives tensors in nested tuples."""
    call = SMALL[name][0]
    got = transform(functools.partial(call, kernels), tuple(inputs))
    exact = transform(functools.partial(call, references), tuple(x.double() for x in inputs))
    assert_agree(flattened(got), flattened(exact))


def flattened(tree):
    return [y for x in tree for y in flattened(x)] if isinstance(tree, tuple) else [tree]


@every_function
@pytest.mark.thorough
def test_backward_through_vmap(name):
    call, shapes = SMALL[name]
    for dims in choices_of_dims(len(shapes)):

        def batched(library, *inputs, dims=dims):
            return torch.vmap(functools.partial(call, library), dims)(*inputs)

        compare(batched, *batches(operands(name), dims))


@every_function
def test_gradients_of_each_sample(name):
    count = len(SMALL[name][1])
    dims, positions = choices_of_dims(count)[0], tuple(range(count))

    def loss(function, *inputs):
        return sum((y * y).sum() for y in flattened(function(*inputs)))

    def each_gradient(function, inputs):
        gradient = torch.func.grad(functools.partial(loss, function), positions)
        return torch.vmap(gradient, dims)(*inputs)

    def gradient_of_all(function, inputs):
        total = functools.partial(loss, torch.vmap(function, dims))
        return torch.func.grad(total, positions)(*inputs)

    for transform in each_gradient, gradient_of_all:
        check(transform, name, batches(operands(name), dims))


@every_function
def test_vectorised_jacobians(name):
    def jacrev(function, inputs):
        return torch.func.jacrev(function, tuple(range(len(inputs))))(*inputs)

    check(
        functools.partial(torch.autograd.functional.jacobian, vectorize=True), name, operands(name)
    )
    check(jacrev, name, operands(name))


@every_function
def test_a_batch_of_gradients_of_mixed_dtypes(name):
    def backward(function, inputs):
        inputs = leaves(inputs)
        outputs = flattened(function(*inputs))
        grads = [references.normal(torch.bfloat16, (2, *y.shape))[0].to(y.dtype) for y in outputs]
        return torch.autograd.grad(outputs, inputs, grads, is_grads_batched=True)

    first, *rest = operands(name)
    with tk.gen.DebugLaunchContext():
        check(backward, name, [first.bfloat16(), *rest])
