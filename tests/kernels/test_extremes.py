"""Values and gradients at large means, huge and tiny magnitudes, and infinities."""

import math

import pytest
import torch
from torch.testing import assert_close

import shark_tk as tk
from shark_tk import kernels
from tests.devices import gpu_device
from tests.kernels.comparing import assert_agree, compare, evaluate, exactly, function
from tests.kernels.references import normal

INF, NAN = math.inf, math.nan
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
thorough = pytest.mark.thorough
LAYERNORM, ADD_RMSNORM, ATTENTION = (
    function("layernorm"),
    function("add_rmsnorm"),
    function("attention"),
)


@pytest.fixture(params=["cpu", "debugger", "gpu"], autouse=True)
def device(request):
    if request.param == "debugger":
        context = tk.gen.DebugLaunchContext()
    else:
        context = tk.gen.LaunchContext(device=gpu_device() if request.param == "gpu" else "cpu")
    with context:
        yield request.param


def tensors(*values, dtype=F32):
    return [torch.tensor(x, dtype=dtype) for x in values]


def columns(*values, dtype=F32):
    """Heads of size 24, as in the other tests, of which only the first feature is used."""
    return [
        torch.nn.functional.pad(x[None, :, None], (0, 23)) for x in tensors(*values, dtype=dtype)
    ]


def awkward_rows(length, dtype=F32):
    """Ordinary rows lie between the others, as each takes its own path through a kernel."""
    x, largest = normal(F64, (12, length))[0], torch.finfo(dtype).max
    sizes = [1, 1, 1, 1, 1, largest**0.5, largest**0.8, 1, 1e-20, 1e-30, largest**0.7, 1]
    means = [0, 3, 1000, -30000.1, 0, 0, 0, 0, 0, 0, 1000 * largest**0.7, 0]
    x = x * torch.tensor(sizes, dtype=F64)[:, None] + torch.tensor(means, dtype=F64)[:, None]
    x[7, 0] = 1e6
    return x.to(dtype)


@pytest.mark.parametrize("value", [30000.1, -1e10, 1e30, 3.3e38, 1e-30, 0.0])
@pytest.mark.parametrize("length", [1, 1000, pytest.param(40001, marks=thorough)])
def test_layernorm_of_a_constant_row(value, length):
    weight, bias = normal(F32, length, length)
    x = torch.full((2, length), value)
    results = evaluate(kernels.layernorm, [x, weight, bias])
    assert torch.equal(results[0], bias.expand_as(x))
    assert_agree(results, exactly(LAYERNORM, [x - x, weight, bias]))


@pytest.mark.parametrize("eps", [1e-5, 0.0])
@pytest.mark.parametrize("length", [17, 1003])
def test_norms_of_awkward_rows(length, eps):
    x, (weight, bias) = awkward_rows(length), normal(F32, length, length)
    compare(function("layernorm", eps=eps), x, weight, bias, by_row=True)
    compare(function("add_rmsnorm", eps=eps), x, x / 4, weight, by_row=True)
    compare(function("rmsnorm", eps=eps), x, weight, by_row=True)


def test_layernorm_is_as_accurate_with_a_mean_of_a_few_deviations():
    """A variance from one pass would be up to 16 times less accurate on the later rows."""
    x, weight = normal(F32, (8, 16, 1003))[0], torch.ones(1003)
    x = x + torch.tensor([0, 0.5, -0.95, 1, 1.05, -2, 3.5, -3.8])[:, None, None]
    ours = kernels.layernorm(x, weight, 0 * weight, eps=0.0).double()
    assert_close(ours.var(-1, correction=0), torch.ones(8, 16, dtype=F64), rtol=0, atol=8e-7)


def test_norms_of_rows_that_span_the_whole_range():
    x, weight, bias = tensors([[3e38, -3e38, 3e38, 3e38, 1.0]], [1.0, 2, 3, 4, 5], [0.5] * 5)
    compare(LAYERNORM, x, weight, bias)
    compare(ADD_RMSNORM, x, 0 * x, weight)


def test_layernorm_of_a_row_that_varies_by_one_ulp():
    x, (weight, bias) = torch.full((1, 1000), 3.00001e7), normal(F32, 1000, 1000)
    x[0, 5] += 2
    results = evaluate(kernels.layernorm, [x, weight, bias])
    assert_agree(results, exactly(LAYERNORM, [x - x[0, 0], weight, bias]))


def test_layernorm_of_a_gradient_with_a_large_mean():
    x, dy = normal(F32, (3, 1000), (3, 1000))
    weight, dy = torch.ones(1000), dy + 1e5
    ours = kernels.layernorm(x.requires_grad_(), weight, weight)
    exact = torch.nn.functional.layer_norm(x.double(), (1000,))
    assert_agree(torch.autograd.grad(ours, x, dy), [torch.autograd.grad(exact, x, dy)[0].double()])


@pytest.mark.parametrize("value", [INF, -INF, NAN])
def test_a_value_that_is_not_finite_spoils_only_its_row(value):
    x, weight, bias = normal(F32, (3, 37), 37, 37)
    x[1, 4] = value
    compare(LAYERNORM, x, weight, bias)
    compare(ADD_RMSNORM, x, x, weight)
    compare(function("softmax"), x)
    compare(function("cross_entropy"), x, torch.tensor([0, 1, 2]))
    compare(function("stencil"), x)
    compare(function("sum"), x)


@thorough
def test_rmsnorm_of_a_sum_that_overflows_f16():
    x, weight = tensors([[40000.0, -40000, 3], [1, 2, 3]], [1.0, 2, 3], dtype=F16)
    assert compare(ADD_RMSNORM, x, x, weight)[0].isfinite().all()


def test_softmax_and_cross_entropy_of_masked_and_distant_logits():
    x = normal(F32, (6, 37))[0]
    x[0, 1:], x[1, ::2], x[2] = -INF, -INF, x[2] + 1e6
    x[3, :3], x[4], x[5] = torch.tensor([1e38, -3e38, 1e38]), -3e38, -INF
    compare(function("softmax"), x)
    compare(function("cross_entropy"), x, torch.tensor([0, 2, 5, 2, 1, 0]), by_row=True)


def test_cross_entropy_ignores_a_row_whatever_it_holds():
    (x,) = tensors([[-INF, -INF], [NAN, INF]])
    assert not any(y.any() for y in evaluate(kernels.cross_entropy, [x, torch.tensor([-100, 2])]))


def test_swiglu_of_huge_values():
    pairs = [(-1e20, 1e20), (-3e38, 3e38), (-80, 3e38), (-5, 3e38), (3e38, 0.5), (1e20, 1e20)]
    pairs += [(1.5, 2.7e38), (1e-30, 1e30), (1e30, 1e-30), (INF, 1), (-INF, 1), (1, INF), (NAN, 1)]
    gate, up = tensors(pairs)[0].T[:, :, None]
    y = compare(function("swiglu"), gate, up, by_row=True)[0]
    assert math.copysign(1, y[0]) == -1


def test_swiglu_gradient_multiplies_in_an_order_that_cannot_overflow():
    gate, up, dy = tensors([-1e20, -60, 2.4], [1e20, 1e30, 3.3e38], [1e20, 1e30, 0.25])
    ours = kernels.swiglu(gate.requires_grad_(), up)
    exact = torch.nn.functional.silu(gate.double()) * up
    assert_close(*(torch.autograd.grad(y, gate, dy) for y in (ours, exact)), rtol=2e-6, atol=0)


def test_gelu_of_huge_values():
    (a,) = tensors([[x] for x in (3e38, -3e38, 1e20, -1e20, 1e-30, 20, -20, INF, -INF, NAN)])
    call = lambda library, a: library.matmul(a, torch.ones(1, 1).to(a.dtype), gelu=True)  # noqa: E731
    compare(call, a, by_row=True)


def test_an_infinity_in_a_product_never_meets_the_padding():
    a, b = (x.abs() for x in normal(F32, (70, 131), (131, 150)))
    a[69, 130], b[0, 149] = INF, INF
    compare(function("matmul"), a, b)


def test_the_gradient_of_f32_weights_does_not_pass_through_f16():
    a, b = torch.tensor([[40000], [40000]], dtype=F16), torch.ones(1, 1, requires_grad=True)
    kernels.matmul(a, b).sum().backward()
    assert b.grad.item() == 80000


@thorough
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(("a", "b", "scale"), [(300, 300, 2e-3), (1e-3, 2e-3, 3e5), (9, 6e4, 1e-9)])
def test_the_gradients_of_scales_do_not_pass_through_f16(a, b, scale, gelu):
    def call(library, a, b, scales):
        return library.matmul(a, b, scales=scales, gelu=gelu)

    compare(call, *tensors([[a]], [[b]], dtype=F16), torch.tensor([scale]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.thorough
def test_padded_queries_do_not_meet_an_infinite_key(causal):
    results = compare(function("attention", causal=causal), *columns([1], [-INF, 1], [1, 1]))
    assert results[3][0, 0].eq(0).all() and results[3].isfinite().all()


@pytest.mark.parametrize(
    ("q", "k", "v", "scale"),
    [
        ([1], [-INF] * 70 + [1], list(range(71)), 1),
        ([1], [-3e38, -3.3e38], [1, 2], 1),
        ([1], [3e38, 3.3e38, -3e38], [1, 2, 3], 1),
        ([3e38], [2e-38, 3e-38], [1, 2], 1),
        ([1e30], [1e-30, 2e-30], [1, 2], 1e10),
        ([1], [1.1, 2.3, 3.7], [1, 2, 3], 3e38),
        ([1], [1.1, 2.3, 3.7], [1, 2, 3], -1e10),
        ([1], [1.1, 2.3, 3.7], [1, 2, 3], 0),
        ([2e19], [2e19, 3e19], [1, 2], 0.125),
        ([1], [INF, 1], [1, 2], 1),
        ([1, NAN], [1, 2], [1, 2], 1),
    ],
    ids=lambda x: str(x)[:20],
)
def test_attention_with_extreme_scores(q, k, v, scale):
    compare(function("attention", scale=scale), *columns(q, k, v))


def test_attention_weighs_equal_huge_scores_equally():
    q, k, v = columns([1], [-1e30, -1e30], [1, 3])
    assert kernels.attention(q, k, v, scale=128**-0.5)[0, 0, 0] == 2


def test_attention_sums_huge_values():
    q, k, v = normal(F32, (1, 3, 24), (1, 150, 24), (1, 150, 24))
    compare(ATTENTION, q / 8, k / 8, (v + 4) * 4e36)
    inputs = q, k, torch.full_like(v, 3e38)
    assert_close(kernels.attention(*inputs), torch.full_like(q, 3e38))


@pytest.mark.parametrize(("length", "keys"), [(1, 77), (3, 2), (70, 90)])
def test_attention_that_picks_one_key_has_no_gradient_for_the_scores(length, keys):
    q, k, v = normal(F32, (2, length, 64), (2, keys, 64), (2, keys, 64))
    results = compare(function("attention", causal=True), q * 1e8, k * 1e8, v)
    assert not results[1].any() and not results[2].any()


@thorough
def test_attention_gradient_does_not_inherit_the_rounding_of_its_output():
    q, k, v = normal(F32, (1, 5, 24), (1, 70, 24), (1, 70, 24))
    compare(ATTENTION, *(x.bfloat16() for x in (q, k + 10, v + 50)))


def test_a_query_that_sees_no_key_gets_zeros():
    assert not kernels.attention(*columns([1], [-INF, -INF], [1, 2])).any()
    got = kernels.attention(*columns([1, 1], [1], [INF]), causal=True)
    assert got[0, :, 0].tolist() == [0, INF]


@thorough
def test_f64_has_its_whole_range():
    x, (weight, bias) = awkward_rows(37, F64), normal(F64, 37, 37)
    # PyTorch's own squares would overflow, so it gets each row at an ordinary size.
    units = torch.exp2(-x.abs().amax(1, keepdim=True).log2().round())

    def call(library, x, weight, bias):
        rows = x if library is kernels else x * units - (x * units).detach().mean(1, keepdim=True)
        return library.layernorm(rows, weight, bias, eps=0.0)

    compare(call, x, weight, bias, by_row=True)
    for k in [-1e300, -1.7e308], [1.5e308, 1.7e308]:
        compare(function("attention", scale=1), *columns([1], k, [1, 2], dtype=F64))
    compare(function("attention", scale=1e-100), *columns([1e50], [1e50, 2e50], [1, 2], dtype=F64))
