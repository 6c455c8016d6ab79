"""Each operation's derivative, against finite differences and against PyTorch's conventions."""

import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.ir.functions import FUNCTIONS, Domain
from tests.gradients.checking import (
    M,
    Matrix,
    N,
    T,
    Vector,
    arrays,
    backward_ir,
    gradcheck,
    gradients,
    normal,
)

UNARY = [
    "abs", "acos", "asin", "atan", "cbrt", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1",
    "log", "log10", "log1p", "log2", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh",
]  # fmt: skip
ELEMENTWISE = {name: lambda a, b, name=name: getattr(tkl, name)(a) for name in UNARY}
ELEMENTWISE |= {x: getattr(tkl, x) for x in ("atan2", "hypot", "maximum", "minimum")}
ELEMENTWISE |= {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "mod": lambda a, b: a * 5 % b,
    "neg": lambda a, b: -a,
    "pow": lambda a, b: a**b + a**2.5 + b**-0.5,
    "fma": lambda a, b: tkl.fma(a, b, a),
    "copysign": lambda a, b: tkl.copysign(a, b - 0.5),
    "clip": lambda a, b: tkl.clip(a, b / 2, b),
    "where": lambda a, b: tkl.where(a > 0.5, a * b, b),
}


def recurrence(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def log_sum(a, b):
    return a + tkl.log1p(tkl.exp(b - a)) if a > b else b + tkl.log1p(tkl.exp(a - b))


def softmax(x, top, axis):
    return tkl.exp(x - top) / tkl.sum(tkl.exp(x - top), axis, keepdims=True)


# Each takes a matrix and a vector, and gives what broadcasts to the matrix's shape.
STRUCTURAL = {
    "sum": lambda x, v: tkl.sum(x * x, 0) + tkl.sum(x, 1, keepdims=True) * tkl.sum(v),
    "mean": lambda x, v: tkl.mean(x, 0, where=x > -1) * tkl.mean(v),
    "max": lambda x, v: tkl.max(x, 0) * tkl.min(v) + tkl.max(x, where=x < 1),
    "softmax": lambda x, v: (
        softmax(x, tkl.max(x, 1, keepdims=True), 1) + softmax(x, tkl.max(x, 0), 0)
    ),
    "log-sum-exp": lambda x, v: tkl.log(tkl.sum(tkl.exp(v - tkl.max(v)))) + tkl.max(v),
    "maxima that do not cancel": lambda x, v: (
        softmax(x, tkl.max(x, 1, keepdims=True), 0) + tkl.log(tkl.sum(tkl.exp(v - tkl.max(v))))
    ),
    "prod": lambda x, v: tkl.prod(x, 0) + tkl.prod(x * v),
    "cumsum": lambda x, v: tkl.cumsum(x, 0) * tkl.cumsum(v),
    "scan": lambda x, v: tkl.scan(recurrence, (x, v), 1)[1],
    "scan of both": lambda x, v: sum(tkl.scan(recurrence, (x, x), 0, reverse=True)),
    "scan with a branch": lambda x, v: tkl.scan(log_sum, x, 1),
    "scan with a scalar": lambda x, v: tkl.scan(lambda a, b, s=v[0]: a + b + s, x, 1),
    "dot": lambda x, v: tkl.dot(x @ x.T, x, v),
    "dot of vectors": lambda x, v: (x @ v)[:, None] * (v @ v),
    "sort": lambda x, v: tkl.sort(x, 0) * tkl.sort(v, descending=True),
    "topk": lambda x, v: tkl.sum(tkl.topk(x, 2)[0] ** 2, 1, keepdims=True),
    "reshape": lambda x, v: tkl.reshape(x.T * v[:, None], (M, N)),
    "concatenate": lambda x, v: tkl.concatenate([x[1:], v[None]]),
    "slices": lambda x, v: x[::-1] * v[2] + tkl.sum(x[:, ::2] ** 2) + tkl.sum(v[::-3] ** 2),
    "gather": lambda x, v: v[tkl.arange(N) // 2 - 1] * x[:, tkl.argsort(v) % 3],
    "broadcast": lambda x, v: tkl.sum(tkl.broadcast_in_dim(v, (M, N, 2), (1,)) * x[..., None], 2),
}


@tk.gen.kernel(1)
def apply(x: Matrix, v: Vector, function: tkl.Const, y: tkl.OutputBuffer[M, N, T]):
    y[:, :] = function(x[:, :], v[:])


@tk.gen.kernel(1)
def apply_each(x: Matrix, v: Vector, functions: tkl.Const, y: tkl.OutputBuffer[64, M, N, T]):
    for number, function in enumerate(functions):
        y[number] = function(x[:, :], v[:])
    y[len(functions) :] = 0


def fractions():
    return [(0.1 + 0.8 * x.detach().sigmoid()).requires_grad_() for x in normal((3, 5), 5)]


def test_the_table_has_every_function_with_a_derivative():
    floats = {x for x, row in FUNCTIONS.items() if "float" in row.domain.value}
    flat = {x for x in floats if FUNCTIONS[x].vjp is None and not FUNCTIONS[x].is_predicate}
    late = {"exp_nonpositive", "exp2_nonpositive"}  # these are made after any derivation
    assert flat == {"floor", "ceil", "round", "trunc", "floordiv", "stop_gradient", *late}
    smooth = {x for x, row in FUNCTIONS.items() if row.vjp and row.domain is not Domain.BITS}
    assert smooth - ELEMENTWISE.keys() == {"multiply_add"}  # only a loop makes that


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name):
    gradcheck(lambda x, v: apply(x, v, ELEMENTWISE[name]), *fractions(), twice=True)


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural(name):
    kernel = apply.bind({M: 3, N: 5}) if name in ("concatenate", "reshape") else apply
    gradcheck(lambda x, v: kernel(x, v, STRUCTURAL[name]), *normal((3, 5), 5), twice=True)


@pytest.mark.parametrize("table", [ELEMENTWISE, STRUCTURAL], ids=["elementwise", "structural"])
@pytest.mark.thorough
def test_compiled(table):
    kernel, functions = apply_each.bind({M: 3, N: 5}), tuple(table.values())
    assert torch.autograd.gradcheck(
        lambda x, v: kernel(x, v, functions), fractions(), fast_mode=True, atol=1e-7, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, v: tkl.max(x, 0), lambda x, v: x.amax(0)),
        (lambda x, v: tkl.min(x), lambda x, v: x.amin()),
        (tkl.maximum, torch.maximum),
        (tkl.atan2, torch.atan2),
        (tkl.minimum, torch.minimum),
        (lambda x, v: tkl.clip(x, 0, 1), lambda x, v: x.clamp(0, 1)),
        (lambda x, v: tkl.clip(x, v, v + 1), lambda x, v: x.clamp(v, v + 1)),
        (lambda x, v: torch.relu(x), lambda x, v: x.relu()),
        (lambda x, v: abs(x), lambda x, v: x.abs()),
        (lambda x, v: tkl.prod(x, 1, keepdims=True), lambda x, v: x.prod(1, keepdim=True)),
        (lambda x, v: abs(x) ** v, lambda x, v: x.abs() ** v),
        (lambda x, v: tkl.floor(x) + tkl.round(x) + tkl.sign(v) + x // 2, lambda x, v: 0 * x),
    ],
)
def test_ties_and_flat_functions_follow_pytorch(ours, theirs):
    x = torch.tensor([[0.0, 1, 1, 0], [0, 1, 2, 3], [0, 0, 2, 1]], requires_grad=True)
    v = torch.tensor([0.0, 1, 2, 1], requires_grad=True)
    with tk.gen.DebugLaunchContext():
        got = gradients(lambda *xs: apply(*xs, ours), [x, v])
    assert_close(got, gradients(lambda x, v: theirs(x, v) + 0 * (x + v), [x, v]))


def test_a_detached_tile_keeps_its_values_and_passes_no_gradient(mode):
    def function(x, v):
        straight_through = x + (torch.round(x) - x).detach()
        return straight_through * v * torch.detach(v) + torch.exp(x - torch.max(x).detach())

    x, v = normal((3, 5), 5, dtype=torch.float32)
    assert_close(apply(x, v, function), function(x, v))
    assert_close(gradients(lambda *xs: apply(*xs, function), [x, v]), gradients(function, [x, v]))


class Untracked:
    @torch.no_grad()
    def __call__(self, x):
        return x * 2  # here


def in_a_block(x, v, mode=torch.no_grad):
    with mode():
        doubled = x * 2  # here
    return x * doubled


@pytest.mark.parametrize(
    "function",
    [
        in_a_block,
        lambda x, v: in_a_block(x, v, torch.inference_mode),
        lambda x, v: x * Untracked()(x),
    ],
)
def test_a_tile_from_under_no_grad_is_refused_by_the_backward(function):
    x, v = normal((3, 5), 5)
    assert_close(y := apply(x, v, function), 2 * x * x)
    with pytest.raises(tk.Error, match=r"tkl.stop_gradient.*\n.*test_operations.*\n.*# here"):
        y.sum().backward()


def test_a_grad_mode_that_changes_no_tile_is_allowed():
    def function(x, v):
        with torch.no_grad():
            factor = float(torch.tensor(3.0) * 2)
        return in_a_block(x, v, torch.enable_grad) * factor + v

    x, v = normal((3, 5), 5)
    assert_close(gradients(lambda *xs: apply(*xs, function), [x, v]), gradients(function, [x, v]))


def test_a_maximum_that_cancels_gets_no_cotangent():
    (x,) = arrays((3, 5))
    for name, ties in ("softmax", 0), ("log-sum-exp", 0), ("maxima that do not cancel", 2):
        text, _ = backward_ir(apply, x, x[0], STRUCTURAL[name], x)
        tops = re.findall(r"(%\d+) = reduce max", text)
        tops += [x for top in tops for x in re.findall(rf"(%\d+) = rearrange \S+ {top} ", text)]
        assert sum(bool(re.search(rf"= eq %\d+, {x} ", text)) for x in tops) == ties


def test_a_cotangent_of_zero_hides_an_infinite_slope(mode):
    @tk.gen.kernel(tkl.cdiv(M, 4))
    def normalized(x: tkl.InputBuffer[M, 3], w: tkl.InputBuffer[3, 3], y: tkl.OutputBuffer[M, 3]):
        start = tkl.program_id(0) * 4
        rows = x[start : start + 4]
        units = rows / tkl.sqrt(tkl.sum(rows * rows, 1, keepdims=True))  # NaN in the padding
        y[start : start + 4] = units @ w[:, :] + tkl.where(units > 0, tkl.log(units), 0) * w[0]

    def reference(x, w):
        units = x / x.norm(dim=1, keepdim=True)
        return units @ w + torch.where(units > 0, units, 1).log() * w[0]

    inputs = normal((6, 3), (3, 3), dtype=torch.float32)
    assert_close(gradients(normalized, inputs), gradients(reference, inputs))


def test_a_masked_nan_stays_out_of_a_products_gradient():
    keys = np.float32([[1, 2], [np.nan, np.inf]])

    def scores(x, v):
        return tkl.where(tkl.arange(N) < 1, tkl.broadcast(v, (M,)) @ x.T, 0)

    with tk.gen.DebugLaunchContext():
        found = tk.vjp(apply.bind({M: 2, N: 2}), "v")(keys, keys[0], scores, np.ones_like(keys))
    assert found.tolist() == [2, 4]


def test_a_cotangent_of_zero_still_has_a_derivative():
    """`jvp` differentiates the backward at a cotangent of zeros."""
    (x, v), function = normal((3, 5), 5), lambda x, v: tkl.exp(x @ x.T) @ x * v
    with tk.gen.DebugLaunchContext():
        _, got = torch.autograd.functional.jvp(lambda *xs: apply(*xs, function), (x, v), (x, v))
    _, want = torch.autograd.functional.jvp(lambda x, v: (x @ x.T).exp() @ x * v, (x, v), (x, v))
    assert_close(got, want)


def test_a_sigmoid_is_finite_far_from_zero_and_a_nan_is_not_hidden():
    x, ones = np.float32([[-200, -50, 200]]), np.ones((1, 3), np.float32)
    backward = tk.vjp(apply, wrt="x")
    with tk.gen.DebugLaunchContext():
        assert (abs(backward(x, x[0], lambda x, v: tkl.sigmoid(x), ones)) < 1e-20).all()
        logs = backward(x, x[0], lambda x, v: tkl.log(tkl.sigmoid(x)), ones)
        np.testing.assert_allclose(logs[0, 1:], [1, 0], rtol=1e-6)
        assert np.isnan(backward(x * np.nan, x[0], lambda x, v: tkl.max(x), ones)).all()
