"""Short trailing dims are collapsed, or unrolled and shuffled, and never read past an array."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.fuzz.guarded import Guarded
from tests.schedules import schedule_of

N, C = tkl.sym.N, tkl.sym.C


def launch(kernel, *arguments):
    """On arrays that end at a guard page. It gives the last one."""
    guarded = [Guarded(x, at_end=True) if isinstance(x, np.ndarray) else x for x in arguments]
    kernel(*(x.array if isinstance(x, Guarded) else x for x in guarded))
    assert guarded[-1].is_intact()
    return guarded[-1].array.copy()


def test_shifted_rows_are_collapsed_with_their_bounds_checks():
    @tk.gen.thread(1)
    def shift(x: tkl.InputBuffer[N, C, tkl.u8], k: tkl.i64, y: tkl.KernelBuffer[N, C, tkl.u8]):
        y[1 : 1 + N, :] = x[k : k + N, :] + 1

    for rows, columns in (101, 3), (2, 5), (40, 1):
        x = np.random.default_rng(0).integers(0, 200, (rows, columns), np.uint8)
        for k in 0, 2, -3, 500, 2**63 - 1, -(2**63), 2**64 // 3:
            read = [x[j + k] if 0 <= j + k < rows else 0 * x[0] for j in range(rows - 1)]
            want = np.array([x[0], *(row + 1 for row in read)])
            np.testing.assert_array_equal(launch(shift, x, k, x), want, err_msg=f"{k=}")
    assert "two axes collapsed" in schedule_of(shift, x, 0, x.copy())


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
def test_points_are_vectorised_along_their_long_axis(target):
    if not tk.targets.find_target(target).runs_here():
        pytest.skip("this CPU has no AVX2")

    @tk.gen.thread(1)
    def weigh(
        x: tkl.InputBuffer[N, 3], line: tkl.InputBuffer[4 * N - 3], y: tkl.KernelBuffer[N, 3]
    ):
        offsets = x[:, :] - x[0, :]
        weights = tkl.sum(offsets * offsets, axis=1) + line[4 * tkl.arange(N)]
        y[:, :] = offsets * weights[:, None] + tkl.sum(offsets, axis=0)

    for count in 1, 64, 203:
        rng = np.random.default_rng(0)
        x, line = (rng.integers(0, 9, n).astype(np.float32) for n in ((count, 3), 4 * count - 3))
        offsets = x - x[0]
        want = offsets * ((offsets**2).sum(1) + line[::4])[:, None] + offsets.sum(0)
        with tk.gen.TestLaunchContext(target=target) as context:
            np.testing.assert_array_equal(launch(weigh, x, line, x), want)
    assert "gather" not in context.launches[0].mlir
