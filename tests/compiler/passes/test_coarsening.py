"""Programs of scalars run side by side, and give what they would one at a time."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.schedules import schedule_of, vectorizing_always

M, N, S = tkl.sym.M, tkl.sym.N, tkl.sym.S


@tk.gen.thread(M, N)
def update(
    x: tkl.KernelBuffer[M, N, tkl.i32],
    bias: tkl.InputBuffer[M, tkl.i32],
    old: tkl.OutputBuffer[N, M, tkl.i32],
):
    i, j = tkl.program_id(0), tkl.program_id(1)
    value = x[i, j]
    if value % 3 == 0:
        x[i, j] = value + bias[i]
        if value < 0:
            return
        scale = 2
    else:
        scale = x[i, j] // 2
    x[i, j] = x[i, j] * scale
    old[j, i] = value


@pytest.mark.parametrize("shape", [(3, 2500), (1, 1), (70, 3), (2, 0)], ids=str)
def test_branches_and_updates_in_place(shape):
    rng = np.random.default_rng(0)
    start, bias = rng.integers(-50, 50, shape, np.int32), rng.integers(0, 9, shape[0], np.int32)
    x, old = start.copy(), np.full(shape[::-1], 99, np.int32)
    with tk.gen.TestLaunchContext() as context:
        update(x, bias, old)
    is_multiple = start % 3 == 0
    has_left, biased = is_multiple & (start < 0), start + bias[:, None]
    want = np.where(has_left, biased, np.where(is_multiple, biased * 2, start * (start // 2)))
    np.testing.assert_array_equal(x, want)
    np.testing.assert_array_equal(old.T, np.where(has_left, 99, start))
    assert context.launches[0].grid == shape
    assert "vector.load" in context.launches[0].mlir


@tk.gen.thread(S)
def mark(steps: S, out: tkl.KernelBuffer[N, tkl.index], last: tkl.KernelBuffer[1, tkl.index]):
    i = tkl.program_id(0)
    out[2 * i + 1] = i + tkl.num_programs(0)
    if i >= steps - 1:
        last[0] = i


@pytest.mark.parametrize("steps", [1, 5, 1025])
def test_no_program_runs_beyond_the_grid(steps):
    out, last, want = np.full(5000, -1), np.full(1, -1), np.full(5000, -1)
    mark(steps, out, last)
    want[1 : 2 * steps : 2] = np.arange(steps) + steps
    np.testing.assert_array_equal(out, want)
    assert last[0] == steps - 1


def steps_to_one(n, limit):
    steps = 0
    for _ in range(limit):
        if n == 1:
            break
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def divergent(x, y, i):
    if x[i] % 7 == 0:
        return
    total = steps_to_one(x[i], 40 + x[i] % 9)
    if x[i] > 50:
        for j in range(x[i] % 5, 9, 2):
            total = total * 3 + j
    y[i] = total


@vectorizing_always()
def test_programs_with_divergent_loops():
    @tk.gen.thread(N)
    def kernel(x: tkl.InputBuffer[N, tkl.i32], y: tkl.KernelBuffer[N, tkl.i64]):
        divergent(x, y, tkl.program_id(0))

    for count in 5, 1001:
        x = np.random.default_rng(0).integers(1, 100, count, np.int32)
        y, want = np.full((2, count), -1)
        kernel(x, y)
        for i in range(count):
            divergent(x, want, i)
        np.testing.assert_array_equal(y, want)
    assert "side by side, at the sizes" in schedule_of(kernel, x, y)


@tk.gen.kernel(N)
def nearest_by_tiles(
    points: tkl.InputBuffer[N, S], centres: tkl.InputBuffer[M, S], out: tkl.OutputBuffer[N, tkl.i64]
):
    i = tkl.program_id(0)
    out[i] = tkl.argmin(tkl.sum((centres[:, :] - points[i, :]) ** 2, axis=1))


@tk.gen.kernel(N)
def nearest_by_loops(
    points: tkl.InputBuffer[N, S], centres: tkl.InputBuffer[M, S], out: tkl.OutputBuffer[N, tkl.i64]
):
    i, least, chosen = tkl.program_id(0), np.inf, 0
    for k in range(M):
        square = 0.0
        for d in range(S):
            square += (centres[k, d] - points[i, d]) ** 2
        if square < least:
            least, chosen = square, k
    out[i] = chosen


@pytest.mark.parametrize("kernel", [nearest_by_tiles, nearest_by_loops], ids=["tiles", "loops"])
def test_each_size_takes_a_form_that_gives_the_same(kernel):
    rng = np.random.default_rng(0)
    for points, centres, dims in (2100, 16, 3), (2100, 5, 70), (9, 300, 2), (2100, 3, 0):
        a, b = (rng.integers(0, 9, (n, dims)).astype(np.float32) for n in (points, centres))
        np.testing.assert_array_equal(kernel(a, b), ((a[:, None] - b) ** 2).sum(2).argmin(1))
    assert "side by side" in schedule_of(kernel, a, b, target="cpu:x86-64-v3")


@vectorizing_always()
def test_an_arm_that_no_lane_takes_is_skipped():
    """Run for every group of lanes, this sum would take minutes."""

    @tk.gen.kernel(N)
    def kernel(x: tkl.InputBuffer[N, tkl.i8], y: tkl.OutputBuffer[N, tkl.i64]):
        i = tkl.program_id(0)
        y[i] = tkl.sum(x[:]) if i == 5 else -1

    x = np.ones(8_000_000, np.int8)
    np.testing.assert_array_equal(kernel(x), np.where(np.arange(len(x)) == 5, len(x), -1))
    assert "side by side" in schedule_of(kernel, x)
