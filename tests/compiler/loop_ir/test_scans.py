"""However a long scan is read, it runs once. These sizes would take minutes if it did not."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.schedules import stages_of

D, L = tkl.sym.D, tkl.sym.L


def test_each_way_of_reading_a_scan():
    @tk.gen.kernel(1)
    def ways(x: tkl.InputBuffer[D, L, tkl.i32], y: tkl.OutputBuffer[5, L, tkl.i32]):
        def sums(tile, axis=0, **options):
            return tkl.scan(lambda a, b: a + b, tile, axis, **options)

        row = sums(x[0])
        y[0] = tkl.max(sums(x[:, :], 1), axis=0)
        y[1] = row[tkl.arange(L) * 7 % L]
        y[2] = row + sums(x[1], reverse=True)
        for i in range(L):
            y[3, i] = row[i]
        for i in range(0, L, 16):
            y[4, i : i + 16] = row[i : i + 16]

    for length in 300_001, 5:
        x = np.random.default_rng(0).integers(-9, 9, (3, length), np.int32)
        sums, backward = x.cumsum(1), x[1, ::-1].cumsum()[::-1]
        gathered = sums[0, np.arange(length) * 7 % length]
        want = [sums.max(0), gathered, sums[0] + backward, sums[0], sums[0]]
        np.testing.assert_array_equal(ways(x), want)


def test_a_few_rows_are_scanned_side_by_side_with_no_scratch(mode):
    @tk.gen.kernel(1)
    def summed(x: tkl.InputBuffer[3, L, tkl.i64], y: tkl.OutputBuffer[L, tkl.i64]):
        y[:] = tkl.sum(tkl.cumsum(x[:, :], axis=1), axis=0)

    x = np.random.default_rng(0).integers(-9, 9, (3, 100_001))
    np.testing.assert_array_equal(summed(x), x.cumsum(1).sum(0))
    assert "materialised" not in stages_of(summed, x)["plan.txt"]


@pytest.mark.parametrize(("target", "fits"), [("cpu", 3_000_000), ("cuda:sm_80", 60_000)])
def test_a_scan_too_long_to_keep_warns_on_its_line(target, fits):
    @tk.gen.kernel(1)
    def gathered(x: tkl.InputBuffer[L, tkl.i64], y: tkl.OutputBuffer[L, tkl.i64]):
        sums = tkl.cumsum(x[:])
        y[:] = sums[x[:]]

    with tk.gen.TestLaunchContext(target=target, run=False):
        gathered(np.zeros(fits, np.int64))
        with pytest.warns(
            tk.KernelWarning, match="square of its length.*TemporaryBuffer"
        ) as caught:
            gathered(np.zeros(2 * fits, np.int64))
    with open(caught[0].filename) as file:
        assert "tkl.cumsum" in file.readlines()[caught[0].lineno - 1]
