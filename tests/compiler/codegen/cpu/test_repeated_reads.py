"""Reads such as `x[i // 2]`, with which packed weights and their scales are unpacked."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, OutputBuffer
from tests.compiler.codegen.cpu.support import ALSO_AVX2, integers, rng, runnable
from tests.fuzz.guarded import Guarded
from tests.launching import K, M, N, T
from tests.schedules import schedule_of

targets = pytest.mark.parametrize("target", ["cpu", ALSO_AVX2])
LENGTHS = 1, 7, 16, 100, 333


def nibbles(packed, dtype):
    values = np.stack([packed.view(np.uint8) & 15, packed.view(np.uint8) >> 4], -1).astype(np.int64)
    values = values.reshape(*packed.shape[:-1], -1)
    return np.where(values > 7, values - 16, values) if dtype is tkl.i4 else values


@targets
def test_each_divisor_offset_and_edge(target):
    divisors = 2, 8, 32, 128

    @tk.gen.thread(1)
    def spread(x: InputBuffer[K, tkl.f32], y: OutputBuffer[7, N, tkl.f32], start: tkl.index):
        at = tkl.arange(N)
        for row, divisor in enumerate(divisors):
            y[row, :] = x[start + (at - 2 * divisor) // divisor] + at % divisor
        y[4, :] = x[(at + 1) // 2] + (at + 1) % 4  # its pairs straddle the vectors' edges
        y[5, :] = tkl.load(x, (0,), (N,), -1, where=at % 3 == 1)[at // 2]
        y[6, :] = tkl.load(x, (0,), (N,), tkl.to_dtype(at, tkl.f32))[at // 2]

    def read(x, index, pad=0):
        return np.where((index >= 0) & (index < len(x)), x[index % len(x)], pad)

    with runnable(target):
        for length in LENGTHS:
            for start in 0, 3, -5, 2**63 - 9, -(2**62):
                x, at = Guarded(integers(length // 3 + 1), at_end=True).array, np.arange(length)
                spread(x, y := np.empty((7, length), np.float32), start)
                rows = [read(x, start + (at - 2 * n) // n) + at % n for n in divisors]
                rows.append(read(x, (at + 1) // 2) + (at + 1) % 4)
                rows.append(np.where(at // 2 % 3 == 1, read(x, at // 2, -1), -1))
                rows.append(read(x, at // 2, at // 2))
                assert_array_equal(y, rows)


@targets
@pytest.mark.parametrize(
    ("storage", "dtype"), [(np.int8, tkl.i4), (np.uint8, tkl.u4), (np.int32, tkl.u4)], ids=str
)
def test_a_row_of_packed_weights_with_scales(target, storage, dtype):
    each = 2 * np.dtype(storage).itemsize

    @tk.gen.kernel(M)
    def matvec(
        q: InputBuffer[M, K, T],
        scales: InputBuffer[M, N, tkl.f32],
        x: InputBuffer[each * K, tkl.f32],
        y: OutputBuffer[M, tkl.f32],
    ):
        i = tkl.program_id(0)
        weights = tkl.to_dtype(tkl.bitcast(q[i, :], dtype), tkl.f32)
        y[i] = tkl.sum(weights * scales[i, tkl.arange(each * K) // 32] * x[:])

    with runnable(target):
        for length in LENGTHS:
            q = rng.integers(0, 256, (3, length * each // 2), np.uint8).view(storage)
            scales, x = integers(3, -(-each * length // 32)), integers(each * length)
            weights = nibbles(q, dtype) * scales.repeat(32, 1)[:, : len(x)]
            guarded = (Guarded(array, at_end=True).array for array in (q, scales, x))
            assert_array_equal(matvec(*guarded), weights @ x)
    assert "main loop: unrolling 4, guards dropped 2" in schedule_of(
        matvec, q, scales, x, target=target
    )


@pytest.mark.thorough
@targets
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_packed_weights_in_a_product(target, dtype):
    @tk.gen.kernel(tkl.cdiv(M, 32), tkl.cdiv(N, 64))
    def linear(x: InputBuffer[M, 2 * K, T], q: InputBuffer[N, K, tkl.i8], y: OutputBuffer[M, N]):
        m, n, total = tkl.program_id(0) * 32, tkl.program_id(1) * 64, 0
        for k in range(0, K, 64):
            weights = tkl.bitcast(q[n : n + 64, k : k + 64], tkl.i4)
            total += tkl.load(x, (m, 2 * k), (32, 128)) @ weights.T
        tkl.store(y, (m, n), total)

    with runnable(target):
        for m, k, n in (1, 200, 70), (45, 64, 64), (3, 5, 2):
            x, q = integers(m, 2 * k, dtype=dtype), rng.integers(-128, 128, (n, k), np.int8)
            found = linear(*(Guarded(array, at_end=True).array for array in (x, q)))
            assert_array_equal(found, x @ nibbles(q, tkl.i4).T)
