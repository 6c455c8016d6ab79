"""Cases at the edge of what fusion, branch sinking and the bounds proofs may assume."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

K, M, N = tkl.sym.K, tkl.sym.M, tkl.sym.N


def test_an_extent_that_wraps_does_not_prove_a_store_in_range():
    @tk.gen.thread(1)
    def trim(y: tkl.KernelBuffer[N, tkl.i32], margin: K):
        tkl.store(y, (0,), tkl.constant((N - 2 * K,), tkl.i32, 1))

    memory = np.zeros(12, np.int32)
    trim(memory[:8], 2**63 - 1)
    assert memory[8:].tolist() == [0, 0, 0, 0]
    memory[:] = 0
    trim(memory[:8], 3)
    assert memory.tolist() == [1, 1] + [0] * 10


def test_rows_that_leave_a_branch_keep_their_length_a_workload():
    @tk.gen.thread(M)
    def choose(
        x: tkl.InputBuffer[M, N, tkl.i32],
        y: tkl.KernelBuffer[M, N, tkl.i32],
        z: tkl.OutputBuffer[M, N, tkl.i32],
    ):
        i = tkl.program_id(0)
        if i % 2 == 0:
            gap = x[i, 0]
            row = tkl.scan(lambda a, b: a + b + gap, x[i, :], 0)
        else:
            y[i, :] = x[i, :] * 2
            row = y[i, :] + 1
        z[i, :] = row

    x = np.arange(3, 283, dtype=np.int32).reshape(4, 70)
    y, z = np.zeros_like(x), np.zeros_like(x)
    with tk.gen.TestLaunchContext() as context:
        choose(x, y, z)
    np.testing.assert_array_equal(z[::2], x[::2].cumsum(1) + x[::2, :1] * np.arange(70))
    np.testing.assert_array_equal(z[1::2], x[1::2] * 2 + 1)
    assert not context.launches[0].constants


def test_a_row_that_its_branch_overwrites_keeps_the_old_values():
    @tk.gen.thread(M)
    def take(y: tkl.KernelBuffer[M, N, tkl.i32], z: tkl.OutputBuffer[M, N, tkl.i32]):
        i = tkl.program_id(0)
        row = tkl.constant((N,), tkl.i32, -1)
        if i == 1:
            row = y[i, :]
            y[i, :] = 0
        z[i, :] = row

    y, z = np.array([[1, 2, 3], [4, 5, 6]], np.int32), np.zeros((2, 3), np.int32)
    take(y, z)
    assert (y.tolist(), z.tolist()) == ([[1, 2, 3], [0, 0, 0]], [[-1, -1, -1], [4, 5, 6]])


def test_a_loop_counter_never_wraps(mode):
    @tk.gen.thread(1)
    def trips(counts: tkl.KernelBuffer[3, tkl.i32], top: tkl.index, length: N):
        for _ in range(top - 3, top, 2):
            counts[0] += 1
        for _ in range(5, N, 2**63 - 1):
            counts[1] += 1
        for _ in range(top, -5, counts[0]):
            counts[2] += 1

    counts = np.zeros(3, np.int32)
    trips(counts, 2**63 - 1, 9)
    assert counts.tolist() == [2, 1, 0]
