"""The CPU back end's special paths: each gives NumPy's values, and is really taken."""

import re

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from examples.attention import attention, reference
from examples.matmul import matmul
from examples.softmax import softmax
from shark_tk.compiler import dump

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K
BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK
T = tkl.DTypeVar("T")
rng = np.random.default_rng(0)


def integers(*shape, dtype=np.float32):
    """Small enough that every product and sum is exact."""
    return rng.integers(-8, 8, shape).astype(dtype)


def runnable(target):
    try:
        return tk.gen.TestLaunchContext(target=target)
    except tk.Error as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("target", "lanes", "accumulators"),
    [("cpu:x86-64-v4", 16, 24), ("cpu:x86-64-v3", 8, 12), ("cpu:aarch64", 4, 24)],
)
def test_the_register_block_comes_from_the_target(target, lanes, accumulators):
    a = np.zeros((8, 8), np.float32)
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        matmul(a, a, a.copy())
    blocks = re.findall(r":(\d+) = scf.for .*-> \(vector<(\d+)xf32>", context.launches[0].mlir)
    assert (str(accumulators), str(lanes)) in blocks


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
@pytest.mark.parametrize("blocks", [(256, 256, 128), (7, 150, 33), (150, 3, 20)], ids=str)
def test_products_with_panels_and_remainders(target, blocks):
    with runnable(target):
        for m, k, n in [(300, 140, 290), (1, 1, 1), (13, 129, 65)]:
            a, b, c = integers(m, k), integers(k, n), np.empty((m, n), np.float32)
            matmul.bind(dict(zip((BM, BN, BK), blocks, strict=True)))(a, b, c)
            np.testing.assert_array_equal(c, a @ b)


def test_attention_on_avx2():
    q, k, v = rng.standard_normal((3, 2, 100, 40), np.float32)
    o = np.empty_like(q)
    with runnable("cpu:x86-64-v3"):
        attention(q, k, v, o, 0.2)
    np.testing.assert_allclose(o, reference(q, k, v, 0.2), atol=1e-5)


@tk.gen.kernel(1)
def padded_product(
    a: tkl.InputBuffer[M, 8, T], b: tkl.InputBuffer[8, N, T], c: tkl.OutputBuffer[40, 200, T]
):
    c[...] = tkl.dot(tkl.load(a, (0, 0), (40, 8)), tkl.load(b, (0, 0), (8, 200)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_skipped_padding_still_meets_infinity(dtype):
    for poisoned in (None, 0, 1):
        operands = integers(3, 8, dtype=dtype), integers(8, 5, dtype=dtype)
        if poisoned is not None:
            operands[poisoned][1, 1] = np.inf
        a, b = np.pad(operands[0], ((0, 37), (0, 0))), np.pad(operands[1], ((0, 0), (0, 195)))
        with np.errstate(invalid="ignore"):
            want = (a[:, :, None] * b).sum(axis=1)
        np.testing.assert_array_equal(padded_product(*operands), want)


@tk.gen.kernel(tkl.cdiv(M, 32), tkl.cdiv(N, 48))
def transpose_add(
    x: tkl.InputBuffer[M, N, T], y: tkl.InputBuffer[N, M, T], out: tkl.OutputBuffer[N, M, T]
):
    m, n = tkl.program_id(0) * 32, tkl.program_id(1) * 48
    out[n : n + 48, m : m + 32] = x[m : m + 32, n : n + 48].T * 2 + y[n : n + 48, m : m + 32]


@pytest.mark.parametrize(
    ("dtype", "target"), [(np.float32, "cpu"), (np.int8, "cpu"), (np.float64, "cpu:x86-64-v3")]
)
def test_transposes_in_registers(dtype, target):
    with runnable(target) as context:
        for m, n in [(64, 96), (70, 101), (1, 1)]:
            x, y = integers(m, n, dtype=dtype), integers(n, m, dtype=dtype)
            np.testing.assert_array_equal(transpose_add(x, y), x.T * 2 + y)
    assert "vector.shuffle" in context.launches[0].mlir


def test_a_costly_row_is_cached_when_it_fits_and_recomputed_when_not():
    with tk.gen.TestLaunchContext() as context:
        for length in (32768, 32769):
            x = rng.standard_normal((3, length), np.float32)
            y, e = np.empty_like(x), np.exp(x.astype(np.float64))
            softmax(x, y)
            np.testing.assert_allclose(y, e / e.sum(axis=1, keepdims=True), rtol=2e-6)
    text = context.launches[0].mlir
    assert "workgroup_local" in text
    assert "llvm.intr.prefetch" in text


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
    everything, columns = totals(np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(everything, 1e5, rtol=5e-6)
    np.testing.assert_allclose(columns, 0.1 * shape[0], rtol=5e-6)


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
    trips, (start, stop, _) = range(*bounds), bounds
    count = len(trips) + 100 * len(range(start, min(start + 3, stop), 2))
    assert visits(*bounds).tolist() == [count, trips[-1] if trips else 0]


@tk.gen.kernel(M, N, K)
def positions(m: M, n: N, k: K, out: tkl.OutputBuffer[K, M, N, tkl.index]):
    i, j, h = (tkl.program_id(axis) for axis in range(3))
    for _ in tkl.range(1):  # a loop makes the workgroups sparse
        tkl.atomic_add(out, (h, i, j), 1 + (h * M + i) * N + j)


@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 5, 17), (1, 257, 1), (31, 2, 67)], ids=str)
def test_each_program_runs_once(grid):
    np.testing.assert_array_equal(positions(*grid).ravel(), 1 + np.arange(np.prod(grid)))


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
    with runnable("cpu:x86-64-v3"), dump.capturing() as captured:
        matmul.bind({BM: 24, BN: 32, BK: 40})(a, a, c)
    np.testing.assert_array_equal(c, a @ a)
    (stages,) = captured.values()
    assert re.search(r"\.p2align\s+6\n\.LBB0_", stages["assembly.s"])
