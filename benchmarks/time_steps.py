"""Solvers that launch once or twice for each time step, beside Numba.

As a script it prints its times as JSON. It imports PyTorch only if it is given `torch`.
"""

import functools
import importlib
import json
import sys

import numba
import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl
from benchmarks import timing

M, N = tkl.sym.M, tkl.sym.N
Read, Updated = tkl.InputBuffer[M, N, tkl.f64], tkl.KernelBuffer[M, N, tkl.f64]


@tk.gen.thread(M - 2)
def relax(old: Read, new: tkl.OutputBuffer[M, N, tkl.f64]):
    i = tkl.program_id(0) + 1
    across = old[i, 1:-1] + old[i, :-2] + old[i, 2:]
    new[i, 1:-1] = 0.2 * (across + old[i - 1, 1:-1] + old[i + 1, 1:-1])


def stepping(kernel, start, steps):
    old, new = start.copy(), start.copy()
    for _ in range(steps):
        kernel(old, new)
        old, new = new, old
    return old


@numba.njit(parallel=True)
def jacobi_loops(start, steps):
    old, new = start.copy(), start.copy()
    for _ in range(steps):
        for i in numba.prange(1, old.shape[0] - 1):
            for j in range(1, old.shape[1] - 1):
                across = old[i, j] + old[i, j - 1] + old[i, j + 1]
                new[i, j] = 0.2 * (across + old[i - 1, j] + old[i + 1, j])
        old, new = new, old
    return old


@tk.gen.thread(M)
def advance_electric(ex: Updated, ey: Updated, hz: Read, source: tkl.f64):
    i = tkl.program_id(0)
    ex[i, 1:] -= 0.5 * (hz[i, 1:] - hz[i, :-1])
    if i > 0:
        ey[i, :] -= 0.5 * (hz[i, :] - hz[i - 1, :])
    else:
        ey[i, :] = source


@tk.gen.thread(M - 1)
def advance_magnetic(ex: Read, ey: Read, hz: Updated):
    i = tkl.program_id(0)
    curl = ex[i, 1:] - ex[i, :-1] + ey[i + 1, :-1] - ey[i, :-1]
    hz[i, :-1] -= 0.7 * curl


def fdtd(start, sources):
    ex, ey, hz = fields = start.copy()
    for source in sources:
        advance_electric(ex, ey, hz, source)
        advance_magnetic(ex, ey, hz)
    return fields


@numba.njit(parallel=True)
def fdtd_loops(start, sources):
    fields = start.copy()
    ex, ey, hz = fields[0], fields[1], fields[2]
    rows, columns = hz.shape
    for source in sources:
        ey[0, :] = source
        for i in numba.prange(rows):
            for j in range(1, columns):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
            for j in range(columns if i else 0):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[np.int64(i) - 1, j])
        for i in numba.prange(rows - 1):
            for j in range(columns - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])
    return fields


def race(ours, theirs, *inputs, rounds):
    np.testing.assert_allclose(ours(*inputs), theirs(*inputs), rtol=1e-9, atol=1e-12)
    return timing.race({"ours": lambda: ours(*inputs), "peer": lambda: theirs(*inputs)}, rounds)


def main(rounds, *imports):
    timing.spare_allocation_cost()
    for name in imports:
        importlib.import_module(name)
    random = np.random.default_rng(0).random
    jacobi = functools.partial(stepping, relax)
    solvers = {
        "Jacobi, 100 steps of 150x150": (jacobi, jacobi_loops, random((150, 150)), 100),
        "FDTD, 60 steps of 400x450": (fdtd, fdtd_loops, random((3, 400, 450)), random(60)),
    }
    print(json.dumps({name: race(*x, rounds=int(rounds)) for name, x in solvers.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
