"""How contenders are timed, and what the machine itself can do."""

import ctypes
import statistics
import time

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

_PAUSE_SECONDS = 0.12  # lets the previous contender's threads stop spinning
_PHASE_SECONDS = 0.06
_LEAST_CALLS = 4
_LONG_SECONDS = 0.3


def spare_allocation_cost():
    """Have glibc keep freed memory, so that a peer allocates its result with no page faults."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            mallopt(option, value)


def race(contenders, rounds, summary=statistics.median):
    """The median seconds of each call. Each runs in phases of its own, and the phases alternate."""
    seen = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            call()
            # A call that is long every time gains nothing from a warm-up, and is its whole phase.
            spent = time.perf_counter() - start
            if seen[name] and min(spent, *seen[name]) > _LONG_SECONDS:
                seen[name].append(spent)
                continue
            deadline, calls = time.perf_counter() + _PHASE_SECONDS, 0
            while calls < _LEAST_CALLS or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                seen[name].append(time.perf_counter() - start)
                calls += 1
    return {name: summary(times) for name, times in seen.items()}


def memory_bandwidth(rounds):
    """Bytes per second, read and written, of PyTorch's add on arrays far larger than the caches."""
    import torch

    a, b, out = torch.ones(3, 1 << 25)
    return 3 * a.nbytes / race({"add": lambda: torch.add(a, b, out=out)}, rounds)["add"]


def race_with_read_bandwidth(contenders, rounds):
    """What `race` gives, and the bytes per second of the faster sum of an uncached array.

    The sums are in the race, since a shared machine's bandwidth can double within seconds.
    """
    import torch

    from shark_tk import kernels

    x = torch.ones(1 << 16, 1024)
    sums = {"our sum": lambda: kernels.sum(x), "PyTorch's sum": x.sum}
    seconds = race(contenders | sums, rounds)
    bandwidth = x.nbytes / min(seconds[name] for name in sums)
    return {name: seconds[name] for name in contenders}, bandwidth


def fma_peak(threads, rounds):
    """FLOP per second of products whose operands stay in the first-level cache."""
    rows, depth, columns, trips, programs = 24, 64, 64, 1000, 4 * threads
    P, N = tkl.sym.P, tkl.sym.N

    @tk.gen.thread(P)
    def products(
        x: tkl.InputBuffer[64, 64, tkl.f32], out: tkl.OutputBuffer[P, rows, columns, tkl.f32], n: N
    ):
        total = tkl.constant((rows, columns), tkl.f32, 0.0)
        for _ in range(n):
            total = tkl.dot(x[:rows, :depth], x[:depth, :columns], total)
        out[tkl.program_id(0)] = total

    x, out = np.ones((64, 64), np.float32), np.empty((programs, rows, columns), np.float32)
    for _ in range(4):
        products(x, out, trips)
    np.testing.assert_array_equal(out, depth * trips)
    seconds = race({"fma": lambda: products(x, out, trips)}, rounds, min)["fma"]
    return 2 * rows * depth * columns * trips * programs / seconds
