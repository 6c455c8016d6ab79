"""Scalar loops give what Python gives, whether or not their dependences let them be vectorised."""

import math

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.fuzz.guarded import Guarded
from tests.schedules import schedule_of, stages_of

N = tkl.sym.N


def stencil(x, y, n, k):
    for j in range(1, n - 1):
        y[0, j] = x[j - 1] + 2 * x[j + 1]


def running_totals(x, y, n, k):
    total, most = 0.0, -math.inf
    for j in range(n - 1, -1, -1):
        if x[j] > 2:
            total -= x[j] * x[j]
        most = max(most, x[j])
        y[1, 0] += x[j]
    y[0, 0], y[0, 1] = total, most


def first_least(x, y, n, k):
    least, where = math.inf, -1
    for j in range(n):
        value = (x[j] - 3) * (x[j] - 5) if x[j] != 0 else x[j] * math.inf
        if value < least:
            least, where = value, j
    y[0, 0], y[0, 1] = least, where


def swaps(x, y, n, k):
    for j in range(n):
        y[0, j], y[1, j] = y[1, j] + x[j], y[0, j]


def shifted_by_a_parameter(x, y, n, k):
    """A shift forward is a recurrence, unless it is as long as the loop."""
    for j in range(n // 3):
        y[0, j + n // 3] = y[0, j + n // 3 - k] + 1


def overwrites_what_all_read(x, y, n, k):
    for j in range(n):
        y[0, j] = y[0, abs(k)] - y[1, j]


def outer_loop(x, y, n, k):
    for j in range(n - 4):
        total = 0.0
        for i in range(abs(k) % 4):
            total = 2 * total + x[i + j]
        y[0, j] = total


def recurrence(x, y, n, k):
    for j in range(1, n):
        y[0, j] = y[0, j - 1] + x[j]


def prefix_sums(x, y, n, k):
    total = 0.0
    for j in range(n):
        total += x[j]
        y[0, j] = total


def repeated_targets(x, y, n, k):
    for j in range(n):
        y[0, j // 2] = x[j]


VECTORIZED = (
    stencil, running_totals, first_least, swaps, shifted_by_a_parameter, overwrites_what_all_read,
    outer_loop,
)  # fmt: skip


def as_kernel(body):
    @tk.gen.thread(1)
    def kernel(x: tkl.InputBuffer[N, tkl.f64], y: tkl.KernelBuffer[2, N, tkl.f64], k: tkl.i64):
        body(x, y, N, k)

    return kernel


@pytest.mark.parametrize("body", [*VECTORIZED, recurrence, prefix_sums, repeated_targets])
@np.errstate(invalid="ignore")
def test_a_loop_gives_what_python_gives(body):
    kernel, rng = as_kernel(body), np.random.default_rng(0)
    for n, k in (3, 1), (900, 0), (900, 1), (901, -7), (900, 299), (900, 300), (130, 43):
        x, want = rng.integers(0, 9, n) * 1.0, rng.integers(0, 9, (2, n)) * 1.0
        guarded = [Guarded(array, at_end=True) for array in (x, want)]
        kernel(*(array.array for array in guarded), k)
        body(x, want, n, k)
        np.testing.assert_array_equal(guarded[1].array, want, err_msg=f"{n=}, {k=}")
    schedule = schedule_of(kernel, x, want, k, target="cpu:x86-64-v4")
    assert ("vectorised" in schedule) == (body in VECTORIZED)


def test_a_scalar_loop_drops_its_bounds_checks_only_if_they_all_hold():
    @tk.gen.thread(1)
    def shifted_sums(x: tkl.InputBuffer[N, tkl.i64], y: tkl.KernelBuffer[N, tkl.i64], k: tkl.i64):
        total = 0
        for j in range(0, N - 2, 2):
            total += x[j + k]
            y[j - k] = total

    x = np.arange(1, 21)
    for k in 0, 1, 3, 4, -1, -4, 2**63 - 5:
        want, total = np.zeros(20, np.int64), 0
        for j in range(0, 18, 2):
            total += x[j + k] if 0 <= j + k < 20 else 0
            want[max(j - k, 0) : max(j - k + 1, 0)] = total
        guarded = [Guarded(array, at_end=k > 0) for array in (x, 0 * x)]
        shifted_sums(*(array.array for array in guarded), k)
        np.testing.assert_array_equal(guarded[1].array, want, err_msg=f"{k=}")
    assert "2 guards tested before it" in schedule_of(shifted_sums, x, want, 0)


def test_a_row_that_is_updated_from_another_compiles_once():
    @tk.gen.thread(1)
    def shorten(d: tkl.KernelBuffer[N, N, tkl.i32], k: tkl.i64):
        for i in range(N):
            d[i, :] = tkl.minimum(d[i, :], d[i, k] + d[k, :])

    d = np.random.default_rng(0).integers(1, 99, (37, 37), np.int32)
    want = np.minimum(d, d[:, 5:6] + d[5])
    with tk.gen.TestLaunchContext() as context:
        shorten(d, 5)
    np.testing.assert_array_equal(d, want)
    assert context.launches[0].constants == {}


def test_the_choice_between_a_loops_two_forms_is_made_outside_the_loop_round_it():
    @tk.gen.thread(1)
    def butterflies(x: tkl.KernelBuffer[N], half: tkl.index, last: tkl.OutputBuffer[1]):
        total = 0.0
        for first in range(0, N, 2 * half):
            for j in range(half):
                a, b = first + j, first + j + half
                x[a], x[b] = x[a] + x[b], x[a] - x[b]
            total = 2 * x[first] - total
        last[0] = total

    for half in 1, 128:
        x, last = np.arange(512, dtype=np.float32) % 7, np.zeros(1, np.float32)
        a, b = x.reshape(-1, 2, half).swapaxes(0, 1).copy()
        butterflies(x, half, last)
        np.testing.assert_array_equal(x, np.stack([a + b, a - b], 1).ravel())
        assert last[0] == 2 * ((a + b)[-1::-2, 0].sum() - (a + b)[-2::-2, 0].sum())
    plan = stages_of(butterflies, x, half, last)["plan.txt"]
    assert "\n  if %" in plan and "\n  for %" not in plan
