"""Every function's values and gradients, at ragged lengths, large means and infinities."""

import functools
import itertools
import math

import pytest
import torch

from shark_tk import kernels
from tests.kernels import references
from tests.kernels.comparing import SMALL, TOLERANCE, assert_agree, evaluate, exactly, operands

pytestmark = pytest.mark.parametrize("name", SMALL)


def check(call, inputs):
    """Where a cancellation magnifies f32's rounding, PyTorch's own error in f32 sets the bound."""
    ours, theirs = (evaluate(functools.partial(call, x), inputs) for x in (kernels, references))
    for got, peer, want in zip(ours, theirs, exactly(call, inputs), strict=True):
        bound = max(TOLERANCE[torch.float32] * want.abs().max(), 4 * (peer - want).abs().max())
        assert got.shape == want.shape
        assert (got - want).abs().max() <= bound


@pytest.mark.thorough
def test_ragged_lengths(name):
    call, shapes = SMALL[name]
    for rows, length, columns in (2, 7, 2), (17, 33, 15), (63, 127, 65), (65, 257, 129):
        sizes = {3: rows, 19: length, 5: columns}
        resized = [[sizes.get(size, size) for size in shape] for shape in shapes]
        check(call, references.normal(torch.float32, *resized))


def test_a_large_mean_in_each_operand(name):
    call, shapes = SMALL[name]
    for position, mean in itertools.product(range(len(shapes)), [300.1, -30000.1]):
        inputs = operands(name)
        inputs[position] += mean
        check(call, inputs)


def test_an_infinity_in_each_operand(name):
    """It spoils what it spoils in PyTorch and no more, though one may give NaN for an infinity."""
    call, shapes = SMALL[name]
    for position, index, value in itertools.product(
        range(len(shapes)), [0, -1], [math.inf, -math.inf]
    ):
        inputs = operands(name)
        inputs[position].view(-1)[index] = value
        results = evaluate(functools.partial(call, kernels), inputs), exactly(call, inputs)
        assert_agree(*([y.where(y.isfinite(), math.nan) for y in ys] for ys in results))
