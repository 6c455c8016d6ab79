"""Products that compute only what is stored, and that read their operands straight from arrays."""

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.compiler.test_cpu import integers, padded_product, runnable
from tests.fuzz.guarded import Guarded

M, N, K, L = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.L
T, W = tkl.DTypeVar("T"), tkl.DTypeVar("W")
BM, BN, BK = 40, 96, 64
GRID = tkl.cdiv(M, BM), tkl.cdiv(N, BN)
# On either side of each count of rows or columns at which the form of a product changes.
SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 41, 96, 107]


@tk.gen.kernel(*GRID)
def product(
    a: tkl.InputBuffer[M, K, T],
    b: tkl.InputBuffer[K, N, W],
    turned: tkl.InputBuffer[N, K, W] | None,
    out: tkl.OutputBuffer[M, N, T],
):
    m, n = tkl.program_id(0) * BM, tkl.program_id(1) * BN
    total = tkl.to_dtype(tkl.broadcast(n + tkl.arange(BN), (BM,)), T)
    for k in range(0, K, BK):
        right = b[k : k + BK, n : n + BN] if turned is None else turned[n : n + BN, k : k + BK].T
        total = tkl.dot(a[m : m + BM, k : k + BK], tkl.to_dtype(right, T), total)
    out[m : m + BM, n : n + BN] = total


@pytest.mark.thorough
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    ("target", "dtype", "weights"),
    [
        ("cpu", np.float32, np.float32),
        ("cpu", np.int32, np.int8),
        ("cpu:x86-64-v3", np.float64, ml_dtypes.bfloat16),
    ],
)
def test_every_count_of_rows_and_columns(target, dtype, weights, is_turned):
    with runnable(target):
        for m in SIZES:
            for n, k in zip(SIZES, [131, 64, 1, 70, 128, 0, 17] * 2, strict=True):
                a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=weights)
                left, right, turned = (Guarded(x, at_end=True).array for x in (a, b, b.T))
                got = product(left, right, turned if is_turned else None)
                np.testing.assert_array_equal(got, a @ b.astype(dtype) + np.arange(n))


def test_padding_that_is_never_stored_is_not_searched_for_infinities():
    a, b = integers(3, 8), integers(8, 5)
    with tk.gen.TestLaunchContext(run=False) as context:
        product(a, b, None)
        padded_product(a, b)
    assert ["arith.subf" in launch.mlir for launch in context.launches] == [False, True]


@pytest.mark.parametrize("shape", [(1, 100), (3, 100), (100, 3), (45, 100)], ids=str)
@np.errstate(invalid="ignore")
def test_an_infinity_spoils_only_its_own_row_or_column(shape):
    a, b = integers(shape[0], 70), integers(70, shape[1])
    a[-1, 69], b[3, -1] = np.inf, np.nan
    expected = (a[:, :, None] * b).sum(1) + np.arange(shape[1])
    np.testing.assert_array_equal(product(a, b, None), expected)
    np.testing.assert_array_equal(product(a, b, b.T.copy()), expected)


@tk.gen.kernel(1)
def unequal_readers(
    a: tkl.InputBuffer[M, 32],
    b: tkl.InputBuffer[32, 32],
    start: tkl.index,
    rows: L,
    near: tkl.OutputBuffer[M, 32],
    far: tkl.OutputBuffer[L, 32],
):
    y = tkl.load(a, (0, 0), (40, 32), pad=1) @ b[:, :]
    tkl.store(near, (0, 0), y)
    tkl.store(far, (start, 0), y * 2)


@pytest.mark.parametrize(("start", "rows"), [(0, 2), (0, 30), (-20, 15), (9, 12), (-(2**63), 4)])
def test_a_tile_is_computed_as_far_as_its_furthest_reader_goes(start, rows):
    a, b = integers(5, 32), integers(32, 32)
    y = np.pad(a, ((0, 35), (0, 0)), constant_values=1) @ b
    near, far = unequal_readers(a, b, start, rows)
    np.testing.assert_array_equal(near, y[:5])
    expected = [2 * y[i - start] if 0 <= i - start < 40 else np.zeros(32) for i in range(rows)]
    np.testing.assert_array_equal(far, expected)


MIXERS = {
    "column sums": lambda xp, y: y + xp.sum(y, 0),
    "transpose": lambda xp, y: y + y.T,
    "reversal": lambda xp, y: y[::-1],
    "scan": lambda xp, y: xp.cumsum(y[::-1], 0)[::-1],
    "as a right operand": lambda xp, y: y @ y,
}


@tk.gen.kernel(1)
def mixed(
    a: tkl.InputBuffer[M, 32, tkl.i32], name: tkl.Const, out: tkl.OutputBuffer[M, 32, tkl.i32]
):
    x = tkl.load(a, (0, 0), (32, 32), pad=1)
    tkl.store(out, (0, 0), MIXERS[name](tkl, x @ (x + 1)))


@pytest.mark.parametrize("name", MIXERS)
def test_rows_that_are_not_stored_still_count_where_they_are_read(name):
    a = integers(3, 32, dtype=np.int32)
    x = np.pad(a, ((0, 29), (0, 0)), constant_values=1)
    np.testing.assert_array_equal(mixed(a, name), MIXERS[name](np, x @ (x + 1))[:3])


@tk.gen.kernel(1)
def sliding(a: tkl.InputBuffer[16, 16], rows: L, out: tkl.OutputBuffer[L, 16]):
    """Each trip stores more rows than the one before, of a tile that they all add to."""
    total = tkl.constant((16, 16), tkl.f32, 0)
    for trip in tkl.range(4):
        total += a[:, :] @ (a[:, :] + 1)
        tkl.store(out, (L - 1 - 5 * trip, 0), total)


def test_a_carried_tile_is_not_cut_to_what_one_trip_stores():
    a = integers(16, 16)
    np.testing.assert_array_equal(sliding(a, 16), 4 * a @ (a + 1))


@tk.gen.thread(1)
def overwriting(
    a: tkl.InputBuffer[4, 32], b: tkl.KernelBuffer[32, 32], out: tkl.OutputBuffer[4, 32]
):
    right = b[:, :]
    b[:, :] = 0
    out[:, :] = a[:, :] @ right


def test_an_operand_is_read_before_a_store_overwrites_it():
    a, b, out = integers(4, 32), integers(32, 32), np.empty((4, 32), np.float32)
    expected = a @ b
    overwriting(a, b, out)
    np.testing.assert_array_equal(out, expected)


@tk.gen.kernel(1)
def fixed(a: tkl.InputBuffer[M, K], b: tkl.InputBuffer[K, N], out: tkl.OutputBuffer[M, N]):
    out[:, :] = a[:, :] @ b[:, :]


@pytest.mark.parametrize(("rows", "is_packed"), [(4, False), (40, True)])
def test_a_few_rows_do_not_pack_the_other_operand(rows, is_packed):
    a, b = integers(rows, 64), integers(64, 128)
    np.testing.assert_array_equal(fixed(a, b), a @ b)
    with tk.gen.TestLaunchContext(target="cpu:x86-64-v3", run=False) as context:
        fixed(a, b)
    assert (":12 = scf.for" in context.launches[0].mlir) == is_packed
