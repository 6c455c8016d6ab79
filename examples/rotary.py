"""Rotary position embeddings: features j and j + D turn together by one angle.

One form returns its result, and so has a gradient. The other works in place.
"""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

L, H, D = tkl.sym.L, tkl.sym.H, tkl.sym.D


def turn(x, positions, base, out):
    token = tkl.program_id(0)
    angles = positions[token] * base ** (-tkl.arange(D) / D)
    cos, sin = tkl.cos(angles), tkl.sin(angles)
    # Tiles are values, so `first` is unchanged by a store to the elements that it came from.
    first, second = x[token, :, :D], x[token, :, D:]
    out[token, :, :D] = first * cos - second * sin
    out[token, :, D:] = first * sin + second * cos


@tk.gen.kernel(L)
def rotary(
    x: tkl.InputBuffer[L, H, 2 * D, tkl.f32],
    positions: tkl.InputBuffer[L, tkl.i64],
    out: tkl.OutputBuffer[L, H, 2 * D, tkl.f32],
    base: tkl.f32 = 10_000.0,
):
    turn(x, positions, base, out)


@tk.gen.thread(L)
def rotary_in_place(
    x: tkl.KernelBuffer[L, H, 2 * D, tkl.f32],
    positions: tkl.InputBuffer[L, tkl.i64],
    base: tkl.f32 = 10_000.0,
):
    turn(x, positions, base, x)


def reference(x, positions, base=10_000.0):
    first, second = np.split(x, 2, axis=-1)
    half = first.shape[-1]
    angles = positions[:, None, None] * base ** (-np.arange(half) / half)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((45, 3, 42), np.float32)
    positions = np.arange(45) + 10
    expected = reference(x, positions)
    np.testing.assert_allclose(rotary(x, positions), expected, atol=5e-5)
    rotary_in_place(x, positions)
    np.testing.assert_allclose(x, expected, atol=5e-5)
    print("rotary matches NumPy")
