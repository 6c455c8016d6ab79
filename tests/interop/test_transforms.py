"""No gradient is lost under `vmap`, `torch.func`, checkpoints and `torch.compile`, nested."""

import collections
import itertools

import numpy as np
import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shark_tk as tk
from shark_tk import kernels
from tests.interop import nestings
from tests.interop.kernels import affine, exchange, loaded_pairs, normal
from tests.interop.nestings import product, product_into

BOTH = True, True


def vectors(*shapes, grad=False):
    return [normal(*shape, grad=grad, dtype=torch.float64) for shape in shapes]


def test_a_vmapped_matmul_gives_gradients():
    x, w = normal(3, 4, 5, grad=True), normal(5, 2, grad=True)
    got, want = (torch.vmap(f, (0, None))(x, w).sum() for f in (kernels.matmul, torch.matmul))
    assert_close(*(torch.autograd.grad(y, (x, w)) for y in (got, want)))


@pytest.mark.parametrize(
    "nesting",
    [
        "vmap x, vmap w",
        "vmap both, grad both",
        "grad w, vmap x",
        "vmap x, grad w, vmap both, vjp",
        "grad x, grad w, jacrev",
        "vmap w, autograd, jacobian",
        "vmap x, checkpoint, autograd",
        "vmap w, reentrant",
        "functionalize, grad both",
        "vmap x, compile",
        "vmap w, grad both, compile",
        "compile, vmap both",
    ],
)
@pytest.mark.parametrize("subject", ["product", "scalar"])
def test_a_nesting(subject, nesting):
    assert nestings.check(subject, nesting.split(", "), BOTH) == "equal"


@pytest.mark.parametrize("inner", ["", "vmap x", "grad x", "vjp", "jacrev, vmap w"])
@pytest.mark.parametrize("outer", sorted(nestings.FORWARD))
def test_forward_mode_is_refused_through_any_transform(inner, outer):
    nesting = [*filter(None, inner.split(", ")), outer]
    with pytest.raises(tk.Error, match="has a forward-mode tangent"):
        nestings.run(product, nesting, BOTH)


def outcomes_of(cases):
    outcomes = collections.Counter()
    for case in cases:
        try:
            outcomes[nestings.check(*case)] += 1
        except Exception as error:
            error.add_note(f"in nestings.check{case}")
            raise
    return outcomes


@pytest.mark.thorough
def test_random_nestings():
    cases = (nestings.generate(seed, (), nestings.QUICK) for seed in range(60))
    assert outcomes_of(cases)["equal"] > 20


@pytest.mark.thorough
@pytest.mark.parametrize("subject", nestings.QUICK)
def test_every_pair_of_transforms(subject):
    names = [name for name in nestings.TRANSFORMS if name not in nestings.COMPILERS]
    cases = [(subject, pair, (False, True)) for pair in itertools.product(names, repeat=2)]
    assert outcomes_of(cases)["refused" if subject == "written" else "equal"] > 80


@pytest.mark.thorough
def test_random_nestings_with_compiles():
    assert outcomes_of(map(nestings.generate, range(100, 130)))["equal"] > 7


@pytest.mark.thorough
@pytest.mark.parametrize("subject", nestings.LIBRARY)
def test_a_library_function_under_nestings(subject):
    cases = [
        (["vmap x", "vmap w", "compile"], BOTH),
        (["vmap both", "grad both", "vmap w", "compile"], (False, False)),
        (["vmap x", "jacrev"], (False, False)),
    ]
    assert [nestings.check(subject, *case) for case in cases] == ["equal"] * 3
    with tk.gen.DebugLaunchContext():
        assert nestings.check(subject, ["grad both", "grad both"], (False, False)) == "equal"


@pytest.mark.thorough
def test_inductor_around_a_nesting():
    assert nestings.check("scalar", ["grad w", "vmap x", "inductor"], BOTH) == "equal"


@pytest.mark.parametrize("wanted", [(True, False), (False, True), BOTH])
@pytest.mark.parametrize(
    "nesting", ["vmap x", "vmap both, vmap w", "checkpoint", "vmap w, compile"]
)
def test_a_backward_sees_which_inputs_require_grad(nesting, wanted):
    kernel, seen = product.bind({}), set()

    @kernel.register_backward
    def backward(inputs, outputs, grads):
        seen.add(tuple(x.requires_grad for x in inputs))
        return grads[0] * inputs[1], grads[0] * inputs[0]

    nestings.run(kernel, nesting.split(", "), wanted)
    assert seen == {wanted}


def test_a_traced_graph_takes_transforms_too():
    x, w = vectors((3,), (3,))
    graph = make_fx(lambda x, w: product(x, w))(x, w)
    assert_close(func.grad(lambda x: graph(x, w).sum())(x), w)
    assert_close(torch.vmap(func.jacrev(graph), (0, None))(x[None], w), w.diag()[None])


def test_a_missing_backward_is_named_under_transforms(tmp_path):
    x, loaded = normal(2, 4), loaded_pairs(tmp_path)
    for transform in [
        func.jacrev,
        lambda f: func.grad(lambda x: torch.vmap(f)(x[None]).sum()),
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ]:
        with pytest.raises(tk.Error, match="`pairs` has no backward"):
            transform(lambda x: loaded(x, 0)[0])(x)


def test_an_empty_batch_gives_gradients_of_zero():
    kernel = affine.bind({})
    kernel.register_backward(lambda inputs, _, grads: (grads[0], (grads[0] / inputs[0]).sum(0)))
    x, bias = normal(0, 2, 3, grad=True), normal(3, grad=True)
    y = torch.vmap(kernel, (0, None))(x, bias)
    y.sum().backward()
    assert_close((y, x.grad, bias.grad), (x, x, torch.zeros(3)))


def test_vmap_of_kernels_that_write_to_their_arguments():
    x, w, y = vectors((2, 3), (3,), (3, 2))
    torch.vmap(lambda x, y: product_into(x, w, y) or x, (0, 1))(x, y)
    assert_close(y.T, x * w)
    state, new = torch.zeros(2, 3), normal(3)
    assert_close(torch.vmap(exchange, (0, None))(state, new), torch.zeros(2, 3))
    assert_close(state, new.expand(2, 3))
    with pytest.raises(tk.Error, match="writes to `y`, which is not batched"):
        torch.vmap(lambda x: product_into(x, x, w) or x)(x)
    with pytest.raises(tk.Error, match="`b` requires grad"):
        torch.vmap(lambda x, y: product_into(w, x, y) or x)(x.requires_grad_(), y.T)


def test_overwriting_a_saved_tensor_is_noticed_under_grad():
    def overwriting(x):
        saved = x.detach() + 1
        y = (x * saved).sum()
        product_into(x.detach(), x.detach(), saved)
        return y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        func.grad(overwriting)(*vectors((3,)))


def test_a_checkpoint_of_a_batch_with_no_other_path_to_its_inputs():
    x, w = vectors((2, 3), (3,), grad=True)
    y = checkpoint(torch.vmap(product, (0, None)), x, w, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), (x, w)), (w.expand(2, 3), x.sum(0)))


def test_a_scalar_beside_numpy_arrays_is_refused_under_a_transform():
    def outer(factor):
        def inner(x):  # here `factor * 1` does not show that it requires grad
            return x * affine(np.ones((1, 1), np.float32), None, factor * 1).item()

        return func.grad(inner)(torch.tensor(1.0))

    with pytest.raises(tk.Error, match="`factor`"):
        func.grad(outer)(torch.tensor(2.0))
