"""The forms of a product on the CPU. Each gives NumPy's values, and is really taken."""

import re

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from examples.attention import attention, reference
from examples.matmul import matmul
from tests.compiler.codegen.cpu.support import ALSO_AVX2, AVX2, integers, rng, runnable
from tests.fuzz.guarded import Guarded
from tests.schedules import schedule_of

M, N, K, L = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.L
T, W = tkl.DTypeVar("T"), tkl.DTypeVar("W")
BM, BN, BK = 40, 96, 64
GRID = tkl.cdiv(M, BM), tkl.cdiv(N, BN)
# On either side of each count of rows or columns at which the form of a product changes.
SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 41, 96, 107]
OUTER, INNER = "skinny GEMM: outer products", "skinny GEMM: inner products"
BLOCKED = "register-blocked GEMM"
LIMITED = "only as far as is stored"


def forms(schedule):
    return re.findall(f"{OUTER}|{INNER}|{BLOCKED}", schedule)


def product_limits(schedule):
    """For each product, how many of its two axes stop short."""
    found = re.findall(rf"^product .*\n(?:  {LIMITED}: (.*))?", schedule, re.MULTILINE)
    return [len(axes.split()) for axes in found]


@pytest.mark.parametrize(
    ("target", "lanes", "vectors"), [("cpu:x86-64-v4", 16, 4), (AVX2, 8, 2), ("cpu:aarch64", 4, 4)]
)
def test_the_micro_tile_comes_from_the_target(target, lanes, vectors):
    a = np.zeros((8, 8), np.float32)
    schedule = schedule_of(matmul, a, a, a.copy(), target=target)
    assert f"{BLOCKED}: micro-tile 6x{vectors * lanes}\n" in schedule
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        matmul(a, a, a.copy())
    blocks = re.findall(r":(\d+) = scf.for .*-> \(vector<(\d+)xf32>", context.launches[0].mlir)
    assert (str(6 * vectors), str(lanes)) in blocks


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["cpu", ALSO_AVX2])
@pytest.mark.parametrize(
    ("blocks", "paths"),
    [
        ((256, 256, 128), ["in panels of", "packed a strip at a time, prefetched"]),
        ((7, 150, 33), ["in panels of", "micro-tile 6x"]),
        ((150, 3, 20), ["micro-tile 12x"]),
    ],
    ids=["large", "wide", "tall"],
)
def test_products_with_panels_and_remainders(target, blocks, paths):
    kernel = matmul.bind(dict(zip((tkl.sym.BM, tkl.sym.BN, tkl.sym.BK), blocks, strict=True)))
    with runnable(target):
        for m, k, n in [(300, 140, 290), (1, 1, 1), (13, 129, 65)]:
            a, b, c = integers(m, k), integers(k, n), np.empty((m, n), np.float32)
            kernel(a, b, c)
            np.testing.assert_array_equal(c, a @ b)
    schedule = schedule_of(kernel, a, b, c, target=target)
    assert [path for path in paths if path not in schedule] == []


@pytest.mark.parametrize(
    ("dtype", "total"),
    [(np.float32, np.float32), (ml_dtypes.bfloat16, np.float32), (np.int8, np.int32)],
)
def test_a_strip_is_read_in_place_only_where_the_array_has_all_of_it(dtype, total):
    @tk.gen.kernel(tkl.cdiv(M, 64))
    def shifted(
        a: tkl.InputBuffer[M, K, T],
        b: tkl.InputBuffer[K, 128, T],
        down: tkl.index,
        right: tkl.index,
        out: tkl.OutputBuffer[M, 128, total],
    ):
        m = tkl.program_id(0) * 64
        left, zeros = tkl.load(a, (m + down, right), (64, 512)), tkl.constant((64, 128), total, 0)
        out[m : m + 64, :] = tkl.dot(left, tkl.load(b, (0, 0), (512, 128)), zeros)

    for rows, depth in (70, 512), (65, 511), (128, 448), (61, 130), (40, 36):
        a, b = integers(rows, depth, dtype=dtype), integers(depth, 128, dtype=dtype)
        wider = np.full((rows, depth + 4), 99 if dtype is np.int8 else np.nan, dtype)
        wider[:, 2:-2] = a
        flush = [Guarded(a, at_end=x).array for x in (False, True)]
        for view in *flush, flush[0][::-1], wider[:, 2:-2], np.broadcast_to(a[0], a.shape):
            for down, right in (0, 0), (-3, 0), (2, 0), (0, -4), (0, 4):
                padded = np.pad(view.astype(total), 4)[4 + down :, 4 + right :][:rows, :depth]
                got = shifted(view, b, down, right)
                np.testing.assert_array_equal(got, padded @ b.astype(total))
    assert "read in place or packed" in schedule_of(
        shifted, a, b, 0, 0, target="cpu:x86-64-v4-vnni-bf16"
    )


def test_attention_runs_transposed():
    q, k, v = rng.standard_normal((3, 2, 100, 40), np.float32)
    o = np.empty_like(q)
    with runnable(AVX2):
        attention(q, k, v, o, 0.2)
    np.testing.assert_allclose(o, reference(q, k, v, 0.2), atol=1e-5)
    assert schedule_of(attention, q, k, v, o, 0.2, target=AVX2).count("runs transposed") == 2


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
    checks = re.findall(
        r"^nest %v.*\n  fold %\d+: sum$", schedule_of(padded_product, *operands), re.M
    )
    assert len(checks) == 2  # one search of each operand


@tk.gen.kernel(*GRID)
def product(
    a: tkl.InputBuffer[M, K, T],
    b: tkl.InputBuffer[K, N, W],
    transposed: tkl.InputBuffer[N, K, W] | None,
    out: tkl.OutputBuffer[M, N, T],
):
    m, n = tkl.program_id(0) * BM, tkl.program_id(1) * BN
    total = tkl.to_dtype(tkl.broadcast(n + tkl.arange(BN), (BM,)), T)
    for k in range(0, K, BK):
        right = (
            b[k : k + BK, n : n + BN]
            if transposed is None
            else transposed[n : n + BN, k : k + BK].T
        )
        total = tkl.dot(a[m : m + BM, k : k + BK], tkl.to_dtype(right, T), total)
    out[m : m + BM, n : n + BN] = total


@pytest.mark.thorough
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("target", "dtype", "weights"),
    [
        ("cpu", np.float32, np.float32),
        ("cpu", np.int32, np.int8),
        (AVX2, np.float64, ml_dtypes.bfloat16),
    ],
)
def test_every_count_of_rows_and_columns(target, dtype, weights, is_transposed):
    with runnable(target):
        for m in SIZES:
            for n, k in zip(SIZES, [131, 64, 1, 70, 128, 0, 17] * 2, strict=True):
                a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=weights)
                left, right, transposed = (Guarded(x, at_end=True).array for x in (a, b, b.T))
                got = product(left, right, transposed if is_transposed else None)
                np.testing.assert_array_equal(got, a @ b.astype(dtype) + np.arange(n))
    schedule = schedule_of(product, a, b, transposed if is_transposed else None, target=target)
    assert forms(schedule) == [INNER if is_transposed else OUTER, INNER, BLOCKED]


def test_padding_that_is_never_stored_is_not_searched_for_infinities():
    a, b = integers(3, 8), integers(8, 5)
    np.testing.assert_array_equal(product(a, b, None), a @ b + np.arange(5))
    schedule = schedule_of(product, a, b, None)
    assert schedule.count("dropped, as the padding that it checks is never stored") == 2
    assert "fold" not in schedule


@pytest.mark.parametrize("shape", [(1, 100), (3, 100), (100, 3), (45, 100)], ids=str)
@np.errstate(invalid="ignore")
def test_an_infinity_spoils_only_its_own_row_or_column(shape):
    a, b = integers(shape[0], 70), integers(70, shape[1])
    a[-1, 69], b[3, -1] = np.inf, np.nan
    expected = (a[:, :, None] * b).sum(1) + np.arange(shape[1])
    np.testing.assert_array_equal(product(a, b, None), expected)
    np.testing.assert_array_equal(product(a, b, b.T.copy()), expected)
    assert forms(schedule_of(product, a, b, None, target=AVX2)) == [OUTER, INNER, BLOCKED]
    assert forms(schedule_of(product, a, b, b.T.copy(), target=AVX2)) == [INNER, INNER, BLOCKED]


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
    assert product_limits(schedule_of(unequal_readers, a, b, start, rows)) == [1]


MIXERS = {
    "nothing": lambda xp, y: y,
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
    assert product_limits(schedule_of(mixed, a, name))[0] == (name == "nothing")


@tk.gen.kernel(1)
def sliding(a: tkl.InputBuffer[16, 16], rows: L, out: tkl.OutputBuffer[L, 16]):
    """Each iteration stores more rows than the one before, of a tile that they all add to."""
    total = tkl.constant((16, 16), tkl.f32, 0)
    for step in tkl.range(4):
        total += a[:, :] @ (a[:, :] + 1)
        tkl.store(out, (L - 1 - 5 * step, 0), total)


def test_a_carried_tile_is_not_cut_to_what_one_iteration_stores():
    a = integers(16, 16)
    np.testing.assert_array_equal(sliding(a, 16), 4 * a @ (a + 1))
    assert product_limits(schedule_of(sliding, a, 16)) == [0]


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
    assert re.search(r"operand s\d: in scratch", schedule_of(overwriting, a, b, out))


@tk.gen.kernel(1)
def fixed(a: tkl.InputBuffer[M, K], b: tkl.InputBuffer[K, N], out: tkl.OutputBuffer[M, N]):
    out[:, :] = a[:, :] @ b[:, :]


@pytest.mark.parametrize(
    ("rows", "form", "loading"), [(4, OUTER, "read in place"), (40, BLOCKED, "packed")]
)
def test_a_few_rows_do_not_pack_the_other_operand(rows, form, loading):
    a, b = integers(rows, 64), integers(64, 128)
    np.testing.assert_array_equal(fixed(a, b), a @ b)
    schedule = schedule_of(fixed, a, b, target=AVX2)
    assert forms(schedule) == [form]
    assert f"operand s1: {loading}" in schedule


STRIPS = "stored a strip at a time"


def test_a_result_is_stored_by_strips_or_else_after_the_loop():
    @tk.gen.thread(tkl.cdiv(M, 128), tkl.cdiv(N, 128))
    def update(a: tkl.InputBuffer[M, K], b: tkl.InputBuffer[K, N], c: tkl.KernelBuffer[M, N]):
        m, n = tkl.program_id(0) * 128, tkl.program_id(1) * 128
        total = tkl.constant((128, 128), tkl.f32, 1.0)
        for k in range(0, K, 64):
            total += a[m : m + 128, k : k + 64] @ b[k : k + 64, n : n + 128]
        c[m : m + 128, n : n + 128] += 2 * total

    # The second program is skinny, or has a last strip that is short. With no depth, none runs.
    for m, k, n in [(130, 128, 128), (200, 65, 77), (200, 0, 77), (128, 3, 5)]:
        a, b, c = integers(m, k), integers(k, n), integers(m, n)
        want = c + 2 * (a @ b + 1)
        update(a, b, c)
        np.testing.assert_array_equal(c, want)
    assert STRIPS in schedule_of(update, a, b, c)
    with tk.gen.TestLaunchContext(run=False) as context:
        update(a, b, c)
    # The operands are prefetched for reading, and the result for writing.
    assert set(re.findall(r"prefetch.*rw = (\d)", context.launches[0].mlir)) == {"0", "1"}


IN_REGISTERS = "result: starts in registers"


@pytest.mark.parametrize("use", ["none", "sum", "mask"])
def test_only_a_result_that_nothing_else_reads_starts_in_registers(use):
    @tk.gen.thread(tkl.cdiv(M, BM))
    def partial(
        a: tkl.InputBuffer[M, K],
        b: tkl.InputBuffer[K, 32],
        c: tkl.OutputBuffer[M, 32],
        first: tkl.index,
    ):
        m = tkl.program_id(0) * BM
        total, seen = tkl.constant((BM, 32), tkl.f32, 3.0), 0.0
        for k in range(first, K, 16):
            if use == "sum":
                seen += tkl.sum(total, axis=1)[:, None]
            if use != "mask" or k > 0:
                total = tkl.dot(a[m : m + BM, k : k + 16], b[k : k + 16, :], total)
        c[m : m + BM, :] = total + seen

    # Each program finds the one before's result in scratch. The last is skinny, or is not.
    for m, k, first in [(203, 50, 0), (230, 50, 16), (230, 7, 0), (230, 16, 16), (230, 0, 0)]:
        a, b, c = integers(m, k), integers(k, 32), integers(m, 32)
        total, seen = np.full((m, 32), 3.0), 0.0
        for at in range(first, k, 16):
            seen = seen + (use == "sum") * total.sum(axis=1, keepdims=True)
            total = total + (use != "mask" or at > 0) * a[:, at : at + 16] @ b[at : at + 16]
        partial(a, b, c, first)
        np.testing.assert_array_equal(c, total + seen)
    assert (IN_REGISTERS in schedule_of(partial, a, b, c, first)) == (use == "none")


def test_a_loop_of_products_keeps_the_bounds_that_it_started_with():
    @tk.gen.thread(1)
    def consume(
        a: tkl.InputBuffer[128, K],
        b: tkl.InputBuffer[K, 128],
        span: tkl.KernelBuffer[2, tkl.i64],
        c: tkl.OutputBuffer[128, 128],
    ):
        total = tkl.constant((128, 128), tkl.f32, 1.0)
        for k in range(span[0], span[1], 32):
            span[0], span[1] = k + 32, k
            total = tkl.dot(a[:, k : k + 32], b[k : k + 32, :], total)
        c[:, :] = total

    a, b, span = integers(128, 160), integers(160, 128), np.int64([32, 128])
    consume(a, b, span, c := integers(128, 128))
    np.testing.assert_array_equal(c, a[:, 32:128] @ b[32:128] + 1)
    assert list(span) == [128, 96]


def test_a_store_over_an_operand_waits_for_the_whole_product():
    @tk.gen.thread(1)
    def shift(x: tkl.KernelBuffer[136, 128], b: tkl.InputBuffer[128, 128]):
        x[8:136, :] = x[0:128, :] @ b[:, :]

    x, b = integers(136, 128), integers(128, 128)
    want = np.concatenate([x[:8], x[:128] @ b])
    shift(x, b)
    np.testing.assert_array_equal(x, want)
    assert STRIPS not in schedule_of(shift, x, b)
