"""Sparse rows, shortest paths and dynamic programming."""

import numpy as np
from numba import njit, prange

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, KernelBuffer, OutputBuffer, f64, i32, i64

M, N, E, B = tkl.sym.M, tkl.sym.N, tkl.sym.E, tkl.sym.B


@tk.gen.kernel(N)
def sparse_product(
    starts: InputBuffer[N + 1, i64],
    columns: InputBuffer[E, i32],
    values: InputBuffer[E, f64],
    x: InputBuffer[M, f64],
    y: OutputBuffer[N, f64],
):
    i, total = tkl.program_id(0), 0.0
    for entry in range(starts[i], starts[i + 1]):
        total += values[entry] * x[columns[entry]]
    y[i] = total


@njit(parallel=True, fastmath=True)
def sparse_product_loops(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in prange(len(y)):
        total = 0.0
        for entry in range(starts[i], starts[i + 1]):
            total += values[entry] * x[columns[entry]]
        y[i] = total
    return y


def _sparse_rows(random, rows=100_000):
    starts = np.cumsum([0, *random.integers(1, 12, rows)])
    columns = random.integers(0, rows, starts[-1], np.int32)
    return starts, columns, random.random(starts[-1]), random.random(rows)


@tk.gen.thread(N)
def shorten(distances: KernelBuffer[N, N, f64], k: i64):
    i = tkl.program_id(0)
    if i != k:
        distances[i, :] = tkl.minimum(distances[i, :], distances[i, k] + distances[k, :])


def shortest_paths(weights):
    distances = weights.copy()
    for k in range(len(weights)):
        shorten(distances, k)
    return distances


@njit(parallel=True)
def shortest_paths_loops(weights):
    distances = weights.copy()
    for k in range(len(weights)):
        for i in prange(len(weights)):
            first = distances[i, k]
            for j in range(len(weights)):
                distances[i, j] = min(distances[i, j], first + distances[k, j])
    return distances


@tk.gen.kernel(B)
def edit_distances(
    a: InputBuffer[B, M, tkl.u8],
    b: InputBuffer[B, N, tkl.u8],
    row: tkl.TemporaryBuffer[B, N + 1, i64],
    out: OutputBuffer[B, i64],
):
    p = tkl.program_id(0)
    for j in range(N + 1):
        row[p, j] = j
    for i in range(M):
        diagonal, row[p, 0] = row[p, 0], i + 1
        for j in range(N):
            changed, diagonal = diagonal + (a[p, i] != b[p, j]), row[p, j + 1]
            row[p, j + 1] = min(changed, diagonal + 1, row[p, j] + 1)
    out[p] = row[p, N]


@njit(parallel=True)
def edit_distances_loops(a, b):
    out = np.empty(len(a), np.int64)
    for p in prange(len(a)):
        row = np.arange(b.shape[1] + 1)
        for i in range(a.shape[1]):
            diagonal, row[0] = row[0], i + 1
            for j in range(b.shape[1]):
                changed, diagonal = diagonal + (a[p, i] != b[p, j]), row[j + 1]
                row[j + 1] = min(changed, diagonal + 1, row[j] + 1)
        out[p] = row[-1]
    return out


@tk.gen.kernel(1)
def knapsack(
    weights: InputBuffer[M, i64], worths: InputBuffer[M, f64], n: N, best: OutputBuffer[N + 1, f64]
):
    for item in range(M):
        weight, worth = weights[item], worths[item]
        for room in range(n, weight - 1, -1):
            best[room] = max(best[room], best[room - weight] + worth)


@njit
def knapsack_loops(weights, worths, n):
    best = np.zeros(n + 1)
    for item in range(len(weights)):
        weight, worth = weights[item], worths[item]
        for room in range(n, weight - 1, -1):
            best[room] = max(best[room], best[room - weight] + worth)
    return best


DRAFTS = [
    ("Sparse rows of 1 to 11 entries", _sparse_rows, sparse_product, sparse_product_loops),
    (
        "Floyd-Warshall, 300 nodes",
        lambda random: [random.random((300, 300))],
        shortest_paths,
        shortest_paths_loops,
    ),
    (
        "Edit distances of 200 pairs",
        lambda random: random.integers(0, 4, (2, 200, 150), np.uint8),
        edit_distances,
        edit_distances_loops,
    ),
    (
        "Knapsack of 500 items, against a serial loop",
        lambda random: (random.integers(1, 100, 500), random.random(500), 10_000),
        knapsack,
        knapsack_loops,
    ),
]
