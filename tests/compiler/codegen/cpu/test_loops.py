"""The ways that the CPU runs nests and the grid. Each gives NumPy's values, and is really taken."""

import dataclasses
import re

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from examples.matmul import BK, BM, BN, matmul
from examples.softmax import softmax
from shark_tk.compiler import dump
from shark_tk.targets import cpu
from tests.compiler.codegen.cpu.support import AVX2, integers, rng, runnable
from tests.fuzz.guarded import Guarded
from tests.schedules import schedule_of

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K
T = tkl.DTypeVar("T")


@tk.gen.kernel(tkl.cdiv(M, 32), tkl.cdiv(N, 48))
def transpose_add(
    x: tkl.InputBuffer[M, N, T], y: tkl.InputBuffer[N, M, T], out: tkl.OutputBuffer[N, M, T]
):
    m, n = tkl.program_id(0) * 32, tkl.program_id(1) * 48
    out[n : n + 48, m : m + 32] = x[m : m + 32, n : n + 48].T * 2 + y[n : n + 48, m : m + 32]


@pytest.mark.parametrize(
    ("dtype", "target"), [(np.float32, "cpu"), (np.int8, "cpu"), (np.float64, AVX2)]
)
def test_transposes_in_registers(dtype, target):
    with runnable(target) as context:
        for m, n in [(64, 96), (70, 101), (1, 1)]:
            x, y = integers(m, n, dtype=dtype), integers(n, m, dtype=dtype)
            np.testing.assert_array_equal(transpose_add(x, y), x.T * 2 + y)
    assert "transposed in registers" in schedule_of(transpose_add, x, y, target=target)
    assert "vector.shuffle" in context.launches[0].mlir


@tk.gen.kernel(1)
def differences(x: tkl.InputBuffer[N, T], out: tkl.OutputBuffer[N, T]):
    out[:] = tkl.load(x, (3,), (N,)) - tkl.load(x, (-2,), (N,))


def test_the_main_loop_is_unrolled_and_has_no_bounds_checks():
    for length in (1, 7, 43, 200):
        x = integers(length)
        padded = np.pad(x, (2, 3))
        np.testing.assert_array_equal(differences(x), padded[5:] - padded[:-5])
    loops = "for d0: 8 lanes\n    main loop: unrolling {}, guards dropped 2, last step overlaps\n"
    assert loops.format(4) in schedule_of(differences, x, target=AVX2)
    assert loops.format(2) in schedule_of(differences, x.astype(np.float64), target=AVX2)


@tk.gen.thread(1)
def stores(
    x: tkl.InputBuffer[N],
    places: tkl.InputBuffer[N, tkl.i32],
    shifted: tkl.OutputBuffer[N],
    scattered: tkl.OutputBuffer[8],
    block: tkl.OutputBuffer[64],
    updated: tkl.KernelBuffer[N],
):
    shifted[:] = tkl.load(x, (-3,), (N,), pad=-1.0) * 2
    scattered[places[:]] = tkl.to_dtype(places[:], tkl.f32)
    block[:] = tkl.load(x, (1,), (64,), pad=9.0)
    updated[:] += 1


def test_only_stores_that_can_be_repeated_overlap():
    with runnable(AVX2):
        for length in (4, 31, 33, 39, 45, 64, 65, 107):
            x, places = integers(length), rng.integers(0, 8, length, np.int32)
            outputs = [Guarded(np.zeros(n, np.float32), at_end=True) for n in (length, 8, 64)]
            shifted, scattered, block = (output.array for output in outputs)
            source = Guarded(x, at_end=True)
            stores(source.array, places, shifted, scattered, block, updated := x.copy())
            np.testing.assert_array_equal(shifted, np.pad(x, 3, constant_values=-1)[:length] * 2)
            np.testing.assert_array_equal(scattered, np.arange(8) * np.isin(range(8), places))
            np.testing.assert_array_equal(block, np.pad(x, (0, 64), constant_values=9)[1:65])
            np.testing.assert_array_equal(updated, x + 1)
    schedule = schedule_of(stores, x, places, shifted, scattered, block, updated, target=AVX2)
    others, update = schedule.split("nest updated")
    assert others.count("last step overlaps") == 3
    assert "overlaps" not in update


@tk.gen.kernel(1)
def running_row_sums(x: tkl.InputBuffer[M, N, tkl.f32], out: tkl.OutputBuffer[M, tkl.f32]):
    out[:] = tkl.cumsum(tkl.sum(x[...], axis=1), axis=0)


def test_a_scan_computes_a_fold_for_each_of_its_steps():
    x = integers(21, 50)
    np.testing.assert_array_equal(running_row_sums(x), x.sum(axis=1).cumsum())
    assert re.search(r"for d\d: scan.*\n +fold %\d+: sum\n", schedule_of(running_row_sums, x))


def test_a_costly_row_is_materialized_when_it_fits_and_recomputed_when_not():
    with tk.gen.TestLaunchContext() as context:
        for length in (32768, 32769):
            x = rng.standard_normal((3, length), np.float32)
            y, e = np.empty_like(x), np.exp(x.astype(np.float64))
            softmax(x, y)
            np.testing.assert_allclose(y, e / e.sum(axis=1, keepdims=True), rtol=2e-6)
    schedule = schedule_of(softmax, x, y)
    assert "s0: f32[32768]" in schedule  # so the first length fits, and the second does not
    assert "prefetch x at pid0 + 1" in schedule
    text = context.launches[0].mlir
    assert "workgroup_local" in text
    assert "llvm.intr.prefetch" in text


@pytest.mark.parametrize("shape", [(3, 100), (300, 1001), (30, 2049)])
def test_a_light_pass_prefetches_for_the_others_only_with_narrow_loads(shape):
    @tk.gen.kernel(M)
    def centred(x: tkl.InputBuffer[M, N], y: tkl.OutputBuffer[M, N]):
        row = x[tkl.program_id(0), :]
        spread = tkl.sum(abs(row - tkl.max(row)))
        if spread > 0:
            y[tkl.program_id(0), :] = row - spread

    x = integers(*shape)
    expected = x - (x.max(1, keepdims=True) - x).sum(1, keepdims=True)
    np.testing.assert_array_equal(centred(x), expected)
    narrow, wide = (schedule_of(centred, x, target=name) for name in (AVX2, "cpu:x86-64-v4"))
    assert "prefetch y at pid0 + 0" in narrow and "at pid0" not in wide
    assert narrow.count("with and without prefetches") == 3


@pytest.mark.parametrize(("dtype", "unrolling"), [(np.float32, 2), (np.float64, 1)])
def test_a_light_map_takes_one_cache_line_at_a_time_while_it_prefetches(dtype, unrolling):
    @tk.gen.kernel(M)
    def scaled(x: tkl.InputBuffer[M, N, T], y: tkl.OutputBuffer[M, N, T]):
        y[tkl.program_id(0), :] = tkl.load(x, (tkl.program_id(0), 1), (N,)) * 3

    with runnable(AVX2):
        for shape in [(3, 100), (300, 1001), (300, 1024), (3000, 33), (3000, 49), (9000, 17)]:
            x = integers(*shape, dtype=dtype)
            np.testing.assert_array_equal(scaled(x), np.pad(x[:, 1:], [(0, 0), (0, 1)]) * 3)
    assert f"prefetches (then unrolling {unrolling})" in schedule_of(scaled, x, target=AVX2)


@pytest.mark.parametrize(("dtype", "unrolling"), [(np.float32, 2), (np.int16, 4)])
def test_only_a_light_map_is_left_to_a_strong_prefetcher(dtype, unrolling, monkeypatch):
    target = dataclasses.replace(cpu.NAMED[AVX2], has_strong_prefetcher=True)
    monkeypatch.setitem(cpu.NAMED, AVX2, target)

    @tk.gen.kernel(M)
    def shifted(x: tkl.InputBuffer[M, N], y: tkl.OutputBuffer[M, N, dtype]):
        y[tkl.program_id(0), :] = x[tkl.program_id(0), :] + 1

    @tk.gen.kernel(M)
    def exponential(x: tkl.InputBuffer[M, N], y: tkl.OutputBuffer[M, N]):
        y[tkl.program_id(0), :] = tkl.exp(x[tkl.program_id(0), :])

    with runnable(AVX2):
        for shape in [(3, 7), (3, 100), (300, 1001), (300, 1024), (3000, 33)]:
            x = integers(*shape)
            np.testing.assert_array_equal(shifted(x), x + 1)
            np.testing.assert_array_equal(shifted(x[:, 2:]), x[:, 2:] + 1)
            np.testing.assert_allclose(exponential(x), np.exp(x), rtol=1e-6)
    dense = schedule_of(shifted, x, target=AVX2)
    assert "prefetch" not in dense and f"unrolling {unrolling}" in dense
    assert "prefetch x at d0 + 1536" in schedule_of(exponential, x, target=AVX2)


@tk.gen.kernel(1)
def totals(
    x: tkl.InputBuffer[M, N, tkl.f32],
    everything: tkl.OutputBuffer[tkl.f32],
    columns: tkl.OutputBuffer[N, tkl.f32],
):
    everything[...] = tkl.sum(x[...])
    columns[:] = tkl.sum(x[...], axis=0)


@pytest.mark.parametrize("shape", [(1, 1_000_000), (20_000, 50)], ids=str)
def test_long_sums_stay_accurate(shape):
    """One chain of f32 additions is off by 1e-4 or more here."""
    everything, columns = totals(x := np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(everything, 1e5, rtol=5e-6)
    np.testing.assert_allclose(columns, 0.1 * shape[0], rtol=5e-6)
    _, *nests = re.split(r"^nest ", schedule_of(totals, x), flags=re.MULTILINE)
    assert ["summed in blocks" in nest for nest in nests] == [True, False, True]


@tk.gen.kernel(1)
def visits(start: tkl.index, stop: tkl.index, step: tkl.index, out: tkl.OutputBuffer[2, tkl.index]):
    count, last = 0, 0
    for i in range(start, stop, step):
        count, last = count + 1, i
    for _ in range(start, min(start + 3, stop), 2):
        count += 100
    out[0], out[1] = count, last


@pytest.mark.parametrize(
    "bounds",
    [
        (2**63 - 4, 2**63 - 1, 2),
        (5, 9, 2**63 - 1),
        (2**63 - 9, -5, -(2**62)),
        (3, 3, 1),
        (7, 0, -3),
    ],
    ids=str,
)
def test_a_loop_counter_never_wraps(bounds):
    values, (start, stop, _) = range(*bounds), bounds
    count = len(values) + 100 * len(range(start, min(start + 3, stop), 2))
    assert visits(*bounds).tolist() == [count, values[-1] if values else 0]


@tk.gen.kernel(M, N, K)
def positions(m: M, n: N, k: K, out: tkl.OutputBuffer[K, M, N, tkl.index]):
    i, j, h = (tkl.program_id(axis) for axis in range(3))
    for _ in tkl.range(1):  # a program with a loop counts as long
        out[h, i, j] += 1 + (h * M + i) * N + j


@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 5, 17), (1, 257, 1), (31, 2, 67)], ids=str)
def test_each_program_runs_once(grid):
    np.testing.assert_array_equal(positions(*grid).ravel(), 1 + np.arange(np.prod(grid)))
    assert "in at most 256 chunks, 8 workgroups apart" in schedule_of(positions, *grid)


def test_a_blocked_size_reaches_llvm_as_one_integer():
    @tk.gen.kernel(tkl.cdiv(M, 64), tkl.cdiv(N, 64))
    def transposed(x: tkl.InputBuffer[M, N, tkl.f32], out: tkl.OutputBuffer[N, M, tkl.f32]):
        m, n = tkl.program_id(0) * 64, tkl.program_id(1) * 64
        tkl.store(out, (n, m), tkl.load(x, (m, n), (64, 64)).T)

    x = integers(130, 64)
    with dump.capturing() as captured:
        np.testing.assert_array_equal(transposed(x), x.T)
    (stages,) = captured.values()
    assert not re.search(r"shl .*i64 %\w+, 32\b", stages["llvm.ll"])


def test_inner_loops_start_on_a_cache_line_on_x86():
    a, c = integers(40, 40), np.empty((40, 40), np.float32)
    with runnable(AVX2), dump.capturing() as captured:
        matmul.bind({BM: 24, BN: 32, BK: 40})(a, a, c)
    np.testing.assert_array_equal(c, a @ a)
    (stages,) = captured.values()
    assert re.search(r"\.p2align\s+6\n\.LBB0_", stages["assembly.s"])


@pytest.mark.parametrize(("step", "prefetched"), [(1, 1), (3, 3)])
def test_only_the_rows_that_no_earlier_program_has_read_are_prefetched(step, prefetched):
    @tk.gen.kernel(4)
    def window_sums(x: tkl.InputBuffer[12, N], y: tkl.OutputBuffer[4, N]):
        i = tkl.program_id(0)
        y[i, :] = x[step * i, :] + x[step * i + 1, :] + x[step * i + 2, :]

    x = rng.standard_normal((12, 600), np.float32)
    np.testing.assert_array_equal(window_sums(x), (x[:-2] + x[1:-1] + x[2:])[::step][:4])
    assert schedule_of(window_sums, x, target="cpu:x86-64-v4").count("prefetch x") == prefetched
    assert ("prefetch x" in schedule_of(window_sums, x, target=AVX2)) == (step == 3)


@pytest.mark.parametrize("is_turned", [False, True])
def test_sums_that_share_an_operand_are_fused_if_they_read_alike(is_turned):
    @tk.gen.kernel(1)
    def two(x: tkl.InputBuffer[99], a: tkl.InputBuffer[99, 99], y: tkl.OutputBuffer[8]):
        other = a[:, 0:8].T if is_turned else a[8:16, :]
        y[:] = tkl.sum(x[:] * a[0:8, :], axis=1) - tkl.sum(x[:] * other, axis=1)

    x, a = integers(99), integers(99, 99)
    np.testing.assert_array_equal(two(x, a), (a[:8] - (a.T[:8] if is_turned else a[8:16])) @ x)
    assert ("nest s0, s1" in schedule_of(two, x, a)) != is_turned


def test_a_tile_that_many_scalars_are_taken_from_is_loaded_in_vectors():
    @tk.gen.kernel(1)
    def weighted(x: tkl.InputBuffer[N], y: tkl.OutputBuffer[1]):
        tile = tkl.load(x, (0,), (16,))
        y[0] = sum(tile[j] * j for j in range(16))

    x = integers(11)
    assert weighted(x).tolist() == [x @ np.arange(11)]
    assert "s0: f32[16]" in schedule_of(weighted, x)
