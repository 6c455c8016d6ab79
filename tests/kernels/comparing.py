"""Compares a call of the library, and its gradients, with PyTorch's in f64."""

import contextlib

import torch
from torch.testing import assert_close

from shark_tk import kernels
from tests.kernels import references
from tests.kernels.cases import with_gradients

# Of the largest element. A narrow backward reads what the forward has rounded, and rounds again.
TOLERANCE = {torch.float64: 1e-14, torch.float32: 4e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def leaves(tensors):
    return [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]


def evaluate(function, inputs, context=None):
    """The outputs, and then the gradient of each float input."""
    inputs = leaves(inputs)
    with context or contextlib.nullcontext():
        result = function(*inputs)
    outputs, gradients = with_gradients(result, [x for x in inputs if x.requires_grad])
    assert [x.dtype for x in gradients] == [x.dtype for x in inputs if x.requires_grad]
    return [x.detach() for x in outputs + gradients]


def exactly(call, inputs):
    doubled = [x.double() if x.is_floating_point() else x for x in inputs]
    return evaluate(lambda *xs: call(references, *xs), doubled)


def assert_agree(results, exact, *, limited_by=torch.float64, by_row=False):
    """Infinities and NaN must be where they are in f64, once that is rounded to our dtype.

    `limited_by` is a dtype that the results have passed through. With `by_row` the tolerance is
    of each row's largest element, so that a huge row hides no error in another.
    """
    for n, (got, want) in enumerate(zip(results, exact, strict=True)):
        rounded = want.to(got.dtype).double()
        want = torch.where(rounded.isinf(), rounded, want)
        sizes = torch.cat([want.nan_to_num(0, 0, 0).abs().flatten(), want.new_zeros(1)])
        size = sizes[:-1].view_as(want).amax(-1, keepdim=True) if by_row else sizes.max()
        tolerance = max(TOLERANCE[got.dtype], TOLERANCE[limited_by])
        # Subnormals are flushed.
        allowed = tolerance * size + torch.finfo(got.dtype).smallest_normal
        assert_close(
            got.double() / allowed.clamp(min=1e-300),
            want / allowed.clamp(min=1e-300),
            rtol=0,
            atol=1,
            equal_nan=True,
            msg=lambda text, n=n: f"Result {n}, in units of the tolerance: {text}",
        )


def compare(call, *inputs, **options):
    """`call` takes the library or the references, and then the inputs. Returns our results."""
    results = evaluate(lambda *xs: call(kernels, *xs), inputs)
    assert_agree(results, exactly(call, inputs), **options)
    return results


def function(name, **options):
    return lambda library, *inputs: getattr(library, name)(*inputs, **options)


def _scaled_product(library, a, b, bias, scales):
    return library.matmul(a, b, bias, scales=scales, gelu=True)


def _rope(library, x, cos, sin):
    return library.rope(torch.cat([x, x.flip(-2)], -1), cos, sin)


def _loss(library, logits):
    rows, classes = logits.shape
    labels = torch.arange(4, rows + 4) % classes
    return library.cross_entropy(logits, labels.where(torch.arange(rows) != 1, -100))


# Each function, and the shapes of its float operands. No size is a multiple of a vector's.
SMALL = {
    "add": (function("add"), [(3, 19), (3, 19)]),
    "swiglu": (function("swiglu"), [(3, 19), (3, 19)]),
    "sum": (function("sum"), [(3, 19)]),
    "stencil": (function("stencil", centre=0.1, neighbour=0.3), [(3, 19)]),
    "transpose": (function("transpose"), [(3, 19)]),
    "softmax": (function("softmax"), [(3, 19)]),
    "cross_entropy": (_loss, [(3, 19)]),
    "layernorm": (function("layernorm"), [(3, 19), (19,), (19,)]),
    "add_rmsnorm": (function("add_rmsnorm"), [(3, 19), (3, 19), (19,)]),
    "rmsnorm": (function("rmsnorm"), [(3, 19), (19,)]),
    "rope": (_rope, [(3, 19), (19,), (19,)]),
    "matmul": (function("matmul"), [(3, 19), (19, 5)]),
    "matmul transposed": (function("matmul", transpose_b=True), [(3, 19), (5, 19), (5,)]),
    "matmul fused": (_scaled_product, [(3, 19), (19, 5), (5,), (5,)]),
    "attention": (function("attention", scale=0.3), [(1, 9, 24), (1, 5, 24), (1, 5, 24)]),
    "attention decoding": (function("attention", scale=0.3), [(2, 3, 24), (1, 5, 24), (1, 5, 24)]),
}


def operands(name, dtypes=None):
    shapes = SMALL[name][1]
    values = references.normal(torch.float64, *shapes)
    return [x.to(y) for x, y in zip(values, dtypes or [torch.float32] * len(shapes), strict=True)]
