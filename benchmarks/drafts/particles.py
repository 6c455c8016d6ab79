"""Points, and the distances between them."""

import math

import numpy as np
from numba import njit, prange

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, OutputBuffer, f64, i64

N, K, D = tkl.sym.N, tkl.sym.K, tkl.sym.D
_BINS, _BLOCK = 1000, 4096


@tk.gen.kernel(N)
def gravity(at: InputBuffer[N, 3, f64], mass: InputBuffer[N, f64], out: OutputBuffer[N, 3, f64]):
    i = tkl.program_id(0)
    offsets = at[:, :] - at[i, :]
    pulls = mass[:] * (tkl.sum(offsets * offsets, axis=1) + 0.01) ** -1.5
    out[i, :] = tkl.sum(offsets * pulls[:, None], axis=0)


@njit(parallel=True, fastmath=True)
def gravity_loops(at, mass):
    out = np.empty_like(at)
    for i in prange(len(at)):
        ax = ay = az = 0.0
        for j in range(len(at)):
            x, y, z = at[j, 0] - at[i, 0], at[j, 1] - at[i, 1], at[j, 2] - at[i, 2]
            square = x * x + y * y + z * z + 0.01
            pull = mass[j] / (square * math.sqrt(square))
            ax, ay, az = ax + pull * x, ay + pull * y, az + pull * z
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
    return out


@tk.gen.kernel(N)
def lennard_jones(at: InputBuffer[N, 3, f64], cutoff: f64, energies: OutputBuffer[N, f64]):
    i, energy = tkl.program_id(0), 0.0
    for j in range(N):
        square = (at[j, 0] - at[i, 0]) ** 2 + (at[j, 1] - at[i, 1]) ** 2
        square += (at[j, 2] - at[i, 2]) ** 2
        if j != i and square < cutoff**2:
            sixth = (1 / square) ** 3
            energy += 4 * sixth * (sixth - 1)
    energies[i] = energy


@njit(parallel=True, fastmath=True)
def lennard_jones_loops(at, cutoff):
    energies = np.empty(len(at))
    for i in prange(len(at)):
        energy = 0.0
        for j in range(len(at)):
            square = (at[j, 0] - at[i, 0]) ** 2 + (at[j, 1] - at[i, 1]) ** 2
            square += (at[j, 2] - at[i, 2]) ** 2
            if j != i and square < cutoff**2:
                sixth = (1 / square) ** 3
                energy += 4 * sixth * (sixth - 1)
        energies[i] = energy
    return energies


@tk.gen.kernel(N)
def nearest(
    points: InputBuffer[N, D, f64], centres: InputBuffer[K, D, f64], labels: OutputBuffer[N, i64]
):
    i, least, label = tkl.program_id(0), math.inf, 0
    for k in range(K):
        square = 0.0
        for d in range(D):
            square += (points[i, d] - centres[k, d]) ** 2
        if square < least:
            least, label = square, k
    labels[i] = label


@njit(parallel=True, fastmath={"reassoc", "contract"})
def nearest_loops(points, centres):
    labels = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        least, label = math.inf, 0
        for k in range(len(centres)):
            square = 0.0
            for d in range(points.shape[1]):
                square += (points[i, d] - centres[k, d]) ** 2
            if square < least:
                least, label = square, k
        labels[i] = label
    return labels


@tk.gen.kernel(tkl.cdiv(N, _BLOCK))
def radial_sums(
    values: InputBuffer[N, f64],
    radii: InputBuffer[N, f64],
    sums: OutputBuffer[_BINS, f64],
    counts: OutputBuffer[_BINS, i64],
):
    first = tkl.program_id(0) * _BLOCK
    bins = tkl.to_dtype(tkl.load(radii, (first,), (_BLOCK,), pad=-1.0) * _BINS, i64)
    tkl.atomic_add(sums, bins, values[first : first + _BLOCK])
    tkl.atomic_add(counts, bins, 1)


@njit
def radial_means_loop(values, radii):
    sums, counts = np.zeros(_BINS), np.zeros(_BINS, np.int64)
    for i in range(len(values)):
        chosen = int(radii[i] * _BINS)
        sums[chosen] += values[i]
        counts[chosen] += 1
    return sums / counts


DRAFTS = [
    (
        "Gravity among 2,000 bodies",
        lambda random: (random.random((2000, 3)), random.random(2000)),
        gravity,
        gravity_loops,
    ),
    (
        "Lennard-Jones energies of 2,000 atoms",
        lambda random: (random.random((2000, 3)) * 12, 2.5),
        lennard_jones,
        lennard_jones_loops,
    ),
    (
        "The nearest of 16 centres, in 3-D",
        lambda random: (random.random((200_000, 3)), random.random((16, 3))),
        nearest,
        nearest_loops,
    ),
    (
        "Means in 1,000 radial bins, against a serial loop",
        lambda random: random.random((2, 10**6)),
        lambda values, radii: np.divide(*radial_sums(values, radii)),
        radial_means_loop,
    ),
]
