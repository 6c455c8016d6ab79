"""The library's gradients against PyTorch's in f64."""

import pytest
import torch
from torch.testing import assert_close

import shark_tk as tk
from shark_tk import kernels
from tests.kernels import references
from tests.kernels.cases import CASES, FUNCTIONS, plain, with_gradients
from tests.kernels.comparing import TOLERANCE

LARGE = "matmul large", "attention 128", "attention 256"


def check(case, dtype=torch.float32, floor=0):
    """`floor` is the least scale of the tolerance, for results that should cancel to zero."""
    inputs = case.inputs(dtype)
    outputs, gradients = case.evaluate(kernels, inputs)
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs]
    exact = case.evaluate(references, [x.detach().double().requires_grad_() for x in inputs])
    for got, want in zip(outputs + gradients, exact[0] + exact[1], strict=True):
        scale = max(floor, want.abs().max().item() if want.numel() else 0)
        assert_close(got.double(), want, rtol=0, atol=TOLERANCE[dtype] * scale)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.thorough) if " " in x else x for x in CASES]
)
def test_every_kernel(name, device):
    """`make test` leaves out the variants, such as "matmul large"."""
    check(CASES[name])


def test_the_cases_cover_the_library():
    assert {name.split()[0] for name in CASES} == FUNCTIONS


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("softmax", torch.float16),
        ("layernorm", torch.bfloat16),
        ("matmul", torch.float16),
        ("attention 64", torch.bfloat16),
    ],
)
def test_narrow_floats(name, dtype):
    check(CASES[name], dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [x for x in CASES if x not in (*LARGE, "pack_int4 rows")])
def test_no_backward_has_a_race_or_a_missing_mask(name):
    is_ufunc = name in ("add", "swiglu")  # the debugger runs a program for each element
    with tk.gen.DebugLaunchContext():
        check(plain(name, (3, 45), (3, 45)) if is_ufunc else CASES[name])


@pytest.mark.parametrize("shape", [(0, 5), (4, 0), (1, 1), (2, 40000)], ids=str)
def test_odd_rows(shape, device):
    check(plain("softmax", shape))
    check(plain("layernorm", shape, shape[1:], shape[1:], eps=0.1), floor=1)
    check(plain("sum", shape))


@pytest.mark.parametrize("sizes", [(4, 0, 4), (0, 3, 4), (4, 3, 0), (1, 1, 1), (9, 1, 5)], ids=str)
def test_odd_products(sizes, device):
    check(plain("matmul", sizes[:2], sizes[1:]))


@pytest.mark.parametrize("lengths", [(128, 128), (1, 77), (150, 3), (5, 0), (0, 5)], ids=str)
def test_odd_lengths_of_attention(lengths, device):
    for size, causal in (24, False), (64, True):
        check(
            plain("attention", *((2, lengths[n], size) for n in (0, 1, 1)), causal=causal), floor=1
        )


def test_attention_with_scores_far_from_zero():
    case = plain("attention", (1, 70, 24), (1, 70, 24), (1, 70, 24), scale=0.25)
    q, k, v = (x.detach() for x in case.inputs())
    q[..., 0], k[..., 0] = 32, -32  # every score falls by 256, and a padded key's does not
    inputs = [x.requires_grad_() for x in (q, k, v)]
    got, want = case.evaluate(kernels, inputs)[1], case.evaluate(references, inputs)[1]
    assert_close(got, want, rtol=0, atol=2e-3)  # a score has an ulp of 3e-5, and q or k is 32


@pytest.mark.parametrize("name", ["layernorm", "matmul transposed", "attention 24"])
def test_each_input_alone_gets_its_gradient(name):
    case = CASES[name]
    together = case.launch()[1]
    for position, want in enumerate(together):
        inputs = [x.detach().requires_grad_(n == position) for n, x in enumerate(case.inputs())]
        _, (got,) = with_gradients(case.call(kernels, *inputs), inputs[position])
        assert torch.equal(got, want)


def test_torch_func_gets_every_gradient():
    case = CASES["layernorm"]
    inputs, grad = case.inputs(), references.normal(torch.float32, case.shapes[0])[0]
    got = torch.func.vjp(kernels.layernorm, *(x.detach() for x in inputs))[1](grad)
    assert_close(got, torch.autograd.grad(kernels.layernorm(*inputs), inputs, grad))


def test_second_gradients_are_right():
    a, b = (x.requires_grad_() for x in references.normal(torch.float32, (3, 4), (4, 5)))

    def penalty_gradients(function):
        first = torch.autograd.grad(function(a, b).square().sum(), (a, b), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), (a, b))

    assert_close(penalty_gradients(kernels.matmul), penalty_gradients(torch.matmul))
    got = penalty_gradients(lambda a, b: kernels.softmax(a @ b))
    assert_close(got, penalty_gradients(lambda a, b: (a @ b).softmax(-1)))


def test_what_cannot_have_a_gradient_is_refused():
    (x,) = CASES["softmax"].inputs()
    with pytest.raises(tk.Error, match="`x` requires grad"):
        kernels.softmax(x, out=torch.empty_like(x))
    y = kernels.layernorm(x, eps=torch.tensor(0.1, requires_grad=True))
    with pytest.raises(tk.Error, match="`eps` requires grad"):
        y.sum().backward()
