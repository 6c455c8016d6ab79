"""Code grows in step with the kernel, however often its values are reused."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl

N = tkl.sym.N

# Each takes `tkl` or `np`, which is how the results are checked.
STEPS = {
    "square": lambda xp, x, n: x * x + x,
    "center": lambda xp, x, n: x - xp.mean(x),
    "normalise": lambda xp, x, n: x / xp.sum(x),
    "symmetrise": lambda xp, x, n: x + x.T,
    "center rows": lambda xp, x, n: xp.max(x, -1, keepdims=True) - x,
    "alternate axes": lambda xp, x, n: x - xp.min(x, n % 2, keepdims=True) + n % 3,
    "shuffle": lambda xp, x, n: x - x[xp.arange(x.shape[0]) * (n + 2) % x.shape[0]],
}


def chain(step, count, dims, dtype=tkl.f32):
    def kernel(x, y):
        value = x[...]
        for n in range(count):
            value = STEPS[step](tkl, value, n)
        y[...] = value

    kernel.__annotations__ = {
        "x": tkl.InputBuffer[(*dims, dtype)],
        "y": tkl.OutputBuffer[(*dims, dtype)],
    }
    return tk.gen.thread(1)(kernel)


def record(kernel, rank, length=24):
    x = np.zeros((length,) * rank, np.float32)
    with tk.gen.TestLaunchContext(run=False) as context:
        kernel(x, x.copy())
    return context.launches[0]


def size(launch):
    return launch.mlir.count(" = ")


@pytest.mark.parametrize(
    ("step", "count", "dims"),
    [
        ("center rows", 5, (N, N)),
        ("center rows", 14, (N, N)),
        ("alternate axes", 14, (N, N)),
        ("shuffle", 14, (N,)),
        ("shuffle", 14, (100_000,)),
    ],
)
def test_a_long_chain_gives_numpys_values(step, count, dims):
    shape = [37 if dim is N else dim for dim in dims]
    expected = x = np.random.default_rng(0).integers(-9, 9, shape, np.int32)
    for n in range(count):
        expected = STEPS[step](np, expected, n)
    y = np.zeros_like(x)
    chain(step, count, dims, tkl.i32)(x, y)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("dims", [(24, 24), (N,), (N, N)], ids=str)
@pytest.mark.parametrize("step", ["square", "center", "normalise", "symmetrise"])
def test_fifty_reuses_stay_small_and_keep_the_workload(step, dims):
    launch = record(chain(step, 50, dims), len(dims))
    assert size(launch) < 50 * 300
    assert not launch.constants


@pytest.mark.parametrize("step", ["center rows", "alternate axes", "shuffle"])
def test_a_chain_that_would_double_at_each_step_is_materialized(step):
    assert not record(chain(step, 2, (N, N)), 2).constants
    launch = record(chain(step, 50, (N, N)), 2)
    assert size(launch) < 50 * 300
    assert launch.constants == {N: 24}


def test_many_slices_of_one_tile_are_not_a_chain():
    @tk.gen.thread(1)
    def taps(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        row, start = x[:] * 2, tkl.program_id(0)
        y[:] = sum(row[start + n : start + n + N] for n in range(100))

    assert not record(taps, 1).constants


@pytest.mark.parametrize(("step", "dims"), [("square", (N,)), ("normalise", (8,))], ids=str)
@pytest.mark.thorough
def test_ten_times_the_operations_give_ten_times_the_code(step, dims):
    short, long = (size(record(chain(step, ops // 2, dims), 1, length=8)) for ops in (200, 2000))
    assert long < 11 * short
