"""Exponentials that cannot overflow are cheaper, and give the same values."""

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.compiler.codegen.cpu.support import AVX2, runnable
from tests.schedules import stages_of

N, T = tkl.sym.N, tkl.DTypeVar("T")

NONPOSITIVE = [
    lambda x: x - tkl.max(x),
    lambda x: x - tkl.max(x, axis=0),
    lambda x: (x - tkl.maximum(x[:, 0], tkl.max(x, axis=1))[:, None]) * 0.5,
    lambda x: abs(x[0, 0]) * (x - tkl.maximum(x, x.T)),
    lambda x: -abs(x),
]
OTHERS = [
    lambda x: x - tkl.max(x, axis=1),
    lambda x: x - tkl.max(x, axis=0)[:, None],
    lambda x: x - tkl.max(x[0]),
    lambda x: x - tkl.min(x),
    lambda x: x - x.T,
    lambda x: x - tkl.minimum(tkl.max(x), 1),
    lambda x: x - tkl.to_dtype(tkl.max(x), tkl.i8),
    lambda x: (x - tkl.max(x)) * -1,
    lambda x: (x - tkl.max(x)) * -x[1, 1],
    lambda x: tkl.max(x) - x,
]


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.thorough)]
)
def test_only_an_argument_that_cannot_be_positive_is_taken_to_be(dtype):
    arguments = NONPOSITIVE + OTHERS

    @tk.gen.kernel(1)
    def powers(x: tkl.InputBuffer[8, 8, T], y: tkl.OutputBuffer[len(arguments), 8, 8]):
        tile = x[:, :]
        for n, argument in enumerate(arguments):
            y[n] = tkl.exp2(argument(tile))

    x = (np.arange(8) % 2 * 2 + 4 + 256 * np.arange(8)[:, None]).astype(dtype)
    with tk.gen.DebugLaunchContext():
        expected = powers(x)
    with runnable(AVX2):
        np.testing.assert_array_equal(powers(x), expected)
    plan = stages_of(powers, x, target=AVX2)["plan.txt"]
    assert (plan.count("exp2_nonpositive("), plan.count("exp2(")) == (len(NONPOSITIVE), len(OTHERS))


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.thorough)]
)
def test_the_cheaper_exponentials_have_the_same_bits(dtype):
    @tk.gen.kernel(1)
    def powers(x: tkl.InputBuffer[N, T], y: tkl.OutputBuffer[2, 2, N, T]):
        for n, function in enumerate([tkl.exp, tkl.exp2]):
            y[0, n], y[1, n] = function(-abs(x[:])), function(x[:])

    info = np.finfo(dtype)
    edges = [0, info.tiny, info.max, np.inf, np.nan]
    x = -np.concatenate([np.linspace(0, 1.1 * info.maxexp, 100_001), edges]).astype(dtype)
    x = np.concatenate([x, -np.arange(0, info.maxexp + 3, 0.5, dtype)])
    with runnable(AVX2):
        cheaper, general = powers(x)
    np.testing.assert_array_equal(cheaper, general)
    assert "exp_nonpositive(" in stages_of(powers, x, target=AVX2)["plan.txt"]
