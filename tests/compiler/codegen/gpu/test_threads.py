"""Values on a GPU, wherever elements pass between the threads of a workgroup."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from examples import attention, matmul
from shark_tk.compiler.codegen.gpu import barriers
from shark_tk.lang import InputBuffer, KernelBuffer, OutputBuffer
from tests.devices import vulkan_device
from tests.launching import K, M, N, copy, ramp
from tests.schedules import schedule_of

pytestmark = pytest.mark.usefixtures("gpu")


def whole_numbers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def reversing_kernel():
    """Every step reads what other threads wrote: through an array, and through shared memory."""

    @tk.gen.thread(M)
    def reverse(x: KernelBuffer[M, 600, tkl.i32], y: KernelBuffer[M, 600, tkl.i32], iterations: K):
        i = tkl.program_id(0)
        carried = x[i, :]
        for _ in range(K):
            y[i, :] = x[i, ::-1] + 1
            x[i, :] = y[i, :] + y[i, 599]
            carried = carried[::-1] + carried[7]
        y[i, :] = carried

    return reverse


def check_reversing(kernel):
    x, y = whole_numbers(3, 600, dtype=np.int32), np.zeros((3, 600), np.int32)
    expected, carried = x.copy(), x.copy()
    for _ in range(4):
        expected = expected[:, ::-1] + 1 + expected[:, :1] + 1
        carried = carried[:, ::-1] + carried[:, 7:8]
    kernel(x, y, 4)
    assert_array_equal(x, expected)
    assert_array_equal(y, carried)


def test_a_program_reads_back_what_its_other_threads_stored(last_schedule):
    check_reversing(reversing_kernel())
    assert set(re.findall(r"barrier (\w+)", last_schedule())) == {"shared", "global"}


def test_those_values_are_wrong_without_the_barriers(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(barriers, "place_barriers", lambda *_: {})
    with (
        tk.gen.LaunchContext(device=vulkan_device()),  # the simulator would report the race
        pytest.raises(AssertionError, match="not equal"),
    ):
        check_reversing(reversing_kernel())


def check_rows_and_columns():
    @tk.gen.kernel(1)
    def summarise(
        x: InputBuffer[M, N, tkl.f32],
        rows: OutputBuffer[3, M, tkl.f32],
        columns: OutputBuffer[N, tkl.f32],
        running: OutputBuffer[2, M, N, tkl.f32],
    ):
        tile = x[:, :]
        rows[0], rows[1] = tkl.sum(tile, axis=1), tkl.argmax(tile, axis=1)
        rows[2] = tkl.max(tile)
        columns[:] = tkl.sum(tile, axis=0)
        running[0] = tkl.cumsum(tile, 1)
        # The last value that is not zero: the order of the two operands matters.
        running[1] = tkl.scan(lambda a, b: tkl.where(b == 0, a, b), tile, 0, reverse=True)

    static = summarise.bind({M: 40, N: 72})
    for kernel, shape in [
        *((summarise, x) for x in [(1, 1), (3, 2052), (301, 5)]),
        (static, (40, 72)),
    ]:
        x = whole_numbers(*shape) * (whole_numbers(*shape, seed=1) > 3)
        rows, columns, running = kernel(x)
        assert_array_equal(rows, [x.sum(1), x.argmax(1), np.full(len(x), x.max())])
        assert_array_equal(columns, x.sum(0))
        assert_array_equal(running[0], x.cumsum(1))
        for i in reversed(range(len(x) - 1)):
            x[i] = np.where(x[i] == 0, x[i + 1], x[i])
        assert_array_equal(running[1], x)


@pytest.mark.thorough
def test_reductions_and_scans_cross_subgroups(last_schedule):
    check_rows_and_columns()
    assert re.search(r" [1-9]\d* of them for exchanges", last_schedule())


@pytest.mark.thorough
def test_the_portable_target_needs_no_shuffle_and_no_f64(retarget, last_schedule):
    retarget("vulkan")
    check_rows_and_columns()
    assert "in subgroups of 1\n" in last_schedule()

    @tk.gen.kernel(1)
    def power(x: InputBuffer[2, N, tkl.f32], y: OutputBuffer[N, tkl.f32]):
        y[:] = x[0] ** x[1]

    rng = np.random.default_rng(0)
    base = 2 ** rng.uniform(-30, 30, 5000)
    x = np.float32([base, rng.uniform(-120, 120, 5000) / np.log2(base)])
    with tk.gen.TestLaunchContext() as context:
        assert_allclose(power(x), np.float64(x[0]) ** x[1], rtol=4 * 2.0**-23)
    _, module = context.launches[0].mlir.split("\nmodule ")  # a flag above it names f64
    assert "f64" not in module


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.bool_])
def test_rows_move_whole_whether_or_not_they_are_aligned(dtype):
    for length in (1, 4, 7, 1024, 1030):
        x = (ramp(3, length) % 251).astype(dtype)
        copy(x, y := np.zeros_like(x))
        assert_array_equal(y, x)


def test_a_vector_never_straddles_the_edge_of_a_row(last_schedule):
    @tk.gen.kernel(M)
    def shift(x: InputBuffer[M, N, tkl.i32], y: OutputBuffer[M, N, tkl.i32], by: tkl.index):
        i = tkl.program_id(0)
        tile = tkl.load(x, (i, by), (1024,), pad=-1, where=tkl.arange(1024) % 5 != 0)
        tkl.store(y, (i, 0), tile)

    for length, by in [(1024, 0), (1024, -4), (1024, 8), (1024, 3), (1022, 4), (8, 1 << 32)]:
        x, at = ramp(2, length, dtype=np.int32), np.arange(length)
        is_read = (at + by >= 0) & (at + by < length) & (at % 5 != 0)
        assert_array_equal(shift(x, by), np.where(is_read, x[:, (at + by) % length], -1))
    assert "vector width 4" in last_schedule()


@pytest.mark.parametrize("width", [1, 5], ids=["a program on each thread", "on each workgroup"])
def test_every_program_of_a_long_third_axis_runs_once(width, last_schedule):
    @tk.gen.kernel(2, 1, N)
    def count(length: N, runs: OutputBuffer[N, 2, width, tkl.i32]):
        tkl.atomic_add(runs, tkl.s_[tkl.program_id(2), tkl.program_id(0), :], 1)

    assert_array_equal(count(70_000), np.ones((70_000, 2, width)))
    assert ("threads with a program each" in last_schedule()) == (width == 1)


@pytest.mark.thorough
def test_the_manuals_matmul_takes_its_depth_through_shared_memory_in_pieces():
    """Its operands are 256 KiB, and a workgroup has 32."""
    a, b = whole_numbers(259, 150), whole_numbers(150, 70, seed=1)
    kernel = matmul.matmul.bind({matmul.BM: 256, matmul.BN: 256, matmul.BK: 128})
    kernel(a, b, c := np.zeros((259, 70), np.float32))
    assert_array_equal(c, a @ b)
    schedule = schedule_of(kernel, a, b, c, target="vulkan")
    depths = re.findall(r"f32\[256, (\d+)\] in shared memory", schedule)
    assert depths and max(map(int, depths)) < 128


def test_operands_that_are_loaded_an_iteration_ahead():
    kernel = matmul.matmul.bind({matmul.BM: 24, matmul.BN: 40, matmul.BK: 12})
    for depth in (0, 5, 12, 13, 48):
        a, b = whole_numbers(50, depth), whole_numbers(depth, 44, seed=1)
        kernel(a, b, c := np.full((50, 44), np.nan, np.float32))
        assert_array_equal(c, a @ b)
    assert schedule_of(kernel, a, b, c, target="vulkan").count(", pipelines s") == 2


def test_the_manuals_attention_gives_the_same_bits_on_every_run():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 150, 64), np.float32)
    first, second = np.zeros((2, *q.shape), np.float32)
    for out in (first, second):
        attention.attention(q, k, v, out, 0.125)
    assert_allclose(first, attention.reference(q, k, v, 0.125), atol=1e-5)
    assert_array_equal(first, second)
