"""Atomics whose results are unused go to a copy for each thread, where nothing else could tell."""

import contextlib

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.schedules import schedule_of

N, B = tkl.sym.N, tkl.sym.B


@tk.gen.thread(tkl.cdiv(N, 512))
def binned(
    bins: tkl.InputBuffer[N, tkl.i32],
    sums: tkl.KernelBuffer[B, tkl.f64],
    least: tkl.KernelBuffer[B, tkl.i32],
    mixed: tkl.KernelBuffer[2, tkl.i32],
    tickets: tkl.KernelBuffer[1, tkl.i32],
):
    first = tkl.program_id(0) * 512
    chosen, positions = tkl.load(bins, (first,), (512,), pad=-1), first + tkl.arange(512)
    tkl.atomic_add(sums, chosen, positions)
    tkl.atomic_min(least, chosen, positions)
    tkl.atomic_add(mixed, 0, 1)
    tkl.atomic_max(mixed, 1, tkl.atomic_add(tickets, 0, 1))


@pytest.mark.parametrize("context", [contextlib.nullcontext, tk.gen.TestLaunchContext])
def test_every_update_arrives(context):
    # The second has too few updates to gain, and the third too many bins for a copy.
    for count, size in (200_000, 100), (10, 5000), (900_000, 140_000):
        bins = np.random.default_rng(0).integers(1, size, count, np.int32)
        sums, least = np.full(size, -0.0), np.full(size, 77, np.int32)
        want_sums, want_least = sums.copy(), least.copy()
        np.add.at(want_sums, bins, np.arange(count))
        np.minimum.at(want_least, bins, np.arange(count, dtype=np.int32))
        mixed, tickets, programs = np.zeros(2, np.int32), np.zeros(1, np.int32), -(-count // 512)
        with context():
            binned(bins, sums, least, mixed, tickets)
        assert sums.tobytes() == want_sums.tobytes()
        np.testing.assert_array_equal(least, want_least)
        assert mixed.tolist() == [programs, programs - 1]
    lines = schedule_of(binned, bins, sums, least, mixed, tickets).splitlines()
    assert [x.split()[2] for x in lines if "a copy for each thread" in x] == ["sums:", "least:"]
