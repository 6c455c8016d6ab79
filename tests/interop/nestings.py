"""Random nestings of PyTorch's transforms around a kernel, checked against plain PyTorch.

Each transform takes a function of two vectors and gives another, so any can go around any other.
`python -m tests.interop.nestings FIRST COUNT` checks a range of seeds.
"""

import collections
import functools
import random
import sys
import warnings

import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from tests.kernels import references

N = tkl.sym.N
Input, Output = tkl.InputBuffer[N, tkl.f64], tkl.OutputBuffer[N, tkl.f64]


@tk.gen.kernel(1)
def product(a: Input, b: Input, y: Output):
    y[:] = a[:] * b[:]


@product.register_backward
def product_backward(inputs, outputs, grads):
    """It trusts `requires_grad`, as the docs say that it may."""
    (a, b), (grad,) = inputs, grads
    return (
        product(grad, b) if a.requires_grad else None,
        product(grad, a) if b.requires_grad else None,
    )


@tk.gen.kernel(1)
def growth(x: Input, rate: tkl.f64, y: Output, doubled: Output):
    y[:] = tkl.exp(x[:] * rate)
    doubled[:] = 2 * x[:]


@growth.register_backward
def growth_backward(inputs, outputs, grads):
    (x, rate), inner = inputs, product(grads[0], outputs[0])
    return (
        inner * rate + 2 * grads[1] if x.requires_grad else None,
        (inner * x).sum() if rate.requires_grad else None,
    )


@tk.gen.kernel(1)
def wave(a: Input, b: Input, height: tkl.f64, y: Output):
    y[:] = tkl.cumsum(tkl.sin(a[:] * b[:])) * height


@tk.gen.thread(1)
def product_into(a: Input, b: Input, y: Output):
    y[:] = a[:] * b[:]


def written(x, w):
    y = (x + w).detach()  # batched wherever either is
    product_into(x, w, y)
    return y


def outer(x):
    return x[:, None] * x.cos()


# Each is ours, and the same in plain PyTorch.
SUBJECTS = {
    "product": (lambda x, w: product(x, w), lambda x, w: x * w),
    "scalar": (
        lambda x, w: torch.sub(*growth(x, w.sum())),
        lambda x, w: (x * w.sum()).exp() - 2 * x,
    ),
    "matmul": (lambda x, w: kernels.matmul(x, outer(w)), lambda x, w: x @ outer(w)),
    "written": (written, lambda x, w: x * w),
}


def square(x):
    return outer(x) + x.flip(0)


def of_library(call):
    return functools.partial(call, kernels), functools.partial(call, references)


LIBRARY = {
    "add": lambda lib, x, w: lib.add(x, w),
    "swiglu": lambda lib, x, w: lib.swiglu(x, w),
    "softmax": lambda lib, x, w: lib.softmax(square(x) * w)[0],
    "layernorm": lambda lib, x, w: lib.layernorm(square(x), w, w.cos(), 0.5)[0],
    "add_rmsnorm": lambda lib, x, w: torch.mul(*lib.add_rmsnorm(x, w, w.cos())),
    "cross_entropy": lambda lib, x, w: lib.cross_entropy(square(x) * w, torch.arange(2)).double(),
    "stencil": lambda lib, x, w: lib.stencil(square(x) * w)[0],
    "transpose": lambda lib, x, w: lib.transpose(square(x) * w)[0],
    "sum": lambda lib, x, w: lib.sum(x * w) * x,
    "fused matmul": lambda lib, x, w: lib.matmul(x, square(w), w, scales=x.cos(), gelu=True),
    "attention": lambda lib, x, w: lib.attention(square(x), square(w), outer(w), causal=True)[1],
}
GIVE_F32 = {"sum", "cross_entropy"}  # whatever they are given
QUICK = tuple(SUBJECTS)
SUBJECTS["derived"] = (
    lambda x, w: wave(x, w, w.sum()),
    lambda x, w: (x * w).sin().cumsum(0) * w.sum(),
)
SUBJECTS |= {name: of_library(call) for name, call in LIBRARY.items()}


def batch(x, dim=0):
    return torch.stack([x, x.cos()], dim)


def mixed(rows):
    return rows[0] - 0.5 * rows[1].sin()


def loss(f):
    return lambda x, w: f(x, w).sin().sum()


def by_autograd(f):
    def gradient(x, w):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(loss(f)(x, w), x, create_graph=True)[0]

    return gradient


def by_duals(f):
    def tangent(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(x, forward_ad.make_dual(w, x.cos()))).tangent

    return tangent


def compiled(f, backend):
    return torch.compile(lambda x, w: f(x, w), backend=backend)


TRANSFORMS = {
    "vmap x": lambda f: lambda x, w: mixed(torch.vmap(f, (0, None))(batch(x), w)),
    "vmap w": lambda f: lambda x, w: mixed(torch.vmap(lambda w: f(x, w), 1)(batch(w, 1))),
    "vmap both": lambda f: lambda x, w: mixed(torch.vmap(f, (1, 0))(batch(x, 1), batch(w))),
    "grad x": lambda f: func.grad(loss(f)),
    "grad w": lambda f: lambda x, w: func.grad(lambda w: loss(f)(x, w))(w),
    "grad both": lambda f: lambda x, w: mixed(func.grad(loss(f), (0, 1))(x, w)),
    "vjp": lambda f: lambda x, w: mixed(func.vjp(f, x, w)[1](x.cos())),
    "jacrev": lambda f: lambda x, w: mixed(func.jacrev(f, 1)(x, w)),
    "autograd": by_autograd,
    "jacobian": lambda f: (
        lambda x, w: mixed(jacobian(lambda x: f(x, w), x, create_graph=True, vectorize=True))
    ),
    "checkpoint": lambda f: lambda x, w: checkpoint(f, x, w, use_reentrant=False),
    "reentrant": lambda f: lambda x, w: checkpoint(f, x, w, use_reentrant=True),
    "functionalize": lambda f: lambda x, w: func.functionalize(f)(x, w),
    "jvp": lambda f: lambda x, w: func.jvp(lambda x: f(x, w), (x,), (w.cos(),))[1],
    "jacfwd": lambda f: lambda x, w: mixed(func.jacfwd(f, 1)(x, w)),
    "duals": by_duals,
    "compile": lambda f: compiled(f, "aot_eager"),
    "inductor": lambda f: compiled(f, "inductor"),
}
FORWARD = {"jvp", "jacfwd", "duals"}
REVERSE = {"grad x", "grad w", "grad both", "vjp", "jacrev", "autograd", "jacobian"}
COMPILERS = {"compile", "inductor"}


def generate(seed, compilers=("compile",), subjects=tuple(SUBJECTS)):
    """A subject, its transforms from the inside out, and which inputs require grad."""
    rng = random.Random(seed)
    names = [name for name in TRANSFORMS if name not in COMPILERS]
    # PyTorch refuses most nestings of the others, and we refuse forward mode.
    weights = [3 if name.startswith(("vmap", "grad", "vjp", "jacrev")) else 1 for name in names]
    nesting = rng.choices(names, weights, k=rng.randint(1, 3))
    if compilers and rng.random() < 0.5:
        place = rng.choice([len(nesting), rng.randint(0, len(nesting))])
        nesting.insert(place, rng.choice(compilers))
    return rng.choice(subjects), nesting, (rng.random() < 0.7, rng.random() < 0.5)


def run(function, nesting, wanted):
    """The result, and each input's gradient."""
    for name in nesting:
        function = TRANSFORMS[name](function)
    if COMPILERS.intersection(nesting):
        torch.compiler.reset()
    values = zip(([0.3, -0.8], [0.9, -0.4]), wanted, strict=True)
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=flag) for x, flag in values]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        y = function(*inputs)
        if y.requires_grad:
            y.sin().sum().backward()
    return y.detach(), *(torch.zeros_like(x) if x.grad is None else x.grad for x in inputs)


def reasons_to_refuse(subject, nesting, wanted):
    if FORWARD.intersection(nesting):
        yield "has a forward-mode tangent"
    if subject == "written" and (any(wanted) or REVERSE.intersection(nesting)):
        yield "requires grad, but `product_into` writes"
    if subject == "written" and "functionalize" in nesting:
        yield "custom (non-ATen) operator"  # PyTorch takes none that mutates


def check(subject, nesting, wanted):
    """Gives "equal", "refused", or "unsupported" if PyTorch cannot nest its own operators so."""
    ours, plain = SUBJECTS[subject]
    try:
        want = run(plain, nesting, wanted)
        # A compiler of PyTorch's can itself lose a tangent or a second gradient.
        assert_close(want, run(plain, [x for x in nesting if x not in COMPILERS], wanted))
    except Exception:
        return "unsupported"
    try:
        got = run(ours, nesting, wanted)
    except (tk.Error, RuntimeError) as error:  # `torch.compile` wraps our error in its own
        if any(reason in str(error) for reason in reasons_to_refuse(subject, nesting, wanted)):
            return "refused"
        raise
    tolerance = 1e-5 if subject in GIVE_F32 else 1e-9
    assert_close(got, want, rtol=tolerance, atol=tolerance)
    return "equal"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    outcomes = collections.Counter()
    for seed in range(first, first + count):
        try:
            outcomes[check(*generate(seed))] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(seed, generate(seed), repr(error)[:200], flush=True)
    print(dict(outcomes))
