"""Transforms and filters of rows."""

import numpy as np
from numba import njit, prange

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, OutputBuffer, f64

B, N, K, H = tkl.sym.B, tkl.sym.N, tkl.sym.K, tkl.sym.H


@tk.gen.kernel(B)
def fft(
    x: InputBuffer[B, N, f64],
    order: InputBuffer[N, tkl.i64],
    turns: InputBuffer[2, H, f64],
    re: OutputBuffer[B, N, f64],
    im: OutputBuffer[B, N, f64],
):
    p, half = tkl.program_id(0), 1
    for i in range(N):
        re[p, i], im[p, i] = x[p, order[i]], 0
    while half < N:
        for first in range(0, N, 2 * half):
            for j in range(half):
                a, b, c, s = first + j, first + j + half, turns[0, half + j], turns[1, half + j]
                u, v = c * re[p, b] - s * im[p, b], c * im[p, b] + s * re[p, b]
                re[p, b], im[p, b] = re[p, a] - u, im[p, a] - v
                re[p, a], im[p, a] = re[p, a] + u, im[p, a] + v
        half *= 2


@njit(parallel=True)
def fft_loops(x, order, turns):
    re, im, n = np.empty_like(x), np.empty_like(x), x.shape[1]
    for p in prange(len(x)):
        half = 1
        for i in range(n):
            re[p, i], im[p, i] = x[p, order[i]], 0
        while half < n:
            for first in range(0, n, 2 * half):
                for j in range(half):
                    a, b, c, s = first + j, first + j + half, turns[0, half + j], turns[1, half + j]
                    u, v = c * re[p, b] - s * im[p, b], c * im[p, b] + s * re[p, b]
                    re[p, b], im[p, b] = re[p, a] - u, im[p, a] - v
                    re[p, a], im[p, a] = re[p, a] + u, im[p, a] + v
            half *= 2
    return re, im


def _signals(random, bits=10):
    order = np.array([int(f"{i:0{bits}b}"[::-1], 2) for i in range(1 << bits)])
    angles = np.concatenate([[0], *(np.arange(1 << n) * -np.pi / (1 << n) for n in range(bits))])
    return random.random((200, 1 << bits)), order, np.array([np.cos(angles), np.sin(angles)])


@tk.gen.kernel(N)
def filtered(x: InputBuffer[N + K, f64], taps: InputBuffer[K, f64], y: OutputBuffer[N, f64]):
    i, total = tkl.program_id(0), 0.0
    for k in range(K):
        total += taps[k] * x[i + k]
    y[i] = total


@njit(parallel=True, fastmath=True)
def filtered_loops(x, taps):
    y = np.empty(len(x) - len(taps))
    for i in prange(len(y)):
        total = 0.0
        for k in range(len(taps)):
            total += taps[k] * x[i + k]
        y[i] = total
    return y


DRAFTS = [
    ("FFTs of 200 rows of 1,024", _signals, fft, fft_loops),
    (
        "A filter of 31 taps",
        lambda random: (random.random(500_000), random.random(31)),
        filtered,
        filtered_loops,
    ),
]
