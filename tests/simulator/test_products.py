"""Products on NVIDIA's tensor cores, and the pipelines that feed them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from shark_tk.lang import InputBuffer, OutputBuffer
from tests.devices import GPU
from tests.launching import K, M, N, T
from tests.schedules import schedule_of

pytestmark = pytest.mark.skipif(GPU != "cuda", reason="it is about NVIDIA's instructions")
U, SIDE = tkl.DTypeVar("U"), 64
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _on_the_device(simulator):
    with tk.gen.LaunchContext(device="cuda"):
        yield


@tk.gen.thread(tkl.cdiv(M, SIDE), tkl.cdiv(N, SIDE))
def product(
    a: InputBuffer[M, K, T],
    b: InputBuffer[K, N, T] | None,
    turned: InputBuffer[N, K, T] | None,
    c: OutputBuffer[M, N, U],
):
    m, n, total = tkl.program_id(0) * SIDE, tkl.program_id(1) * SIDE, 0
    for k in range(0, K, 32):
        depth, columns = tkl.s_[k : k + 32], tkl.s_[n : n + SIDE]
        total += a[m : m + SIDE, depth] @ (
            turned[columns, depth].T if b is None else b[depth, columns]
        )
    c[m : m + SIDE, n : n + SIDE] = total


@pytest.mark.parametrize(
    ("dtype", "result", "is_transposed"),
    [
        (np.float16, np.float16, False),
        (np.int8, np.int32, False),
        pytest.param(ml_dtypes.bfloat16, np.float32, True, marks=pytest.mark.thorough),
        pytest.param(np.float32, np.float32, True, marks=pytest.mark.thorough),
        pytest.param(np.uint8, np.int32, True, marks=pytest.mark.thorough),
    ],
)
def test_any_depth_and_alignment(simulator, dtype, result, is_transposed):
    for m, k, n in [(70, 0, 8), (64, 32, 64), (70, 48, 80), (16, 208, 72), (67, 101, 65)]:
        a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in [(m, k), (k, n)])
        if dtype in (np.int8, np.uint8):
            a, b = a * 31, b * 29
        c = np.ones((m, n), result)
        with simulator.counting() as counts:
            product(a, *((None, b.T.copy()) if is_transposed else (b, None)), c)
        assert_array_equal(c, a.astype(np.int64) @ b.astype(np.int64))
        assert bool(counts.matrix_instructions) == (k > 0 and dtype is not np.float32)
        assert counts.async_copies or k % 16 or not k


def test_integer_sums_wrap():
    @tk.gen.kernel(1)
    def near_the_top(a: InputBuffer[32, 32, tkl.i8], c: OutputBuffer[32, 32, tkl.i32]):
        c[:, :] = tkl.dot(a[:, :], a[:, :], tkl.constant((32, 32), tkl.i32, 2**31 - 1))

    a = np.ones((32, 32), np.int8)
    assert_array_equal(near_the_top(a), -(2**31) + 31)
    assert "mma.sync on bytes" in schedule_of(near_the_top, a, target="cuda:sm_80")


def test_tensor_cores_can_be_turned_off(simulator):
    a, c = rng.integers(-4, 5, (64, 64)).astype(np.float16), np.ones((64, 64), np.float16)
    with simulator.counting() as counts, tk.gen.LaunchContext(tensor_cores=False):
        product(a, a, None, c)
    assert_array_equal(c, a @ a)
    assert counts.launches and not counts.matrix_instructions


def test_a_backward_keeps_the_choice_of_its_forward(simulator):
    a = torch.ones(64, 64, dtype=torch.float16, requires_grad=True)
    with tk.gen.LaunchContext(tensor_cores=False):
        c = kernels.matmul(a, a.detach())
    with simulator.counting() as counts:
        c.backward(torch.ones_like(c))
    assert_array_equal(a.grad, 64)
    assert counts.launches and not counts.matrix_instructions


def test_a_tile_may_use_more_than_48_kib_of_shared_memory():
    @tk.gen.kernel(1)
    def flip(x: InputBuffer[32768], y: OutputBuffer[32768]):
        y[:] = tkl.cumsum(x[:])[::-1]

    x = rng.integers(0, 3, 32768).astype(np.float32)
    assert_array_equal(flip(x), x.cumsum()[::-1])
    assert "f32[32768] in shared memory" in schedule_of(flip, x, target="cuda:sm_80")


@pytest.mark.parametrize("length", [1, 127, 128, 136, 513, 1000, 16385])
def test_a_row_that_fits_in_registers_is_read_once(simulator, length):
    x = rng.standard_normal((1, length)).astype(np.float32) - 100
    with simulator.counting() as counts:
        y = kernels.softmax(x)
    weights = np.exp(x.astype(np.float64) + 100)
    assert_allclose(y, weights / weights.sum(), rtol=2e-6)
    if length % 8 == 0:
        assert counts.sectors == 2 * x.nbytes // 32


@pytest.mark.parametrize("width", [2, 24], ids=["redundant threads", "threads past the edge"])
def test_idle_threads_do_not_read_a_tile_that_is_updated_in_place(width):
    @tk.gen.kernel(1)
    def count(x: InputBuffer[5, width], steps: tkl.index, y: OutputBuffer[5, width]):
        tile = x[:, :]
        for _ in range(steps):
            tile = tile + tile[4, 1]
        y[:, :] = tile

    x = rng.integers(0, 3, (5, width)).astype(np.float32)
    assert_array_equal(count(x, 3), x + 7 * x[4, 1])


def test_idle_threads_do_not_read_an_accumulator_in_shared_memory():
    @tk.gen.kernel(1)
    def grow(a: InputBuffer[9, 128], b: InputBuffer[128, 3], n: tkl.index, y: OutputBuffer[9, 3]):
        total = b[0:9, :]
        for i in range(n):
            y[0, :] = total[i, :]
            total = tkl.dot(a[:, :], b[:, :], total)
        y[:, :] = total

    a, b = (rng.integers(0, 3, shape).astype(np.float32) for shape in ((9, 128), (128, 3)))
    assert_array_equal(grow(a, b, 3), b[:9] + 3 * a @ b)


def test_a_loop_that_ends_with_a_masked_store_keeps_its_threads_together():
    """The long row gives the workgroup a thread for each element of the tile."""

    @tk.gen.kernel(1)
    def shift(x: InputBuffer[N], start: tkl.index, y: OutputBuffer[2, 65], z: OutputBuffer[N]):
        offset, tile, step = 0.0, tkl.load(x, (0,), (65,)), start % 2
        while step < 4:
            step += 1
            y[0, :] = tile + tkl.max(tile)
            offset, tile = 1.0, tile[step : step + 65] + offset
        y[1, :], z[:] = tile, x[:] * offset

    x = rng.integers(0, 9, 1000).astype(np.float32)
    expected = x[:65]
    for step in range(1, 5):
        last, expected = expected, np.pad(expected[step:], (0, step)) + (step > 1)
    assert_array_equal(shift(x, 0)[0], [last + last.max(), expected])
