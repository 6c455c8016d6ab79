"""Sorts and selections, by each method that the compiler has for them."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.launching import count_compiles
from tests.numerics.checking import Case, check, random_values, special_values

M, N, T = tkl.sym.M, tkl.sym.N, tkl.DTypeVar("T")


def with_ties(dtype, shape):
    pool = np.concatenate([special_values(dtype), random_values(dtype, 40)])
    return np.random.default_rng(0).choice(pool, shape)


def order_of(line, *, descending):
    """By Python's own sort, which is stable in both directions."""
    keys = [(x != x, x if x == x else 0) for x in line.tolist()]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)


def expected(x, axis, descending, count=None):
    order = np.apply_along_axis(lambda y: order_of(y, descending=descending)[:count], axis, x)
    return np.take_along_axis(x, order, axis), order


@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        (tkl.f32, 100),
        *(
            pytest.param(*x, marks=pytest.mark.thorough)
            for x in [(tkl.f64, 33), (tkl.u32, 64), (tkl.bf16, 9)]
        ),
    ],
    ids=str,
)
def test_sorts_are_stable_along_either_axis(mode, dtype, length):
    x = with_ties(dtype, (3, length))
    (up, _), (_, down), (across, _) = (expected(x, *a) for a in [(1, False), (1, True), (0, True)])
    cases = {
        "sort": Case(tkl.sort, up),
        "argsort": Case(lambda t: tkl.argsort(t, descending=True), down),
        "columns": Case(lambda t: tkl.sort(t, 0, descending=True), across),
    }
    check([x], cases)


@pytest.mark.parametrize(
    ("dtype", "k"),
    [(tkl.f32, 5), pytest.param(tkl.i64, 260, marks=pytest.mark.thorough)],
    ids=str,
)
def test_topk_serves_every_length_with_one_compile(mode, dtype, k, monkeypatch):
    @tk.gen.kernel(1)
    def top(
        x: tkl.InputBuffer[2, N, T],
        values: tkl.OutputBuffer[2, k, T],
        positions: tkl.OutputBuffer[2, k, tkl.i64],
    ):
        values[:], positions[:] = tkl.topk(x[:], k)

    top(with_ties(dtype, (2, 1)))
    compiles = count_compiles(monkeypatch)
    rising = np.arange(1400).reshape(2, -1).astype(dtype.numpy)
    least = np.full((2, 600), special_values(dtype)[~np.isnan(special_values(dtype))].min())
    for x in with_ties(dtype, (2, 1000)), rising, least, with_ties(dtype, (2, 3)):
        values, positions = expected(x, 1, True, k)
        missing = (0, 0), (0, k - positions.shape[1])
        found = top(x)
        np.testing.assert_array_equal(found[0], np.pad(values, missing))
        np.testing.assert_array_equal(found[1], np.pad(positions, missing, constant_values=-1))
    assert not compiles


def test_a_row_of_run_time_length_is_sorted_in_place():
    @tk.gen.thread(M)
    def sort_rows(x: tkl.KernelBuffer[M, N, tkl.i32]):
        i = tkl.program_id(0)
        x[i, :] = tkl.sort(x[i, :])

    x = random_values(tkl.i32, (3, 1024))
    want = np.sort(x)
    sort_rows(x)
    np.testing.assert_array_equal(x, want)


def test_the_debugger_warns_of_padding_that_sorts_first():
    @tk.gen.kernel(1)
    def greatest(x: tkl.InputBuffer[N], y: tkl.OutputBuffer[2]):
        y[:] = tkl.topk(tkl.load(x, (0,), (8,)), 2)[0]

    with tk.gen.DebugLaunchContext():
        assert greatest(np.float32([1, 3, 2])).tolist() == [3, 2]
        with pytest.warns(tk.KernelWarning, match="default padding"):
            greatest(np.float32([-1, -3, 2]))
