"""Stencils and images."""

import functools

import numpy as np
from numba import njit, prange

import shark_tk as tk
import shark_tk.lang as tkl
from benchmarks import time_steps
from shark_tk.lang import InputBuffer, OutputBuffer, f64, u8

M, N = tkl.sym.M, tkl.sym.N


def _neighbours(a, i, j):
    return a[i, j] + a[i, j - 1] + a[i, j + 1] + a[i - 1, j] + a[i + 1, j]


@tk.gen.thread(N - 2)
def relax_by_loop(old: InputBuffer[N, N, f64], new: OutputBuffer[N, N, f64]):
    i = tkl.program_id(0) + 1
    for j in range(1, N - 1):
        new[i, j] = 0.2 * _neighbours(old, i, j)


@tk.gen.thread(N - 2, N - 2)
def relax_by_point(old: InputBuffer[N, N, f64], new: OutputBuffer[N, N, f64]):
    i, j = tkl.program_id(0) + 1, tkl.program_id(1) + 1
    new[i, j] = 0.2 * _neighbours(old, i, j)


@tk.gen.thread(N - 2, N - 2)
def diffuse(old: InputBuffer[N, N, N, f64], new: OutputBuffer[N, N, N, f64]):
    i, j = tkl.program_id(0) + 1, tkl.program_id(1) + 1
    for k in range(1, N - 1):
        around = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
        new[i, j, k] = 0.25 * old[i, j, k] + 0.125 * (around + old[i, j, k - 1] + old[i, j, k + 1])


@njit(parallel=True)
def diffuse_loops(start, steps):
    old, new, n = start.copy(), start.copy(), len(start)
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    near = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
                    near += old[i, j, k - 1] + old[i, j, k + 1]
                    new[i, j, k] = 0.25 * old[i, j, k] + 0.125 * near
        old, new = new, old
    return old


@tk.gen.kernel(M, N)
def mandelbrot(
    xs: InputBuffer[N, f64],
    ys: InputBuffer[M, f64],
    limit: tkl.i64,
    counts: OutputBuffer[M, N, tkl.i64],
):
    i, j = tkl.program_id(0), tkl.program_id(1)
    x, y, count = 0.0, 0.0, 0
    while count < limit and x * x + y * y <= 4:
        x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
        count += 1
    counts[i, j] = count


@njit(parallel=True)
def mandelbrot_loops(xs, ys, limit):
    counts = np.empty((len(ys), len(xs)), np.int64)
    for i in prange(len(ys)):
        for j in range(len(xs)):
            x, y, count = 0.0, 0.0, 0
            while count < limit and x * x + y * y <= 4:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                count += 1
            counts[i, j] = count
    return counts


@tk.gen.kernel(M)
def blur(image: InputBuffer[M + 2, N + 2, 3, u8], out: OutputBuffer[M, N, 3, u8]):
    i, total = tkl.program_id(0), 0
    for down, right in np.ndindex(3, 3):
        total += tkl.to_dtype(image[i + down, right : right + N, :], tkl.i32)
    out[i, :, :] = total // 9


@njit(parallel=True)
def blur_loops(image):
    rows, columns = image.shape[0] - 2, image.shape[1] - 2
    out = np.empty((rows, columns, 3), np.uint8)
    for i in prange(rows):
        for j in range(columns):
            for channel in range(3):
                total = 0
                for down in range(3):
                    for right in range(3):
                        total += image[np.int64(i) + down, j + right, channel]
                out[i, j, channel] = total // 9
    return out


@tk.gen.kernel(M, N)
def grey(image: InputBuffer[M, N, 3, u8], out: OutputBuffer[M, N, u8]):
    i, j = tkl.program_id(0), tkl.program_id(1)
    red, green, blue = tkl.to_dtype(image[i, j, :], tkl.i32)
    out[i, j] = (77 * red + 150 * green + 29 * blue) >> 8


@njit(parallel=True)
def grey_loops(image):
    out = np.empty(image.shape[:2], np.uint8)
    for i in prange(image.shape[0]):
        for j in range(image.shape[1]):
            out[i, j] = (77 * image[i, j, 0] + 150 * image[i, j, 1] + 29 * image[i, j, 2]) >> 8
    return out


def _photo(random):
    return [random.integers(0, 256, (1082, 1922, 3), np.uint8)]


DRAFTS = [
    *(
        (
            f"Jacobi, 700x700, {form}",
            lambda random: (random.random((700, 700)), 100),
            functools.partial(time_steps.stepping, kernel),
            time_steps.jacobi_loops,
        )
        for form, kernel in {
            "by slices": time_steps.relax,
            "by a scalar loop": relax_by_loop,
            "a program for each point": relax_by_point,
        }.items()
    ),
    (
        "FDTD, 400x450",
        lambda random: (random.random((3, 400, 450)), random.random(60)),
        time_steps.fdtd,
        time_steps.fdtd_loops,
    ),
    (
        "Heat in 3-D, 48 cubed",
        lambda random: (random.random((48, 48, 48)), 50),
        functools.partial(time_steps.stepping, diffuse),
        diffuse_loops,
    ),
    (
        "Mandelbrot, 500x500",
        lambda _: (np.linspace(-2.01, 0.6, 500), np.linspace(-1.2, 1.2, 500), 100),
        mandelbrot,
        mandelbrot_loops,
    ),
    ("Blur of an RGB image", _photo, blur, blur_loops),
    ("Grey from an RGB image", _photo, grey, grey_loops),
]
